"""IDX, the format of MNIST and its relatives, gzipped or not."""

import gzip
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cloneward.data.readers.filesystem import File
from cloneward.data.readers.raw import RawDataset, RawSplit, Split, split_named
from cloneward.errors import InputError
from cloneward.limits import check_expansion, check_memory

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def is_idx(name: str) -> bool:
    return bool(re.search(r"[-._](idx\d?([-._](ubyte|byte|short|int|float|double))?|ubyte)(\.gz)?$", name))


def read_idx_files(files: Sequence[File], source_name: str) -> RawDataset:
    chosen: dict[tuple[Split, bool], File] = {}
    for file in files:
        name = file.path.name.lower()
        key = split_named(*file.path.parts[::-1]), "label" in name or "idx1" in name
        if _origin(chosen.setdefault(key, file)) != _origin(file):
            raise InputError(
                f"{source_name} holds several data sets ({chosen[key].path}, {file.path}). "
                "Give the path of one."
            )
    splits = {}
    for (split, is_labels), file in chosen.items():
        if not is_labels:
            labels = chosen.get((split, True))
            splits[split] = RawSplit(
                read_idx(file), read_idx(labels) if labels else None, origin=str(file.path)
            )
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
