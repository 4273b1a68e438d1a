"""Data that is already in Python: arrays, tensors, pairs, mappings and torch data sets."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset

from cloneward.data.images import Images, LazyImage
from cloneward.data.readers import named_arrays
from cloneward.data.readers.named_arrays import IMAGE_KEYS, LABEL_KEYS, Array, first_key, read_named_arrays
from cloneward.data.readers.parts import Part, Source, is_split_like
from cloneward.errors import InputError, listed
from cloneward.limits import check_memory
from cloneward.randomness import generator, seeded
from cloneward_runtime.decode import pillow_pixels, pillow_shape
from cloneward_runtime.outputs import Pixels
from cloneward_runtime.shape import ImageShape


def read_object(data: Any, source: Source) -> list[Part]:
    """Read the data set in a Python object."""

    def part(name: str, origin: str, value: Any, class_names: Any = None) -> Part:
        return Part(name, origin, *_read_split(value), (), class_names or _class_names(value))

    if _is_pair(data) and all(map(_is_split, data)):
        data = {"train": data[0], "test": data[1]}
    if not isinstance(data, Mapping):
        return [part("all", "", data)]
    values = {str(key): value for key, value in data.items()}
    roles = {key: named_arrays.ROLES.get(named_arrays.parse_key(key)[1]) for key in values}
    kinds = {type(value) for key, value in values.items() if is_split_like(key)}
    if not kinds or {"images", "labels"} & set(roles.values()):
        found = read_named_arrays([Array(key, partial(values.get, key), key) for key in values], source)
        return [part(each.name, each.origin, (each.images, each.labels), each.class_names) for each in found]
    if names := next(filter(roles.get, values), None):
        source.class_names = np.ravel(values.pop(names)).tolist()
    if unused := [key for key, value in values.items() if type(value) not in kinds and not _is_split(value)]:
        source.notes.append(f"These keys of {source.name} are not used: {listed(unused)}.")
    return [part(key, key, value) for key, value in values.items() if key not in unused]


def _is_split(value: object) -> bool:
    return isinstance(value, Images | Dataset) or _is_pair(value)


def _is_pair(value: object) -> bool:
    """(images, labels), which in a list must be told from two images."""
    if isinstance(value, list) and len(value) == 2:
        return getattr(value[0], "ndim", 0) > getattr(value[1], "ndim", 1) == 1
    return isinstance(value, tuple) and len(value) == 2


def _class_names(data: Any) -> list[str] | None:
    """torchvision's data sets list their classes, and Hugging Face's describe their label column."""
    features = getattr(data, "features", None)
    label = features.get("label") if isinstance(features, Mapping) else None
    names = getattr(data, "classes", getattr(label, "names", None))
    return list(names) if isinstance(names, list | tuple) else None


def _read_split(data: Any) -> tuple[Any, Any]:
    """The images, and any labels."""
    if isinstance(data, Images):
        data = data.pixels, data.labels
    if _is_pair(data):
        return _read_split(data[0])[0], _without_tensors(data[1])
    if hasattr(data, "__array__") and (array := np.asarray(_without_tensors(data))).ndim:
        return _read_items(array) if array.dtype == object else (array, None)
    if isinstance(data, IterableDataset):
        return _read_items(list(data))
    is_sequence = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if is_sequence and not isinstance(data, str | bytes) and not hasattr(data, "__array__"):
        return _read_items(data)
    advice = "its .dataset" if isinstance(data, DataLoader) else "an array, a pair (x, y) or a Dataset"
    raise InputError(f"Cannot read images from this {type(data).__name__}. Give {advice}.")


def _without_tensors(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_without_tensors, value))
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return value


def _read_items(items: Any) -> tuple[Any, Any]:
    """A sequence of images, of (image, label) pairs or of records."""
    arrays, pictures, labels = [], list[Any](), []
    for row in range(len(items)):
        image, label = _unpack(items[row])
        labels.append(_without_tensors(label))
        if isinstance(image, Image.Image):
            shape = partial(ImageShape, *pillow_shape(image))
            key = getattr(image, "filename", None) or hash(image.tobytes())
            pictures.append(LazyImage(shape, partial(_item_pixels, items, row), content_key=key))
        else:
            arrays.append(np.asarray(_without_tensors(image) if torch.is_tensor(image) else image))
            if row == 0:
                check_memory(2 * len(items) * arrays[0].nbytes, "The data")
    if arrays and pictures:
        raise InputError("The data mixes Pillow images with arrays. Give one kind.")
    are_alike = len({array.shape for array in arrays}) == 1
    images = np.stack(arrays) if are_alike else pictures or [array[None] for array in arrays]
    return images, labels if any(label is not None for label in labels) else None


def _unpack(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        if (image := item.get(first_key(item, IMAGE_KEYS))) is None:
            raise InputError(f"The data's items have the keys {list(item)}. Name them 'image' and 'label'.")
        return image, item.get(first_key(item, LABEL_KEYS))
    if isinstance(item, tuple) or (isinstance(item, list) and len(item) == 2 and np.ndim(item[0]) > 1):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _item_pixels(items: Any, row: int, side: int | None) -> Pixels:
    with seeded(generator("data", row)):  # a random transform must give the same image each time
        return pillow_pixels(_unpack(items[row])[0])
