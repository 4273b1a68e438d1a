"""Decoy: true answers for the owner's kind of image, keyed and useless ones for everything else."""

from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field, field_validator
from torch import Tensor

from cloneward.data.images import Images
from cloneward.defenses.base import Defense, Guard, Model, Owner
from cloneward.defenses.decoy_answers import BANK_SIZE, DecoyAnswers
from cloneward.defenses.decoy_gate import Gate, reduce
from cloneward.defenses.decoy_outliers import flat, generated, jostle
from cloneward.defenses.decoy_training import train_gate
from cloneward.errors import InputError
from cloneward.settings import Count, suggest
from cloneward.synthetic.families import FAMILIES
from cloneward.synthetic.shifts import SHIFTS, UNSEEN_SHIFTS
from cloneward.targets.base import Target

Mode = Literal["decoy", "abstain", "count"]

_MOST_LEARNED = 50_000
_MOST_HELD_BACK = 3000


class DecoyGuard(Guard):
    def __init__(self, model: Target, mode: Mode, patches: int, strength: float) -> None:
        super().__init__(strength)
        self.shape, self.mode = model.shape, mode
        self.abstains = mode == "abstain"
        self.labels_only = not model.gives_probabilities
        self.gate = Gate(model.shape, model.classes)
        self.decoys = DecoyAnswers(model.shape, model.classes, patches)

    def forward(self, model: Model, images: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        # Every image takes the same path, so the time of an answer does not tell its kind.
        truth = model(images)
        reduced = reduce(images, self.shape)
        rejected = self.gate.rejects(reduced, self.strength)
        if self.mode == "count":
            return truth, rejected
        if self.mode == "abstain":
            return torch.where(rejected[:, None], 1 / truth.shape[1], truth), rejected
        decoys = self.decoys(images, reduced)
        if self.labels_only:
            classes = torch.arange(decoys.shape[1], device=decoys.device)
            decoys = (decoys.argmax(1, keepdim=True) == classes).to(decoys.dtype)
        return torch.where(rejected[:, None], decoys, truth), rejected


class Decoy(Defense):
    """A gate passes images like the owner's; the rest get plausible, keyed, useless answers."""

    name = "decoy"
    keyed = True

    mode: Mode = "decoy"
    """What a rejected image gets: a decoy, a uniform row (abstain), or the true answer (count)."""
    strength: float | None = Field(None, ge=0, le=1)
    """The share of honest images to reject under their worst mild shift. Unset, it is calibrated."""
    max_strength: float = Field(0.02, gt=0, le=1)
    """The highest strength that calibration may choose, which bounds the loss under mild shifts."""
    steps: Count | None = None
    """Training steps of the gate. Unset, one for every four training images, from 100 to 2,000."""
    withhold: str = ""
    """Families of generated images that the gate must not see, as in strokes+blobs, for a fair test."""
    patches: int = Field(256, ge=1, le=4096)
    """How many unrelated classifiers the decoys come from."""

    @field_validator("withhold")
    @classmethod
    def _name_families(cls, names: str) -> str:
        for name in filter(None, names.split("+")):
            if name not in FAMILIES:
                raise ValueError(f"there is no family {name!r}. {suggest(name, FAMILIES).rstrip('.')}")
        return names

    @property
    def strength_range(self) -> tuple[float, float] | None:
        return (0.0, self.max_strength) if self.strength is None else None

    @property
    def keeps_top_class(self) -> bool:
        return self.mode == "count"

    def l1_bound(self, strength: float) -> float:
        return 0.0 if self.mode == "count" or strength == 0 else 2.0

    def build(self, model: Target) -> DecoyGuard:
        strength = self.max_strength / 2 if self.strength is None else self.strength
        return DecoyGuard(model, self.mode, self.patches, strength)

    def fit(self, guard: DecoyGuard, model: Target, owner: Owner) -> None:
        if len(owner.train) < 2:
            raise InputError(
                f"decoy learns what honest images look like, and got {len(owner.train)} to learn from. "
                "Give more training images: hundreds at least, and thousands for a tight gate."
            )
        rng, shape = owner.rng, model.shape
        images = owner.train.sample(_MOST_LEARNED + _MOST_HELD_BACK, rng)
        held_back, learned = images.split(max(1, min(len(images) // 5, _MOST_HELD_BACK)), rng)
        honest = Images(
            torch.cat([reduce(batch, shape) for batch in learned.batches()]),
            torch.cat([model(batch, rng).argmax(1) for batch in learned.batches()]),
        )
        families = [draw for name, draw in FAMILIES.items() if name not in self.withhold.split("+")]
        steps = self.steps or min(max(len(images) // 4, 100), 2000)
        hard = train_gate(guard.gate, honest, [*families, generated, flat], steps, owner)

        with torch.no_grad():
            guard.gate.set_thresholds(_scores_under_shifts(guard.gate, held_back, owner))
            # The decoys imitate the answers that an attacker gets on either side of the gate's boundary.
            sides = [hard, jostle(honest.sample(BANK_SIZE, rng).floats(), rng)]
            near = torch.cat(
                [side[torch.randint(len(side), (BANK_SIZE // 2,), generator=rng)] for side in sides]
            )
            answers = [
                model(F.interpolate(batch, shape[1:], mode="bilinear"), rng) for batch in near.split(64)
            ]
            guard.decoys.fit(owner.key, near, jostle(near, rng), torch.cat(answers))


def _scores_under_shifts(gate: Gate, images: Images, owner: Owner) -> list[Tensor]:
    def score(batch: Tensor) -> Tensor:
        return gate.score(reduce(batch, images.shape).to(owner.device))

    seen = [shift for name, shift in SHIFTS.items() if name not in UNSEEN_SHIFTS]
    shifted = [torch.cat([score(shift(batch, owner.rng)) for batch in images.batches()]) for shift in seen]
    return [torch.cat([score(batch) for batch in images.batches()]), *shifted]
