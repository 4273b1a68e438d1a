"""Knockoff Nets (Orekondy, Schiele and Fritz, CVPR 2019), with random and with adaptive selection."""

import math
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Generator, Tensor

from cloneward.attacks.base import Attacker, even_parts, published
from cloneward.attacks.distil import Asked, Distillation, InOrder, Progress, Round, batches
from cloneward.attacks.replay import Replay
from cloneward.attacks.trainer import CloneTrainer, cross_entropy
from cloneward.data.images import Images
from cloneward.models.training.trainer import Recipe, drops, plain
from cloneward.targets.oracle import Oracle
from cloneward.transforms.augmentations import augment

_PULLS_AN_UPDATE = 32
_PUBLISHED = Recipe(plain(torch.optim.SGD, momentum=0.5), 0.01, drops(0.1, 0.6), "fastest", epochs=100)


class Knockoff(InOrder):
    """Knockoff Nets: images from a public pool, in random order."""

    name = "knockoff"
    knowledge = "similar-data"
    presets = published(training="paper", reuse="repeat")

    reuse: Literal["warp", "repeat"] = "warp"
    """What to send once the whole pool has been sent: warped copies, or the same images again."""
    training: Literal["fast", "paper"] = "fast"
    """`paper` sends every query first, then runs 100 epochs of SGD on the plain cross entropy."""

    def vary(self, images: Tensor, attacker: Attacker) -> Tensor:
        return augment(images, "strong", attacker.rng) if self.reuse == "warp" else images

    def recipe(self) -> Recipe | None:
        return _PUBLISHED if self.training == "paper" else None

    def plan(self, oracle: Oracle) -> list[Round]:
        steps = math.ceil(self.effort * _PUBLISHED.epochs * oracle.budget / self.batch_size)
        return [Round(oracle.budget, steps)] if self.training == "paper" else super().plan(oracle)

    def train(self, student: CloneTrainer, replay: Replay, goal: int, total: int, rng: Generator) -> None:
        if self.training == "fast":
            super().train(student, replay, goal, total, rng)
            return
        for rows in batches(torch.ones(len(replay)), goal, self.batch_size, rng):
            student.learn(*replay[rows], student.steps / total, cross_entropy)


class _PoolBandit:
    """A gradient bandit that puts the pool in order, by choosing which of its groups to take from next."""

    state_names = ("order", "rows", "taken", "preferences", "visits", "recent_answers")

    def __init__(self, groups: Tensor, classes: int, rng: Generator) -> None:
        self.order = torch.randperm(len(groups), generator=rng)
        """The rows in the order that the bandit has chosen, as far as it has come."""
        self.rows = self.order[groups[self.order].argsort(stable=True)]
        self.sizes = groups.unique(return_counts=True)[1]
        self.taken = torch.zeros_like(self.sizes)
        self.preferences, self.visits = torch.zeros(len(self.sizes)), torch.zeros(len(self.sizes))
        self.recent_answers = torch.full((classes,), 1 / classes)

    @property
    def policy(self) -> Tensor:
        return self.preferences.softmax(0)

    def take(self, count: int, rng: Generator) -> Tensor:
        """Extend `order` by unused rows of groups drawn from the policy, and give those groups."""
        starts, policy = self.sizes.cumsum(0) - self.sizes, self.policy + 1e-12
        groups = []
        for _ in range(count):
            group = int(torch.multinomial(policy * (self.taken < self.sizes), 1, generator=rng))
            self.order[self.taken.sum()] = self.rows[starts[group] + self.taken[group]]
            self.taken[group] += 1
            groups.append(group)
        return torch.tensor(groups)

    def rewards(self, answers: Tensor, logits: Tensor) -> Tensor:
        """The target's certainty, the novelty of its answer and the clone's loss, each standardised."""
        first, second = answers.topk(2).values.T
        novelty = (answers - self.recent_answers).clamp_min(0).sum(1)
        self.recent_answers = answers.mean(0).lerp(self.recent_answers, 0.9)  # a running mean
        parts = torch.stack([first - second, novelty, cross_entropy(logits, answers)])
        spread, mean = torch.std_mean(parts, 1, correction=0, keepdim=True)
        return ((parts - mean) / spread.clamp_min(1e-6)).mean(0)

    def update(self, groups: Tensor, rewards: Tensor, rate: float) -> None:
        """H += rate (r - baseline) (1[a] - pi) / N(a) for each pull a. Rewards are centred already."""
        pulls = F.one_hot(groups, len(self.visits)).float()
        self.visits = self.visits + pulls.sum(0)
        self.preferences = self.preferences + rate * (rewards / self.visits[groups]) @ (pulls - self.policy)


class AdaptiveKnockoff(Distillation[_PoolBandit]):
    """Knockoff Nets with a bandit that learns which groups of the pool are worth asking about."""

    name = "knockoff-adaptive"
    knowledge = "similar-data"
    presets = published(bandit_rate=1.0)

    bandit_rate: float = Field(1.0, ge=0, le=100)
    """Multiplies the bandit's step. At 0 every group stays equally likely."""
    clusters: int = Field(16, ge=1, le=1000)
    """How many groups to make of a pool that has no labels."""

    def open(self, oracle: Oracle, attacker: Attacker) -> _PoolBandit:
        pool = attacker.own_images
        labels = cluster(pool, self.clusters, attacker.rng) if pool.labels is None else pool.labels
        return _PoolBandit(labels, oracle.classes, attacker.rng)

    def ask(self, state: Progress[_PoolBandit], count: int, oracle: Oracle, attacker: Attacker) -> Asked:
        bandit, asked = state.source, []
        send = partial(Knockoff().ask, Progress(bandit.order, state.student, state.replay))
        chosen = min(count, max(0, len(bandit.order) - oracle.used))
        for part in even_parts(chosen, _PULLS_AN_UPDATE):
            groups = bandit.take(len(part), attacker.rng)
            images, answers = send(len(groups), oracle, attacker)
            rewards = bandit.rewards(answers.cpu(), state.student.predict(images).cpu())
            bandit.update(groups, rewards, self.bandit_rate)
            asked.append((images, answers))
        if count > chosen:  # past the pool's end
            asked.append(send(count - chosen, oracle, attacker))
        return torch.cat([images for images, _ in asked]), torch.cat([answers for _, answers in asked])

    def measures(self, state: Progress[_PoolBandit]) -> dict[str, float]:
        return {"favourite_group_chance": float(state.source.policy.max())}


def cluster(pool: Images, groups: int, rng: Generator) -> Tensor:
    """Put each image in a group, by k-means on thumbnails."""
    points = torch.cat([F.adaptive_avg_pool2d(batch, 8).flatten(1) for batch in pool.batches()])
    centres = points[torch.randperm(len(points), generator=rng)[:groups]]
    for _ in range(10):
        nearest = torch.cdist(points, centres).argmin(1)
        members = nearest[:, None].expand_as(points)
        centres = centres.scatter_reduce(0, members, points, "mean", include_self=False)
    return nearest
