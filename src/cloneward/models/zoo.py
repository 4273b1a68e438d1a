"""Networks by name. Each takes images in 0..1 and gives logits."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from cloneward.errors import InputError
from cloneward.limits import check_classes, check_image_shape
from cloneward.models import compact, densenet, googlenet, lenet, mobilenet
from cloneward.models.adapted import AdaptedResNet
from cloneward.models.pretrained import Pretrained, names_weights, read_pretrained
from cloneward.models.resnet import ResNet
from cloneward.randomness import generator, seeded
from cloneward.settings import suggest
from cloneward.shape import ImageShape

DEFAULT_CLONE = "compact"

ARCHITECTURES: dict[str, Callable[[ImageShape, int], nn.Module]] = {
    "compact": compact.compact,
    "lenet5": lenet.lenet5,
    "lenet5-half": lenet.lenet5_half,
    "lenet5-fifth": lenet.lenet5_fifth,
    "resnet18-8x": partial(ResNet, 18, small_stem=True),
    "resnet34-8x": partial(ResNet, 34, small_stem=True),
    "googlenet": googlenet.googlenet,
    "mobilenetv2": mobilenet.mobilenetv2,
    "densenet121": densenet.densenet121,
    "resnet18": partial(ResNet, 18),
    "resnet34": partial(ResNet, 34),
    "resnet50": partial(ResNet, 50),
    "resnet18-adapted": partial(AdaptedResNet, 18),
    "resnet34-adapted": partial(AdaptedResNet, 34),
    "resnet50-adapted": partial(AdaptedResNet, 50),
}


def build_network(name: str, shape: ImageShape, classes: int, rng: torch.Generator) -> nn.Module:
    """`name` is an architecture, or pretrained weights: a file, a folder or `hf:OWNER/MODEL`."""
    check_image_shape(shape, "The network")
    check_classes(classes, "The network")
    weights = _weights(name)
    with seeded(rng):
        network = ARCHITECTURES[weights.architecture if weights else name](shape, classes)
    if weights:
        weights.load_into(network)
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def check_architecture(name: str) -> None:
    """Raise now what `build_network` would raise later, and download what it would download."""
    if name not in ARCHITECTURES:
        build_network(name, ImageShape(3, 32, 32), 2, generator(0))


def stored_name(name: str) -> str:
    """The architecture that a network built from `name` has, and can be built again from on any machine."""
    weights = _weights(name)
    return weights.architecture if weights else name


def _weights(name: str) -> Pretrained | None:
    if name in ARCHITECTURES:
        return None
    if not names_weights(name):
        raise InputError(f"There is no architecture {name!r}. {suggest(name, ARCHITECTURES)}")
    weights = read_pretrained(name)
    if weights.architecture not in ARCHITECTURES:
        raise InputError(f"{name} has the unknown architecture {weights.architecture!r}. Upgrade cloneward.")
    return weights
