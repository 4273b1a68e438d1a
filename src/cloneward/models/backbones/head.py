"""A clone that is a linear head on frozen backbones."""

from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from cloneward.data.images import Images
from cloneward.data.row_cache import RowCache
from cloneward.devices import CPU, inference_batch
from cloneward.models.backbones.features import BackboneSpec

HEAD = "head"
"""Stands where other clones name their architecture."""
EMBEDDING_CHUNK = 32


@dataclass(frozen=True)
class Embedder:
    """From images to the features of some backbones. It holds their names only, so it is cheap to copy."""

    backbones: tuple[BackboneSpec, ...]
    cache: RowCache = field(default=RowCache(), compare=False)

    @property
    def widths(self) -> list[int]:
        return [width for spec in self.backbones for width in spec.widths]

    def __call__(self, images: Tensor, device: torch.device = CPU) -> Tensor:
        """Float16 on the CPU."""

        def features(spec: BackboneSpec, batch: Tensor) -> Tensor:
            with torch.no_grad():
                return spec.network(device)(batch.to(device), spec.side)

        parts = [
            self.cache.rows(
                spec.identity(device), images, partial(features, spec), torch.float16, inference_batch(device)
            )
            for spec in self.backbones
        ]
        return torch.cat(parts, 1)

    def all(self, images: Images, device: torch.device = CPU) -> Tensor:
        starts = range(0, len(images), EMBEDDING_CHUNK)
        return torch.cat([self(images.floats(slice(at, at + EMBEDDING_CHUNK)), device) for at in starts])


class HeadClone(nn.Module):
    def __init__(self, embedder: Embedder, classes: int) -> None:
        super().__init__()
        self.embedder = embedder
        self.head = nn.utils.skip_init(nn.Linear, sum(embedder.widths), classes).requires_grad_(False)
        for weights in self.head.parameters():
            weights.zero_()

    def forward(self, images: Tensor) -> Tensor:
        device = self.head.weight.device
        if not images.requires_grad:
            return self.classify(self.embedder(images, device))
        return self.classify(
            torch.cat([spec.network(device)(images, spec.side) for spec in self.embedder.backbones], 1)
        )

    def classify(self, features: Tensor) -> Tensor:
        return self.head(features.to(self.head.weight))
