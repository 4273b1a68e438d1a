"""A style is one option for each trait, such as a mirrored blob, filled with clouds, on black.

Styles travel as a mapping from each trait to a tensor of option numbers, one an image.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.shape import ImageShape
from cloneward.synthetic import shapes, textures

Family = Callable[[int, ImageShape, torch.Generator], Tensor]
Styles = Mapping[str, Tensor]


class Prior(NamedTuple):
    """An option's weight before any answer is seen."""

    simple: float
    photograph: float


TRAITS: Mapping[str, Mapping[str, Prior]] = {
    "family": {
        "strokes": Prior(10, 1),
        "contours": Prior(1.5, 1),
        "blobs": Prior(3, 4),
        "silhouettes": Prior(3, 3),
        "assemblies": Prior(2.5, 4),
        "clutter": Prior(0.3, 4),
        "leaves": Prior(0.3, 0.5),
        "clouds": Prior(0.3, 0.3),
        "gratings": Prior(0.2, 0.1),
    },
    "fill": {
        "solid": Prior(3, 0.5),
        "clouds": Prior(2, 1),
        "creases": Prior(3, 1),
        "gratings": Prior(1, 0.2),
        "leaves": Prior(2, 1),
        "clutter": Prior(0, 8),
    },
    "ground": {
        "black": Prior(6, 0.5),
        "white": Prior(3, 1),
        "clouds": Prior(1, 3),
        "horizons": Prior(0.5, 4),
        "clutter": Prior(0.3, 4),
    },
    "symmetry": {"free": Prior(1, 2), "mirrored": Prior(1, 1)},
    "tint": {"grey": Prior(1, 1), "muted": Prior(0, 6), "vivid": Prior(0, 2)},
}

_FIGURES: Mapping[str, Family] = {
    "strokes": shapes.strokes,
    "contours": shapes.contours,
    "blobs": shapes.blobs,
    "silhouettes": shapes.silhouettes,
    "assemblies": shapes.assemblies,
}
_TEXTURES: Mapping[str, Family] = {
    "black": textures.black,
    "white": textures.black,  # the whole picture is inverted afterwards, so that the fill stands out
    "solid": textures.solid,
    "clouds": textures.clouds,
    "creases": textures.creases,
    "horizons": textures.horizons,
    "gratings": textures.gratings,
    "leaves": textures.leaves,
    "clutter": textures.clutter,
}
_SATURATION = {"grey": 0.0, "muted": 0.35, "vivid": 0.8}
_TO_RGB = ((1, 1, 0.4), (1, 0, -0.5), (1, -1, 0.4))
_LARGEST_SIDE = 64


def priors(shape: ImageShape) -> dict[str, Tensor]:
    """Each trait's weights. Simple images tend to be cut-outs on a plain ground."""
    return {
        trait: torch.tensor(
            [p.simple if shape.is_small_grayscale else p.photograph for p in options.values()]
        ).float()
        for trait, options in TRAITS.items()
    }


def sample_styles(weights: Mapping[str, Tensor], count: int, rng: torch.Generator) -> Styles:
    return {trait: torch.multinomial(weights[trait], count, True, generator=rng) for trait in TRAITS}


def render(styles: Styles, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """One new image of each style. Large ones are drawn small and then enlarged."""
    scale = min(1, _LARGEST_SIDE / max(shape.height, shape.width))
    small = ImageShape(shape.channels, *(max(1, round(side * scale)) for side in shape[1:]))
    images = _paint({**_TEXTURES, **_FIGURES}, styles, "family", small, rng)

    # A texture is finished already. A figure is a mask, which still needs its fill and its ground.
    rows = _having(styles, "family", *_FIGURES)
    figured = {trait: options[rows] for trait, options in styles.items()}
    masks = _mirror(images[rows, :1], _having(figured, "symmetry", "mirrored"))
    fills = _mirror(_paint(_TEXTURES, figured, "fill", small, rng), _having(figured, "symmetry", "mirrored"))
    images[rows] = _paint(_TEXTURES, figured, "ground", small, rng).lerp_(fills, masks)

    if shape.channels == 3:
        saturation = torch.tensor([_SATURATION[tint] for tint in TRAITS["tint"]])[styles["tint"]]
        images[:, 1:].sub_(0.5).mul_(saturation.view(-1, 1, 1, 1))
        images = (torch.tensor(_TO_RGB) @ images.flatten(2)).view_as(images)
    inverted = _having(styles, "ground", "white")
    images[inverted] = 1 - images[inverted]
    if small != shape:
        images = F.interpolate(images, shape[1:], mode="bilinear")
    return images.clamp_(0, 1)


def _having(styles: Styles, trait: str, *names: str) -> Tensor:
    return torch.tensor([name in names for name in TRAITS[trait]])[styles[trait]].nonzero()[:, 0]


def _paint(
    painters: Mapping[str, Family], styles: Styles, trait: str, shape: ImageShape, rng: torch.Generator
) -> Tensor:
    images = torch.empty(len(styles[trait]), *shape)
    for name in TRAITS[trait]:
        if len(rows := _having(styles, trait, name)):
            images[rows] = painters[name](len(rows), shape, rng)
    return images


def _mirror(images: Tensor, rows: Tensor) -> Tensor:
    if half := images.shape[3] // 2:
        images[rows, :, :, -half:] = images[rows, :, :, :half].flip(3)
    return images
