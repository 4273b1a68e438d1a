from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from cloneward.attacks import Attack, Attacker, Step
from cloneward.defenses import Defense, Guard
from cloneward.defenses.base import Model
from cloneward.targets.base import Target
from cloneward.targets.oracle import Oracle


@dataclass
class State:
    clone: torch.nn.Module
    optimiser: torch.optim.Optimizer


class Stripes(Attack):
    """Random horizontal and vertical stripes as queries."""

    name = "stripes"

    batch_size: int = 25
    """Queries in a round."""

    def start(self, oracle: Oracle, attacker: Attacker) -> State:
        clone = attacker.new_clone(oracle)
        return State(clone, torch.optim.Adam(clone.parameters()))

    def run(self, state: State, oracle: Oracle, attacker: Attacker) -> Iterator[Step]:
        while count := min(self.batch_size, oracle.remaining):
            rows = torch.rand(count, oracle.shape.channels, oracle.shape.height, 1, generator=attacker.rng)
            columns = torch.rand(count, oracle.shape.channels, 1, oracle.shape.width, generator=attacker.rng)
            images = torch.maximum(rows, columns).pow(8).to(attacker.device)
            answers = oracle.query(images)
            for _ in range(5):
                state.optimiser.zero_grad()
                F.cross_entropy(state.clone(images), answers).backward()
                state.optimiser.step()
            yield Step(state.clone, oracle.spent)


class Softening(Guard):
    def forward(self, model: Model, images: torch.Tensor, noise: torch.Tensor) -> tuple[torch.Tensor, None]:
        return F.normalize(model(images) ** (1 / (1 + self.strength)), p=1), None


class Temperature(Defense):
    """Flatten the probabilities."""

    name = "temperature"

    def build(self, model: Target) -> Guard:
        return Softening()

    @property
    def strength_range(self) -> tuple[float, float]:
        return 0.0, 9.0
