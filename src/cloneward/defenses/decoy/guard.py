"""How decoy answers. Every image takes the same path, so the time of an answer does not tell its kind."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from cloneward.data.images import Images
from cloneward.defenses.base import Model, ask
from cloneward.defenses.common.features import FeatureGuard, steadiest_axes, unit
from cloneward.defenses.decoy.gate import Gate, is_below
from cloneward.defenses.decoy.responses import Confidence, DecoyAnswers, Rounding, coarsened, dither
from cloneward.randomness import generator
from cloneward.targets.base import Answers, Target
from cloneward.targets.oracle import top_label

SKETCH_SIZE = 64
REFERENCES = 4096
Mode = Literal["decoy", "abstain", "count"]
_MARKS = 256
DITHER, COARSE_DITHER = 1e-4, 4e-4
"""The most by which a served probability is changed, as a share of itself. Decoys whose classes were
gathered magnify the last bits of the features more, and need the second."""


class Sketcher(nn.Module):
    """It describes an image in a few numbers that mild edits hardly move. Only the monitor reads it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.axes = nn.Buffer(torch.zeros(width, SKETCH_SIZE))
        self.references = nn.Buffer(torch.zeros(REFERENCES, SKETCH_SIZE, dtype=torch.int8))
        # What the model calls each reference, or -1 where there is none.
        self.classes = nn.Buffer(torch.full((REFERENCES,), -1, dtype=torch.int32))

    def forward(self, scaled: Tensor) -> Tensor:
        return (127 * unit(scaled @ self.axes)).round().to(torch.int8)

    def fit(self, scaled: Tensor, classes: Tensor, changes: Tensor) -> None:
        """From at most `REFERENCES` honest images, and how mild shifts change the features of some."""
        count, kept = min(SKETCH_SIZE, scaled.shape[1]), slice(len(scaled))
        self.axes[:, :count] = steadiest_axes(scaled, changes, count)
        self.references[kept], self.classes[kept] = self(scaled), classes


class DecoyGuard(FeatureGuard):
    """It serves the model's answer to an image that the gate accepts, and a decoy to any other."""

    dither_size: Tensor | None
    """Where fitting found that the usual dither is too small for this model's arithmetic."""
    learnt_kinds: Tensor | None
    """Which of the generated kinds that test a gate got through this one, so that it learnt them too."""

    def __init__(self, model: Target, mode: Mode, stored_answers: int, strength: float) -> None:
        super().__init__(model, strength)
        self.mode, self.abstains = mode, mode == "abstain"
        self.gathers_classes = model.shape.is_small_grayscale
        """Simple shapes pass a gate so often that the decoys must outvote them."""
        self.dither = COARSE_DITHER if self.gathers_classes else DITHER
        self.gate = Gate(model.shape, self.width)
        self.decoys = DecoyAnswers(self.width, model.classes, stored_answers)
        self.rounding: Rounding | None = None
        self.confidence: Confidence | None = None
        self.sketcher: Sketcher | None = Sketcher(self.width)
        # Hashes of some images of the pool that it was fitted on, by which an audit knows that pool.
        self.pool_marks = nn.Buffer(torch.zeros(_MARKS, dtype=torch.long))
        self.register_buffer("dither_size", None)
        self.register_buffer("learnt_kinds", None)
        self.unseen_scores, self.unseen_classes = torch.empty(0), torch.empty(0, dtype=torch.long)
        """Of training images, by gates that had not learnt them. Only calibration reads them."""

    def respond(self, model: Model, images: Tensor, noise: Tensor, clients: Sequence[str] = ()) -> Answers:
        truth = ask(model, images)
        scaled, scores = self.read(images, truth)
        rejected = is_below(scores, self.gate.thresholds, self.strength)
        if_rejected, if_accepted = self.both_replies(truth.probabilities, scaled, scores)
        served = torch.where(rejected[:, None], if_rejected, if_accepted)
        sketches = None if self.sketcher is None else self.sketcher(scaled)
        return Answers(served, rejected, true_replies=if_accepted, sketches=sketches)

    def both_replies(self, truths: Tensor, scaled: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The replies to some images if all were rejected, and if all were accepted."""
        if self.mode == "count":
            return truths, truths
        if self.mode == "abstain":
            return torch.full_like(truths, 1 / truths.shape[1]), truths
        logits = self.decoys(scaled, scores)
        if self.labels_only:
            return top_label(logits), truths
        logits = logits if self.confidence is None else self.confidence(logits)
        decoys = logits.softmax(1) if self.rounding is None else self.rounding(logits)
        return self._disguised(decoys, scaled), self._disguised(truths, scaled)

    def _disguised(self, rows: Tensor, scaled: Tensor) -> Tensor:
        amount = self.dither if self.dither_size is None else self.dither_size
        rows = coarsened(rows) if self.is_coarse else rows
        return dither(rows, scaled, self.decoys.places, amount * self.strength.sign())

    @property
    def leeway(self) -> float:  # type: ignore[override]
        return 0.0 if self.dither_size is None else float(self.dither_size)

    @property
    def is_coarse(self) -> bool:
        return self.mode == "decoy" and self.confidence is not None and self.confidence.coarse

    def read(self, images: Tensor, truth: Answers) -> tuple[Tensor, Tensor]:
        """The scaled features and the gate's scores."""
        scaled = self.scaler(self.features(images, truth))
        return scaled, self.gate(images, scaled)

    def more_rejections(self) -> tuple[Tensor, Tensor]:
        rejected = is_below(self.unseen_scores.to(self.strength), self.gate.thresholds, self.strength)
        return rejected.cpu(), self.unseen_classes

    def remember(self, pool: Images) -> None:
        self.pool_marks[: len(pool)] = _hashes(pool[:_MARKS])

    def has_seen(self, pool: Images) -> bool:
        """Whether it is known to have been fitted on some of these images."""
        sample, marks = pool.sample(2 * _MARKS, generator("marks")), self.pool_marks.cpu()
        return bool(marks.any() and torch.isin(_hashes(sample), marks).any())

    def describe(self) -> str:
        """What its gate reads, in a few words."""
        features = "random filters of the pixels" if self.stand_in else "the model's own features"
        pixels = "a small network on the pixels"
        return {"features": features, "pixels": pixels, "both": f"{features} and {pixels}"}[self.gate.kind]


def _hashes(images: Images) -> Tensor:
    digests = (images[row : row + 1].with_labels(None).digest() for row in range(len(images)))
    return torch.tensor([int(digest[:15], 16) for digest in digests], dtype=torch.long)
