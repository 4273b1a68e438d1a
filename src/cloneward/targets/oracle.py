"""The only thing an attack sees: a target behind a budget and an answer mode."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.data.images import batch_size_for
from cloneward.decisions import decide
from cloneward.errors import BudgetError
from cloneward.targets.base import Answers, Target
from cloneward_runtime.shape import ImageShape

AnswerMode = Literal["probabilities", "label"]


class Oracle(ABC):
    """An oracle answers an attack's queries until their budget is spent."""

    shape: ImageShape
    classes: int
    mode: AnswerMode
    budget: int

    @property
    @abstractmethod
    def used(self) -> int: ...

    @abstractmethod
    def query(self, images: Tensor) -> Tensor:
        """One row of probabilities an image, on the images' device. In label mode each is one-hot."""

    @property
    def remaining(self) -> int:
        return self.budget - self.used

    @property
    def spent(self) -> float:
        """The used fraction of the budget, which is the clock that schedules run on."""
        return self.used / self.budget


def top_label(probabilities: Tensor, threshold: float | None = None) -> Tensor:
    """Return each answer as a one-hot row for the class that it names."""
    return F.one_hot(decide(probabilities, threshold), probabilities.shape[1]).float()


def abstained(answers: Tensor) -> Tensor:
    """Tell which rows are uniform, as a gate's abstention is."""
    return answers.amax(1) == answers.amin(1)


def centred_logits(probabilities: Tensor) -> Tensor:
    """Return logits with a mean of 0. A zero counts as a probability somewhat below the smallest other."""
    smallest = probabilities.where(probabilities > 0, 1).amin(1, keepdim=True).clamp(1e-30, 0.01)
    logs = probabilities.where(probabilities > 0, smallest / 10).log()
    return logs - logs.mean(1, keepdim=True)


class Meter:
    """A meter is the owner's record of one run's traffic."""

    def __init__(self, classes: int, samples_kept: int = 0) -> None:
        self.samples_kept = samples_kept
        self.queries = self.flagged = 0
        self.class_counts = torch.zeros(classes, dtype=torch.long)
        self.samples: list[Tensor] = []

    def record(self, images: Tensor, labels: Tensor, flagged: Tensor | None, budget: int) -> None:
        # Samples come from evenly spaced places in the budget, so they show how an attack develops.
        for number in range(len(self.samples), self.samples_kept):
            if (row := number * budget // self.samples_kept - self.queries) < len(images):
                self.samples.append(images[row].cpu().clone())
        self.queries += len(images)
        self.flagged += 0 if flagged is None else int(flagged.sum())
        self.class_counts += torch.bincount(labels.cpu(), minlength=len(self.class_counts))

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class MeteredOracle(Oracle):
    """This oracle clips each image to 0..1, counts it, and refuses a batch that would pass the budget."""

    def __init__(
        self,
        target: Target,
        budget: int,
        mode: AnswerMode,
        rng: torch.Generator,
        meter: Meter | None = None,
        on_answer: Callable[[], None] = lambda: None,
        told: bool = False,
        serve: Callable[[Tensor, Answers], Answers] | None = None,
    ) -> None:
        """If the attacker is `told` a gate's verdicts, a rejected image gets a uniform row in either mode."""
        self.shape, self.classes = target.shape, target.classes
        self.budget, self.mode, self._told = budget, mode, told
        self._target, self._rng, self._on_answer, self._serve = target, rng, on_answer, serve
        self._meter = meter or Meter(target.classes)
        self.unanswered = 0
        """The images of a batch that the target failed on."""

    @property
    def used(self) -> int:
        return self._meter.queries

    def query(self, images: Tensor) -> Tensor:
        if tuple(images.shape[1:]) != self.shape:
            raise ValueError(f"Queries must be Nx{self.shape}, not {tuple(images.shape)}.")
        if len(images) > self.remaining:
            raise BudgetError(f"The attack sent {len(images)} images with {self.remaining} queries left.")
        if not len(images):
            return images.new_zeros(0, self.classes)
        size = batch_size_for(self.shape, images.device)
        return torch.cat([self._ask(batch) for batch in images.detach().split(size)])

    def _ask(self, images: Tensor) -> Tensor:
        images = images.float().nan_to_num().clamp(0, 1).contiguous()
        self.unanswered = len(images)
        answers = self._target.answer(images, self._rng)
        self.unanswered = 0
        served = self._serve(images, answers) if self._serve else answers
        probabilities, threshold = served.probabilities, self._target.threshold
        self._meter.record(images, decide(probabilities, threshold), answers.flagged, self.budget)
        self._on_answer()
        rows = top_label(probabilities, threshold) if self.mode == "label" else probabilities
        if self._told and served.flagged is not None:
            return torch.where(served.flagged[:, None], 1 / self.classes, rows)
        return rows
