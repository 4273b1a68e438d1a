"""The files of MNIST and its relatives (IDX), and of CIFAR, as they were published."""

import gzip
import io
import math
import pickle
import re
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cloneward.data.labels import as_text
from cloneward.data.readers.filesystem import File
from cloneward.data.readers.raw import RawDataset, RawSplit, Split, several_data_sets, split_named
from cloneward.data.readers.table import read_text
from cloneward.data.splits import Part, join_parts
from cloneward.errors import InputError
from cloneward.limits import check_expansion, check_memory
from cloneward_runtime.shape import ImageShape

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CIFAR = ImageShape(3, 32, 32)
_BATCH = re.compile(r"(data_batch_\d+|test_batch|train|test)(\.bin)?")
_NAME_FILES = ("batches.meta", "batches.meta.txt", "meta", "fine_label_names.txt")
_ALLOWED = {
    ("_codecs", "encode"): lambda text, _: text.encode("latin-1"),
    ("collections", "OrderedDict"): OrderedDict,
}


def is_idx(name: str) -> bool:
    """Say whether a name in lower case is that of an IDX file."""
    return bool(re.search(r"[-._](idx\d?([-._](ubyte|byte|short|int|float|double))?|ubyte)(\.gz)?$", name))


def read_idx_files(files: Sequence[File], source_name: str) -> RawDataset:
    """Read the IDX files of images and of labels, a pair for each split."""
    chosen: dict[tuple[Split, bool], File] = {}
    for file in files:
        name = file.path.name.lower()
        key = split_named(*file.path.parts[::-1]), "label" in name or "idx1" in name
        if _origin(chosen.setdefault(key, file)) != _origin(file):
            raise several_data_sets(source_name, (chosen[key].path, file.path))
    splits = {}
    for (split, is_labels), file in chosen.items():
        if not is_labels:
            labels = read_idx(chosen[split, True]) if (split, True) in chosen else None
            splits[split] = RawSplit(read_idx(file), labels, origin=str(file.path))
        elif (split, False) not in chosen:
            raise InputError(
                f"{file.name} holds labels, and their images are missing. Put both in one folder."
            )
    return RawDataset(splits)


def _origin(file: File) -> tuple[str, ...]:
    """The same for copies of one file: torchvision keeps it unpacked too, Kaggle in a folder of its name."""
    folders = [name for name in file.path.parent.parts if not is_idx(name.lower())]
    return *folders, re.sub(r"\W", "", file.path.name.lower().removesuffix(".gz"))


def read_idx(file: File) -> NDArray[Any]:
    """Read the array in one IDX file, which may be gzipped."""
    with file.open() as raw:
        packed = raw.read(2) == b"\x1f\x8b"
        raw.seek(0)
        stream = gzip.GzipFile(fileobj=raw) if packed else raw
        magic = stream.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _TYPES or not 1 <= magic[3] <= 4:
            raise InputError(f"{file.name} does not start as an IDX file does. Replace it or remove it.")
        shape = [int.from_bytes(stream.read(4)) for _ in range(magic[3])]
        dtype = np.dtype(_TYPES[magic[2]])
        size = math.prod(shape) * dtype.itemsize
        if packed:
            check_expansion(file.size, size, file.name)
        check_memory(size if packed else min(size, file.size), file.name)
        content = stream.read(size + 1 if packed else -1)
    if len(content) != size or not size:
        raise InputError(
            f"{file.name} does not hold the {'x'.join(map(str, shape))} values that its header promises. "
            "Download or copy it again."
        )
    return np.frombuffer(content, dtype).reshape(shape)


def is_cifar(name: str) -> bool:
    """Say whether a name in lower case is that of one of CIFAR's files."""
    return bool(_BATCH.fullmatch(name)) or name in _NAME_FILES


def read_cifar_files(files: Sequence[File], source_name: str) -> RawDataset:
    """Read the batches and the class names of CIFAR-10 or CIFAR-100, binary or pickled."""
    if len(folders := sorted({str(file.path.parent) for file in files})) > 1:
        raise several_data_sets(source_name, folders)
    parts, notes, class_names = [], list[str](), None
    for file in files:
        name = file.path.name.lower()
        if name.endswith(".txt"):
            class_names = read_text(file, notes).split()
        elif name in _NAME_FILES:
            with _unpickled(file) as fields:
                class_names = list(fields.get("fine_label_names", fields.get("label_names", []))) or None
        else:
            batch = _binary_batch(file) if name.endswith(".bin") else _pickled_batch(file)
            parts.append(Part("test" if name.startswith("test") else "train", file.name, batch))
    return RawDataset(join_parts(parts, source_name).splits, class_names, notes=notes)


def _binary_batch(file: File) -> RawSplit:
    # CIFAR-100's records start with a coarse label, before the fine one.
    labels = 1 if "batch" in file.path.name.lower() else 2
    content = file.read()
    if not content or len(content) % (labels + _CIFAR.size):
        raise _damaged(file)
    records = np.frombuffer(content, np.uint8).reshape(-1, labels + _CIFAR.size)
    return RawSplit(records[:, labels:].reshape(-1, *_CIFAR), records[:, labels - 1])


def _pickled_batch(file: File) -> RawSplit:
    with _unpickled(file) as fields:
        labels = [int(label) for label in fields.get("fine_labels") or fields["labels"]]
        state = getattr(fields["data"], "state", [fields["data"]])
        (content,) = (value for value in state if isinstance(value, bytes | bytearray))
        return RawSplit(np.frombuffer(content, np.uint8).reshape(len(labels), *_CIFAR), labels)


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
