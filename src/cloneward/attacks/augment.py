"""A few real images, warped and mixed into many queries."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cloneward.attacks.base import Attacker
from cloneward.attacks.distil import Distillation, Progress, query
from cloneward.attacks.student import Student
from cloneward.synthetic.warps import warp
from cloneward.targets.oracle import Oracle


class Augment(Distillation[None]):
    """A few real images, warped and mixed into many queries."""

    name = "augment"
    knowledge = "few-images"

    def open(self, oracle: Oracle, attacker: Attacker) -> None:
        return None

    def ask(
        self, state: Progress[None], count: int, oracle: Oracle, attacker: Attacker
    ) -> tuple[Tensor, Tensor]:
        assert attacker.images is not None
        rows = torch.randint(len(attacker.images), (count,), generator=attacker.rng)
        return query(oracle, warp(attacker.images.floats(rows).to(attacker.device), attacker.rng))

    def without_queries(self, oracle: Oracle, attacker: Attacker) -> nn.Module:
        """The clone that the labelled images alone teach."""
        known = attacker.images
        assert known is not None and known.labels is not None
        student = Student(attacker.new_clone(oracle))
        for step in range(200):
            rows = torch.randint(len(known), (self.batch_size,), generator=attacker.rng)
            labels = F.one_hot(known.labels[rows], oracle.classes).float().to(attacker.device)
            student.learn(warp(known.floats(rows).to(attacker.device), attacker.rng), labels, step / 200)
        return student.clone
