"""Arrays of images and labels: in a mapping, or in .npz, .npy, HDF5, IDX, CIFAR, Parquet or Arrow files."""

import gzip
import io
import json
import math
import pickle
import posixpath
import re
import tokenize
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from cloneward.data.labels import as_text
from cloneward.data.readers import parts as naming
from cloneward.data.readers.filesystem import File, archive_tree, wrap_io_errors
from cloneward.data.readers.parts import Part, Source, part_name
from cloneward.data.readers.table import FEWEST_PIXELS, SPLIT, read_text, says
from cloneward.errors import InputError, listed
from cloneward.limits import check_expansion, check_memory
from cloneward_runtime.shape import ImageShape

IMAGE_KEYS = ("x", "images", "image", "imgs", "img", "data", "inputs", "features", "pixels", "pixelvalues")
LABEL_KEYS = ("y", "labels", "label", "targets", "target", "finelabels", "finelabel", "class", "category")
ROLES = {
    **dict.fromkeys((*IMAGE_KEYS, "xs", "arr0"), "images"),
    **dict.fromkeys((*LABEL_KEYS, "ys", "arr1"), "labels"),
    **dict.fromkeys(("classnames", "labelnames", "targetnames", "classes"), "class names"),
}
_SPLIT = "|".join([*naming.SPLIT_WORDS, "holdout", "heldout", "evaluation", "eval"])
IDX_NAME = r"[-._](idx\d?([-._](ubyte|byte|short|int|float|double))?|ubyte)(\.gz)?$"
CIFAR_NAME = (
    r"^((data_batch_\d+|test_batch|train|test)(\.bin)?|meta|batches\.meta(\.txt)?|fine_label_names\.txt)$"
)
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_AGAIN = "It may be cut short. Download or copy it again."
_CIFAR = ImageShape(3, 32, 32)
_ALLOWED = {"_codecs.encode": lambda x, _: x.encode("latin-1"), "collections.OrderedDict": OrderedDict}


class Array(NamedTuple):
    """An array that is read only if it is used."""

    key: str
    read: Callable[[], Any]
    name: str
    """How a message names it."""
    within: str = ""
    """The name of its file or folder, which tells its split if its key does not."""


def read_named_arrays(arrays: Sequence[Array], source: Source) -> list[Part]:
    """Pair the images among some arrays with their labels and class names."""
    keys = [array.key for array in arrays]
    advice = "Name them x and y, or x_train, y_train, x_test and y_test."
    if "arr_2" in keys:
        raise InputError(f"The arrays in {source.name} have no names, and their order is no guide. {advice}")
    splits = naming.choose_splits(array.within for array in arrays)
    chosen: dict[tuple[str, str], Array] = {}
    for array in arrays:
        split, rest = parse_key(array.key)
        if array.within in splits and (role := ROLES.get(rest or "x") or (len(arrays) == 1 and "images")):
            earlier = chosen.setdefault((split or splits[array.within], role), array)
            if earlier is not array:
                raise InputError(
                    f"{source.name} holds several data sets: both {earlier.name} and {array.name} are "
                    f"{role}. Keep one, or give the path of one."
                )
    parts, used = [], set[Array | None]()
    for (split, role), images in chosen.items():
        if role == "images":
            labels = chosen.get((split, "labels"))
            names = chosen.get((split, "class names")) or chosen.get(("all", "class names"))
            classes = np.ravel(names.read()).tolist() if names else None
            parts.append(Part(split, images.name, images.read(), labels and labels.read(), (), classes))
            used |= {images, labels, names}
    if not parts:
        raise InputError(f"Found no images in {source.name} among its keys ({listed(keys, 12)}). {advice}")
    if unused := [array.name for array in arrays if array not in used]:
        advice = " If one holds the labels, name it y." if all(p.labels is None for p in parts) else ""
        source.notes.append(f"These arrays in {source.name} are not used: {listed(unused, 12)}.{advice}")
    return parts


def parse_key(key: str) -> tuple[str, str]:
    """Return a key's split, if it has one, and the rest. `X_train` and `train_set_x` give train and x."""
    if match := re.fullmatch(f"({_SPLIT})(?:set)?(.*)|(.*?)({_SPLIT})", _plain(key)):
        word = match[1] or match[4]
        return naming.SPLIT_WORDS.get(word, word), match[2] or match[3] or ""
    return "", _plain(key) or key


def first_key(keys: Iterable[Any], usual: Sequence[str]) -> Any:
    """Return the key that comes first among the usual ones, in any spelling, or else None."""
    spellings = {_plain(key): key for key in keys}
    return next((spellings[key] for key in usual if key in spellings), None)


def _plain(key: object) -> str:
    return re.sub(r"[^a-z0-9]", "", str(key).lower())


def read_array_files(files: Sequence[File], source: Source) -> list[Part]:
    """Read one .npz or HDF5 file, or one for each split. A .npy file is named by its key."""
    arrays = []
    for file in files:
        prefix, within = (f"{file.path}/", part_name(file.path)) if len(files) > 1 else ("", "")
        if (suffix := file.path.suffix.lower()) == ".npy":
            within = part_name(file.path.parent / "x")
            arrays.append(Array(file.path.stem, partial(_read_npy, file), str(file.path), within))
        elif suffix == ".npz":
            members = {str(each.path).removesuffix(".npy"): each for each in archive_tree(file).files}
            arrays += [Array(key, partial(_read_npy, members[key]), prefix + key, within) for key in members]
        else:
            arrays += [Array(key, read, prefix + key, within) for key, read in _hdf5_arrays(file).items()]
    return read_named_arrays(arrays, source)


def _read_npy(file: File) -> NDArray[Any]:
    check_memory(file.size, file.name)
    with file.open() as stream:
        try:
            # Not np.load, which also opens archives, whose size has not been checked.
            return np.lib.format.read_array(stream, allow_pickle=False)
        except (ValueError, MemoryError, OverflowError, SyntaxError, tokenize.TokenError) as error:
            if "allow_pickle" in str(error):
                raise InputError(
                    f"{file.name} holds Python objects, and loading those can run code. "
                    "Save it as an array of numbers or strings, for instance after .astype(str)."
                ) from error
            raise InputError(f"{file.name} is cut short, or not a numpy array. Save it again.") from error


def _hdf5_arrays(file: File) -> dict[str, Callable[[], Any]]:
    with _opened_hdf5(file) as opened:
        opened.visititems((items := dict[str, Any]()).__setitem__)
        paths = [path for path, item in items.items() if hasattr(item, "nbytes")]
    # A group may hold everything, as in `mnist/train/x`.
    common = posixpath.commonpath([posixpath.dirname(path) for path in paths] or [""])
    start = len(common) + 1 if common and naming.split_named(common) == "all" else 0
    return {path[start:]: partial(_read_hdf5, file, path) for path in paths}


def _read_hdf5(file: File, path: str) -> NDArray[Any]:
    with _opened_hdf5(file) as opened:
        array = opened[path]
        if array.external or array.is_virtual:
            raise InputError(f"{path} in {file.name} is kept in other files. Save it within the HDF5 file.")
        check_expansion(file.size, array.nbytes, file.name)
        check_memory(2 * array.nbytes, f"{path} in {file.name}")
        return np.atleast_1d(array[()])


@contextmanager
def _opened_hdf5(file: File) -> Iterator[Any]:
    try:
        import h5py
    except ImportError:
        raise InputError(f"{file.name} is HDF5. To read it: pip install 'cloneward[hdf5]'.") from None
    explained = wrap_io_errors(f"{file.name} as HDF5", Exception, fix="Download or save it again.")
    with file.open() as stream, explained, h5py.File(stream) as opened:  # h5py raises many kinds of error
        yield opened


def read_idx_files(files: Sequence[File], source: Source) -> list[Part]:
    """Read the IDX files of images and of labels, a pair for each split."""
    arrays: dict[tuple[str, ...], Array] = {}
    for file in files:
        name, split = file.path.name.lower(), naming.split_named(*file.path.parts[::-1])
        key = f"{'y' if 'label' in name or 'idx1' in name else 'x'} {'' if split == 'all' else split}"
        # There may be copies: torchvision keeps a file unpacked too, and Kaggle in a folder of its name.
        folders = [folder for folder in file.path.parent.parts if not re.search(IDX_NAME, folder.lower())]
        original = *folders, re.sub(r"\W", "", name.removesuffix(".gz"))
        arrays.setdefault(original, Array(key, partial(read_idx, file), str(file.path)))
    return read_named_arrays(list(arrays.values()), source)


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
        raise InputError(f"{file.name} does not hold as many values as its header promises. {_AGAIN}")
    return np.frombuffer(content, dtype).reshape(shape)


def read_cifar_files(files: Sequence[File], source: Source) -> Iterator[Part]:
    """Read the batches and the class names of CIFAR-10 or CIFAR-100, binary or pickled."""
    if len(folders := sorted({str(file.path.parent) for file in files})) > 1:
        raise InputError(f"{source.name} holds several data sets ({listed(folders)}). Give the path of one.")
    for file in files:
        name = file.path.name.lower()
        with wrap_io_errors(f"{file.name} as CIFAR", Exception, fix=_AGAIN):  # pickle raises many kinds
            if name.endswith(".txt"):
                source.class_names = read_text(file, source.notes).split()
            elif name.endswith("meta"):
                fields = _unpickled(file)
                source.class_names = list(fields.get("fine_label_names") or fields["label_names"])
            else:
                content, labels = _read_batch(file, name)
                images = content.reshape(max(1, len(labels)), *_CIFAR)
                yield Part("test" if name.startswith("test") else "train", file.path.name, images, labels)


def _read_batch(file: File, name: str) -> tuple[NDArray[Any], Any]:
    if name.endswith(".bin"):
        labels = 1 if "batch" in name else 2  # CIFAR-100 has a coarse label before the fine one
        records = np.frombuffer(file.read(), np.uint8).reshape(-1, labels + _CIFAR.size)
        return records[:, labels:], records[:, labels - 1]
    fields = _unpickled(file)
    state = getattr(fields["data"], "state", [fields["data"]])
    (content,) = (value for value in state if isinstance(value, bytes | bytearray))
    return np.frombuffer(content, np.uint8), list(map(int, fields.get("fine_labels") or fields["labels"]))


class _Placeholder:
    """Stands for all that is not allowed. That includes numpy's arrays, which can hold raw pointers."""

    def __init__(self, *state: Any) -> None:
        self.state = state

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle._Unpickler):  # the one in C allocates gigabytes for a damaged memo index
    def find_class(self, module: str, name: str) -> Any:
        return _ALLOWED.get(f"{module}.{name}", _Placeholder)


def _unpickled(file: File) -> dict[str, Any]:
    fields = _Unpickler(io.BytesIO(file.read()), encoding="bytes").load()
    return {as_text(key): value for key, value in fields.items()}


def read_arrow_files(files: Sequence[File], source: Source) -> Iterator[Part]:
    """Read Parquet or Arrow shards as Hugging Face stores image sets, those of the training split first."""
    try:
        import pyarrow
    except ImportError:
        raise InputError(f"To read {files[0].name}: pip install 'cloneward[parquet]'.") from None
    check_memory(2 * sum(file.size for file in files), source.name)
    order = get_args(naming.Split)
    for file in sorted(files, key=lambda file: order.index(naming.split_named(part_name(file.path)))):
        with wrap_io_errors(file.name, pyarrow.ArrowException, UnicodeError, fix="Download it again."):
            yield from _read_shard(_arrow_table(file), file, source.notes)


def _arrow_table(file: File) -> Any:
    import pyarrow.parquet

    with file.open() as stream:
        if file.path.suffix.lower() == ".parquet":
            shard = pyarrow.parquet.ParquetFile(stream)
            groups = map(shard.metadata.row_group, range(shard.num_row_groups))
            check_expansion(file.size, sum(group.total_byte_size for group in groups), file.name)
            return shard.read()
        is_stream = stream.read(6) != b"ARROW1"
        stream.seek(0)
        return (pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file)(stream).read_all()


def _read_shard(table: Any, file: File, notes: list[str]) -> list[Part]:
    names, classes = table.schema.names, _class_columns(table.schema.metadata)
    places = [f"row {row} of {file.name}" for row in range(len(table))]
    pixels, images = _image_columns(table, file, places)
    label = first_key(names, LABEL_KEYS) or next((name for name in classes if name in names), None)
    cells = table[label].to_pylist() if label else []
    labels = [-1 if n is None else n for n in cells] if any(n is not None for n in cells) else None
    split = next((name for name in names if says(name, SPLIT)), None)
    splits = list(map(str, table[split].to_pylist())) if split else []
    if not any(map(naming.is_split_like, set(splits))):
        split, splits = None, []
    if unused := [name for name in names if name not in (*pixels, label, split)]:
        advice = "" if label else " If one holds the labels, name it 'label'."
        notes.append(f"These columns are not used: {listed(unused)}.{advice}")
    whole = Part(part_name(file.path), str(file.path), images, labels, places, classes.get(label))
    return whole.divided(splits)


def _image_columns(table: Any, file: File, places: list[str]) -> tuple[list[str], Any]:
    """The columns that hold the images, and those: encoded, as an array a cell, or with a column a pixel."""
    types = {column.name: str(getattr(column.type, "storage_type", column.type)) for column in table.schema}
    if binary := [name for name in types if "binary" in types[name]]:
        name, images = first_key(binary, IMAGE_KEYS) or binary[0], []
        for cell, place in zip(table[name].to_pylist(), places, strict=True):
            if not isinstance(content := cell.get("bytes") if isinstance(cell, dict) else cell, bytes):
                raise InputError(f"There is no image in {place}. Save the set with its images embedded.")
            images.append(File.from_bytes(file.path, place, content))
        return [name], images
    if nested := first_key((name for name in types if "list" in types[name]), IMAGE_KEYS):
        return [nested], _nested_pixels(table[nested].combine_chunks(), file)
    numbered = [name for name in types if re.search(r"\d", name) and not name.startswith("__")]
    if len(numbered) >= FEWEST_PIXELS:
        return numbered, np.stack([table[name].to_numpy() for name in numbered], 1)
    fix = "Store each image's encoded bytes, as Hugging Face's Image feature does."
    raise InputError(f"{file.name} has no column of images, only {listed(types, 12)}. {fix}")


def _nested_pixels(column: Any, file: File) -> Any:
    values, shape = getattr(column, "storage", column), [len(column)]
    while hasattr(values, "value_lengths"):
        lengths = values.value_lengths().unique().to_pylist() or [0]
        if len(lengths) > 1 or None in lengths:
            raise InputError(f"The arrays in {file.name} differ in size. Store encoded images instead.")
        values, shape = values.flatten(), [*shape, lengths[0]]
    return values.to_numpy(zero_copy_only=False).reshape(shape)


def _class_columns(metadata: dict[bytes, bytes] | None) -> dict[str | None, list[str]]:
    """The class names of each ClassLabel column."""
    try:
        features = json.loads((metadata or {})[b"huggingface"])["info"]["features"]
        return {name: list(feature["names"]) for name, feature in features.items() if "names" in feature}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}
