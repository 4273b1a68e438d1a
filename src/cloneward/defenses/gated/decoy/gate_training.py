"""Teach the gate the owner's images against outliers, the hardest of which are mined as it learns."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.data.images import Images
from cloneward.defenses.base import Owner
from cloneward.defenses.gated.decoy.gate import Gate
from cloneward.defenses.gated.decoy.outliers import benign_augment, match_histogram, mutate, splice_outliers
from cloneward.models.training.muon import muon_with_adam
from cloneward.models.training.precision import fastest_dtype
from cloneward.synthetic.families import Family

_ROUND = 20
"""Steps between two searches for hard outliers."""
_DRAWN, _RETONED, _BRED = 1152, 192, 320
"""What one search looks through. The retoned ones are among those drawn."""
_FOUND, _KEPT = 256, 2048


class Mix(NamedTuple):
    """What one step's batch is made of."""

    honest: int
    fresh: int
    splice_outliers: int
    hard: int


_FOR_SIMPLE_IMAGES = Mix(56, 14, 14, 44)
# A turned or spliced photograph is still a photograph, and rejecting those costs honest ones.
_FOR_PHOTOGRAPHS = Mix(48, 24, 0, 24)


class HardNegativeMiner:
    """Keeps the outliers that came closest to passing, and draws more from the families that made them."""

    def __init__(self, families: list[Family], honest: Images, owner: Owner) -> None:
        self._families, self._honest, self._owner = families, honest, owner
        self._danger = torch.full((len(families),), 1 / len(families))
        self.hard = torch.empty(0, *honest.shape)

    @torch.no_grad()
    def search(self, gate: Gate) -> Tensor:
        """Add to `hard`. Gives all the fresh outliers, hard or not."""
        rng, shape = self._owner.rng, self._honest.shape
        counts = (_DRAWN * (0.3 / len(self._families) + 0.7 * self._danger)).ceil().long()
        fresh = torch.cat(
            [draw(int(count), shape, rng) for draw, count in zip(self._families, counts, strict=True)]
        )
        rows = torch.randperm(len(fresh), generator=rng)[:_RETONED]
        fresh[rows] = match_histogram(fresh[rows], pick(self._honest.pixels, _RETONED, rng))
        pool = torch.cat([fresh, mutate(pick(self.hard, _BRED, rng), rng)]) if len(self.hard) else fresh

        scores = torch.cat([gate.eval().score(batch.to(self._owner.device)) for batch in pool.split(256)])
        found = scores.cpu().topk(_FOUND).indices
        self.hard = torch.cat([pool[found], self.hard])[:_KEPT]
        origins = torch.repeat_interleave(counts)[found[found < len(fresh)]]
        self._danger.lerp_(torch.bincount(origins, minlength=len(counts)) / len(origins), 0.3)
        return fresh


def train_gate(gate: Gate, honest: Images, families: list[Family], steps: int, owner: Owner) -> Tensor:
    """`honest` holds reduced float images under the model's own labels. Gives the hardest outliers found."""
    assert honest.labels is not None
    rng, rounds = owner.rng, -(-steps // _ROUND)
    miner = HardNegativeMiner(families, honest, owner)
    gate.to(memory_format=torch.channels_last)
    mix = _FOR_SIMPLE_IMAGES if honest.shape.is_small_grayscale else _FOR_PHOTOGRAPHS
    dtype = fastest_dtype(owner.device)
    optimisers = muon_with_adam(gate, dtype)

    for done in range(rounds):
        fresh = miner.search(gate)
        rows = torch.randint(len(honest), (_ROUND, mix.honest), generator=rng)
        parts = [honest.pixels[rows.flatten()], pick(fresh, _ROUND * mix.fresh, rng)]
        parts.append(pick(miner.hard, _ROUND * mix.hard, rng))
        if mix.splice_outliers:
            parts.append(splice_outliers(pick(honest.pixels, _ROUND * mix.splice_outliers, rng), rng))
        batches = torch.cat([part.unflatten(0, (_ROUND, -1)) for part in parts], 1)
        batches = benign_augment(batches.flatten(0, 1), rng).view_as(batches)
        labels = F.pad(honest.labels[rows], (0, sum(mix) - mix.honest), value=gate.outlier_class)

        gate.train()
        steps_here = zip(batches.to(owner.device), labels.to(owner.device), strict=True)
        for step, (batch, targets) in enumerate(steps_here, done * _ROUND + 1):
            with torch.autocast(owner.device.type, torch.bfloat16, enabled=dtype != torch.float32):
                logits = gate(batch)
            F.cross_entropy(logits.float(), targets).backward()
            pace = min(step / 10, 1, 1.3 * (1 - step / (rounds * _ROUND)))
            for optimiser in optimisers:
                optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * pace
                optimiser.step()
                optimiser.zero_grad()
        owner.progress("Training the gate", (done + 1) / rounds)

    gate.eval().to(memory_format=torch.contiguous_format)
    return miner.hard


def pick(images: Tensor, count: int, rng: torch.Generator) -> Tensor:
    """With replacement, so there are always enough."""
    return images[torch.randint(len(images), (count,), generator=rng)]
