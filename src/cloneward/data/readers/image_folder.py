"""Image files with one folder a class, with or without a folder a split above those."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from cloneward.data.decode.image_files import lazy_image
from cloneward.data.readers.filesystem import File, Tree
from cloneward.data.readers.raw import RawDataset, RawSplit, Split, split_named
from cloneward.errors import InputError

_NOT_CLASSES = {"images", "image", "img", "imgs", "data", "unknown", "unlabeled", "unlabelled"}


def read_image_folder(images: Sequence[File], tree: Tree) -> RawDataset:
    raw = RawDataset({})
    empty: set[str] = set()
    used = 0
    for split, root in _split_roots(images).items():
        inside = _under(images, root)
        root = _below_wrappers(inside, root, split)
        depth = len(root.parts)
        labelled = [file for file in inside if len(file.path.parts) > depth + 1]
        if not labelled:
            raw.splits[split] = RawSplit([lazy_image(file) for file in inside])
        elif len(labelled) < len(inside) / 2:
            raise InputError(
                f"{tree.name} has images both in class folders and beside them, in {root}/. "
                "Put each in its class's folder, or list them in a CSV file with their labels."
            )
        else:
            labels = [file.path.parts[depth] for file in labelled]
            raw.splits[split] = RawSplit([lazy_image(file) for file in labelled], labels)
            occupied = set(_folders_in(_under(tree.files, root), root))
            empty |= {path.name for path in tree.folders if path.parent == root} - occupied
        used += len(raw.splits[split].images)
    raw.other_labels = sorted(empty - {""})
    if used < len(images):
        raw.notes.append(
            f"{len(images) - used:,} images lie outside the class folders, so they are not used."
        )
    return raw


def _split_roots(images: Sequence[File]) -> dict[Split, PurePosixPath]:
    roots: dict[Split, PurePosixPath] = {}
    root = PurePosixPath()
    while True:
        folders = _folders_in(images, root)
        named = [name for name in folders if split_named(name) != "all"]
        splits = {split_named(name): root / name for name in named}
        # Beside `bus` and `car`, `train` is a class. Among many, so are `bullet_train` and `test_tube`.
        are_classes = len(folders) > 2 * len(named) and not any(
            _folders_in(_under(images, root / name), root / name) for name in named
        )
        if (len(splits) > 1 and not are_classes) or len(named) == len(folders) == 1:
            if len(named) > len(splits):
                raise InputError(
                    f"Cannot tell the splits among {', '.join(named)}. Keep one folder for each."
                )
            roots = splits
        if len(folders) != 1 or _has_direct_images(images, root):
            return roots or {"all": root}
        root /= folders[0]


def _below_wrappers(images: Sequence[File], root: PurePosixPath, split: Split) -> PurePosixPath:
    """Steps into a lone folder that is no class, as in `train/train/` or `test/images/`."""
    while len(folders := _folders_in(images, root)) == 1 and not _has_direct_images(images, root):
        if folders[0].lower() not in _NOT_CLASSES and split_named(folders[0]) != split:
            break
        root /= folders[0]
    return root


# These compare parts, since pathlib's own methods take seconds for tens of thousands of files.
def _under(files: Sequence[File], root: PurePosixPath) -> list[File]:
    parts = root.parts
    return [file for file in files if file.path.parts[: len(parts)] == parts]


def _has_direct_images(images: Sequence[File], root: PurePosixPath) -> bool:
    parts = root.parts
    return any(file.path.parts[:-1] == parts for file in images)


def _folders_in(images: Sequence[File], root: PurePosixPath) -> list[str]:
    depth = len(root.parts)
    return sorted({file.path.parts[depth] for file in images if len(file.path.parts) > depth + 1})
