"""Image files, labelled by their folders or by tables, and the text file that may list their classes."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path, PurePosixPath
from statistics import mode

from cloneward.data.labels import number_labels
from cloneward.data.readers import table as tables
from cloneward.data.readers.filesystem import IMAGE_SUFFIXES, File, Tree, has_image_suffix
from cloneward.data.readers.parts import Part, Source, Split, is_split_like, known_splits, split_named
from cloneward.data.readers.table import DELIMITERS, IMAGE, LABEL, Row, Table, says
from cloneward.errors import InputError, listed

_NOT_CLASSES = {"images", "image", "img", "imgs", "data", "unknown", "unlabeled", "unlabelled"}
_UNIT = r"[(\[].*[)\]]|[-\u2013\u2014]+|[01] ?(/|-|or) ?[01]|str(ing)?|text|int(eger)?|bool(ean)?|flag"

_Exists = Callable[[str], bool]
"""Whether a cell names one of the images."""


def read_image_files(lists: list[File], tree: Tree, source: Source, explicit: bool = False) -> list[Part]:
    """Label a tree's images from tables, or else by folders. `explicit` means that the user gave a table."""
    images, notes = [file for file in tree.files if file.is_image], list[str]()
    index = _ImageIndex(images if lists else [], tree.root)
    parts = [part for file in lists for part in _read_table(file, index, notes, explicit)]
    if explicit and not parts:
        fix = "Give it a column of file names, or one column a pixel, and save it as UTF-8."
        raise InputError(f"{source.name} names no image file in or under its folder. {fix}")
    if by_table := explicit or any(part.labels for part in parts):
        source.form = "image files with a table"
        source.notes += notes
    else:
        parts = list(_read_folders(images, tree, source))
        if lists:
            source.notes.append(f"These tables give no labels: {listed(file.path for file in lists)}.")
    used = {file.name for part in parts for file in part.images}
    if unused := [file.path for file in images if file.name not in used]:
        where = "in no table" if by_table else "outside the splits and their class folders"
        source.notes.append(f"Images {where} are not used, {len(unused):,} in all: {listed(unused, 3)}.")
    return parts


class _Folder:
    """The images in or under a folder, and those of its folders that hold any."""

    def __init__(self, path: PurePosixPath, images: list[File]) -> None:
        self.path, self.images, depth = path, images, len(path.parts)
        self.name, self.nested = path.name, [file for file in images if len(file.path.parts) > depth + 1]
        groups: dict[str, list[File]] = {}
        for file in self.nested:
            groups.setdefault(file.path.parts[depth], []).append(file)
        self.folders = {name: _Folder(path / name, groups[name]) for name in sorted(groups)}
        is_wrapper = len(groups) == 1 and len(self.nested) == len(images)
        self.only = next(iter(self.folders.values())) if is_wrapper else None


def _read_folders(images: list[File], tree: Tree, source: Source) -> Iterator[Part]:
    """Find the splits and the classes of image files from the folders that they are in."""
    folder = _Folder(PurePosixPath(), images)
    splits = _split_folders(folder)
    while folder.only:
        folder = folder.only
        splits = _split_folders(folder) or splits
    for split, root in (splits or {"all": folder}).items():
        origin = f"{root.path}/" if root.path.parts else tree.name
        # A lone folder may be no class, as in `train/train/` or `test/images/`.
        while (lone := root.only) and (lone.name.lower() in _NOT_CLASSES or split_named(lone.name) == split):
            root = lone
        if not root.nested:
            yield Part(split, origin, root.images)
            continue
        if len(root.nested) < len(root.images) / 2:
            problem = f"{tree.name} has images both in class folders and beside them, in {root.path}/."
            raise InputError(f"{problem} Put each in its class's folder, or label them in a CSV file.")
        depth = len(root.path.parts)
        labels = [file.path.parts[depth] for file in root.nested]
        part = Part(split, origin, root.nested, labels, [file.name for file in root.nested])
        yield from part.divided(_splits_in_classes(root, source.notes) if split == "all" else ())
        occupied = {file.path.parts[: depth + 1] for file in tree.files}
        empty = [path for path in tree.folders if path.parent == root.path and path.parts not in occupied]
        source.empty_classes |= {path.name for path in empty} - {""}


def _split_folders(root: _Folder) -> dict[Split, _Folder]:
    """Empty if the folders are classes."""
    folders, chosen = root.folders, known_splits(list(root.folders))
    splits = {split: folders[name] for name, split in chosen.items()}
    others = [folder for name, folder in folders.items() if not is_split_like(name)]
    classes = {inside for name in chosen for inside in folders[name].folders}
    # Beside `bus` and `car`, `train` is a class. Among many, so are `bullet_train` and `test_tube`.
    if len(splits) > 1:
        are_splits = bool(classes) or 2 * len(others) <= len(folders)
    elif len(splits) == len(others) == 1 and len(classes) > 1:
        are_splits = not classes.isdisjoint(others[0].folders)
        splits["all"] = others[0]
    else:
        are_splits = bool(splits) and not others and (len(folders) == 1 or bool(classes))
    if are_splits and len(chosen) > len(set(chosen.values())):
        raise InputError(f"Cannot tell the splits among {', '.join(chosen)}. Keep one folder for each.")
    return splits if are_splits else {}


def _splits_in_classes(root: _Folder, notes: list[str]) -> list[str]:
    """Each image's split in `cat/train/` and `cat/test/`. Says so if the classes may be splits instead."""
    classes = [name for name, folder in root.folders.items() if folder.folders]
    nested = [inside for name in classes for inside in root.folders[name].folders]
    below, depth = sorted(set(nested)), len(root.path.parts)
    are_splits = len(set(known_splits(below).values())) == len(below) > 1
    if are_splits and all(len(file.path.parts) == depth + 3 for file in root.nested):
        return [file.path.parts[-2] for file in root.nested]
    if len(nested) > len(below) > 1 or any(map(is_split_like, classes)):
        notes.append(
            f"The folders {listed(classes)} were taken as classes, and not their subfolders, "
            f"{listed(below)}. If they are splits, name them train and test. If they are data sets, give one."
        )
    return []


def read_class_list(tree: Tree, source: Source) -> File | None:
    """Give a source the class names of the topmost classes.txt or labels.txt, and return that file."""
    lists = [file for file in tree.files if file.path.name.lower() in ("classes.txt", "labels.txt")]
    file = min(lists, key=lambda file: (file.path.name.lower(), len(file.path.parts)), default=None)
    if file and file.path.name.lower() == "classes.txt":
        source.class_names = tables.read_lines(file, source.notes)
        if twice := [name for name, count in Counter(source.class_names).items() if count > 1]:
            source.notes.append(f"{file.path} lists {twice[0]!r} twice. Its images get the later number.")
    elif file:  # labels.txt may as well hold a line for each image
        names = listed_classes(file, source.notes) if any(p.labels for p in source.splits.values()) else []
        with suppress(InputError):
            if names and len(set(names)) == len(names):
                number_labels(replace(source, class_names=names, notes=[]))
                source.class_names = names
                return file
        source.notes.append(f"{file.path} is not a list of the data's classes, so it is not used.")
    return file


def listed_classes(file: File, notes: list[str]) -> list[str]:
    """Read a class name from each line, without the number in `0 cat`, unless the lines name image files."""
    lines = tables.read_lines(file, notes)
    if {suffix.lower() for line in lines for suffix in re.findall(r"\.\w+", line)} & IMAGE_SUFFIXES:
        return []
    matches = [re.fullmatch(rf"{index}[\s:,]+(.+)", line) for index, line in enumerate(lines)]
    names = [match[1] for match in matches if match]
    return names if len(names) == len(lines) else lines


def _read_table(file: File, index: "_ImageIndex", notes: list[str], explicit: bool) -> list[Part]:
    exists = cache(lambda cell: bool(index.matches(file, cell)))
    rows = _rows(file, notes, exists)
    image = _image_column(rows, exists)
    header, rows, skipped = _header_and_data(rows, image, exists)
    if not rows:
        notes.append(f"{file.path} names none of the images, so it is not used.")
        return []
    if skipped:
        notes.append(f"These lines of {file.name} name no image, and were skipped: {listed(skipped)}.")
    names, images = [row.cells[image] for row in rows], []
    for row in rows:
        row.cells[image] = ""
    table = Table(file, header, rows, notes)
    for n, name in enumerate(names):
        found = index.matches(file, name, split_named(table.part_of(n)))
        if not found:
            advice = "" if name.isascii() else ", or save the file as UTF-8"
            raise table.fault(n, f"names {name!r}, which is no image. Correct the line or remove it{advice}.")
        if len(found) > 1:
            raise table.fault(n, f"could mean {found[0].path} or {found[1].path}. Write the whole path.")
        images += found
    if table.labels:
        if not (explicit or table.says_label):
            _check_agrees_with_folders([image.path.parent.name for image in images], table.labels, file)
        notes.append(f"Labels were read from {file.path}.")
    return table.parts(images)


def _rows(file: File, notes: list[str], exists: _Exists) -> list[Row]:
    """The delimiter is the one that sets image names apart. Sniffers split `a.png;tench, Tinca` wrongly."""
    text = tables.read_text(file, notes)

    def score(delimiter: str) -> tuple[int, int]:
        sample = [row.cells for row in tables.read_rows(text[:50_000], delimiter, file.name)]
        return sum(any(map(exists, cells)) for cells in sample), sum(any(cells[1:]) for cells in sample)

    rows = list(tables.read_rows(text, max(DELIMITERS, key=score), file.name))
    width = max((len(row.cells) for row in rows), default=0)
    for line, cells in rows:
        cells.extend([""] * (width - len(cells)))
        swallowed = [rest for cell in cells for rest in re.split(r"[\r\n]+", cell)[1:]]
        if any(exists(cell.strip('" ')) for rest in swallowed for cell in re.split(f"[{DELIMITERS}]", rest)):
            raise InputError(f"A quote opens on line {line} of {file.name} and stays open. Remove it.")
    return rows


def _image_column(rows: list[Row], exists: _Exists) -> int:
    # Where images are named 0.png, 1.png and so on, a label or a row number also names one.
    scores = {}
    for column, cells in enumerate(zip(*(row.cells for row in rows[:1000]), strict=True)):
        files = set(filter(exists, cells))
        if files or any(map(has_image_suffix, cells)):
            has_header = any(cell and says(cell, IMAGE) for cell in cells[:10])
            scores[column] = any(map(has_image_suffix, files)), len(files), has_header
    return max(scores, key=scores.__getitem__, default=0)


def _header_and_data(rows: list[Row], image: int, exists: _Exists) -> tuple[list[str], list[Row], list[int]]:
    """Leaves out titles, comments and repeated headers. Also gives the other lines that it skips."""
    comments = {line for line, cells in rows if cells[0].startswith("#") and not any(map(exists, cells))}
    is_data = [exists(cells[image]) or has_image_suffix(cells[image]) for _, cells in rows]
    data = [n for n, row in enumerate(rows) if is_data[n] and row.line not in comments]
    if not data:
        return [], [], []
    first, last = data[0], data[-1]
    filled = [sum(map(bool, row.cells)) for row in rows]
    width = mode(filled[n] for n in data)
    above = [n for n in range(first) if filled[n] >= min(2, width)]
    top = max(above, key=lambda n: (_header_score(rows[n].cells, image), n), default=-1)
    header = rows[top].cells if above else [""] * len(rows[0].cells)
    if not has_image_suffix(rows[first].cells[image]):
        # With no extension to go by, any full row under the header is data, whether its file exists or not.
        between = range(top + 1, first) if above else ()
        first = next((n for n in between if _names(rows[n].cells)), first)
        last = max(n for n in range(len(rows)) if filled[n] >= width)
    under = list(enumerate(rows))[top + 1 :]
    kept = [(n, row) for n, row in under if row.cells != header and row.line not in comments]
    skipped = [row.line for n, row in kept if n > last or (above and n < first)]
    return header, [row for n, row in kept if first <= n <= last], skipped


def _header_score(cells: list[str], image: int) -> tuple[bool, bool, int]:
    """Tells the header from a title above it, and from a row of units or types below it."""
    names, has_label = _names(cells), any(says(cell, LABEL) for cell in cells)
    return has_label, cells[image] in names and says(cells[image], IMAGE), len(names)


def _names(cells: list[str]) -> set[str]:
    return {cell for cell in cells if cell and not re.fullmatch(_UNIT, cell)}


def _check_agrees_with_folders(folders: list[str], labels: Sequence[str], table: File) -> None:
    """A list of sizes or remarks beside class folders must not pass for their labels."""
    may_be_classes = sum(split_named(folder) == "all" for folder in set(folders) - {""}) > 1
    pairs = set(zip(folders, labels, strict=True))
    if may_be_classes and not len(set(folders)) == len(set(labels)) == len(pairs):
        raise InputError(
            f"{table.name} groups the images otherwise than their folders do, and no column of it is headed "
            "'label'. If it holds the classes, head that column so. If the folders do, move the table away."
        )


class _ImageIndex:
    """Finds the image that a cell means, even with no folder, no extension or another machine's path."""

    def __init__(self, images: list[File], root: Path | None) -> None:
        self._root, self._by_path = root, {str(file.path): file for file in images}
        self._by_name: dict[str, list[File]] = {}
        for file in self._by_path.values():
            for name in (file.path.name, file.path.stem):
                self._by_name.setdefault(name.lower(), []).append(file)

    def matches(self, table: File, cell: str, split: Split = "all") -> list[File]:
        if not 0 < len(cell) < 256 or "\0" in cell:
            return []
        written = cell.replace("\\", "/")
        path = PurePosixPath(posixpath.normpath(posixpath.join(table.path.parent, written)))
        if exact := self._by_path.get(str(path)):
            return [exact]
        outside = path.is_absolute() or ".." in path.parts
        if outside and self._root and has_image_suffix(path.name) and (self._root / path).is_file():
            return [File.on_disk(self._root / path)]
        folders = written.lower().split("/")[-2::-1]

        def closeness(file: File) -> tuple[int, bool, bool]:
            own = [folder.lower() for folder in file.path.parts[-2::-1]]
            shared = len(posixpath.commonprefix([folders, own]))
            return shared, file.path.is_relative_to(table.path.parent), split_named(*own) == split

        # A spreadsheet writes the name 17 as 17.0.
        named = self._by_name.get(path.name.lower()) or self._by_name.get(path.name.removesuffix(".0"), [])
        best = max(map(closeness, named)) if len(named) > 1 else None
        return [file for file in named if best is None or closeness(file) == best]
