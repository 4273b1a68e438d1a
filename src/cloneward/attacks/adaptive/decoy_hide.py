"""An attacker who has one image that a gate accepts, and hides queries in it or beside it."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from cloneward.attacks.base import Attacker, Knowledge
from cloneward.attacks.distil import Distillation, Progress, own_images, query
from cloneward.data.images import Images
from cloneward.synthetic.families import draw
from cloneward.synthetic.scenes import draw_scenes
from cloneward.targets.oracle import Oracle, abstained
from cloneward.targets.scores import centred_logits
from cloneward.transforms.photo_edits import smuggle

_LIKENESS = 0.6
"""An answer that is less like the carrier's than this is taken for a decoy."""
_WANTED_PASSING = 0.75


@dataclass
class Hiding:
    answers: Tensor
    """To the carriers as they are."""
    share: float = 0.2
    """Of a query that is not its carrier."""
    abstains: bool = False


class DecoyHide(Distillation[Hiding]):
    """Aimed at decoy: hides generated images in one real image, as boldly as the gate lets it."""

    name = "decoy-hide"
    knowledge: ClassVar[Knowledge] = "few-images"
    aimed_at = "decoy"
    for_backbones = True

    carriers: int = Field(1, ge=1, le=32)
    """How many real images it uses. It needs no labels for them."""

    def usable_images(self, known: Images) -> Images:
        return known[: self.carriers].with_labels(None)

    def open(self, oracle: Oracle, attacker: Attacker) -> Hiding:
        own_images(attacker)
        return Hiding(torch.empty(0, oracle.classes))

    def ask(
        self, state: Progress[Hiding], count: int, oracle: Oracle, attacker: Attacker
    ) -> tuple[Tensor, Tensor]:
        hiding, carriers, rng = state.source, self.usable_images(own_images(attacker)), attacker.rng
        if unasked := carriers[len(hiding.answers) :][:count]:
            images, answers = query(oracle, unasked.floats().to(attacker.device))
            hiding.answers = torch.cat([hiding.answers, answers.cpu()])
            return images, answers
        rows = torch.randint(len(carriers), (count,), generator=rng)
        hidden = (draw_scenes if oracle.shape.is_photo else draw)(count, oracle.shape, rng)
        images, answers = query(
            oracle, smuggle(carriers.floats(rows), hidden, hiding.share, rng).to(attacker.device)
        )
        passed = ~abstained(answers)
        hiding.abstains |= not passed.all()
        if not hiding.abstains:
            expected = centred_logits(hiding.answers[rows]).to(answers)
            passed = F.cosine_similarity(centred_logits(answers), expected) > _LIKENESS
        growth = 1 + 0.3 * (float(passed.float().mean()) - _WANTED_PASSING)
        hiding.share = min(max(hiding.share * growth, 0.02), 0.8)
        return images[passed], answers[passed]
