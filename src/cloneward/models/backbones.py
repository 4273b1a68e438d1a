"""Frozen public networks, read at several depths, and the linear head that a thief fits on them."""

import hashlib
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cloneward.data.cache import RowCache
from cloneward.data.images import Images
from cloneward.devices import CPU, inference_batch
from cloneward.errors import InputError, first_line
from cloneward.files import file_digest
from cloneward.limits import MAX_INPUT_SIDE
from cloneward.models.features import FeatureLayer, layer_inputs, run_tapped
from cloneward.models.libraries.hub import HUB_PREFIX, full_name, locate, weight_files
from cloneward.models.libraries.repository import Repository
from cloneward.models.training.trainer import fastest_dtype
from cloneward.shape import ImageShape

DEFAULT_BACKBONES = {"hf:timm/resnet18.a1_in1k": None, "hf:facebook/dinov2-small": 140}
"""A convolutional network and a transformer, each with the largest side that is worth its time."""
HEAD = "head"
"""Stands where other clones name their architecture."""
EMBEDDING_CHUNK = 32
_DEPTHS = 7
_SMALLEST_SIDE = 112
"""Smaller images are enlarged to this, since a backbone shrinks its maps up to 32 times."""
_LOADING = threading.Lock()


@dataclass(frozen=True)
class BackboneSpec:
    """A backbone is named by all that it takes to compute its features again on any machine."""

    name: str
    side: int
    digest: str
    """Of the weights."""
    widths: tuple[int, ...]
    """How many features each depth gives."""

    @classmethod
    def choose(cls, name: str, shape: ImageShape, largest: int | None = None) -> "BackboneSpec":
        """For a model that takes `shape`. The backbone is fetched and tried now.

        `largest` limits the side of one that is known to take any size.
        """
        name = full_name(name)
        name = name if name.startswith(HUB_PREFIX) else str(locate(name).resolve())
        features = _load(name, CPU)
        side = features.native_side
        if largest or not features.fixed_size:
            side = min(max(*shape[1:], _SMALLEST_SIDE), largest or 2 * side)
        return cls(name, side, _weights_digest(name), tuple(features.widths(side)))

    def identity(self, device: torch.device) -> str:
        """All that decides the bits of the features."""
        features = self.network(device)
        return (
            f"{self.digest} {features.config_digest} {self.side} {self.widths} {device.type} {features.dtype}"
        )

    def network(self, device: torch.device) -> "PooledFeatures":
        if _weights_digest(self.name) != self.digest or not 0 < self.side <= MAX_INPUT_SIDE:
            raise InputError(
                f"The weights of {self.name} are not those that the clone was made with. Audit again."
            )
        return _load(self.name, device)


class PooledFeatures:
    """A backbone's features are its output and the inputs of some later layers, averaged over the image.

    Fine-tuning changes the later layers most, so their inputs explain a fine-tuned model better than the
    output alone does. A layer's input also has its channels in a known place, whatever the architecture.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        repository = Repository.open(name)
        network, usual = repository.backbone(), repository.usual_input()
        self.name, self.fixed_size, self.native_side = name, usual.fixed_size, usual.shape.height
        self.config_digest = _files_digest(sorted(repository.folder.glob("*config.json")))
        self.dtype, self._channels = fastest_dtype(device), usual.shape.channels
        self.network = network.requires_grad_(False).to(device, self.dtype)
        self.network.to(memory_format=torch.channels_last)
        self._mean, self._std = (
            torch.tensor(values, device=device).view(-1, 1, 1) for values in (usual.mean, usual.std)
        )
        self._tapped: list[FeatureLayer] = []
        self._widths: list[int] = []

    def __call__(self, images: Tensor, side: int) -> Tensor:
        """One row an image: a vector of length 1 for each depth, end to end."""
        self.widths(side)
        return torch.cat(self._pooled(images, side), 1)

    def widths(self, side: int) -> list[int]:
        """How many features each depth gives."""
        if not self._widths:
            blank = self._mean.new_zeros(2, 3, side, side)
            try:
                self._tapped = self._choose_layers(blank)
                self._widths = [part.shape[1] for part in self._pooled(blank, side)]
            except Exception as error:
                raise InputError(
                    f"{self.name} gives no features for an image: {first_line(error)}. "
                    "Give --backbone an image model of transformers or timm."
                ) from error
        return self._widths

    def _choose_layers(self, images: Tensor) -> list[FeatureLayer]:
        inputs = layer_inputs(self.network, self._prepared(images, images.shape[2]))
        maps = [layer for layer, given in inputs.items() if given[0].numel() > layer.width]  # not yet pooled
        later = maps[len(maps) // 2 :]
        places = torch.linspace(len(later) - 1, 0, min(_DEPTHS, len(later))).round().long().flip(0)
        return [later[place] for place in places]

    def _pooled(self, images: Tensor, side: int) -> list[Tensor]:
        output, features = run_tapped(self.network, self._prepared(images, side), self._tapped)
        parts = () if features is None else features.split([layer.width for layer in self._tapped], 1)
        return [F.normalize(part) for part in (*parts, *_summaries(output))]

    def _prepared(self, images: Tensor, side: int) -> Tensor:
        if images.shape[2:] != (side, side):
            images = F.interpolate(images, (side, side), mode="bilinear", antialias=True)
        if self._channels == 1:
            images = images.mean(1, keepdim=True)
        batch = ((images - self._mean) / self._std).expand(-1, self._channels, -1, -1)
        return batch.to(self.dtype, memory_format=torch.channels_last)


def _summaries(output: object) -> list[Tensor]:
    """timm gives one vector. transformers gives maps, or tokens of which the first may be a summary."""
    if isinstance(output, Tensor):
        return [output.flatten(1).float()]
    last = output.last_hidden_state.float()  # type: ignore[attr-defined]
    return [last.mean((2, 3))] if last.ndim == 4 else [last[:, 0], last.mean(1)]


def _files_digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(" ".join(map(file_digest, files)).encode()).hexdigest()


@cache
def _weights_digest(name: str) -> str:
    return _files_digest(weight_files(locate(name)))


_loaded = cache(PooledFeatures)


def _load(name: str, device: torch.device) -> PooledFeatures:
    """Once in each process, however many runs, clones and threads use it."""
    with _LOADING:
        return _loaded(name, torch.empty(0, device=device).device)  # cuda and cuda:0 are one device


@dataclass(frozen=True)
class Embedder:
    """An embedder gives images the features of some backbones. It holds only names, so copies are cheap."""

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
    """This clone is a linear head on the features of frozen backbones."""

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
