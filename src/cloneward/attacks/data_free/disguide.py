"""DisGUIDE (Rosenthal, Enouen, Pham and Tan, AAAI 2023)."""

import math
from itertools import product

import torch
from pydantic import Field
from torch import Tensor

from cloneward.attacks.base import Work, published
from cloneward.attacks.generative import GenerativeAttack, GenerativeRun
from cloneward.attacks.replay import Replay
from cloneward.attacks.trainer import class_balance_loss, distillation_loss


class Disguide(GenerativeAttack):
    """DisGUIDE: a generator seeks images on which two clones disagree, which costs no queries."""

    name = "disguide"
    replay_size = 1_000_000
    long_run_optimiser = "muon"
    presets = published(
        generator="dfme",
        batch_size=256,
        clone_optimiser="sgd",
        clone_rate=0.03,
        generator_rate=1e-4,
        schedule="drops-40-80",
        clone_steps=1,
        replay_steps=3,
    )

    diversity: float | None = Field(None, ge=0)
    """The weight of class balance in the generator's loss: by default 0.2 for 10 classes, 0.04 for 100."""
    clone_steps: int = Field(3, ge=1)
    """New batches for every generator step."""
    replay_steps: int | None = Field(None, ge=0)
    """Steps on old answers for every generator step: by default 6 at small budgets, falling to 1."""


class DisguideRun(GenerativeRun[Disguide], of=Disguide):
    """A run of DisGUIDE trains two clones on the same answers. The first is its result."""

    def set_up(self) -> None:
        self.student, self.rival = self.new_student(), self.new_student()
        self.generator = self.trainer(self.new_generator())
        self.replay = Replay(self.oracle, self.device, self.attack.replay_size)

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
    """Turn an eighth of a colour batch grey."""
    count = len(images) // 8 if images.shape[1] > 1 else 0
    return torch.cat([images[:count].mean(1, keepdim=True).expand_as(images[:count]), images[count:]])
