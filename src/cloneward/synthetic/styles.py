"""Small generated images. A style is one option for each trait, such as a mirrored blob with a texture.

Styles travel as a mapping from each trait to a tensor of option numbers, one an image.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from pydantic import AfterValidator
from torch import Tensor

from cloneward.settings import suggest
from cloneward.transforms.augmentations import warp
from cloneward.transforms.random_fields import axes, field, fractal, uniform
from cloneward_runtime.shape import ImageShape

Family = Callable[[int, ImageShape, torch.Generator], Tensor]
Styles = Mapping[str, Tensor]

TRAITS: Mapping[str, Mapping[str, tuple[float, float]]] = {
    "family": {
        "strokes": (10, 1),
        "contours": (1.5, 1),
        "blobs": (3, 4),
        "silhouettes": (3, 3),
        "assemblies": (2.5, 4),
        "clutter": (0.3, 4),
        "leaves": (0.3, 0.5),
        "clouds": (0.3, 0.3),
        "gratings": (0.2, 0.1),
    },
    "fill": {
        "solid": (3, 0.5),
        "clouds": (2, 1),
        "creases": (3, 1),
        "gratings": (1, 0.2),
        "leaves": (2, 1),
        "clutter": (0, 8),
    },
    "ground": {
        "black": (6, 0.5),
        "white": (3, 1),
        "clouds": (1, 3),
        "horizons": (0.5, 4),
        "clutter": (0.3, 4),
    },
    "symmetry": {"free": (1, 2), "mirrored": (1, 1)},
    "tint": {"grey": (1, 1), "muted": (0, 6), "vivid": (0, 2)},
}
"""Each option's weight before any answer is seen: for simple images, and for photographs."""

_FIGURES = ("strokes", "contours", "blobs", "silhouettes", "assemblies")
_SATURATION = {"grey": 0.0, "muted": 0.35, "vivid": 0.8}
_TO_RGB = ((1, 1, 0.4), (1, 0, -0.5), (1, -1, 0.4))
_CACHED_PIXELS = 2**17


def draw(count: int, shape: ImageShape, rng: torch.Generator, families: Collection[str] = ("all",)) -> Tensor:
    """Draw images of these families, in random styles and random order."""
    if not count:
        return torch.empty(0, *shape)
    return render(sample_styles(priors(shape, families), count, rng), shape, rng)


FAMILIES: Mapping[str, Family] = {name: partial(draw, families=(name,)) for name in TRAITS["family"]}


def naming_families(*others: str) -> AfterValidator:
    """Return a validator for a setting that joins families, or these other words, with +."""

    def check(names: str) -> str:
        for name in names.split("+"):
            if name not in (*FAMILIES, *others):
                raise ValueError(f"there is no family {name!r}. {suggest(name, FAMILIES).rstrip('.')}")
        return names

    return AfterValidator(check)


def priors(shape: ImageShape, families: Collection[str] = ("all",)) -> dict[str, Tensor]:
    """Return each trait's weights for a shape. Simple images tend to be cut-outs on a plain ground."""
    column = 0 if shape.is_small_grayscale else 1
    weights = {trait: torch.tensor([*TRAITS[trait].values()])[:, column].float() for trait in TRAITS}
    weights["family"] *= torch.tensor([name in families or "all" in families for name in FAMILIES])
    return weights


def sample_styles(weights: Mapping[str, Tensor], count: int, rng: torch.Generator) -> Styles:
    """Draw styles in which each trait's option is chosen by these weights."""
    return {trait: torch.multinomial(weights[trait], count, True, generator=rng) for trait in TRAITS}


def render(styles: Styles, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """Draw one new image of each style. Large ones are drawn small and then enlarged."""
    scale = min(1, 64 / max(shape.height, shape.width))
    small = ImageShape(shape.channels, *(max(1, round(side * scale)) for side in shape[1:]))
    images = _paint(styles, "family", small, rng)

    # A texture is finished already. A figure is a mask, which still needs its fill and its ground.
    rows = _having(styles, "family", *_FIGURES)
    figured = {trait: options[rows] for trait, options in styles.items()}
    masks = _mirror(images[rows, :1], _having(figured, "symmetry", "mirrored"))
    fills = _mirror(_paint(figured, "fill", small, rng), _having(figured, "symmetry", "mirrored"))
    images[rows] = _paint(figured, "ground", small, rng).lerp_(fills, masks)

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


def _paint(styles: Styles, trait: str, shape: ImageShape, rng: torch.Generator) -> Tensor:
    images = torch.empty(len(styles[trait]), *shape)
    for name in TRAITS[trait]:
        if len(rows := _having(styles, trait, name)):
            images[rows] = getattr(_Painter(len(rows), shape, rng), name)()
    return images


def _mirror(images: Tensor, rows: Tensor) -> Tensor:
    if half := images.shape[3] // 2:
        images[rows, :, :, -half:] = images[rows, :, :, :half].flip(3)
    return images


class _Painter:
    """Paints a batch of images. Each family, fill and ground is the method of that name."""

    def __init__(self, count: int, shape: ImageShape, rng: torch.Generator) -> None:
        self.count, self.shape, self.rng = count, shape, rng
        self.y, self.x = axes(shape)

    def strokes(self) -> Tensor:
        """A curve through a few random points, drawn with a round pen and fitted to the middle."""
        knots = torch.randn(self.count, 2, 1, 7, generator=self.rng)
        along = torch.linspace(-1, 1, 48) * self._between(0.2, 1)
        grid = torch.stack([along[:, 0], torch.zeros(self.count, 1, 48)], 3)
        path = F.grid_sample(knots, grid, "bicubic", "border", align_corners=True)[:, :, 0]
        low, high = path.amin(2, keepdim=True), path.amax(2, keepdim=True)
        extent = self._between(0.3, 0.8, (2, 1))
        extent = extent / extent.amax(1, keepdim=True) * self._between(0.55, 0.8, (1, 1))
        path = (2 * path - low - high) / (high - low + 1e-6) * extent + self._between(-0.08, 0.08, (2, 1))
        # Round dabs are separable, so one matrix product adds them all up.
        pen = self._between(0.12, 0.26, (1, 1)).clamp_min(2 / max(self.shape[1:]))
        down = (1 - ((path[:, 0, :, None] - self.y[:, 0]) / pen).square_()).relu_().square_()
        across = (1 - ((path[:, 1, :, None] - self.x) / pen).square_()).relu_().square_()
        spacing = torch.hypot(*torch.gradient(path, dim=2)[0].unbind(1))[..., None] / pen
        return (2 * (down * spacing).mT @ across - 0.3).clamp_(0, 1)[:, None]

    def contours(self) -> Tensor:
        """The level lines of a smooth field: loops and forks."""
        lines = (2 - 2 * self._waves(1.5, 4).abs() / self._between(0.2, 0.6)).clamp_(0, 1)
        return lines * (4 - 4 * self._distance_from_middle(0.5, 1.2)).clamp_(0, 1)

    def blobs(self) -> Tensor:
        """The high ground of a smooth field that is raised in the middle."""
        ground = self._waves(2, 6) + self._between(0.7, 3) * (1 - self._distance_from_middle(0.35, 1.1))
        return (3 * ground).clamp_(0, 1)

    def silhouettes(self) -> Tensor:
        """Solid objects that span the frame, upright or lying: two outlines with all between filled."""
        half, (channels, height, width) = self.count // 2, self.shape
        lying = _Painter(half, ImageShape(channels, width, height), self.rng)._upright().mT
        images = torch.cat([_Painter(self.count - half, self.shape, self.rng)._upright(), lying])
        return images[torch.randperm(self.count, generator=self.rng)]

    def assemblies(self) -> Tensor:
        """A body, with smaller parts stuck on and cut out."""
        (body,) = self._patches(0.15, torch.tensor([0.85]))
        for part in self._patches(0.6, torch.full((3,), 0.6)):
            body.lerp_((self._between(0, 1) < 0.6).float(), part)
        return body

    def black(self) -> Tensor:
        images = torch.full((self.count, *self.shape), 0.5)
        images[:, 0] = 0
        return images

    white = black  # the whole picture is inverted afterwards, so that the fill stands out

    def solid(self) -> Tensor:
        """One tint at full brightness."""
        colours = self._colours()
        colours[:, 0] = 1
        return colours

    def clouds(self) -> Tensor:
        """Noise with the spectrum of photographs, from smooth shading to grain."""
        waves = self._grain(0.2)
        if tints := self.shape.channels - 1:
            # Tints change slowly, or along with the brightness.
            drift = self._waves(1, 5, tints) * self._between(0, 0.15)
            waves = torch.cat([waves, drift + waves * self._between(-1, 1, (tints, 1, 1))], 1)
        return waves.add_(0.15 + 0.75 * self._colours())

    def creases(self) -> Tensor:
        """A cloud crossed by a few thin lines, as seams, folds and cracks are."""
        images = self.clouds()
        for _ in range(3):
            angle = self._between(-1, 1) ** 5 * math.pi / 4 + (self._between(0, 1) < 0.3) * math.pi / 2
            sharpness = self._between(8, 20)
            across = (self.x - self._between(-0.6, 0.6)) * sharpness * angle.cos()
            down = (self.y - self._between(-0.8, 0.8)) * sharpness * angle.sin()
            line = (1 - (across + down).abs_()).relu_()
            reach = (4 * (1 + self._between(-1.5, 1.5) * self.y)).clamp_(0, 1)
            images[:, :1] *= 1 + line.mul_(reach * self._between(-1, 0.5))
        return images

    def horizons(self) -> Tensor:
        """A faint cloud above a ragged line, and another below it."""
        depth = self.y + self._waves(1, 6) * self._between(0, 0.3) + self._between(-0.7, 0.7)
        below = (depth * self._between(1, 12)).clamp_(0, 1)
        return self.clouds().lerp_(self._colours(), 0.7).lerp_(self.clouds(), below)

    def gratings(self) -> Tensor:
        """Wavy stripes and checks."""
        angle, pitch = self._between(0, math.pi), self._between(1, 3.3).exp()
        sway = self._waves(1, 4) * self._between(0, 2)
        stripes = (self.x * (pitch * angle.cos()) + self.y * (pitch * angle.sin()) + sway).sin_()
        crossing = (self.y * (pitch * angle.cos()) - self.x * (pitch * angle.sin()) + sway).sin_()
        pattern = (stripes + crossing * self._between(-1, 1).relu()).add_(0.5).clamp_(0, 1)
        return self._colours().lerp(self._colours(), pattern)

    def leaves(self) -> Tensor:
        """Dead leaves: ever smaller flat patches that hide each other."""
        images = self._colours().expand(self.count, *self.shape).clone()
        for mask in self._patches(0.8, 1.3 * 0.82 ** torch.arange(10)):
            images.lerp_(self._colours(), mask)
        images[:, :1] += self._grain(0.12)
        return images

    def clutter(self) -> Tensor:
        """Dead leaves as a camera would see them: related colours, lit from above, and often bent."""
        base, variety = self._colours(), self._between(0, 1).square().repeat(1, self.shape.channels, 1, 1)
        variety[:, :1] = self._between(0.4, 1)
        images = base.expand(self.count, *self.shape).clone()
        for mask in self._patches(0.75, 1.2 * torch.arange(1, 25) ** -0.62):
            images.lerp_(base.lerp(1.3 * self._colours() - 0.15, variety), mask)
            images[:, :1].addcmul_(mask - mask.roll(1, 2), self._between(-0.05, 0.25))
            images[:, :1].addcmul_(mask, self.y * self._between(-0.3, 0.2))
        images = torch.where(self._between(0, 1) < 0.6, warp(images, self.rng, degrees=20, bend=0.12), images)
        images[:, :1] += self._grain(0.12)
        return images

    def _upright(self) -> Tensor:
        steps = (self.y - self._between(-1, 1, (2, 1, 3))) / (self._between(0.2, 1, (2, 1, 3)) ** 2)
        outline = (steps.clamp(-1, 1) * self._between(-0.17, 0.17, (2, 1, 3))).sum(3, keepdim=True)
        left, right = (outline + self._between(0.25, 0.85)).split(1, 1)
        sides = torch.minimum(left + self.x, right - self.x) * self.shape.width / 3 + 0.5
        ends = (self._between(0.8, 1.2) - self.y.abs()) * self.shape.height / 3 + 0.5
        return torch.minimum(sides, ends).clamp_(0, 1)

    def _patches(self, reach: float, sizes: Tensor) -> Iterator[Tensor]:
        """For each of `sizes`, one turned ellipse or box an image, up to `reach` from the middle."""
        at_once = max(1, _CACHED_PIXELS // (self.count * self.shape.height * self.shape.width))
        for some in sizes.split(at_once):
            size = some.repeat_interleave(self.count).view(-1, 1, 1, 1)
            between = _Painter(len(size), self.shape, self.rng)._between
            y, x = self.y - between(-reach, reach), self.x - between(-reach, reach)
            angle = between(-1, 1) ** 3 * math.pi / 4  # most edges are near level or plumb
            long, short = size * between(0.2, 1), size * between(0.2, 1)
            u = (x * (angle.cos() / long) + y * (angle.sin() / long)).square_()
            v = (y * (angle.cos() / short) - x * (angle.sin() / short)).square_()
            radius = torch.maximum(u, v).addcmul_(torch.minimum(u, v), between(0, 1))
            sharpness = torch.minimum(long, short) * max(self.shape[1:]) / 5
            yield from radius.sub_(1).mul_(-sharpness).add_(0.5).clamp_(0, 1).split(self.count)

    def _distance_from_middle(self, low: float, high: float) -> Tensor:
        """Squared, and 1 on an ellipse whose half-axes lie between `low` and `high`."""
        return (self.y / self._between(low, high)) ** 2 + (self.x / self._between(low, high)) ** 2

    def _waves(self, low: float, high: float, channels: int = 1) -> Tensor:
        return field(self.count, self.shape._replace(channels=channels), self._between(low, high), self.rng)

    def _grain(self, strongest: float) -> Tensor:
        waves = fractal(self.count, self.shape._replace(channels=1), self._between(0.6, 2), self.rng)
        return waves.mul_(strongest * self._between(0.1, 1))

    def _colours(self) -> Tensor:
        return self._between(0, 1, (self.shape.channels, 1, 1))

    def _between(self, low: float, high: float, size: tuple[int, ...] = (1, 1, 1)) -> Tensor:
        """Uniform numbers of this size for each image."""
        return uniform(low, high, (self.count, *size), self.rng)
