"""A keyed mark in the served probabilities, alone or on top of another defense.

The served logits are `logits + scale * code(x) @ W`, with the decision put back as it was.
W is standard normal, and drawn last. The code is made of the model's main features, which any
good network for the task has too, so a clone learns the mark as it learns the task. Neither the code nor
the floor may depend on W: the p-values of `verify` rest on that.
"""

import hmac
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from pydantic import Field
from torch import Tensor, nn

from cloneward.data.images import Images
from cloneward.defenses.base import Defense, Guard, Model, Owner, WholeModel, ask, largest
from cloneward.defenses.common.features import FeatureGuard, main_axes, unit
from cloneward.defenses.common.keyed_random import exact_keyed_normal
from cloneward.defenses.common.probabilities import TINY, normalised
from cloneward.errors import InputError
from cloneward.targets.base import Answers, Target
from cloneward.targets.oracle import abstained, top_label
from cloneward.transforms.augmentations import augment

_LEAD = 0.05
"""The least by which the top logit leads."""
_LARGEST_SCALE, _HALVINGS = 32.0, 14
_MARGIN = 1.28
"""Standard errors kept in hand, so that the stated distance holds on new images nine times in ten."""
_CLIENTS_KEPT = 4096
_LEARNT_FROM, _SOLVED_ON, _SOLVED_ON_SMALL = 1500, 500, 1000
_USUAL_SCALE, _LOWEST_LOG_FLOOR = 2.0, -40.0
KEPT_SCORES = (0.05, 0.95)
"""With two classes and no stated threshold, every decision at a threshold in this range is kept."""
Scale = Tensor | float


def mark_key(key: bytes) -> bytes:
    """Derive the key that a hardened file keeps, which gives away neither the owner's nor other defenses'."""
    return hmac.digest(key, b"watermark", "sha256")


class WatermarkGuard(FeatureGuard):
    """It adds the mark to the model's logits, with the shared W or a client's own."""

    seed: Tensor | None
    """What each W comes from, in a file that commits to its mark. Without it, they come from the key."""
    floor: Tensor | None
    """For a very sure model: no class gets less than this part of the top probability."""
    band: Tensor | None
    """For two classes and no threshold: log-odds up to this size stay as they are, and no others come in."""
    trial_rows: Tensor
    trial_codes: Tensor
    trial_gains: Tensor
    """Sets of honest images' answers, codes and flip gains, on which each W gets its own scales."""

    def __init__(self, model: Target, l1: float, flips: float) -> None:
        super().__init__(model)
        self.l1, self.flips, self.threshold = l1, flips, model.threshold
        components = min(64, self.width)  # more make the test no stronger, since a clone learns them poorly
        self.key = nn.Buffer(torch.zeros(32, dtype=torch.uint8))
        self.axes = nn.Buffer(torch.zeros(self.width, components))  # the main ones of honest images
        self.gains = nn.Buffer(torch.ones(components))  # they give each axis the same spread
        self.usual_oddness = nn.Buffer(torch.ones(()))
        self.weights = nn.Buffer(torch.zeros(components, model.classes))
        self.scale: Tensor = nn.Buffer(torch.zeros(()))
        self.flip_scale: Tensor = nn.Buffer(torch.zeros(()))  # at which the mark chooses the top class, or 0
        for name in ("seed", "floor", "band", "trial_rows", "trial_codes", "trial_gains"):
            self.register_buffer(name, None)
        # With this added to the logits, the top class is the decision.
        tilt = [0, math.log(1 / model.threshold - 1)] if model.threshold else [0.0] * model.classes
        self.tilt = nn.Buffer(torch.tensor(tilt), persistent=False)
        self._client_scales: dict[str, tuple[float, float]] = {}

    def respond(self, model: Model, images: Tensor, noise: Tensor, clients: Sequence[str] = ()) -> Answers:
        truth = ask(model, images)
        scaled = self.scaler(self.features(images, truth))
        rows, codes, gains = truth.probabilities, self.code(scaled), self.flip_gains(scaled)
        if not clients:
            return Answers(self.marked(rows, codes @ self.weights, self.scale, self.flip_scale * gains))
        served = torch.empty_like(rows)
        for client in set(clients):
            own = torch.tensor([name == client for name in clients], device=rows.device)
            weights = self.weights_of(client or None).to(rows)
            scale, flip_scale = self._scales_of(client, weights)
            served[own] = self.marked(rows[own], codes[own] @ weights, scale, flip_scale * gains[own])
        return Answers(served)

    def code(self, scaled: Tensor) -> Tensor:
        return unit(scaled @ self.axes * self.gains)

    def floored(self, rows: Tensor) -> Tensor:
        """The answers that the mark is added to."""
        if self.floor is None:
            return rows
        tilted = rows * self.tilt.exp()
        return normalised(rows.maximum(self.floor * tilted.amax(1, keepdim=True) / self.tilt.exp()))

    def marked(self, rows: Tensor, shifts: Tensor, scale: Scale, flip_scale: Scale) -> Tensor:
        floored = self.floored(rows)
        logits = floored.clamp_min(TINY).log() + self.tilt
        top = top_label(logits + flip_scale * shifts) if self.flips else top_label(rows, self.threshold)
        if self.labels_only:
            return top
        is_kept, lead = abstained(rows)[:, None], _LEAD if self.band is None else self.band
        if self.band is not None:
            is_kept = is_kept | ((logits[:, :1] - logits[:, 1:]).abs() < self.band)
        logits = torch.where(floored > 0, logits + scale * shifts, -1 / TINY)
        rivals = (logits - top / TINY).amax(1, keepdim=True)
        logits = torch.where(top > 0, logits.maximum(rivals + lead), logits)
        return torch.where(is_kept, rows, (logits - self.tilt).softmax(1))

    def oddness(self, scaled: Tensor) -> Tensor:
        """How far each image lies off the main axes."""
        return scaled.square().sum(1, keepdim=True) - (scaled @ self.axes).square().sum(1, keepdim=True)

    def flip_gains(self, scaled: Tensor) -> Tensor:
        """Labels flip more readily on odd images, which thieves send far more often than honest users."""
        if not self.flips:
            return scaled[:, :1] * 0
        return (self.oddness(scaled) / self.usual_oddness).clamp(0.5, 2) ** 3

    def weights_of(self, client: str | None) -> Tensor:
        """W, drawn anew. Each client's is independent of all the others."""
        purpose = "shared" if client is None else f"client {client}"
        secret = self.key if self.seed is None else self.seed
        return exact_keyed_normal(secret.cpu().numpy().tobytes(), purpose, *self.weights.shape)

    def draw(self, seed: bytes | None = None) -> None:
        """Draw the shared W from this seed, or else from the key, and solve for its scales."""
        self.seed = None if seed is None else self.key.new_tensor(list(seed))
        self.weights.copy_(self.weights_of(None))
        self.scale, self.flip_scale = map(self.weights.new_tensor, self.solve(self.weights))
        self._client_scales.clear()

    def was_made_from(self, key: bytes) -> bool:
        return hmac.compare_digest(self.key.cpu().numpy().tobytes(), mark_key(key))

    def solve(self, weights: Tensor) -> tuple[float, float]:
        """Return the scale and the flip scale at which this W costs honest users what was stated."""
        shifts = self.trial_codes @ weights
        flip_scale = self._flip_scale(shifts) if self.flips else 0.0
        keeps_within = partial(self.keeps_within, shifts, flip_scale=flip_scale)
        return largest(keeps_within, 0, _LARGEST_SCALE, _HALVINGS), flip_scale

    def keeps_within(self, shifts: Tensor, scale: float, flip_scale: float = 0) -> bool:
        """Whether these shifts of the trial answers keep within the stated distance, in every set."""
        rows, flip_scales = self.trial_rows.flatten(0, 1), flip_scale * self.trial_gains.flatten(0, 1)
        served = self.marked(rows, shifts.flatten(0, 1), scale, flip_scales)
        spread, mean = torch.std_mean((served - rows).abs().sum(1).view(len(shifts), -1), 1, correction=0)
        # Outside the band an answer has little room, and most of it would go on piling scores up at its edge.
        limit = self.l1 if self.band is None else min(self.l1, float((-self.band).sigmoid()) / 2)
        return bool((mean + _MARGIN * spread / shifts.shape[1] ** 0.5 <= limit).all())

    def _flip_scale(self, shifts: Tensor) -> float:
        """Just under the scale at which one image more than the stated share would change its class."""
        logits = self.floored(self.trial_rows.flatten(0, 1)).clamp_min(TINY).log().view_as(shifts) + self.tilt
        best, top = logits.max(2, keepdim=True)
        gained = self.trial_gains * (shifts - shifts.gather(2, top))
        needed = torch.where(gained > 0, (best - logits) / gained, torch.inf).amin(2)
        first_too_many = needed.sort().values[:, int(self.flips * needed.shape[1])]
        return 0.999 * float(first_too_many.nan_to_num(posinf=1e6).min())

    def _scales_of(self, client: str, weights: Tensor) -> tuple[float, float]:
        if not client or self.trial_rows is None:  # the oldest files have none
            return float(self.scale), float(self.flip_scale)
        scales = self._client_scales.get(client) or self.solve(weights)
        if len(self._client_scales) >= _CLIENTS_KEPT:
            self._client_scales.clear()
        self._client_scales[client] = scales
        return scales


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
    def keeps_top_class(self) -> bool:  # type: ignore[override]
        return not self.flips

    def build(self, model: Target) -> WatermarkGuard:
        if not model.gives_probabilities:
            self.check_shows_in_labels(f"{model.name} gives labels only")
        return WatermarkGuard(model, self.l1, self.flips)

    def check_shows_in_labels(self, reason: str) -> None:
        if not self.flips:
            cause = f"{reason}, and a watermark that keeps every label would not show in them"
            raise InputError(f"{cause}. Let it change some, as with --watermark-flips 0.02.")

    @torch.no_grad()
    def fit(self, guard: WatermarkGuard, model: Target, owner: Owner) -> None:
        def read(images: Images, edit: str, start: float, end: float) -> tuple[Tensor, Tensor]:
            rows, features = list[Tensor](), []
            for batch in images.batches():
                if done := sum(map(len, rows)):
                    owner.during(start, end).progress("Reading features", done / len(images))
                edited = augment(batch, edit, owner.rng).to(owner.device)
                truth = model.answer(edited, owner.rng)
                rows.append(truth.probabilities)
                features.append(guard.features(edited, truth))
            return torch.cat(rows), torch.cat(features)

        learnt = owner.train.sample(_LEARNT_FROM, owner.rng)
        _, features = read(learnt, "none", 0, 0.6)
        while len(features) < 256:  # a few images have too few axes to carry the mark
            features = torch.cat([features, read(learnt, "everyday", 0.6, 0.6)[1]])
        guard.scaler.fit(features)
        scaled = guard.scaler(features)
        axes, variances = main_axes(scaled - scaled.mean(0), len(guard.gains))
        guard.axes.copy_(axes)
        guard.gains.copy_((variances + 1e-3 * variances.mean() + TINY).rsqrt())
        guard.key.copy_(torch.tensor(list(mark_key(owner.key))))

        most = _SOLVED_ON if model.shape.is_photo else _SOLVED_ON_SMALL
        held_back = (owner.validation or owner.train).sample(most, owner.rng).loaded()
        trials = [read(held_back, "none", 0.6, 0.8)]
        # A model is surer of images that it has seen, and the mark moves a sure answer less.
        if not owner.validation_is_unseen:
            trials.append(read(held_back, "everyday", 0.8, 1))
        sets = [guard.scaler(features) for _, features in trials]
        guard.usual_oddness.fill_(guard.oddness(sets[-1]).median().clamp_min(1e-6))
        guard.trial_rows = torch.stack([rows for rows, _ in trials])
        guard.trial_codes = torch.stack([guard.code(scaled) for scaled in sets])
        guard.trial_gains = torch.stack([guard.flip_gains(scaled) for scaled in sets])
        if model.classes == 2 and not model.threshold and not self.flips:
            guard.band = torch.tensor(KEPT_SCORES[1], device=owner.device).logit()
        if model.gives_probabilities:
            _solve_floor(guard, owner.rng)
        guard.draw()


def _solve_floor(guard: WatermarkGuard, rng: torch.Generator) -> None:
    """A shift shows only where a second class has some probability, so a very sure model is given some.

    The floor is raised until a mark of the usual scale, drawn without the key, uses up the stated distance.
    """
    shifts = guard.trial_codes @ torch.randn(guard.weights.shape, generator=rng).to(guard.weights)

    def keeps_within(log_floor: float) -> bool:
        guard.floor = shifts.new_tensor(log_floor).exp()
        return guard.keeps_within(shifts, _USUAL_SCALE)

    if guard.keeps_within(shifts, _USUAL_SCALE):
        # An answer that the floor lifted into the band would carry no mark.
        highest = -1 if guard.band is None else -float(guard.band) - _USUAL_SCALE
        keeps_within(largest(keeps_within, _LOWEST_LOG_FLOOR, highest, _HALVINGS))


class Marked(Guard):
    """The mark goes last, so that false answers carry it as true ones do, unless the defense truncates."""

    def __init__(self, defense: Defense, inner: Guard, settings: Watermark, mark: WatermarkGuard) -> None:
        nn.Module.__init__(self)  # its strength is the inner guard's
        self.inner, self.mark, self.settings = inner, mark, settings
        self.steps = (mark, inner) if defense.truncates else (inner, mark)
        self.noise_size, self.abstains, self.leeway = inner.noise_size, inner.abstains, inner.leeway

    @property
    def strength(self) -> Tensor:  # type: ignore[override]
        return self.inner.strength

    def respond(self, model: Model, images: Tensor, noise: Tensor, clients: Sequence[str] = ()) -> Answers:
        truth, (first, last) = ask(model, images), self.steps
        once = WholeModel(lambda asked: truth if asked is images else ask(model, asked))
        answers = first.respond(once, images, noise, clients)

        def finished(rows: Tensor) -> Tensor:
            so_far = WholeModel(lambda asked: replace(truth, probabilities=rows))
            return last.respond(so_far, images, noise, clients).probabilities

        true_replies = None if answers.true_replies is None else finished(answers.true_replies)
        return replace(answers, probabilities=finished(answers.probabilities), true_replies=true_replies)


def without_mark(guard: Guard) -> Guard:
    """Return the guard of the defense that was named, without any mark on top of it."""
    return guard.inner if isinstance(guard, Marked) else guard
