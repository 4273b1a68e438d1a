"""A model's keyed parts, and the images that a suspect is asked about, whose choice never uses the key."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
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
from cloneward.defenses.watermark import WatermarkGuard, mark_of, without_mark
from cloneward.limits import check_memory
from cloneward.progress import ProgressCallback, silent
from cloneward.randomness import generator
from cloneward.synthetic.scenes import draw_scenes
from cloneward.synthetic.styles import draw
from cloneward.targets.base import Target
from cloneward.targets.scores import centred_logits

SOURCES = ("own", "edited", "pool", "generated")
"""A clone has the mark most clearly on images like those that it was trained on, which nobody knows."""
_MOST_OWN, _MOST_POOL = 1200, 800
_MOST_SPARE = 1000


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
        mark, guard = mark_of(target.guard), without_mark(target.guard)
        decoy = guard if isinstance(guard, DecoyGuard) and guard.mode == "decoy" and guard.strength else None
        return cls(target.original, mark, decoy) if mark or decoy else None

    def on(self, device: torch.device) -> "Keyed":
        """Only the model moves. Its answers come back to the CPU, where the test is made."""
        return replace(self, model=self.model.on(device))

    def was_made_from(self, key: bytes) -> bool:
        parts = (self.mark, self.decoy and self.decoy.decoys)
        return all(part.was_made_from(key) for part in parts if part)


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
        return _by_source(self["source"])

    def own_rows(self) -> Tensor:
        return (self["source"] == SOURCES.index("own")).nonzero()[:, 0]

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
    check_memory(
        count * shape.size + 16 * total * keyed.model.classes, f"{count:,} probes", "Lower --budget."
    )
    readings, done = dict[str, Tensor](), 0
    with TemporaryFile() as candidates:  # only the chosen ones come back into memory
        for source, batch in sources.draw(total):
            candidates.write(batch.contiguous().numpy().data)
            read = {"source": torch.full((len(batch),), SOURCES.index(source)), **_read(keyed, batch / 255)}
            _fill(readings, read, done, total)
            progress("Choosing the probes", (done := done + len(batch)) / total)
        ranking = keyed if may_choose else replace(keyed, mark=None)
        chosen = _ranks(ranking, readings, labels_only).argsort(stable=True)[:count]
        pixels = torch.empty(count, *shape, dtype=torch.uint8)
        for image, row in zip(pixels.numpy(), chosen.tolist(), strict=True):
            candidates.seek(row * shape.size)
            candidates.readinto(image.data)
    return Probes(Images(pixels), {name: rows[chosen] for name, rows in readings.items()})


@torch.no_grad()
def read_probes(keyed: Keyed, images: Images, sources: Tensor) -> Probes:
    """Return what a model makes of images that have been chosen already."""
    readings, done = dict[str, Tensor](), 0
    for batch in images.batches():
        _fill(
            readings, _read(keyed, ResizeSpec(keyed.model.shape).apply(batch).contiguous()), done, len(images)
        )
        done += len(batch)
    return Probes(images, readings | {"source": sources})


def _fill(readings: dict[str, Tensor], read: dict[str, Tensor], start: int, total: int) -> None:
    """Small tensors that outlive their batch would keep the allocator from reusing its memory."""
    for name, rows in read.items():
        if not start:
            readings[name] = rows.new_empty(total, *rows.shape[1:])
        readings[name][start : start + len(rows)] = rows


def _ranks(keyed: Keyed, readings: dict[str, Tensor], labels_only: bool) -> Tensor:
    """Each candidate's place among those of its source, from 0 for the most telling to 1."""
    ranks = torch.empty(len(readings["source"]))
    for _, rows in _by_source(readings["source"]):
        if keyed.mark is None:
            order = torch.arange(len(rows))
        elif labels_only:
            # A label shows the mark only where a small change of the logits would turn it.
            order = gaps_of(readings["truth"][rows], keyed.model.threshold).argsort(stable=True)
        else:
            order = _most_varied(readings["code"][rows])
        ranks[rows[order]] = (torch.arange(len(rows)) + 0.5) / len(rows)
    return ranks


def _by_source(sources: Tensor) -> Iterator[tuple[str, Tensor]]:
    for index in sources.unique().tolist():
        yield SOURCES[index], (sources == index).nonzero()[:, 0]


def _read(keyed: Keyed, images: Tensor) -> dict[str, Tensor]:
    truth = keyed.model.answer(images, generator("probes"))
    readings = {"truth": truth.probabilities}
    if mark := keyed.mark:
        readings["truth"] = mark.floored(truth.probabilities)  # as a thief learnt it, but for the mark
        readings["scaled"] = mark.scaled(images, truth)
        readings["code"] = mark.code(readings["scaled"])
    if decoy := keyed.decoy:
        scaled, scores = decoy.read(images, truth)
        rejected = is_below(scores, decoy.gate.thresholds, decoy.strength)
        readings |= {"scaled": scaled, "scores": scores, "rejected": rejected}
    return readings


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
