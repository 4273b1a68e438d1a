"""Fit the gate, choose its kind on held-back images, and then fit the decoys."""

from collections.abc import Collection
from typing import Literal

import torch
from torch import Tensor

from cloneward.data.images import Images
from cloneward.defenses.base import Owner
from cloneward.defenses.gated.decoy.examples import Examples, Readings, families_without
from cloneward.defenses.gated.decoy.gate import Weights, is_below
from cloneward.defenses.gated.decoy.guard import DecoyGuard
from cloneward.defenses.gated.decoy.outliers import flat, generated
from cloneward.defenses.gated.decoy.pixel_score import PixelScore, reduced_shape
from cloneward.defenses.gated.decoy.pixel_training import train_pixel_score

GateKind = Literal["auto", "features", "pixels", "both"]

_CHOICES: dict[str, list[Weights]] = {
    "features": [(1, 1), (0.3, 1)],
    "both": [(1, 1, 2), (0.3, 1, 2), (0.3, 1, 6)],
    "pixels": [(0, 0, 1)],
}
_EVERY = 8
"""One in so many outliers is held back, to choose the kind of gate."""
_STRENGTH = torch.tensor(0.025)
"""At which the kinds are compared."""
_TIE = 0.01
_BORDERLINE = 0.1


@torch.no_grad()
def fit_gate(
    guard: DecoyGuard,
    examples: Examples,
    kind: GateKind,
    steps: int | None,
    withheld: Collection[str],
    owner: Owner,
) -> None:
    gate, benign = guard.gate, torch.cat([examples.benign.features, examples.shifted.features])
    foreign = Readings.join(examples.foreign.values())
    is_held = torch.arange(len(foreign)) % _EVERY == 0
    outliers = torch.cat([foreign.features[~is_held], examples.edited.features])
    guard.scaler.fit(benign)
    feature_steps = steps or min(max(len(benign) // 4, 200), 4000)
    gate.features.fit(guard.scaler(benign), guard.scaler(outliers), feature_steps, owner.during(0, 0.1))

    trial, shape = foreign[is_held], gate.shape
    passing = _choose_weights(guard, _CHOICES["features"], examples.held_back, trial)
    # The network on pixels costs more than all the rest, and digits need it most.
    enough = 0.0 if shape.is_small_grayscale else _TIE if guard.stand_in else 0.05
    if kind == "features" or (kind == "auto" and passing < enough):
        return
    gate.pixels = _trained_pixel_score(examples.benign, guard, steps, withheld, owner.during(0.1, 1))
    # Alone, a network on reduced images would let any fine pattern through.
    kinds = ["both", "features", *["pixels"] * (reduced_shape(shape) == shape)] if kind == "auto" else [kind]
    choices = [(*weights, 0.0)[:3] for name in kinds for weights in _CHOICES[name]]
    _choose_weights(guard, choices, examples.held_back, trial)
    if not gate.weights[2]:
        gate.pixels = None


def _choose_weights(guard: DecoyGuard, choices: list[Weights], benign: list[Readings], trial: Readings) -> float:
    """Sets the gate to the first that passes about as few outliers as any, and gives the share it passes.

    The classifiers trained on outliers like these, so a narrow win of theirs says little about others.
    """
    gate, shifts, outliers = guard.gate, [_parts(guard, shift) for shift in benign], _parts(guard, trial)

    def passing(weights: Weights) -> float:
        gate.set_thresholds(weights, shifts)
        return 1 - float(is_below(gate.add_up(outliers), gate.thresholds, _STRENGTH).float().mean())

    shares = {weights: passing(weights) for weights in choices}
    return passing(next(weights for weights in choices if shares[weights] <= min(shares.values()) + _TIE))


def _parts(guard: DecoyGuard, readings: Readings) -> Tensor:
    batches = zip(readings.reduced.split(256), readings.features.split(256), strict=True)
    return torch.cat([guard.gate.parts(reduced / 255, guard.scaler(rows)) for reduced, rows in batches])


def _trained_pixel_score(
    benign: Readings, guard: DecoyGuard, steps: int | None, withheld: Collection[str], owner: Owner
) -> PixelScore:
    """The model gives the labels, so the owner's images need none."""
    shape = guard.gate.shape
    network = PixelScore(shape, benign.answers.shape[1]).to(owner.device)
    images = Images(benign.reduced.cpu() / 255, benign.answers.argmax(1).cpu())
    steps = steps or min(max(len(benign) // 4, 100), 4000 if shape.is_small_grayscale else 2500)
    train_pixel_score(network, images, [*families_without(withheld), generated, flat], steps, owner)
    return network


@torch.no_grad()
def fit_decoys(guard: DecoyGuard, examples: Examples, key: bytes) -> None:
    def described(readings: Readings) -> tuple[Tensor, Tensor, Tensor]:
        return guard.scaler(readings.features), guard.gate.add_up(_parts(guard, readings)), readings.answers

    sources = {name: described(readings) for name, readings in examples.foreign.items()}
    # Foreign images that pass look much like benign ones, and so must the decoys of those that nearly do.
    outliers = Readings.join([*examples.foreign.values(), examples.edited])
    count = max(1, round(_BORDERLINE * min(len(outliers), len(examples.shifted))))
    nearest = outliers[described(outliers)[1].topk(count).indices]
    oddest = examples.shifted[described(examples.shifted)[1].topk(count, largest=False).indices]
    sources["borderline"] = described(Readings.join([nearest, oddest]))
    changes = guard.scaler(examples.shifted.features) - guard.scaler(examples.benign.features)
    guard.decoys.fit(key, sources, changes)
