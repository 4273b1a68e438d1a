"""HDF5, whose arrays are named as those of an .npz file are. A group may name the split."""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from cloneward.data.readers.filesystem import File
from cloneward.data.readers.npz import key_in_split, read_named_arrays
from cloneward.data.readers.raw import RawDataset
from cloneward.data.splits.names import known_splits, part_name
from cloneward.errors import InputError, first_line
from cloneward.limits import check_expansion, check_memory

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5")


def read_hdf5_files(files: Sequence[File], source_name: str) -> RawDataset:
    try:
        import h5py
    except ImportError:
        raise InputError(f"{source_name} is HDF5. To read it: pip install 'cloneward[hdf5]'.") from None
    splits = known_splits([part_name(file.path) for file in files]) if len(files) > 1 else {}
    arrays: dict[str, tuple[File, Any]] = {}
    with ExitStack() as stack:
        for file in files:
            stream, name, found = stack.enter_context(file.open()), part_name(file.path), dict[str, Any]()
            with _reading(file):
                stack.enter_context(h5py.File(stream)).visititems(found.__setitem__)
            found = {path: item for path, item in found.items() if isinstance(item, h5py.Dataset)}
            for key, array in _without_wrapper(found).items():
                # Those of a file that is no split get keys that mean nothing, and are listed as unused.
                own = (
                    f"{name}/{key}"
                    if splits and name not in splits
                    else key_in_split(key, splits.get(name, "all"))
                )
                if arrays.setdefault(own, (file, array))[0] is not file:
                    raise InputError(
                        f"{source_name} holds several data sets ({arrays[own][0].path}, {file.path}). "
                        "Give the path of one."
                    )
        return read_named_arrays(arrays, lambda key: _read_array(*arrays[key]), source_name)


def _without_wrapper(arrays: dict[str, Any]) -> dict[str, Any]:
    """Drops a group that holds everything, as in `mnist/train/x`."""
    common = posixpath.commonpath([posixpath.dirname(path) for path in arrays] or [""])
    start = len(common) + 1 if common and not known_splits([common]) else 0
    return {path[start:]: array for path, array in arrays.items()}


def _read_array(file: File, array: Any) -> Any:
    if array.external or array.is_virtual:
        raise InputError(f"{array.name} in {file.name} is kept in other files. Save it within the HDF5 file.")
    check_expansion(file.size, array.nbytes, file.name)
    check_memory(2 * array.nbytes, f"{array.name} in {file.name}")
    with _reading(file):
        return np.atleast_1d(array[()])


@contextmanager
def _reading(file: File) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # h5py raises many kinds
        raise InputError(
            f"Cannot read {file.name} as HDF5: {first_line(error).rstrip('.')}. Download or save it again."
        ) from error
