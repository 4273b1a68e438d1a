"""Query, then train on every answer so far: the loop of all attacks that draw from a pool of images.

A subclass says what to `ask`. It may also say which answers to trust, with `weights`.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from pydantic import Field
from torch import Tensor

from cloneward.attacks.base import Attack, Attacker, Step
from cloneward.attacks.replay import Replay
from cloneward.attacks.student import Student
from cloneward.data.images import batch_size_for
from cloneward.shape import ImageShape
from cloneward.targets.oracle import Oracle

Source = TypeVar("Source")

_FIRST_ROUND = 200
_GROWTH = 1.5
_LONGEST_ROUND = 50_000


class Round(NamedTuple):
    """Where a run stands at the end of a round."""

    queries: int
    steps: int


def plan_rounds(budget: int, steps: int, longest: int = _LONGEST_ROUND) -> list[Round]:
    """Rounds that grow by half each time, so that the curve has points at every scale."""
    ends = [budget]
    while (earlier := max(round(ends[-1] / _GROWTH), ends[-1] - longest)) >= _FIRST_ROUND:
        ends.append(earlier)
    return [Round(end, math.ceil(steps * end / budget)) for end in reversed(ends)]


@dataclass
class Progress(Generic[Source]):
    source: Source
    """Whatever the subclass keeps between rounds."""
    student: Student
    replay: Replay


class Distillation(Attack, Generic[Source]):
    """The settings and the loop that pool-style attacks share."""

    effort: float = Field(1, gt=0, le=1000)
    """Multiplies the number of training steps. The queries stay the same."""
    batch_size: int = Field(64, ge=2, le=4096)
    """Images in a training step."""

    @abstractmethod
    def open(self, oracle: Oracle, attacker: Attacker) -> Source:
        """The subclass's own state: None, or anything that `state.snapshot` can follow."""

    @abstractmethod
    def ask(
        self, state: Progress[Source], count: int, oracle: Oracle, attacker: Attacker
    ) -> tuple[Tensor, Tensor]:
        """Spend `count` queries, and give the images and answers to keep: all of them, or fewer."""

    def weights(self, state: Progress[Source], oracle: Oracle, attacker: Attacker) -> Tensor | None:
        """How often to train on each row of the replay in this round, relative to the others."""
        return None

    def measures(self, state: Progress[Source]) -> Mapping[str, float]:
        return {}

    def queries(self, oracle: Oracle, attacker: Attacker) -> int:
        """How much of the budget there is a use for."""
        return oracle.budget

    def steps(self, queries: int, oracle: Oracle) -> int:
        """Training steps in the whole run."""
        return math.ceil(self.effort * 640 * queries**0.5 / self.batch_size * 1.2)

    def start(self, oracle: Oracle, attacker: Attacker) -> Progress[Source]:
        source = self.open(oracle, attacker)
        return Progress(source, Student(attacker.new_clone(oracle)), Replay(oracle, attacker.device))

    def run(self, state: Progress[Source], oracle: Oracle, attacker: Attacker) -> Iterator[Step]:
        budget = self.queries(oracle, attacker)
        steps = self.steps(budget, oracle)
        chunk = 4 * batch_size_for(oracle.shape)
        for goal in plan_rounds(budget, steps):
            if goal.queries <= oracle.used:
                continue
            while wanted := min(chunk, goal.queries - oracle.used):
                state.replay.add(*self.ask(state, wanted, oracle, attacker))
            weights = self.weights(state, oracle, attacker)
            while state.student.steps < goal.steps and len(state.replay):
                if weights is None:
                    batch = state.replay.sample(self.batch_size, attacker.rng)
                else:
                    rows = torch.multinomial(
                        weights.cpu() + 1e-12, self.batch_size, True, generator=attacker.rng
                    )
                    batch = state.replay[rows]
                state.student.learn(*batch, state.student.steps / steps)
            yield Step(state.student.clone, goal.queries / budget, self.measures(state))

    def memory_needed(self, shape: ImageShape, classes: int, budget: int) -> int:
        return Replay.bytes_needed(shape, classes, budget)


def query(oracle: Oracle, images: Tensor) -> tuple[Tensor, Tensor]:
    """Ask about the images as the replay will keep them, at 8 bits, so that each answer fits its image."""
    images = images.clamp(0, 1).mul_(255).round_().div_(255)
    return images, oracle.query(images)
