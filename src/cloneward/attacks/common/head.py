"""A clone on frozen backbones: each query is embedded once, and a linear head is fitted to the answers."""

from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.data.images import Images
from cloneward.models.backbones import Embedder, HeadClone
from cloneward.models.ridge import fit_ridge, group_sizes, leave_one_out, per_feature, solve_ridge
from cloneward.targets.oracle import centred_logits

_AXES, _ROWS_FOR_AXES = 384, 1000
_SHRINKING = 0.7
_SMALLEST_SHARE = 0.03
_GOOD_FIT = 0.85
_POOR_FIT, _CLOSE_FIT = 0.5, 0.9
"""Shares of the answers' variance that a head explains."""
_LEAST_KEPT, _MOST_KEPT, _KEPT_OF_LABELS = 0.2, 0.8, 0.6
"""Foreign images all lean towards a few classes. Only part of that lean carries over to real ones."""
_LEAST_LOGITS = 0.25
_LABEL_PENALTY = 0.3


class _LabelHead(NamedTuple):
    """What an attacker's labelled images teach with no query."""

    weights: Tensor
    """Features x classes, with the bias as the last row, scaled to scores of spread 1."""
    accuracy: float
    """On each image when it is left out."""
    features: Tensor


class HeadTrainer:
    """A head's trainer keeps features in place of pixels, so it never drops an answer."""

    state_names = ("clone", "answers", "steps", "_features")

    def __init__(
        self,
        embedder: Embedder,
        classes: int,
        device: torch.device,
        real: Images | None,
        robust: bool = False,
    ) -> None:
        """`real` are the attacker's images of the target's own kind, if it has any."""
        self.clone = HeadClone(embedder, classes).to(device)
        self.answers = torch.empty(0, classes)
        self.steps = 0
        """How many answers the head was last fitted on."""
        self._embedder, self._device, self._real, self._robust = embedder, device, real, robust
        self._features = [torch.empty(0, sum(embedder.widths), dtype=torch.float16)]

    @staticmethod
    def bytes_needed(embedder: Embedder, queries: int) -> int:
        """The features and their copies, and the linear system."""
        width = sum(embedder.widths)
        return 12 * queries * width + 8 * min(queries, width) ** 2

    def __len__(self) -> int:
        return len(self.answers)

    def add(self, images: Tensor, answers: Tensor) -> None:
        self._features.append(self._embedder(images, self._device))
        self.answers = torch.cat([self.answers, answers.cpu()])

    def predict(self, images: Tensor) -> Tensor:
        return self.clone(images).to(images.device)

    def train(self) -> None:
        """Fit the head afresh, on every answer so far and on the labels of any real images."""
        weights = self._from_answers() if len(self) else None
        if (labelled := self._from_labels) and weights is not None:
            spread = _spread(labelled.features @ weights[:-1] + weights[-1])
            # Where the labels alone do well, they mend some of the target's own mistakes.
            weights = weights.lerp(spread * labelled.weights, labelled.accuracy**2 / 2)
        elif labelled:
            weights = labelled.weights
        if weights is not None:
            self.clone.head.weight.copy_(weights[:-1].T)
            self.clone.head.bias.copy_(weights[-1])
        self.steps = len(self)

    def _from_answers(self) -> Tensor:
        features = torch.cat([part.to(self._device) for part in self._features]).float()
        of_field = self._real is not None and self._real.labels is None
        targets = (field_targets if of_field else regression_targets)(self.answers).to(self._device)
        if self._robust:
            rows = fitting_rows(features, targets)
            features, targets = features[rows], targets[rows]
        centre, skew = features.mean(0), targets.mean(0)
        features, targets = features.sub_(centre), targets - skew
        weights, explained = fit_ridge(features, targets, self._embedder.widths)
        if self._real is None and _are_labels(self.answers):  # their rare classes already count for more
            skew = _KEPT_OF_LABELS * skew
        elif self._real is None:
            weights, skew = _evened(weights, skew, targets, explained)
        return torch.cat([weights, (skew - centre @ weights)[None]])

    @cached_property
    def _from_labels(self) -> _LabelHead | None:
        real, classes, widths = self._real, self.answers.shape[1], self._embedder.widths
        # An image of a class that the target lacks has nothing to teach.
        if real is None or real.labels is None or not (usable := real.labels < classes).any():
            return None
        features = self._embedder.all(real, self._device)[usable].to(self._device, torch.float32)
        labels = real.labels[usable].to(self._device)
        targets, centre = F.one_hot(labels, classes).float(), features.mean(0)
        # So few labels cannot choose among the groups of features, so each has an equal say.
        scale = per_feature((len(widths) * group_sizes(features - centre, widths)).rsqrt(), widths)
        scaled = (features - centre) * scale
        weights = scale[:, None] * solve_ridge(scaled, targets - targets.mean(0), _LABEL_PENALTY)
        weights = torch.cat([weights, (targets.mean(0) - centre @ weights)[None]])
        unseen = leave_one_out(scaled, targets, _LABEL_PENALTY)
        accuracy = float((unseen.argmax(1) == labels).float().mean())
        return _LabelHead(weights / _spread(unseen), accuracy, features)


def regression_targets(answers: Tensor) -> Tensor:
    """Return the target's centred logits. Labels have none, and count for more in a rarely named class."""
    return _favouring_rare(answers) if _are_labels(answers) else centred_logits(answers)


def field_targets(answers: Tensor) -> Tensor:
    """Return targets for answers to real images: mostly the probabilities, on the scale of the logits.

    Those say most about the classes that an image may have. The logits help while a class has few answers.
    """
    logits, shares, classes = regression_targets(answers), _favouring_rare(answers), answers.shape[1]
    weight = max(_LEAST_LOGITS, classes / (classes + len(answers) / 4))
    return (shares * (_spread(logits) / _spread(shares))).lerp(logits, weight)


def _are_labels(answers: Tensor) -> bool:
    return bool(((answers == 0) | (answers == 1)).all())


def _favouring_rare(answers: Tensor) -> Tensor:
    return answers / (answers.sum(0) + 1) ** 0.4


def _evened(weights: Tensor, skew: Tensor, targets: Tensor, explained: float) -> tuple[Tensor, Tensor]:
    """The weights and the mean answer to use on real images, from those that fit foreign ones.

    The classes that foreign images hardly show come out too faint to win. So the worse a head explains
    its answers, the more its classes are brought to one scale, and the less of the mean is kept.
    """
    trust = min(max((explained - _POOR_FIT) / (_CLOSE_FIT - _POOR_FIT), 0), 1)
    scales = (targets.norm(dim=0) * weights.norm(dim=0)).sqrt() + 1e-12
    gains = (scales.mean() / scales).clamp_max(2) ** (1 - trust)
    return gains * weights, gains * skew * (_LEAST_KEPT + trust * (_MOST_KEPT - _LEAST_KEPT))


def fitting_rows(features: Tensor, targets: Tensor) -> Tensor:
    """Choose rows by trimmed least squares: fit, keep fewer of the best, and again, until those fit well.

    A row is judged by a fit that leaves it out, and a discarded row may come back.
    """
    rows, centred = torch.arange(len(features), device=features.device), features - features.mean(0)
    if len(rows) < 20:
        return rows
    sample = centred[:: -(-len(rows) // _ROWS_FOR_AXES)]
    variances, directions = (part[..., -_AXES:] for part in torch.linalg.eigh(sample @ sample.T))
    lengths = (variances.clamp_min(0) + 1e-6 * variances[-1] + 1e-12).sqrt()
    reduced = centred @ (sample.T @ (directions / lengths))
    reduced = F.pad(reduced / (reduced.square().sum(1).mean().sqrt() + 1e-12), (0, 1), value=3)
    targets = targets - targets.mean(0)
    best_fit, best_rows = -1.0, rows
    while len(rows) >= max(_SMALLEST_SHARE * len(features), 10):
        fits = F.cosine_similarity(_unseen_predictions(reduced, targets, rows), targets)
        if (fit := float(fits[rows].quantile(0.1))) > best_fit:
            best_fit, best_rows = fit, rows
        if fit > _GOOD_FIT:
            break
        rows = fits.topk(int(_SHRINKING * len(rows))).indices
    return best_rows


def _unseen_predictions(features: Tensor, targets: Tensor, rows: Tensor) -> Tensor:
    """Ridge regression on `rows`. Each of those is predicted from the others."""
    known = features[rows]
    inverse = torch.linalg.inv(known.T @ known + 0.3 * torch.eye(known.shape[1], device=known.device))
    predicted = features @ (inverse @ (known.T @ targets[rows]))
    leverage = (known @ inverse * known).sum(1, keepdim=True)
    predicted[rows] = (predicted[rows] - leverage * targets[rows]) / (1 - leverage)
    return predicted


def _spread(scores: Tensor) -> Tensor:
    return scores.var(1).mean().sqrt().clamp_min(1e-6)
