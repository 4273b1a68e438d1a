"""Knockoff Nets with random selection (Orekondy, Schiele and Fritz, CVPR 2019)."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from cloneward.attacks.base import Attacker
from cloneward.attacks.common.losses import cross_entropy
from cloneward.attacks.common.replay import Replay
from cloneward.attacks.common.trainer import CloneTrainer
from cloneward.attacks.distil import Distillation, Progress, Round, batches, own_images, query
from cloneward.targets.oracle import Oracle
from cloneward.transforms.augmentations import flip, gain_gamma_jitter, warp

_PUBLISHED_EPOCHS = 100


class PublishedTrainer(CloneTrainer):
    """The authors' SGD, whose rate falls tenfold after 60 of the 100 epochs."""

    averaged_share = 0

    def optimisers(self, network: nn.Module) -> list[torch.optim.Optimizer]:
        return [torch.optim.SGD(network.parameters(), 0.01, momentum=0.5)]

    def pace(self, progress: float) -> float:
        return 1 if progress < 0.6 else 0.1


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
        order, rng = state.source, attacker.rng
        positions = oracle.used + torch.arange(count)
        images = own_images(attacker).floats(order[positions % len(order)])
        if self.reuse == "warp" and (again := positions >= len(order)).any():
            images[again] = gain_gamma_jitter(
                warp(flip(images[again], rng), rng, degrees=30, zoom=0.25, bend=0.05), rng
            )
        return query(oracle, images.to(attacker.device))

    def enrol(self, network: nn.Module) -> CloneTrainer:
        return PublishedTrainer(network) if self.training == "paper" else CloneTrainer(network)

    def plan(self, oracle: Oracle) -> list[Round]:
        if self.training == "fast":
            return super().plan(oracle)
        steps = self.effort * _PUBLISHED_EPOCHS * oracle.budget / self.batch_size
        return [Round(oracle.budget, math.ceil(steps))]

    def train(self, state: Progress[Tensor], goal: int, total: int, rng: torch.Generator) -> None:
        if self.training == "fast":
            super().train(state, goal, total, rng)
            return
        student, replay = state.student, state.replay
        assert isinstance(student, CloneTrainer) and isinstance(replay, Replay)
        for rows in batches(torch.ones(len(replay)), goal, self.batch_size, rng):
            student.learn(*replay[rows], student.steps / total, loss=cross_entropy)
