"""Decoy: true answers for the owner's kind of image, keyed and useless ones for everything else."""

from collections.abc import Mapping
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, field_validator
from torch import Tensor

from cloneward.data.images import Images, batch_size_for
from cloneward.defenses.base import Defense, Guard, Model, Owner
from cloneward.defenses.gated.decoy.gate import Gate, reduce, reduced_shape
from cloneward.defenses.gated.decoy.gate_training import sample, train_gate
from cloneward.defenses.gated.decoy.outliers import flat, generated
from cloneward.defenses.gated.decoy.responses import BANK_SIZE, DecoyAnswers
from cloneward.errors import InputError
from cloneward.settings import Count
from cloneward.synthetic.families import FAMILIES, check_families
from cloneward.targets.base import Target
from cloneward.transforms.augmentations import augment
from cloneward.transforms.corruptions import CORRUPTIONS, UNSEEN_CORRUPTIONS

Mode = Literal["decoy", "abstain", "count"]

_MOST_LEARNED_PIXELS = 2**26
_MOST_HELD_BACK = 3000


class DecoyGuard(Guard):
    released_names: ClassVar[Mapping[str, str]] = {
        "decoys.habits": "decoys.sensitivities",
        "decoys.head_starts": "decoys.patch_biases",
    }

    def __init__(self, model: Target, mode: Mode, patches: int, strength: float) -> None:
        super().__init__(strength)
        self.shape, self.mode = model.shape, mode
        self.abstains = mode == "abstain"
        self.labels_only = not model.gives_probabilities
        self.gate = Gate(model.shape, model.classes)
        self.decoys = DecoyAnswers(model.shape, model.classes, patches)

    def forward(self, model: Model, images: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        # Every image takes the same path, so the time of an answer does not tell its kind.
        undefended = model(images)
        reduced = reduce(images, self.shape)
        rejected = self.gate.rejects(reduced, self.strength)
        if self.mode == "count":
            return undefended, rejected
        if self.mode == "abstain":
            return torch.where(rejected[:, None], 1 / undefended.shape[1], undefended), rejected
        decoys = self.decoys(images, reduced)
        if self.labels_only:
            classes = torch.arange(decoys.shape[1], device=decoys.device)
            decoys = (decoys.argmax(1, keepdim=True) == classes).to(decoys.dtype)
        return torch.where(rejected[:, None], decoys, undefended), rejected


class Decoy(Defense):
    """A gate passes images like the owner's; the rest get plausible, keyed, useless answers."""

    name = "decoy"
    keyed = True

    mode: Mode = "decoy"
    """What a rejected image gets: a decoy, a uniform row (abstain), or the true answer (count)."""
    strength: float | None = Field(None, ge=0, le=1)
    """The share of benign images to reject under their worst mild shift. Unset, it is calibrated."""
    max_strength: float = Field(0.025, gt=0, le=1)
    """The highest strength that calibration may choose, which bounds the loss under mild shifts."""
    steps: Count | None = None
    """Training steps of the gate. Unset, one for every four images: 100 to 4,000, or 2,500 for photos."""
    withhold: str = ""
    """Families of generated images that the gate must not see, as in strokes+blobs, for a fair test."""
    patches: int = Field(256, ge=1, le=4096)
    """How many regions the key cuts the space of images into. With 1, decoys are one smooth function."""

    @field_validator("withhold")
    @classmethod
    def _name_families(cls, names: str) -> str:
        check_families(filter(None, names.split("+")))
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
                f"decoy learns what benign images look like, and got {len(owner.train)} to learn from. "
                "Give more training images: hundreds at least, and thousands for a tight gate."
            )
        order = torch.randperm(len(owner.train), generator=owner.rng)
        count = max(1, min(len(order) // 5, _MOST_HELD_BACK))
        held_back = owner.train[order[:count]].loaded()
        benign = _reduce_and_label(order[count:], model, owner)
        families = [draw for name, draw in FAMILIES.items() if name not in self.withhold.split("+")]
        steps = self.steps or min(max(len(order) // 4, 100), 4000 if model.shape.is_small_grayscale else 2500)
        hard = train_gate(guard.gate, benign, [*families, generated, flat], steps, owner)
        with torch.no_grad():
            guard.gate.set_thresholds(_scores_under_shifts(guard.gate, held_back, owner))
            reduced, answers = _near_the_boundary(hard, held_back, model, owner.rng)
            guard.decoys.fit(owner.key, reduced, augment(reduced, "benign", owner.rng), answers)


def _reduce_and_label(rows: Tensor, model: Target, owner: Owner) -> Images:
    """The model gives the labels, so the owner's images need none."""
    rows = rows[: _MOST_LEARNED_PIXELS // max(reduced_shape(model.shape).size, 1024)]
    pixels, labels = [], []
    for batch in map(owner.train.floats, rows.split(batch_size_for(model.shape))):
        pixels.append(reduce(batch, model.shape))
        labels.append(model(batch, owner.rng).argmax(1))
    return Images(torch.cat(pixels), torch.cat(labels))


def _scores_under_shifts(gate: Gate, images: Images, owner: Owner) -> list[Tensor]:
    def score(batch: Tensor) -> Tensor:
        return gate.score(reduce(batch, images.shape).to(owner.device))

    seen = [shift for name, shift in CORRUPTIONS.items() if name not in UNSEEN_CORRUPTIONS]
    shifted = [torch.cat([score(shift(batch, owner.rng)) for batch in images.batches()]) for shift in seen]
    return [torch.cat([score(batch) for batch in images.batches()]), *shifted]


def _near_the_boundary(
    hard: Tensor, benign: Images, model: Target, rng: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Reduced images from both sides of the gate, and the true answers that decoys have to pass for."""
    pixels, answers = [], []
    for _ in range(BANK_SIZE // 64):
        outliers = F.interpolate(sample(hard, 32, rng), model.shape[1:], mode="bilinear")
        real = Images(sample(benign.pixels, 32, rng)).floats()
        images = torch.cat([outliers, augment(real, "benign", rng)])
        pixels.append(reduce(images, model.shape))
        answers.append(model(images, rng))
    return torch.cat(pixels), torch.cat(answers)
