"""Named arrays: in a mapping, an .npz file or a folder of .npy files."""

import re
import tokenize
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cloneward.data.readers.filesystem import File, archive_tree
from cloneward.data.readers.raw import SPLIT_WORDS, RawDataset, RawSplit, Split, split_named
from cloneward.errors import InputError
from cloneward.limits import check_memory

IMAGE_KEYS = ("x", "images", "image", "imgs", "img", "data", "inputs", "features", "pixels", "pixelvalues")
LABEL_KEYS = ("y", "labels", "label", "targets", "target", "finelabels", "finelabel", "class", "category")
_NAME_KEYS = ("classnames", "labelnames", "targetnames", "classes")
_ROLES = {
    **dict.fromkeys((*IMAGE_KEYS, "xs", "arr0"), "images"),
    **dict.fromkeys((*LABEL_KEYS, "ys", "arr1"), "labels"),
    **dict.fromkeys(_NAME_KEYS, "names"),
}


def plain_key(key: object) -> str:
    return re.sub(r"[^a-z0-9]", "", str(key).lower())


def _parse_key(key: str) -> tuple[Split, str | None]:
    """`X_train`, `trainX` and `train_set_images` all mean the training images."""
    plain = plain_key(key)
    for word, split in SPLIT_WORDS.items():
        if match := re.fullmatch(f"{word}(?:set)?(.*)|(.*){word}", plain):
            return split, _ROLES.get(match[1] or match[2] or "x")
    return "all", _ROLES.get(plain)


def read_named_arrays(keys: Iterable[str], get: Callable[[str], Any], source_name: str) -> RawDataset:
    """`get` is called only for the keys that are used."""
    keys = list(keys)
    if "arr_2" in keys:
        raise InputError(
            f"The arrays in {source_name} have no names, and with more than two their order is no guide. "
            "Save them as x_train, y_train, x_test and y_test."
        )
    chosen: dict[tuple[Split, str], str] = {}
    for key in keys:
        split, role = _parse_key(key)
        if role and chosen.setdefault((split, role), key) != key:
            raise InputError(
                f"Both {chosen[split, role]!r} and {key!r} in {source_name} are {role}. Keep one."
            )
    if not chosen and len(keys) == 1:
        chosen["all", "images"] = keys[0]
    splits = {
        split: RawSplit(get(key), get(chosen[split, "labels"]) if (split, "labels") in chosen else None)
        for (split, role), key in chosen.items()
        if role == "images"
    }
    if not splits:
        raise InputError(
            f"Found no images in {source_name} among its keys ({', '.join(keys[:12]) or 'none'}). "
            "Name them x and y, or x_train, y_train, x_test and y_test."
        )
    raw = RawDataset(splits)
    if names := chosen.get(("all", "names")):
        raw.class_names = np.ravel(get(names)).tolist()
    if not raw.has_labels and len(keys) > len(chosen):
        unused = ", ".join(key for key in keys if key not in chosen.values())
        raw.notes.append(f"No labels were found among {unused}. Name them y to have accuracy measured.")
    return raw


def read_npy_files(files: Sequence[File], source_name: str) -> RawDataset:
    by_key = {}
    for file in files:
        key = file.path.stem
        if _parse_key(key)[0] == "all" != (split := split_named(*file.path.parent.parts[::-1])):
            key = f"{key}_{split}"
        by_key[key] = file
    if len(by_key) < len(files):
        raise InputError(f"{source_name} holds several sets of arrays. Give the folder of one.")
    return read_named_arrays(by_key, lambda key: _read_npy(by_key[key]), source_name)


def read_npz_files(files: Sequence[File], source_name: str) -> RawDataset:
    """One file, or one a split."""
    merged = RawDataset({})
    for file in files:
        raw = read_npy_files(archive_tree(file).files, file.name)
        if len(files) > 1 and set(raw.splits) == {"all"}:
            raw.splits = {split_named(file.path.stem): raw.splits["all"]}
        if len(files) > 1 and ("all" in raw.splits or raw.splits.keys() & merged.splits.keys()):
            listed = ", ".join(str(file.path) for file in files[:5])
            raise InputError(f"{source_name} holds several data sets ({listed}). Give the path of one.")
        merged.splits |= raw.splits
        merged.class_names = merged.class_names or raw.class_names
        merged.notes += raw.notes
    return merged


def _read_npy(file: File) -> NDArray[Any]:
    check_memory(file.size, file.name)
    with file.open() as stream:
        try:
            # Not np.load, which also opens archives, whose size has not been checked.
            return np.lib.format.read_array(stream, allow_pickle=False)
        except (ValueError, MemoryError, OverflowError, SyntaxError, tokenize.TokenError) as error:
            if "allow_pickle" in str(error):
                raise InputError(
                    f"{file.name} holds Python objects, and loading those can run code. "
                    "Save it as an array of numbers or strings, for instance after .astype(str)."
                ) from error
            raise InputError(f"{file.name} is cut short, or not a numpy array. Save it again.") from error
