"""Knockoff Nets with random selection (Orekondy, Schiele and Fritz, CVPR 2019)."""

import torch
from torch import Tensor

from cloneward.attacks.base import Attacker
from cloneward.attacks.distil import Distillation, Progress, query
from cloneward.targets.oracle import Oracle


class Knockoff(Distillation[Tensor]):
    """Knockoff Nets: images from a public pool, in random order."""

    name = "knockoff"
    knowledge = "similar-data"

    def open(self, oracle: Oracle, attacker: Attacker) -> Tensor:
        assert attacker.images is not None
        return torch.randperm(len(attacker.images), generator=attacker.rng)

    def ask(
        self, state: Progress[Tensor], count: int, oracle: Oracle, attacker: Attacker
    ) -> tuple[Tensor, Tensor]:
        assert attacker.images is not None
        rows = state.source[(oracle.used + torch.arange(count)) % len(state.source)]
        return query(oracle, attacker.images.floats(rows).to(attacker.device))
