"""Generated images as queries."""

import torch
from torch import Tensor

from cloneward.attacks.base import Attacker
from cloneward.attacks.distil import Distillation, Progress, query
from cloneward.synthetic.families import FAMILIES
from cloneward.targets.oracle import Oracle


class Procedural(Distillation[None]):
    """Generated strokes, shapes and textures as queries. It needs no data."""

    name = "procedural"

    def open(self, oracle: Oracle, attacker: Attacker) -> None:
        return None

    def ask(
        self, state: Progress[None], count: int, oracle: Oracle, attacker: Attacker
    ) -> tuple[Tensor, Tensor]:
        share = -(-count // len(FAMILIES))
        images = torch.cat([draw(share, oracle.shape, attacker.rng) for draw in FAMILIES.values()])
        return query(oracle, images[:count].to(attacker.device))
