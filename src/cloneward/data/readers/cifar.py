"""CIFAR-10 and CIFAR-100 as published, in the binary version or the Python one."""

import io
import pickle
import re
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from cloneward.data.labels import as_text
from cloneward.data.readers.filesystem import File
from cloneward.data.readers.raw import RawDataset, RawSplit, Split
from cloneward.data.readers.table import read_text
from cloneward.errors import InputError

_IMAGE_BYTES = 3 * 32 * 32
_BATCH = re.compile(r"(data_batch_\d+|test_batch|train|test)(\.bin)?")
_NAME_FILES = ("batches.meta", "batches.meta.txt", "meta", "fine_label_names.txt")
_ALLOWED = {
    ("_codecs", "encode"): lambda text, _: text.encode("latin-1"),
    ("collections", "OrderedDict"): OrderedDict,
}


def is_cifar(name: str) -> bool:
    return bool(_BATCH.fullmatch(name)) or name in _NAME_FILES


def read_cifar_files(files: Sequence[File], source_name: str) -> RawDataset:
    if len(folders := sorted({str(file.path.parent) for file in files})) > 1:
        raise InputError(
            f"{source_name} holds several data sets ({', '.join(folders)}). Give the path of one."
        )
    raw = RawDataset({})
    batches: dict[Split, list[RawSplit]] = {}
    for file in files:
        name = file.path.name.lower()
        if name.endswith(".txt"):
            raw.class_names = read_text(file, raw.notes).split()
        elif name in _NAME_FILES:
            with _unpickled(file) as fields:
                raw.class_names = list(fields.get("fine_label_names", fields.get("label_names", []))) or None
        else:
            batch = _binary_batch(file) if name.endswith(".bin") else _pickled_batch(file)
            batches.setdefault("test" if name.startswith("test") else "train", []).append(batch)
    for split, listed in batches.items():
        images = np.concatenate([np.asarray(batch.images) for batch in listed]).reshape(-1, 3, 32, 32)
        raw.splits[split] = RawSplit(images, np.concatenate([np.asarray(batch.labels) for batch in listed]))
    return raw


def _binary_batch(file: File) -> RawSplit:
    # CIFAR-100's records start with a coarse label, before the fine one.
    labels = 1 if "batch" in file.path.name.lower() else 2
    content = file.read()
    if not content or len(content) % (labels + _IMAGE_BYTES):
        raise _damaged(file)
    records = np.frombuffer(content, np.uint8).reshape(-1, labels + _IMAGE_BYTES)
    return RawSplit(records[:, labels:], records[:, labels - 1])


def _pickled_batch(file: File) -> RawSplit:
    with _unpickled(file) as fields:
        labels = [int(label) for label in fields.get("fine_labels") or fields["labels"]]
        state = getattr(fields["data"], "state", [fields["data"]])
        (content,) = (value for value in state if isinstance(value, bytes | bytearray))
        return RawSplit(np.frombuffer(content, np.uint8).reshape(len(labels), _IMAGE_BYTES), labels)


class _Placeholder:
    """Stands for all that is not allowed. That includes numpy's arrays, which can hold raw pointers."""

    def __init__(self, *state: Any) -> None:
        self.state = state

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle._Unpickler):  # the one in C allocates gigabytes for a damaged memo index
    def find_class(self, module: str, name: str) -> Any:
        return _ALLOWED.get((module, name), _Placeholder)


@contextmanager
def _unpickled(file: File) -> Iterator[dict[str, Any]]:
    stream = io.BytesIO(file.read())
    try:
        yield {as_text(key): value for key, value in _Unpickler(stream, encoding="bytes").load().items()}
    except Exception as error:  # a damaged pickle raises many kinds
        raise _damaged(file) from error


def _damaged(file: File) -> InputError:
    return InputError(f"{file.name} is cut short, or not a file of CIFAR. Download or copy it again.")
