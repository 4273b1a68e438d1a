"""Pictures that stand for a tensor of pixels, and are decoded when their rows are asked for."""

import hashlib
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor

from cloneward.data.decode.image_files import read_start
from cloneward.data.readers.raw import LazyImage
from cloneward.data.resize import ResizeSpec, allocate, on_white
from cloneward.shape import ImageShape

SMALL_BYTES = 2**25
"""Pixels that take no more than this are not worth decoding twice."""
_FEW = 64
_ENTRY_BYTES = 1000
_THREADED_BYTES = 2000
"""Smaller files decode faster than a thread can be handed them."""
_FINGERPRINT_BYTES = 2**16


class LazyPixels:
    def __init__(
        self, pictures: Sequence[LazyImage], shape: ImageShape, fits: tuple[ResizeSpec, ...] = ()
    ) -> None:
        """`fits` end in `shape`. With none the pictures are as they came, and `shape` is a typical one."""
        self.pictures, self.shape, self.fits = pictures, shape, fits
        self._kept: Tensor | None = None

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, rows: Tensor | slice) -> "LazyPixels":
        chosen = torch.arange(len(self))[rows].tolist()
        part = LazyPixels([self.pictures[row] for row in chosen], self.shape, self.fits)
        part._kept = None if self._kept is None else self._kept[rows]
        return part

    def __reduce__(self) -> tuple[Any, ...]:
        """Files travel by name. A Python object may not survive the trip, so its pixels go instead."""
        if all(picture.file for picture in self.pictures):
            return LazyPixels, (self.pictures, self.shape, self.fits)
        return torch.as_tensor, (self.decode(),)

    @cached_property
    def is_small(self) -> bool:
        encoded = sum(picture.file.size for picture in self.pictures if picture.file)
        return len(self) <= _FEW or max(encoded, len(self) * self.shape.size) <= SMALL_BYTES

    @property
    def nbytes(self) -> int:
        files = [picture.file for picture in self.pictures if picture.file]
        held = _ENTRY_BYTES * len(self) + sum(file.size for file in files if file.in_memory)
        if self._kept is not None:
            return held + self._kept.nbytes
        return held + len(self) * self.shape.size * (self.is_small or len(files) < len(self))

    def fitted(self, fit: ResizeSpec) -> "LazyPixels":
        fit = fit.ending_in(fit.result(self.shape))
        assert fit.shape
        return LazyPixels(self.pictures, fit.shape, (*self.fits, fit))

    def remembering(self, side: int) -> "LazyPixels":
        """For trying several fits: each picture is decoded once, and kept with a shorter side of `side`."""
        if self.fits:
            return self
        pictures = [LazyImage(p.shape, cache(partial(_at_most, p, side)), p.file) for p in self.pictures]
        return LazyPixels(pictures, self.shape)

    def all(self) -> Tensor:
        if self._kept is None:
            self._kept = self.decode()
        return self._kept

    def take(self, rows: Tensor | slice) -> Tensor:
        if self._kept is not None or self.is_small:
            return self.all()[rows]
        wanted = torch.arange(len(self))[rows]
        distinct, places = wanted.unique(return_inverse=True)
        pixels = self[distinct].decode()
        return pixels if distinct.equal(wanted) else pixels[places]

    def decode(
        self, progress: Callable[[float], None] = lambda done: None, notes: list[str] | None = None
    ) -> Tensor:
        """NCHW pixels: uint8, or float32 if any picture has more than 8 bits."""
        if self._kept is not None:
            return self._kept
        fits = self.fits or (ResizeSpec(self.shape),)
        channels = (fits[0].shape or self.shape).channels
        stack = allocate(len(self), self.shape, torch.uint8)
        with warnings.catch_warnings(action="ignore"):  # Pillow's; a thread cannot safely set this itself
            for row, pixels in enumerate(_decoded(self.pictures)):
                if pixels.shape[1] in (2, 4) and pixels.shape[1] != channels:
                    opaque = 255 if pixels.dtype == torch.uint8 else 1
                    if notes is not None and (pixels[:, -1] < opaque).any():
                        notes.append("Images with transparent parts were laid on white.")
                    pixels = on_white(pixels)
                for fit in fits:
                    pixels = fit.apply(pixels)
                if pixels.is_floating_point() and not stack.is_floating_point():
                    stack = allocate(len(self), self.shape, torch.float32).copy_(stack).div_(255)
                # numpy copies on one thread. torch would wake its own, which then spin beside the decoders.
                stack.numpy()[row] = (pixels if pixels.dtype == stack.dtype else pixels / 255).numpy()[0]
                if row % 100 == 0 or row + 1 == len(self):
                    progress((row + 1) / len(self))
        return stack

    def files_digest(self) -> str | None:
        """Of the fits, and of each file's length and first 64 kB. None unless all pictures are files."""
        digest = hashlib.sha256(repr(self.fits).encode())
        for picture in self.pictures:
            if picture.file is None:
                return None
            digest.update(picture.file.size.to_bytes(8) + read_start(picture.file, _FINGERPRINT_BYTES))
        return digest.hexdigest()


def _decoded(pictures: Sequence[LazyImage]) -> Iterator[Tensor]:
    """In order. The threads keep only a little ahead, so that large photos never pile up."""
    threads = min(torch.get_num_threads(), len(pictures))
    files = [picture.file for picture in pictures if picture.file]
    # A torch data set need not be safe for threads.
    if threads < 2 or len(files) < len(pictures) or max(file.size for file in files) < _THREADED_BYTES:
        yield from (picture.pixels() for picture in pictures)
        return
    with ThreadPoolExecutor(threads) as pool:
        ahead: deque[Future[Tensor]] = deque()
        for picture in pictures:
            ahead.append(pool.submit(picture.pixels))
            if len(ahead) > 2 * threads:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)


def _at_most(picture: LazyImage, side: int) -> Tensor:
    pixels = picture.pixels()
    if min(pixels.shape[2:]) <= side:
        return pixels
    return ResizeSpec(resize=side).apply(on_white(pixels) if pixels.shape[1] == 2 else pixels)
