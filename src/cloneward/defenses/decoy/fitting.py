"""Fit the gate, choose its kind on held-back images, and then fit the decoys and the sketches."""

import copy
import math
from collections.abc import Callable, Collection
from typing import Literal

import torch
from torch import Tensor

from cloneward.data.images import Images
from cloneward.decisions import decide
from cloneward.defenses.base import Owner
from cloneward.defenses.common.features import reduced_shape
from cloneward.defenses.common.probabilities import TINY
from cloneward.defenses.decoy.disguise import CoarseConfidence, Confidence, telltale
from cloneward.defenses.decoy.examples import (
    Examples,
    Readings,
    families_without,
    flat,
    generated,
    read_generated,
)
from cloneward.defenses.decoy.gate import SHARES, PixelScore, Vetoes, Weights, is_below
from cloneward.defenses.decoy.guard import REFERENCES, DecoyGuard
from cloneward.defenses.decoy.pixel_training import train_pixel_score
from cloneward.devices import full_precision
from cloneward.synthetic.unseen import UNSEEN_FAMILIES
from cloneward.targets.base import Target

GateKind = Literal["auto", "features", "pixels", "both"]

_CHOICES: dict[str, list[Weights]] = {
    "features": [(1, 1.5, 0), (0.2, 1.5, 0)],
    "both": [(1, 1.5, 1.5), (0.2, 1.5, 1.5), (0.2, 1.5, 6)],
    "pixels": [(0, 0, 1)],
}
_WITH_A_POOL: Weights = (1, 4, 0)
"""A classifier that has seen real outliers can be trusted further."""
_EVERY = 8
"""One in so many outliers is held back, to choose the kind of gate."""
_STRENGTH = torch.tensor(0.025)
"""At which the kinds are compared."""
_TIE, _NARROW_TIE = 0.01, 0.001
_ENOUGH_HELD_BACK, _FOLDS = 1500, 4
_BORDERLINE = 0.1
_TRIED, _LOW_STRENGTH = 48, torch.tensor(0.005)
_ALIKE, _TELLING = 0.2, 0.35
"""Decoys are left as they are below the first distance, and answers are coarsened above the second."""
_DITHER_OVER_NOISE, _MOST_DITHER = 40, 0.05


@torch.no_grad()
def fit_gate(
    guard: DecoyGuard,
    examples: Examples,
    kind: GateKind,
    steps: int | None,
    withheld: Collection[str],
    owner: Owner,
) -> None:
    """Train the gate's scores, and choose their weights and thresholds on held-back images."""
    gate, shape = guard.gate, guard.gate.shape
    foreign = Readings.join(examples.foreign.values())
    is_held = torch.arange(len(foreign)) % _EVERY == 0
    # Edited outliers are the hardest, and so the best test. A photo model has too few to spare.
    is_hard = (torch.arange(len(examples.edited)) % _EVERY == 0) & (not shape.is_photo)
    trial, outliers = (
        foreign[is_held],
        torch.cat([foreign.features[~is_held], examples.edited.features[~is_hard]]),
    )

    def learn(learner: DecoyGuard, rows: Tensor, during: Owner) -> None:
        benign = torch.cat([examples.benign.features[rows], examples.shifted.features[rows]])
        learner.scaler.fit(benign)
        count = steps or min(max(len(benign) // 4, 200), 4000)
        learner.gate.features.fit(learner.scaler(benign), learner.scaler(outliers), count, during)

    untrained = copy.deepcopy(guard)
    learn(guard, torch.arange(len(examples.benign)), owner.during(0, 0.1))
    choices = [_WITH_A_POOL, *_CHOICES["features"]] if "pool" in examples.foreign else _CHOICES["features"]
    weights, passing = _choose_weights(guard, choices, examples.held_back, trial)
    if kind == "features" or (kind == "auto" and passing < _worth_trying_pixels(guard)):
        if len(examples.held_back[0]) < _ENOUGH_HELD_BACK and len(examples.benign) >= 10 * _FOLDS:
            guard.unseen_scores = _out_of_fold(untrained, learn, weights, examples, owner.during(0.1, 1))
            guard.unseen_classes = examples.classes
        return
    gate.pixels = _trained_pixel_score(examples.benign, guard, steps, withheld, owner.during(0.1, 1))
    kinds: list[str] = ["both", "features"] if kind == "auto" else [kind]
    if kind == "auto" and reduced_shape(shape) == shape:  # or a fine pattern would get past it
        kinds.append("pixels")
    choices = [weights for name in kinds for weights in _CHOICES[name]]
    trial = Readings.join([trial, examples.edited[is_hard]])
    _choose_weights(guard, choices, examples.held_back, trial, _NARROW_TIE)
    if not gate.weights[2]:
        gate.pixels = None


def _worth_trying_pixels(guard: DecoyGuard) -> float:
    """The share of outliers that must pass first. The network on pixels costs more than all the rest."""
    if guard.gate.shape.is_small_grayscale:
        return 0.0
    if guard.stand_in is not None:
        return _TIE
    return 0.25 if guard.gate.shape.is_photo else 0.05  # it sees little of a photo


def _out_of_fold(
    untrained: DecoyGuard,
    learn: Callable[[DecoyGuard, Tensor, Owner], None],
    weights: Weights,
    examples: Examples,
    owner: Owner,
) -> Tensor:
    """Each honest image's score by a gate that learnt from the others.

    A limit of half a point hangs on the oddest image in a few hundred, so calibration needs these too.
    """
    folds, scores = torch.arange(len(examples.benign)) % _FOLDS, []
    for fold in range(_FOLDS):
        guard = copy.deepcopy(untrained)
        learn(guard, folds != fold, owner.during(fold / _FOLDS, (fold + 1) / _FOLDS))
        guard.gate.set_thresholds(weights, [_parts(guard, shift) for shift in examples.held_back])
        scores.append(_scores(guard, examples.benign[folds == fold]))
    return torch.cat(scores).cpu()


def _choose_weights(
    guard: DecoyGuard, choices: list[Weights], benign: list[Readings], trial: Readings, tie: float = _TIE
) -> tuple[Weights, float]:
    """Sets the gate to the first that passes about as few outliers as any, and gives it with that share.

    The classifiers trained on outliers like these, so a narrow win of theirs says little about others.
    """
    gate, shifts, outliers = guard.gate, [_parts(guard, shift) for shift in benign], _parts(guard, trial)

    def passing(weights: Weights) -> float:
        gate.set_thresholds(weights, shifts)
        return 1 - float(
            is_below(gate.add_up(outliers), gate.thresholds, _STRENGTH.to(outliers)).float().mean()
        )

    shares = {weights: passing(weights) for weights in choices}
    chosen = next(weights for weights in choices if shares[weights] <= min(shares.values()) + tie)
    return chosen, passing(chosen)


def _parts(guard: DecoyGuard, readings: Readings) -> Tensor:
    batches = zip(readings.reduced.split(256), readings.features.split(256), strict=True)
    with full_precision:
        return torch.cat([guard.gate.parts(reduced / 255, guard.scaler(rows)) for reduced, rows in batches])


def _scores(guard: DecoyGuard, readings: Readings) -> Tensor:
    return guard.gate.add_up(_parts(guard, readings))


def _trained_pixel_score(
    benign: Readings, guard: DecoyGuard, steps: int | None, withheld: Collection[str], owner: Owner
) -> PixelScore:
    """The model gives the labels, so the owner's images need none."""
    shape = guard.gate.shape
    network = PixelScore(shape, benign.answers.shape[1]).to(owner.device)
    images = Images(benign.reduced.cpu() / 255, benign.answers.argmax(1).cpu())
    steps = steps or min(max(len(benign) // 4, 100), 4000 if shape.is_small_grayscale else 600)
    train_pixel_score(network, images, [*families_without(withheld), generated, flat], steps, owner)
    return network


@torch.no_grad()
def veto_leaking_kinds(guard: DecoyGuard, model: Target, examples: Examples, owner: Owner) -> None:
    """Try the gate on the generated kinds that are kept for testing, and learn those that get through."""
    leaks = {}
    for name, family in UNSEEN_FAMILIES.items():
        tried = read_generated(guard, model, family, _TRIED, owner)
        if not is_below(_scores(guard, tried), guard.gate.thresholds, _LOW_STRENGTH.to(owner.device)).all():
            more = read_generated(guard, model, family, 2 * _TRIED, owner)
            leaks[name] = guard.scaler(torch.cat([tried.features, more.features]))
    if leaks:
        benign = guard.scaler(torch.cat([examples.benign.features, examples.shifted.features]))
        held_back = guard.scaler(Readings.join(examples.held_back).features)
        guard.gate.vetoes = Vetoes(benign.shape[1], len(leaks)).to(owner.device)
        guard.gate.vetoes.fit(benign, held_back, list(leaks.values()))
        guard.learnt_kinds = torch.tensor([name in leaks for name in UNSEEN_FAMILIES], device=owner.device)


@torch.no_grad()
def useful_strength(guard: DecoyGuard, examples: Examples) -> float:
    """Return the lowest strength at which the gate rejects nine in ten of each generated source."""
    sources = [readings for name, readings in examples.foreign.items() if name != "pool"]
    needed = max(_scores(guard, readings).quantile(0.9) for readings in sources)
    return max(1, int((guard.gate.thresholds <= needed).sum())) / SHARES


@torch.no_grad()
def fit_decoys(guard: DecoyGuard, examples: Examples, key: bytes) -> None:
    """Store the model's answers to foreign images, scattered by the key."""

    def described(readings: Readings) -> tuple[Tensor, Tensor, Tensor]:
        return guard.scaler(readings.features), _scores(guard, readings), readings.answers

    sources = {name: described(readings) for name, readings in examples.foreign.items()}
    # The model is surer of foreign images that pass, and so must the decoys of those that nearly do be.
    scaled, scores, answers = map(torch.cat, zip(*sources.values(), strict=True))
    nearest = scores.topk(math.ceil(_BORDERLINE * len(scores))).indices
    sources["borderline"] = scaled[nearest], scores[nearest], answers[nearest]
    changes = guard.scaler(examples.shifted.features) - guard.scaler(examples.benign.features)
    guard.decoys.fit(key, sources, changes)
    if guard.gathers_classes:
        benign, _, truths = described(examples.shifted[:2000])
        guard.decoys.gather_classes(key, benign, scores.max().expand(len(benign)), truths.argmax(1))
        guard.decoys.match_spread(scaled, scores, answers)


@torch.no_grad()
def disguise(guard: DecoyGuard, model: Target, examples: Examples, images: Tensor) -> None:
    """Change as little as makes decoys look like the model's own answers to foreign images."""
    foreign = Readings.join(examples.foreign.values())
    scaled, scores = guard.scaler(foreign.features), _scores(guard, foreign)
    # The true answers that a thief gets are those that pass, and the model is surer of them.
    nearest = scores.topk(math.ceil(_BORDERLINE * len(scores))).indices.repeat(round(1 / _BORDERLINE))
    truths = torch.cat([foreign.answers, foreign.answers[nearest]])

    def distance(confidence: Confidence | None) -> float:
        if confidence is not None:
            confidence.to(scaled.device).fit(guard.decoys(scaled, scores), truths)
        guard.confidence = confidence
        return telltale(*guard.both_replies(foreign.answers, scaled, scores))[0]

    if distance(None) > _ALIKE and distance(min(None, Confidence(), key=distance)) > _TELLING:
        guard.rounding = None
        distance(CoarseConfidence())
    _size_dither(guard, model.undefended, images)


def _size_dither(guard: DecoyGuard, model: Target, images: Tensor) -> None:
    """The dither must dwarf what a change of batch does to a reply, which grows with the logits."""

    def replies(batch: Tensor) -> Tensor:
        truth = model.answer(batch)
        with full_precision:
            return torch.stack(guard.both_replies(truth.probabilities, *guard.read(batch, truth)))

    guard.dither_size = images.new_zeros(())
    together, alone = replies(images), torch.cat([replies(image[None]) for image in images], 1)
    shown = (together.minimum(alone) > TINY) & (together < 0.5)
    changes = (together / alone).log().abs().where(shown, torch.nan).flatten(1)
    size = _DITHER_OVER_NOISE * changes.nanmedian(1).values.nan_to_num().max()
    guard.dither_size = size.clamp_max(_MOST_DITHER) if size > guard.dither else None


@torch.no_grad()
def fit_sketcher(guard: DecoyGuard, examples: Examples, threshold: float | None) -> None:
    """Fit the sketches by which the monitor notices variations of an image."""
    assert guard.sketcher is not None
    honest, shifted = Readings.join([examples.held_back[0], examples.benign]), examples.shifted[:REFERENCES]
    changes = guard.scaler(shifted.features) - guard.scaler(examples.benign.features[:REFERENCES])
    honest = honest[:REFERENCES]
    guard.sketcher.fit(guard.scaler(honest.features), decide(honest.answers, threshold), changes)
