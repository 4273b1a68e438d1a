"""Knockoff Nets with adaptive selection (Orekondy, Schiele and Fritz, CVPR 2019)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from cloneward.attacks.agenda import portions
from cloneward.attacks.bandit import Bandit
from cloneward.attacks.base import Attacker
from cloneward.attacks.distil import Distillation, Progress, query
from cloneward.data.images import Images
from cloneward.targets.oracle import Oracle

_PULLS_AN_UPDATE = 32


@dataclass
class Shelves:
    """The pool, sorted into groups and shuffled within each."""

    rows: Tensor
    sizes: Tensor
    taken: Tensor
    bandit: Bandit

    def take(self, count: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """Groups drawn from the policy, and a row of each. No row comes twice until all have come."""
        starts = self.sizes.cumsum(0) - self.sizes
        groups, rows = [], []
        for _ in range(count):
            if self.taken.equal(self.sizes):
                self.taken.zero_()
            chances = (self.bandit.policy + 1e-12) * (self.taken < self.sizes)
            group = int(torch.multinomial(chances, 1, generator=rng))
            groups.append(group)
            rows.append(int(self.rows[starts[group] + self.taken[group]]))
            self.taken[group] += 1
        return torch.tensor(groups), torch.tensor(rows)


class AdaptiveKnockoff(Distillation[Shelves]):
    """Knockoff Nets with a bandit that learns which groups of the pool are worth asking about."""

    name = "knockoff-adaptive"
    knowledge = "similar-data"
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {"paper": {"bandit_rate": 1.0}}

    bandit_rate: float = Field(1.0, ge=0, le=100)
    """Multiplies the bandit's step. At 0 every group stays equally likely."""
    clusters: int = Field(16, ge=1, le=1000)
    """How many groups to make of a pool that has no labels."""

    def open(self, oracle: Oracle, attacker: Attacker) -> Shelves:
        pool = attacker.images
        assert pool is not None
        labels = cluster(pool, self.clusters, attacker.rng) if pool.labels is None else pool.labels
        order = torch.randperm(len(pool), generator=attacker.rng)
        sizes = labels.unique(return_counts=True)[1]
        rows = order[labels[order].argsort(stable=True)]
        return Shelves(rows, sizes, torch.zeros_like(sizes), Bandit.over(len(sizes), oracle.classes))

    def ask(
        self, state: Progress[Shelves], count: int, oracle: Oracle, attacker: Attacker
    ) -> tuple[Tensor, Tensor]:
        assert attacker.images is not None
        bandit, asked = state.source.bandit, []
        for part in portions(count, _PULLS_AN_UPDATE):
            groups, rows = state.source.take(part.stop - part.start, attacker.rng)
            images, answers = query(oracle, attacker.images.floats(rows).to(attacker.device))
            rewards = bandit.rewards(answers.cpu(), state.student.predict(images).cpu())
            bandit.update(groups, rewards, self.bandit_rate)
            asked.append((images, answers))
        return torch.cat([images for images, _ in asked]), torch.cat([answers for _, answers in asked])

    def measures(self, state: Progress[Shelves]) -> Mapping[str, float]:
        return {"favourite_group_chance": float(state.source.bandit.policy.max())}


def cluster(pool: Images, groups: int, rng: torch.Generator) -> Tensor:
    """A group for each image, by k-means on thumbnails."""
    points = torch.cat([F.adaptive_avg_pool2d(batch, 8).flatten(1) for batch in pool.batches()])
    centres = points[torch.randperm(len(points), generator=rng)[:groups]]
    for _ in range(10):
        nearest = torch.cdist(points, centres).argmin(1)
        members = nearest[:, None].expand_as(points)
        centres = centres.scatter_reduce(0, members, points, "mean", include_self=False)
    return nearest
