"""The files of a folder or an archive, seen alike. Nothing is ever unpacked to disk."""

import io
import lzma
import os
import tarfile
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from cloneward import limits
from cloneward.errors import InputError, first_line

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".heic"}
    | {".pbm", ".pgm", ".ppm", ".pnm"}
)
_SYSTEM_NAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
_DAMAGE = (OSError, EOFError, zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError)


@dataclass(frozen=True)
class File:
    path: PurePosixPath
    """Its place in the tree."""
    name: str
    """How a message names it."""
    size: int
    opener: Callable[[], IO[bytes]]

    @classmethod
    def on_disk(cls, path: Path, place: PurePosixPath | None = None) -> "File":
        with naming_damage(str(path)):
            size = path.stat().st_size
        return cls(place or _tidy(path.name), str(path), size, lambda: path.open("rb"))

    @property
    def is_image(self) -> bool:
        return self.path.suffix.lower() in IMAGE_SUFFIXES

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with naming_damage(self.name), self.opener() as stream:
            yield stream

    def read(self) -> bytes:
        limits.check_memory(self.size, self.name)
        with self.open() as stream:
            return stream.read()


@dataclass
class Tree:
    name: str
    files: list[File] = field(default_factory=list)
    folders: list[PurePosixPath] = field(default_factory=list)
    """Listed apart, since an empty one still stands for a class."""
    root: Path | None = None
    """Where it is on disk, unless it is an archive."""


@contextmanager
def naming_damage(name: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"Cannot read {name}: {reason.rstrip('.')}. Replace it or remove it.") from error


def folder_tree(root: Path) -> Tree:
    tree = Tree(str(root), root=root)

    def visit(folder: Path, place: PurePosixPath, above: frozenset[Path]) -> None:
        with naming_damage(str(folder)):
            children = sorted(child for child in folder.iterdir() if not _is_stray(child.name))
        for child in children:
            inside = place / _tidy(child.name)
            if not child.is_dir():
                if child.is_file() or (inside.suffix.lower() in IMAGE_SUFFIXES and not child.exists()):
                    tree.files.append(File.on_disk(child, inside))
            elif child.resolve() not in above:  # a link may lead back up
                tree.folders.append(inside)
                visit(child, inside, above | {child.resolve()})

    visit(root, PurePosixPath(), frozenset({root.resolve()}))
    return tree


@contextmanager
def archive_tree(archive: File) -> Iterator[Tree]:
    """A zip or tar file's content, which can be read until the block ends."""
    with archive.open() as stream:
        is_zip = stream.read(2) == b"PK" and zipfile.is_zipfile(stream)
        stream.seek(0)
        if not is_zip and archive.path.suffix.lower() in (".zip", ".npz"):
            raise zipfile.BadZipFile("it is cut short, or not a zip archive")
        tree = Tree(archive.name)
        for name, size, opener in (_zip_entries if is_zip else _tar_entries)(archive, stream):
            path = _tidy(name)
            if any(_is_stray(part) for part in path.parts):
                continue
            if opener:
                tree.files.append(File(path, f"{path} in {archive.name}", size, opener))
            else:
                tree.folders.append(path)
        tree.files.sort(key=lambda file: file.path.parts)
        yield tree


_Entry = tuple[str, int, Callable[[], IO[bytes]] | None]


def _zip_entries(archive: File, stream: IO[bytes]) -> Iterator[_Entry]:
    def open_entry(entry: zipfile.ZipInfo) -> IO[bytes]:
        try:
            return opened.open(entry)
        except (RuntimeError, UnicodeError) as error:  # a password, or a compression that Python lacks
            raise InputError(
                f"Cannot read {archive.name}: {first_line(error)}. Unpack it and give the folder."
            ) from error

    try:
        opened = zipfile.ZipFile(stream)
    except (NotImplementedError, UnicodeError) as error:
        raise zipfile.BadZipFile("its table of contents is damaged") from error
    entries = opened.infolist()
    _check_archive(archive, len(entries), sum(entry.file_size for entry in entries))
    for entry in entries:
        yield _zip_name(entry), entry.file_size, None if entry.is_dir() else partial(open_entry, entry)


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """Many tools write UTF-8 names without the flag that says so."""
    try:
        return entry.filename if entry.flag_bits & 0x800 else entry.filename.encode("cp437").decode()
    except UnicodeError:
        return entry.filename


def _tar_entries(archive: File, stream: IO[bytes]) -> Iterator[_Entry]:
    # A compressed tar file cannot be read out of order at any speed, so its content is kept.
    unpacked = 0
    with tarfile.open(fileobj=stream) as opened:
        for count, entry in enumerate(opened, 1):
            unpacked += entry.size
            _check_archive(archive, count, unpacked)
            if unpacked > limits.SMALL_ARCHIVE_BYTES:
                limits.check_memory(unpacked, archive.name, "Unpack it and give the folder.")
            if entry.isdir():
                yield entry.name, 0, None
            elif entry.isfile() and (content := opened.extractfile(entry)):
                yield entry.name, entry.size, partial(io.BytesIO, content.read())
            elif PurePosixPath(entry.name).suffix.lower() in IMAGE_SUFFIXES:
                raise InputError(f"{entry.name} in {archive.name} is a link. Unpack it and give the folder.")


def _check_archive(archive: File, files: int, unpacked: int) -> None:
    limits.check_expansion(archive.size, unpacked, archive.name)
    if files > limits.MAX_ARCHIVE_FILES:
        raise InputError(
            f"{archive.name} holds more than {limits.MAX_ARCHIVE_FILES:,} files. Give a part of the data."
        )


def _is_stray(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES


def _tidy(name: str) -> PurePosixPath:
    """One spelling for a name, whichever system wrote it, and one that can be printed."""
    text = os.fsencode(name).decode(errors="backslashreplace") if not name.isprintable() else name
    return PurePosixPath(unicodedata.normalize("NFC", text).replace("\\", "/" if text == name else "%"))
