"""Picks the reader for a file or a folder. A new format is added to `_kind` and `_READERS`."""

import re
from pathlib import Path

from cloneward.data.readers.cifar import is_cifar, read_cifar_files
from cloneward.data.readers.class_lists import with_class_list
from cloneward.data.readers.csv_labels import is_table, read_csv_labels
from cloneward.data.readers.filesystem import ARCHIVE_SUFFIXES, File, Tree, archive_tree, folder_tree
from cloneward.data.readers.idx import is_idx, read_idx_files
from cloneward.data.readers.image_folder import read_image_folder
from cloneward.data.readers.npz import read_npy_files, read_npz_files
from cloneward.data.readers.parquet import read_parquet_files
from cloneward.data.readers.raw import RawDataset
from cloneward.errors import InputError

_FORMATS = (
    "Give image files in class folders or with a CSV file, .npz, IDX, CIFAR's batches or Parquet, "
    "or a zip or tar archive of one of those."
)
_READERS = {
    "IDX files": read_idx_files,
    "CIFAR batches": read_cifar_files,
    ".npz files": read_npz_files,
    ".npy files": read_npy_files,
    "Parquet files": read_parquet_files,
}


def read_path(path: Path) -> RawDataset:
    if path.is_dir():
        return read_tree(folder_tree(path))
    file = File.on_disk(path)
    if path.suffix.lower() in (".csv", ".tsv", ".txt"):
        tree = folder_tree(path.parent)
        if raw := read_csv_labels([file], tree, explicit=True):
            return with_class_list(raw, tree)
        raise InputError(
            f"{path} names no image file in or under its folder. Give it a column of file names."
        )
    files = [file]
    if is_idx(path.name.lower()):
        labels = path.with_name(re.sub(r"idx[34]", "idx1", path.name.replace("images", "labels")))
        files += [File.on_disk(labels)] if labels != path and labels.is_file() else []
    return read_tree(Tree(str(path), files))


def read_tree(tree: Tree, *, in_archive: bool = False) -> RawDataset:
    kinds: dict[str, list[File]] = {}
    for file in tree.files:
        if kind := _kind(file):
            kinds.setdefault(kind, []).append(file)
    archives = kinds.pop("archives", [])
    if kinds:
        # A preview image beside an .npz file is not the data, nor is a small array beside photos.
        kind = max(kinds, key=lambda kind: sum(file.size for file in kinds[kind]))
        files = kinds.pop(kind)
        raw = _read_images(files, tree) if kind == "image files" else _READERS[kind](files, tree.name)
        if kinds:
            raw.notes.append(f"The {kind} in {tree.name} were read, and not its {' or '.join(kinds)}.")
        return with_class_list(raw, tree)
    if len(archives) == 1 and not in_archive:
        return read_tree(archive_tree(archives[0]), in_archive=True)
    if archives:
        raise InputError(f"{tree.name} holds only archives, such as {archives[0].path}. Unpack them first.")
    if any(file.path.suffix.lower() in (".pkl", ".pickle", ".pt", ".pth") for file in tree.files):
        raise InputError(
            f"The data in {tree.name} is pickled, and loading that can run code. Save it as .npz."
        )
    raise InputError(f"Found no images in {tree.name}. {_FORMATS}")


def _kind(file: File) -> str | None:
    if file.is_image:
        return "image files"
    name = file.path.name.lower()
    kinds = {
        "archives": name.endswith(ARCHIVE_SUFFIXES),
        ".npz files": name.endswith(".npz"),
        ".npy files": name.endswith(".npy"),
        "Parquet files": name.endswith(".parquet"),
        "IDX files": is_idx(name),
        "CIFAR batches": is_cifar(name),
    }
    return next((kind for kind, matches in kinds.items() if matches), None)


def _read_images(images: list[File], tree: Tree) -> RawDataset:
    tables = [file for file in tree.files if is_table(file)]
    listed = read_csv_labels(tables, tree) if tables else None
    if listed and listed.has_labels:
        return listed
    raw = read_image_folder(images, tree)
    if tables and not raw.has_labels:
        raw.notes.append(f"{tables[0].path} gives no label to any of the images, so they have none.")
    return raw
