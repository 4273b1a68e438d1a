"""Choosing among ways of feeding a model that is slow to ask, with as few forward passes as will do.

All candidates answer the same few images, those that are clearly worse drop out, and the rest answer twice
as many. The model has seen its training images, so its loss on them tells candidates apart long before
its accuracy does.
"""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import torch
from torch import Tensor

from cloneward.data.images import Images
from cloneward.devices import one_thread
from cloneward.errors import InputError
from cloneward.loading.detect.trials import Trial
from cloneward.targets.backends.base import Backend
from cloneward.targets.backends.torch import ModuleBackend

FIRST_ROUND = 6
_BATCH = 6
"""Fixed, so that the answers do not depend on the number of threads."""
_MOST_THREADS = 8
_SURE = 3.0
"""Standard errors by which a candidate must trail to drop out."""
_LIKELY = 1.5
"""And by which one must lead at the end, to be preferred to a more usual one."""
_LEAST_GAIN = 0.015
"""In the root of the loss. Less than this is a tie, however steady."""
_HOPELESS = 1.5
"""Nats an image. A few huge losses have a huge standard error, and are telling all the same."""
_FAIR_SAMPLE = 24
_LONG_RUN = 48


class Entrant(Trial):
    """A candidate, with the trial images as it is to see them."""

    images: Images
    rank: int = 0
    """Its place in the race. The most usual comes first."""

    @property
    def is_plain(self) -> bool:
        return self.target.preprocessing.pixel_range == (0, 1) and not self.intricacy

    def gain(self) -> float:
        return abs(sum(self.target.preprocessing.affine()[0]))


def thread_count(backend: Backend) -> int:
    """Each thread runs whole batches by itself. A function may not be safe for that."""
    return min(torch.get_num_threads(), _MOST_THREADS) if backend.shareable else 1


class Race:
    def __init__(self, backend: Backend, labels: Tensor, progress: Callable[[float], None]) -> None:
        self._labels, self._progress = labels, progress
        shares = labels.bincount() / len(labels)
        self._guessing_loss = float(torch.special.entr(shares).sum())
        self._threads = thread_count(backend)
        self._backends: SimpleQueue[Backend] = SimpleQueue()
        for thread in range(self._threads):
            # A module may keep something on itself during a forward pass. onnxruntime is safe for threads.
            self._backends.put(
                copy.deepcopy(backend) if thread and isinstance(backend, ModuleBackend) else backend
            )

    def finalists(self, entrants: Sequence[Entrant], first: int = FIRST_ROUND) -> list[Entrant]:
        """Those that were not beaten, in the given order, which is the most usual first."""
        left, count = list(entrants), first
        for rank, entrant in enumerate(entrants):
            entrant.rank = rank
        while True:
            count = len(self._labels) if count > 0.7 * len(self._labels) else count
            left = self.extend(left, count)
            left = self._unbeaten(left, count)
            if len(left) == 1 or count == len(self._labels):
                return left
            count *= 2

    def extend(self, entrants: Sequence[Entrant], count: int) -> list[Entrant]:
        """Grade each on the first `count` images. Gives those that the model did not fail on."""
        count = min(count, len(self._labels))
        decoded: dict[tuple[int, int], Images] = {}
        tasks = []
        for entrant in entrants:
            done = len(entrant.kept)
            if done < count:
                key = id(entrant.images), done
                images = decoded[key] = decoded.get(key) or entrant.images[done:count].loaded()
                tasks += [
                    (entrant, images[start : start + _BATCH]) for start in range(0, len(images), _BATCH)
                ]
        failures: dict[Trial, InputError] = {}
        with one_thread(), ThreadPoolExecutor(self._threads) as pool:
            mapping: Callable[..., Iterable[Tensor | InputError]] = pool.map if self._threads > 1 else map
            for place, answers in enumerate(mapping(self._answer, tasks)):
                entrant = tasks[place][0]
                if isinstance(answers, InputError):
                    failures.setdefault(entrant, answers)
                elif entrant not in failures:
                    entrant.kept = torch.cat([entrant.kept, answers])
                self._progress((place + 1) / len(tasks) * count / len(self._labels))
        if len(failures) == len(entrants):
            raise failures[entrants[0]]
        left = [entrant for entrant in entrants if entrant not in failures]
        for entrant in left:
            entrant.grade(self._labels[:count])
        return left

    def _answer(self, task: tuple[Entrant, Images]) -> Tensor | InputError:
        entrant, images = task
        target = copy.copy(entrant.target)
        target.backend = self._backends.get()
        try:
            return target.answer(images.floats()).probabilities
        except InputError as error:  # a wrong scale may overflow, and a wrong size may not fit
            return error
        finally:
            self._backends.put(target.backend)

    def _unbeaten(self, entrants: list[Entrant], count: int) -> list[Entrant]:
        accurate = max(entrants, key=lambda entrant: int(entrant.right.sum()))
        if count >= _FAIR_SAMPLE:
            entrants = [entrant for entrant in entrants if not entrant.loses_to(accurate)]
        leader = min(entrants, key=lambda entrant: float(entrant.losses.sqrt().mean()))
        # With the classes in another order the right candidate has the worst loss, until that order shows.
        if leader.right.float().mean() < 0.5 or leader.loss >= self._guessing_loss:
            return entrants
        entrants = [entrant for entrant in entrants if not _beats(leader, entrant, _SURE)]
        left: list[Entrant] = []
        for entrant in entrants:
            if count < _FAIR_SAMPLE or not any(_cannot_overtake(entrant, usual) for usual in left):
                left.append(entrant)
        return left


def winner(finalists: Sequence[Entrant]) -> Entrant:
    """The most usual, unless another is likely to be better."""
    best, *others = [entrant for entrant in finalists if not entrant.reordered] or finalists
    for other in others:
        # Plain pixels need only do about as well as a stronger scaling.
        needed = -1 if other.is_plain else 2
        if _beats(other, best, _LIKELY) or (_is_fainter(other, best) and _more_right(other, best) >= needed):
            best = other
    return best


def _lead(one: Entrant, other: Entrant) -> tuple[float, float]:
    """How much better `one` does on the same images, and the standard error. Roots tame rare losses."""
    gains = other.losses.sqrt() - one.losses.sqrt()
    return float(gains.mean()), float(gains.std()) / math.sqrt(len(gains))


def _is_fainter(one: Entrant, other: Entrant) -> bool:
    """A stronger input makes many networks more confident, whether or not it is right."""
    return 1.5 * one.gain() < other.gain() and not one.mute


def _beats(one: Entrant, other: Entrant, errors: float) -> bool:
    if other.loss - one.loss > _HOPELESS and _more_right(one, other) >= 3:
        return True
    lead, error = _lead(one, other)
    # A long run with no gain in accuracy ends the chances of a less usual candidate, plain pixels aside.
    spent = len(other.right) >= _LONG_RUN and one.rank < other.rank and not other.is_plain
    on_accuracy = _is_fainter(other, one) and not spent
    return lead > max(errors * error, _LEAST_GAIN) and _more_right(one, other) >= (2 if on_accuracy else 0)


def _more_right(one: Entrant, other: Entrant) -> int:
    return int(one.right.sum() - other.right.sum())


def _cannot_overtake(entrant: Entrant, usual: Entrant) -> bool:
    if _is_fainter(entrant, usual) or _more_right(entrant, usual) > 0:
        return False
    lead, error = _lead(entrant, usual)
    return lead + error < 0 or lead + _SURE * error < _LEAST_GAIN
