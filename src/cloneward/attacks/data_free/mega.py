"""MEGA, from "Model Stealing via Collaborative Generator-Substitute Networks" (Hong et al., 2202.00008)."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from cloneward.attacks.base import Attacker, Step
from cloneward.attacks.common.losses import class_balance_loss, cross_entropy, tempered_cross_entropy
from cloneward.attacks.common.replay import BalancedSet, Replay, even_batches
from cloneward.attacks.common.resume import Work, even_parts
from cloneward.attacks.common.steering import EXPLORATION, STEPS, is_ready, steer
from cloneward.attacks.common.trainer import CloneTrainer
from cloneward.attacks.distil import Distillation, Progress, query
from cloneward.attacks.generative import GenerativeAttack, GenerativeRun
from cloneward.data.images import batch_size_for
from cloneward.targets.oracle import Oracle
from cloneward_runtime.shape import ImageShape

_USUAL_ROUNDS = 7
_LARGEST_NOISE_SET = 50_000
_WATCHED_CODES = 32
_FOR_BACKBONES = {"train_generator", "steps", "exploration"}
"""The settings that apply to a clone on backbones. Any other asks for a network."""


class Mega(GenerativeAttack):
    """MEGA: a generator turns a class-balanced noise set into images that the clone is sure of.

    G is the generator, and Z is the noise set, whose members are called codes.

    1. Choose Z, by sending images from the untrained G until every class has equally many codes.
    2. Train the clone on the answers.
    3. Train G to lower -log max q, where q is the clone's prediction for a generated image.
    4. Send G(Z), and return to step 2.

    By default it does not run as published: it draws Z afresh for each round, keeps and softens all
    the answers, and adds class balance to G's loss. `preset=paper` does none of these.

    On a photo model the clone is a head on backbones, the codes are generated scenes, and G is a few
    gradient steps on each. Any setting but `train_generator`, `steps` and `exploration` turns that off.
    """

    name = "mega"
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "paper": {
            "generator": "mega",
            "batch_size": 256,
            "clone_optimiser": "rmsprop",
            "clone_rate": 1e-3,
            "generator_optimiser": "rmsprop",
            "generator_rate": 1e-5,
            "schedule": "drops-50-80",
            "rounds": 50,
            "clone_epochs": 5,
            "generator_epochs": 1,
            "temperature": 1,
            "diversity": 0,
            "fresh_codes": False,
            "keep_answers": False,
        }
    }

    rounds: int | None = Field(None, ge=1)
    """The noise set is sized for this many rounds after a full search: by default 7, more above 500k."""
    search_share: float = Field(0.3, ge=0, le=0.9)
    """The most of the budget that the search for a balanced noise set may take."""
    clone_epochs: float | None = Field(None, gt=0)
    """The clone's training in a round, in passes over the noise set. By default, more at small budgets."""
    temperature: float = Field(4, ge=1)
    """Softens the answers, so that the clone reads small probabilities. 1 is the paper's cross entropy."""
    generator_epochs: float = Field(0.5, gt=0)
    """The generator's training in a round, in passes over the noise set."""
    generator_rate: float = Field(3e-4, gt=0, le=1)
    """The generator's learning rate."""
    diversity: float = Field(3, ge=0)
    """The weight of class balance in the generator's loss. At the paper's 0, the images grow alike."""
    train_generator: bool = True
    """False is the ablation: the generator stays as it was made."""
    fresh_codes: bool = True
    """Draw a new noise set for every round. The paper keeps one throughout."""
    keep_answers: bool = True
    """Train on all answers so far, the search's too, and not on the latest round's alone."""
    steps: int = Field(STEPS, ge=1, le=100)
    """On backbones, the generator's gradient steps on each scene."""
    exploration: float = Field(EXPLORATION, ge=0, le=100)
    """On backbones, how far those steps stray at random from the direction of their class."""

    def takes_backbones(self, named: bool) -> bool:
        return self.model_dump(exclude_defaults=True).keys() <= _FOR_BACKBONES

    def noise_set_size(self, budget: int) -> int:
        left = budget - int(self.search_share * budget)
        return math.ceil(left / (self.rounds or max(_USUAL_ROUNDS, left / _LARGEST_NOISE_SET)))

    def batch(self, oracle: Oracle) -> int:
        """Its answers are kept, so larger batches do not leave it with fewer steps to afford."""
        scaled = min(128, self.noise_set_size(oracle.budget) // 40, batch_size_for(oracle.shape))
        return self.batch_size or max(scaled, super().batch(oracle))

    def start(self, oracle: Oracle, attacker: Attacker) -> "MegaRun | Progress[None]":
        if attacker.embedder:
            return _OnBackbones(mega=self).start(oracle, attacker)
        return MegaRun(self, oracle, attacker)

    def run(self, state: Any, oracle: Oracle, attacker: Attacker) -> Iterator[Step]:
        if attacker.embedder:
            return _OnBackbones(mega=self).run(state, oracle, attacker)
        return super().run(state, oracle, attacker)

    def memory_needed(self, shape: ImageShape, classes: int, budget: int) -> int:
        size = self.noise_set_size(budget)
        answers = Replay.bytes_needed(shape, classes, budget if self.keep_answers else size)
        return (1024 + 4 * classes) * size + answers


class _OnBackbones(Distillation[None]):
    """Each round sends G(Z) for fresh scenes Z, and fits the head again. The first rounds send Z as it is."""

    mega: Mega

    def ask(
        self, state: Progress[None], count: int, oracle: Oracle, attacker: Attacker
    ) -> tuple[Tensor, Tensor]:
        scenes = attacker.scenes.take(range(oracle.used, oracle.used + count), oracle.shape)
        images = scenes.to(attacker.device)
        if self.mega.train_generator and attacker.may_steer() and is_ready(state.student, oracle.budget):
            images = steer(images, state.student, attacker.rng, self.mega.steps, self.mega.exploration)
        return query(oracle, images)


class MegaRun(GenerativeRun[Mega]):
    """A run of MEGA takes the four steps in the order of the paper's Algorithm 1."""

    def __init__(self, attack: Mega, oracle: Oracle, attacker: Attacker) -> None:
        super().__init__(attack, oracle, attacker)
        self.size, self.chunk = attack.noise_set_size(oracle.budget), batch_size_for(oracle.shape)
        self.generator = self.trainer(generator := self.new_generator())
        generator.fix_statistics(generator.codes(self.chunk, self.rng))
        watched = generator.codes(_WATCHED_CODES, self.rng)
        self.trace = _RoundTrace(watched, self.images(watched))
        tuned = {"clone_optimiser", "clone_rate", "schedule"} & attack.model_dump(
            exclude_defaults=True
        ).keys()
        self.student = self.new_student() if tuned else CloneTrainer(attacker.new_clone(oracle))
        self.noise_set = BalancedSet.over(watched.new_zeros(self.size, generator.code_size + oracle.classes))
        """Each item is a code, followed by the answer that the search got for it."""
        self.replay = Replay(oracle, self.device, None if attack.keep_answers else self.size)
        self.searched = 0
        """The queries that went into choosing the noise set."""
        self.shares = {"search": 0.05, "query": 0.1, "clone": 0.75, "generator": 0.15}
        if not attack.train_generator:
            self.shares = {**self.shares, "clone": 0.9}

    def algorithm(self) -> Work:
        yield from self.choose_noise_set()
        left = self.oracle.budget - self.searched
        queries = [min(self.size, left - sent) for sent in range(0, left, self.size)]
        for t in self.rounds(len(queries) + 1):
            yield from self.train_clone()
            if t < len(queries):
                yield from self.train_generator()
                yield from self.query(queries[t])

    def choose_noise_set(self) -> Work:
        """Try codes until the target puts equally many in each class, or the search's share is spent."""
        tries = max(self.size, int(self.attack.search_share * self.oracle.budget))
        for rows in self.batches("search", tries, self.chunk):
            if self.noise_set.is_even(self.oracle.classes):
                continue
            codes = self.generator.network.codes(len(rows), self.rng)
            _, answers = self._ask(codes)
            self.noise_set.offer(torch.cat([codes, answers], 1), answers.argmax(1))
            self.searched = self.oracle.used
            yield None
        if not self.attack.keep_answers and self.once():  # the clone first learns from Z alone
            for rows in even_parts(self.size, self.chunk):
                answers = self.noise_set.items[rows, -self.oracle.classes :]
                self.replay.add(self.images(self.codes[rows]), answers)

    def train_clone(self) -> Work:
        """Lower the clone's cross entropy on the answers, in batches in which the classes are even."""
        epochs = self.attack.clone_epochs or min(10.0, max(1.5, 1250 / self.oracle.budget**0.5))
        tempered = partial(tempered_cross_entropy, temperature=self.attack.temperature)
        loss = tempered if self.attack.temperature > 1 else cross_entropy
        batches = even_batches(self.replay.answers.argmax(1), self.batch, self.rng)
        for _ in self.steps("clone", math.ceil(epochs * self.size / self.batch)):
            self.student.learn(*self.replay[next(batches)], self.done, loss)
            yield None

    def train_generator(self) -> Work:
        """Make the clone surer of G(Z). This costs no query."""
        if not self.attack.train_generator:
            return
        for _ in self.steps("generator", math.ceil(self.attack.generator_epochs * self.size / self.batch)):
            rows = torch.randint(self.size, (self.batch,), generator=self.rng)
            logits = self.student.logits(self.generator.forward(self.codes[rows]))
            imbalance = class_balance_loss(logits.softmax(1))
            self.generator.step(confidence_loss(logits) + self.attack.diversity * imbalance, self.done)
            yield None
        if self.once():
            self.generator.network.fix_statistics(self.codes[: self.chunk])

    def query(self, count: int) -> Work:
        """Send G(Z). Before the clone trains on the answers, its loss on them is Theorem 1's f."""
        fresh = self.attack.fresh_codes
        if not (fresh or self.attack.train_generator):  # the search has paid for these very images
            return
        for rows in self.batches("query", count, self.chunk):
            if fresh:
                self.codes[rows] = self.generator.network.codes(len(rows), self.rng)
            images, answers = self._ask(self.codes[rows])
            labels = answers.argmax(1).cpu()
            changes = {} if fresh else {"labels_changed": labels != self.noise_set.labels[rows]}
            loss = cross_entropy(self.attack.temperature * self.student.predict(images), answers)
            self.trace.add(noise_set_loss=loss, target_confidence=answers.amax(1), **changes)
            self.noise_set.labels[rows] = labels
            yield self.trace.finish(self.images(self.trace.codes), count) if rows[-1] == count - 1 else None

    @property
    def codes(self) -> Tensor:
        return self.noise_set.items[:, : self.generator.network.code_size]

    @torch.no_grad()
    def images(self, codes: Tensor) -> Tensor:
        return self.generator.network(codes)

    def _ask(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        images = self.images(codes)
        answers = self.oracle.query(images)
        self.replay.add(images, answers)
        return images, answers


def confidence_loss(logits: Tensor) -> Tensor:
    """Return -log max q for each row of logits, which is what MEGA's generator lowers."""
    return -logits.log_softmax(1).amax(1)


@dataclass
class _RoundTrace:
    """What a round changed: in the answers so far, and in the images of a few codes that never change."""

    codes: Tensor
    images: Tensor
    totals: dict[str, float] = field(default_factory=dict)

    def add(self, **values: Tensor) -> None:
        self.totals = {name: self.totals.get(name, 0) + float(value.sum()) for name, value in values.items()}

    def finish(self, images: Tensor, queries: int) -> dict[str, float]:
        before, self.images = self.images, images
        means, self.totals = {name: total / queries for name, total in self.totals.items()}, {}
        return {**means, "image_movement": float((images - before).square().mean().sqrt())}
