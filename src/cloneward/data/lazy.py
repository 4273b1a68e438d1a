"""Image files that stand for a tensor of pixels, and are decoded when their rows are asked for."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from cloneward.data.decode import LazyImage, without_alpha
from cloneward.data.resize import ResizeSpec, allocate, as_floats
from cloneward_runtime.shape import ImageShape

SMALL_BYTES = 2**25
"""Pixels that take no more than this are not worth decoding twice."""
_FEW = 64
_ENTRY_BYTES = 1000
_THREADED_BYTES = 2000
"""Smaller files decode faster than a thread can be handed them."""
_AT_ONCE = 256


class LazyPixels:
    """The pixels of images that are decoded on demand, and then resized by each of `specs` in turn."""

    def __init__(
        self, images: Sequence[LazyImage], shape: ImageShape, specs: tuple[ResizeSpec, ...] = ()
    ) -> None:
        """`specs` end in `shape`. With none, the images keep their sizes and `shape` is a typical one."""
        self.images, self.shape, self.specs = images, shape, specs
        self.files = [image.file for image in images if image.file]
        self._cached: Tensor | None = None

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: Tensor | slice) -> "LazyPixels":
        chosen = torch.arange(len(self))[rows].tolist()
        subset = LazyPixels([self.images[row] for row in chosen], self.shape, self.specs)
        subset._cached = None if self._cached is None else self._cached[rows]
        return subset

    def __reduce__(self) -> tuple[Any, ...]:
        """Files travel by name. A Python object may not survive the trip, so its pixels go instead."""
        if self.are_files:
            return LazyPixels, (self.images, self.shape, self.specs)
        return torch.as_tensor, (self.decode(),)

    @property
    def are_files(self) -> bool:
        return len(self.files) == len(self)

    @cached_property
    def is_small(self) -> bool:
        encoded = sum(file.size for file in self.files)
        return len(self) <= _FEW or max(encoded, len(self) * self.shape.size) <= SMALL_BYTES

    @property
    def nbytes(self) -> int:
        held = _ENTRY_BYTES * len(self) + sum(file.size for file in self.files if file.in_memory)
        if self._cached is not None:
            return held + self._cached.nbytes
        return held + len(self) * self.shape.size if self.is_small or not self.are_files else held

    def all(self) -> Tensor:
        self._cached = self.decode()
        return self._cached

    def take(self, rows: Tensor | slice) -> Tensor:
        if self._cached is not None or self.is_small:
            return self.all()[rows]
        wanted = torch.arange(len(self))[rows]
        distinct, inverse = wanted.unique(return_inverse=True)
        pixels = self[distinct].decode()
        return pixels if distinct.equal(wanted) else pixels[inverse]

    def decode(
        self, progress: Callable[[float], None] = lambda done: None, notes: list[str] | None = None
    ) -> Tensor:
        """Return NCHW pixels: uint8, or float32 if any image has more than 8 bits."""
        if self._cached is not None:
            return self._cached
        stack = allocate(len(self), self.shape)
        with warnings.catch_warnings(action="ignore"):  # Pillow's; a thread cannot safely set this itself
            for row, pixels in enumerate(self._each_resized(notes)):
                if pixels.is_floating_point() and not stack.is_floating_point():
                    stack = allocate(len(self), self.shape, torch.float32).copy_(stack).div_(255)
                # numpy copies on one thread. torch would wake its own, which then spin beside the decoders.
                stack.numpy()[row] = (as_floats(pixels) if stack.is_floating_point() else pixels).numpy()[0]
                if row % 100 == 0 or row + 1 == len(self):
                    progress((row + 1) / len(self))
        return stack

    def _each_resized(self, notes: list[str] | None) -> Iterator[Tensor]:
        specs = self.specs or (ResizeSpec(self.shape),)

        def resized(image: LazyImage) -> Tensor:
            decoded = image.pixels(specs[0].needed_side)
            pixels = without_alpha(decoded, (specs[0].shape or self.shape).channels)
            had_alpha = pixels.shape[1] < decoded.shape[1]
            if notes is not None and had_alpha and as_floats(decoded[:, -1].min()) < 1:
                notes.append("Images with transparent parts were laid on white.")
            for spec in specs:
                pixels = spec.apply(pixels)
            return pixels

        threads = min(torch.get_num_threads(), len(self))
        # A torch data set need not be safe for threads.
        if threads < 2 or not self.are_files or max(file.size for file in self.files) < _THREADED_BYTES:
            yield from map(resized, self.images)
            return
        with ThreadPoolExecutor(threads) as pool:
            for start in range(0, len(self), _AT_ONCE):
                yield from pool.map(resized, self.images[start : start + _AT_ONCE])
