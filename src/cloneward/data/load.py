"""The way in for all data: scan a path, a name or a Python object, and then resize its images."""

import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cloneward.data.downloads import DOWNLOADS, download_named, fetch
from cloneward.data.images import Dataset, Images, LazyImage, LazyImages, evenly_spaced, shapes_of
from cloneward.data.labels import UNLABELLED, as_text, number_labels
from cloneward.data.readers.dispatch import read_path, read_tree
from cloneward.data.readers.filesystem import File, Tree, wrap_io_errors
from cloneward.data.readers.in_memory import read_object
from cloneward.data.readers.parts import Source, Split
from cloneward.data.resize import WHITE_16_BIT, ResizeSpec, check_pixel_memory, common_shape
from cloneward.data.splits import assign_splits, count_overlap, join_parts
from cloneward.errors import InputError, counted, listed
from cloneward.progress import ProgressCallback, silent
from cloneward.randomness import generator, seeded
from cloneward_runtime import decode
from cloneward_runtime.outputs import Pixels
from cloneward_runtime.resize import check_image_size
from cloneward_runtime.shape import ImageShape

DEMO_SAMPLE = Path(__file__).with_name("demo") / "fashion-mnist-sample.npz"

_CHECKED, _TRIED = 5000, 8
"""How many files of a large set are seen to start as an image does, and how many are decoded as a trial."""
_SURVEYED_FILES, _SURVEYED_PIXELS = 32, 2**26
_DARK, _DIM = 16, 32
_TOLERANCE = 1e-3  # interpolation can overshoot a little


def open_data(source: Any, fit: ResizeSpec | None = None, progress: ProgressCallback = silent) -> Dataset:
    """Read a data set, and split it if it has no test split. Its `notes` say what was decided."""
    fit = fit or ResizeSpec()
    return resize_data(scan_data(source, fit.shape, progress, fit.white), fit, progress)


def scan_data(
    given: Any, hint: ImageShape | None = None, progress: ProgressCallback = silent, white: int = WHITE_16_BIT
) -> Dataset:
    """Find a data set's images, labels and splits. No file is decoded, so any resizing can still be tried."""
    if isinstance(given, Dataset):
        return given
    found, name = _read(given, progress)
    labels, class_names = number_labels(found)

    def at_depth(wanted: int) -> Dataset:
        notes = list(found.notes)
        read, measured = _unresized_splits(replace(found, notes=notes), labels, hint, wanted)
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
            file.image_start()
        tried = LazyImages(evenly_spaced(pictures, _TRIED), shape, (spec,)).decode(notes=notes)
    elif pictures:
        for split, images in resized.items():
            task = f"Reading the {split} images" if len(resized) > 1 else "Reading images"
            resized[split] = Images(images.decode(partial(progress, task), notes), images.labels)
        tried = resized["test"].pixels
    # Pillow keeps only the upper 8 bits of 16-bit colour, so its depth cannot be mended here.
    if pictures and 0 < (brightest := float(Images(tried.amax(0)).floats().max() * 255)) <= _DARK:
        fix = "If they are 10-bit or 12-bit data in 16-bit files, scale them to the full range."
        notes.append(f"The images are nearly black, at most {brightest:.0f} of 255. {fix}")
    if overlap := count_overlap(resized.get("train"), resized["test"]):
        count = f"{'' if at_once else 'at least '}{overlap:,} of the {len(resized['test']):,}"
        notes.append(f"The training split has exact copies of {count} test images.")
    return replace(data, **resized, notes=tuple(dict.fromkeys(notes)), overlap=overlap, stretched=None)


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
    raise InputError(f"There is no file or folder {text!r}. Give a path, or {listed(DOWNLOADS)} or demo.")


def _unresized_splits(
    source: Source, labels: dict[Split, Tensor], expected: ImageShape | None, white: int
) -> tuple[dict[Split, Images], int]:
    """Each split, and the top of the smallest depth that holds any 16-bit pixels.

    `expected` helps to tell an array's axes. 16-bit pixels are read up to `white`, unless they pass it.
    """
    notes, pieces = source.notes, dict[Split, list[Any]]()
    for split, part in source.splits.items():
        own = part.images if isinstance(part.images, list) else [part.images]
        is_array = isinstance(own[0], np.ndarray)
        pieces[split] = [_channels_first(x, expected, source) for x in own] if is_array else own
    every = [piece for own in pieces.values() for piece in own]
    arrays = [piece for piece in every if isinstance(piece, np.ndarray)]
    for array in arrays:
        check_image_size(array.shape[2], array.shape[3], f"An image in {source.name}")
    pixel_max = _infer_pixel_max(arrays, source) if arrays else 1
    if pixel_max == WHITE_16_BIT:
        measured = decode.white_level(max(array.max() for array in arrays))
        pixel_max = max(measured, white)
    else:
        measured = _survey_files([piece for piece in every if isinstance(piece, File)], notes)
    if (white := max(measured, white)) < WHITE_16_BIT:
        notes.append(f"The 16-bit pixels were read as {white.bit_length()}-bit, 0..{white}.")
    elif measured < white:
        notes.append(
            f"Pixels were read as 16-bit, 0..{white}, so the images are dark. If they are "
            f"{measured.bit_length()}-bit data, and the model expects that, scale them to the full range."
        )

    def array_pixels(array: NDArray[Any], side: int | None) -> Pixels:
        return Images.of_array(array, pixel_max).pixels.numpy()

    def pictures(piece: Any) -> list[LazyImage]:
        if isinstance(piece, np.ndarray):
            shape = partial(ImageShape, *piece.shape[1:])
            return [LazyImage(shape, partial(array_pixels, image[None])) for image in piece]
        is_file = isinstance(piece, File)
        return [LazyImage(piece.shape, partial(piece.pixels, white), piece) if is_file else piece]

    if len(arrays) == len(every) == len(pieces) and len({array.shape[1:] for array in arrays}) == 1:
        splits = {s: Images.of_array(x, pixel_max, labels.get(s)) for s, (x,) in pieces.items()}
    else:
        (first,) = shapes_of(pictures(every[0])[:1])
        lists = {split: [each for piece in own for each in pictures(piece)] for split, own in pieces.items()}
        splits = {split: LazyImages(own, first, (), labels.get(split)) for split, own in lists.items()}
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


def _survey_files(files: Sequence[File], notes: list[str]) -> int:
    """The `white_level` of these files, as far as an even sample tells."""
    # Each stretch of this order is spread over all the files.
    order = np.argsort(np.arange(len(files)) * 0.6180339887 % 1).tolist()
    brightest, decoded = 0, 0
    with warnings.catch_warnings(action="ignore"):
        for count, file in enumerate(map(files.__getitem__, order)):
            if count >= _SURVEYED_FILES and (not decoded or decoded > _SURVEYED_PIXELS or brightest >= 2**14):
                break
            with file.image() as image:
                if decode.is_deep(image):
                    brightest = max(brightest, int(decode.deep_values(image).max()))
                    decoded += max(2**14, image.width * image.height)
                # A camera's JPEG is an MPO if it holds a preview.
                if image.format != "MPO" and getattr(image, "is_animated", False):
                    notes.append(f"Of a {image.format} with several frames, only the first frame is used.")
    return decode.white_level(brightest)


def _infer_pixel_max(arrays: Sequence[NDArray[Any]], source: Source) -> int:
    """The value of white, for all splits at once so that a dark one is not read differently."""
    low, high = float(np.min([a.min() for a in arrays])), float(np.max([a.max() for a in arrays]))
    if not math.isfinite(low + high):
        raise InputError(f"The images in {source.name} hold NaN or infinity. Remove those images.")
    integers = all(array.dtype.kind != "f" for array in arrays)
    if low >= -_TOLERANCE:
        if high <= 1 + _TOLERANCE:
            if integers and high:
                source.notes.append("Every pixel is 0 or 1, which were read as black and white.")
            return 1
        if high <= 255 * (1 + _TOLERANCE) and (high >= _DIM or all((a % 1 == 0).all() for a in arrays)):
            if high < _DIM:
                source.notes.append(f"Pixels were read as 0..255, though the brightest is only {high:g}.")
            return 255
        if integers and high <= WHITE_16_BIT:
            return WHITE_16_BIT
    raise InputError(
        f"The pixels in {source.name} run from {low:.3g} to {high:.3g}, as if already standardised. Give "
        "them in 0..1 or 0..255, and state the model's preprocessing with --mean and --std, or --pixel-range."
    )


def _channels_first(array: NDArray[Any], expected: ImageShape | None, source: Source) -> NDArray[Any]:
    """An NCHW view of images stored as NCHW, NHWC, NHW or flat rows."""
    said = f"The images in {source.name} are {array.dtype} of shape {array.shape}."
    if array.dtype.kind not in "buif" or not array.size:
        raise InputError(f"{said} Give numbers for pixels.")
    if array.ndim == 2:
        return _unflatten(array, expected, source)
    # Far likelier one colour image without its batch axis than many images three pixels wide.
    if array.ndim == 3 and (array.shape[2] != 3 or expected == (1, *array.shape[1:])):
        return array[:, None]
    if array.ndim == 4:
        views = [array, array.transpose(0, 3, 1, 2)]
        matching = [view for view in views if view.shape[1:] == expected]
        if plausible := matching or [view for view in views if view.shape[1] in (1, 3, 4)]:
            return min(plausible, key=lambda view: view.shape[1])
    raise InputError(f"{said} Give NxHxW, NxCxHxW or NxHxWxC, with 1, 3 or 4 channels.")


def _unflatten(rows: NDArray[Any], expected: ImageShape | None, source: Source) -> NDArray[Any]:
    length = rows.shape[1]
    shapes = [expected, *(ImageShape(c, math.isqrt(length // c), math.isqrt(length // c)) for c in (1, 3))]
    if (shape := next((each for each in shapes if each and each.size == length), None)) is None:
        problem = f"The images in {source.name} are rows of {length:,} numbers, which make no square image."
        raise InputError(f"{problem} Reshape them to NxHxW or NxHxWxC.")
    planes = rows.reshape(-1, *shape)
    if shape.channels == 1:
        return planes
    interleaved = rows.reshape(-1, shape.height, shape.width, shape.channels).transpose(0, 3, 1, 2)
    # Read in the wrong order, an image breaks into stripes.
    is_planar = _roughness(planes) <= _roughness(interleaved)
    source.notes.append(f"Flat rows were read as {shape}, with channels {'first' if is_planar else 'last'}.")
    return planes if is_planar else interleaved


def _roughness(images: NDArray[Any]) -> float:
    sample = images[:256].astype(np.float32)
    return sum(float(np.abs(np.diff(sample, axis=axis)).sum()) for axis in (2, 3))
