"""Families of generated images. Each draws float32 NCHW in 0..1 on the CPU, in any shape."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial

import torch
from torch import Tensor

from cloneward.settings import suggest
from cloneward.shape import ImageShape
from cloneward.synthetic.styles import TRAITS, Family, priors, render, sample_styles

__all__ = ["FAMILIES", "Family", "check_families", "draw", "priors_within"]


def check_families(names: Iterable[str]) -> None:
    """For a setting's validator."""
    for name in names:
        if name not in FAMILIES:
            raise ValueError(f"there is no family {name!r}. {suggest(name, FAMILIES).rstrip('.')}")


def priors_within(families: Collection[str], shape: ImageShape) -> dict[str, Tensor]:
    weights = priors(shape)
    weights["family"] *= torch.tensor([name in families for name in TRAITS["family"]])
    return weights


def draw(
    count: int, shape: ImageShape, rng: torch.Generator, families: Collection[str] = tuple(TRAITS["family"])
) -> Tensor:
    """Images of these families, in random styles and random order."""
    if not count:
        return torch.empty(0, *shape)
    return render(sample_styles(priors_within(families, shape), count, rng), shape, rng)


FAMILIES: Mapping[str, Family] = {name: partial(draw, families=(name,)) for name in TRAITS["family"]}
