"""A clone on frozen backbones: a linear head fitted to the answers, and MEGA's generator for such a clone."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.attacks.base import Attacker
from cloneward.data.images import Images
from cloneward.models.backbones import Embedder, HeadClone
from cloneward.models.ridge import fit_ridge, group_sizes, leave_one_out, per_feature, solve_ridge
from cloneward.targets.oracle import Oracle, centred_logits

_AXES, _ROWS_FOR_AXES = 384, 1000
_SMALLEST_SHARE = 0.03
_GOOD_FIT = 0.85
_POOR_FIT, _CLOSE_FIT = 0.5, 0.9
"""Shares of the answers' variance that a head explains."""
_LEAST_KEPT, _MOST_KEPT, _KEPT_OF_LABELS = 0.2, 0.8, 0.6
"""Foreign images all lean towards a few classes. Only part of that lean carries over to real ones."""
_LEAST_LOGITS = 0.25
_LABEL_PENALTY = 0.3
STEPS, EXPLORATION = 4, 0.7
_STEP_LENGTH = 0.03
_SCALES = {8: 1.0, 2: 1.0, 1: 0.5}
"""The weight of a step's part that is so many times coarser than the gradient."""


class HeadTrainer:
    """A head's trainer keeps features in place of pixels, so it never drops an answer."""

    state_names = ("clone", "answers", "steps", "_features")

    def __init__(
        self, embedder: Embedder, classes: int, device: torch.device, real: Images | None, trims: bool = False
    ) -> None:
        """`real` are any images of the target's own kind. If it `trims`, it learns from `fitting_rows`."""
        self.clone = HeadClone(embedder, classes).to(device)
        self.answers = torch.empty(0, classes)
        self.steps = 0
        """How many answers the head was last fitted on."""
        self._embedder, self._device, self._real, self._trims = embedder, device, real, trims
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
        if self._from_labels:
            taught, accuracy, features = self._from_labels
            if weights is None:
                weights = taught
            else:  # where the labels alone do well, they mend some of the target's own mistakes
                spread = _spread(features @ weights[:-1] + weights[-1])
                weights = weights.lerp(spread * taught, accuracy**2 / 2)
        if weights is not None:
            self.clone.head.weight.copy_(weights[:-1].T)
            self.clone.head.bias.copy_(weights[-1])
        self.steps = len(self)

    def _from_answers(self) -> Tensor:
        """The weights, as features x classes, with the bias as the last row."""
        features = torch.cat([part.to(self._device) for part in self._features]).float()
        of_field = self._real is not None and self._real.labels is None
        targets = (field_targets if of_field else regression_targets)(self.answers).to(self._device)
        if self._trims:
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
    def _from_labels(self) -> tuple[Tensor, float, Tensor] | None:
        """The weights that labelled images teach, each one's accuracy when left out, and their features."""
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
        return weights / _spread(unseen), accuracy, features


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
        rows = fits.topk(int(0.7 * len(rows))).indices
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


def opening(budget: int) -> float:
    """Return how many plain images a head must have learnt from before it is good to steer by."""
    return min(0.15 * budget, 500)


def steered_scenes(
    rows: range, head: object, oracle: Oracle, attacker: Attacker, steps: int, straying: float = EXPLORATION
) -> Tensor:
    """Return these of the thief's scenes, moved by `steer` if the student is a head past its opening."""
    scenes = attacker.scenes.take(rows, oracle.shape).to(attacker.device)
    if rows and steps and isinstance(head, HeadTrainer) and head.steps >= opening(oracle.budget):
        return steer(scenes, head, attacker.rng, steps, straying) if attacker.may_steer() else scenes
    return scenes


@torch.enable_grad()
def steer(images: Tensor, head: HeadTrainer, rng: torch.Generator, steps: int, exploration: float) -> Tensor:
    """Raise the clone's score for a rarely named class in each image. This costs no query.

    Only the first backbone is run. It sees four images of one class at a time, at half their size,
    which takes a quarter of the work and suits a backbone of any kind.
    """
    guide = head.clone.embedder.backbones[0]
    half = guide.side // 2
    goals = _goals(head, -(-len(images) // 4), exploration, rng).to(images.device)
    small = _resized(images, (half, half))[torch.arange(4 * len(goals)) % len(images)]
    change = torch.zeros_like(small)
    for step in range(steps):
        moved = (small + change).clamp_(0, 1).requires_grad_()
        # A change that survives a shift and a mirror is likelier to move the target too.
        shifts = (0.05 * guide.side * (2 * torch.rand(2, generator=rng) - 1)).long().tolist()
        mosaics = _mosaics(moved).roll(shifts, (2, 3))
        mosaics = mosaics.flip(3) if step % 2 else mosaics
        (gradient,) = torch.autograd.grad(mosaics, moved, guide.gradient(mosaics, goals))
        change += _STEP_LENGTH * _like_a_photo(gradient)
    return (images + _resized(change[: len(images)], images.shape[2:])).clamp_(0, 1)


def _goals(head: HeadTrainer, count: int, exploration: float, rng: torch.Generator) -> Tensor:
    """Directions among the first backbone's features: a class's weights, plus noise of a like size.

    Without the noise, the images would show only the features that the clone knows to matter.
    """
    widths = head.clone.embedder.backbones[0].widths
    weights = F.normalize(head.clone.head.weight[:, : sum(widths)].cpu())
    named = head.answers.sum(0)
    classes = torch.multinomial(1 / (named + named.mean() / 2), count, replacement=True, generator=rng)
    sizes = per_feature((group_sizes(weights, widths) / torch.tensor(widths)).sqrt(), widths)
    return weights[classes] + exploration * sizes * torch.randn(count, sum(widths), generator=rng)


def _mosaics(images: Tensor) -> Tensor:
    """Lay each four images out as one, two by two."""
    _, channels, height, width = images.shape
    tiles = images.unflatten(0, (-1, 2, 2)).permute(0, 3, 1, 4, 2, 5)
    return tiles.reshape(-1, channels, 2 * height, 2 * width)


def _like_a_photo(gradient: Tensor) -> Tensor:
    """A step of fixed length, more in broad shapes than in pixels, and more in light than in hue."""
    size, step = gradient.shape[2:], torch.zeros_like(gradient)
    gradient = _greyer(gradient)
    for coarseness, weight in _SCALES.items():
        coarse = _resized(gradient, tuple(max(1, side // coarseness) for side in size))
        length = coarse.square().mean((1, 2, 3), keepdim=True).sqrt()
        step += weight * _resized(coarse / length.clamp_min(1e-20), size)
    return _greyer(step)


def _greyer(images: Tensor) -> Tensor:
    return images.lerp(images.mean(1, keepdim=True), 0.75)


def _resized(images: Tensor, size: tuple[int, ...]) -> Tensor:
    return F.interpolate(images, size, mode="bilinear", antialias=size[0] < images.shape[2])
