"""Small generated images. A style is one option for each trait, such as a mirrored blob with a texture.

Styles travel as a mapping from each trait to a tensor of option numbers, one an image.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.settings import suggest
from cloneward.transforms.augmentations import warp
from cloneward.transforms.random_fields import axes, axis, field, fractal, uniform, uniform_per_image
from cloneward_runtime.shape import ImageShape

Family = Callable[[int, ImageShape, torch.Generator], Tensor]
Styles = Mapping[str, Tensor]


class _Prior(NamedTuple):
    """An option's weight before any answer is seen."""

    simple: float
    photograph: float


TRAITS: Mapping[str, Mapping[str, _Prior]] = {
    "family": {
        "strokes": _Prior(10, 1),
        "contours": _Prior(1.5, 1),
        "blobs": _Prior(3, 4),
        "silhouettes": _Prior(3, 3),
        "assemblies": _Prior(2.5, 4),
        "clutter": _Prior(0.3, 4),
        "leaves": _Prior(0.3, 0.5),
        "clouds": _Prior(0.3, 0.3),
        "gratings": _Prior(0.2, 0.1),
    },
    "fill": {
        "solid": _Prior(3, 0.5),
        "clouds": _Prior(2, 1),
        "creases": _Prior(3, 1),
        "gratings": _Prior(1, 0.2),
        "leaves": _Prior(2, 1),
        "clutter": _Prior(0, 8),
    },
    "ground": {
        "black": _Prior(6, 0.5),
        "white": _Prior(3, 1),
        "clouds": _Prior(1, 3),
        "horizons": _Prior(0.5, 4),
        "clutter": _Prior(0.3, 4),
    },
    "symmetry": {"free": _Prior(1, 2), "mirrored": _Prior(1, 1)},
    "tint": {"grey": _Prior(1, 1), "muted": _Prior(0, 6), "vivid": _Prior(0, 2)},
}

_SATURATION = {"grey": 0.0, "muted": 0.35, "vivid": 0.8}
_TO_RGB = ((1, 1, 0.4), (1, 0, -0.5), (1, -1, 0.4))
_LARGEST_SIDE = 64
_CACHED_PIXELS = 2**17


def draw(
    count: int, shape: ImageShape, rng: torch.Generator, families: Collection[str] = tuple(TRAITS["family"])
) -> Tensor:
    """Draw images of these families, in random styles and random order."""
    if not count:
        return torch.empty(0, *shape)
    return render(sample_styles(priors_within(families, shape), count, rng), shape, rng)


FAMILIES: Mapping[str, Family] = {name: partial(draw, families=(name,)) for name in TRAITS["family"]}


def check_families(names: Iterable[str]) -> None:
    """Raise a ValueError, as a setting's validator does, for a name that is no family."""
    for name in names:
        if name not in FAMILIES:
            raise ValueError(f"there is no family {name!r}. {suggest(name, FAMILIES).rstrip('.')}")


def priors_within(families: Collection[str], shape: ImageShape) -> dict[str, Tensor]:
    """Return the weights of `priors`, with none for a family that is not among these."""
    weights = priors(shape)
    weights["family"] *= torch.tensor([name in families for name in TRAITS["family"]])
    return weights


def priors(shape: ImageShape) -> dict[str, Tensor]:
    """Return each trait's weights for a shape. Simple images tend to be cut-outs on a plain ground."""
    return {
        trait: torch.tensor(
            [p.simple if shape.is_small_grayscale else p.photograph for p in options.values()]
        ).float()
        for trait, options in TRAITS.items()
    }


def sample_styles(weights: Mapping[str, Tensor], count: int, rng: torch.Generator) -> Styles:
    """Draw styles in which each trait's option is chosen by these weights."""
    return {trait: torch.multinomial(weights[trait], count, True, generator=rng) for trait in TRAITS}


def render(styles: Styles, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """Draw one new image of each style. Large ones are drawn small and then enlarged."""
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


def _strokes(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """A curve through a few random points, drawn with a round pen and fitted to the middle."""
    knots = torch.randn(count, 2, 1, 7, generator=rng)
    along = torch.linspace(-1, 1, 48) * uniform_per_image(0.2, 1, count, rng)
    grid = torch.stack([along[:, 0], torch.zeros(count, 1, 48)], 3)
    path = F.grid_sample(knots, grid, "bicubic", "border", align_corners=True)[:, :, 0]
    low, high = path.amin(2, keepdim=True), path.amax(2, keepdim=True)
    extent = uniform(0.3, 0.8, (count, 2, 1), rng)
    extent = extent / extent.amax(1, keepdim=True) * uniform(0.55, 0.8, (count, 1, 1), rng)
    path = (2 * path - low - high) / (high - low + 1e-6) * extent + uniform(-0.08, 0.08, (count, 2, 1), rng)
    # Round dabs are separable, so one matrix product adds them all up.
    pen = uniform(0.12, 0.26, (count, 1, 1), rng).clamp_min(2 / max(shape.height, shape.width))
    down = (1 - ((path[:, 0, :, None] - axis(shape.height)) / pen).square_()).relu_().square_()
    across = (1 - ((path[:, 1, :, None] - axis(shape.width)) / pen).square_()).relu_().square_()
    spacing = torch.hypot(*torch.gradient(path, dim=2)[0].unbind(1))[..., None] / pen
    return (2 * (down * spacing).mT @ across - 0.3).clamp_(0, 1)[:, None]


def _contours(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """The level lines of a smooth field: loops and forks."""
    waves = _waves(count, shape, 1.5, 4, rng)
    lines = (2 - 2 * waves.abs() / uniform_per_image(0.2, 0.6, count, rng)).clamp_(0, 1)
    return lines * (4 - 4 * _distance_from_middle(count, shape, 0.5, 1.2, rng)).clamp_(0, 1)


def _blobs(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """The high ground of a smooth field that is raised in the middle."""
    waves = _waves(count, shape, 2, 6, rng)
    hill = uniform_per_image(0.7, 3, count, rng) * (1 - _distance_from_middle(count, shape, 0.35, 1.1, rng))
    return (3 * (waves + hill)).clamp_(0, 1)


def _silhouettes(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """Solid objects that span the frame, upright or lying: two random outlines with all between filled."""
    upright = count - count // 2
    lying = _upright(count // 2, shape.width, shape.height, rng).mT
    images = torch.cat([_upright(upright, shape.height, shape.width, rng), lying])
    return images[torch.randperm(count, generator=rng)]


def _upright(count: int, height: int, width: int, rng: torch.Generator) -> Tensor:
    y, x = axis(height)[:, None], axis(width)
    steps = (y - uniform(-1, 1, (count, 2, 1, 3), rng)) / (uniform(0.2, 1, (count, 2, 1, 3), rng) ** 2)
    outline = (steps.clamp(-1, 1) * uniform(-0.17, 0.17, (count, 2, 1, 3), rng)).sum(3, keepdim=True)
    left, right = (outline + uniform_per_image(0.25, 0.85, count, rng)).split(1, 1)
    sides = torch.minimum(left + x, right - x) * width / 3 + 0.5
    ends = (uniform_per_image(0.8, 1.2, count, rng) - y.abs()) * height / 3 + 0.5
    return torch.minimum(sides, ends).clamp_(0, 1)


def _assemblies(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """A body, with smaller parts stuck on and cut out."""
    (body,) = _patches(count, shape, 0.15, torch.tensor([0.85]), rng)
    for part in _patches(count, shape, 0.6, torch.full((3,), 0.6), rng):
        body.lerp_((uniform_per_image(0, 1, count, rng) < 0.6).float(), part)
    return body


def _patches(
    count: int, shape: ImageShape, reach: float, sizes: Tensor, rng: torch.Generator
) -> Iterator[Tensor]:
    """For each of `sizes`, one turned ellipse or box an image, up to `reach` from the middle."""
    at_once = max(1, _CACHED_PIXELS // (count * shape.height * shape.width))
    for some in sizes.split(at_once):
        yield from _patch(some.repeat_interleave(count).view(-1, 1, 1, 1), shape, reach, rng).split(count)


def _patch(size: Tensor, shape: ImageShape, reach: float, rng: torch.Generator) -> Tensor:
    count = len(size)
    y, x = axes(shape)
    y, x = y - uniform_per_image(-reach, reach, count, rng), x - uniform_per_image(-reach, reach, count, rng)
    angle = uniform_per_image(-1, 1, count, rng) ** 3 * math.pi / 4  # most edges are near level or plumb
    long, short = size * uniform_per_image(0.2, 1, count, rng), size * uniform_per_image(0.2, 1, count, rng)
    u = (x * (angle.cos() / long) + y * (angle.sin() / long)).square_()
    v = (y * (angle.cos() / short) - x * (angle.sin() / short)).square_()
    radius = torch.maximum(u, v).addcmul_(torch.minimum(u, v), uniform_per_image(0, 1, count, rng))
    sharpness = torch.minimum(long, short) * max(shape.height, shape.width) / 5
    return radius.sub_(1).mul_(-sharpness).add_(0.5).clamp_(0, 1)


def _distance_from_middle(
    count: int, shape: ImageShape, low: float, high: float, rng: torch.Generator
) -> Tensor:
    """Squared, and 1 on an ellipse whose half-axes lie between `low` and `high`."""
    y, x = axes(shape)
    down, across = (uniform_per_image(low, high, count, rng) for _ in range(2))
    return (y / down) ** 2 + (x / across) ** 2


def _black(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    images = torch.full((count, *shape), 0.5)
    images[:, 0] = 0
    return images


def _solid(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """One tint at full brightness."""
    colours = _colours(count, shape, rng)
    colours[:, 0] = 1
    return colours.expand(count, *shape)


def _clouds(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """Noise with the spectrum of photographs, from smooth shading to grain."""
    waves = _grain(count, shape, 0.2, rng)
    if tints := shape.channels - 1:
        # Tints change slowly, or along with the brightness.
        drift = field(count, shape._replace(channels=tints), uniform_per_image(1, 5, count, rng), rng)
        drift *= uniform_per_image(0, 0.15, count, rng)
        waves = torch.cat([waves, drift + waves * uniform(-1, 1, (count, tints, 1, 1), rng)], 1)
    return waves.add_(0.15 + 0.75 * _colours(count, shape, rng))


def _creases(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """A cloud crossed by a few thin lines, as seams, folds and cracks are."""
    y, x = axes(shape)
    images = _clouds(count, shape, rng)
    for _ in range(3):
        angle = uniform_per_image(-1, 1, count, rng) ** 5 * math.pi / 4
        angle += (uniform_per_image(0, 1, count, rng) < 0.3) * math.pi / 2
        sharpness = uniform_per_image(8, 20, count, rng)
        across = (x - uniform_per_image(-0.6, 0.6, count, rng)) * sharpness * angle.cos()
        down = (y - uniform_per_image(-0.8, 0.8, count, rng)) * sharpness * angle.sin()
        line = (1 - (across + down).abs_()).relu_()
        reach = (4 * (1 + uniform_per_image(-1.5, 1.5, count, rng) * y)).clamp_(0, 1)
        images[:, :1] *= 1 + line.mul_(reach * uniform_per_image(-1, 0.5, count, rng))
    return images


def _horizons(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """A faint cloud above a ragged line, and another below it."""
    y, _ = axes(shape)
    ragged = _waves(count, shape, 1, 6, rng) * uniform_per_image(0, 0.3, count, rng)
    depth = y + ragged + uniform_per_image(-0.7, 0.7, count, rng)
    below = (depth * uniform_per_image(1, 12, count, rng)).clamp_(0, 1)
    sky = _clouds(count, shape, rng).lerp_(_colours(count, shape, rng), 0.7)
    return sky.lerp_(_clouds(count, shape, rng), below)


def _gratings(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """Wavy stripes and checks."""
    y, x = axes(shape)
    angle, pitch = uniform_per_image(0, math.pi, count, rng), uniform_per_image(1, 3.3, count, rng).exp()
    sway = _waves(count, shape, 1, 4, rng) * uniform_per_image(0, 2, count, rng)
    stripes = (x * (pitch * angle.cos()) + y * (pitch * angle.sin()) + sway).sin_()
    crossing = (y * (pitch * angle.cos()) - x * (pitch * angle.sin()) + sway).sin_()
    pattern = (stripes + crossing * uniform_per_image(-1, 1, count, rng).relu()).add_(0.5).clamp_(0, 1)
    return _colours(count, shape, rng).lerp(_colours(count, shape, rng), pattern)


def _leaves(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """Dead leaves: ever smaller flat patches that hide each other."""
    images = _colours(count, shape, rng).expand(count, *shape).clone()
    for mask in _patches(count, shape, 0.8, 1.3 * 0.82 ** torch.arange(10), rng):
        images.lerp_(_colours(count, shape, rng), mask)
    images[:, :1] += _grain(count, shape, 0.12, rng)
    return images


def _clutter(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """Dead leaves as a camera would see them: related colours, lit from above, and often bent."""
    y, _ = axes(shape)
    base = _colours(count, shape, rng)
    variety = uniform_per_image(0, 1, count, rng).square().repeat(1, shape.channels, 1, 1)
    variety[:, :1] = uniform_per_image(0.4, 1, count, rng)
    images = base.expand(count, *shape).clone()
    for mask in _patches(count, shape, 0.75, 1.2 * torch.arange(1, 25) ** -0.62, rng):
        images.lerp_(base.lerp(1.3 * _colours(count, shape, rng) - 0.15, variety), mask)
        images[:, :1].addcmul_(mask - mask.roll(1, 2), uniform_per_image(-0.05, 0.25, count, rng))
        images[:, :1].addcmul_(mask, y * uniform_per_image(-0.3, 0.2, count, rng))
    bent = uniform_per_image(0, 1, count, rng) < 0.6
    images = torch.where(bent, warp(images, rng, degrees=20, bend=0.12), images)
    images[:, :1] += _grain(count, shape, 0.12, rng)
    return images


def _waves(count: int, shape: ImageShape, low: float, high: float, rng: torch.Generator) -> Tensor:
    return field(count, shape._replace(channels=1), uniform_per_image(low, high, count, rng), rng)


def _colours(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    return uniform(0, 1, (count, shape.channels, 1, 1), rng)


def _grain(count: int, shape: ImageShape, strongest: float, rng: torch.Generator) -> Tensor:
    waves = fractal(count, shape._replace(channels=1), uniform_per_image(0.6, 2, count, rng), rng)
    return waves.mul_(strongest * uniform_per_image(0.1, 1, count, rng))


_FIGURES: Mapping[str, Family] = {
    "strokes": _strokes,
    "contours": _contours,
    "blobs": _blobs,
    "silhouettes": _silhouettes,
    "assemblies": _assemblies,
}
_TEXTURES: Mapping[str, Family] = {
    "black": _black,
    "white": _black,  # the whole picture is inverted afterwards, so that the fill stands out
    "solid": _solid,
    "clouds": _clouds,
    "creases": _creases,
    "horizons": _horizons,
    "gratings": _gratings,
    "leaves": _leaves,
    "clutter": _clutter,
}
