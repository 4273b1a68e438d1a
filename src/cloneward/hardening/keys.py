"""The secret behind a keyed defense."""

import secrets
from pathlib import Path

from cloneward.errors import InputError
from cloneward.files import locked, write_atomically

_SHORTEST = 16
_ENCODINGS = ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")


def obtain_key(path: Path | None) -> bytes:
    """Return the key in `path`. A missing file is created, and with no path the key is fresh."""
    fresh = secrets.token_hex(32).encode()
    if path is None:
        return fresh
    if not path.exists():
        # Commands that start together must end with the same key.
        with locked(path.with_name(f".{path.name}.lock"), path, wait=10, flag="--key-file"):
            if not path.exists():
                write_atomically(path, fresh + b"\n", private=True)
    return read_key(path)


def read_key(path: Path) -> bytes:
    """Return the key in a file, also after an editor has saved it in another encoding."""
    try:
        key = _as_first_saved(path.read_bytes()).strip()
    except OSError as error:
        raise InputError(f"Cannot read the key file {path}: {error.strerror}. Check --key-file.") from error
    if len(key) < _SHORTEST:
        raise InputError(f"The key in {path} is shorter than {_SHORTEST} bytes. Name a new file, to get one.")
    return key


def _as_first_saved(content: bytes) -> bytes:
    """Text that an editor has saved again in another encoding, as plain UTF-8. Any other bytes stay."""
    for encoding in _ENCODINGS:
        try:
            text = content.decode(encoding).lstrip("\ufeff")
        except UnicodeDecodeError:
            continue
        # A key of random bytes may begin like a mark, and may even decode, but hardly to ASCII or letters.
        is_written = any(map(str.isascii, text)) or all(letter < "\u0800" for letter in text)
        is_marked = content.startswith("\ufeff".encode(encoding)) and is_written
        if (is_marked or text.isascii()) and "".join(text.split()).isprintable():
            return text.encode()
    return content
