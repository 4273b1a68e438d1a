"""Zero-Shot Decision-Based Black-Box Knowledge Distillation (Wang, ICML 2021), scaled to a budget."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from cloneward.attacks.base import StagedAttack, StagedRun, Step, Work, even_parts, published
from cloneward.attacks.boundary import bisect, boundary_gradient, coarse_noise, step_away
from cloneward.attacks.replay import BalancedSet, Replay
from cloneward.attacks.trainer import CloneTrainer, cross_entropy
from cloneward.data.images import batch_size_for
from cloneward.targets.oracle import Oracle
from cloneward_runtime.shape import ImageShape

_MOST_OTHER_CLASSES = 9


class Zsdb3kd(StagedAttack):
    """ZSDB3KD, scaled down: noise walks away from the boundary, and distances become soft labels."""

    name = "zsdb3kd"
    presets = published(
        candidates=100,
        walk_steps=40,
        probes=5000,
        halvings=17,
        grid=0,
        probe_radius=1e-3 / 28,
        step_length=0.5 / 28,
    )

    candidates: int = Field(20, ge=1)
    """Noise images tried for each one kept, to make the classes even."""
    walk_steps: int = Field(2, ge=0)
    """Steps that each image takes away from the boundary."""
    probes: int = Field(16, ge=1)
    """Sign probes in a step (m in equation 15)."""
    halvings: int = Field(4, ge=1, le=24)
    """Queries that each search for the boundary takes."""
    probe_radius: float = Field(0.1, gt=0)
    """The size of a probe, as the root mean square change of a pixel."""
    step_length: float = Field(0.15, gt=0)
    """The size of a step, as the root mean square change of a pixel."""
    grid: int = Field(8, ge=0)
    """Noise and probes are drawn on this many cells a side, and enlarged. 0 draws each pixel."""
    soft_weight: float = Field(0.3, ge=0, le=1)
    """The share of the soft label in what the clone learns. The rest is the hard label."""

    def cost(self, classes: int) -> int:
        """Return the queries that go into one training image."""
        walk = self.walk_steps * (self.halvings + self.probes + 1)
        return self.candidates + walk + min(classes - 1, _MOST_OTHER_CLASSES) * self.halvings

    def training_images(self, classes: int, budget: int) -> int:
        affordable = budget // self.cost(classes)
        return affordable if affordable >= 2 else budget

    def walk(self, images: Tensor, labels: Tensor, oracle: Oracle, rng: torch.Generator) -> Tensor:
        """Move each image one step away from the boundary on the way to the nearest of another class."""
        nearest = _nearest_other_classes(images, labels, oracle.classes)[0][:, 0]
        boundary = bisect(oracle, images, images[nearest], labels, self.halvings)
        scale = oracle.shape.size**0.5
        radius = self.probe_radius * scale
        gradient = boundary_gradient(oracle, boundary, labels, self.probes, radius, rng, self.grid)
        return step_away(oracle, images, labels, gradient, self.step_length * scale)

    def soft_labels(self, images: Tensor, labels: Tensor, oracle: Oracle) -> Tensor:
        """A class scores one over its boundary's distance, and the image's own class the sum of those."""
        scores = images.new_zeros(len(images), oracle.classes)
        neighbours, exist = _nearest_other_classes(images, labels, oracle.classes)
        for rows, real in zip(neighbours.T, exist.T, strict=True):
            boundary = bisect(oracle, images, images[rows], labels, self.halvings)
            closeness = 1 / (boundary - images).flatten(1).norm(dim=1).clamp_min(1e-6)
            scores += F.one_hot(labels[rows], oracle.classes) * (closeness * real)[:, None]
        own = scores.sum(1, keepdim=True).clamp_min(1e-6)
        return F.normalize(scores + own * F.one_hot(labels, oracle.classes), p=1)

    def memory_needed(self, shape: ImageShape, classes: int, budget: int) -> int:
        return Replay.bytes_needed(shape, classes, self.training_images(classes, budget))


class ZsdbRun(StagedRun[Zsdb3kd], of=Zsdb3kd):
    """A run of ZSDB3KD makes its images a cohort at a time, so that the clone grows with the queries."""

    def set_up(self) -> None:
        self.shares = {"search": 0.1, "walk": 0.2, "label": 0.1, "distil": 0.6}
        self.total = self.attack.training_images(self.oracle.classes, self.oracle.budget)
        self.student = CloneTrainer(self.attacker.new_clone(self.oracle))
        self.replay, self.cohort = Replay(self.oracle, self.device, self.total), self._empty_cohort(0)

    def reports(self) -> Iterator[Step]:
        return (replace(step, measures={"training_images": len(self.replay)}) for step in super().reports())

    def algorithm(self) -> Work:
        attack, oracle, total, chunk = self.attack, self.oracle, self.total, batch_size_for(self.oracle.shape)
        # A budget too small for two walks buys labelled noise and nothing more.
        walking = oracle.budget >= total * attack.cost(oracle.classes)
        spare = oracle.budget - total * (attack.cost(oracle.classes) if walking else 1)
        cohorts = even_parts(total, min(max(total // 8, 32), chunk))
        steps = math.ceil(25 * total**0.5 / len(cohorts))
        for t in self.rounds(len(cohorts)):
            if self.once():
                self.cohort = self._empty_cohort(len(cohorts[t]))
            tries = len(cohorts[t]) * (attack.candidates if walking else 1) + (spare if t == 0 else 0)
            for rows in self.batches("search", tries, chunk):
                noise = self._noise(len(rows))
                self.cohort.offer(noise, oracle.query(noise).argmax(1))
                yield None
            labels = self.cohort.labels.to(self.device)
            for _ in self.steps("walk", attack.walk_steps if walking else 0):
                self.cohort.items = attack.walk(self.cohort.items, labels, oracle, self.rng)
                yield None
            for _ in self.steps("label", 1):
                hard = F.one_hot(labels, oracle.classes).float()
                soft = attack.soft_labels(self.cohort.items, labels, oracle) if walking else hard
                self.replay.add(self.cohort.items, hard.lerp(soft, attack.soft_weight))
                yield None
            for step in self.steps("distil", steps):
                batch = self.replay.sample(min(64, 2 * total), self.rng)
                self.student.learn(*batch, (t + step / steps) / len(cohorts), cross_entropy)
                yield None

    def _empty_cohort(self, size: int) -> BalancedSet:
        return BalancedSet(torch.zeros(size, *self.oracle.shape, device=self.device))

    def _noise(self, count: int) -> Tensor:
        """Noise of random brightness and contrast, since some classes appear only at the extremes."""
        level, contrast = torch.rand(2, count, 1, 1, 1, generator=self.rng).to(self.device)
        noise = coarse_noise(level.expand(count, *self.oracle.shape), self.attack.grid, self.rng)
        return (2 * level - 1 + 2 * contrast * noise).clamp(0, 1)


def _nearest_other_classes(images: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """For each image, the rows of the nearest image of each other class, nearest first, and which exist."""
    distances = torch.cdist(images.flatten(1), images.flatten(1))
    distances.masked_fill_(labels[:, None] == labels, math.inf)
    rows, exist = [], []
    for _ in range(min(classes - 1, _MOST_OTHER_CLASSES)):
        distance, nearest = distances.min(1)
        distances.masked_fill_(labels[nearest, None] == labels, math.inf)
        rows.append(nearest)
        exist.append(distance.isfinite())
    return torch.stack(rows, 1), torch.stack(exist, 1)
