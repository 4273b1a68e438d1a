"""DisGUIDE (Rosenthal, Enouen, Pham and Tan, AAAI 2023)."""

import math
from collections.abc import Mapping
from itertools import product
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from cloneward.attacks.base import Attacker
from cloneward.attacks.common.losses import class_balance_loss, distillation_loss
from cloneward.attacks.common.replay import Replay
from cloneward.attacks.common.resume import Work
from cloneward.attacks.generative import GenerativeAttack, GenerativeRun
from cloneward.targets.oracle import Oracle
from cloneward_runtime.shape import ImageShape

_REPLAY_SIZE = 1_000_000
_ONE_GREY_IN = 8


class Disguide(GenerativeAttack):
    """DisGUIDE: a generator seeks images on which two clones disagree, which costs no queries."""

    name = "disguide"
    long_run_optimiser = "muon"
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "paper": {
            "generator": "dfme",
            "batch_size": 256,
            "clone_optimiser": "sgd",
            "clone_rate": 0.03,
            "generator_rate": 1e-4,
            "schedule": "drops-40-80",
            "clone_steps": 1,
            "replay_steps": 3,
        }
    }

    diversity: float | None = Field(None, ge=0)
    """The weight of class balance in the generator's loss: by default 0.2 for 10 classes, 0.04 for 100."""
    clone_steps: int = Field(3, ge=1)
    """New batches for every generator step."""
    replay_steps: int | None = Field(None, ge=0)
    """Steps on old answers for every generator step: by default 6 at small budgets, falling to 1."""

    def start(self, oracle: Oracle, attacker: Attacker) -> "DisguideRun":
        return DisguideRun(self, oracle, attacker)

    def memory_needed(self, shape: ImageShape, classes: int, budget: int) -> int:
        return Replay.bytes_needed(shape, classes, min(budget, _REPLAY_SIZE))


class DisguideRun(GenerativeRun[Disguide]):
    """A run of DisGUIDE trains two clones on the same answers. The first is its result."""

    def __init__(self, attack: Disguide, oracle: Oracle, attacker: Attacker) -> None:
        super().__init__(attack, oracle, attacker)
        self.student, self.rival = self.new_student(), self.new_student()
        self.generator = self.trainer(self.new_generator())
        self.replay = Replay(oracle, self.device, _REPLAY_SIZE)

    def algorithm(self) -> Work:
        oracle, generator = self.oracle, self.generator.network
        scaled = min(6, max(1, 30_000 // oracle.budget))
        replay_steps = scaled if self.attack.replay_steps is None else self.attack.replay_steps
        while oracle.remaining:
            images = _some_grey(generator(generator.codes(self.batch, self.rng)))
            self.generator.step(self.generator_loss(images), self.done)

            batches: list[tuple[Tensor, Tensor]] = []
            while len(batches) < self.attack.clone_steps and oracle.remaining:
                images = _some_grey(generator.sample(min(self.batch, oracle.remaining), self.rng))
                batches.append((images, oracle.query(images)))
                self.replay.add(*batches[-1])
            batches += [self.replay.sample(self.batch, self.rng) for _ in range(replay_steps)]
            for batch, student in product(batches, (self.student, self.rival)):
                student.learn(*batch, self.done, distillation_loss)
            yield None

    def generator_loss(self, images: Tensor) -> Tensor:
        first, second = (student.logits(images).softmax(1) for student in (self.student, self.rival))
        # The standard deviation of two values, in a form whose gradient is finite where they agree.
        disagreement = (first - second).abs().mean() / math.sqrt(2)
        scaled = 0.2 * 0.2 ** math.log10(self.oracle.classes / 10)
        weight = scaled if self.attack.diversity is None else self.attack.diversity
        return weight * class_balance_loss((first + second) / 2) - disagreement


def _some_grey(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    count = len(images) // _ONE_GREY_IN
    return torch.cat([images[:count].mean(1, keepdim=True).expand_as(images[:count]), images[count:]])
