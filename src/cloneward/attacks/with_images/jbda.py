"""Jacobian-based dataset augmentation (Papernot et al., AsiaCCS 2017; top-3: Orekondy et al., ICLR 2020)."""

import math
from itertools import pairwise
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from cloneward.attacks.base import StagedAttack, StagedRun, Work, published
from cloneward.attacks.distil import query
from cloneward.attacks.replay import EVERY_ANSWER, Replay
from cloneward.attacks.trainer import CloneTrainer
from cloneward.data.images import batch_size_for

_TOP_STEPS = 8


class Jbda(StagedAttack):
    """JBDA: a few real images, multiplied by steps along the clone's own gradient."""

    name = "jbda"
    knowledge = "few-images"
    replay_size = EVERY_ANSWER
    presets = published(step=0.1, period=3)

    variant: Literal["original", "top3"] = "original"
    """`original` makes one image of each; `top3` makes three, towards the likeliest other classes."""
    step: float = Field(0.1, gt=0, le=1)
    """The most that a pixel changes in a round."""
    period: int = Field(3, ge=1)
    """The original's step changes its sign after this many rounds."""
    effort: float = Field(1, gt=0, le=1000)
    """Multiplies the number of training steps. The queries stay the same."""

    def augment(self, clone: nn.Module, images: Tensor, labels: Tensor, ranks: Tensor, round_: int) -> Tensor:
        """Make a new image from each. For `top3`, `ranks` says which of the other classes it heads for."""
        if self.variant == "original":
            sign = (-1) ** (round_ // self.period)
            return (images + sign * self.step * _jacobian_sign(clone, images, labels)).clamp(0, 1)
        with torch.no_grad():
            others = clone(images).scatter(1, labels[:, None], -math.inf).argsort(1, descending=True)
        goals = others.gather(1, ranks.to(images.device)[:, None])[:, 0]
        for _ in range(_TOP_STEPS):
            images = (images + self.step / _TOP_STEPS * _jacobian_sign(clone, images, goals)).clamp(0, 1)
        return images


class JbdaRun(StagedRun[Jbda], of=Jbda):
    """A run of JBDA sends the real images, and then multiplies its set in each round."""

    def set_up(self) -> None:
        self.student = CloneTrainer(self.attacker.new_clone(self.oracle))
        self.replay, self.shares = Replay(self.oracle, self.device), {"ask": 0.2, "train": 0.8}

    def algorithm(self) -> Work:
        attack, oracle, known = self.attack, self.oracle, self.attacker.own_images
        sizes = [0, min(len(known), oracle.budget)]
        children = min(3, oracle.classes - 1) if attack.variant == "top3" else 1
        while sizes[-1] < oracle.budget:
            sizes.append(min(sizes[-1] * (1 + children), oracle.budget))
        total = math.ceil(attack.effort * 8 * oracle.budget**0.5)
        trained = [math.ceil(total * (size / oracle.budget) ** 0.5) for size in sizes]
        steps = [after - before for before, after in pairwise(trained)]

        for t in self.rounds(len(steps), weights=steps):
            for new in self.batches("ask", sizes[t + 1] - sizes[t], batch_size_for(oracle.shape)):
                if t == 0:
                    images = known.floats(new).to(self.device)
                else:
                    parents, answers = self.replay[new // children % len(self.replay)]
                    labels, ranks = answers.argmax(1), new % children
                    images = attack.augment(self.student.clone, parents, labels, ranks, t - 1)
                self.replay.add(*query(oracle, images))
                yield None
            for _ in self.steps("train", steps[t]):
                self.student.learn(*self.replay.sample(64, self.rng), self.student.steps / total)
                yield None


def _jacobian_sign(clone: nn.Module, images: Tensor, classes: Tensor) -> Tensor:
    """The sign of the Jacobian's row for each image's class."""
    images = images.detach().requires_grad_()
    return torch.autograd.grad(clone(images).gather(1, classes[:, None]).sum(), images)[0].sign()
