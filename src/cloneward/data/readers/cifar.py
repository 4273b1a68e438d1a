"""CIFAR-10 and CIFAR-100 as published, in the binary version or the Python one."""

import pickletools
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from cloneward.data.readers.filesystem import File
from cloneward.data.readers.raw import RawDataset, RawSplit, Split
from cloneward.errors import InputError

_IMAGE_BYTES = 3 * 32 * 32
_BATCH = re.compile(r"(data_batch_\d+|test_batch|train|test)(\.bin)?")
_NAME_FILES = ("batches.meta", "batches.meta.txt", "meta", "fine_label_names.txt")
_KEYS = {"data", "labels", "fine_labels", "coarse_labels", "filenames", "batch_label", "num_vis"}
_KEYS |= {"label_names", "fine_label_names", "coarse_label_names", "num_cases_per_batch"}
_LITERALS = re.compile(r"BININT\d?|INT|.*(STRING|UNICODE|BYTES|BYTEARRAY)8?")


def is_cifar(name: str) -> bool:
    return bool(_BATCH.fullmatch(name)) or name in _NAME_FILES


def read_cifar_files(files: Sequence[File], owner: str) -> RawDataset:
    if len(folders := sorted({str(file.path.parent) for file in files})) > 1:
        raise InputError(f"{owner} holds several data sets ({', '.join(folders)}). Give the path of one.")
    found = RawDataset({})
    batches: dict[Split, list[RawSplit]] = {}
    for file in files:
        name = file.path.name.lower()
        if name.endswith(".txt"):
            found.class_names = file.read().decode(errors="replace").split()
        elif name in _NAME_FILES:
            fields = _pickled_fields(file)
            found.class_names = fields.get("fine_label_names") or fields.get("label_names")
        else:
            batch = _binary_batch(file) if name.endswith(".bin") else _pickled_batch(file)
            batches.setdefault("test" if name.startswith("test") else "train", []).append(batch)
    for split, parts in batches.items():
        images = np.concatenate([np.asarray(part.images) for part in parts]).reshape(-1, 3, 32, 32)
        found.parts[split] = RawSplit(images, np.concatenate([np.asarray(part.labels) for part in parts]))
    return found


def _binary_batch(file: File) -> RawSplit:
    # CIFAR-100's records start with a coarse label, before the fine one.
    labels = 1 if "batch" in file.path.name.lower() else 2
    content = file.read()
    if not content or len(content) % (labels + _IMAGE_BYTES):
        raise _damaged(file)
    records = np.frombuffer(content, np.uint8).reshape(-1, labels + _IMAGE_BYTES)
    return RawSplit(records[:, labels:], records[:, labels - 1])


def _pickled_batch(file: File) -> RawSplit:
    fields = _pickled_fields(file)
    labels = [
        label for label in fields.get("fine_labels", fields.get("labels", [])) if isinstance(label, int)
    ]
    # Under `data` lie the pieces of a numpy array: its shape, its type, and its bytes.
    pieces = [piece for piece in fields.get("data", []) if not isinstance(piece, int)]
    content = max(pieces, key=len, default=b"")
    if not labels or len(content) != len(labels) * _IMAGE_BYTES:
        raise _damaged(file)
    if isinstance(content, str):
        content = content.encode("latin-1", errors="replace")
    return RawSplit(np.frombuffer(content, np.uint8).reshape(-1, _IMAGE_BYTES), labels)


def _pickled_fields(file: File) -> dict[str, list[Any]]:
    """The literals that follow each key of a pickled dictionary. The pickle is scanned, never run."""
    fields: dict[str, list[Any]] = {}
    current: list[Any] = []
    content = file.read()
    try:
        with warnings.catch_warnings(action="ignore"):
            for opcode, value, _ in pickletools.genops(content):
                if not _LITERALS.fullmatch(opcode.name):
                    continue
                key = value.decode("latin-1") if isinstance(value, bytes) and len(value) < 32 else value
                if isinstance(key, str) and key in _KEYS:
                    current = fields[key] = []
                else:
                    current.append(value)
    except (ValueError, OverflowError) as error:
        raise _damaged(file) from error
    return fields


def _damaged(file: File) -> InputError:
    return InputError(f"{file.name} is cut short, or not a file of CIFAR. Download or copy it again.")
