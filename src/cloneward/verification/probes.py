"""A model's keyed parts, and the images that a suspect is asked about, whose choice never uses the key."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from tempfile import TemporaryFile

import torch
from torch import Tensor

from cloneward.attacks.photo import Collage
from cloneward.data.images import Dataset, Images, batch_size_for
from cloneward.data.resize import ResizeSpec
from cloneward.defenses.decoy.gate import is_below
from cloneward.defenses.decoy.guard import DecoyGuard
from cloneward.defenses.hardened import Hardened
from cloneward.defenses.watermark import WatermarkGuard
from cloneward.limits import check_memory
from cloneward.progress import ProgressCallback, silent
from cloneward.randomness import generator
from cloneward.synthetic.scenes import draw_scenes
from cloneward.synthetic.styles import draw
from cloneward.targets.base import Target
from cloneward.targets.oracle import centred_logits

SOURCES = ("own", "edited", "pool", "generated")
"""A clone has the mark most clearly on images like those that it was trained on, which nobody knows."""
_MOST_OWN, _MOST_POOL, _MOST_SPARE = 1200, 800, 1000
_NOISE, _CLOSE = 0.2, 2.5
"""Gaps between two logits: one that saving an image anew can cross, and one that a clone often crosses."""


@dataclass(frozen=True)
class Keyed:
    """The parts of a hardened model whose answers depend on the key in a way that can be tested."""

    model: Target
    """Undefended."""
    mark: WatermarkGuard | None
    decoy: DecoyGuard | None

    @classmethod
    def of(cls, target: Target) -> "Keyed | None":
        if not isinstance(target, Hardened):
            return None
        guard = target.decoy
        decoy = guard if guard and guard.mode == "decoy" and guard.strength else None
        return cls(target.original, target.mark, decoy) if target.mark or decoy else None

    def read(self, batches: Iterable[Tensor], total: int) -> dict[str, Tensor]:
        """Return the readings of so many images, all but their source."""
        readings, done = dict[str, Tensor](), 0
        for images in batches:
            truth = self.model.answer(images, generator("probes"))
            read = {"truth": truth.probabilities}
            if mark := self.mark:
                read["truth"] = mark.floored(truth.probabilities)  # as a thief learnt it, but for the mark
                read["scaled"] = mark.scaler(mark.features(images, truth))
                read["code"] = mark.code(read["scaled"])
            if decoy := self.decoy:
                read["scaled"], read["scores"] = decoy.read(images, truth)
                read["rejected"] = is_below(read["scores"], decoy.gate.thresholds, decoy.strength)
            for name, rows in read.items():
                # Small tensors that outlive their batch would keep the allocator from reusing its memory.
                if not done:
                    readings[name] = rows.new_empty(total, *rows.shape[1:])
                readings[name][done : done + len(rows)] = rows
            done += len(images)
        return readings

    @torch.no_grad()
    def probes(self, images: Images, sources: Tensor) -> "Probes":
        """Read images that have been chosen already."""
        batches = (for_model(batch, self.model) for batch in images.batches())
        return Probes(images, self.read(batches, len(images)) | {"source": sources})


@dataclass(frozen=True)
class ProbeSources:
    """The owner's images and the pool, from which probes are made."""

    own: Images
    pool: Images | None

    @classmethod
    def gather(cls, data: Dataset, pool: Images | None) -> "ProbeSources":
        """Test images come first, since a thief's real images are not the training images either."""
        splits = [split for split in (data.test, data.validation, data.train) if split]
        own = torch.empty(min(_MOST_OWN, sum(map(len, splits))), *data.test.shape, dtype=torch.uint8)
        rng, done = generator("probe sources"), 0
        for split in splits:
            for batch in split.with_labels(None).sample(len(own) - done, rng).batches():
                own[done : done + len(batch)] = as_bytes(batch)
                done += len(batch)
        foreign = pool and pool.with_labels(None).sample(_MOST_POOL, generator("probe pool")).loaded()
        return cls(Images(own), foreign)

    @cached_property
    def digests(self) -> tuple[str, str | None]:
        return self.own.digest(), self.pool.digest() if self.pool else None

    def draw(self, count: int) -> Iterator[tuple[str, Tensor]]:
        """Batches of candidates, as bytes, each with the name of its source."""
        shape, size, rng = self.own.shape, batch_size_for(self.own.shape), generator("probes")
        own, pool = self.own[: round(0.35 * count)], self.pool and self.pool[: count // 4]
        generated = count // 5 if pool else count // 3
        for name, images in (("own", own), ("pool", pool)):
            yield from ((name, as_bytes(batch)) for batch in (images.batches() if images else ()))
        family = draw if shape.is_small_grayscale else draw_scenes
        for rows in torch.arange(generated).split(size):
            yield "generated", as_bytes(family(len(rows), shape, rng))
        for rows in torch.arange(count - len(own) - len(pool or ()) - generated).split(size):
            yield "edited", as_bytes(Collage().edited(self.own, len(rows), rng))


@dataclass(frozen=True)
class Probes:
    """The images that a suspect is asked about, and what the model makes of each."""

    images: Images
    readings: dict[str, Tensor]
    """One row a probe: its `source`, the model's `truth`, its `scaled` features and the mark's `code`. With
    decoys, also whether it is `rejected`, and the gate's `scores`."""

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, name: str) -> Tensor:
        return self.readings[name]

    def by_source(self) -> Iterator[tuple[str, Tensor]]:
        for index in self["source"].unique().tolist():
            yield SOURCES[index], (self["source"] == index).nonzero()[:, 0]

    def own_rows(self) -> Tensor:
        """The rows of the owner's own images or, if there are none, all rows."""
        return dict(self.by_source()).get("own", torch.arange(len(self)))

    def take(self, rows: Tensor | slice) -> "Probes":
        return Probes(self.images[rows], {name: values[rows] for name, values in self.readings.items()})


def candidates_for(count: int) -> int:
    """Return how many candidates to choose this many probes from. Choosing pays most for a few."""
    return count + min(3 * count, _MOST_SPARE)


@torch.no_grad()
def choose_probes(
    keyed: Keyed,
    sources: ProbeSources,
    count: int,
    labels_only: bool,
    progress: ProgressCallback = silent,
    may_choose: bool = True,
) -> Probes:
    """Choose the most telling `count` of some candidates. Each source keeps its share.

    Unless it `may_choose`, the model has no say in which they are, nor in their order.
    """
    total, shape = candidates_for(count) if may_choose else count, sources.own.shape
    needed, origins = count * shape.size + 16 * total * keyed.model.classes, list[int]()
    check_memory(needed, f"{count:,} probes", "Lower --budget.")
    with TemporaryFile() as candidates:  # only the chosen ones come back into memory

        def batches() -> Iterator[Tensor]:
            for source, batch in sources.draw(total):
                candidates.write(batch.contiguous().numpy().data)
                yield batch / 255
                origins.extend([SOURCES.index(source)] * len(batch))
                progress("Choosing the probes", len(origins) / total)

        readings = keyed.read(batches(), total) | {"source": torch.tensor(origins)}
        ranks = torch.empty(total)  # within each source, from 0 for the most telling to 1
        for source in set(origins):
            rows = (readings["source"] == source).nonzero()[:, 0]
            if may_choose and keyed.mark and labels_only:
                # A label shows the mark only where a small change of the logits would turn it.
                rows = rows[gaps_of(readings["truth"][rows], keyed.model.threshold).argsort(stable=True)]
            elif may_choose and keyed.mark:
                rows = rows[_most_varied(readings["code"][rows])]
            ranks[rows] = (torch.arange(len(rows)) + 0.5) / len(rows)
        chosen, pixels = ranks.argsort(stable=True)[:count], torch.empty(count, *shape, dtype=torch.uint8)
        for image, row in zip(pixels.numpy(), chosen.tolist(), strict=True):
            candidates.seek(row * shape.size)
            candidates.readinto(image.data)
    return Probes(Images(pixels), {name: rows[chosen] for name, rows in readings.items()})


def hardest(hardened: Hardened, truth: Tensor, rejected: Tensor | None) -> tuple[Tensor, int]:
    """Return the rows that no decoy or tie-break would change, hardest first, and how many are close."""
    gaps, least = gaps_of(truth, hardened.threshold), max(_NOISE, hardened.ties.width if hardened.ties else 0)
    rows = ((gaps > least) if rejected is None else (gaps > least) & ~rejected).nonzero()[:, 0]
    return rows[gaps[rows].argsort(stable=True)], int((gaps[rows] < least + _CLOSE).sum())


def gaps_of(truth: Tensor, threshold: float | None) -> Tensor:
    """Return by how much each answer's decision leads its runner-up, in logits."""
    if threshold is not None:
        truth = truth * torch.tensor([threshold, 1 - threshold])
    first, second = centred_logits(truth).topk(2).values.T
    return first - second


def _most_varied(codes: Tensor) -> Tensor:
    """Greedy D-optimal design: next comes the code that those before it say least about."""
    covariance, order = 20 * torch.eye(codes.shape[1]), []
    variances = 20 * codes.square().sum(1)
    for _ in codes:
        order.append(row := int(variances.argmax()))
        along = covariance @ codes[row]
        weight = 1 / (1 + codes[row] @ along)
        covariance -= weight * along[:, None] * along
        variances -= weight * (codes @ along).square()
        variances[row] = -torch.inf
    return torch.tensor(order)


def as_bytes(images: Tensor) -> Tensor:
    """Round images to bytes, so that an endpoint that takes image files sees what the model saw."""
    return images.clamp(0, 1).mul(255).round().byte()


def for_model(images: Tensor, model: Target) -> Tensor:
    """Scale probes to a model's shape. They are never cropped, so every model sees the whole of each."""
    return ResizeSpec(model.shape).apply(images).contiguous()
