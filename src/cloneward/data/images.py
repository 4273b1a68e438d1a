"""Images in memory, whatever they were read from."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from cloneward.shape import ImageShape


@dataclass(frozen=True, eq=False)
class Images:
    pixels: Tensor
    """NCHW on the CPU: uint8 in 0..255, or float32 in 0..1 where 8 bits would lose something."""
    labels: Tensor | None = None
    """One int64 class an image."""

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, rows: Tensor | slice) -> "Images":
        return Images(self.pixels[rows], None if self.labels is None else self.labels[rows])

    @property
    def shape(self) -> ImageShape:
        return ImageShape(*self.pixels.shape[1:])

    def floats(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """A fresh float32 copy in 0..1."""
        pixels = self.pixels[rows]
        return pixels / 255 if pixels.dtype == torch.uint8 else pixels.clone()

    def batches(self) -> Iterator[Tensor]:
        size = batch_size_for(self.shape)
        for start in range(0, len(self), size):
            yield self.floats(slice(start, start + size))

    def split(self, count: int, rng: torch.Generator) -> tuple["Images", "Images"]:
        """`count` random images, in which each class keeps its share, and the rest."""
        order = self._fair_order(rng)
        return self[order[:count]], self[order[count:]]

    def sample(self, count: int, rng: torch.Generator) -> "Images":
        """The first half of `split`, without copying the second."""
        return self[self._fair_order(rng)[:count]]

    def _fair_order(self, rng: torch.Generator) -> Tensor:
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
        digest = hashlib.sha256(str(self.shape).encode())
        for tensor in (self.pixels, self.labels):
            if tensor is not None:
                digest.update(tensor.contiguous().numpy().data)
        return digest.hexdigest()


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    train: Images | None
    test: Images
    validation: Images | None = None
    class_names: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()
    """What the reader decided on the user's behalf, such as a split."""


def batch_size_for(shape: ImageShape) -> int:
    """How many images to push through a network at once without straining memory or the caches."""
    return max(8, min(256, 2**20 // shape.size))
