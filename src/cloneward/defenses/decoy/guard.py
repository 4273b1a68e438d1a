"""How decoy answers. Every image takes the same path, so the time of an answer does not tell its kind."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from cloneward.data.images import Images
from cloneward.defenses.base import Guard, Model, ask
from cloneward.defenses.common.features import FeatureScaler, features_of, stand_in_for, steadiest_axes, unit
from cloneward.defenses.common.probabilities import top_class
from cloneward.defenses.decoy.disguise import (
    COARSE_DITHER,
    DITHER,
    CoarseConfidence,
    Confidence,
    Rounding,
    coarsened,
    dither,
)
from cloneward.defenses.decoy.gate import Gate, is_below
from cloneward.defenses.decoy.responses import DecoyAnswers
from cloneward.randomness import generator
from cloneward.targets.base import Answers, Target

SKETCH_SIZE = 64
REFERENCES = 4096
Mode = Literal["decoy", "abstain", "count"]
_MARKS = 256


class Sketcher(nn.Module):
    """It describes an image in a few numbers that mild edits hardly move. Only the monitor reads it."""

    axes: Tensor
    references: Tensor
    classes: Tensor
    """What the model calls each reference, or -1 where there is none."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("axes", torch.zeros(width, SKETCH_SIZE))
        self.register_buffer("references", torch.zeros(REFERENCES, SKETCH_SIZE, dtype=torch.int8))
        self.register_buffer("classes", torch.full((REFERENCES,), -1, dtype=torch.int32))

    def forward(self, scaled: Tensor) -> Tensor:
        return (127 * unit(scaled @ self.axes)).round().to(torch.int8)

    def fit(self, scaled: Tensor, classes: Tensor, changes: Tensor) -> None:
        """From at most `REFERENCES` honest images, and how mild shifts change the features of some."""
        count, kept = min(SKETCH_SIZE, scaled.shape[1]), slice(len(scaled))
        self.axes[:, :count] = steadiest_axes(scaled, changes, count)
        self.references[kept], self.classes[kept] = self(scaled), classes


class DecoyGuard(Guard):
    """It serves the model's answer to an image that the gate accepts, and a decoy to any other."""

    has_gate = True
    dither_size: Tensor | None
    """Where fitting found that the usual dither is too small for this model's arithmetic."""
    learnt_kinds: Tensor | None
    """Which of the generated kinds that test a gate got through this one, so that it learnt them too."""
    pool_marks: Tensor
    """Hashes of some images of the pool that it was fitted on, by which an audit knows that pool."""

    def __init__(self, model: Target, mode: Mode, stored_answers: int, strength: float) -> None:
        super().__init__(strength)
        self.mode, self.abstains = mode, mode == "abstain"
        self.labels_only = not model.gives_probabilities
        self.gathers_classes = model.shape.is_small_grayscale
        """Simple shapes pass a gate so often that the decoys must outvote them."""
        self.dither = COARSE_DITHER if self.gathers_classes else DITHER
        self.stand_in, widths = stand_in_for(model)
        self.scaler = FeatureScaler(widths)
        self.gate = Gate(model.shape, sum(widths))
        self.decoys = DecoyAnswers(sum(widths), model.classes, stored_answers)
        self.rounding: Rounding | None = None
        self.confidence: Confidence | None = None
        self.sketcher: Sketcher | None = Sketcher(sum(widths))
        self.register_buffer("pool_marks", hash_images(None))
        self.register_buffer("dither_size", None)
        self.register_buffer("learnt_kinds", None)
        self.unseen_scores, self.unseen_classes = torch.empty(0), torch.empty(0, dtype=torch.long)
        """Of training images, by gates that had not learnt them. Only calibration reads them."""

    def forward(self, model: Model, images: Tensor, noise: Tensor) -> tuple[Tensor, Tensor | None]:
        answers = self.respond(model, images, noise)
        return answers.probabilities, answers.flagged

    def respond(self, model: Model, images: Tensor, noise: Tensor, clients: Sequence[str] = ()) -> Answers:
        truth = ask(model, images)
        scaled, scores = self.read(images, truth)
        rejected = is_below(scores, self.gate.thresholds, self.strength)
        if_rejected, if_accepted = self.both_replies(truth.probabilities, scaled, scores)
        return Answers(
            torch.where(rejected[:, None], if_rejected, if_accepted),
            rejected,
            true_replies=if_accepted,
            scores=scores,
            sketches=None if self.sketcher is None else self.sketcher(scaled),
        )

    def both_replies(self, truths: Tensor, scaled: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The replies to some images if all were rejected, and if all were accepted."""
        if self.mode == "count":
            return truths, truths
        if self.mode == "abstain":
            return torch.full_like(truths, 1 / truths.shape[1]), truths
        logits = self.decoys(scaled, scores)
        if self.labels_only:
            return top_class(logits), truths
        logits = logits if self.confidence is None else self.confidence(logits)
        decoys = logits.softmax(1) if self.rounding is None else self.rounding(logits)
        return self._disguised(decoys, scaled), self._disguised(truths, scaled)

    def _disguised(self, rows: Tensor, scaled: Tensor) -> Tensor:
        amount = self.dither if self.dither_size is None else self.dither_size
        rows = coarsened(rows) if self.is_coarse else rows
        return dither(rows, scaled, self.decoys.places, amount * self.strength.sign())

    @property
    def leeway(self) -> float:
        return 0.0 if self.dither_size is None else float(self.dither_size)

    @property
    def is_coarse(self) -> bool:
        return self.mode == "decoy" and isinstance(self.confidence, CoarseConfidence)

    def read(self, images: Tensor, truth: Answers) -> tuple[Tensor, Tensor]:
        """The scaled features and the gate's scores."""
        scaled = self.scaler(features_of(images, truth, self.stand_in))
        return scaled, self.gate(images, scaled)

    def more_rejections(self) -> tuple[Tensor, Tensor]:
        rejected = is_below(self.unseen_scores.to(self.strength), self.gate.thresholds, self.strength)
        return rejected.cpu(), self.unseen_classes

    def has_seen(self, pool: Images) -> bool:
        if not self.pool_marks.any():
            return False
        marks = hash_images(pool.sample(2 * _MARKS, generator("marks")), 2 * _MARKS)
        return bool(torch.isin(marks[marks != 0], self.pool_marks.cpu()).any())

    def describe(self) -> str:
        features = "random filters of the pixels" if self.stand_in else "the model's own features"
        pixels = "a small network on the pixels"
        return {"features": features, "pixels": pixels, "both": f"{features} and {pixels}"}[self.gate.kind]


def hash_images(images: Images | None, count: int = _MARKS) -> Tensor:
    """Hash each of the first `count` images, with zeros for those that are missing."""
    marks = torch.zeros(count, dtype=torch.long)
    for row in range(min(len(images or ()), count)):
        assert images is not None
        marks[row] = int(images[row : row + 1].with_labels(None).digest()[:15], 16)
    return marks
