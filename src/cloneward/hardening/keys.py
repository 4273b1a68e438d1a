"""The secret behind a keyed defense."""

import secrets
from pathlib import Path

from cloneward.errors import InputError
from cloneward.files import write_atomically

_SHORTEST = 16


def obtain_key(path: Path | None) -> bytes:
    """The key in `path`. A missing file is created, and with no path the key is fresh."""
    if path is None or not path.exists():
        key = secrets.token_hex(32).encode()
        if path is not None:
            write_atomically(path, key + b"\n", private=True)
        return key
    try:
        key = path.read_bytes().strip()
    except OSError as error:
        raise InputError(f"Cannot read the key file {path}: {error.strerror}. Check --key-file.") from error
    if len(key) < _SHORTEST:
        raise InputError(
            f"The key in {path} is shorter than {_SHORTEST} bytes. Name a new file, to have one made."
        )
    return key
