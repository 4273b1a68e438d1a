"""What an attacker can do to answers that a defense has touched, before any attack learns from them."""

from torch import Tensor

from cloneward.options.audit import Treatment
from cloneward.targets.oracle import Oracle, top_label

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


def with_filter(oracle: Oracle, treatment: Treatment) -> Oracle:
    wrappers = {"top-label": TopLabel, "average": Average, "floor": Floor}
    return oracle if treatment == "none" else wrappers[treatment](oracle)  # type: ignore[abstract]
