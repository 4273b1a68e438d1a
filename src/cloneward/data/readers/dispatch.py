"""Picking the reader for a file or a folder, or saying how to convert one that has none."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cloneward.data.readers import named_arrays
from cloneward.data.readers.filesystem import File, Tree, archive_tree, folder_tree
from cloneward.data.readers.image_folder import read_class_list, read_image_files
from cloneward.data.readers.named_arrays import CIFAR_NAME, IDX_NAME, read_array_files, read_arrow_files
from cloneward.data.readers.parts import Part, Source
from cloneward.data.readers.table import is_pixel_table, read_pixel_tables
from cloneward.data.splits import join_parts
from cloneward.errors import InputError, counted, listed

_TO_FOLDERS = "Write its images to one folder a class, with {}."
_TO_PNG = "Convert the images to PNG, with {}."
_TO_NPZ = "Read it with {}, and save x and y with numpy.savez."
_OTHER_FORMATS = {
    "pkl|pickle|p|pt|pth|joblib": "pickled, and loading that can run code. Save it as .npz.",
    "mat": "MATLAB data. " + _TO_NPZ.format("scipy.io.loadmat"),
    "safetensors": "safetensors. If it holds images, save them as x and y with numpy.savez.",
    "tfrecord[^/]*": "TFRecord. " + _TO_FOLDERS.format("tf.data.TFRecordDataset"),
    "l?mdb": "LMDB. " + _TO_FOLDERS.format("the lmdb package"),
    "rec": "MXNet RecordIO. " + _TO_FOLDERS.format("mxnet.recordio"),
    "beton": "FFCV data. " + _TO_FOLDERS.format("ffcv's Loader"),
    "db|sqlite": "an SQLite database. " + _TO_FOLDERS.format("sqlite3"),
    "zarr(/.*)?": "Zarr. " + _TO_NPZ.format("zarr.open"),
    "nc": "NetCDF. " + _TO_NPZ.format("xarray"),
    "arff": "ARFF. " + _TO_NPZ.format("scipy.io.arff"),
    "rds|rdata": "R data. Save it with write.csv, one image a row.",
    "dcm|dicom": "DICOM. " + _TO_PNG.format("pydicom"),
    "nii(.gz)?": "NIfTI. " + _TO_PNG.format("nibabel"),
    "fits": "FITS. " + _TO_PNG.format("astropy"),
    "dng|cr2|cr3|nef|arw|orf|raf|rw2|pef": "camera raw. " + _TO_PNG.format("rawpy"),
    "jxl": "JPEG XL. " + _TO_PNG.format("djxl"),
    "svg|eps|pdf|psd|exr|hdr|tga|ico|pcx": "a format that is not read. " + _TO_PNG.format("ImageMagick"),
    "mp4|avi|mov|mkv|webm": "video. Save its frames as PNG, with ffmpeg.",
    "xlsx?|ods": "a spreadsheet. Save it as CSV, in UTF-8.",
    "jsonl?|xml|cls": "JSON, XML or a WebDataset label. Put the file names and labels in a CSV file.",
    "7z|rar|zst|gz|bz2|xz": "compressed in a way that is not read. Unpack it.",
}
"""By the pattern of its suffix, what a file is and how to convert it."""
_NEVER_IMAGES = re.compile(r"\.(txt|md|[ct]sv|ya?ml|py|html|bak|orig|tmp|part)$|~$")
_ARCHIVE = re.compile(r"\.(zip|tgz|tar(\.gz|\.bz2|\.xz)?)$")
_TABLE = re.compile(r"^(?!.*submission).*\.[ct]sv$")  # a competition's sample submission holds no data
_READERS: dict[str, tuple[str, Callable[[Sequence[File], Source], Iterable[Part]]]] = {
    ".npz files": (r"\.npz$", read_array_files),
    ".npy files": (r"\.npy$", read_array_files),
    "Parquet files": (r"\.parquet$", read_arrow_files),
    "Arrow files": (r"^(?!cache-).*\.(arrow|feather)$", read_arrow_files),  # not Hugging Face's cache
    "HDF5 files": (r"\.(h5|hdf5?|he5)$", read_array_files),
    "IDX files": (IDX_NAME, named_arrays.read_idx_files),
    "CIFAR batches": (CIFAR_NAME, named_arrays.read_cifar_files),
    "tables of pixels": (_TABLE.pattern, read_pixel_tables),
}
"""Each kind of file, with the pattern of its name in lower case and its reader."""
_DOUBTFUL = {"Arrow files", "HDF5 files", "tables of pixels"}
"""Beside other data these are likelier a model or its features, however large they are."""
_MOST_PREVIEWS = 8
_HUGGING_FACE_FILES = {"dataset_dict.json", "dataset_info.json", "state.json"}


def read_path(path: Path, source: Source) -> None:
    """Read the data set in a file or a folder."""
    if path.is_dir():
        read_tree(folder_tree(path), source)
    elif path.suffix.lower() not in (".csv", ".tsv", ".txt"):
        labels = path.with_name(re.sub(r"idx[34]", "idx1", path.name.replace("images", "labels")))
        has_labels = re.search(IDX_NAME, path.name.lower()) and labels != path and labels.is_file()
        read_tree(Tree(str(path), list(map(File.on_disk, [path, labels] if has_labels else [path]))), source)
    elif is_pixel_table(file := File.on_disk(path)):
        source.form = "a table of pixels"
        join_parts(read_pixel_tables([file], source), source)
    else:
        tree = _with_unnamed_images(folder_tree(path.parent))
        join_parts(read_image_files([file], tree, source, explicit=True), source)
        read_class_list(tree, source)


def read_tree(tree: Tree, source: Source, *, in_archive: bool = False) -> None:
    """Read the main kind of data among some files, and note the files that are skipped."""
    tree = _with_unnamed_images(tree)
    kinds: dict[str | None, list[File]] = {}
    for file in tree.files:
        kinds.setdefault(_kind(file), []).append(file)
    if (kind := _main_kind(kinds, in_archive)) is None:
        if archives := kinds.get("archives"):
            raise InputError(f"{tree.name} holds only archives, such as {archives[0].path}. Unpack them.")
        if known := max(filter(_other_format, tree.files), key=lambda file: file.size, default=None):
            raise InputError(f"{known.name} is {_other_format(known)}")
        raise InputError(
            f"Found no images in {tree.name}. Give image files in class folders or with a CSV file, a table "
            "of pixels, .npz, HDF5, IDX, CIFAR's batches, Parquet or Arrow, or a zip or tar archive of them."
        )
    source.form, files = kind, kinds.pop(kind)
    skipped = [file for own in kinds.values() for file in own if file.path.name not in _HUGGING_FACE_FILES]
    if kind == "archives":
        read_tree(archive_tree(files[0]), source, in_archive=True)
    else:
        tables = [file for file in skipped if kind == "image files" and _TABLE.search(file.path.name.lower())]
        _, read = _READERS.get(kind, ("", None))
        join_parts(read(files, source) if read else read_image_files(tables, tree, source), source)
        used = {*tables, read_class_list(tree, source)}
        skipped = [file for file in skipped if file not in used]
    if skipped:
        source.notes.append(_skipped_note(skipped))


def _with_unnamed_images(tree: Tree) -> Tree:
    """Downloads often have no extension, or one such as `.jpg_large`."""

    def marked(file: File) -> File:
        # Camera raw files must not be tried: Pillow would take their thumbnail for a TIFF.
        is_known = file.is_image or _NEVER_IMAGES.search(file.path.name.lower()) or _other_format(file)
        if not (is_known or _kind(file)):
            with suppress(InputError), warnings.catch_warnings(action="ignore"), file.image():
                return replace(file, has_image_content=True)
        return file

    return replace(tree, files=list(map(marked, tree.files)))


def _kind(file: File) -> str | None:
    if file.is_image:
        return "image files"
    name = file.path.name.lower()
    if _ARCHIVE.search(name):
        return "archives"
    kind = next((kind for kind, (pattern, _) in _READERS.items() if re.search(pattern, name)), None)
    return None if kind == "tables of pixels" and not is_pixel_table(file) else kind


def _main_kind(kinds: dict[str | None, list[File]], in_archive: bool) -> str | None:
    """A preview image beside an .npz file is not the data, nor is a small array beside photos."""
    images = kinds.get("image files", [])
    previews = len(images) <= _MOST_PREVIEWS and len({file.path.parent for file in images}) == 1

    def rank(kind: str) -> tuple[int, int]:
        doubtful = kind in _DOUBTFUL and not previews
        return 0 if doubtful else 1 if kind == "archives" else 2, sum(file.size for file in kinds[kind])

    one_archive = len(kinds.get("archives", ())) == 1 and not in_archive
    readable = [kind for kind in kinds if kind and (kind != "archives" or one_archive)]
    return max(readable, key=rank, default=None)


def _other_format(file: File) -> str | None:
    name = file.name.lower() if ".zarr/" in file.name.lower() else file.path.name.lower()
    return next((text for end, text in _OTHER_FORMATS.items() if re.search(rf"\.({end})$", name)), None)


def _skipped_note(files: Sequence[File]) -> str:
    first = {file.path.suffix.lower(): file for file in reversed(files)}
    counts = Counter(file.path.suffix.lower() for file in files).most_common()
    kinds = (f"{first[end].path} and {n - 1:,} like it" if n > 1 else first[end].path for end, n in counts)
    known = (f" {first[end].path} is {text}" for end, _ in counts if (text := _other_format(first[end])))
    return f"Skipped {counted(len(files), 'other file')}: {listed(kinds)}.{next(known, '')}"
