"""The second network that some defenses keep. It comes from the zoo, so any model can have one."""

import torch
from torch import nn

from cloneward.errors import InputError
from cloneward.models.zoo import ARCHITECTURES, DEFAULT_CLONE, build_network
from cloneward.randomness import generator
from cloneward.settings import suggest
from cloneward.targets.base import Target


def build_surrogate(name: str | None, model: Target, rng: torch.Generator | None = None) -> nn.Module:
    """With no name, the model's own architecture if the zoo has it. With no `rng`, placeholder weights."""
    if name is None:
        own = getattr(model, "architecture", "")
        name = own if own in ARCHITECTURES else DEFAULT_CLONE
    # Settings also come from model files, which must never name a path or a download.
    if name not in ARCHITECTURES:
        raise InputError(f"There is no surrogate architecture {name!r}. {suggest(name, ARCHITECTURES)}")
    return build_network(name, model.shape, model.classes, rng or generator("placeholder")).eval()
