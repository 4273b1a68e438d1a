"""Accuracy and fidelity, overall and by class."""

import copy
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from cloneward.data.images import Images
from cloneward.decisions import balanced_accuracy, decide
from cloneward.evaluation.result import is_uneven
from cloneward.models.backbones import Embedder, HeadClone
from cloneward.progress import ProgressCallback, silent
from cloneward.randomness import generator

Fields = dict[str, Any]
"""Part of a result, by its names there."""
_EVALUATION_PIXELS = 2**27
_FEATURES = WeakKeyDictionary[Images, dict[Embedder, Tensor]]()


@dataclass(frozen=True, eq=False)
class EvalSet:
    """An evaluation set holds test images, of which every prefix is a fair sample, and the model's labels."""

    images: Images
    target_labels: Tensor
    threshold: float | None = None
    """The threshold at which those labels were decided, if the owner states one."""

    def first(self, count: int) -> "EvalSet":
        if count >= len(self.images):
            return self
        return EvalSet(self.images[:count], self.target_labels[:count], self.threshold)

    @property
    def classes(self) -> Tensor:
        """Each image's label or, on unlabelled data, the class that the model gives it."""
        return self.target_labels if self.images.labels is None else self.images.labels

    @property
    def balanced(self) -> bool:
        """Whether the classes are so uneven that the balanced scores are the ones to go by."""
        return is_uneven(self.classes.bincount().tolist())

    def decisions(self, clone: nn.Module) -> tuple[Tensor, float | None]:
        """The class that a clone gives each image, or -1 if it diverged, and any threshold that decided.

        A clone can rank the images as the model does and never cross the model's threshold, since its scores
        are on another scale. A thief would move the threshold. So a detector's clone gets that of three at
        which it agrees best with the model: the model's own, a half, and the one that flags as many images.
        """
        logits = logits_of(clone, self.images)
        is_detector = logits.shape[1] == 2 and (self.threshold is not None or self.balanced)
        if not (is_detector and logits.isfinite().all()):
            return logits.argmax(1).where(logits.isfinite().all(1), -1), None
        scores = logits.double().softmax(1)
        as_many = scores[:, 1].topk(min(int(self.target_labels.sum()) + 1, len(scores))).values[-2:].mean()
        tried = (self.threshold or 0.5, 0.5, float(as_many.clamp(1e-300, 1 - 1e-16)))
        threshold = max(tried, key=lambda each: balanced_accuracy(decide(scores, each), self.target_labels))
        return decide(scores, threshold), threshold

    def agreement(self, predicted: Tensor, labels: Tensor) -> float:
        """The plain or the balanced share of equal classes, whichever is the one to go by."""
        return balanced_accuracy(predicted, labels) if self.balanced else share(predicted == labels)

    def scores(self, predicted: Tensor) -> Fields:
        labels = self.images.labels
        return {
            "accuracy": None if labels is None else share(predicted == labels),
            "fidelity": share(predicted == self.target_labels),
            "balanced_accuracy": None if labels is None else balanced_accuracy(predicted, labels),
            "balanced_fidelity": balanced_accuracy(predicted, self.target_labels),
        }


def share(hits: Tensor) -> float:
    """Return the share of values that are true."""
    return int(hits.sum()) / len(hits)


def by_class(predicted: Tensor, labels: Tensor | None, classes: int) -> list[float | None]:
    """Return each class's recall, or None for a class that has no image."""
    if labels is None:
        return []
    hits = labels[predicted == labels].bincount(minlength=classes).tolist()
    sizes = labels.bincount(minlength=classes).tolist()
    return [hit / size if size else None for hit, size in zip(hits, sizes, strict=True)]


def calibration_of(probabilities: Tensor, labels: Tensor | None, bins: int = 15) -> Fields:
    """Measure the mean confidence and, with labels, the calibration error (Guo et al., 2017) and log loss."""
    confidence, predicted = probabilities.double().max(1)
    figures = {"confidence": float(confidence.mean())}
    if labels is not None:
        binned = (confidence * bins).long().clamp_max(bins - 1)
        gaps = binned.bincount(confidence - (predicted == labels).double())
        figures["calibration_error"] = float(gaps.abs().sum() / len(labels))
        figures["log_loss"] = float(-probabilities.gather(1, labels[:, None]).clamp_min(1e-12).log().mean())
    return figures


def frozen_copy(network: nn.Module) -> nn.Module:
    """Copy a network to score it, so that test images cannot touch its weights or statistics."""
    copied = copy.deepcopy(network).requires_grad_(False)
    for module in copied.modules():
        module.training = False  # a module from torch.export refuses eval()
    return copied


@torch.no_grad()
def logits_of(clone: nn.Module, images: Images) -> Tensor:
    """Return a clone's logits. Every head is scored on the same features, which no attack is given."""
    device = next(clone.parameters()).device
    if not isinstance(clone, HeadClone):
        return torch.cat([clone(batch).cpu() for batch in images.batches(device)])
    features = _FEATURES.setdefault(images, {})
    if clone.embedder not in features:
        features[clone.embedder] = clone.embedder.all(images, device)
    return torch.cat([clone.classify(rows).cpu() for rows in features[clone.embedder].split(256)])


def evaluation_images(test: Images, limit: int | None = None, progress: ProgressCallback = silent) -> Images:
    """Sample the test split, alike for every seed, so that repeats differ in the attack alone.

    Each class keeps its share, except that a rare one gets at least a twentieth of an even share.
    """
    count = limit or max(1000, min(10_000, _EVALUATION_PIXELS // test.shape.size))
    rng = generator("evaluation")
    if test.labels is None or count >= len(test):
        return test.sample(count, rng).loaded(progress)
    # Row numbers stand in for the pixels, which need not be copied to be shuffled.
    rows = Images(torch.arange(len(test)), test.labels).sample(len(test), rng).pixels
    labels, classes = test.labels[rows], test.labels.unique()
    reserved = torch.zeros(len(test), dtype=torch.bool)
    for label in classes if count >= len(classes) else ():
        reserved[(labels == label).nonzero()[: max(1, count // (20 * len(classes))), 0]] = True
    if not reserved[count:].any():
        return test[rows[:count]].loaded(progress)
    return test[torch.cat([rows[reserved], rows[~reserved]])[:count]].sample(count, rng).loaded(progress)
