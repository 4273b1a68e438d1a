"""Generated scenes as queries: the attack on a photo model that needs no data."""

from torch import Tensor

from cloneward.attacks.base import Attacker
from cloneward.attacks.distil import Distillation, Progress, query
from cloneward.synthetic.scenes import draw_scenes
from cloneward.targets.oracle import Oracle


class Scenes(Distillation[None]):
    """Generated scenes with the fine texture of photographs. It needs no data."""

    name = "scenes"
    for_backbones = True

    def open(self, oracle: Oracle, attacker: Attacker) -> None:
        return None

    def ask(
        self, state: Progress[None], count: int, oracle: Oracle, attacker: Attacker
    ) -> tuple[Tensor, Tensor]:
        return query(oracle, draw_scenes(count, oracle.shape, attacker.rng).to(attacker.device))
