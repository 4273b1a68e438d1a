"""The outliers that a gate learns from: drawn, edited, and mined for those that come closest to passing."""

from collections.abc import Callable, Iterator
from itertools import cycle

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.data.images import Images, batch_size_for
from cloneward.synthetic.styles import Family
from cloneward.transforms.augmentations import augment, random_crop, recolour, splice, warp
from cloneward.transforms.corruptions import blur
from cloneward.transforms.random_fields import axes, uniform, uniform_per_image
from cloneward_runtime.shape import ImageShape

_DRAWN, _MATCHED, _MUTATED = 1152, 192, 320
"""What one search for hard outliers looks through. Those with a matched histogram are among those drawn."""
_FOUND, _KEPT = 256, 2048


def generated(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """Draw images as the generators of data-free attacks do: upsampled maps through random convolutions."""
    batches = []
    for size in map(len, torch.arange(count).split(32)):
        scale = int(torch.randint(1, 5, (), generator=rng))
        maps = torch.randn(size, 4, -(-shape.height // scale), -(-shape.width // scale), generator=rng)
        maps = F.interpolate(maps, shape[1:], mode="bilinear").relu()
        waves = F.conv2d(maps - 0.3, torch.randn(shape.channels, 4, 3, 3, generator=rng) / 3, padding=1)
        level, contrast = uniform_per_image(-0.4, 0.8, size, rng), uniform_per_image(0.1, 1.5, size, rng)
        batches.append(level + contrast * waves)
    return torch.cat(batches).clamp(0, 1)


def flat(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """Draw images of one colour under white noise of any strength."""
    colours = uniform(-0.2, 1.1, (count, shape.channels, 1, 1), rng)
    noise = uniform_per_image(0, 0.8, count, rng) ** 2 * torch.randn(count, *shape, generator=rng)
    return (colours + noise).clamp(0, 1)


def match_histogram(outliers: Tensor, benign: Tensor) -> Tensor:
    """Redraw each outlier with an honest image's pixel values, so that only its shapes give it away."""
    order = outliers.mean(1).flatten(1).argsort()[:, None].expand(-1, benign.shape[1], -1)
    sources = benign.mean(1).flatten(1).argsort()[:, None].expand_as(order)
    tones = benign.flatten(2).gather(2, sources)
    return torch.empty_like(tones).scatter_(2, order, tones).view_as(benign)


def splice_outliers(benign: Tensor, rng: torch.Generator) -> Tensor:
    """Make outliers of the owner's own images, by turning, tearing, splicing or overlaying them."""
    count, (y, x) = len(benign), axes(ImageShape(*benign.shape[1:]))
    turned = warp(benign.flip(2), rng, degrees=120, zoom=0.3, shift=0.15, shear=0.3, bend=0.15)
    across = uniform_per_image(-1, 1, count, rng) * y + uniform_per_image(-1, 1, count, rng) * x
    other, seam = turned.roll(1, 0), (8 * across + 0.5).clamp(0, 1)
    kind = uniform_per_image(0, 1, count, rng)
    mixed = torch.where(kind < 0.6, turned.lerp(other, seam), torch.maximum(turned, other))
    return _saturate(torch.where(kind < 0.3, turned, mixed), rng)


def _saturate(images: Tensor, rng: torch.Generator) -> Tensor:
    """Push about half of the images to the flat tones and hard edges of print and graphics."""
    count = len(images)
    middle = images.mean((1, 2, 3), keepdim=True) * uniform_per_image(0.5, 1.5, count, rng)
    stark = (0.5 + uniform_per_image(3, 10, count, rng) * (images - middle.clamp_min(0.17))).clamp(0, 1)
    return torch.where(uniform_per_image(0, 1, count, rng) < 0.5, stark, images)


def drawn(families: list[Family], count: int, shape: ImageShape, rng: torch.Generator) -> Iterator[Tensor]:
    """Yield batches of about `count` images in all, in equal parts of each family."""
    size = min(batch_size_for(shape), -(-count // max(len(families), 1)))
    for _, draw in zip(range(0, count, size), cycle(families or [flat])):
        yield draw(size, shape, rng)


def edits_of(foreign: Tensor, benign: Images, rng: torch.Generator, is_pool: bool) -> Tensor:
    """Edit outliers, or a blurred image would pass by that fact alone. Some are mixed with honest ones."""
    third = max(1, len(foreign) // 3)
    own, last = benign.floats(torch.randint(len(benign), (third,), generator=rng)), foreign[-third:]
    parts = [augment(foreign[:third], "everyday", rng)]
    # A digit with a stroke across it is still a digit, and a turned photograph still a photograph.
    if benign.shape.is_small_grayscale:
        parts.append(splice_outliers(own, rng))
    else:  # as a thief would smuggle them: blended into an honest image, or covering half of it
        blended = own.lerp(last, uniform_per_image(0.4, 0.75, third, rng))
        parts.append(torch.where(uniform_per_image(0, 1, third, rng) < 0.5, blended, splice(own, last, rng)))
    if is_pool:
        parts.append(recolour(random_crop(last, rng, zoom=0.6), rng, 0.5))
    else:  # blur takes most from an honest image, so smooth outliers come nearest to passing
        parts.append(blur(last, rng, float(uniform(0.3, 1.5, (), rng))))
    return torch.cat(parts)


@torch.no_grad()
def mine(
    score: Callable[[Tensor], Tensor], families: list[Family], benign: Tensor, rng: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield fresh outliers and the highest-scoring ones so far, whose families are then drawn more often."""
    shape, hard = ImageShape(*benign.shape[1:]), benign[:0]
    shares = torch.full((len(families),), 1 / len(families))
    while True:
        counts = (_DRAWN * (0.3 / len(families) + 0.7 * shares)).ceil().long()
        parts = [draw(count, shape, rng) for draw, count in zip(families, counts.tolist(), strict=True)]
        tried = fresh = torch.cat(parts)
        rows = torch.randperm(len(fresh), generator=rng)[:_MATCHED]
        fresh[rows] = match_histogram(fresh[rows], sample(benign, _MATCHED, rng))
        if len(hard):  # a thief too would vary the images that came closest to passing
            parents = sample(hard, _MUTATED, rng)
            varied = warp(parents, rng, degrees=20, zoom=0.3, shift=0.08, shear=0.2, bend=0.06)
            tried = torch.cat([fresh, _saturate(varied, rng)])

        found = torch.cat(list(map(score, tried.split(256)))).cpu().topk(_FOUND).indices
        hard = torch.cat([tried[found], hard])[:_KEPT]
        origins = torch.repeat_interleave(counts)[found[found < len(fresh)]]
        shares.lerp_(torch.bincount(origins, minlength=len(counts)) / len(origins), 0.3)
        yield fresh, hard


def sample(rows: Tensor, count: int, rng: torch.Generator) -> Tensor:
    """Draw rows with replacement, so that there are always enough."""
    return rows.index_select(0, torch.randint(len(rows), (count,), generator=rng).to(rows.device))
