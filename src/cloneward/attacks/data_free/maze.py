"""MAZE (Kariyappa, Prakash and Qureshi, CVPR 2021)."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import Field

from cloneward.attacks.base import Attacker, Step
from cloneward.attacks.common.losses import kl_divergence
from cloneward.attacks.common.replay import Replay
from cloneward.attacks.data_free.dfme import Dfme, DfmeState
from cloneward.attacks.generative import CIFAR_RANGE, MNIST_RANGE
from cloneward.shape import ImageShape
from cloneward.targets.oracle import Oracle

_PAPER = {
    "generator": "dfme",
    "batch_size": 128,
    "clone_optimiser": "sgd",
    "clone_rate": 0.1,
    "generator_optimiser": "sgd",
    "generator_rate": 1e-4,
    "probe_step": 1e-3,
    "keep_all": False,
}


@dataclass
class MazeState(DfmeState):
    replay: Replay


class Maze(Dfme):
    """MAZE: DFME's game on the KL divergence, with more probes and a replay of old answers."""

    name = "maze"
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "paper": {**_PAPER, "pixel_range": CIFAR_RANGE},
        "paper-mnist": {**_PAPER, "pixel_range": MNIST_RANGE},
    }

    directions: int = Field(10, ge=1)
    """Random directions probed around each image in a generator step."""
    replay_steps: int = Field(10, ge=0)
    """Clone steps on old answers for every generator step."""
    keep_all: bool = True
    """Keep every batch the clone trained on for replay, not just the last of each iteration."""

    def start(self, oracle: Oracle, attacker: Attacker) -> MazeState:
        return MazeState(**vars(super().start(oracle, attacker)), replay=Replay(oracle, attacker.device))

    def run(self, state: MazeState, oracle: Oracle, attacker: Attacker) -> Iterator[Step]:  # type: ignore[override]
        while oracle.remaining:
            probed = self.generator_step(state, kl_divergence, oracle, attacker)
            batches = [probed] if probed else []
            while len(batches) < self.clone_steps and oracle.remaining:
                batches.append(self.ask_fresh(state.generator.network, oracle, attacker))
            for batch in batches:
                state.clone.learn(*batch, oracle.spent, kl_divergence)
            for batch in batches if self.keep_all else batches[-1:]:
                state.replay.add(*batch)
            for _ in range(self.replay_steps):
                old = state.replay.sample(self.batch(oracle), attacker.rng)
                state.clone.learn(*old, oracle.spent, kl_divergence)
            if state.stages.should_yield(oracle.spent):
                yield Step(state.clone.network, oracle.spent)
        yield Step(state.clone.network, 1.0)

    def memory_needed(self, shape: ImageShape, classes: int, budget: int) -> int:
        return Replay.bytes_needed(shape, classes, budget)
