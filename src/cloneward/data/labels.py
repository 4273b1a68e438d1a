"""Labels of any spelling as class numbers, the same in every split."""

import itertools
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cloneward.data.readers.parts import Part, Source, Split
from cloneward.errors import InputError, listed
from cloneward.limits import MAX_CLASSES, check_classes

Label = int | str
Names = tuple[str, ...] | None
UNLABELLED = -1
_SPREADSHEET_ERROR = re.compile(r"#(REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!|N/A|SPILL!|ERROR!)|Err:\d{3}")
_SAYS_UNLABELLED = re.compile(r"unlabell?ed|unsorted|no[ _]label", re.IGNORECASE)
_IF_MEANT = "If it is a class, list all the classes in classes.txt or class_names."


def as_number(label: Label) -> int | None:
    """Read a label as a whole number, as spreadsheets and numpy write it: `3.0`, `3,0` or `3.00e+00`."""
    if isinstance(label, int):
        return label
    if not re.fullmatch(r"[+-]?\d{1,18}(\.\d+|,00?)?([eE]\+\d\d?)?", label):
        return None
    number = Decimal(label.replace(",", "."))
    return int(number) if number == number.to_integral_value() else None


def as_text(value: object) -> str:
    """Return a name as text, in one Unicode form."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return unicodedata.normalize("NFC", text)


def plain_labels(part: Part, source: Source) -> list[Label]:
    """Return a whole number or a name for each image, from a row, a column or one-hot rows."""
    count, advice = len(part.images), "Give one class an image, as a whole number or a name."
    try:
        labels = np.asarray(part.labels)
    except ValueError:
        raise InputError(f"The labels in {source.name} differ in length. {advice}") from None
    if labels.size != count and labels.shape[:-1] == (count,) and labels.dtype.kind in "buif":
        tops = (labels == labels.max(1, keepdims=True)).sum(1)
        wrong = (tops != 1) | (labels.min(1) < 0) | ~np.isclose(labels.sum(1), 1, atol=0.01)
        if wrong.any():
            raise InputError(f"Row {wrong.argmax()} of the labels in {source.name} is not one-hot. {advice}")
        labels = labels.argmax(1)
    if labels.size != count or count not in labels.shape:
        raise InputError(f"{source.name} has {count:,} images, but labels of shape {labels.shape}. {advice}")

    def plain(row: int, value: Any) -> Label:
        if isinstance(value, str | bytes) and value:
            return as_text(value)
        if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
            return int(value)
        raise InputError(f"Label {row} in {source.name} is {value!r}. {advice}")

    return [plain(row, value) for row, value in enumerate(labels.ravel().tolist())]


def number_labels(source: Source, checked: bool = True) -> tuple[dict[Split, Tensor], Names]:
    """Return the class numbers of each labelled split, which may include UNLABELLED, and any names."""
    names = None if source.class_names is None else tuple(map(as_text, source.class_names))
    columns = {split: part.labels for split, part in source.splits.items() if part.labels}
    if not columns:
        return {}, names
    labels = _Labels(source, columns, names)
    if names is None and checked:  # a pool's labels are never used
        labels.check_strays()
    index, names = labels.in_order() if names is None else (labels.as_listed(names), names)
    check_classes(max(max(index.values()) + 1, len(names or ())), f"The list of labels in {source.name}")
    return {s: torch.tensor([index.get(x, UNLABELLED) for x in own]) for s, own in columns.items()}, names


class _Labels:
    """The labels that occur in a source, other than those that mean unlabelled."""

    def __init__(self, source: Source, columns: dict[Split, list[Label]], names: Names) -> None:
        self.source, self.note = source, source.notes.append
        self.by_split = {split: Counter(column) for split, column in columns.items()}
        self.counts = sum(self.by_split.values(), Counter())
        typical = statistics.median_high(self.counts.values())
        self.rare = {label for label, count in self.counts.items() if count <= min(3, typical / 3)}
        numbers = {label: as_number(label) for label in self.counts}
        if set(numbers.values()) != {-1, 1} or (names is not None and len(names) != 2):
            numbers = {label: n for label, n in numbers.items() if n != UNLABELLED or label in (names or ())}
        self.all = sorted(numbers, key=str)
        self.numbers = {label: number for label, number in numbers.items() if number is not None}
        self.words = [str(label) for label in self.all if label not in self.numbers]

    def show(self, label: Label) -> str:
        """The label, and the first place that has it."""
        split = next(split for split, counts in self.by_split.items() if label in counts)
        part = self.source.splits[split]
        row = part.labels.index(label)
        if part.places:
            return f"{label!r} in {part.places[row]}"
        within = "" if split == "all" else f"the {split} split of "
        return f"{label!r} in row {row} of {within}{self.source.name}"

    def as_listed(self, names: Sequence[str]) -> dict[Label, int]:
        position: dict[Label, int] = {name: place for place, name in enumerate(names)}
        unnamed = [label for label in self.all if label not in position]
        unnumbered = [label for label in self.all if not 0 <= self.numbers.get(label, -1) < len(names)]
        if unnamed and unnumbered:
            label = next((label for label in unnamed if label in unnumbered), unnamed[0])
            problem = f"The label {self.show(label)} is not among the {len(names):,} listed classes."
            raise InputError(f"{problem} Correct the label or the list.")
        return self.numbers if unnamed else position

    def in_order(self) -> tuple[dict[Label, int], Names]:
        if self.words:
            if empty := sorted(self.source.empty_classes):
                self.note(f"Empty folders count as classes: {listed(empty)}.")
            names = tuple(sorted({*map(str, self.all), *empty}))
            position = {name: number for number, name in enumerate(names)}
            return {label: position[str(label)] for label in self.all}, names
        values = sorted(set(self.numbers.values()))
        if values[0] >= 0 and values[-1] < MAX_CLASSES:
            return self.numbers, None
        if values[0] < 0 and values != [-1, 1]:
            problem = f"There is the label {self.show(min(self.numbers, key=self.numbers.__getitem__))}."
            raise InputError(f"{problem} Number classes from 0, and mark unlabelled images with -1.")
        self.note(f"The labels run from {values[0]} to {values[-1]}. They were numbered from 0, in order.")
        rank = {value: place for place, value in enumerate(values)}
        return {label: rank[number] for label, number in self.numbers.items()}, tuple(map(str, values))

    def check_strays(self) -> None:
        """Refuse what is plainly a slip, and note what may be meant."""
        words, numbers = self.words, self.numbers
        if broken := next(filter(_SPREADSHEET_ERROR.fullmatch, words), None):
            raise InputError(f"The label {self.show(broken)} is a spreadsheet's error. Correct or remove it.")
        self._check_spellings()
        if not words:
            self._check_gaps()
        elif len(numbers) > len(words):
            said = f"The label {self.show(words[0])} is not a number, as most others are."
            if self.rare.issuperset(words):
                raise InputError(f"{said} Correct it. {_IF_MEANT}")
            self.note(f"{said} All labels are sorted as text.")
        if unlabelled := next(filter(_SAYS_UNLABELLED.fullmatch, words), None):
            self.note(f"The label {self.show(unlabelled)} counts as a class. If it is none, rename it -1.")
        self._note_classes("Very few images have", [word for word in words if word in self.rare])
        trained = {numbers.get(label, label) for label in self.by_split.get("train", ())}
        unseen = [label for label in self.all if numbers.get(label, label) not in trained]
        if len(unseen) <= len(trained):
            self._note_classes("No training image has", unseen)

    def _note_classes(self, doubt: str, labels: Sequence[Label]) -> None:
        if labels:
            shown = listed([*map(self.show, labels[:3]), *labels[3:]], 3)
            self.note(f"{doubt} these labels, which are classes all the same: {shown}.")

    def _check_spellings(self) -> None:
        def plain(name: str) -> str:
            return re.sub(r"[\s_]|-(?=.)", "", name.casefold()) or name  # `A-` is a grade

        for _, group in itertools.groupby(sorted(self.words, key=plain), plain):
            usual, *others = sorted(group, key=lambda name: -self.counts[name])
            for other in others:
                together = any(usual in counts and other in counts for counts in self.by_split.values())
                said = f"The labels {self.show(other)} and {self.show(usual)} differ only in spelling."
                if other in self.rare or not together:
                    raise InputError(f"{said} Spell them alike. {_IF_MEANT}")
                if len(other) > 1:  # `A` and `a` are classes in sets of letters
                    self.note(f"{said} They are two classes.")

    def _check_gaps(self) -> None:
        labels = sorted((x for x in self.numbers if self.numbers[x] >= 0), key=self.numbers.__getitem__)
        values = [self.numbers[label] for label in labels]
        if start := next((n for n in range(2, len(values)) if values[n] > 2 * values[n - 1] + 2), None):
            last, beyond = values[start - 1], labels[start:]
            said = f"The labels jump from {last} to {self.show(beyond[0])}."
            if values[start] > 10 * last and len(beyond) < start and self.rare.issuperset(beyond):
                raise InputError(f"{said} Correct it, or mark the image as unlabelled with -1.")
            self.note(f"{said} It counts as a class, as do the numbers between.")
