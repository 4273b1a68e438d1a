"""Numbering the data's classes as the model does, and noticing when they are plainly in another order."""

import csv
import io
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from cloneward.data.images import Dataset, Images
from cloneward.data.labels import as_text
from cloneward.errors import InputError
from cloneward.targets.base import Target

_LISTED = 40
_AS_TEXT = "in text order (1, 10, 2), as ImageFolder does"


def better_order(labels: Tensor, answers: Tensor) -> dict[int, int]:
    """Return the class that the model answers for each label that is plainly out of place, if any is."""
    pairs = Counter(zip(labels.tolist(), answers.tolist(), strict=True))
    sizes = Counter(labels.tolist())
    order, taken = dict[int, int](), set[int]()
    for label, answer in sorted(pairs, key=lambda pair: (-pairs[pair], pair[0] != pair[1])):
        if label not in order and answer not in taken and sizes[label] >= 3:
            order[label] = answer
            taken.add(answer)
    moved = {label: answer for label, answer in order.items() if label != answer}
    # One class moves alone where the data lacks the one before it, and then beyond the last label.
    is_possible = len(moved) >= 2 or any(answer > max(sizes) for answer in moved.values())
    # Any matching gains a little by luck, and a model that is fed wrongly mixes some classes up for good.
    before, after = sum(pairs[label, label] for label in moved), sum(pairs[pair] for pair in moved.items())
    gains_much = after >= max(8, 3 * before, 0.6 * sum(sizes[label] for label in moved))
    fits_most = sum(pairs[pair] for pair in order.items()) >= 0.6 * len(labels)
    return moved if is_possible and gains_much and fits_most else {}


def _usual_offset(labels: Tensor, answers: Tensor) -> int:
    """What the model's class most often exceeds the label by."""
    return int((answers - labels).mode().values)


def fits_far_better(given: Tensor, other: Tensor, answers: Tensor) -> bool:
    """Tell whether the `other` numbering of the same images is plainly the model's."""
    moved = given != other
    gained, lost = answers[moved & (answers == other)], int((moved & (answers == given)).sum())
    # A model that always names one class would favour whichever numbering gives that to the most images.
    return len(gained) >= max(8, 4 * lost, 0.3 * int(moved.sum())) and len(gained.unique()) > 1


def order_warning(labels: Tensor, answers: Tensor, names: Sequence[str] | None, classes: int) -> str | None:
    """Return a warning, with the fix, if the answers show the classes in another order than `names`."""
    if not (moved := better_order(labels, answers)):
        return None
    names = [*(names or ()), *map(str, range(len(names or ()), int(labels.max()) + 1))]
    renumbered = torch.tensor([moved.get(label, label) for label in labels.tolist()])
    before, after = (float((answers == given).float().mean()) for given in (labels, renumbered))
    examples = ", ".join(f"{names[label]!r} as class {moved[label]}" for label in sorted(moved)[:3])
    fix = "List the data's classes in the model's order with --class-order."
    present = labels.unique().tolist()
    places = {moved.get(label, label): names[label] for label in present}
    offset = _usual_offset(labels, answers)
    if classes > _LISTED >= offset > 0 and fits_far_better(labels, labels + offset, answers):
        fix = f"Add --class-order '{'?,' * offset}0..{classes - offset - 1}', which offsets them by {offset}."
    elif len(places) == len(present) and classes <= _LISTED:
        listed = io.StringIO()
        csv.writer(listed).writerow(places.get(place, "?") for place in range(max(places) + 1))
        fix = f"Add --class-order {shlex.quote(listed.getvalue().strip())}, or renumber the labels."
    return (
        f"The data's classes are in another order than the model's: it answers {examples}. "
        f"Reordered, its accuracy on {len(labels):,} images goes from {before:.0%} to {after:.0%}. {fix}"
    )


class TooFewClassesError(InputError):
    """The data has a label that the model cannot give."""


@dataclass(frozen=True)
class ClassMapping:
    """A class mapping gives each of the data's labels its place among the model's classes."""

    model: str = field(repr=False)
    classes: int
    data_names: tuple[str, ...] | None
    """The data's class names, in its own order."""
    present: tuple[int, ...]
    """The labels that occur in the data."""
    order: tuple[str, ...] | None = None
    """Its classes, by name or number, in the model's order. None leaves the labels as they are."""
    guess: str = ""
    """How the order was come by, in words, if neither the user nor the model stated it."""

    @classmethod
    def of(cls, target: Target, data: Dataset, stated: Sequence[str] | None) -> "ClassMapping":
        """The order that the user stated, else the model's own names if the data uses them too."""
        present, names = data.labels, target.undefended.class_names
        given = cls(target.name, target.classes, data.class_names, tuple(present))
        named = replace(given, order=tuple(map(as_text, stated or names or ())))
        if stated and len(stated) > target.classes:
            cause = f"--class-order lists {len(stated)} classes, but {target.name} has {target.classes}"
            raise InputError(f"{cause}. List one for each of its outputs.")
        if stated or (names and None not in map(named._place, present)):
            given = named
        elif data.pictures and not target.remote and len(present) == target.classes <= present[-1]:
            # A training script would have counted the folders from 0.
            given = given._listing(sorted(present, key=given._name), _AS_TEXT)
        given.places(torch.tensor(present))  # refuses a label that has no class
        return given

    def refitted(self, labels: Tensor, answers: Tensor) -> "ClassMapping":
        """This numbering or another usual one, if the model's `answers` to these labels plainly show it."""
        if self.order is not None and not self.guess:
            return self
        present, given = self.present, self.places(labels)
        offset = _usual_offset(given, answers)
        rivals = [self._listing(sorted(present, key=self._name), _AS_TEXT)] if self.data_names is None else []
        if self.order is not None:
            rivals.append(self._listing(present, "in the order of their numbers"))
        elif offset and present[0] + offset >= 0 and present[-1] + offset < self.classes:
            shifted = [None] * offset + [*range(max(-offset, 0), present[-1] + 1)]
            rivals.append(self._listing(shifted, f"with an offset of {offset}, as the model's answers show"))
        better = (rival for rival in rivals if fits_far_better(given, rival.places(labels), answers))
        return next(better, self)

    def _listing(self, labels: Sequence[int | None], guess: str) -> "ClassMapping":
        order = tuple("?" if label is None else self._name(label) for label in labels)
        return replace(self, order=order, guess=guess)

    @property
    def notes(self) -> tuple[str, ...]:
        """Names are numbered in order, so one that is missing shifts all after it."""
        count = len(self.data_names or ())
        if self.guess:
            return (f"The data's classes were numbered {self.guess}. --class-order overrides this.",)
        if self.order is not None or not 0 < count < self.classes:
            return ()
        named = f"The data names {count:,} of the model's {self.classes:,} classes"
        fix = "If they are not, the accuracy is too low: give --class-order."
        return (f"{named}, and they were taken to be its first {count:,}. {fix}",)

    def apply(self, data: Dataset) -> Dataset:
        if self.order is None:
            return data
        relabelled = {split: self.relabel(images) for split, images in data.splits.items()}
        return replace(data.with_splits(relabelled), class_names=self.names)

    @property
    def names(self) -> tuple[str, ...] | None:
        """The data's class names in the model's order."""
        if self.order is None:
            return self.data_names
        known = {self._place(label): name for label, name in enumerate(self.data_names or ())}
        return tuple(known.get(place, name) for place, name in enumerate(self.order))

    def relabel(self, images: Images) -> Images:
        return images if images.labels is None else images.with_labels(self.places(images.labels))

    def places(self, labels: Tensor) -> Tensor:
        """The model's class for each of the data's labels."""
        present, rows = labels.unique(return_inverse=True)
        places = {label: self._place(label) for label in present.tolist()}
        if unplaced := [self._name(label) for label, place in places.items() if place is None]:
            raise InputError(f"--class-order lacks the data's class {unplaced[0]!r}. List every class in it.")
        if self.order is None and max(places, default=0) >= self.classes:
            raise self._too_few(list(places))
        return torch.tensor(list(places.values()))[rows]

    def _name(self, label: int) -> str:
        names = self.data_names or ()
        return names[label] if label < len(names) else str(label)

    def _place(self, label: int) -> int | None:
        if self.order is None:
            return label
        by_name = any(name in self._places for name in self.data_names or ())
        return self._places.get(self._name(label) if by_name else str(label))

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.order or ())}

    def _too_few(self, present: list[int]) -> TooFewClassesError:
        low, high = present[0], present[-1]
        fix = (
            "Check that the data is this model's and holds no stray folder or label, "
            "and that the model scores every class, not only its top few."
        )
        if len(present) <= self.classes:
            example = f", such as --class-order {low}..{high}" if high - low + 1 == self.classes else ""
            fix = f"List the data's classes in the model's order with --class-order{example}."
        name = f" ({self._name(high)!r})" if self.data_names else ""
        has = f"{self.model} has {self.classes} classes, 0 to {self.classes - 1}"
        return TooFewClassesError(f"The data has labels up to {high}{name}, but {has}. {fix}")
