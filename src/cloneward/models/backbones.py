"""Frozen public networks, read at several depths, and the linear head that a thief fits on them."""

import gc
import hashlib
import io
import logging
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import patch

import onnx
import onnxruntime
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cloneward.data.cache import RowCache, image_digests, padded, users_cache
from cloneward.data.images import Images
from cloneward.devices import CPU, heap, in_parallel, inference_batch, one_thread
from cloneward.errors import InputError, first_line, logger
from cloneward.files import file_digest
from cloneward.models.features import FeatureLayer, layer_inputs, run_tapped
from cloneward.models.libraries import quiet
from cloneward.models.libraries.repository import HUB_PREFIX, Repository, full_name, locate, weight_files
from cloneward.models.scene_bank import PUBLIC, SceneBank
from cloneward.models.training.trainer import fastest_dtype
from cloneward_runtime.exported import open_session
from cloneward_runtime.resize import MAX_INPUT_SIDE
from cloneward_runtime.shape import ImageShape

DEFAULT_BACKBONES = {"hf:timm/resnet18.a1_in1k": None, "hf:facebook/dinov2-small": 140}
"""A convolutional network and a transformer, each with the largest side that is worth its time."""
HEAD = "head"
"""Stands where other clones name their architecture."""
EMBEDDING_CHUNK = 32
_DEPTHS = 7
_SMALLEST_SIDE = 112
"""Smaller images are enlarged to this, since a backbone shrinks its maps up to 32 times."""
_WORTH_CONVERTING = range(2**20, 2**25)
"""A network with fewer weights is quick enough in torch, and converting one with more takes gigabytes."""
_SEVEN_BITS = torch.backends.cpu.get_cpu_capability() == "AVX2"
"""Without VNNI, sums of products of 8 bits overflow."""
_METHOD = f"2 {version('cloneward')} {torch.__version__} {onnxruntime.__version__} {_SEVEN_BITS}"
"""Raise its number when a graph or features would be made otherwise, so that kept ones are made again."""
_MOST_ERROR = 0.05
"""As a share of the variance of the features. ResNets lose about 0.02, and MobileNets ten times that."""
_FEW_WEIGHTS = 2**23
"""With more, a graph in float32 is slower than torch in bfloat16."""
_LOADING = threading.RLock()

_Graph = Callable[[Tensor], Tensor]
"""It gives images their features one at a time, so that none depends on its batch."""


@dataclass(frozen=True)
class BackboneSpec:
    """A backbone is named by all that it takes to compute its features again on any machine."""

    name: str
    side: int
    digest: str
    """Of the weights."""
    widths: tuple[int, ...]
    """How many features each depth gives."""
    converted: bool = field(default=False, repr=False)
    """Whether a CPU may compute them in 8 bits. The clones of older releases were made without."""

    @classmethod
    def choose(cls, name: str, shape: ImageShape, largest: int | None = None) -> "BackboneSpec":
        """Fetch and try it for `shape`. `largest` limits the side of one that is known to take any size."""
        name = full_name(name)
        name = name if name.startswith(HUB_PREFIX) else str(locate(name).resolve())
        usual = Repository.open(name).usual_input()
        side = usual.shape.height
        if largest or not usual.fixed_size:
            side = min(max(*shape[1:], _SMALLEST_SIDE), largest or 2 * side)
        network = _load(name, side, CPU)
        converted = sum(weight.numel() for weight in network.parameters()) in _WORTH_CONVERTING
        return cls(name, side, _weights_digest(name), network.widths, converted)

    @torch.no_grad()
    def features(self, images: Tensor, device: torch.device) -> Tensor:
        """With no cache."""
        network = self.network(device)
        if device == CPU and (graph := self.graph()):
            return torch.stack(list(in_parallel(graph, network.prepared(images.cpu()))))
        return padded(network.embed, images.to(device), inference_batch(device))

    def kept_features(self, images: Tensor, names: list[bytes], cache: RowCache) -> Tensor:
        """In float16, computed on the CPU unless the cache has them under the images' digests."""
        source = f"{self.identity()} {'graph' if self.graph() else 'torch'}"
        return cache.rows(source, names, lambda rows: self.features(images[rows], CPU), torch.float16, 8)

    @torch.enable_grad()
    def gradient(self, images: Tensor, directions: Tensor) -> Tensor:
        """Of each image's features along its row of `directions`. A CPU takes two at a time, for memory."""
        network, size, gradients = self.network(images.device), 2 if images.device == CPU else len(images), []
        for part, along in zip(images.detach().split(size), directions.split(size), strict=True):
            gradients += torch.autograd.grad(network.embed(part.requires_grad_()), part, along)
        return torch.cat(gradients)

    def identity(self) -> str:
        """All that decides the bits of its graph, and of its features on a CPU with that or without."""
        network = self.network(CPU)
        return f"{self.digest} {network.config_digest} {self.side} {self.widths} {network.dtype} {_METHOD}"

    def network(self, device: torch.device) -> "PooledFeatures":
        if _weights_digest(self.name) != self.digest or not 0 < self.side <= MAX_INPUT_SIDE:
            raise InputError(f"The weights of {self.name} are not those of the clone. Audit again.")
        return _load(self.name, self.side, device)

    def graph(self) -> _Graph | None:
        """Made once for each user, and opened once in each process."""
        with _LOADING:
            return _graph(self) if self.converted else None


class PooledFeatures(nn.Module):
    """A backbone's features are its output and the inputs of some later layers, averaged over the image.

    Fine-tuning changes the later layers most, so their inputs explain a fine-tuned model better than the
    output alone does. A layer's input also has its channels in a known place, whatever the architecture.
    """

    def __init__(self, name: str, side: int, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        repository = Repository.open(name)
        usual = repository.usual_input()
        self.side, self.dtype, self._channels = side, dtype, usual.shape.channels
        self.config_digest = _files_digest(sorted(repository.folder.glob("*config.json")))
        self.network = repository.backbone().requires_grad_(False).to(device, dtype)
        self.network.to(memory_format=torch.channels_last)
        self._mean, self._std = torch.tensor([usual.mean, usual.std], device=device)[..., None, None]
        blank = self.prepared(torch.zeros(2, 3, side, side, device=device))
        try:
            self._tapped = self._choose_layers(blank)
            self.widths = tuple(part.shape[1] for part in self._pooled(blank))
        except Exception as error:
            fix = "Give --backbone an image model of transformers or timm."
            raise InputError(f"{name} gives no features for an image: {first_line(error)}. {fix}") from error

    def embed(self, images: Tensor) -> Tensor:
        return self(self.prepared(images))

    def forward(self, prepared: Tensor) -> Tensor:
        """One row an image: a vector of length 1 for each depth."""
        return torch.cat(self._pooled(prepared), 1)

    def _choose_layers(self, batch: Tensor) -> list[FeatureLayer]:
        inputs = layer_inputs(self.network, batch.to(self.dtype))
        maps = [layer for layer, given in inputs.items() if given[0].numel() > layer.width]  # not yet pooled
        later = maps[len(maps) // 2 :]
        places = torch.linspace(len(later) - 1, 0, min(_DEPTHS, len(later))).round().long().flip(0)
        return [later[place] for place in places]

    def _pooled(self, batch: Tensor) -> list[Tensor]:
        batch = batch.to(self.dtype, memory_format=torch.channels_last)
        output, features = run_tapped(self.network, batch, self._tapped)
        parts = () if features is None else features.split([layer.width for layer in self._tapped], 1)
        if isinstance(output, Tensor):  # timm gives one vector
            summaries = [output.flatten(1).float()]
        else:  # transformers gives maps, or tokens of which the first may be a summary
            last = output.last_hidden_state.float()
            summaries = [last.mean((2, 3))] if last.ndim == 4 else [last[:, 0], last.mean(1)]
        return [F.normalize(part) for part in (*parts, *summaries)]

    def prepared(self, images: Tensor) -> Tensor:
        """At the size and in the scale that the network takes."""
        if images.shape[2:] != (self.side, self.side):
            images = F.interpolate(images, self.side, mode="bilinear", antialias=True)
        if self._channels == 1:
            images = images.mean(1, keepdim=True)
        return ((images - self._mean) / self._std).expand(-1, self._channels, -1, -1)


def _files_digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(" ".join(map(file_digest, files)).encode()).hexdigest()


@cache
def _weights_digest(name: str) -> str:
    return _files_digest(weight_files(locate(name)))


_loaded = cache(PooledFeatures)


def _load(name: str, side: int, device: torch.device) -> PooledFeatures:
    """Once in each process, however many runs, clones and threads use it."""
    with _LOADING:
        device = torch.empty(0, device=device).device  # cuda and cuda:0 are one device
        return _loaded(name, side, device, fastest_dtype(device))


@cache
def _graph(spec: BackboneSpec) -> _Graph | None:
    try:
        (content,) = users_cache().values(spec.identity(), [b"graph"], lambda _: [_fastest_graph(spec)], 1)
        gc.collect()  # an export leaves copies of the weights in cycles
        return _opened(content) if content else None
    except Exception:  # its cause may pass, as a full disk does, so the next command tries again
        logger.debug("%s cannot be converted to ONNX.", spec.name, exc_info=True)
        return None


def _opened(graph: bytes) -> _Graph:
    session = open_session(graph, "a backbone", threads=1)
    return lambda image: torch.from_numpy(session.run(None, _feed(image))[0][0])


def _feed(image: Tensor) -> dict[str, object]:
    return {"image": image[None].contiguous().numpy()}


def _fastest_graph(spec: BackboneSpec) -> bytes:
    """An onnxruntime graph, in 8 bits if the features survive that, or nothing if torch itself is best."""
    network = PooledFeatures(spec.name, spec.side, CPU, torch.float32).eval()
    scenes = SceneBank("calibration").take(range(24), ImageShape(3, 224, 224))
    with one_thread(), quiet("torch"), torch.no_grad():
        calibration, trial = network.prepared(scenes).chunk(2)
        expected, stream = network(trial), io.BytesIO()
        torch.onnx.export(network, (trial[:1],), stream, input_names=["image"], dynamo=False)  # type: ignore[arg-type]
        graphs = [_in_8_bits(stream.getvalue(), calibration)]
    if sum(weight.numel() for weight in network.parameters()) < _FEW_WEIGHTS:
        graphs.append(stream.getvalue())
    for graph in graphs:
        error = torch.stack(list(map(_opened(graph), trial))) - expected
        if error.square().mean(0).sum() < _MOST_ERROR * expected.var(0).sum():
            return graph
    return b""


def _in_8_bits(graph: bytes, calibration: Tensor) -> bytes:
    """A transformer's activations are scaled for each image, and a convolution's once for all."""
    from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static

    model, feeds = onnx.load_model_from_string(graph), map(_feed, calibration)
    weights = {"per_channel": True, "reduce_range": _SEVEN_BITS}
    # The quantiser logs through the root logger, which would install a handler if it had none.
    placeholder = patch.object(logging.root, "handlers", [logging.NullHandler()])
    with TemporaryDirectory(prefix="cloneward-") as folder, placeholder:
        path = Path(folder, "quantised.onnx")
        if any(node.op_type == "MatMul" for node in model.graph.node):
            quantize_dynamic(model, path, ["MatMul"], **weights)
        else:
            reader = SimpleNamespace(get_next=lambda: next(feeds, None))
            layers = {"op_types_to_quantize": ["Conv", "Relu", "Add", "MaxPool"]}
            quantize_static(model, path, reader, activation_type=QuantType.QUInt8, **layers, **weights)
        return path.read_bytes()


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
        heap.trim()
        if device != CPU:  # a GPU computes them sooner than the CPU could look them up
            images = images.to(device)
            return torch.cat([spec.features(images, device) for spec in self.backbones], 1).half().cpu()
        names = image_digests(images)
        features = torch.empty(len(images), sum(self.widths), dtype=torch.float16)
        for is_public in {name in PUBLIC for name in names}:
            rows = [row for row, name in enumerate(names) if (name in PUBLIC) == is_public]
            asked = images[rows], [names[row] for row in rows], users_cache() if is_public else self.cache
            features[rows] = torch.cat([spec.kept_features(*asked) for spec in self.backbones], 1)
        return features

    def all(self, images: Images, device: torch.device = CPU) -> Tensor:
        features = torch.empty(len(images), sum(self.widths), dtype=torch.float16)
        for start in range(0, len(images), EMBEDDING_CHUNK):
            rows = slice(start, start + EMBEDDING_CHUNK)
            features[rows] = self(images.floats(rows, device), device)
        return features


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
        parts = [spec.network(device).embed(images) for spec in self.embedder.backbones]
        return self.classify(torch.cat(parts, 1))

    def classify(self, features: Tensor) -> Tensor:
        return self.head(features.to(self.head.weight))
