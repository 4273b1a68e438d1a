"""The way in for all data: scan a path, a name or a Python object, and then resize its images."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

from cloneward.data.arrays import array_pixels, channels_first, infer_pixel_max, lazy_arrays
from cloneward.data.decode import common_shape, lazy_image, read_start, survey_files
from cloneward.data.downloads import DOWNLOADS, download_named, fetch
from cloneward.data.images import Dataset, Images, LazyImages, evenly_spaced, shapes_of
from cloneward.data.labels import UNLABELLED, as_text, number_labels
from cloneward.data.readers.dispatch import read_path, read_tree
from cloneward.data.readers.filesystem import File, Tree, wrap_io_errors
from cloneward.data.readers.in_memory import read_object
from cloneward.data.readers.parts import Source, Split
from cloneward.data.resize import WHITE_16_BIT, ResizeSpec, as_floats, check_pixel_memory
from cloneward.data.splits import assign_splits, count_overlap, join_parts
from cloneward.errors import InputError, counted, listed
from cloneward.progress import ProgressCallback, silent
from cloneward.randomness import generator, seeded
from cloneward_runtime.decode import white_level
from cloneward_runtime.shape import ImageShape

DEMO_SAMPLE = Path(__file__).with_name("demo") / "fashion-mnist-sample.npz"

_CHECKED, _TRIED = 5000, 8
"""How many files of a large set are seen to start as an image does, and how many are decoded as a trial."""
_DARK = 16


def open_data(source: Any, fit: ResizeSpec | None = None, progress: ProgressCallback = silent) -> Dataset:
    """Read a data set, and split it if it has no test split. Its `notes` say what was decided."""
    fit = fit or ResizeSpec()
    return resize_data(scan_data(source, fit.shape, progress, fit.white), fit, progress)


def scan_data(
    source: Any,
    expected: ImageShape | None = None,
    progress: ProgressCallback = silent,
    white: int = WHITE_16_BIT,
) -> Dataset:
    """Find a data set's images, labels and splits. No file is decoded, so any resizing can still be tried."""
    if isinstance(source, Dataset):
        return source
    found, name = _read(source, progress)
    labels, class_names = number_labels(found)

    def at_depth(wanted: int) -> Dataset:
        notes = list(found.notes)
        read, measured = _unresized_splits(replace(found, notes=notes), labels, expected, wanted)
        splits, was_unsplit = assign_splits(read, notes)
        parts = splits.get("train"), splits["test"], splits.get("validation")
        summary = _summary(found, name, read, class_names)
        stretched = partial(at_depth, measured) if measured < wanted else None
        return Dataset(name, *parts, class_names, tuple(notes), summary, 0, was_unsplit, wanted, stretched)

    return at_depth(white)


def resize_data(data: Dataset, spec: ResizeSpec, progress: ProgressCallback = silent) -> Dataset:
    """Bring scanned images to one shape. Small data is decoded now, and other images when they are used."""
    notes, pictures, shapes = list(data.notes), data.pictures, data.image_shapes
    every = shapes if spec.shape or len(shapes) >= len(pictures) else shapes_of(pictures)
    shape = spec.shape or common_shape(list(map(spec.result, every)), notes)
    spec, at_once = spec.ending_in(shape), LazyImages(pictures, shape).is_small
    if not pictures:
        notes += [f"Images of {own} were brought to {shape}." for own in shapes if own != shape]
    elif any(own[1:] != shape[1:] for own in shapes):
        notes.append(f"Images of other sizes were brought to {shape}.")
    if at_once and shape not in shapes:
        held = [images for images in data.splits.values() if pictures or not images.lazy]
        check_pixel_memory(sum(map(len, held)), shape)
    resized: dict[str, Any] = {split: images.resized(spec) for split, images in data.splits.items()}
    if not at_once:  # what is cheap to find is better reported now than in the middle of an audit
        files = [image.file for image in pictures if image.file]
        for file in [*(file for file in files if not file.size), *evenly_spaced(files, _CHECKED)]:
            read_start(file)
        _note_darkness(LazyImages(evenly_spaced(pictures, _TRIED), shape, (spec,)).decode(notes=notes), notes)
    elif pictures:
        for split, images in resized.items():
            task = f"Reading the {split} images" if len(resized) > 1 else "Reading images"
            resized[split] = Images(images.decode(partial(progress, task), notes), images.labels)
        _note_darkness(resized["test"].pixels, notes)
    if overlap := count_overlap(resized.get("train"), resized["test"]):
        count = f"{'' if at_once else 'at least '}{overlap:,} of the {len(resized['test']):,}"
        notes.append(f"The training split has exact copies of {count} test images.")
    notes = list(dict.fromkeys(notes))
    return replace(data.with_splits(resized), notes=tuple(notes), overlap=overlap, stretched=None)


def open_images(
    source: Any,
    fit: ResizeSpec | None = None,
    progress: ProgressCallback = silent,
    class_names: Sequence[str] | None = None,
    prefer: Split = "train",
    notes: list[str] | None = None,
    white: int = WHITE_16_BIT,
) -> Images:
    """Read all of a source's images, or if it is split, the `prefer` split or else its training split.

    Named classes are numbered as in `class_names`, so that a folder that lacks one still agrees with the
    main data. What was read and skipped is added to `notes`.
    """
    fit = fit or ResizeSpec()
    if isinstance(source, Dataset):
        return (source.splits.get(prefer) or source.train or source.test).resized(fit)
    if isinstance(source, LazyImages):
        return source.resized(fit)
    found, name = _read(source, progress)
    found.class_names = found.class_names or class_names
    labels, own_names = number_labels(found, checked=prefer == "validation")
    split = min(found.splits, key=[prefer, "train", "all", "validation", "test"].index)
    found.splits = {split: found.splits[split]}
    if prefer != "validation" and UNLABELLED in labels.get(split, ()):  # a pool needs no labels
        labels = {}
    read, _ = _unresized_splits(found, labels, fit.shape, white)
    data = resize_data(Dataset(name, None, read[split], notes=tuple(found.notes)), fit, progress)
    if notes is not None:
        notes += [_summary(found, name, read, own_names), *(f"{name}: {note}" for note in data.notes)]
    numbers = {name: number for number, name in enumerate(class_names or ())}
    is_reordered = own_names != tuple(class_names or ()) and numbers.keys() >= set(own_names or ())
    if own_names and is_reordered and data.test.labels is not None:
        return data.test.with_labels(torch.tensor([numbers[name] for name in own_names])[data.test.labels])
    return data.test


def _read(given: Any, progress: ProgressCallback) -> tuple[Source, str]:
    """What a path, a name or an object holds, and its short name."""
    if not isinstance(given, str | os.PathLike):
        source = Source("the data")
        # A torch data set may draw random numbers, which must neither vary nor disturb the caller's.
        with seeded(generator("data")):
            join_parts(read_object(given, source), source)
        is_plain = isinstance(given, tuple | list | dict) or hasattr(given, "shape")
        return source, "arrays" if is_plain else type(given).__name__
    source = Source(text := os.fspath(given))
    # Path.expanduser raises on an unknown user.
    path = DEMO_SAMPLE if text == "demo" else Path(os.path.expanduser(text))  # noqa: PTH111
    with wrap_io_errors(text):
        exists = bool(text) and path.exists()
    if exists:
        read_path(path, source)
        return source, text if text == "demo" else as_text(os.fsencode(path.resolve().name))
    if name := download_named(text):
        read_tree(Tree(name, [File.on_disk(file) for file in fetch(name, progress)]), source)
        source.class_names = DOWNLOADS[name].class_names or source.class_names
        return source, name
    raise InputError(
        f"There is no file or folder {text!r}. Give a path, or one of: {', '.join(DOWNLOADS)}, demo."
    )


def _unresized_splits(
    source: Source, labels: dict[Split, Tensor], expected: ImageShape | None, white: int
) -> tuple[dict[Split, Images], int]:
    """Each split, and the top of the smallest depth that holds any 16-bit pixels.

    `expected` helps to tell an array's axes. 16-bit pixels are read up to `white`, unless they pass it.
    """
    notes, stored = source.notes, {split: part.images for split, part in source.splits.items()}
    lists = {split: own for split, own in stored.items() if isinstance(own, list)}
    arrays = {s: channels_first(x, expected, source) for s, x in stored.items() if not isinstance(x, list)}
    pixel_max = infer_pixel_max(list(arrays.values()), source) if arrays else 1
    if pixel_max == WHITE_16_BIT:
        measured = white_level(max(array.max() for array in arrays.values()))
        pixel_max = max(measured, white)
    else:
        measured = survey_files([x for own in lists.values() for x in own if isinstance(x, File)], notes)
    if (white := max(measured, white)) < WHITE_16_BIT:
        notes.append(f"The 16-bit pixels were read as {white.bit_length()}-bit, 0..{white}.")
    elif measured < white:
        notes.append(
            f"Pixels were read as 16-bit, 0..{white}, so the images are dark. If they are "
            f"{measured.bit_length()}-bit data, and the model expects that, scale them to the full range."
        )
    if not lists and len({array.shape[1:] for array in arrays.values()}) == 1:
        splits = {s: Images(array_pixels(x, pixel_max, source), labels.get(s)) for s, x in arrays.items()}
    else:
        lists = {s: [lazy_image(x, white) if isinstance(x, File) else x for x in lists[s]] for s in lists}
        lists |= {split: lazy_arrays(array, pixel_max, source) for split, array in arrays.items()}
        (first,) = shapes_of(lists[next(iter(stored))][:1])
        splits = {split: LazyImages(lists[split], first, (), labels.get(split)) for split in stored}
    for split in [split for split in splits if split in labels]:
        if count := int((labels[split] == UNLABELLED).sum()):
            where = "" if split == "all" else f" of the {split} split"
            notes.append(f"The label -1 means unlabelled, which left out {counted(count, 'image')}{where}.")
            splits[split] = splits[split][labels[split] != UNLABELLED]
    return splits, measured


def _summary(source: Source, name: str, splits: dict[Split, Images], names: Sequence[str] | None) -> str:
    counts = []
    for split in sorted(splits, key=get_args(Split).index):
        images, origin = splits[split], source.splits[split].origin
        count = counted(len(images), "image" if split == "all" else f"{split} image")
        is_telling = split != "all" and origin.rstrip("/") not in ("", split)
        counts.append(f"{count} from {origin}" if is_telling else count)
    labels = {label for each in splits.values() if each.labels is not None for label in each.labels.tolist()}
    shown = listed(names[label] if names else label for label in sorted(labels))
    classes = f"in {counted(len(labels), 'class')} ({shown})" if labels else "with no labels"
    read = f"{name} as {source.form}" if source.form else name
    return f"Read {read}: {', '.join(counts)}, {classes}."


def _note_darkness(pixels: Tensor, notes: list[str]) -> None:
    """Pillow keeps only the upper 8 bits of 16-bit colour, so its depth cannot be mended here."""
    if 0 < (brightest := float(as_floats(pixels.max()) * 255)) <= _DARK:
        notes.append(
            f"The images are nearly black, at most {brightest:.0f} of 255. "
            "If they are 10-bit or 12-bit data in 16-bit files, scale them to the full range."
        )
