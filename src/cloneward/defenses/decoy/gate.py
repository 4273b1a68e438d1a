"""The gate: several scores of an image added up, and a threshold for each strength.

The Mahalanobis distance (Lee et al., 2018) on normalised features (Müller and Hein, 2025) needs no
outliers, so it catches kinds that nobody foresaw. It passes smooth and empty images, which lie near the
mean once blurred ones count as benign. A small classifier of honest images against outliers rejects those.
"""

import math
from collections.abc import Sequence
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cloneward.defenses.base import Owner
from cloneward.defenses.common.features import main_axes, reduce, reduced_shape, standardise
from cloneward.defenses.common.training import minimise
from cloneward.defenses.decoy.examples import mine, sample, splice_outliers
from cloneward.models.training.trainer import Recipe, Trainer, muon_with_adam
from cloneward.models.zoo import compact
from cloneward.synthetic.styles import Family
from cloneward.transforms.augmentations import augment
from cloneward_runtime.shape import ImageShape

_AXES = 256
_HIDDEN = 128
_SHRINKAGE = 0.05
_BATCH = 64
_DROPOUT, _MASKS = 0.3, 512
_SMOOTHING = 0.02
SHARES = 2000
_OBJECTING = 1.5
"""How many tails below honest images a classifier's objection begins."""
_VETO_RIDGE, _VETO_MARGIN, _VETO_WEIGHT = 0.1, 0.5, 20
_ROUND = 20
"""Steps between two searches for hard outliers."""
_RECIPE = Recipe(muon_with_adam, 3e-3, lambda done, step: min(step / 10, 1, 1.3 * (1 - done)), "fastest")
_FOR_SIMPLE_IMAGES = (56, 14, 14, 44)
"""How many honest images, fresh outliers, spliced images and hard outliers one step's batch has."""
_FOR_PHOTOGRAPHS = (48, 24, 0, 24)
"""A turned or spliced photograph is still a photograph, and rejecting those costs honest ones."""
Weights = tuple[float, float, float]
"""Of the distance, of the classifier of features, and of the network on pixels."""


class FeatureScore(nn.Module):
    """From scaled features to two scores an image. Both are higher for honest images."""

    def __init__(self, width: int) -> None:
        super().__init__()
        # The main axes of honest features. All other directions share one variance, which saves most work.
        self.axes = nn.Buffer(torch.zeros(width, min(_AXES, width)))
        # Along each axis, less that of the other directions, which comes last.
        self.precisions = nn.Buffer(torch.ones(min(_AXES, width) + 1))
        self.hidden, self.output = nn.Linear(width, _HIDDEN), nn.Linear(_HIDDEN, 1)

    def forward(self, scaled: Tensor) -> Tensor:
        squares = torch.cat([(scaled @ self.axes).square(), scaled.square().sum(1, keepdim=True)], 1)
        distance = (squares @ self.precisions[:, None]).clamp_min(1e-6)
        return torch.cat([-distance.log(), self._log_odds(scaled)], 1)

    def _log_odds(self, scaled: Tensor) -> Tensor:
        return self.output(self.hidden(scaled).relu())

    def fit(self, benign: Tensor, outliers: Tensor, steps: int, owner: Owner) -> None:
        self._fit_distance(benign)
        rng = owner.rng
        targets = torch.tensor([1 - _SMOOTHING, _SMOOTHING]).repeat_interleave(_BATCH).to(benign)
        # Drawing fresh masks would take as long as the rest of a step.
        masks = (torch.rand(_MASKS, benign.shape[1], generator=rng) > _DROPOUT).to(benign) / (1 - _DROPOUT)

        def loss() -> Tensor:
            rows = [sample(side, _BATCH, rng).mul_(sample(masks, _BATCH, rng)) for side in (benign, outliers)]
            return F.binary_cross_entropy_with_logits(self._log_odds(torch.cat(rows))[:, 0], targets)

        minimise({self: 2e-3}, loss, steps, "Training the gate", owner)

    def _fit_distance(self, benign: Tensor) -> None:
        axes, variances = main_axes(benign, self.axes.shape[1])
        total, width = benign.square().sum(1).mean(), benign.shape[1]
        floor = _SHRINKAGE * total / width + 1e-6
        rest = 1 / ((total - variances.sum()).clamp_min(0) / max(width - len(variances), 1) + floor)
        self.axes.copy_(axes)
        self.precisions.copy_(torch.cat([1 / (variances + floor) - rest, rest[None]]))


class PixelScore(nn.Module):
    """A classifier of reduced images with one class more than the model: the last is "outlier"."""

    def __init__(self, shape: ImageShape, classes: int) -> None:
        super().__init__()
        self.outlier_class, self.layers = classes, compact(reduced_shape(shape), classes + 1)

    def forward(self, reduced: Tensor) -> Tensor:
        return self.layers(0.4 + standardise(reduced) / 2)  # about the range of pixels

    def score(self, reduced: Tensor) -> Tensor:
        """The log-odds that an image is benign."""
        logits = self(reduced)
        return logits[:, :-1].logsumexp(1) - logits[:, -1]

    @torch.enable_grad()
    def fit(self, benign: Tensor, labels: Tensor, families: list[Family], steps: int, owner: Owner) -> None:
        """Learn reduced honest images against outliers, and mine the hardest of those as it goes."""
        rng, rounds = owner.rng, -(-steps // _ROUND)
        is_simple = ImageShape(*benign.shape[1:]).is_small_grayscale
        honest, drawn, spliced, hard = _FOR_SIMPLE_IMAGES if is_simple else _FOR_PHOTOGRAPHS
        trainer = Trainer(self.to(memory_format=torch.channels_last), _RECIPE)
        mined = mine(lambda batch: self.eval().score(batch.to(owner.device)), families, benign, rng)

        for done, (fresh, hardest) in enumerate(islice(mined, rounds), 1):
            rows = torch.randint(len(benign), (_ROUND, honest), generator=rng)
            parts = [benign[rows.flatten()], sample(fresh, _ROUND * drawn, rng)]
            parts.append(sample(hardest, _ROUND * hard, rng))
            if spliced:
                parts.append(splice_outliers(sample(benign, _ROUND * spliced, rng), rng))
            batches = torch.cat([part.unflatten(0, (_ROUND, -1)) for part in parts], 1)
            # Outliers are augmented too. Otherwise a blurred image would pass by that fact alone.
            batches = augment(batches.flatten(0, 1), "benign", rng).view_as(batches)
            classes = F.pad(labels[rows], (0, drawn + spliced + hard), value=self.outlier_class)

            for batch, targets in zip(batches.to(owner.device), classes.to(owner.device), strict=True):
                loss = F.cross_entropy(trainer.forward(batch), targets)
                trainer.step(loss, (trainer.steps + 1) / (rounds * _ROUND))
            owner.progress("Training the gate on pixels", done / rounds)

        self.eval().to(memory_format=torch.contiguous_format)


class Vetoes(nn.Module):
    """For each kind of image that got through, a plane with that kind behind it and no honest image."""

    def __init__(self, width: int, kinds: int) -> None:
        super().__init__()
        self.normals, self.offsets = nn.Buffer(torch.zeros(width, kinds)), nn.Buffer(torch.zeros(kinds))

    def forward(self, scaled: Tensor) -> Tensor:
        """How far each image lies behind the planes, in standard deviations of honest images."""
        return (self.offsets - scaled @ self.normals).relu().sum(1, keepdim=True)

    def fit(self, benign: Tensor, held_back: Tensor, kinds: Sequence[Tensor]) -> None:
        """Fisher's discriminants, each moved out beyond the oddest held-back image under any shift."""
        scatter = benign.T.cov() + _VETO_RIDGE * torch.eye(benign.shape[1], device=benign.device)
        gaps = torch.stack([benign.mean(0) - kind.mean(0) for kind in kinds], 1)
        normals = torch.linalg.solve(scatter, gaps)
        self.normals.copy_(normals / ((held_back @ normals).std(0) + 1e-6))
        self.offsets.copy_((held_back @ self.normals).amin(0) - _VETO_MARGIN)


class Gate(nn.Module):
    """The gate scores how familiar an image is, and holds a threshold for each strength."""

    def __init__(self, shape: ImageShape, width: int) -> None:
        super().__init__()
        self.shape, self.features = shape, FeatureScore(width)
        self.pixels: PixelScore | None = None
        self.vetoes: Vetoes | None = None
        self.weights = nn.Buffer(torch.tensor([1.0, 1.0, 0.0]))
        # A part counts by how far an image falls below usual honest ones, in units of their own lower tail.
        self.usual, self.tails = nn.Buffer(torch.zeros(3)), nn.Buffer(torch.ones(3))
        # The scores below which 0, 1/2000, 2/2000 ... of honest images fall, under their worst shift.
        self.thresholds = nn.Buffer(torch.zeros(SHARES + 1))

    @property
    def kind(self) -> str:
        return "features" if self.pixels is None else "both" if self.weights[1] else "pixels"

    def forward(self, images: Tensor, scaled: Tensor) -> Tensor:
        """The score, which is about 0 for a usual honest image and falls as images get stranger."""
        return self.add_up(self.parts(images if self.pixels is None else reduce(images, self.shape), scaled))

    def parts(self, reduced: Tensor, scaled: Tensor) -> Tensor:
        of_features = self.features(scaled)
        of_pixels = of_features[:, 0] * 0 if self.pixels is None else self.pixels.score(reduced)
        parts = torch.cat([of_features, of_pixels[:, None]], 1)
        return parts if self.vetoes is None else parts - _VETO_WEIGHT * self.tails * self.vetoes(scaled)

    def add_up(self, parts: Tensor) -> Tensor:
        """The classifiers can only object. They approve of many images unlike any that they trained on."""
        standard = (parts - self.usual) / self.tails
        objections = -F.leaky_relu(-standard[:, 1:] - _OBJECTING, 0.05)
        return torch.cat([standard[:, :1], objections], 1) @ self.weights

    def set_thresholds(self, weights: Weights, benign: Sequence[Tensor]) -> None:
        """From the `parts` of held-back images, one tensor for each shift."""
        usual, low = torch.cat(list(benign)).cpu().quantile(torch.tensor([0.5, 0.05]), 0)
        self.usual.copy_(usual)
        self.tails.copy_((usual - low).clamp_min(1e-2))
        self.weights.copy_(torch.tensor(weights))
        quantiles = [lower_confidence_quantiles(self.add_up(shifted).cpu()) for shifted in benign]
        self.thresholds.copy_(torch.stack(quantiles).amin(0))


def is_below(scores: Tensor, thresholds: Tensor, strength: Tensor) -> Tensor:
    """Return whether each image is rejected at this strength."""
    row = (strength * SHARES - 0.01).ceil().clamp(0, SHARES).long().view(1)
    return (scores < thresholds[row]) & (row > 0)


def lower_confidence_quantiles(scores: Tensor) -> Tensor:
    """Return, for each share, a score that fewer than that share of new images are likely to fall below.

    It is the quantile one standard error lower. Where that lies below the lowest score at hand,
    as with few images, an exponential tail takes over.
    """
    scores = scores.sort().values
    count = len(scores)
    shares = torch.linspace(0, 1, SHARES + 1).clamp_min(1e-6)
    expected = shares * (count + 1)
    rank = expected / (1 + ((1 - shares) / expected).sqrt())
    spread = (scores[count // 4] - scores[0]).item() / math.log(2 + count / 4)
    tail = max(spread, 1.0) * rank.clamp_max(1).log()
    return scores[(rank.long() - 1).clamp(0, count - 1)] + tail
