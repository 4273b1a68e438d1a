"""The way in for all data: a path, a name or a Python object becomes images of one shape."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from cloneward.data.arrays import array_pixels, channels_first, white_level
from cloneward.data.downloads import DOWNLOADS, download_named, fetch
from cloneward.data.fitting import Fit, fit_images
from cloneward.data.found import Found, Split
from cloneward.data.images import Dataset, Images
from cloneward.data.labels import as_text, number_labels, renumber
from cloneward.data.objects import OWNER, read_object
from cloneward.data.paths import read_path, read_tree
from cloneward.data.pictures import common_shape, stack_pictures
from cloneward.data.splitting import settle_splits
from cloneward.data.tree import File, Tree, naming_damage
from cloneward.errors import InputError
from cloneward.progress import Progress, silent
from cloneward.randomness import generator, seeded

DEMO_SAMPLE = Path(__file__).with_name("demo") / "fashion-mnist-sample.npz"


def open_data(source: Any, fit: Fit | None = None, progress: Progress = silent) -> Dataset:
    """Read a data set, and split it if it has no test split. Its `notes` say what was decided."""
    fit = fit or Fit()
    if isinstance(source, Dataset):
        splits = {split: getattr(source, split) for split in ("train", "test", "validation")}
        fitted: dict[str, Any] = {
            s: fit_images(images, fit) for s, images in splits.items() if images is not None
        }
        return replace(source, **fitted)
    with _opened(source, progress) as (found, name, owner):
        labels, class_names = number_labels(found, owner)
        pixels = _pixels(found, fit, owner, progress)
    settled = settle_splits(
        {split: Images(pixels[split], labels.get(split)) for split in pixels}, found.notes
    )
    notes = tuple(dict.fromkeys(found.notes))
    return Dataset(name, settled.get("train"), settled["test"], settled.get("validation"), class_names, notes)


def open_images(
    source: Any,
    fit: Fit | None = None,
    progress: Progress = silent,
    class_names: Sequence[str] | None = None,
    prefer: Split = "train",
) -> Images:
    """All of a source's images, or the `prefer` split if it is split, else its training split.

    Named classes are numbered as in `class_names`, so that a folder that lacks one still agrees with the
    main data.
    """
    fit = fit or Fit()
    if isinstance(source, Dataset):
        preferred = source.validation if prefer == "validation" else None
        return fit_images(preferred or source.train or source.test, fit)
    with _opened(source, progress) as (found, _, owner):
        found.class_names = found.class_names or class_names
        labels, own_names = number_labels(found, owner)
        order: tuple[Split, ...] = (prefer, "train", "all", "validation", "test")
        split = min(found.parts, key=order.index)
        found.parts = {split: found.parts[split]}
        pixels = _pixels(found, fit, owner, progress)[split]
    if split in labels and class_names and own_names:
        return Images(pixels, renumber(labels[split], own_names, class_names))
    return Images(pixels, labels.get(split))


@contextmanager
def _opened(source: Any, progress: Progress) -> Iterator[tuple[Found, str, str]]:
    """What the source holds, its short name, and its name in messages."""
    # A torch data set may draw random numbers, which must neither vary nor disturb the caller's.
    with ExitStack() as open_files, seeded(generator("data")):
        if isinstance(source, str | os.PathLike):
            owner = os.fspath(source)
            found, name = _read_location(owner, open_files, progress)
        else:
            found, name, owner = read_object(source), type(source).__name__, OWNER
            name = "arrays" if isinstance(source, tuple | list | dict) or hasattr(source, "shape") else name
        found.parts = {split: part for split, part in found.parts.items() if len(part.images)}
        if not found.parts:
            raise InputError(f"There are no images in {owner}. Give at least one.")
        yield found, name, owner


def _read_location(text: str, open_files: ExitStack, progress: Progress) -> tuple[Found, str]:
    if text == "demo":
        return read_path(DEMO_SAMPLE, open_files), text
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - Path.expanduser raises on an unknown user
    with naming_damage(text):
        exists = bool(text) and path.exists()
    if exists:
        return read_path(path, open_files), as_text(os.fsencode(path.resolve().name))
    if name := download_named(text):
        found = read_tree(Tree(name, [File.on_disk(file) for file in fetch(name, progress)]), open_files)
        found.class_names = DOWNLOADS[name].class_names or found.class_names
        return found, name
    raise InputError(
        f"There is no file or folder {text!r}. Give a path, or one of: {', '.join(DOWNLOADS)}, demo."
    )


def _pixels(found: Found, fit: Fit, owner: str, progress: Progress) -> dict[Split, Tensor]:
    """Every split at one shape."""
    notes = found.notes
    pictures = {split: part.images for split, part in found.parts.items() if isinstance(part.images, list)}
    arrays = {
        split: channels_first(part.images, fit.shape, owner, notes)
        for split, part in found.parts.items()
        if not isinstance(part.images, list)
    }
    white = white_level(list(arrays.values()), owner, notes) if arrays else 1
    loaded = {split: Images(array_pixels(array, white, owner)) for split, array in arrays.items()}
    if fit.shape is None:
        shapes = [images.shape for images in loaded.values()]
        shapes += [picture.shape() for listed in pictures.values() for picture in listed]
        fit = replace(fit, shape=common_shape([fit.result(shape) for shape in shapes], notes))
    pixels = {}
    for split, images in loaded.items():
        if images.shape != fit.shape:
            notes.append(f"Images of {images.shape} were brought to {fit.shape}.")
        pixels[split] = fit_images(images, fit).pixels
    for split, listed in pictures.items():
        task = "Reading images" if split == "all" else f"Reading the {split} images"
        pixels[split] = stack_pictures(listed, fit, notes, partial(progress, task))
    return {split: pixels[split] for split in found.parts}
