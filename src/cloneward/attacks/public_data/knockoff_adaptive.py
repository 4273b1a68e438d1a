"""Knockoff Nets with adaptive selection (Orekondy, Schiele and Fritz, CVPR 2019)."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from cloneward.attacks.base import Attacker
from cloneward.attacks.common.stage_tracker import even_slices
from cloneward.attacks.distil import Distillation, Progress, own_images
from cloneward.attacks.public_data.gradient_bandit import GradientBandit
from cloneward.attacks.public_data.knockoff import Knockoff
from cloneward.data.images import Images
from cloneward.targets.oracle import Oracle

_PULLS_AN_UPDATE = 32


@dataclass
class GroupedPool:
    """The pool, sorted into groups and shuffled within each."""

    rows: Tensor
    sizes: Tensor
    taken: Tensor
    bandit: GradientBandit
    order: Tensor
    """The rows in the order that the bandit has chosen, as far as it has come."""

    def take(self, count: int, rng: torch.Generator) -> Tensor:
        """Extend `order` by unused rows of groups drawn from the policy, and give those groups."""
        starts, policy = self.sizes.cumsum(0) - self.sizes, self.bandit.policy + 1e-12
        groups = []
        for _ in range(count):
            group = int(torch.multinomial(policy * (self.taken < self.sizes), 1, generator=rng))
            self.order[self.taken.sum()] = self.rows[starts[group] + self.taken[group]]
            self.taken[group] += 1
            groups.append(group)
        return torch.tensor(groups)


class AdaptiveKnockoff(Distillation[GroupedPool]):
    """Knockoff Nets with a bandit that learns which groups of the pool are worth asking about."""

    name = "knockoff-adaptive"
    knowledge = "similar-data"
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {"paper": {"bandit_rate": 1.0}}

    bandit_rate: float = Field(1.0, ge=0, le=100)
    """Multiplies the bandit's step. At 0 every group stays equally likely."""
    clusters: int = Field(16, ge=1, le=1000)
    """How many groups to make of a pool that has no labels."""

    def open(self, oracle: Oracle, attacker: Attacker) -> GroupedPool:
        pool = own_images(attacker)
        labels = cluster(pool, self.clusters, attacker.rng) if pool.labels is None else pool.labels
        order = torch.randperm(len(pool), generator=attacker.rng)
        sizes = labels.unique(return_counts=True)[1]
        rows = order[labels[order].argsort(stable=True)]
        return GroupedPool(
            rows, sizes, torch.zeros_like(sizes), GradientBandit.over(len(sizes), oracle.classes), order
        )

    def ask(
        self, state: Progress[GroupedPool], count: int, oracle: Oracle, attacker: Attacker
    ) -> tuple[Tensor, Tensor]:
        pool, asked = state.source, []
        # The bandit only decides the order. Sending it, and going on past the pool's end, is knockoff's work.
        send = partial(Knockoff().ask, Progress(pool.order, state.student, state.replay))
        chosen = min(count, max(0, len(pool.order) - oracle.used))
        for part in even_slices(chosen, _PULLS_AN_UPDATE):
            groups = pool.take(part.stop - part.start, attacker.rng)
            images, answers = send(len(groups), oracle, attacker)
            rewards = pool.bandit.rewards(answers.cpu(), state.student.predict(images).cpu())
            pool.bandit.update(groups, rewards, self.bandit_rate)
            asked.append((images, answers))
        if count > chosen:
            asked.append(send(count - chosen, oracle, attacker))
        return torch.cat([images for images, _ in asked]), torch.cat([answers for _, answers in asked])

    def measures(self, state: Progress[GroupedPool]) -> Mapping[str, float]:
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
