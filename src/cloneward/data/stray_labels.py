"""Labels that are probably slips. Each would add a class, and shift the numbers of the classes after it."""

import itertools
import re
import statistics
from collections import Counter
from collections.abc import Collection, Mapping

from cloneward.data.readers.raw import RawDataset, Split
from cloneward.data.wording import listed
from cloneward.errors import InputError

Label = int | str

_SPREADSHEET_ERROR = re.compile(r"#(REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!|N/A|SPILL!|ERROR!)|Err:\d{3}")
_UNLABELLED = re.compile(r"unlabell?ed|unsorted|no[ _]label", re.IGNORECASE)
_IF_MEANT = "If it is a class, list all the classes in classes.txt or class_names."


class LabelUses:
    """How often each label is used, and where."""

    def __init__(self, raw: RawDataset, columns: Mapping[Split, list[Label]], source_name: str) -> None:
        self._raw, self._columns, self._source_name = raw, columns, source_name
        self.by_split = {split: Counter(column) for split, column in columns.items()}
        self.counts = sum(self.by_split.values(), Counter())
        self._typical = statistics.median_high(self.counts.values())

    def is_rare(self, label: Label) -> bool:
        return self.counts[label] <= min(3, self._typical / 3)

    def show(self, label: Label) -> str:
        """The label, and the first place that has it."""
        split = next(split for split, counts in self.by_split.items() if label in counts)
        row, source = self._columns[split].index(label), self._raw.splits[split]
        if source.places:
            return f"{label!r} in {source.places[row]}"
        if isinstance(source.images, list) and (file := source.images[row].file):
            return f"{label!r} in {file.name}"
        part = "" if split == "all" else f"the {split} split of "
        return f"{label!r} in row {row} of {part}{self._source_name}"


def check_strays(
    labels: Collection[Label], numbers: Mapping[Label, int], uses: LabelUses, notes: list[str]
) -> None:
    """Raises for what is plainly a slip, and notes what may be meant. `numbers` has the numeric labels."""
    names = sorted(str(label) for label in labels if label not in numbers)
    if broken := next(filter(_SPREADSHEET_ERROR.fullmatch, names), None):
        raise InputError(f"The label {uses.show(broken)} is a spreadsheet's error. Correct it or remove it.")
    if names:
        _check_spellings(names, uses, notes)
        _check_names_among_numbers(names, numbers, uses, notes)
        if unlabelled := next(filter(_UNLABELLED.fullmatch, names), None):
            notes.append(f"The label {uses.show(unlabelled)} counts as a class. If it is none, rename it -1.")
        if rare := [name for name in names if uses.is_rare(name)]:
            notes.append(
                f"These labels have very few images, and are classes all the same: {_shown(rare, uses)}."
            )
    else:
        _check_gaps(numbers, uses, notes)
    trained = {numbers.get(label, label) for label in uses.by_split.get("train", ())}
    unseen = sorted((label for label in labels if numbers.get(label, label) not in trained), key=str)
    if trained and 0 < len(unseen) <= len(trained):
        notes.append(
            f"No training image has these labels, which are classes all the same: {_shown(unseen, uses)}."
        )


def _check_spellings(names: list[str], uses: LabelUses, notes: list[str]) -> None:
    def plain(name: str) -> str:
        return re.sub(r"[\s_]|-(?=.)", "", name.casefold()) or name  # `A-` is a grade

    for _, group in itertools.groupby(sorted(names, key=plain), plain):
        usual, *others = sorted(group, key=lambda name: -uses.counts[name])
        for other in others:
            together = any(usual in counts and other in counts for counts in uses.by_split.values())
            said = f"The labels {uses.show(other)} and {uses.show(usual)} differ only in spelling."
            if uses.is_rare(other) or not together:
                raise InputError(f"{said} Spell them alike. {_IF_MEANT}")
            if len(other) > 1:  # `A` and `a` are classes in sets of letters
                notes.append(f"{said} They are two classes.")


def _check_names_among_numbers(
    names: list[str], numbers: Mapping[Label, int], uses: LabelUses, notes: list[str]
) -> None:
    if len(numbers) <= len(names):
        return
    if all(map(uses.is_rare, names)):
        raise InputError(
            f"The label {uses.show(names[0])} is not a number, as nearly all others are. "
            f"Correct it. {_IF_MEANT}"
        )
    notes.append(f"The label {uses.show(names[0])} is not a number, so all labels are sorted as text.")


def _check_gaps(numbers: Mapping[Label, int], uses: LabelUses, notes: list[str]) -> None:
    labels = sorted((label for label in numbers if numbers[label] >= 0), key=numbers.__getitem__)
    values = [numbers[label] for label in labels]
    start = next((n for n in range(2, len(values)) if values[n] > 2 * values[n - 1] + 2), None)
    if start is None:
        return
    last, stray = values[start - 1], labels[start]
    said = f"The labels jump from {last} to {uses.show(stray)}."
    if numbers[stray] > 10 * last and len(labels) < 2 * start and all(map(uses.is_rare, labels[start:])):
        raise InputError(f"{said} Correct it, or mark the image as unlabelled with -1.")
    notes.append(f"{said} It counts as a class, as do the numbers between.")


def _shown(labels: Collection[Label], uses: LabelUses, most: int = 3) -> str:
    # Only those that are shown are looked for.
    return listed((uses.show(label) if n < most else "" for n, label in enumerate(labels)), most)
