"""Data that is already in Python: arrays, tensors, pairs, mappings and torch data sets."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from cloneward.data.arrays import channels_first, infer_pixel_max, lazy_array
from cloneward.data.decode import LazyImage, pillow_pixels, pillow_shape
from cloneward.data.images import Images
from cloneward.data.readers.named_arrays import IMAGE_KEYS, LABEL_KEYS, key_role, plain_key, read_named_arrays
from cloneward.data.readers.raw import RawDataset, RawSplit
from cloneward.data.splits import Part, is_split_like, join_parts
from cloneward.errors import InputError, listed
from cloneward.limits import check_memory
from cloneward.randomness import generator, seeded
from cloneward_runtime.shape import ImageShape

SOURCE_NAME = "the data"


def read_object(source: Any) -> RawDataset:
    """Read the data set in a Python object."""
    if isinstance(source, Mapping):
        values = {str(key): value for key, value in source.items()}
        roles = {key_role(key) for key in values}
        if any(map(is_split_like, values)) and roles <= {None, "names"}:
            return _read_splits(values)
        raw = read_named_arrays(values, values.__getitem__, SOURCE_NAME)
        raw.splits = {
            name: replace(_read_split((split.images, split.labels)), origin=split.origin)
            for name, split in raw.splits.items()
        }
        return raw
    if isinstance(source, tuple) and len(source) == 2 and all(map(_is_split, source)):
        return read_object({"train": source[0], "test": source[1]})
    return RawDataset({"all": _read_split(source)}, _class_names(source))


def _read_splits(values: dict[str, Any]) -> RawDataset:
    """A mapping such as `{"train": ..., "test": ...}`."""
    kinds = {type(value) for key, value in values.items() if is_split_like(key)}
    names = next((key for key in values if key_role(key) == "names"), None)
    keys = [
        key for key, value in values.items() if key != names and (type(value) in kinds or _is_split(value))
    ]
    parts = [Part(key, repr(key), _read_split(values[key]), _class_names(values[key])) for key in keys]
    raw = join_parts(parts, SOURCE_NAME)
    if names:
        raw.class_names = np.ravel(values[names]).tolist()
    if unused := [key for key in values if key not in (*keys, names)]:
        raw.notes.append(f"These keys of {SOURCE_NAME} are not used: {listed(unused)}.")
    return raw


def _is_split(value: object) -> bool:
    return isinstance(value, Images | torch.utils.data.Dataset) or (
        isinstance(value, tuple) and len(value) == 2
    )


def _is_pair(value: object) -> bool:
    """(images, labels), which in a list must be told from two images."""
    if isinstance(value, list) and len(value) == 2:
        return getattr(value[0], "ndim", 0) > getattr(value[1], "ndim", 1) == 1
    return isinstance(value, tuple) and len(value) == 2


def _class_names(source: Any) -> list[str] | None:
    """torchvision's data sets list their classes, and Hugging Face's describe their label column."""
    features = getattr(source, "features", None)
    label = features.get("label") if isinstance(features, Mapping) else None
    names = getattr(source, "classes", getattr(label, "names", None))
    return list(names) if isinstance(names, list | tuple) else None


def _read_split(source: Any) -> RawSplit:
    if isinstance(source, Images):
        return RawSplit(_array(source.pixels), _without_tensors(source.labels))
    if _is_pair(source):
        return RawSplit(_read_split(source[0]).images, _without_tensors(source[1]))
    if isinstance(source, DataLoader):
        raise InputError("The data is a DataLoader. Give its .dataset instead.")
    if hasattr(source, "__array__"):
        array = _array(source)
        if array.ndim == 0:
            raise InputError("The data is a single number. Give an array of images.")
        return _items(array) if array.dtype == object else RawSplit(array)
    if isinstance(source, IterableDataset):
        return _items(list(source))
    if hasattr(source, "__len__") and hasattr(source, "__getitem__") and not isinstance(source, str | bytes):
        return _items(source)
    raise InputError(
        f"Cannot read images from an object of type {type(source).__name__}. "
        "Give an array, a pair (images, labels) or a torch Dataset."
    )


def _array(value: Any) -> NDArray[Any]:
    if isinstance(value, Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def _without_tensors(labels: Any) -> Any:
    if isinstance(labels, list | tuple):
        return [_without_tensors(label) for label in labels]
    return _array(labels) if isinstance(labels, Tensor) else labels


def _items(items: Any) -> RawSplit:
    """A sequence of images, of (image, label) pairs or of records."""
    arrays: list[NDArray[Any]] = []
    lazy_images, labels = [], []
    for row in range(len(items)):
        image, label = _unpack(items[row])
        labels.append(_without_tensors(label))
        if isinstance(image, Image.Image):
            shape = partial(ImageShape, *pillow_shape(image))
            key = getattr(image, "filename", None) or hash(image.tobytes())
            lazy_images.append(LazyImage(shape, partial(_item_pixels, items, row), content_key=key))
        else:
            arrays.append(_array(image))
            if row == 0:
                check_memory(2 * len(items) * arrays[0].nbytes, "The data")
    known = labels if any(label is not None for label in labels) else None
    if len({array.shape for array in arrays}) == 1 and not lazy_images:
        return RawSplit(np.stack(arrays), known)
    if arrays and lazy_images:
        raise InputError("The data mixes Pillow images with arrays. Give one kind.")
    return RawSplit(lazy_images or _lazy_arrays(arrays), known)


def _unpack(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        values = {plain_key(key): value for key, value in item.items()}
        image, label = (
            next((values[k] for k in keys if k in values), None) for keys in (IMAGE_KEYS, LABEL_KEYS)
        )
        if image is None:
            raise InputError(f"The data's items have the keys {list(item)}. Name them 'image' and 'label'.")
        return image, label
    if isinstance(item, tuple) or (isinstance(item, list) and len(item) == 2 and np.ndim(item[0]) > 1):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _item_pixels(items: Any, row: int, side: int | None) -> Tensor:
    with seeded(generator("data", row)):  # a random transform must give the same image each time
        return pillow_pixels(_unpack(items[row])[0])


def _lazy_arrays(arrays: list[NDArray[Any]]) -> list[LazyImage]:
    views = [channels_first(array[None], None, SOURCE_NAME, []) for array in arrays]
    pixel_max = infer_pixel_max(views, SOURCE_NAME, []) if views else 1
    return [lazy_array(view[0], pixel_max, SOURCE_NAME) for view in views]
