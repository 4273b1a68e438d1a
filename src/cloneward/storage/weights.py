"""Files of tensors that load without running code: safetensors with a JSON header, and work in progress."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import safetensors.torch
import torch
from torch import Tensor

from cloneward.errors import InputError, first_line
from cloneward.files import atomic_writer, write_atomically
from cloneward.storage.migrations import FORMATS, check_format, upgrade_model_file

_KEY = "cloneward"


def write_weights(
    path: Path, header: Mapping[str, Any], tensors: Mapping[str, Tensor], *, private: bool = False
) -> None:
    """Write tensors with a header, which gains the format's number and a checksum."""
    # Copies, since safetensors refuses tied and channels-last weights.
    layout = torch.contiguous_format
    plain = {name: tensor.detach().cpu().clone(memory_format=layout) for name, tensor in tensors.items()}
    stored = json.loads(json.dumps({"format": FORMATS["model file"], **header}))  # as a reader will see it
    metadata = {_KEY: json.dumps(stored | {"checksum": content_digest(stored, plain)})}
    write_atomically(path, safetensors.torch.save(plain, metadata), private=private)


def read_safetensors(path: Path) -> tuple[dict[str, Any] | None, dict[str, Tensor]]:
    """Return a file's header and its tensors. A file that cloneward did not write has no header."""
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            text = (file.metadata() or {}).get(_KEY)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        header = None if text is None else json.loads(text)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. Check the path.") from error
    except (safetensors.SafetensorError, ValueError, RecursionError) as error:
        cause = f"{path} is not a safetensors file, or is cut short: {first_line(error)}"
        raise InputError(f"{cause}. Copy or write it again.") from error
    if text is None:
        return None, tensors
    if not isinstance(header, dict) or not isinstance(header.get("format"), int) or header["format"] < 1:
        raise InputError(f"{path} is damaged: its header has no format number. Copy or write it again.")
    check_format("model file", header["format"], path)
    checksum = header.pop("checksum", None)  # the first two formats were also written without one
    if (checksum or header["format"] > 2) and checksum != content_digest(header, tensors):
        raise InputError(f"{path} is damaged: it does not match its checksum. Copy or write it again.")
    return header, upgrade_model_file(header, tensors)


def read_weights(files: list[Path], wrappers: str) -> tuple[dict[str, Any] | None, dict[str, Tensor]]:
    """Read anybody's weights from their shards, and cut what the pattern `wrappers` finds from their keys."""
    header, weights = None, dict[str, Tensor]()
    for path in files:
        if path.suffix.lower() == ".safetensors":
            header, tensors = read_safetensors(path)
        else:
            try:
                saved = torch.load(path, map_location="cpu", weights_only=True)  # which refuses code
                tensors = {str(key): value.detach() for key, value in saved.get("state_dict", saved).items()}
            except Exception as error:  # torch raises many kinds for a damaged file
                raise InputError(f"{path} is not a plain state dict. Save it as .safetensors.") from error
        weights |= {re.sub(wrappers, "", key): tensor for key, tensor in tensors.items()}
    return header, weights


def content_digest(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    """Return a SHA-256 of a header and its tensors."""
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), tensor.shape]).encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_state(path: Path, state: dict[str, Any]) -> None:
    """Save tensors and numbers, for the owner's eyes only."""
    with atomic_writer(path, private=True) as stream:
        try:
            torch.save({"format": FORMATS["checkpoint"], **state}, stream)
        except RuntimeError as error:  # torch's word for a write that failed
            raise OSError("the disk may be full") from error


def load_state(path: Path) -> Any:
    """Load saved work, or raise if it is damaged. torch stores a CRC-32 of each part, but checks none."""
    with ZipFile(path) as archive:
        # torch leaves a tensor unread if damage has marked its part as a folder.
        if archive.testzip() or any(part.external_attr for part in archive.infolist()):
            raise BadZipFile(f"{path} does not match its checksums")
    return torch.load(path, map_location="cpu", weights_only=True)


def read_state(path: Path) -> dict[str, Any] | None:
    """Load saved work, or return None if it is missing or damaged, since seeded work can be done again."""
    try:
        saved = load_state(path)
    except Exception:  # a damaged file raises many kinds
        return None
    return saved if isinstance(saved, dict) and saved.get("format") == FORMATS["checkpoint"] else None
