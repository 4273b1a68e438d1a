"""MEGA, from "Model Stealing via Collaborative Generator-Substitute Networks" (Hong et al., 2202.00008)."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from cloneward.attacks.base import Attacker, Step, Work, even_parts, published
from cloneward.attacks.distil import Asked, Distillation, Progress, query
from cloneward.attacks.generative import GenerativeAttack, GenerativeRun
from cloneward.attacks.head import EXPLORATION, STEPS, steered_scenes
from cloneward.attacks.replay import BalancedSet, Replay, even_batches
from cloneward.attacks.trainer import CloneTrainer, class_balance_loss, cross_entropy, tempered_cross_entropy
from cloneward.data.images import batch_size_for
from cloneward.targets.oracle import Oracle
from cloneward_runtime.shape import ImageShape

_LARGEST_NOISE_SET = 50_000
_FOR_BACKBONES = {"train_generator", "steps", "exploration"}
"""The settings that apply to a clone on backbones. Any other asks for a network."""
_FOR_THE_CLONE = {"clone_optimiser", "clone_rate", "schedule"}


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
    presets = published(
        generator="mega",
        batch_size=256,
        clone_optimiser="rmsprop",
        clone_rate=1e-3,
        generator_optimiser="rmsprop",
        generator_rate=1e-5,
        schedule="drops-50-80",
        rounds=50,
        clone_epochs=5,
        generator_epochs=1,
        temperature=1,
        diversity=0,
        fresh_codes=False,
        keep_answers=False,
    )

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
        return math.ceil(left / (self.rounds or max(7, left / _LARGEST_NOISE_SET)))

    def start(self, oracle: Oracle, attacker: Attacker) -> "MegaRun | Progress[None]":
        start = _OnBackbones(mega=self).start if attacker.embedder else super().start
        return start(oracle, attacker)

    def run(self, state: Any, oracle: Oracle, attacker: Attacker) -> Iterator[Step]:
        run = _OnBackbones(mega=self).run if attacker.embedder else super().run
        return run(state, oracle, attacker)

    def memory_needed(self, shape: ImageShape, classes: int, budget: int) -> int:
        size = self.noise_set_size(budget)
        answers = Replay.bytes_needed(shape, classes, budget if self.keep_answers else size)
        return (1024 + 4 * classes) * size + answers


class _OnBackbones(Distillation[None]):
    """Each round sends G(Z) for fresh scenes Z, and fits the head again. The first rounds send Z as it is."""

    mega: Mega

    def ask(self, state: Progress[None], count: int, oracle: Oracle, attacker: Attacker) -> Asked:
        rows, mega = range(oracle.used, oracle.used + count), self.mega
        steps = mega.steps if mega.train_generator else 0
        return query(oracle, steered_scenes(rows, state.student, oracle, attacker, steps, mega.exploration))


class MegaRun(GenerativeRun[Mega], of=Mega):
    """A run of MEGA takes the four steps in the order of the paper's Algorithm 1."""

    def set_up(self) -> None:
        attack, oracle = self.attack, self.oracle
        self.size, self.chunk = attack.noise_set_size(oracle.budget), batch_size_for(oracle.shape)
        self.generator = self.trainer(generator := self.new_generator())
        generator.fix_statistics(generator.codes(self.chunk, self.rng))
        self.watched = generator.codes(32, self.rng)
        """Codes that never change, whose images show how far the generator has moved."""
        self.watched_images, self.totals = self.images(self.watched), dict[str, float]()
        tuned = attack.model_dump(include=_FOR_THE_CLONE, exclude_defaults=True)
        self.student = self.new_student() if tuned else CloneTrainer(self.attacker.new_clone(oracle))
        self.noise_set = BalancedSet(self.watched.new_zeros(self.size, generator.code_size + oracle.classes))
        """Each item is a code, followed by the answer that the search got for it."""
        self.replay = Replay(oracle, self.device, None if attack.keep_answers else self.size)
        self.searched = 0
        """The queries that went into choosing the noise set."""
        clone_share = 0.75 if attack.train_generator else 0.9
        self.shares = {"search": 0.05, "query": 0.1, "clone": clone_share, "generator": 0.15}

    @property
    def batch(self) -> int:
        """Its answers are kept, so larger batches do not leave it with fewer steps to afford."""
        return self.attack.batch_size or max(min(128, self.size // 40, self.chunk), super().batch)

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
            loss = cross_entropy(self.attack.temperature * self.student.predict(images), answers)
            measures = {"noise_set_loss": loss, "target_confidence": answers.amax(1)}
            if not fresh:
                measures["labels_changed"] = labels != self.noise_set.labels[rows]
            for name, values in measures.items():
                self.totals[name] = self.totals.get(name, 0) + float(values.sum())
            self.noise_set.labels[rows] = labels
            yield self._round_measures(count) if rows[-1] == count - 1 else None

    def _round_measures(self, queries: int) -> dict[str, float]:
        before, self.watched_images = self.watched_images, self.images(self.watched)
        means, self.totals = {name: total / queries for name, total in self.totals.items()}, {}
        return {**means, "image_movement": float((self.watched_images - before).square().mean().sqrt())}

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
