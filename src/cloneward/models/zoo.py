"""Networks by name. Each takes images in 0..1 and gives logits."""

from collections.abc import Callable

import torch
from torch import nn

from cloneward.errors import InputError
from cloneward.models import compact, lenet
from cloneward.randomness import seeded
from cloneward.settings import suggest
from cloneward.shape import ImageShape

DEFAULT_CLONE = "compact"

ARCHITECTURES: dict[str, Callable[[ImageShape, int], nn.Module]] = {
    "compact": compact.compact,
    "lenet5": lenet.lenet5,
    "lenet5-half": lenet.lenet5_half,
    "lenet5-fifth": lenet.lenet5_fifth,
}


def build_network(name: str, shape: ImageShape, classes: int, rng: torch.Generator) -> nn.Module:
    if name not in ARCHITECTURES:
        raise InputError(f"There is no architecture {name!r}. {suggest(name, ARCHITECTURES)}")
    with seeded(rng):
        network = ARCHITECTURES[name](shape, classes)
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
