"""The images that decoy is fitted on. The model sees each once, and what it made of them is kept."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle, repeat

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.data.images import Images, batch_size_for
from cloneward.decisions import decide
from cloneward.defenses.base import Owner
from cloneward.defenses.common.features import features_of, reduce
from cloneward.defenses.decoy.guard import DecoyGuard, hash_images
from cloneward.devices import heap
from cloneward.randomness import generator
from cloneward.synthetic.scenes import draw_scenes
from cloneward.synthetic.styles import FAMILIES, Family
from cloneward.targets.base import Target
from cloneward.targets.local import side_by_side
from cloneward.transforms.augmentations import augment, random_crop, recolour, splice, warp
from cloneward.transforms.corruptions import CORRUPTIONS, UNSEEN_CORRUPTIONS, blur
from cloneward.transforms.random_fields import axes, uniform, uniform_per_image
from cloneward_runtime.shape import ImageShape

SCENES = "scenes"
_FEWEST_OUTLIERS = 256
_MOST_SCENES = 1000
"""They are drawn at the size of a photo, which costs more than a small model's answer."""
_PHOTO_OUTLIERS = 400
"""Of each generated source. Twice as many made a photo model's gate no tighter."""


def generated(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """Draw images as the generators of data-free attacks do: upsampled maps through random convolutions."""
    batches = []
    for size in map(len, torch.arange(count).split(32)):
        scale = int(torch.randint(1, 5, (), generator=rng))
        maps = torch.randn(size, 4, -(-shape.height // scale), -(-shape.width // scale), generator=rng)
        maps = F.interpolate(maps, shape[1:], mode="bilinear").relu()
        kernels = torch.randn(shape.channels, 4, 3, 3, generator=rng) / 3
        waves = F.conv2d(maps - 0.3, kernels, padding=1)
        batches.append(
            uniform_per_image(-0.4, 0.8, size, rng) + uniform_per_image(0.1, 1.5, size, rng) * waves
        )
    return torch.cat(batches).clamp(0, 1)


def flat(count: int, shape: ImageShape, rng: torch.Generator) -> Tensor:
    """Draw images of one colour under white noise of any strength."""
    colours = uniform(-0.2, 1.1, (count, shape.channels, 1, 1), rng)
    return (
        colours + uniform_per_image(0, 0.8, count, rng) ** 2 * torch.randn(count, *shape, generator=rng)
    ).clamp(0, 1)


def match_histogram(outliers: Tensor, benign: Tensor) -> Tensor:
    """Redraw each outlier with an honest image's pixel values, so that only its shapes give it away."""
    order = outliers.mean(1).flatten(1).argsort()[:, None].expand(-1, benign.shape[1], -1)
    sources = benign.mean(1).flatten(1).argsort()[:, None].expand_as(order)
    tones = benign.flatten(2).gather(2, sources)
    return torch.empty_like(tones).scatter_(2, order, tones).view_as(benign)


def splice_outliers(benign: Tensor, rng: torch.Generator) -> Tensor:
    """Make outliers of the owner's own images, by turning, tearing, splicing or overlaying them."""
    shape = ImageShape(*benign.shape[1:])
    count = len(benign)
    turned = warp(benign.flip(2), rng, degrees=120, zoom=0.3, shift=0.15, shear=0.3, bend=0.15)
    other = turned.roll(1, 0)
    y, x = axes(shape)
    seam = (
        8 * (uniform_per_image(-1, 1, count, rng) * y + uniform_per_image(-1, 1, count, rng) * x) + 0.5
    ).clamp(0, 1)
    kind = uniform_per_image(0, 1, count, rng)
    mixed = torch.where(kind < 0.6, turned.lerp(other, seam), torch.maximum(turned, other))
    return _saturate(torch.where(kind < 0.3, turned, mixed), rng)


def _hide_in(benign: Tensor, foreign: Tensor, rng: torch.Generator) -> Tensor:
    """Foreign images as a thief would smuggle them: blended into an honest one, or covering half of it."""
    blended = benign.lerp(foreign, uniform_per_image(0.4, 0.75, len(benign), rng))
    return torch.where(uniform_per_image(0, 1, len(benign), rng) < 0.5, blended, splice(benign, foreign, rng))


def mutate(outliers: Tensor, rng: torch.Generator) -> Tensor:
    """Vary outliers a little, as a thief would vary the images that came closest to passing."""
    return _saturate(warp(outliers, rng, degrees=20, zoom=0.3, shift=0.08, shear=0.2, bend=0.06), rng)


def _saturate(images: Tensor, rng: torch.Generator) -> Tensor:
    """Push about half of the images to the flat tones and hard edges of print and graphics."""
    count = len(images)
    middle = images.mean((1, 2, 3), keepdim=True) * uniform_per_image(0.5, 1.5, count, rng)
    stark = (0.5 + uniform_per_image(3, 10, count, rng) * (images - middle.clamp_min(0.17))).clamp(0, 1)
    return torch.where(uniform_per_image(0, 1, count, rng) < 0.5, stark, images)


@dataclass(frozen=True)
class Readings:
    """What the model made of some images, with small copies of them."""

    features: Tensor
    answers: Tensor
    reduced: Tensor
    """As bytes."""

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, rows: Tensor | slice) -> "Readings":
        return Readings(self.features[rows], self.answers[rows], self.reduced[rows])

    @classmethod
    def join(cls, parts: Iterable["Readings"]) -> "Readings":
        return cls(*map(torch.cat, zip(*((p.features, p.answers, p.reduced) for p in parts), strict=True)))


@dataclass(frozen=True)
class Examples:
    """The readings of all the images that decoy is fitted on."""

    benign: Readings
    classes: Tensor
    """Each honest image's label or, if it has none, the model's decision."""
    shifted: Readings
    """One copy of each honest image."""
    held_back: list[Readings]
    """Other honest images: as they are, and under each shift."""
    foreign: dict[str, Readings]
    """By source, unchanged."""
    edited: Readings
    """Foreign images that were shifted, cropped or mixed with honest ones."""
    pool_marks: Tensor


def families_without(withheld: Collection[str]) -> list[Family]:
    """List the families of generated images that the gate may learn from."""
    return [draw for name, draw in FAMILIES.items() if name not in withheld]


@torch.no_grad()
def gather(guard: DecoyGuard, model: Target, withheld: Collection[str], owner: Owner) -> Examples:
    """Pass the owner's images, shifted copies and foreign images through the model, once each."""
    shape, rng = model.shape, owner.rng
    most = min(max(2**25 // shape.size, 2000), 2**26 // len(guard.scaler.centre))
    benign, held_back = _split(owner, most)
    pool = owner.pool.sample(most // 2, rng).loaded() if owner.pool else None
    count = min(max(len(benign) // 2, _FEWEST_OUTLIERS), _PHOTO_OUTLIERS if shape.is_photo else most // 3)
    shifts = [shift for name, shift in CORRUPTIONS.items() if name not in UNSEEN_CORRUPTIONS]
    sources: dict[str, Callable[[], Iterator[Tensor]]] = {
        "families": partial(_drawn, families_without(withheld), count, shape, rng),
        "noise": partial(_drawn, [generated, flat], count // 3, shape, rng),
    }
    if SCENES not in withheld and not shape.is_small_grayscale:
        sources[SCENES] = partial(_drawn, [draw_scenes], min(count, _MOST_SCENES), shape, rng)
    if pool is not None:
        sources["pool"] = pool.batches
    # Only for the progress bar: each source gives about `count` images, and as many edits.
    total = 2 * len(benign) + (1 + len(shifts)) * len(held_back) + 2 * count * len(sources)
    done = 0

    def read(batches: Iterable[Tensor], asked: Target = model.undefended) -> Iterator[Readings]:
        nonlocal done
        for part in _read(guard, asked, batches, owner):
            done += len(part)
            owner.progress("Reading features", min(done / total, 1))
            yield part

    def with_edits(name: str) -> Iterator[Tensor]:
        for batch in sources[name]():
            yield from (batch, _edits(batch, benign, rng, is_pool=name == "pool"))

    foreign, edited = {}, []
    for name in sources:
        parts = list(read(with_edits(name)))
        foreign[name] = Readings.join(parts[::2])
        edited.append(Readings.join(parts[1::2]))
    # Only the owner's own images come again, so only they are worth a place in any cache of answers.
    own, as_they_are = (
        Readings.join(read(images.batches(model.device), model)) for images in (benign, held_back)
    )
    copies = Readings.join(read(augment(batch, "everyday", rng) for batch in benign.batches()))
    shifted = [Readings.join(read(map(shift, held_back.batches(), repeat(rng)))) for shift in shifts]
    return Examples(
        own,
        decide(own.answers, model.threshold).cpu() if benign.labels is None else benign.labels,
        copies,
        [as_they_are, *shifted],
        foreign,
        Readings.join(edited),
        hash_images(pool),
    )


def read_generated(guard: DecoyGuard, model: Target, family: Family, count: int, owner: Owner) -> Readings:
    """Draw about `count` images of one family, and return what the model makes of them."""
    batches = _drawn([family], count, model.shape, owner.rng)
    return Readings.join(_read(guard, model.undefended, batches, owner))


def _read(guard: DecoyGuard, model: Target, batches: Iterable[Tensor], owner: Owner) -> Iterator[Readings]:
    @torch.no_grad()
    def read(own: Target, numbered: tuple[int, Tensor]) -> Readings:
        heap.trim()
        images = numbered[1].to(owner.device)
        truth = own.answer(images, generator("reading", numbered[0]))
        reduced = reduce(images, model.shape).mul(255).round().byte()
        return Readings(features_of(images, truth, guard.stand_in), truth.probabilities, reduced)

    return side_by_side(model, read, enumerate(batches))


def _split(owner: Owner, most: int) -> tuple[Images, Images]:
    """The images to learn from, and those that set the thresholds."""
    if owner.validation is None:
        held_back, benign = owner.train.split(max(1, len(owner.train) // 5), owner.rng)
    else:
        held_back, benign = owner.validation, owner.train
    return benign.sample(most, owner.rng).loaded(), held_back.sample(min(most // 5, 3000), owner.rng).loaded()


def _drawn(families: list[Family], count: int, shape: ImageShape, rng: torch.Generator) -> Iterator[Tensor]:
    """Equal parts of each family."""
    size = min(batch_size_for(shape), -(-count // max(len(families), 1)))
    for _, draw in zip(range(0, count, size), cycle(families or [flat])):
        yield draw(size, shape, rng)


def _edits(foreign: Tensor, benign: Images, rng: torch.Generator, is_pool: bool) -> Tensor:
    """Outliers are shifted too. Otherwise a blurred image would pass by that fact alone."""
    third = max(1, len(foreign) // 3)
    own = benign.floats(torch.randint(len(benign), (third,), generator=rng))
    # A digit with a stroke across it is still a digit, and a turned photograph still a photograph.
    simple = benign.shape.is_small_grayscale
    parts = [augment(foreign[:third], "everyday", rng)]
    parts.append(splice_outliers(own, rng) if simple else _hide_in(own, foreign[-third:], rng))
    if is_pool:
        parts.append(recolour(random_crop(foreign[-third:], rng, zoom=0.6), rng, 0.5))
    else:  # blur takes most from an honest image, so smooth outliers come nearest to passing
        parts.append(blur(foreign[-third:], rng, float(uniform(0.3, 1.5, (), rng))))
    return torch.cat(parts)
