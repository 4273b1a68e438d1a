"""Images of one shape, whatever they were read from. Files are decoded when their pixels are asked for."""

import hashlib
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cloneward.data.readers.filesystem import File
from cloneward.data.resize import WHITE_16_BIT, ResizeSpec, stacked
from cloneward.devices import CPU, heap
from cloneward.progress import ProgressCallback, silent
from cloneward_runtime.decode import to_uint8_if_lossless
from cloneward_runtime.outputs import Pixels
from cloneward_runtime.resize import as_floats, on_white
from cloneward_runtime.shape import ImageShape

_SMALL_BYTES, _FEW = 2**25, 64
"""Pixels that take no more than this, or so few images, are not worth decoding twice."""
_ENTRY_BYTES = 1000
_THREADED_BYTES = 2000
"""Smaller files decode faster than a thread can be handed them."""
_AT_ONCE = 256
_DIGEST_BYTES = 2**24
_FINGERPRINT_BYTES = 2**16
_MEASURED = 256
"""How many images of a large set are opened for their size."""

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class LazyImage:
    """One image of a data set, decoded only when its final size is known, so that photos never pile up."""

    shape: Callable[[], ImageShape]
    pixels: Callable[[int | None], Pixels]
    """1xCxHxW, with any alpha last. A huge image may come scaled down, to well over a given shorter side."""
    file: File | None = None
    """Unless it comes from a Python object."""
    content_key: Hashable = None
    """The same for copies, where the image has no file and its pixels are slow to get."""


class Images:
    """Images of one shape with any labels, which are one int64 class an image."""

    pixels: Tensor
    """NCHW on the CPU: uint8 in 0..255, or float32 in 0..1 where 8 bits would lose something."""
    lazy = False

    def __init__(self, pixels: Tensor, labels: Tensor | None = None) -> None:
        self.pixels, self.labels = pixels, labels

    @staticmethod
    def of_array(array: NDArray[Any], pixel_max: int, labels: Tensor | None = None) -> "Images":
        """Copy NCHW images, as uint8 if that loses nothing and otherwise as float32 in 0..1."""
        size = batch_size_for(shape := ImageShape(*array.shape[1:]))
        parts = np.split(array, range(size, len(array), size))
        if pixel_max == 255 and array.dtype.kind != "f":
            batches = (part.astype(np.uint8, copy=False) for part in parts)
        else:
            batches = (to_uint8_if_lossless((x.astype(np.float32) / pixel_max).clip(0, 1)) for x in parts)
        return Images(stacked(batches, len(array), shape), labels)

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, rows: Tensor | slice) -> "Images":
        return Images(self.pixels[rows], None if self.labels is None else self.labels[rows])

    @cached_property
    def shape(self) -> ImageShape:
        return ImageShape(*self.pixels.shape[1:])

    @property
    def nbytes(self) -> int:
        """The memory that these images hold, or will once `floats` is used."""
        return self.pixels.nbytes

    def loaded(self, progress: ProgressCallback = silent) -> "Images":
        """The same images with their pixels in memory, for work that goes over them more than once."""
        return self

    def resized(self, spec: ResizeSpec) -> "Images":
        """The same images after `spec`. Files are still not decoded."""
        shape = spec.result(self.shape)
        if shape == self.shape and not spec.resize and not spec.crop:
            return self
        batches = self.pixels.split(min(batch_size_for(shape), batch_size_for(self.shape)))
        resized = (spec.resized(batch.numpy()) for batch in batches if len(batch))
        return Images(stacked(resized, len(self), shape), self.labels)

    def remembering(self, side: int) -> "Images":
        """For trying several resizings: each file is decoded once, and kept with a shorter side of `side`."""
        return self

    def with_labels(self, labels: Tensor | None) -> "Images":
        images = self[:]
        images.labels = labels
        return images

    def floats(self, rows: Tensor | slice = slice(None), device: torch.device = CPU) -> Tensor:
        """A fresh float32 copy in 0..1. Bytes become floats only on the device."""
        heap.trim()
        pixels = self._take(rows).to(device)
        return pixels.float().div_(255) if pixels.dtype == torch.uint8 else pixels.clone()

    def _take(self, rows: Tensor | slice) -> Tensor:
        return self.pixels[rows]

    def batches(self, device: torch.device = CPU) -> Iterator[Tensor]:
        size = batch_size_for(self.shape, device)
        for start in range(0, len(self), size):
            yield self.floats(slice(start, start + size), device)

    def split(self, count: int, rng: torch.Generator) -> tuple["Images", "Images"]:
        """`count` random images, in which each class keeps its share, and the rest."""
        order = self._stratified_order(rng)
        return self[order[:count]], self[order[count:]]

    def sample(self, count: int, rng: torch.Generator) -> "Images":
        """The first half of `split`, without copying the second."""
        return self[self._stratified_order(rng)[:count]]

    def _stratified_order(self, rng: torch.Generator) -> Tensor:
        """A shuffle in which every prefix has about the class shares of the whole."""
        order = torch.randperm(len(self), generator=rng)
        if self.labels is None:
            return order
        labels, by_class = self.labels[order].sort(stable=True)
        sizes = torch.bincount(labels)
        rank = torch.arange(len(self)) - (sizes.cumsum(0) - sizes)[labels]
        position = torch.empty(len(self)).index_put_((by_class,), (rank + 0.5) / sizes[labels])
        return order[position.argsort(stable=True)]

    def digest(self) -> str:
        """A SHA-256 of the pixels and the labels. Files are decoded a few at a time, and not kept."""
        size = max(1, _DIGEST_BYTES // self.shape.size)
        batches = [slice(start, start + size) for start in range(0, len(self), size)]
        digest = hashlib.sha256(str(self.shape).encode())
        for pixels in map(self._take, batches):
            if pixels.is_floating_point():  # then all are, once they are loaded together
                return self._finish(hashlib.sha256(str(self.shape).encode()), map(self.floats, batches))
            digest.update(pixels.contiguous().numpy().data)
        return self._finish(digest)

    def fingerprint(self) -> str:
        """Like `digest`, but files are not decoded: each counts by its length and its first 64 kB."""
        return self.digest()

    def _finish(self, digest: "hashlib._Hash", batches: Iterable[Tensor] = ()) -> str:
        for batch in batches:
            digest.update(batch.contiguous().numpy().data)
        if self.labels is not None:
            digest.update(self.labels.contiguous().numpy().data)
        return digest.hexdigest()


@dataclass(eq=False, repr=False)
class LazyImages(Images):
    """Images that are decoded when their pixels are asked for, and then resized by each of `specs`."""

    pictures: Sequence[LazyImage]
    shape: ImageShape
    """What `specs` end in. With none, the pictures keep their sizes and this is a typical one."""
    specs: tuple[ResizeSpec, ...] = ()
    labels: Tensor | None = None
    lazy = True

    def __post_init__(self) -> None:
        self._files = [picture.file for picture in self.pictures if picture.file]
        self._are_files = len(self._files) == len(self)
        self._kept: Tensor | None = None
        encoded = sum(file.size for file in self._files)
        self.is_small = len(self) <= _FEW or max(encoded, len(self) * self.shape.size) <= _SMALL_BYTES

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, rows: Tensor | slice) -> "LazyImages":
        pictures = [self.pictures[row] for row in torch.arange(len(self))[rows].tolist()]
        subset = replace(self, pictures=pictures, labels=None if self.labels is None else self.labels[rows])
        subset._kept = None if self._kept is None else self._kept[rows]
        return subset

    def __reduce__(self) -> tuple[Any, ...]:
        """Files travel by name. A Python object may not survive the trip, so its pixels go instead."""
        if self._are_files:
            return LazyImages, (self.pictures, self.shape, self.specs, self.labels)
        return Images, (self.decode(), self.labels)

    @property
    def pixels(self) -> Tensor:  # type: ignore[override]
        """This decodes every file and keeps the result. `floats` decodes only its rows."""
        self._kept = self.decode()
        return self._kept

    @property
    def nbytes(self) -> int:
        held = _ENTRY_BYTES * len(self) + sum(file.size for file in self._files if file.in_memory)
        if self._kept is not None:
            return held + self._kept.nbytes
        return held + len(self) * self.shape.size if self.is_small or not self._are_files else held

    def loaded(self, progress: ProgressCallback = silent) -> Images:
        return Images(self.decode(partial(progress, "Reading images")), self.labels)

    def resized(self, spec: ResizeSpec) -> "LazyImages":
        shape = spec.result(self.shape)
        if self.specs and shape == self.shape and not spec.resize and not spec.crop:
            return self
        return replace(self, shape=shape, specs=(*self.specs, spec.ending_in(shape)))

    def remembering(self, side: int) -> Images:
        def remembered(picture: LazyImage) -> LazyImage:
            @cache
            def downscaled() -> Pixels:
                pixels = picture.pixels(side)
                is_large = min(pixels.shape[2:]) > side
                return ResizeSpec(resize=side).resized(on_white(pixels, 3)) if is_large else pixels

            return replace(picture, pixels=lambda _: downscaled())

        return self if self.specs else replace(self, pictures=list(map(remembered, self.pictures)))

    def fingerprint(self) -> str:
        if not self._are_files:
            return self.digest()
        digest = hashlib.sha256(repr(list(map(astuple, self.specs))).encode())
        for file in self._files:
            digest.update(file.size.to_bytes(8) + file.image_start(_FINGERPRINT_BYTES))
        return self._finish(digest)

    def _take(self, rows: Tensor | slice) -> Tensor:
        if self._kept is not None or self.is_small:
            return self.pixels[rows]
        distinct, inverse = torch.arange(len(self))[rows].unique(return_inverse=True)
        return self[distinct].decode()[inverse]

    def decode(
        self, progress: Callable[[float], None] = lambda done: None, notes: list[str] | None = None
    ) -> Tensor:
        """Return the pixels, without keeping them."""
        if self._kept is not None:
            return self._kept
        # A torch data set need not be safe for threads.
        threaded = self._are_files and any(file.size >= _THREADED_BYTES for file in self._files)
        threads = min(torch.get_num_threads(), len(self)) if threaded else 1

        def each_resized() -> Iterator[Pixels]:
            for start in range(0, len(self), _AT_ONCE):
                pictures = self.pictures[start : start + _AT_ONCE]
                yield from (pool.map if threads > 1 else map)(partial(self._resized, notes=notes), pictures)
                progress((start + len(pictures)) / len(self))

        # The warnings are Pillow's, and a thread cannot safely silence them itself.
        with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(threads) as pool:
            return stacked(each_resized(), len(self), self.shape)

    def _resized(self, picture: LazyImage, notes: list[str] | None) -> Pixels:
        specs = self.specs or (ResizeSpec(self.shape),)
        decoded = picture.pixels(specs[0].needed_side)
        pixels = on_white(decoded, (specs[0].shape or self.shape).channels)
        if notes is not None and pixels is not decoded and as_floats(decoded[:, -1].min(axis=1)).min() < 1:
            notes.append("Images with transparent parts were laid on white.")
        for spec in specs:
            pixels = spec.resized(pixels)
        return pixels


@dataclass(frozen=True, eq=False)
class Dataset:
    """The splits of a data set, with its class names and what was found while it was read."""

    name: str
    train: Images | None
    test: Images
    validation: Images | None = None
    class_names: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()
    """What the reader skipped, or decided on the user's behalf, such as a split."""
    summary: str = ""
    """What was read, in a sentence."""
    overlap: int = 0
    """How many test images were found to have an exact copy among the training images."""
    was_unsplit: bool = False
    """Whether the test images were drawn from data that had no splits."""
    white: int = WHITE_16_BIT
    """The value that was read as white in any 16-bit pixels."""
    stretched: Callable[[], "Dataset"] | None = None
    """For dim 16-bit pixels that are not yet resized: the data at the smallest depth that holds them."""

    @property
    def all_notes(self) -> tuple[str, ...]:
        return (self.summary, *self.notes) if self.summary else self.notes

    @property
    def splits(self) -> dict[str, Images]:
        named = {"train": self.train, "validation": self.validation, "test": self.test}
        return {split: images for split, images in named.items() if images is not None}

    @cached_property
    def labels(self) -> list[int]:
        """The labels that occur in any split, in order."""
        given = [images.labels for images in self.splits.values() if images.labels is not None]
        return torch.cat(given).unique().tolist() if given else []

    @property
    def classes(self) -> int:
        """How many classes the names or the labels show, which is 0 for unlabelled data."""
        return max([len(self.class_names or ()), *(label + 1 for label in self.labels)])

    @cached_property
    def pictures(self) -> list[LazyImage]:
        """The images that still have their own sizes. Arrays and resized images are not among them."""
        lazy = [images for images in self.splits.values() if isinstance(images, LazyImages)]
        return [picture for images in lazy if not images.specs for picture in images.pictures]

    @cached_property
    def image_shapes(self) -> list[ImageShape]:
        """The shape of each picture, or of an even sample of a large set. With none, that of each split."""
        if not self.pictures:
            return [images.shape for images in self.splits.values()]
        sample = shapes_of(evenly_spaced(self.pictures, _MEASURED))
        is_small = len(self.pictures) * max(shape.size for shape in sample) <= _SMALL_BYTES
        return shapes_of(self.pictures) if is_small and len(self.pictures) > len(sample) else sample

    def with_splits(self, splits: Mapping[str, Any]) -> "Dataset":
        return replace(self, **splits)

    def loaded(self, progress: ProgressCallback = silent) -> "Dataset":
        return self.with_splits({split: images.loaded(progress) for split, images in self.splits.items()})


def batch_size_for(shape: ImageShape, device: torch.device | None = None) -> int:
    """Return how many images a network can take at once without straining memory or the caches."""
    on_cpu = max(8, min(256, 2**20 // shape.size))
    return on_cpu if device is None or device.type == "cpu" else min(8 * on_cpu, 1024)


def shapes_of(images: Sequence[LazyImage]) -> list[ImageShape]:
    """Read each image's shape from its header."""
    with warnings.catch_warnings(action="ignore"):
        return [image.shape() for image in images]


def evenly_spaced(items: Sequence[T], count: int) -> Sequence[T]:
    """Return at most `count` items, spread over the whole sequence."""
    return items if len(items) <= count else [items[place * len(items) // count] for place in range(count)]
