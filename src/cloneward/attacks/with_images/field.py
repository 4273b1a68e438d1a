"""The thief who is a customer, and uses the API as a labelling service."""

from typing import ClassVar

import torch
from torch import Tensor

from cloneward.attacks.base import Attacker, Knowledge
from cloneward.attacks.distil import Distillation, Progress, ask_in_order, own_images
from cloneward.targets.oracle import Oracle


class FieldImages(Distillation[Tensor]):
    """Unlabelled images of your field, each sent once and unchanged, as a customer would."""

    name = "field"
    knowledge: ClassVar[Knowledge] = "field-images"
    for_backbones = True

    def open(self, oracle: Oracle, attacker: Attacker) -> Tensor:
        return torch.randperm(len(own_images(attacker)), generator=attacker.rng)

    def ask(
        self, state: Progress[Tensor], count: int, oracle: Oracle, attacker: Attacker
    ) -> tuple[Tensor, Tensor]:
        return ask_in_order(state.source, count, oracle, attacker, None)
