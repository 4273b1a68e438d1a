"""The watermark's settings, and how its code and its scale are found."""

import torch
from pydantic import Field
from torch import Tensor

from cloneward.data.images import Images
from cloneward.defenses.base import Defense, Owner
from cloneward.defenses.common.features import features_of, main_axes
from cloneward.defenses.common.probabilities import TINY
from cloneward.defenses.watermark.guard import WatermarkGuard, mark_key
from cloneward.errors import InputError
from cloneward.targets.base import Target
from cloneward.transforms.augmentations import augment

_LEARNT_FROM, _SOLVED_ON = 1500, 500
_SOLVED_ON_SMALL = 5000
_LARGEST_SCALE, _HALVINGS = 32.0, 16


class Watermark(Defense):
    """A keyed mark in the probabilities, which clones learn. It stops nobody, but `verify` finds it."""

    name = "watermark"
    keyed = True
    reads_features = True

    l1: float = Field(0.15, gt=0, le=1)
    """The mean l1 distance from the model's answers that the mark's strength is solved for."""
    flips: float = Field(0, ge=0, le=0.25)
    """The share of honest images whose top class the mark may change, for thieves who keep only labels."""

    @property
    def keeps_top_class(self) -> bool:
        return not self.flips

    def build(self, model: Target) -> WatermarkGuard:
        if not model.gives_probabilities:
            self.check_shows_in_labels(f"{model.name} gives labels only")
        return WatermarkGuard(model, flips=self.flips > 0)

    def check_shows_in_labels(self, reason: str) -> None:
        if not self.flips:
            raise InputError(
                f"{reason}, and a watermark that keeps every label would not show in them. "
                "Let it change some, as with --watermark-flips 0.02."
            )

    @torch.no_grad()
    def fit(self, guard: WatermarkGuard, model: Target, owner: Owner) -> None:
        learnt = owner.train.sample(_LEARNT_FROM, owner.rng)
        _, features = _read(guard, model, learnt, "none", owner.during(0, 0.6))
        guard.scaler.fit(features)
        scaled = guard.scaler(features)
        axes, variances = main_axes(scaled - scaled.mean(0), len(guard.gains))
        guard.axes.copy_(axes)
        guard.gains.copy_((variances + 1e-3 * variances.mean() + TINY).rsqrt())
        guard.key.copy_(torch.tensor(list(mark_key(owner.key))))
        guard.weights.copy_(guard.weights_of(None))

        most = _SOLVED_ON if model.shape.is_photo else _SOLVED_ON_SMALL
        held_back = (owner.validation or owner.train).sample(most, owner.rng).loaded()
        # A model is surer of images that it has seen, and the mark moves a sure answer less.
        edits = ["none"] if owner.validation_is_unseen else ["none", "everyday"]
        trials = []
        for start, edit in zip((0.6, 0.8), edits, strict=False):
            rows, features = _read(guard, model, held_back, edit, owner.during(start, start + 0.2))
            scaled = guard.scaler(features)
            trials.append((rows, guard.code(scaled) @ guard.weights, scaled))
        guard.usual_oddness.fill_(guard.oddness(trials[-1][2]).median().clamp_min(1e-6))
        guard.flip_scale.fill_(min(self._flip_scale(guard, *trial) for trial in trials))
        guard.scale.fill_(min(self._scale(guard, *trial) for trial in trials))

    def _flip_scale(self, guard: WatermarkGuard, rows: Tensor, shifts: Tensor, scaled: Tensor) -> float:
        """Just under the scale at which one image more than the stated share would change its class."""
        logits, top = rows.clamp_min(TINY).log(), rows.argmax(1, keepdim=True)
        gained = guard.flip_gains(scaled) * (shifts - shifts.gather(1, top))
        needed = torch.where(gained > 0, (logits.gather(1, top) - logits) / gained, torch.inf).amin(1)
        flipping = needed.sort().values.nan_to_num(posinf=1e6)
        return 0.999 * float(flipping[int(self.flips * len(rows))]) if self.flips else 0.0

    def _scale(self, guard: WatermarkGuard, rows: Tensor, shifts: Tensor, scaled: Tensor) -> float:
        weak, strong = 0.0, _LARGEST_SCALE
        for _ in range(_HALVINGS):
            guard.scale.fill_(middle := (weak + strong) / 2)
            distance = (guard.marked(rows, shifts, scaled) - rows).abs().sum(1).mean()
            weak, strong = (middle, strong) if distance <= self.l1 else (weak, middle)
        return weak


def _read(
    guard: WatermarkGuard, model: Target, images: Images, edit: str, owner: Owner
) -> tuple[Tensor, Tensor]:
    """The model's answers and features."""
    rows, features, done = [], [], 0
    for batch in images.batches():
        if done:
            owner.progress("Reading features", done / len(images))
        edited = augment(batch, edit, owner.rng).to(owner.device)
        truth = model.answer(edited, owner.rng)
        rows.append(truth.probabilities)
        features.append(features_of(edited, truth, guard.stand_in))
        done += len(batch)
    return torch.cat(rows), torch.cat(features)
