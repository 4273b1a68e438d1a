"""Networks by name, fresh or with pretrained weights. Each takes images in 0..1 and gives logits.

ResNet, DenseNet, MobileNetV2 and GoogLeNet are torchvision's, with the first layers of MeCo's released code,
and LeNet-5 has its sizes. The small networks pool before they normalise and activate, which is quicker.
"""

import hashlib
import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cloneward.data.resize import scale_to
from cloneward.errors import InputError
from cloneward.files import file_digest
from cloneward.limits import check_classes, check_memory
from cloneward.models.libraries import repository as hub
from cloneward.models.libraries.metadata import CONFIG, public_name, read_json
from cloneward.models.libraries.network_spec import NetworkSpec, misfits
from cloneward.randomness import generator, seeded
from cloneward.settings import suggest
from cloneward.storage.weights import read_weights
from cloneward_runtime.resize import check_image_shape
from cloneward_runtime.shape import ImageShape

DEFAULT_CLONE = "compact"

_LARGEST_FULL_SIZE = 96
"""MiniImageNet's. A larger image gets a first stride of up to 3, at which a 3x3 kernel misses no pixel."""
_WORKING_SIDE = 48
_SMALLEST_SIDE = 64
"""Most pretrained networks shrink their maps 32 times, which would leave a smaller image a single pixel."""
_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")
_RESNETS = (
    *("resnet18", "resnet34", "resnet50", "resnet101", "resnet152"),
    *("resnext50_32x4d", "resnext101_32x8d", "resnext101_64x4d", "wide_resnet50_2", "wide_resnet101_2"),
)
"""The networks that bare weights are tried in."""

_Tensors = dict[str, Tensor]
_Named = tuple[nn.Module, str]


def compact(shape: ImageShape, classes: int, width: int = 32) -> nn.Module:
    """Build the default clone, which is chosen for its accuracy per second of training."""
    return (_shallow if shape.is_small_grayscale else _deep)(shape, classes, width)


def _shallow(shape: ImageShape, classes: int, width: int) -> nn.Module:
    """Two convolutions and a dense layer, which keeps track of where things are."""
    side = max(shape.height, shape.width)
    stride, pool = (2 if side > 12 else 1), (2 if side > 4 else 1)
    cells = math.prod(math.ceil(length / (stride * pool * pool)) for length in shape[1:])
    stem = _block(shape.channels, width, kernel=5, stride=stride, pool=pool)
    layers = [_Centre(), stem, _block(width, 48, pool=pool), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(48 * cells, 128), nn.SiLU(), nn.Linear(128, classes))


def _deep(shape: ImageShape, classes: int, width: int) -> nn.Module:
    """Three residual stages. The first stride brings large images down to the working size."""
    side = max(shape.height, shape.width)
    stride = math.ceil(side / _WORKING_SIDE)
    pools = [2 if side > least else 1 for least in (16, 8, 4)]
    features = 4 * width if classes <= 64 else 8 * width
    stem = _block(shape.channels, width, kernel=stride // 2 * 2 + 3, stride=stride, pool=pools[0])
    layers = [_Centre(), stem, _Residual(width)]
    layers += [_block(width, 2 * width, pool=pools[1]), _Residual(2 * width)]
    layers += [_block(2 * width, features, pool=pools[2]), _Residual(features)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, classes))


def _block(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, pool: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    pooling = nn.MaxPool2d(pool, ceil_mode=True) if pool > 1 else nn.Identity()
    return nn.Sequential(convolution, pooling, nn.BatchNorm2d(outputs), nn.SiLU())


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.block = _block(width, width)

    def forward(self, maps: Tensor) -> Tensor:
        return maps + self.block(maps)


class _Centre(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return 2 * images - 0.8


def lenet(shape: ImageShape, classes: int, maps: tuple[int, int], hidden: tuple[int, ...]) -> nn.Module:
    """Build a LeNet-5 with these numbers of feature maps and of hidden units."""
    # The network is drawn for 32x32: smaller images are padded to that, larger ones pooled down later.
    top, left = (max(0, 33 - side) // 2 for side in shape[1:])
    layers = [nn.Conv2d(shape.channels, maps[0], 5, padding=(top, left)), nn.MaxPool2d(2), nn.ReLU()]
    layers += [nn.Conv2d(maps[0], maps[1], 5), nn.MaxPool2d(2), nn.ReLU()]
    layers += [nn.AdaptiveAvgPool2d(5) if max(shape[1:]) > 32 else nn.Identity(), nn.Flatten()]
    for inputs, outputs in pairwise((maps[1] * 5 * 5, *hidden)):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(hidden[-1], classes))


def _resnet(name: str, shape: ImageShape, classes: int, small_stem: bool = False) -> nn.Module:
    """With `small_stem` it is the "8x" kind: a 3x3 stem and no pooling, so maps shrink 8 times, not 32."""
    network = _outline(name, classes)
    if small_stem:
        network.conv1, network.maxpool = _stem(shape, 64), nn.Identity()
    else:
        network.conv1 = nn.Conv2d(shape.channels, 64, 7, 2, 3, bias=False, device="meta")
    return _initialised(network)


class Adapted(nn.Module):
    """This makes a network for standardised colour images of one size take any images in 0..1."""

    mean: Tensor
    std: Tensor
    base: str | None = None
    """The public model that its weights started from."""

    def __init__(self, network: nn.Module, size: tuple[int, int], spec: NetworkSpec | None = None) -> None:
        super().__init__()
        self.network, self.size, self.blueprint = network, size, spec
        self.register_buffer("mean", torch.tensor(hub.UsualInput().mean))
        self.register_buffer("std", torch.tensor(hub.UsualInput().std))

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self.size:
            images = scale_to(images, self.size)
        # Broadcasting turns a grey image into three channels.
        scores = self.network((images - self.mean.view(3, 1, 1)) / self.std.view(3, 1, 1))
        return getattr(scores, "logits", scores)


def _working_size(shape: ImageShape) -> tuple[int, int]:
    return max(shape.height, _SMALLEST_SIDE), max(shape.width, _SMALLEST_SIDE)


def _adapted_resnet(name: str, shape: ImageShape, classes: int) -> nn.Module:
    return Adapted(_resnet(name, shape._replace(channels=3), classes), _working_size(shape))


def _densenet121(shape: ImageShape, classes: int) -> nn.Module:
    network = _outline("densenet121", classes)
    network.features.conv0 = _stem(shape, 64)
    for layer in network.modules():
        if isinstance(layer, nn.AvgPool2d):
            layer.ceil_mode = True  # or a tiny image would shrink to nothing
    return _initialised(network)


def _mobilenetv2(shape: ImageShape, classes: int) -> nn.Module:
    network = _outline("mobilenet_v2", classes)
    network.features[0][0] = _stem(shape, 32)
    network.features[2].conv[1][0].stride = (1, 1)  # the first block of 24 channels
    return _initialised(network)


def _googlenet(shape: ImageShape, classes: int) -> nn.Module:
    network = _outline("googlenet", classes, aux_logits=False, init_weights=False)
    network.conv1.conv, network.conv1.bn = _stem(shape, 192), nn.BatchNorm2d(192, eps=1e-3)
    network.maxpool1 = network.conv2 = network.conv3 = network.maxpool2 = nn.Identity()
    network.maxpool3 = network.maxpool4 = nn.MaxPool2d(3, 2, 1)
    return _initialised(network)


def _outline(name: str, classes: int, **settings: bool) -> Any:
    from torchvision.models import get_model

    with torch.device("meta"):
        return get_model(name, num_classes=classes, **settings)


def _stem(shape: ImageShape, width: int) -> nn.Conv2d:
    stride = min(3, math.ceil(max(shape.height, shape.width) / _LARGEST_FULL_SIZE))
    return nn.Conv2d(shape.channels, width, 3, stride, 1, bias=False, device="meta")


def _initialised(outline: nn.Module) -> nn.Module:
    """With torch's default weights and not torchvision's, as the published figures were measured."""
    for layer in outline.to_empty(device=torch.get_default_device()).modules():
        if isinstance(layer, nn.Conv2d | nn.BatchNorm2d | nn.Linear):
            layer.reset_parameters()
    return outline


ARCHITECTURES: dict[str, Callable[[ImageShape, int], nn.Module]] = {
    "compact": compact,
    "compact-half": partial(compact, width=16),
    "lenet5": partial(lenet, maps=(6, 16), hidden=(120, 84)),
    "lenet5-half": partial(lenet, maps=(3, 8), hidden=(60, 42)),
    "lenet5-fifth": partial(lenet, maps=(4, 10), hidden=(40,)),
    "resnet18-8x": partial(_resnet, "resnet18", small_stem=True),
    "resnet34-8x": partial(_resnet, "resnet34", small_stem=True),
    "googlenet": _googlenet,
    "mobilenetv2": _mobilenetv2,
    "densenet121": _densenet121,
    **{name: partial(_resnet, name) for name in ("resnet18", "resnet34", "resnet50")},
    **{f"{name}-adapted": partial(_adapted_resnet, name) for name in ("resnet18", "resnet34", "resnet50")},
}


def build_network(name: str, shape: ImageShape, classes: int, rng: torch.Generator) -> nn.Module:
    """Build an architecture, or a network with the weights in a file, a folder, `hf:...` or `timm:...`."""
    check_image_shape(shape, "The network")
    check_classes(classes, "The network")
    with seeded(rng):
        if name in ARCHITECTURES:
            network = ARCHITECTURES[name](shape, classes)
        else:
            network = _pretrained(name, shape, classes)[0].train()
            network.pretrained = True  # type: ignore[assignment]
    return network.to(memory_format=torch.channels_last)


def stored_name(name: str) -> str:
    """Return the architecture that a model file will state. It downloads and refuses as building does."""
    with seeded(generator(0)):
        return name if name in ARCHITECTURES else _pretrained(name, ImageShape(3, 32, 32), 2)[1]


def stored_network(header: Mapping[str, Any], shape: ImageShape, classes: int) -> nn.Module:
    """Build the network that a model file names, with fresh weights. A name never leads to a file."""
    check_image_shape(shape, "The network")
    check_classes(classes, "The network")
    if "blueprint" not in header:
        if (name := str(header.get("architecture"))) not in ARCHITECTURES:
            raise InputError(f"There is no architecture {name!r}. {suggest(name, ARCHITECTURES)}")
        return ARCHITECTURES[name](shape, classes).to(memory_format=torch.channels_last)
    try:
        spec = NetworkSpec.model_validate(header["blueprint"]).with_classes(classes)
        height, width = map(int, header["size"])
    except (LookupError, TypeError, ValueError) as error:
        raise InputError("The file's header is damaged. Copy or write it again.") from error
    check_image_shape(ImageShape(3, height, width), "The network")
    needed = sum(4 * weight.numel() for weight in spec.outline().parameters())
    check_memory(needed, "The network", "Check the file.")
    return Adapted(spec.build(), (height, width), spec)


def _pretrained(source: str, shape: ImageShape, classes: int) -> _Named:
    """With its architecture. A library's network gets a new head, and our own keeps each layer that fits."""
    files = _files(source)
    folder, (header, tensors) = files[0].parent, read_weights(files, r"^(module\.)?(timm_model\.)?")
    if header is not None:
        if header.get("kind") != "network":
            raise InputError(f"{source} is a hardened or wrapped model. Give a file from `train`.")
        network = stored_network(header, shape, classes)
        fresh = network.state_dict()  # a layer that is sized for other images or classes stays so
        kept = {k: v for k, v in _fitted(tensors, fresh).items() if k in fresh and v.shape == fresh[k].shape}
        network.load_state_dict(fresh | kept)
        return network, header["architecture"]
    try:
        return _with_new_head(hub.Repository.open(source, folder, has_weights=True), tensors, shape, classes)
    except InputError:  # the config beside a ResNet may be absent, or another model's
        is_resnet = "layer4.1.conv2.weight" in tensors and not hub.has_adapter(folder)
        if (folder / CONFIG).is_file() and not is_resnet:
            raise
    config = {"pretrained_cfg": None}
    with suppress(InputError):
        config["pretrained_cfg"] = read_json(folder / CONFIG).get("pretrained_cfg")
    for name in _RESNETS:
        spec = NetworkSpec(library="torchvision", name=name)
        resnet = hub.Repository(folder, hub.full_name(source), config, spec)
        with suppress(InputError):
            return _with_new_head(resnet, tensors, shape, classes)
    fix = "Put the weights beside their own config.json, or give hf:ORG/NAME or timm:NAME."
    raise InputError(f"{source} holds no network that cloneward has, or a variant of ResNet. {fix}")


def _with_new_head(source: hub.Repository, saved: _Tensors, shape: ImageShape, classes: int) -> _Named:
    """The network must have a place for exactly these weights, but for its head."""
    spec, usual, tensors = source.spec.with_classes(classes), source.usual_input(), source.tensors(saved)
    if spec.library == "transformers":
        body = {key: tensor for key, tensor in tensors.items() if "classifier" not in key}
        network, _ = spec.load_transformers(body, source.name, may_lack="classifier|pooler")
    else:
        spec = spec.with_config(in_chans=3) if "in_chans" in spec.config else spec
        wanted, head = spec.weights_and_head()
        layers = tuple(key.rpartition(".")[0] + "." for key in head)
        wanted = {key: tensor for key, tensor in wanted.items() if not key.startswith(layers)}
        body = _fitted({key: tensor for key, tensor in tensors.items() if not key.startswith(layers)}, wanted)
        spec.refuse(source.name, misfits(wanted, body))
        network = spec.build()
        network.load_state_dict(body, strict=False)
    native = usual.shape.height, usual.shape.width
    adapted = Adapted(network, native if usual.fixed_size else _working_size(shape), spec)
    if adapted.size != native:
        try:
            with torch.no_grad():
                adapted(torch.zeros(1, *shape))
        except (RuntimeError, ValueError, AssertionError):  # it cannot take images of this size
            adapted.size = native
    adapted.mean[:], adapted.std[:] = torch.tensor(usual.mean), torch.tensor(usual.std)
    adapted.base = public_name(source.name)
    return adapted, str(spec)


def weights_digest(source: str) -> str:
    """Return a SHA-256 of the files of pretrained weights that `source` names."""
    first, *others = map(file_digest, _files(source))
    return hashlib.sha256(" ".join([first, *others]).encode()).hexdigest() if others else first


def _fitted(tensors: _Tensors, wanted: _Tensors) -> dict[str, Tensor]:
    """A first layer for the other channel count is changed, and then answers grey images as it did."""
    fitted = dict(tensors)
    for key in tensors.keys() & wanted.keys():
        saved, fresh = tensors[key], wanted[key]
        if saved.ndim == fresh.ndim == 4 and {saved.shape[1], fresh.shape[1]} == {1, 3}:
            fitted[key] = saved.sum(1, keepdim=True).repeat(1, fresh.shape[1], 1, 1) / fresh.shape[1]
    return fitted


def _files(source: str) -> list[Path]:
    if source.startswith((hub.HUB_PREFIX, hub.TIMM_PREFIX)) or os.path.isdir(source):  # noqa: PTH112
        folder = hub.locate(source)
        lone = [file for file in folder.iterdir() if file.suffix.lower() in _SUFFIXES]
        if not hub.weight_files(folder) and len(lone) != 1:
            raise InputError(f"{source} holds {len(lone)} files of weights. Give the path of one such file.")
        return hub.weight_files(folder) or lone
    if not source.lower().endswith(_SUFFIXES):
        raise InputError(f"There is no architecture {source!r}. {suggest(source, ARCHITECTURES)}")
    if not Path(source).is_file():
        raise InputError(f"There is no file {source}. Check the path of the pretrained weights.")
    return [Path(source)]
