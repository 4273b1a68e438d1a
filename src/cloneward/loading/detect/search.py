"""Choosing among the candidates by successive halving, with as few forward passes as will do.

They answer the same few images, those that are clearly worse drop out, and the rest answer twice as many.
Ties go to the most usual. Every class weighs the same. Errors decide first, and then the loss, which tells
candidates apart on far fewer images.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from cloneward.data.images import Dataset, Images
from cloneward.data.splits import concatenate
from cloneward.decisions import class_weights, decide
from cloneward.errors import InputError
from cloneward.loading.detect.candidates import Candidate
from cloneward.loading.detect.class_order import ClassMapping, better_order
from cloneward.loading.remembered import recall, remember
from cloneward.progress import ProgressCallback
from cloneward.randomness import generator
from cloneward.settings import Settings
from cloneward.targets.base import Target
from cloneward.targets.local import WrappedTarget, side_by_side

_VERSION = 1
"""Raise it when the search would choose otherwise, so that what it remembers is searched again."""
_TASK = "Detecting the preprocessing"
_BLIND_ANSWERS = 768
"""While no candidate shows skill, a round keeps only as many as gave this many answers between them."""
_KEPT_SIDE = 640
_MOST = 8192
"""Two candidates that so many images cannot tell apart are within a point of each other."""
_MOST_VALUES = 2**28
_CLASSES_AT_ONCE = 12
_IMAGES_AT_ONCE = 4
"""Of many classes, a dozen come first with this many images each, so that a wrong class order shows early."""
_FULL_WEIGHT = 8
"""A class with fewer images weighs less, or one stray image could outweigh a thousand."""
_FLAT = 0.5
"""Logits that vary less than this between images say that the input is far too faint."""
_SATURATED = 50.0
"""A lead of this many nats says that it is far too strong."""
_LEAST_GAIN = 0.015
"""In the root of the loss. Less than this is a tie, however steady."""
_CLEARLY_LOWER = 0.85
"""The share of another's mean loss that counts as clearly lower."""
Splits = dict[Dataset, list[Images]]
"""The same labelled images in each bit depth."""


class SearchOutcome(Settings):
    """The outcome of a search names each candidate by its position in the list."""

    winner: int
    predicted: tuple[int, ...] = ()
    """Its classes for the first images of the sample."""
    has_skill: bool = False
    rivals: tuple[int, ...] = ()
    """Those that the images could not rule out, and that answer differently. The likeliest is first."""
    alike: tuple[int, ...] = ()
    """Other ranges of pixels on which the model names the same classes."""


class _Score:
    """How well the model does under one candidate, and whether another does clearly better."""

    def __init__(
        self, candidate: Candidate, answers: Tensor, labels: Tensor, shares: Tensor, classes: ClassMapping
    ) -> None:
        """`labels` are the data's own, and `shares` say how common each is in all of the data."""
        self.candidate, threshold = candidate, candidate.target.threshold
        sizes = labels.bincount()
        weights = class_weights(labels) * sizes[labels].clamp(max=_FULL_WEIGHT)
        self.weights, self._shares = weights / weights.sum(), shares[labels]
        self._chance = float(labels.bincount(self.weights).max())
        self._guessing_loss = math.log(int(shares.count_nonzero()))

        logits = answers.double().clamp(min=1e-37).log()
        self.predicted = self._decided = decide(answers, threshold)
        if answers.shape[1] == sizes.count_nonzero() == 2 and candidate.target.gives_probabilities:
            self.predicted, logits = _balanced(logits, labels, shares, threshold or 0.5)
        # Classes in the wrong order would make the right preprocessing look as bad as any.
        labels = classes.refitted(labels, self.predicted).places(labels)
        moved = better_order(labels, self.predicted)
        labels = torch.tensor([moved.get(label, label) for label in labels.tolist()])
        self.reordered = bool(moved)

        self._right = (self.predicted == labels).double()
        margins = -logits.topk(2).values.diff()[:, 0]
        self._losses = -logits[torch.arange(len(labels)), labels].clamp(-7, 0)
        self._losses += 0.1 * (margins > _SATURATED)
        self.accuracy, self.loss = float(self.weights @ self._right), float(self.weights @ self._losses)
        centred = logits - self.weights @ logits
        self.is_flat = float(self.weights @ (centred.amax(1) - centred.amin(1))) < _FLAT
        self._margin = float(self.weights @ margins)
        self.is_promising = (self.accuracy >= 0.5 and self.loss < self._guessing_loss) or self.has_skill()

    def has_skill(self, doubt: float = 0) -> bool:
        """Whether it beats guessing by a wide margin, as the best of many wrong candidates keeps some skill.

        With a `doubt` of some standard errors, it tells whether more images might yet show that.
        """
        if not self._guessing_loss:
            return False
        chance = self._chance
        error = math.sqrt(chance * (1 - chance) * float(self.weights.square().sum()))
        margin = min(3 * chance, 0.3 * (1 - chance))
        needed = chance + (margin - doubt * error if doubt else max(margin, 3 * error))
        # A weak model shows its skill in its loss alone, with the classes as common as they really are.
        natural = self.weights * self._shares
        gain, gain_error = _mean(-self._shares.log() - self._losses, natural / natural.sum())
        return self.accuracy >= min(0.95, needed) or gain > max(2 * gain_error, 0.05)

    def beats(self, other: "_Score", accuracy: float = 2.5, loss: float = 2.5) -> bool:
        """Whether it leads by so many standard errors in `accuracy`, or else in the `loss`."""
        lead, error = self._accuracy_lead(other)
        if lead > accuracy * error:
            return True
        if lead < -error * (2 if other.is_flat else 0.5) or not self._loss_counts_against(other):
            return False
        lead, error = self._loss_lead(other)
        return lead > max(loss * error, _LEAST_GAIN)

    def may_overtake(self, other: "_Score") -> bool:
        gains = self._loss_counts_against(other) and sum(self._loss_lead(other)) > _LEAST_GAIN
        return gains or self.accuracy > other.accuracy or self._halves_the_loss(other)

    def differs_from(self, other: "_Score") -> bool:
        """Whether their answers differ so much that it would do harm to take one for the other."""
        if self.reordered or other.reordered:  # the class order is then what needs saying
            return False
        differences = self.predicted != other.predicted, self._decided != other._decided
        changed = max(float(self.weights @ rows.double()) for rows in differences)
        if self.candidate.name != other.candidate.name:
            return changed > 0.05 or self.beats(other, loss=1.5)
        # A hardened model takes a photo in any framing, so that only matters if it may cost accuracy.
        lead, error = self._accuracy_lead(other)
        return self.candidate.framing != other.candidate.framing and changed > 0.15 and lead + error > 0.02

    def is_only_more_confident(self, other: "_Score") -> bool:
        """Whether its logits merely grew with a stronger input, as many do whether or not that is right."""
        stronger = self.candidate.gain / other.candidate.gain
        plain = other.candidate.preprocessing.keeps_values
        if stronger < 1.5 or other.is_flat or self.candidate.is_stated:
            return False
        lead, error = self._accuracy_lead(other)
        if lead >= 0 and self._halves_the_loss(other) and len(self._right) - self._right.sum() >= 8:
            return False  # it pays for its errors and still gains, so the other is too unsure
        if plain and not other.candidate.for_photos:
            return lead <= 2.5 * error
        in_step = self._margin > other._margin * min(2, math.sqrt(stronger))
        return in_step and lead <= error and (plain or other.loss < other._guessing_loss / 2)

    def _halves_the_loss(self, other: "_Score") -> bool:
        return self.loss < min(other.loss / 2, other.loss - 0.12)

    def _loss_counts_against(self, other: "_Score") -> bool:
        mine, theirs = self.candidate, other.candidate
        if theirs.is_stated and not mine.is_stated:
            return False
        if mine.place > theirs.place and self.loss > _CLEARLY_LOWER * other.loss:
            return False  # roots favour an overconfident model, which the mean does not
        # Arrays were prepared for the model more often than not, so only errors speak for another framing.
        reframes = mine.framing != theirs.framing and theirs.framing == (0, 0) and not theirs.for_photos
        return not (reframes or self.reordered > other.reordered or self.is_only_more_confident(other))

    def _accuracy_lead(self, other: "_Score") -> tuple[float, float]:
        """With its standard error as in McNemar's test."""
        gains = self.weights * (self._right - other._right)
        return float(gains.sum()), float(gains.norm())

    def _loss_lead(self, other: "_Score") -> tuple[float, float]:
        """Roots tame the few huge losses, and the offset keeps tiny ones from counting."""
        return _mean((other._losses + 0.02).sqrt() - (self._losses + 0.02).sqrt(), self.weights)


class Search:
    """A search finds the candidate under which the model does best on a sample of labelled images."""

    def __init__(
        self, candidates: list[Candidate], splits: Splits, classes: ClassMapping, progress: ProgressCallback
    ) -> None:
        """The most usual candidate is first."""
        first, self._candidates, self._classes, self._progress = candidates[0], candidates, classes, progress
        self._samples = {depth: _balanced_sample(found) for depth, found in splits.items()}
        self.labels = labels = _labels(self._samples[first.data])
        counts = torch.cat([_labels(split) for split in splits[first.data]]).bincount()
        self._shares = counts.double() / counts.sum()
        self._answers: dict[Candidate, list[Tensor]] = {each: [] for each in candidates}
        self._failures: dict[Candidate, InputError] = {}
        self._enough = max(128, min(1024, 2**21 // first.preprocessing.shape.size))
        """Images on which candidates that answer alike are a tie."""
        self._batch = self._enough // 16
        """It does not depend on the number of threads, and so neither do the answers."""
        self._fewest = max(48, self._enough // 4, min(6 * len(labels.unique()), 384))
        """Images that the winner answers, so that classes in another order show."""

    def once(self) -> SearchOutcome:
        """Run it, unless an earlier command has run it on the same model, images and candidates."""
        target, sample = self._candidates[0].target, self._samples[self._candidates[0].data]
        if not isinstance(target, WrappedTarget):
            return self.run()
        listed = [(each.preprocessing, each.resizing, each.data.white) for each in self._candidates]
        labelled = sample.fingerprint(), self._shares.tolist(), self._classes
        question = repr((_VERSION, labelled, listed, target.output_spec, target.threshold))
        if not (outcome := recall(target.backend, question, SearchOutcome)):
            remember(target, question, outcome := self.run())
        return outcome

    def run(self) -> SearchOutcome:
        """Candidates enter once they differ from the best so far in one respect, or if that has no skill."""
        best, skilled = self._candidates[0], True
        waiting, finalists = list(self._candidates), list[Candidate]()
        while entering := [other for other in waiting if not skilled or other.is_near(best)]:
            waiting = [other for other in waiting if other not in entering]
            try:
                winner, rivals, ties = self._successive_halving(finalists + entering)
            except InputError:  # the model fails on each of them
                if not waiting:
                    raise
                skilled = False
                continue
            best, skilled = winner.candidate, winner.has_skill()
            finalists = [score.candidate for score in (winner, *rivals, *ties)]
        if not skilled and self._candidates[0] not in self._failures:
            (winner,), rivals = self._scores(self._candidates[:1], self._fewest), []
        if winner.candidate.is_stated:  # any other scaling has had its chance, and leaves no doubt
            rivals = [score for score in rivals if score.candidate.is_stated]
        self._progress(_TASK, 1)
        position = self._candidates.index
        return SearchOutcome(
            winner=position(winner.candidate),
            predicted=tuple(winner.predicted.tolist()),
            has_skill=skilled,
            rivals=tuple(position(score.candidate) for score in sorted(rivals, key=lambda score: score.loss)),
            alike=tuple(position(other) for other in self._candidates if self._is_alike(other, winner)),
        )

    def _is_alike(self, other: Candidate, winner: _Score) -> bool:
        steps, chosen = other.preprocessing, winner.candidate
        count = min(sum(map(len, self._answers[other])), len(winner.predicted))
        other_range = steps.pixel_range != chosen.preprocessing.pixel_range and not steps.standardises
        if count < 48 or not other_range or other in self._failures or chosen.is_stated:
            return False
        score, best = self._scores([other, chosen], count)
        return not score.is_flat and bool((score.predicted == best.predicted).double().mean() > 0.99)

    def _successive_halving(self, running: list[Candidate]) -> tuple[_Score, list[_Score], list[_Score]]:
        """The winner, its rivals and its ties. Only a rival, or a doubt of skill, takes every image."""
        count, ties = self._batch, list[_Score]()
        while True:
            scores = self._scores(running, count)
            scores.sort(key=lambda score: (-score.accuracy, score.reordered, score.loss))
            leader = scores[0]
            if leader.is_promising:
                scores = [score for score in scores if not _rules_out(leader, score, last=False)]
            else:  # with the classes in another order the right one looks worst, until that order shows
                scores = scores[: max(1, _BLIND_ANSWERS // count)]
            scores.sort(key=lambda score: (score.reordered, score.candidate.place))
            best, others, last = _winner(scores), list[_Score](), count >= len(self.labels)
            for score in scores:
                if score is best or (best.is_promising and _rules_out(best, score, last)):
                    continue
                contends = best is not scores[0] or score.may_overtake(best)
                early = not last and count < (self._enough if contends else self._enough // 4)
                (others if early or score.differs_from(best) else ties).append(score)
            if len(self._candidates) == 1 or best.has_skill():
                done = not others and count >= self._fewest
            else:
                done = count >= max(self._enough, self._fewest) and not leader.has_skill(doubt=2)
            if done or last:
                return best, others, ties
            running = [score.candidate for score in (best, *others)]
            count = 2 * count if others or count >= self._fewest else self._fewest

    def _scores(self, candidates: Sequence[Candidate], count: int) -> list[_Score]:
        """On the first `count` images. A wrong scale may overflow, and a wrong size may not fit."""
        count, failures = min(count, len(self.labels)), self._failures
        for each, answers in side_by_side(candidates[0].target, _answer, self._batches(candidates, count)):
            if isinstance(answers, InputError):
                failures.setdefault(each, answers)
            else:
                self._answers[each].append(answers)
            given = sum(map(len, self._answers.values())) * self._batch
            self._progress(_TASK, given / (given + 2 * self._enough))
        if not (working := [each for each in candidates if each not in failures]):
            raise failures[candidates[0]]
        known = self.labels[:count], self._shares, self._classes
        return [_Score(each, torch.cat(self._answers[each])[:count], *known) for each in working]

    def _batches(self, candidates: Sequence[Candidate], count: int) -> Iterator[tuple[Candidate, Images]]:
        """Those that each has yet to answer. A file is decoded once for them all."""
        for number, start in enumerate(range(0, count, self._batch)):
            originals, resized = {}, {}
            for each in candidates:
                if len(self._answers[each]) > number or each in self._failures:
                    continue
                if (data := each.data) not in originals:
                    originals[data] = self._samples[data][start : start + self._batch].remembering(_KEPT_SIDE)
                if (data, each.resizing) not in resized:
                    resized[data, each.resizing] = originals[data].resized(each.resizing).loaded()
                yield each, resized[data, each.resizing]


def _answer(own: Target, batch: tuple[Candidate, Images]) -> tuple[Candidate, Tensor | InputError]:
    """`own` is this thread's copy of the model."""
    candidate, images = batch[0], batch[1].floats()
    target = candidate.target.changed(backend=own.backend) if isinstance(own, WrappedTarget) else own
    try:
        return candidate, target.answer(images).probabilities
    except InputError as error:
        return candidate, error


def _rules_out(best: _Score, other: _Score, last: bool) -> bool:
    """The more usual the other is, the more evidence it takes. The `last` round has no images to wait for."""
    if other.candidate.place < best.candidate.place:
        return best.beats(other) if last else best.beats(other, accuracy=3, loss=4.5)
    if last and best.loss < other.loss * (1 if other.candidate.is_rare else _CLEARLY_LOWER):
        return True
    return best.beats(other, accuracy=1.5, loss=1) if last else best.beats(other, accuracy=3, loss=3)


def _winner(scores: Sequence[_Score]) -> _Score:
    """The most usual, which is the first, of those that are not likely to be worse than the best."""
    best = scores[0]
    for score in scores:
        if score.beats(best):
            best = score
    level = [score for score in scores if not best.beats(score)]
    level = [score for score in level if not score.reordered] or level
    return next((score for score in level if level[0].is_only_more_confident(score)), level[0])


def _mean(values: Tensor, weights: Tensor) -> tuple[float, float]:
    """The weighted mean and its standard error."""
    mean = weights @ values
    return float(mean), float((weights * (values - mean)).norm() / (1 - weights.square().sum()).sqrt())


def _balanced(logits: Tensor, labels: Tensor, shares: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """The decisions and log-probabilities of a two-class model, with its threshold between the classes.

    An owner may tune the threshold far from 0.5, or for one kind of error, and a wrong scaling could then
    do better there by luck. So errors count where both classes have as many. The loss forgives a threshold
    that lies between the stated one and the second class's share of the data.
    """
    scores, weights = logits[:, 1] - logits[:, 0], class_weights(labels)
    ordered, rows = scores.sort()
    median = ordered[weights[rows].cumsum(0) > 0.5 - 1e-9][0]
    low, high = torch.tensor([threshold, float(shares[labels.max()])]).logit(1e-6).aminmax()
    scores = scores - (weights @ scores).clamp(float(low) - 1, float(high) + 1)
    predicted = (logits[:, 1] - logits[:, 0] > median).long()
    return predicted, torch.stack([torch.zeros_like(scores), scores], 1).log_softmax(1)


def _balanced_sample(splits: list[Images]) -> Images:
    """Images of these splits in which the classes take turns, until the rarer ones run out."""
    samples = [split[_balanced_order(split)] for split in splits if split.shape == splits[0].shape]
    if len(samples) == 1:
        return samples[0]
    joined = concatenate(samples)
    return joined[_balanced_order(joined)]


def _labels(images: Images) -> Tensor:
    assert images.labels is not None
    return images.labels


def _balanced_order(images: Images) -> Tensor:
    rng = generator("search")
    shuffled = torch.randperm(len(images), generator=rng)
    present, labels = _labels(images)[shuffled].unique(return_inverse=True)
    labels, by_class = torch.randperm(len(present), generator=rng)[labels].sort(stable=True)
    sizes = labels.bincount()
    turn = torch.arange(len(labels)) - (sizes.cumsum(0) - sizes)[labels]
    group = turn // _IMAGES_AT_ONCE * len(present) + labels // _CLASSES_AT_ONCE
    order = shuffled[by_class[(group * _IMAGES_AT_ONCE + turn % _IMAGES_AT_ONCE).argsort(stable=True)]]
    return order[: _MOST if images.lazy else min(_MOST, _MOST_VALUES // images.shape.size)]
