"""The files of a folder or an archive, behind one interface. Nothing is ever unpacked to disk."""

import io
import lzma
import os
import tarfile
import threading
import unicodedata
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import IO

from PIL import Image

from cloneward import limits
from cloneward.errors import InputError
from cloneward_runtime import decode
from cloneward_runtime.errors import REPLACE, unreadable
from cloneward_runtime.outputs import Pixels
from cloneward_runtime.resize import WHITE_16_BIT
from cloneward_runtime.shape import ImageShape

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
IMAGE_SUFFIXES |= {".heic", ".heif", ".hif", ".jp2", ".j2k", ".jpx", ".pbm", ".pgm", ".ppm", ".pnm"}
_SYSTEM_NAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
_UNPACK = "Unpack it and give the folder."
_OPEN: Callable[..., IO[bytes]] = open  # a Path for each of many files is slow
_Entry = tuple[str, int, Callable[[], IO[bytes]] | bytes | None]
_IO_ERRORS = (OSError, EOFError, zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError)


@dataclass(frozen=True, slots=True)
class File:
    """A file on disk, in an archive or in memory, which can be pickled and opened by many threads."""

    path: PurePosixPath
    """Relative to the root of its tree."""
    name: str
    """How a message names it."""
    size: int
    opener: Callable[[], IO[bytes]]
    in_memory: bool = False
    has_image_content: bool = False
    """Set where the name does not tell."""

    @classmethod
    def on_disk(cls, path: Path) -> "File":
        with wrap_io_errors(str(path)):
            size = path.stat().st_size
        name = PurePosixPath(_normalise_name(path.name))
        return cls(name, str(path), size, partial(_OPEN, path.absolute(), "rb"))

    @classmethod
    def from_bytes(cls, path: PurePosixPath, name: str, content: bytes) -> "File":
        return cls(path, name, len(content), partial(io.BytesIO, content), in_memory=True)

    @property
    def is_image(self) -> bool:
        return self.has_image_content or self.path.suffix.lower() in IMAGE_SUFFIXES

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with wrap_io_errors(self.name), self.opener() as stream:
            yield stream

    def read(self) -> bytes:
        limits.check_memory(self.size, self.name)
        with self.open() as stream:
            return stream.read()

    @contextmanager
    def image(self) -> Iterator[Image.Image]:
        with self.open() as stream, decode.opened_image(stream, self.name) as image:
            yield image

    def image_start(self, count: int = 16) -> bytes:
        with self.open() as stream:
            return decode.checked_start(stream.read(count), self.name)

    def shape(self) -> ImageShape:
        with self.image() as image:
            return decode.pillow_shape(image)

    def pixels(self, white: int, side: int | None) -> Pixels:
        """`white` counts only if the file has more than 8 bits."""
        with self.image() as image:
            return decode.decoded(image, side, white if decode.is_deep(image) else WHITE_16_BIT)


@dataclass
class Tree:
    """The files under a folder or in an archive."""

    name: str
    files: list[File] = field(default_factory=list)
    folders: list[PurePosixPath] = field(default_factory=list)
    """Listed apart, since an empty one still stands for a class."""
    root: Path | None = None
    """Where it is on disk, unless it is an archive."""


@contextmanager
def wrap_io_errors(name: str, *kinds: type[Exception], fix: str = REPLACE) -> Iterator[None]:
    """Explain an error in reading a file, or one of a library's own `kinds`, as an InputError."""
    caught: tuple[type[Exception], ...] = _IO_ERRORS + kinds
    try:
        yield
    except InputError:
        raise
    except caught as error:
        raise unreadable(name, error, fix) from error


def has_image_suffix(name: str) -> bool:
    """Say whether a name ends as that of an image file does."""
    return PurePosixPath(name).suffix.lower() in IMAGE_SUFFIXES


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES


def folder_tree(root: Path, is_hidden: Callable[[str], bool] = _is_hidden) -> Tree:
    """List the files under a folder in the order of their names, following links unless they lead back up."""
    files, folders = list[File](), list[PurePosixPath]()

    def visit(folder: Path, relative: PurePosixPath, above: frozenset[Path]) -> None:
        with wrap_io_errors(str(folder)), os.scandir(folder.absolute()) as listing:
            entries = sorted((entry for entry in listing if not is_hidden(entry.name)), key=lambda e: e.name)
        shown = str(folder / "_")[:-1]
        for entry in entries:
            inside, name = relative / _normalise_name(entry.name), shown + entry.name
            is_broken_image = entry.is_symlink() and has_image_suffix(name) and not Path(entry).exists()
            if entry.is_file(follow_symlinks=False) or Path(entry).is_file() or is_broken_image:
                with wrap_io_errors(name):
                    files.append(File(inside, name, entry.stat().st_size, partial(_OPEN, entry.path, "rb")))
            elif (child := folder / entry.name).is_dir() and child.resolve() not in above:
                folders.append(inside)
                visit(child, inside, above | {child.resolve()})

    visit(root, PurePosixPath(), frozenset({root.resolve()}))
    return Tree(str(root), files, folders, root)


def archive_tree(archive: File) -> Tree:
    """List the content of a zip or tar file."""
    tree = Tree(archive.name)
    with archive.open() as stream:
        is_zip = stream.read(2) == b"PK" and zipfile.is_zipfile(stream)
        stream.seek(0)
        if not is_zip and archive.path.suffix.lower() in (".zip", ".npz"):
            raise zipfile.BadZipFile("it is cut short, or not a zip archive")
        for name, size, content in _SharedZip(archive).entries() if is_zip else _tar_entries(archive, stream):
            path = PurePosixPath(_normalise_name(name))
            if any(map(_is_hidden, path.parts)):
                continue
            if content is None:
                tree.folders.append(path)
            elif isinstance(content, bytes):
                tree.files.append(File.from_bytes(path, f"{path} in {archive.name}", content))
            else:
                tree.files.append(File(path, f"{path} in {archive.name}", size, content))
    tree.files.sort(key=lambda file: file.path.parts)
    return tree


class _SharedZip:
    """Opens its archive once in each process, and closes it with the last file that refers to it."""

    def __init__(self, archive: File) -> None:
        self._archive, self._lock = archive, threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[File]]:
        return _SharedZip, (self._archive,)

    @cached_property
    def _opened(self) -> zipfile.ZipFile:
        stream = self._archive.opener()
        weakref.finalize(self, stream.close)
        with wrap_io_errors(self._archive.name, NotImplementedError, UnicodeError):
            return zipfile.ZipFile(stream)

    def entries(self) -> Iterator[_Entry]:
        entries = self._opened.infolist()
        _check_archive(self._archive, len(entries), sum(entry.file_size for entry in entries))
        for number, entry in enumerate(entries):
            name = entry.filename
            with suppress(UnicodeError):  # many tools write UTF-8 names without the flag that says so
                name = name if entry.flag_bits & 0x800 else name.encode("cp437").decode()
            yield name, entry.file_size, None if entry.is_dir() else partial(self.open, number)

    def open(self, number: int) -> IO[bytes]:
        # The archive may have changed, have a password, or use a compression that Python lacks.
        explained = wrap_io_errors(self._archive.name, IndexError, RuntimeError, UnicodeError, fix=_UNPACK)
        with self._lock, explained:
            return self._opened.open(self._opened.infolist()[number])


def _tar_entries(archive: File, stream: IO[bytes]) -> Iterator[_Entry]:
    unpacked = 0
    with tarfile.open(fileobj=stream) as opened:
        # A compressed tar file cannot be read out of order at any speed, so its content is kept.
        compressed = id(opened.fileobj) != id(stream)
        for count, entry in enumerate(opened, 1):
            unpacked += entry.size
            _check_archive(archive, count, unpacked)
            if compressed and unpacked > limits.SMALL_ARCHIVE_BYTES:
                limits.check_memory(unpacked, archive.name, _UNPACK)
            if entry.isdir():
                yield entry.name, 0, None
            elif entry.isfile() and not compressed and not entry.issparse():
                yield entry.name, entry.size, partial(_open_member, archive, entry.offset_data, entry.size)
            elif entry.isfile() and (content := opened.extractfile(entry)):
                yield entry.name, entry.size, content.read()
            elif has_image_suffix(entry.name):
                raise InputError(f"{entry.name} in {archive.name} is a link. {_UNPACK}")


def _open_member(archive: File, start: int, size: int) -> IO[bytes]:
    limits.check_memory(size, archive.name, _UNPACK)
    with archive.opener() as stream:
        stream.seek(start)
        return io.BytesIO(stream.read(size))


def _check_archive(archive: File, files: int, unpacked: int) -> None:
    limits.check_expansion(archive.size, unpacked, archive.name)
    if files > limits.MAX_ARCHIVE_FILES:
        raise InputError(f"{archive.name} holds over {limits.MAX_ARCHIVE_FILES:,} files. Give fewer.")


def _normalise_name(name: str) -> str:
    """One spelling for a name, whichever system wrote it, and one that can be printed."""
    text = os.fsencode(name).decode(errors="backslashreplace") if not name.isprintable() else name
    return unicodedata.normalize("NFC", text).replace("\\", "/" if text == name else "%")
