"""The floor: what uniform noise alone gives away."""

import torch

from cloneward.attacks.base import Attacker
from cloneward.attacks.distil import Asked, Distillation, Progress, query
from cloneward.targets.oracle import Oracle


class Noise(Distillation[None]):
    """Uniform noise as queries: the floor that any real attack should beat."""

    name = "noise"
    usual_effort = 0.35

    def ask(self, state: Progress[None], count: int, oracle: Oracle, attacker: Attacker) -> Asked:
        return query(oracle, torch.rand(count, *oracle.shape, generator=attacker.rng).to(attacker.device))
