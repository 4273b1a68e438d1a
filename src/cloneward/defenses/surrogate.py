"""The second network that some defenses keep. It comes from the zoo, so any model can have one."""

import torch
from torch import nn

from cloneward.models.zoo import ARCHITECTURES, DEFAULT_CLONE, build_network
from cloneward.randomness import generator
from cloneward.targets.base import Target


def build_surrogate(name: str | None, model: Target, rng: torch.Generator | None = None) -> nn.Module:
    """With no name, the model's own architecture if the zoo has it. With no `rng`, placeholder weights."""
    if name is None:
        own = getattr(model, "architecture", "")
        name = own if own in ARCHITECTURES else DEFAULT_CLONE
    return build_network(name, model.shape, model.classes, rng or generator("placeholder")).eval()
