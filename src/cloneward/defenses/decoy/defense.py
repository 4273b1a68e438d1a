"""Decoy: true answers for the owner's kind of image, keyed and useless ones for everything else."""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import Field, field_validator
from torch import Tensor

from cloneward.defenses.base import Defense, Guard, Owner
from cloneward.defenses.decoy.disguise import Confidence, Rounding
from cloneward.defenses.decoy.fitting import SCENES, Fitting, GateKind
from cloneward.defenses.decoy.gate import PixelScore, Vetoes
from cloneward.defenses.decoy.guard import DecoyGuard, Mode
from cloneward.errors import InputError
from cloneward.options.commands import Treatment
from cloneward.settings import Count
from cloneward.synthetic.styles import check_families
from cloneward.targets.base import Target
from cloneward.targets.local import probe_images

_ANSWERS_A_PATCH = 4


class Decoy(Defense):
    """A gate passes images like the owner's; the rest get plausible, keyed, useless answers."""

    name = "decoy"
    keyed = True
    reads_features = True
    uses_pool = True
    imitable = True

    mode: Mode = "decoy"
    """What a rejected image gets: a decoy, a uniform row (abstain), or the true answer (count)."""
    strength: float | None = Field(None, ge=0, le=1)
    """The share of honest images to reject under their worst mild shift. Unset, it is calibrated."""
    max_strength: float = Field(0.025, gt=0, le=1)
    """The highest strength that calibration may choose, which bounds the loss under mild shifts."""
    gate: GateKind = "auto"
    """What the gate reads: the model's features, the pixels, or both. auto chooses on held-back images."""
    steps: Count | None = None
    """Training steps of each network in the gate. Unset, they follow the number of images, up to 4,000."""
    withhold: str = ""
    """Generated images that the gate must not see, as in strokes+blobs or scenes, for a fair test."""
    patches: int = Field(256, ge=1, le=4096)
    """How finely the key cuts the space of images. Decoys move between four stored answers a patch."""

    @field_validator("withhold")
    @classmethod
    def _name_families(cls, names: str) -> str:
        check_families(name for name in names.split("+") if name not in ("", SCENES))
        return names

    @property
    def strength_range(self) -> tuple[float, float] | None:
        return (0.0, self.max_strength) if self.strength is None else None

    @property
    def keeps_top_class(self) -> bool:
        return self.mode == "count"

    @property
    def invites(self) -> tuple[Treatment, ...]:
        return () if self.mode == "count" else ("robust", "bayes", "ddae", "told")

    def build(self, model: Target) -> DecoyGuard:
        strength = self.max_strength / 2 if self.strength is None else self.strength
        return DecoyGuard(model, self.mode, _ANSWERS_A_PATCH * self.patches, strength)

    @torch.no_grad()
    def fit(self, guard: DecoyGuard, model: Target, owner: Owner) -> None:
        if len(owner.train) < 2:
            raise InputError(
                f"decoy learns what benign images look like, and got {len(owner.train)} to learn from. "
                "Give more training images: hundreds at least, and thousands for a tight gate."
            )
        reading = 0.8 if model.shape.is_photo else 0.2
        fitting = Fitting(guard, model, self.withhold.split("+"), owner.during(0, reading))
        fitting.fit_gate(self.gate, self.steps, owner.during(reading, 0.99))
        fitting.veto_leaking_kinds()
        fitting.fit_decoys()
        varied = torch.cat([owner.train.sample(32, owner.rng).floats(), probe_images(model.shape, 32)])
        guard.rounding = Rounding.of(model.undefended, varied)
        fitting.fit_sketcher()
        if self.mode == "decoy" and model.gives_probabilities:
            guard.to(owner.device)
            fitting.match_confidence()
            fitting.size_dither(varied[-32:].to(owner.device))
        owner.progress("Making the decoys", 1)

    def restore(self, model: Target, state: Mapping[str, Tensor]) -> Guard:
        guard, parts = self.build(model), {key.rpartition(".")[0] for key in state}
        if any(part.startswith("gate.pixels") for part in parts):
            guard.gate.pixels = PixelScore(model.shape, model.classes)
        if "gate.vetoes" in parts:
            guard.gate.vetoes = Vetoes(*state["gate.vetoes.normals"].shape)
        guard.confidence = Confidence("confidence.step" in state) if "confidence" in parts else None
        guard.rounding = Rounding(model) if "rounding" in parts else None
        guard.sketcher = guard.sketcher if "sketcher" in parts else None
        guard.load_state_dict(state)
        return guard

    def imitate(self, guard: Any, answers: Tensor, rng: torch.Generator) -> Tensor:
        """With neither gate nor key, a thief knows only that some answers are another image's."""
        others = answers[torch.randperm(len(answers), generator=rng)]
        swapped = torch.rand(len(answers), 1, generator=rng).to(answers.device) < 0.5
        return torch.where(swapped, others, answers)
