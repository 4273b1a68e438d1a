"""MEGA (Hong, Huang and Chen, arXiv 2202.00008)."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from cloneward.attacks.base import Attacker, Step
from cloneward.attacks.common.class_balance import BalancedSet, even_batches
from cloneward.attacks.common.generators import ImageGenerator
from cloneward.attacks.common.losses import confidence_loss, cross_entropy
from cloneward.attacks.common.replay import Replay
from cloneward.attacks.common.stage_tracker import StageTracker, even_slices
from cloneward.attacks.common.trainer import CloneTrainer, NetworkTrainer
from cloneward.attacks.generative import GenerativeAttack
from cloneward.data.images import batch_size_for
from cloneward.shape import ImageShape
from cloneward.targets.oracle import Oracle

_USUAL_ROUNDS = 7
_LARGEST_NOISE_SET = 50_000
_SEARCH_WORK = 0.05

Work = Iterator[Mapping[str, float]]
"""Yields after every step, with measures where there are new ones."""


@dataclass
class MegaState:
    clone: CloneTrainer
    generator: NetworkTrainer[ImageGenerator]
    noise_set: BalancedSet
    replay: Replay
    stages: StageTracker
    searched: int = 0
    """The queries that went into choosing the noise set."""
    loss: float = 0.0
    """The clone's cross entropy, summed over this round's answers so far."""


class Mega(GenerativeAttack):
    """MEGA: a generator turns a fixed, class-balanced noise set into images the clone is sure of."""

    name = "mega"
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "paper": {
            "generator": "mega",
            "batch_size": 256,
            "clone_optimiser": "rmsprop",
            "clone_rate": 1e-3,
            "generator_optimiser": "rmsprop",
            "generator_rate": 1e-5,
            "schedule": "drops-40-80",
            "generator_epochs": 1,
            "keep_answers": False,
        }
    }

    rounds: int | None = Field(None, ge=1)
    """The noise set is sized for this many rounds after a full search: by default 7, more above 500k."""
    search_share: float = Field(0.3, ge=0, le=0.9)
    """The most of the budget that the search for a balanced noise set may take."""
    clone_epochs: float | None = Field(None, gt=0)
    """The clone's training in a round, in passes over the noise set. By default, more at small budgets."""
    generator_epochs: float = Field(0.5, gt=0)
    """The generator's training in a round, in passes over the noise set."""
    generator_rate: float = Field(3e-4, gt=0, le=1)
    """The generator's learning rate."""
    train_generator: bool = True
    """False is the ablation: the generator stays as it was made, and every round asks the same images."""
    keep_answers: bool = True
    """Train on all answers so far, the search's too, and not on the latest round's alone."""

    def noise_set_size(self, budget: int) -> int:
        left = budget - int(self.search_share * budget)
        return math.ceil(left / (self.rounds or max(_USUAL_ROUNDS, left / _LARGEST_NOISE_SET)))

    def start(self, oracle: Oracle, attacker: Attacker) -> MegaState:
        size, generator = self.noise_set_size(oracle.budget), self.new_generator(oracle, attacker)
        generator.network.fix_statistics(generator.network.codes(batch_size_for(oracle.shape), attacker.rng))
        return MegaState(
            self.new_clone(oracle, attacker),
            generator,
            BalancedSet.over(generator.network.codes(size, attacker.rng)),
            Replay(oracle, attacker.device, None if self.keep_answers else size),
            StageTracker(oracle),
        )

    def run(self, state: MegaState, oracle: Oracle, attacker: Attacker) -> Iterator[Step]:
        for measures in self._algorithm(state, oracle, attacker):
            if state.stages.should_yield() or measures:
                yield Step(state.clone.network, state.stages.done, measures)
        yield Step(state.clone.network, 1.0)

    def _algorithm(self, state: MegaState, oracle: Oracle, attacker: Attacker) -> Work:
        yield from self._search(state, oracle, attacker)
        size, left = len(state.noise_set.items), oracle.budget - state.searched
        rounds = math.ceil(left / size)
        share = (1 - _SEARCH_WORK) / rounds
        generator_share = 0.15 * share * self.train_generator
        for t in range(rounds):
            codes = state.noise_set.items[: left - t * size]
            yield from self._query_codes(state, f"ask {t}", codes, 0.1 * share, oracle)
            yield from self._train_clone(state, f"clone {t}", 0.9 * share - generator_share, oracle, attacker)
            if self.train_generator and t < rounds - 1:
                yield from self._train_generator(state, f"generator {t}", generator_share, oracle, attacker)

    def _search(self, state: MegaState, oracle: Oracle, attacker: Attacker) -> Work:
        """Try codes until the target puts equally many in each class, or the search's share is spent."""
        generator = state.generator.network
        draws = even_slices(int(self.search_share * oracle.budget), batch_size_for(oracle.shape))
        for step in state.stages.steps("search", len(draws), _SEARCH_WORK):
            if state.noise_set.is_even(oracle.classes):
                continue
            codes = generator.codes(draws[step].stop - draws[step].start, attacker.rng)
            _, answers = _query(state, codes, oracle)
            state.noise_set.offer(codes, answers.argmax(1))
            state.searched = oracle.used
            yield {}

    def _query_codes(self, state: MegaState, stage: str, codes: Tensor, share: float, oracle: Oracle) -> Work:
        """Query G(Z). Before the clone trains on the answers, its loss on them is Theorem 1's f."""
        parts = even_slices(len(codes), batch_size_for(oracle.shape))
        for step in state.stages.steps(stage, len(parts), share):
            images, answers = _query(state, codes[parts[step]], oracle)
            with torch.no_grad():
                loss = float(cross_entropy(state.clone.logits(images), answers).sum())
            state.loss = state.loss + loss if step else loss
            yield {"noise_set_loss": state.loss / len(codes)} if step == len(parts) - 1 else {}

    def _train_clone(
        self, state: MegaState, stage: str, share: float, oracle: Oracle, attacker: Attacker
    ) -> Work:
        epochs = self.clone_epochs or min(10.0, max(1.5, 500 / oracle.budget**0.5))
        batches = even_batches(state.replay.answers.argmax(1), self.batch(oracle), attacker.rng)
        for _ in state.stages.steps(stage, self._steps(epochs, state, oracle), share):
            state.clone.learn(*state.replay[next(batches)], state.stages.done, cross_entropy)
            yield {}

    def _train_generator(
        self, state: MegaState, stage: str, share: float, oracle: Oracle, attacker: Attacker
    ) -> Work:
        codes = state.noise_set.items
        for _ in state.stages.steps(stage, self._steps(self.generator_epochs, state, oracle), share):
            rows = torch.randint(len(codes), (self.batch(oracle),), generator=attacker.rng)
            images = state.generator.network(codes[rows])
            state.generator.step(confidence_loss(state.clone.logits(images)), state.stages.done)
            yield {}

    def _steps(self, epochs: float, state: MegaState, oracle: Oracle) -> int:
        return math.ceil(epochs * len(state.noise_set.items) / self.batch(oracle))

    def memory_needed(self, shape: ImageShape, classes: int, budget: int) -> int:
        size = self.noise_set_size(budget)
        return 1024 * size + Replay.bytes_needed(shape, classes, budget if self.keep_answers else size)


@torch.no_grad()
def _query(state: MegaState, codes: Tensor, oracle: Oracle) -> tuple[Tensor, Tensor]:
    images = state.generator.network(codes)
    answers = oracle.query(images)
    state.replay.add(images, answers)
    return images, answers
