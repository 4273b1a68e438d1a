"""What an attacker can do to answers that a defense has touched, before any attack learns from them."""

from collections.abc import Callable

import torch
from torch import Tensor

from cloneward.attacks.adaptive.recovery import DDaePlus, Imitation, PartialBayes
from cloneward.options.audit import Treatment
from cloneward.randomness import generator
from cloneward.targets.oracle import Oracle, abstained, top_label

REPEATS = 4


class ResponseFilter(Oracle):
    def __init__(self, oracle: Oracle) -> None:
        self._oracle = oracle
        self.shape, self.classes = oracle.shape, oracle.classes
        self.mode, self.budget = oracle.mode, oracle.budget

    @property
    def used(self) -> int:
        return self._oracle.used


class TopLabel(ResponseFilter):
    """Undoes every defense that keeps the top class, at the price of the scores."""

    def __init__(self, oracle: Oracle) -> None:
        super().__init__(oracle)
        self.mode = "label"

    def query(self, images: Tensor) -> Tensor:
        return top_label(self._oracle.query(images))


class Average(ResponseFilter):
    """Asks several times, which shrinks independent noise. Each repeat is paid for; labels become votes."""

    def __init__(self, oracle: Oracle) -> None:
        super().__init__(oracle)
        self._repeats = min(REPEATS, oracle.budget)
        self.budget = oracle.budget // self._repeats

    @property
    def used(self) -> int:
        return self._oracle.used // self._repeats

    def query(self, images: Tensor) -> Tensor:
        answers = self._oracle.query(images.repeat_interleave(self._repeats, 0))
        mean = answers.view(len(images), self._repeats, self.classes).mean(1)
        return top_label(mean) if self.mode == "label" else mean


class Floor(ResponseFilter):
    """Lifts exact zeros, whose logarithm would otherwise swamp a loss on logits."""

    def query(self, images: Tensor) -> Tensor:
        answers = self._oracle.query(images)
        if self.mode == "label":
            return answers
        smallest = answers.where(answers > 0, 1).amin(1, keepdim=True)
        floored = answers.maximum(smallest / 100)
        return floored / floored.sum(1, keepdim=True)


class Recovered(ResponseFilter):
    """Estimates what each answer was before the defense."""

    def __init__(
        self, oracle: Oracle, recover: Callable[[Tensor, torch.Generator], Tensor], seed: int
    ) -> None:
        super().__init__(oracle)
        self._recover, self._seed = recover, seed

    def query(self, images: Tensor) -> Tensor:
        rng = generator(self._seed, "recovery", self.used)  # so a resumed run needs no state of its own
        answers = self._oracle.query(images)
        if not len(answers):
            return answers
        recovered = torch.cat([self._recover(rows, rng) for rows in answers.cpu().split(64)])
        return torch.where(abstained(answers)[:, None], answers, recovered.to(answers))


def with_filter(
    oracle: Oracle, treatment: Treatment, imitate: Imitation | None = None, seed: int = 0
) -> Oracle:
    """`robust` and `told` are not filters: the first changes the training, and the second the oracle."""
    if treatment in ("bayes", "ddae") and imitate is not None:
        recover = PartialBayes(imitate) if treatment == "bayes" else DDaePlus(imitate, oracle.classes, seed)
        return Recovered(oracle, recover, seed)
    wrappers = {"top-label": TopLabel, "average": Average, "floor": Floor}
    return wrappers[treatment](oracle) if treatment in wrappers else oracle  # type: ignore[abstract]
