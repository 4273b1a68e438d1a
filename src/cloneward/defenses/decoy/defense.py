"""Decoy: true answers for the owner's kind of image, keyed and useless ones for everything else.

Fitting trains the gate, chooses its kind on held-back images, and then makes the decoys and the sketches.
"""

import copy
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from cloneward.decisions import decide
from cloneward.defenses.base import Defense, Guard, Owner
from cloneward.defenses.common.features import reduce, reduced_shape
from cloneward.defenses.common.probabilities import TINY
from cloneward.defenses.decoy.examples import drawn, edits_of, flat, generated
from cloneward.defenses.decoy.gate import SHARES, PixelScore, Vetoes, Weights, is_below
from cloneward.defenses.decoy.guard import REFERENCES, DecoyGuard, Mode
from cloneward.defenses.decoy.responses import Confidence, Rounding, telltale
from cloneward.devices import full_precision, heap
from cloneward.errors import InputError
from cloneward.options.commands import Treatment
from cloneward.randomness import generator
from cloneward.settings import Count
from cloneward.synthetic.scenes import draw_scenes
from cloneward.synthetic.styles import FAMILIES, naming_families
from cloneward.synthetic.unseen import UNSEEN_FAMILIES
from cloneward.targets.base import Target
from cloneward.targets.local import probe_images, side_by_side
from cloneward.transforms.augmentations import augment
from cloneward.transforms.corruptions import CORRUPTIONS, UNSEEN_CORRUPTIONS

_ANSWERS_A_PATCH = 4
GateKind = Literal["auto", "features", "pixels", "both"]
SCENES = "scenes"

_MOST_SCENES = 1000
"""They are drawn at the size of a photo, which costs more than a small model's answer."""
_PHOTO_OUTLIERS = 400
"""Of each generated source. Twice as many made a photo model's gate no tighter."""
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
    withhold: Annotated[str, naming_families("", SCENES)] = ""
    """Generated images that the gate must not see, as in strokes+blobs or scenes, for a fair test."""
    patches: int = Field(256, ge=1, le=4096)
    """How finely the key cuts the space of images. Decoys move between four stored answers a patch."""

    @property
    def strength_range(self) -> tuple[float, float] | None:
        return (0.0, self.max_strength) if self.strength is None else None

    @property
    def keeps_top_class(self) -> bool:  # type: ignore[override]
        return self.mode == "count"

    @property
    def invites(self) -> tuple[Treatment, ...]:  # type: ignore[override]
        return () if self.mode == "count" else ("robust", "bayes", "ddae", "told")

    def build(self, model: Target) -> DecoyGuard:
        strength = self.max_strength / 2 if self.strength is None else self.strength
        return DecoyGuard(model, self.mode, _ANSWERS_A_PATCH * self.patches, strength)

    @torch.no_grad()
    def fit(self, guard: DecoyGuard, model: Target, owner: Owner) -> None:
        if len(owner.train) < 2:
            cause = f"decoy learns what benign images look like, and got {len(owner.train)} to learn from"
            fix = "Give more training images: hundreds at least, and thousands for a tight gate."
            raise InputError(f"{cause}. {fix}")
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


@dataclass(frozen=True)
class Readings:
    """What the model made of some images, with small copies of them as bytes."""

    features: Tensor
    answers: Tensor
    reduced: Tensor

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, rows: Tensor | slice) -> "Readings":
        return Readings(self.features[rows], self.answers[rows], self.reduced[rows])

    def parts(self, guard: DecoyGuard) -> Tensor:
        batches = zip(self.reduced.split(256), self.features.split(256), strict=True)
        with full_precision:
            return torch.cat([guard.gate.parts(pixels / 255, guard.scaler(rows)) for pixels, rows in batches])

    def scores(self, guard: DecoyGuard) -> Tensor:
        return guard.gate.add_up(self.parts(guard))


def _join(parts: Iterable[Readings]) -> Readings:
    return Readings(*map(torch.cat, zip(*((p.features, p.answers, p.reduced) for p in parts), strict=True)))


class Fitting:
    """The steps of one guard's fit. The model sees each image once, and what it made of them is kept."""

    def __init__(self, guard: DecoyGuard, model: Target, withheld: Collection[str], owner: Owner) -> None:
        self.guard, self.model, self.owner = guard, model, owner
        self.families = [draw for name, draw in FAMILIES.items() if name not in withheld]
        shape, rng, benign, held_back = model.shape, owner.rng, owner.train, owner.validation
        if held_back is None:
            held_back, benign = benign.split(max(1, len(benign) // 5), rng)
        most = min(max(2**25 // shape.size, 2000), 2**26 // guard.width)
        benign = benign.sample(most, rng).loaded()
        held_back = held_back.sample(min(most // 5, 3000), rng).loaded()
        count = min(max(len(benign) // 2, 256), _PHOTO_OUTLIERS if shape.is_photo else most // 3)
        shifts = [shift for name, shift in CORRUPTIONS.items() if name not in UNSEEN_CORRUPTIONS]
        sources = {"families": drawn(self.families, count, shape, rng)}
        sources["noise"] = drawn([generated, flat], count // 3, shape, rng)
        if SCENES not in withheld and not shape.is_small_grayscale:
            sources[SCENES] = drawn([draw_scenes], min(count, _MOST_SCENES), shape, rng)
        if owner.pool:
            guard.remember(pool := owner.pool.sample(most // 2, rng).loaded())
            sources["pool"] = pool.batches()
        # Only for the progress bar: each source gives about `count` images, and as many edits.
        done, total = 0, 2 * len(benign) + (1 + len(shifts)) * len(held_back) + 2 * count * len(sources)

        def read(batches: Iterable[Tensor], asked: Target = model.undefended) -> Iterator[Readings]:
            nonlocal done
            for part in self._read(batches, asked):
                owner.progress("Reading features", min((done := done + len(part)) / total, 1))
                yield part

        def with_edits(name: str) -> Iterator[Tensor]:
            for batch in sources[name]:
                yield from (batch, edits_of(batch, benign, rng, is_pool=name == "pool"))

        self.foreign, edited = {}, []
        for name in sources:
            parts = list(read(with_edits(name)))
            self.foreign[name] = _join(parts[::2])
            edited.append(_join(parts[1::2]))
        self.edited = _join(edited)
        # Only the owner's own images come again, so only they are worth a place in any cache of answers.
        self.benign = _join(read(benign.batches(model.device), model))
        self.held_back = [_join(read(held_back.batches(model.device), model))]
        """Other honest images, which set the thresholds: as they are, and under each shift."""
        self.shifted = _join(read(augment(batch, "everyday", rng) for batch in benign.batches()))
        self.held_back += [_join(read(map(shift, held_back.batches(), repeat(rng)))) for shift in shifts]
        decided = decide(self.benign.answers, model.threshold).cpu()
        self.classes = decided if benign.labels is None else benign.labels

    def _read(self, batches: Iterable[Tensor], model: Target) -> Iterator[Readings]:
        @torch.no_grad()
        def read(own: Target, numbered: tuple[int, Tensor]) -> Readings:
            heap.trim()
            images = numbered[1].to(self.owner.device)
            truth = own.answer(images, generator("reading", numbered[0]))
            reduced = reduce(images, model.shape).mul(255).round().byte()
            return Readings(self.guard.features(images, truth), truth.probabilities, reduced)

        return side_by_side(model, read, enumerate(batches))

    def fit_gate(self, kind: GateKind, steps: int | None, owner: Owner) -> None:
        """Train the gate's scores, and choose their weights and thresholds on held-back images."""
        guard, shape, foreign = self.guard, self.model.shape, _join(self.foreign.values())
        is_held = torch.arange(len(foreign)) % _EVERY == 0
        # Edited outliers are the hardest, and so the best test. A photo model has too few to spare.
        is_hard = (torch.arange(len(self.edited)) % _EVERY == 0) & (not shape.is_photo)
        outliers = torch.cat([foreign.features[~is_held], self.edited.features[~is_hard]])

        def learn(learner: DecoyGuard, rows: Tensor, during: Owner) -> None:
            benign = torch.cat([self.benign.features[rows], self.shifted.features[rows]])
            learner.scaler.fit(benign)
            count = steps or min(max(len(benign) // 4, 200), 4000)
            learner.gate.features.fit(learner.scaler(benign), learner.scaler(outliers), count, during)

        untrained, rest = copy.deepcopy(guard), owner.during(0.1, 1)
        learn(guard, torch.arange(len(self.benign)), owner.during(0, 0.1))
        choices = [_WITH_A_POOL, *_CHOICES["features"]] if "pool" in self.foreign else _CHOICES["features"]
        weights, passing = self._choose_weights(choices, foreign[is_held], _TIE)
        if kind != "features" and (kind != "auto" or passing >= _worth_trying_pixels(guard)):
            self._try_pixels(kind, steps, _join([foreign[is_held], self.edited[is_hard]]), rest)
        elif len(self.held_back[0]) < _ENOUGH_HELD_BACK and len(self.benign) >= 10 * _FOLDS:
            # A limit of half a point hangs on the oddest image in a few hundred. So calibration also gets
            # each training image's score, by a gate that learnt from the others.
            folds = torch.arange(len(self.benign)) % _FOLDS
            guard.unseen_scores, guard.unseen_classes = torch.empty(len(folds)), self.classes
            for fold in range(_FOLDS):
                other = copy.deepcopy(untrained)
                learn(other, folds != fold, rest.during(fold / _FOLDS, (fold + 1) / _FOLDS))
                other.gate.set_thresholds(weights, [shift.parts(other) for shift in self.held_back])
                guard.unseen_scores[folds == fold] = self.benign[folds == fold].scores(other).cpu()

    def _try_pixels(self, kind: GateKind, steps: int | None, trial: Readings, owner: Owner) -> None:
        """The model gives the labels, so the owner's images need none."""
        gate, shape, benign = self.guard.gate, self.model.shape, self.benign
        steps = steps or min(max(len(benign) // 4, 100), 4000 if shape.is_small_grayscale else 600)
        gate.pixels = PixelScore(shape, self.model.classes).to(owner.device)
        families = [*self.families, generated, flat]
        gate.pixels.fit(benign.reduced.cpu() / 255, benign.answers.argmax(1).cpu(), families, steps, owner)
        kinds: list[str] = ["both", "features"] if kind == "auto" else [kind]
        if kind == "auto" and reduced_shape(shape) == shape:  # or a fine pattern would get past it
            kinds.append("pixels")
        self._choose_weights([weights for name in kinds for weights in _CHOICES[name]], trial, _NARROW_TIE)
        if not gate.weights[2]:
            gate.pixels = None

    def _choose_weights(self, choices: list[Weights], trial: Readings, tie: float) -> tuple[Weights, float]:
        """Set the gate to the first that passes about as few outliers as any, and give it with that share.

        The classifiers trained on outliers like these, so a narrow win of theirs says little about others.
        """
        gate, outliers = self.guard.gate, trial.parts(self.guard)
        shifts, strength = [shift.parts(self.guard) for shift in self.held_back], _STRENGTH.to(outliers)

        def passing(weights: Weights) -> float:
            gate.set_thresholds(weights, shifts)
            return 1 - float(is_below(gate.add_up(outliers), gate.thresholds, strength).float().mean())

        shares = {weights: passing(weights) for weights in choices}
        chosen = next(weights for weights in choices if shares[weights] <= min(shares.values()) + tie)
        return chosen, passing(chosen)

    def veto_leaking_kinds(self) -> None:
        """Try the gate on the generated kinds that are kept for testing, and learn those that get through."""
        guard, model, device, leaks = self.guard, self.model.undefended, self.owner.device, {}
        for name, family in UNSEEN_FAMILIES.items():
            tried = _join(self._read(drawn([family], _TRIED, model.shape, self.owner.rng), model))
            if not is_below(tried.scores(guard), guard.gate.thresholds, _LOW_STRENGTH.to(device)).all():
                more = self._read(drawn([family], 2 * _TRIED, model.shape, self.owner.rng), model)
                leaks[name] = guard.scaler(_join([tried, *more]).features)
        if leaks:
            benign = guard.scaler(torch.cat([self.benign.features, self.shifted.features]))
            guard.gate.vetoes = Vetoes(guard.width, len(leaks)).to(device)
            guard.gate.vetoes.fit(benign, guard.scaler(_join(self.held_back).features), list(leaks.values()))
            guard.learnt_kinds = torch.tensor([name in leaks for name in UNSEEN_FAMILIES], device=device)

    def _described(self, readings: Readings) -> tuple[Tensor, Tensor, Tensor]:
        return self.guard.scaler(readings.features), readings.scores(self.guard), readings.answers

    def _changes(self, rows: slice) -> Tensor:
        """How mild shifts change the scaled features of these honest images."""
        return self.guard.scaler(self.shifted.features[rows]) - self.guard.scaler(self.benign.features[rows])

    def fit_decoys(self) -> None:
        """Store the model's answers to foreign images, scattered by the key."""
        guard, key = self.guard, self.owner.key
        sources = {name: self._described(readings) for name, readings in self.foreign.items()}
        # The gate is of use once it rejects nine in ten of each generated source.
        needed = max(scores.quantile(0.9) for name, (_, scores, _) in sources.items() if name != "pool")
        guard.useful_strength = max(1, int((guard.gate.thresholds <= needed).sum())) / SHARES
        # The model is surer of foreign images that pass, and so must the decoys of those that nearly do be.
        scaled, scores, answers = map(torch.cat, zip(*sources.values(), strict=True))
        nearest = scores.topk(math.ceil(_BORDERLINE * len(scores))).indices
        sources["borderline"] = scaled[nearest], scores[nearest], answers[nearest]
        guard.decoys.fit(key, sources, self._changes(slice(None)))
        if guard.gathers_classes:
            benign, truths = guard.scaler(self.shifted.features[:2000]), self.shifted.answers[:2000]
            guard.decoys.gather_classes(key, benign, scores.max().expand(len(benign)), truths.argmax(1))
            guard.decoys.match_spread(scaled, scores, answers)

    def match_confidence(self) -> None:
        """Change as little as makes decoys look like the model's own answers to foreign images."""
        guard, (scaled, scores, answers) = self.guard, self._described(_join(self.foreign.values()))
        # The true answers that a thief gets are those that pass, and the model is surer of them.
        nearest = scores.topk(math.ceil(_BORDERLINE * len(scores))).indices.repeat(round(1 / _BORDERLINE))
        truths = torch.cat([answers, answers[nearest]])

        def distance(confidence: Confidence | None) -> float:
            if confidence is not None:
                confidence.to(scaled.device).fit(guard.decoys(scaled, scores), truths)
            guard.confidence = confidence
            return telltale(*guard.both_replies(answers, scaled, scores))[0]

        if distance(None) > _ALIKE and distance(min(None, Confidence(), key=distance)) > _TELLING:
            guard.rounding = None
            distance(Confidence(coarse=True))

    def size_dither(self, images: Tensor) -> None:
        """The dither must dwarf what a change of batch does to a reply, which grows with the logits."""
        guard = self.guard

        def replies(batch: Tensor) -> Tensor:
            truth = self.model.undefended.answer(batch)
            with full_precision:
                return torch.stack(guard.both_replies(truth.probabilities, *guard.read(batch, truth)))

        guard.dither_size = images.new_zeros(())
        together, alone = replies(images), torch.cat([replies(image[None]) for image in images], 1)
        shown = (together.minimum(alone) > TINY) & (together < 0.5)
        changes = (together / alone).log().abs().where(shown, torch.nan).flatten(1)
        size = _DITHER_OVER_NOISE * changes.nanmedian(1).values.nan_to_num().max()
        guard.dither_size = size.clamp_max(_MOST_DITHER) if size > guard.dither else None

    def fit_sketcher(self) -> None:
        """Fit the sketches by which the monitor notices variations of an image."""
        assert self.guard.sketcher is not None
        honest = _join([self.held_back[0], self.benign])[:REFERENCES]
        scaled, classes = self.guard.scaler(honest.features), decide(honest.answers, self.model.threshold)
        self.guard.sketcher.fit(scaled, classes, self._changes(slice(REFERENCES)))


def _worth_trying_pixels(guard: DecoyGuard) -> float:
    """The share of outliers that must pass first. The network on pixels costs more than all the rest."""
    if guard.gate.shape.is_small_grayscale:
        return 0.0
    if guard.stand_in is not None:
        return _TIE
    return 0.25 if guard.gate.shape.is_photo else 0.05  # it sees little of a photo
