"""Choosing among preprocessings by how the model does with each on labelled images.

Accuracy decides. Confidence only breaks ties, since scaling the input up makes most networks more
confident whether or not the scale is right.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cloneward.data.images import Images
from cloneward.errors import InputError
from cloneward.loading.detect.class_order import better_order
from cloneward.progress import Progress
from cloneward.targets.wrapped import WrappedTarget

_FIRST_ROUND = 48
_SIGNIFICANT = 2.5
"""Standard errors by which one candidate must beat another, on the images where they differ."""
_MUTE = 0.5
"""Logits that span less than this say that the input is far too faint."""
_SATURATED = 50.0
"""A lead of this many nats says that it is far too strong."""
_CLEAR_LOSS = 0.1
_SAME_LOSS = 0.003


@dataclass(frozen=True)
class Choice:
    name: str
    target: WrappedTarget
    answers: Tensor
    """Its probabilities for the images, or for the first of them if those were enough."""
    fits: bool = True
    """False if nothing did clearly better than guessing."""
    rival: str | None = None
    """Another candidate that fits as well and answers differently."""
    tolerated: tuple[float, float] | None = None
    """Another range of pixels that the model does as well on, and that its callers may be sending."""


class Trial:
    def __init__(self, name: str, target: WrappedTarget) -> None:
        self.name, self.target = name, target
        self.kept = self.answers = torch.empty(0, target.classes)
        """Every answer so far, and those that were last graded."""
        steps = target.preprocessing
        self.intricacy = _CLEAR_LOSS / 2 * (any(steps.mean) + steps.bgr)
        """What its loss must make up for, against a mere range."""

    def extend(self, images: Images) -> None:
        assert images.labels is not None
        if len(images) > len(self.kept):
            self.kept = torch.cat([self.kept, self.target.answer_all(images[len(self.kept) :]).probabilities])
        self.grade(images.labels)

    def grade(self, labels: Tensor) -> None:
        """On as many of the first images as there are `labels`."""
        self.answers = self.kept[: len(labels)]
        # Classes in the wrong order would make the right preprocessing look as bad as any.
        order = better_order(labels, self.answers.argmax(1))
        labels = torch.tensor([order.get(label, label) for label in labels.tolist()])
        self.reordered = bool(order)
        self.right = self.answers.argmax(1) == labels
        logs = self.answers.clamp(min=1e-37).log()
        best, second = logs.topk(2).values.unbind(1)
        self.mute = bool((best - logs.amin(1)).median() < _MUTE)
        surprise = -logs[torch.arange(len(labels)), labels].clamp(-7, 0)
        self.losses = surprise + _CLEAR_LOSS * (best - second > _SATURATED)
        self.loss = float(self.losses.mean())

    def loses_to(self, other: "Trial") -> bool:
        losses, wins = int((other.right & ~self.right).sum()), int((self.right & ~other.right).sum())
        return losses - wins > _SIGNIFICANT * math.sqrt(losses + wins)


def detect(candidates: Mapping[str, WrappedTarget], images: Images, progress: Progress) -> Choice:
    """The first candidate is the plainest, and wins unless the images speak against it."""
    trials = [Trial(name, target) for name, target in candidates.items()]
    plain = trials[0]
    contenders = _contenders(trials, images, progress)
    contenders = [trial for trial in contenders if not trial.reordered] or contenders
    audible = [trial for trial in contenders if not trial.mute] or contenders
    lowest = min(trial.loss + trial.intricacy for trial in audible)
    best = next(t for t in audible if t is plain or t.loss + t.intricacy <= lowest + _SAME_LOSS)
    assert images.labels is not None
    if not beats_guessing(best, images.labels):
        plain.extend(images)
        return Choice(plain.name, plain.target, plain.answers, fits=False)
    return choice_of(best, contenders)


def choice_of(best: Trial, contenders: Sequence[Trial]) -> Choice:
    rival = rival_of(best, contenders)
    others = [trial.target.preprocessing for trial in contenders if trial is not best and not trial.mute]
    own = best.target.preprocessing.pixel_range
    ranges = (steps.pixel_range for steps in others if not any(steps.mean) and steps.pixel_range != own)
    return Choice(
        best.name, best.target, best.answers, True, rival.name if rival else None, next(ranges, None)
    )


def rival_of(best: Trial, contenders: Sequence[Trial]) -> Trial | None:
    """One that was not ruled out, and has a lower loss or gives other answers."""
    rivals = [
        trial
        for trial in contenders
        if trial.loss < best.loss - _CLEAR_LOSS
        or (trial.answers.argmax(1) != best.answers.argmax(1)).float().mean() > 0.15
    ]
    return min(rivals, key=lambda trial: trial.loss, default=None)


def _contenders(trials: list[Trial], images: Images, progress: Progress) -> list[Trial]:
    """Those not clearly less accurate than the leader. Most drop out on the first few images."""
    count = min(_FIRST_ROUND, max(len(images) // 4, 24))
    while True:
        failures = {}
        for place, trial in enumerate(trials):
            progress("Detecting the preprocessing", min(count / len(images), 1) * place / len(trials))
            try:
                trial.extend(images[:count])
            except InputError as error:  # a wrong scale may well overflow
                failures[trial] = error
        if len(failures) == len(trials):
            raise failures[trials[0]]
        trials = [trial for trial in trials if trial not in failures]
        leader = max(trials, key=lambda trial: int(trial.right.sum()))
        trials = [trial for trial in trials if not trial.loses_to(leader)]
        if count >= len(images):
            progress("Detecting the preprocessing", 1)
            return trials
        count *= 3


def beats_guessing(trial: Trial, labels: Tensor) -> bool:
    """By a wide margin: the best of many wrong conventions often keeps a little skill."""
    chance = int(labels.bincount().max()) / len(labels)
    error = math.sqrt(chance * (1 - chance) / len(labels))
    accuracy = float(trial.right.float().mean())
    return accuracy >= min(0.95, chance + max(3 * error, min(3 * chance, 0.3 * (1 - chance))))
