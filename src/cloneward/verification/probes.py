"""The images that a suspect is asked about. Nothing that chooses them may depend on the key."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from cloneward.attacks.public_data.collage import Collage
from cloneward.data.images import Dataset, Images, batch_size_for
from cloneward.defenses.common.features import features_of
from cloneward.defenses.gated.decoy.gate import is_below
from cloneward.limits import check_memory
from cloneward.progress import Progress, silent
from cloneward.randomness import generator
from cloneward.synthetic.families import draw
from cloneward.synthetic.scenes import draw_scenes
from cloneward.targets.scores import centred_logits
from cloneward.verification.keyed import Keyed

SOURCES = ("own", "edited", "pool", "generated")
"""A clone has the mark most clearly on images like those that it was trained on, which nobody knows."""

_MOST_OWN, _MOST_POOL = 1200, 800
_MOST_SPARE = 1000


@dataclass(frozen=True)
class ProbeSources:
    own: Images
    pool: Images | None

    @classmethod
    def gather(cls, data: Dataset, pool: Images | None) -> "ProbeSources":
        """Test images come first, since a thief's real images are not the training images either."""
        rng, parts = generator("probe sources"), list[Tensor]()
        for split in filter(None, (data.test, data.validation, data.train)):
            if room := _MOST_OWN - sum(map(len, parts)):
                parts += map(_as_bytes, split.with_labels(None).sample(room, rng).batches())
        foreign = pool and pool.with_labels(None).sample(_MOST_POOL, generator("probe pool")).loaded()
        return cls(Images(torch.cat(parts)), foreign)

    def draw(self, count: int) -> Iterator[tuple[str, Tensor]]:
        """Batches of candidates, as bytes, each with the name of its source."""
        shape, size, rng = self.own.shape, batch_size_for(self.own.shape), generator("probes")
        own, pool = self.own[: round(0.35 * count)], self.pool and self.pool[: count // 4]
        generated = count // 5 if pool else count // 3
        for name, images in (("own", own), ("pool", pool)):
            yield from ((name, _as_bytes(batch)) for batch in (images.batches() if images else ()))
        family = draw if shape.is_small_grayscale else draw_scenes
        for rows in torch.arange(generated).split(size):
            yield "generated", _as_bytes(family(len(rows), shape, rng))
        for rows in torch.arange(count - len(own) - len(pool or ()) - generated).split(size):
            yield "edited", _as_bytes(Collage().edited(self.own, len(rows), rng))


@dataclass(frozen=True)
class Probes:
    images: Images
    readings: dict[str, Tensor]
    """One row a probe: its `source`, the model's `truth`, the mark's `code`, and with decoys whether it is
    `rejected`, and the `scaled` features and `scores` that its decoy is made from."""

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, name: str) -> Tensor:
        return self.readings[name]

    def by_source(self) -> Iterator[tuple[str, Tensor]]:
        for index in self["source"].unique().tolist():
            yield SOURCES[index], (self["source"] == index).nonzero()[:, 0]


def candidates_for(count: int) -> int:
    """Choosing pays most when the budget is small."""
    return count + min(3 * count, _MOST_SPARE)


@torch.no_grad()
def choose_probes(
    keyed: Keyed, sources: ProbeSources, count: int, labels_only: bool, progress: Progress = silent
) -> Probes:
    """The most telling `count` of some candidates. Each source keeps its share."""
    total, batches, read = candidates_for(count), list[Tensor](), list[dict[str, Tensor]]()
    needed = 2 * total * (sources.own.shape.size + 8 * keyed.model.classes)
    check_memory(needed, f"{count:,} probes", "Lower --budget.")
    for source, batch in sources.draw(total):
        batches.append(batch)
        read.append({"source": torch.full((len(batch),), SOURCES.index(source)), **_read(keyed, batch / 255)})
        progress("Choosing the probes", sum(map(len, batches)) / total)
    candidates = Probes(
        Images(torch.cat(batches)), {name: torch.cat([r[name] for r in read]) for name in read[0]}
    )
    ranks = torch.empty(total)
    for _, rows in candidates.by_source():
        if keyed.mark is None:
            order = torch.arange(len(rows))
        elif labels_only:
            order = _closest_calls(candidates["truth"][rows])
        else:
            order = _most_varied(candidates["code"][rows])
        ranks[rows[order]] = (torch.arange(len(rows)) + 0.5) / len(rows)
    chosen = ranks.argsort(stable=True)[:count]
    return Probes(
        candidates.images[chosen], {name: rows[chosen] for name, rows in candidates.readings.items()}
    )


def _read(keyed: Keyed, images: Tensor) -> dict[str, Tensor]:
    truth = keyed.model.answer(images, generator("probes"))
    readings = {"truth": truth.probabilities}
    if mark := keyed.mark:
        readings["code"] = mark.code(mark.scaled(images, truth))
    if decoy := keyed.decoy:
        scaled = decoy.scaler(features_of(images, truth, decoy.stand_in))
        scores = decoy.gate(images, scaled)
        rejected = is_below(scores, decoy.gate.thresholds, decoy.strength)
        readings |= {"scaled": scaled, "scores": scores, "rejected": rejected}
    return readings


def _closest_calls(truth: Tensor) -> Tensor:
    """A label shows the mark only where a small change of the logits would turn it."""
    first, second = centred_logits(truth).topk(2).values.T
    return (first - second).argsort(stable=True)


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


def _as_bytes(images: Tensor) -> Tensor:
    """An endpoint that takes image files then sees what the model saw."""
    return images.clamp(0, 1).mul(255).round().byte()
