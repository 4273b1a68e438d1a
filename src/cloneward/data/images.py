"""Images of one shape, whatever they were read from. Files are decoded when their pixels are asked for."""

import hashlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from cloneward.data.decode import LazyImage, read_start, without_alpha
from cloneward.data.lazy import SMALL_BYTES, LazyPixels
from cloneward.data.resize import WHITE_16_BIT, ResizeSpec, allocate
from cloneward.devices import CPU, heap
from cloneward.progress import ProgressCallback, silent
from cloneward_runtime.shape import ImageShape

_DIGEST_BYTES = 2**24
_FINGERPRINT_BYTES = 2**16
_MEASURED = 256
"""How many images of a large set are opened for their size."""

T = TypeVar("T")


class Images:
    """Images of one shape with any labels, held as pixels or as files that are decoded on demand."""

    def __init__(self, pixels: Tensor | LazyPixels, labels: Tensor | None = None) -> None:
        self._store = pixels
        self.labels = labels
        """One int64 class an image."""

    def __len__(self) -> int:
        return len(self._store)

    def __getitem__(self, rows: Tensor | slice) -> "Images":
        return Images(self._store[rows], None if self.labels is None else self.labels[rows])

    @property
    def pixels(self) -> Tensor:
        """NCHW on the CPU: uint8 in 0..255, or float32 in 0..1 where 8 bits would lose something.

        This decodes every file and keeps the result. `floats` decodes only its rows.
        """
        return self._store if isinstance(self._store, Tensor) else self._store.all()

    @property
    def lazy(self) -> LazyPixels | None:
        return None if isinstance(self._store, Tensor) else self._store

    @property
    def shape(self) -> ImageShape:
        return ImageShape(*self._store.shape[1:]) if isinstance(self._store, Tensor) else self._store.shape

    @property
    def nbytes(self) -> int:
        """The memory that these images hold, or will once `floats` is used. Many files hold little."""
        return self._store.nbytes

    def loaded(self, progress: ProgressCallback = silent) -> "Images":
        """The same images with their pixels in memory, for work that goes over them more than once."""
        if isinstance(self._store, Tensor):
            return self
        return Images(self._store.decode(partial(progress, "Reading images")), self.labels)

    def resized(self, spec: ResizeSpec) -> "Images":
        """The same images after `spec`. Files are still not decoded."""
        shape, lazy = spec.result(self.shape), self.lazy
        if shape == self.shape and not spec.resize and not spec.crop and (lazy is None or lazy.specs):
            return self
        if lazy is not None:
            return Images(LazyPixels(lazy.images, shape, (*lazy.specs, spec.ending_in(shape))), self.labels)
        pixels = allocate(len(self), shape, self.pixels.dtype)
        size = min(batch_size_for(shape), batch_size_for(self.shape))
        for start in range(0, len(self), size):
            pixels[start : start + size] = spec.apply(self.pixels[start : start + size])
        return Images(pixels, self.labels)

    def remembering(self, side: int) -> "Images":
        """For trying several resizings: each file is decoded once, and kept with a shorter side of `side`."""
        if self.lazy is None or self.lazy.specs:
            return self

        def remembered(image: LazyImage) -> LazyImage:
            downscaled = cache(partial(_downscaled, image, side))
            return replace(image, pixels=lambda _: downscaled())

        return Images(LazyPixels(list(map(remembered, self.lazy.images)), self.shape), self.labels)

    def with_labels(self, labels: Tensor | None) -> "Images":
        return Images(self._store, labels)

    def floats(self, rows: Tensor | slice = slice(None), device: torch.device = CPU) -> Tensor:
        """A fresh float32 copy in 0..1. Bytes become floats only on the device."""
        heap.trim()
        pixels = self._take(rows).to(device)
        return pixels.float().div_(255) if pixels.dtype == torch.uint8 else pixels.clone()

    def _take(self, rows: Tensor | slice) -> Tensor:
        return self._store[rows] if isinstance(self._store, Tensor) else self._store.take(rows)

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
        if self.lazy is None or not self.lazy.are_files:
            return self.digest()
        digest = hashlib.sha256(repr(list(map(astuple, self.lazy.specs))).encode())
        for file in self.lazy.files:
            digest.update(file.size.to_bytes(8) + read_start(file, _FINGERPRINT_BYTES))
        return self._finish(digest)

    def _finish(self, digest: "hashlib._Hash", batches: Iterable[Tensor] = ()) -> str:
        for batch in batches:
            digest.update(batch.contiguous().numpy().data)
        if self.labels is not None:
            digest.update(self.labels.contiguous().numpy().data)
        return digest.hexdigest()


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
        stores = [images.lazy for images in self.splits.values()]
        return [image for lazy in stores if lazy and not lazy.specs for image in lazy.images]

    @cached_property
    def image_shapes(self) -> list[ImageShape]:
        """The shape of each picture, or of an even sample of a large set. With none, that of each split."""
        if not self.pictures:
            return [images.shape for images in self.splits.values()]
        sample = shapes_of(evenly_spaced(self.pictures, _MEASURED))
        is_small = len(self.pictures) * max(shape.size for shape in sample) <= SMALL_BYTES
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


def _downscaled(image: LazyImage, side: int) -> Tensor:
    pixels = image.pixels(side)
    if min(pixels.shape[2:]) <= side:
        return pixels
    return ResizeSpec(resize=side).apply(without_alpha(pixels, 3))
