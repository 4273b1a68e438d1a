"""Query, then train on every answer so far: the loop of all attacks that draw from a pool of images."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, TypeVar, cast

import torch
from pydantic import Field
from torch import Generator, Tensor

from cloneward.attacks.base import Attack, Attacker, Step
from cloneward.attacks.head import HeadTrainer
from cloneward.attacks.replay import EVERY_ANSWER, Replay
from cloneward.attacks.trainer import CloneTrainer
from cloneward.data.images import batch_size_for
from cloneward.models.backbones import EMBEDDING_CHUNK
from cloneward.models.training.trainer import Recipe
from cloneward.randomness import seeded
from cloneward.targets.oracle import Oracle, abstained
from cloneward.transforms.augmentations import augment
from cloneward_runtime.shape import ImageShape

Source = TypeVar("Source")
Asked = tuple[Tensor, Tensor]
"""Images, and the answers to them."""

_LONGEST_ROUND = 50_000


class Round(NamedTuple):
    """A round ends when the run has sent this many queries and taken this many training steps."""

    queries: int
    steps: int


def plan_rounds(queries: int, steps: int, longest: int = _LONGEST_ROUND, first: int = 200) -> list[Round]:
    """Plan rounds that grow by half each time, so that the curve has points at every scale."""
    ends = [queries]
    while (earlier := max(round(ends[-1] / 1.5), ends[-1] - longest)) >= first:
        ends.append(earlier)
    return [Round(end, math.ceil(steps * end / queries)) for end in reversed(ends)]


@dataclass
class Progress(Generic[Source]):
    """This is the state of a `Distillation`, which `ask` receives."""

    source: Source
    """Whatever the subclass keeps between rounds."""
    student: CloneTrainer | HeadTrainer
    replay: Replay | HeadTrainer
    """A head's trainer keeps its own answers, so it stands in both places."""


class Distillation(Attack, Generic[Source]):
    """A distillation sends the images that its subclass chooses, and trains the clone on every answer."""

    effort: float = Field(1, gt=0, le=1000)
    """Multiplies the number of training steps. The queries stay the same."""
    batch_size: int = Field(64, ge=2, le=4096)
    """Images in a training step."""

    replay_size = EVERY_ANSWER
    for_backbones: ClassVar[bool] = False
    """Whether it trains a head on backbones when it meets a photo model, without being told to."""
    usual_effort: ClassVar[float] = 1
    """What an `effort` of 1 means for this attack."""

    def takes_backbones(self, named: bool) -> bool:
        return named or self.for_backbones

    def open(self, oracle: Oracle, attacker: Attacker) -> Source:
        """Return the subclass's own state, if it has any. It may be anything that `snapshot` can follow."""
        return cast(Source, None)

    @abstractmethod
    def ask(self, state: Progress[Source], count: int, oracle: Oracle, attacker: Attacker) -> Asked:
        """Spend `count` queries, and give the images and answers to keep: all of them, or fewer."""

    def measures(self, state: Progress[Source]) -> Mapping[str, float]:
        return {}

    def recipe(self) -> Recipe | None:
        """Return the recipe for a clone that is a network, or None for the fast one."""
        return None

    def plan(self, oracle: Oracle) -> list[Round]:
        """A small budget is gone over many times, and a large one a few: more for photographs."""
        passes = max(6.5 * (10_000 / oracle.budget) ** 0.4, 2 if oracle.shape.is_small_grayscale else 5)
        steps = self.effort * self.usual_effort * passes * oracle.budget / self.batch_size
        kept = Replay.capacity(oracle.shape, oracle.classes, _LONGEST_ROUND)
        return plan_rounds(oracle.budget, math.ceil(steps), longest=kept)

    def start(self, oracle: Oracle, attacker: Attacker) -> Progress[Source]:
        source = self.open(oracle, attacker)
        if attacker.embedder:
            real = attacker.images if self.knowledge in ("few-images", "field-images") else None
            head = HeadTrainer(attacker.embedder, oracle.classes, attacker.device, real, attacker.robust)
            return Progress(source, head, head)
        student = CloneTrainer(attacker.new_clone(oracle), self.recipe())
        return Progress(source, student, Replay(oracle, attacker.device))

    def run(self, state: Progress[Source], oracle: Oracle, attacker: Attacker) -> Iterator[Step]:
        if attacker.embedder:  # a head learns from far fewer answers than a network does
            rounds, chunk = plan_rounds(oracle.budget, oracle.budget, first=30), EMBEDDING_CHUNK
        else:
            rounds, chunk = self.plan(oracle), 2 * batch_size_for(oracle.shape, attacker.device)
        total = rounds[-1].steps
        for goal in [goal for goal in rounds if goal.queries > oracle.used]:
            while count := min(chunk, goal.queries - oracle.used):
                images, answers = self.ask(state, count, oracle, attacker)
                if (answered := ~abstained(answers)).any():  # an abstention teaches nothing
                    state.replay.add(images[answered], answers[answered])
            if isinstance(state.student, HeadTrainer):
                state.student.train()
            elif len(state.replay):
                with seeded(attacker.rng):  # for dropout
                    self.train(state.student, cast(Replay, state.replay), goal.steps, total, attacker.rng)
            yield Step(state.student.clone, goal.steps / total, self.measures(state))

    def train(self, student: CloneTrainer, replay: Replay, goal: int, total: int, rng: Generator) -> None:
        """Bring the student to `goal` of the run's `total` steps."""
        labels_only = bool((replay.answers.amax(1) == 1).all())
        for rows in batches(row_weights(replay.answers), goal - student.steps, self.batch_size, rng):
            images, answers = replay[rows]
            # A label holds for an image's neighbours too. Exact probabilities do not.
            if labels_only or not ImageShape(*images.shape[1:]).is_small_grayscale:
                images = augment(images, "slight", rng)
            student.learn(images, answers, student.steps / total)


class InOrder(Distillation[Tensor]):
    """This sends the thief's images in a random order, and goes round again with whatever `vary` makes."""

    def open(self, oracle: Oracle, attacker: Attacker) -> Tensor:
        return torch.randperm(len(attacker.own_images), generator=attacker.rng)

    def ask(self, state: Progress[Tensor], count: int, oracle: Oracle, attacker: Attacker) -> Asked:
        order, positions = state.source, oracle.used + torch.arange(count)
        images = attacker.own_images.floats(order[positions % len(order)])
        if (again := positions >= len(order)).any():
            images[again] = self.vary(images[again], attacker)
        return query(oracle, images.to(attacker.device))

    def vary(self, images: Tensor, attacker: Attacker) -> Tensor:
        return images


def query(oracle: Oracle, images: Tensor) -> Asked:
    """Ask about the images as the replay will keep them, at 8 bits, so that each answer fits its image."""
    images = images.clamp(0, 1).mul_(255).round_().div_(255)
    return images, oracle.query(images)


def row_weights(answers: Tensor) -> Tensor:
    """Return how often to train on each answer. Those of rare classes come more often."""
    return answers @ (answers.mean(0) + 0.02 / answers.shape[1]).rsqrt()


def batches(weights: Tensor, steps: int, size: int, rng: Generator) -> Iterator[Tensor]:
    """Yield shuffled batches of row numbers, each row as often as its weight earns it, to within one."""
    edges = weights.cpu().double().cumsum(0)
    for first in range(0, steps, 10_000):
        count = size * min(10_000, steps - first)
        marks = torch.randperm(count, generator=rng).double() + torch.rand((), generator=rng)
        rows = torch.searchsorted(edges, marks / count * edges[-1], right=True)
        yield from rows.clamp_max(len(edges) - 1).split(size)
