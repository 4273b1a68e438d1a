"""Which of a source's images train and which are scored, and how far those overlap."""

import posixpath
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain, compress
from typing import Any

import numpy as np
import torch

from cloneward.data.images import Images, LazyImage, LazyImages
from cloneward.data.labels import UNLABELLED, as_number, plain_labels
from cloneward.data.readers.parts import Part, Source, Split, choose_splits
from cloneward.data.resize import stacked
from cloneward.errors import InputError, counted, listed
from cloneward.randomness import generator
from cloneward_runtime.outputs import Pixels

_MOST_OPENED = 50_000
"""Files of each split. Beyond this, an even sample of them is compared."""
_COMPARED_BYTES = (0, 2**13, 2**18)
_MAX_TEST_IMAGES = 10_000
_ENOUGH_TEST_IMAGES = 1_000


def join_parts(parts: Iterable[Part], source: Source) -> None:
    """Fill a source's splits from a reader's parts, and note those that are merged or left out."""
    parts = [part for part in parts if len(part.images)]
    if not parts:
        raise InputError(f"There are no images in {source.name}. Give at least one.")
    chosen = choose_splits(part.name for part in parts)
    used, unused = [p for p in parts if p.name in chosen], [p for p in parts if p.name not in chosen]
    # A model's classes are in the order of its training split.
    training_first = sorted(used, key=lambda part: chosen[part.name] != "train")
    names = next((part.class_names for part in training_first if part.class_names), None)
    source.class_names, splits = source.class_names or names, source.splits
    for split in dict.fromkeys(chosen[part.name] for part in used):
        splits[split] = _joined([part for part in used if chosen[part.name] == split], names, source)

    if "all" in splits and len(splits) > 1:  # images of no known split may fill a gap
        usable = {split for split, part in splits.items() if part.labels} or set(splits)
        rest = splits.pop("all")
        gap: Split = "test" if "train" in splits else "train"
        if gap == "train" or ("all" in usable and not {"test", "validation"} & usable):
            unused += [splits[gap]] if gap in splits else []
            splits[gap] = rest
            source.notes.append(f"{rest.origin} is of no known split, and became the {gap} split.")
        else:
            unused.append(rest)
    if unused:
        rule = f"Only one train, validation and test split is read from {source.name}"
        source.notes.append(f"{rule}, so these are not used: {listed(part.origin for part in unused)}.")


def _joined(parts: list[Part], class_names: Sequence[str] | None, source: Source) -> Part:
    """One part for those of a split, with plain labels that are numbered as in `class_names`."""
    first, origins = parts[0], [part.origin for part in parts]
    if other := next((part for part in parts if _form(part) != _form(first)), None):
        reason = f"{first.origin} and {other.origin} differ in their classes or their images"
        raise InputError(f"{source.name} holds several data sets: {reason}. Give the path of one.")
    if len({(posixpath.dirname(part.origin), part.name.lower()) for part in parts}) > 1:
        source.notes.append(f"These parts of {source.name} were merged: {listed(origins)}.")
    labels = [label for part in parts if part.labels is not None for label in plain_labels(part, source)]
    if first.class_names and class_names and first.class_names != class_names:
        # A class that the list lacks stays a name, and is refused with its place.
        numbers = {name: number for number, name in enumerate(class_names)}
        new: dict[Any, Any] = {n: numbers.get(name, name) for n, name in enumerate(first.class_names)}
        labels = [new.get(label, label) for label in labels]
    if {as_number(label) for label in set(labels)} == {UNLABELLED}:  # as Hugging Face withholds them
        source.notes.append(f"Every label in {listed(origins, 1) or source.name} is -1, which means none.")
        labels = []
    images, pieces = first.images, [part.images for part in parts]
    if len(pieces) > 1:
        images = list(chain(*pieces)) if isinstance(images, list) else np.concatenate(pieces)
    places = [place for part in parts for place in part.places]
    return _without_repeats(Part(first.name, listed(origins, 1), images, labels or None, places))


def _form(part: Part) -> tuple[Any, ...]:
    return part.class_names, part.labels is None, getattr(part.images, "shape", ())[1:]


def _without_repeats(part: Part) -> Part:
    """Tables may list an image file several times."""
    if not (part.places and isinstance(part.images, list)):
        return part
    rows: dict[str, int] = {}
    for row, image in enumerate(part.images):
        first = rows.setdefault(image.name, row)
        if part.labels and part.labels[row] != part.labels[first]:
            raise InputError(
                f"The image in {part.places[row]} is also listed as {part.labels[first]!r}, in "
                f"{part.places[first]}. Keep one label an image, or give the path of one table."
            )
    return part.take(list(rows.values()))


def assign_splits(splits: dict[Split, Images], notes: list[str]) -> tuple[dict[Split, Images], bool]:
    """Return the splits, among which is always `test`, and whether that had to be drawn at random."""
    classes = {split: set(own.labels.tolist()) for split, own in splits.items() if own.labels is not None}
    splits = {"train" if split == "all" else split: images for split, images in splits.items()}
    for split in ("test", "validation"):
        if classes and split in splits and split not in classes:
            notes.append(f"The {split} split has no labels, so it is not used.")
            del splits[split]
    are_disjoint = len(set[int]().union(*classes.values())) == sum(map(len, classes.values()))
    if len(classes) == len(splits) > 1 and are_disjoint:
        notes.append("The splits have no class in common, as in few-shot learning, so they were merged.")
        splits = {"train": concatenate(list(splits.values()))}
    if "test" not in splits and "validation" in splits:
        notes.append("There is no test split, so scores use the validation split.")
        splits["test"] = splits.pop("validation")
    if "test" in splits:
        return splits, False
    images = splits["train"]
    if len(images) == 1:
        return {"test": images}, False
    count = min(_MAX_TEST_IMAGES, max(len(images) // 5, min(len(images) // 2, _ENOUGH_TEST_IMAGES)))
    test, train = images.split(count, generator("split"))
    notes.append(
        f"The data has no test split, so it was split: {counted(len(test), 'image')} for scores and "
        f"{len(train):,} for training. A model that was trained on this data has seen both."
    )
    return {"train": train, "test": test}, True


def concatenate(splits: list[Images]) -> Images:
    """Join images of one shape. Files that are resized alike are still not decoded."""
    labelled = [split.labels for split in splits if split.labels is not None]
    labels = torch.cat(labelled) if len(labelled) == len(splits) else None
    lazy = [split for split in splits if isinstance(split, LazyImages)]
    if len(lazy) == len(splits) and len({(split.shape, split.specs) for split in lazy}) == 1:
        pictures = [picture for split in lazy for picture in split.pictures]
        return LazyImages(pictures, lazy[0].shape, lazy[0].specs, labels)
    batches = (split.pixels.numpy() for split in splits)
    return Images(stacked(batches, sum(map(len, splits)), splits[0].shape), labels)


def count_overlap(train: Images | None, test: Images) -> int:
    """Count the test images with an exact copy in training: by pixels in memory, or else by files."""
    if train is None:
        return 0
    if isinstance(train, LazyImages) and isinstance(test, LazyImages):
        sides = [train.pictures, test.pictures]
        for count in _COMPARED_BYTES:  # each test is dearer than the last, and sees only what that left
            sides = [side[:: len(side) // _MOST_OPENED + 1] if count else side for side in sides]
            keys = [[_content_key(image, count) for image in side] for side in sides]
            both = set(keys[0]) & set(keys[1])
            sides = [list(compress(sides[n], (key in both for key in keys[n]))) for n in (0, 1)]
        return len(sides[1])
    if any(isinstance(images, LazyImages) and not images.is_small for images in (train, test)):
        return 0  # files cannot be compared with pixels unless all are decoded
    known = set(map(_pixel_key, train.pixels.numpy()))
    return sum(_pixel_key(image) in known for image in test.pixels.numpy())


def _pixel_key(image: Pixels) -> int:
    """At 8 bits, since one split may be held as floats and the other as bytes."""
    return hash((image if image.dtype == np.uint8 else (255 * image).round().astype(np.uint8)).tobytes())


def _content_key(image: LazyImage, count: int) -> Hashable:
    """A file's size and `count` bytes from its middle, since different files often start alike."""
    if image.file is None:
        return image.content_key or _pixel_key(image.pixels(None))
    if not count:
        return image.file.size
    with image.file.open() as stream:
        stream.seek(max(0, image.file.size - count) // 2)
        return image.file.size, hash(stream.read(count))
