"""Knockoff Nets with random selection (Orekondy, Schiele and Fritz, CVPR 2019)."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from cloneward.attacks.base import Attacker
from cloneward.attacks.common.losses import cross_entropy
from cloneward.attacks.common.recipes import FAST, TrainerRecipe
from cloneward.attacks.common.trainer import CloneTrainer
from cloneward.attacks.distil import (
    Distillation,
    NetworkProgress,
    Progress,
    Round,
    batches,
    next_images,
    own_images,
    query,
)
from cloneward.models.training.optimisers import Optimisers
from cloneward.targets.oracle import Oracle
from cloneward.transforms.augmentations import augment

_PUBLISHED_EPOCHS = 100
_PUBLISHED_RECIPE = TrainerRecipe(
    lambda network: Optimisers(torch.optim.SGD(network.parameters(), 0.01, momentum=0.5)),
    lambda progress, _: 1 if progress < 0.6 else 0.1,
    mixed_precision=True,
)


class Knockoff(Distillation[Tensor]):
    """Knockoff Nets: images from a public pool, in random order."""

    name = "knockoff"
    knowledge = "similar-data"
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {"paper": {"training": "paper", "reuse": "repeat"}}

    reuse: Literal["warp", "repeat"] = "warp"
    """What to send once the whole pool has been sent: warped copies, or the same images again."""
    training: Literal["fast", "paper"] = "fast"
    """`paper` sends every query first, then runs 100 epochs of SGD on the plain cross entropy."""

    def open(self, oracle: Oracle, attacker: Attacker) -> Tensor:
        return torch.randperm(len(own_images(attacker)), generator=attacker.rng)

    def ask(
        self, state: Progress[Tensor], count: int, oracle: Oracle, attacker: Attacker
    ) -> tuple[Tensor, Tensor]:
        images, again = next_images(state.source, count, oracle, attacker)
        if self.reuse == "warp" and again.any():
            images[again] = augment(images[again], "strong", attacker.rng)
        return query(oracle, images.to(attacker.device))

    def make_trainer(self, network: nn.Module) -> CloneTrainer:
        return CloneTrainer(network, _PUBLISHED_RECIPE if self.training == "paper" else FAST)

    def plan(self, oracle: Oracle) -> list[Round]:
        if self.training == "fast":
            return super().plan(oracle)
        steps = self.effort * _PUBLISHED_EPOCHS * oracle.budget / self.batch_size
        return [Round(oracle.budget, math.ceil(steps))]

    def train(self, state: NetworkProgress[Tensor], goal: int, total: int, rng: torch.Generator) -> None:
        if self.training == "fast":
            super().train(state, goal, total, rng)
            return
        for rows in batches(torch.ones(len(state.replay)), goal, self.batch_size, rng):
            state.student.learn(*state.replay[rows], state.student.steps / total, cross_entropy)
