"""The way in for all data: scan a path, a name or a Python object, and then resize its images."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

from torch import Tensor

from cloneward.data.arrays import array_pixels, channels_first, infer_pixel_max, lazy_array
from cloneward.data.decode import common_shape, lazy_image, read_start, survey_files, white_level
from cloneward.data.downloads import DOWNLOADS, download_named, fetch
from cloneward.data.images import Dataset, Images, evenly_spaced, shapes_of
from cloneward.data.labels import UNLABELLED, as_text, number_labels, renumber
from cloneward.data.lazy import LazyPixels
from cloneward.data.readers.dispatch import read_path, read_tree
from cloneward.data.readers.filesystem import File, Tree, wrap_io_errors
from cloneward.data.readers.in_memory import SOURCE_NAME, read_object
from cloneward.data.readers.raw import RawDataset, Split
from cloneward.data.resize import WHITE_16_BIT, ResizeSpec, as_floats, check_pixel_memory
from cloneward.data.splits import assign_splits, count_overlap, place_unnamed
from cloneward.errors import InputError, counted, listed
from cloneward.progress import ProgressCallback, silent
from cloneward.randomness import generator, seeded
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
    raw, name, source_name = _read_source(source, progress)
    labels, class_names = number_labels(raw, source_name)

    def at_depth(wanted: int) -> Dataset:
        notes = list(raw.notes)
        unlabelled, measured = _unresized_splits(raw, expected, source_name, wanted, notes)
        read = {s: _labelled_rows(x.with_labels(labels.get(s)), s, notes) for s, x in unlabelled.items()}
        splits, was_unsplit = assign_splits(read, notes)
        parts = splits.get("train"), splits["test"], splits.get("validation")
        summary = _summary(raw, name, read, class_names)
        stretched = partial(at_depth, measured) if measured < wanted else None
        return Dataset(name, *parts, class_names, tuple(notes), summary, 0, was_unsplit, wanted, stretched)

    return at_depth(white)


def resize_data(data: Dataset, spec: ResizeSpec, progress: ProgressCallback = silent) -> Dataset:
    """Bring scanned images to one shape. Small data is decoded now, and other images when they are used."""
    notes, pictures, shapes = list(data.notes), data.pictures, data.image_shapes
    every = shapes if spec.shape or len(shapes) >= len(pictures) else shapes_of(pictures)
    shape = spec.shape or common_shape(list(map(spec.result, every)), notes)
    spec, at_once = spec.ending_in(shape), LazyPixels(pictures, shape).is_small
    if not pictures:
        notes += [f"Images of {own} were brought to {shape}." for own in shapes if own != shape]
    elif any(own[1:] != shape[1:] for own in shapes):
        notes.append(f"Images of other sizes were brought to {shape}.")
    if at_once and shape not in shapes:
        held = [images for images in data.splits.values() if pictures or not images.lazy]
        check_pixel_memory(sum(map(len, held)), shape)
    resized = {split: images.resized(spec) for split, images in data.splits.items()}
    if not at_once:  # what is cheap to find is better reported now than in the middle of an audit
        files = [image.file for image in pictures if image.file]
        for file in [*(file for file in files if not file.size), *evenly_spaced(files, _CHECKED)]:
            read_start(file)
        _note_darkness(LazyPixels(evenly_spaced(pictures, _TRIED), shape, (spec,)).decode(notes=notes), notes)
    elif pictures:
        for split, images in resized.items():
            assert images.lazy is not None
            task = f"Reading the {split} images" if len(resized) > 1 else "Reading images"
            resized[split] = Images(images.lazy.decode(partial(progress, task), notes), images.labels)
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
    if isinstance(source, Images) and source.lazy:
        return source.resized(fit)
    raw, name, source_name = _read_source(source, progress)
    raw.class_names = raw.class_names or class_names
    labels, own_names = number_labels(raw, source_name, checked=prefer == "validation")
    order: tuple[Split, ...] = (prefer, "train", "all", "validation", "test")
    split = min(raw.splits, key=order.index)
    raw.splits = {split: raw.splits[split]}
    images = _unresized_splits(raw, fit.shape, source_name, white, raw.notes)[0][split]
    if split in labels and (prefer == "validation" or UNLABELLED not in labels[split]):  # a pool needs none
        images = _labelled_rows(images.with_labels(labels[split]), split, raw.notes)
    data = resize_data(Dataset(name, None, images, notes=tuple(raw.notes)), fit, progress)
    if notes is not None:
        notes += [_summary(raw, name, {split: images}, own_names), *(f"{name}: {n}" for n in data.notes)]
    if images.labels is not None and class_names and own_names:
        return data.test.with_labels(renumber(images.labels, own_names, class_names))
    return data.test


def _read_source(source: Any, progress: ProgressCallback) -> tuple[RawDataset, str, str]:
    """What the source holds, its short name, and its name in messages."""
    if isinstance(source, str | os.PathLike):
        source_name = os.fspath(source)
        raw, name = _read_location(source_name, progress)
    else:
        # A torch data set may draw random numbers, which must neither vary nor disturb the caller's.
        with seeded(generator("data")):
            raw, name, source_name = read_object(source), type(source).__name__, SOURCE_NAME
        name = "arrays" if isinstance(source, tuple | list | dict) or hasattr(source, "shape") else name
    raw.splits = {key: split for key, split in raw.splits.items() if len(split.images)}
    if not raw.splits:
        raise InputError(f"There are no images in {source_name}. Give at least one.")
    place_unnamed(raw, source_name)
    return raw, name, source_name


def _read_location(text: str, progress: ProgressCallback) -> tuple[RawDataset, str]:
    if text == "demo":
        return read_path(DEMO_SAMPLE), text
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - Path.expanduser raises on an unknown user
    with wrap_io_errors(text):
        exists = bool(text) and path.exists()
    if exists:
        return read_path(path), as_text(os.fsencode(path.resolve().name))
    if name := download_named(text):
        raw = read_tree(Tree(name, [File.on_disk(file) for file in fetch(name, progress)]))
        raw.class_names = DOWNLOADS[name].class_names or raw.class_names
        return raw, name
    raise InputError(
        f"There is no file or folder {text!r}. Give a path, or one of: {', '.join(DOWNLOADS)}, demo."
    )


def _unresized_splits(
    raw: RawDataset, expected: ImageShape | None, source_name: str, white: int, notes: list[str]
) -> tuple[dict[Split, Images], int]:
    """Each split without its labels, and the top of the smallest depth that holds any 16-bit pixels.

    `expected` helps to tell an array's axes. 16-bit pixels are read up to `white`, unless they pass it.
    """
    lists = {split: own.images for split, own in raw.splits.items() if isinstance(own.images, list)}
    arrays = {
        split: channels_first(own.images, expected, source_name, notes)
        for split, own in raw.splits.items()
        if not isinstance(own.images, list)
    }
    pixel_max = infer_pixel_max(list(arrays.values()), source_name, notes) if arrays else 1
    if pixel_max == WHITE_16_BIT:
        measured = white_level(max(array.max() for array in arrays.values()))
        pixel_max = max(measured, white)
    else:
        measured = survey_files([each.file for some in lists.values() for each in some if each.file], notes)
    if (white := max(measured, white)) < WHITE_16_BIT:
        notes.append(f"The 16-bit pixels were read as {white.bit_length()}-bit, 0..{white}.")
        lists = {s: [lazy_image(x.file, white) if x.file else x for x in some] for s, some in lists.items()}
    elif measured < white:
        notes.append(
            f"Pixels were read as 16-bit, 0..{white}, so the images are dark. If they are "
            f"{measured.bit_length()}-bit data, and the model expects that, scale them to the full range."
        )
    if not lists and len({array.shape[1:] for array in arrays.values()}) == 1:
        return {s: Images(array_pixels(x, pixel_max, source_name)) for s, x in arrays.items()}, measured
    lists |= {s: [lazy_array(x, pixel_max, source_name) for x in array] for s, array in arrays.items()}
    (first,) = shapes_of(lists[next(iter(raw.splits))][:1])
    return {split: Images(LazyPixels(lists[split], first)) for split in raw.splits}, measured


def _labelled_rows(images: Images, split: Split, notes: list[str]) -> Images:
    if images.labels is None or not (count := int((images.labels == UNLABELLED).sum())):
        return images
    where = "" if split == "all" else f" of the {split} split"
    notes.append(f"The label -1 means unlabelled, which left out {counted(count, 'image')}{where}.")
    return images[images.labels != UNLABELLED]


def _summary(raw: RawDataset, name: str, splits: dict[Split, Images], names: Sequence[str] | None) -> str:
    counts = []
    for split in sorted(splits, key=get_args(Split).index):
        images, origin = splits[split], raw.splits[split].origin
        count = counted(len(images), "image" if split == "all" else f"{split} image")
        is_telling = split != "all" and origin.rstrip("/") not in ("", split)
        counts.append(f"{count} from {origin}" if is_telling else count)
    labels = {label for each in splits.values() if each.labels is not None for label in each.labels.tolist()}
    shown = listed(names[label] if names else label for label in sorted(labels))
    classes = f"in {counted(len(labels), 'class')} ({shown})" if labels else "with no labels"
    read = f"{name} as {raw.form}" if raw.form else name
    return f"Read {read}: {', '.join(counts)}, {classes}."


def _note_darkness(pixels: Tensor, notes: list[str]) -> None:
    """Pillow keeps only the upper 8 bits of 16-bit colour, so its depth cannot be mended here."""
    if 0 < (brightest := float(as_floats(pixels.max()) * 255)) <= _DARK:
        notes.append(
            f"The images are nearly black, at most {brightest:.0f} of 255. "
            "If they are 10-bit or 12-bit data in 16-bit files, scale them to the full range."
        )
