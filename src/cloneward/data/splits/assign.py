"""Which images train and which are scored, whatever splits the source has."""

import itertools

import torch

from cloneward.data.images import Images
from cloneward.data.labels import label_columns
from cloneward.data.lazy import LazyPixels
from cloneward.data.readers.raw import RawDataset, Split
from cloneward.data.wording import counted
from cloneward.randomness import generator

MAX_TEST_IMAGES = 10_000
ENOUGH_TEST_IMAGES = 1_000


def place_unnamed(raw: RawDataset, source_name: str) -> None:
    """Images of no known split, beside some that have one, fill the gap or are left out."""
    if "all" not in raw.splits or len(raw.splits) == 1:
        return
    labelled = label_columns(raw, source_name).keys()
    usable, rest = labelled or raw.splits.keys(), raw.splits["all"]
    said = f"{rest.origin or source_name} has {counted(len(rest.images), 'image')} of no known split"
    split: Split = "test" if "train" in raw.splits else "train"
    if split == "train" or ("all" in usable and not {"test", "validation"} & usable):
        if split in raw.splits:
            raw.notes.append(f"The {split} split has no labels, so it is not used.")
        raw.splits[split] = rest
        raw.notes.append(f"{said}, which became the {split} split.")
    else:
        raw.notes.append(f"{said}, which were not used.")
    del raw.splits["all"]


def assign_splits(splits: dict[Split, Images], notes: list[str]) -> tuple[dict[Split, Images], bool]:
    """Gives a `test` split always, the others if there are images for them, and whether it drew the test."""
    splits = dict(splits)
    if any(images.labels is not None for images in splits.values()):
        for split in ("test", "validation"):
            if split in splits and splits[split].labels is None:
                notes.append(f"The {split} split has no labels, so it is not used.")
                del splits[split]
    if _share_no_class(list(splits.values())):
        notes.append("The splits have no class in common, as in few-shot learning, so they were merged.")
        splits = {"all": concatenate(list(splits.values()))}
    if "all" in splits:
        splits["train"] = splits.pop("all")
    if "test" not in splits and "validation" in splits:
        notes.append("There is no test split, so scores use the validation split.")
        splits["test"] = splits.pop("validation")
    if "test" in splits:
        return splits, False
    images = splits["train"]
    if len(images) == 1:
        return {"test": images}, False
    count = min(MAX_TEST_IMAGES, max(len(images) // 5, min(len(images) // 2, ENOUGH_TEST_IMAGES)))
    test, train = images.split(count, generator("split"))
    notes.append(
        f"The data has no test split, so it was split: {counted(len(test), 'image')} for scores and "
        f"{len(train):,} for training. A model that was trained on this data has seen both."
    )
    return {"train": train, "test": test}, True


def concatenate(splits: list[Images]) -> Images:
    labelled = [split.labels for split in splits if split.labels is not None]
    labels = torch.cat(labelled) if len(labelled) == len(splits) else None
    stores = [split.lazy for split in splits if split.lazy]
    if len(stores) == len(splits) and len({(lazy.shape, lazy.specs) for lazy in stores}) == 1:
        images = [image for lazy in stores for image in lazy.images]
        return Images(LazyPixels(images, stores[0].shape, stores[0].specs), labels)
    same_type = len({split.pixels.dtype for split in splits}) == 1
    return Images(torch.cat([split.pixels if same_type else split.floats() for split in splits]), labels)


def _share_no_class(splits: list[Images]) -> bool:
    classes = [set(images.labels.tolist()) for images in splits if images.labels is not None]
    overlap = any(first & second for first, second in itertools.combinations(classes, 2))
    return len(classes) == len(splits) > 1 and not overlap
