"""What an ONNX model says of itself: in its metadata, or in the configs that optimum leaves beside it."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from cloneward.errors import InputError
from cloneward.models.libraries.metadata import CONFIG, SCALE, SIZE, ModelMetadata, read_json, timm_values
from cloneward.models.libraries.repository import stated_in
from cloneward.targets.backend import InputSpec

_KEYS = {
    "names": ("class_names", "names", "labels", "classes", "id2label"),
    "mean": ("mean", "image_mean", "mean_values"),
    "std": ("std", "image_std", "scale_values"),
    "size": ("input_shape", "input_size", "imgsz", "image_size", "img_size"),
    "resize": ("resize", "resize_size"),
    "crop": ("crop", "crop_size"),
    "base": ("base_model",),
    **{name: (name,) for name in ("pixel_range", "bgr", "threshold", "interpolation", "squash")},
    **{name: (name,) for name in ("crop_pct", "crop_mode", "crop_offset", "resize_steps")},
}
"""Each value's usual keys. The first is the one that an export writes."""
_NOMINAL_RANGES = {
    "nominalrange_0_255": (0, 255),
    "nominalrange_16_235": (16, 235),
    "normalized_0_1": (0, 1),
    "normalized_1_1": (-1, 1),
}
_BLUE_FIRST = {"bgr8": True, "bgra8": True, "rgb8": False, "rgba8": False}


def read_metadata(metadata: Mapping[str, str], spec: InputSpec) -> ModelMetadata:
    """Return what an ONNX file's metadata says of its input and its classes."""
    lowered = {key.lower(): text for key, text in metadata.items()}
    values = {
        name: next((_parsed(lowered[key]) for key in keys if key in lowered), None)
        for name, keys in _KEYS.items()
    }
    shape = _shape(values["size"], spec)
    if shape and not any(values[name] for name in ("resize", "crop", "squash", "resize_steps")):
        if lowered.get("task") == "classify" and "imgsz" in lowered:  # Ultralytics crops the centre
            values["crop_pct"] = 1
        values |= timm_values({**values, "input_size": shape})
    if lowered.get("author") == "Ultralytics" and not values["mean"] and not values["pixel_range"]:
        values["pixel_range"] = (0, 1)
    # ONNX's own keys, which Custom Vision and Windows ML write. An export's flags may have overruled them.
    if all(values[name] is None for name in SCALE):
        values["pixel_range"] = _NOMINAL_RANGES.get(lowered.get("image.nominalpixelrange", "").lower())
    if values["bgr"] is None:
        values["bgr"] = _BLUE_FIRST.get(lowered.get("image.bitmappixelformat", "").lower())
    names = values["names"]
    if isinstance(names, str):
        names = [name.strip() for name in names.split("\n" if "\n" in names else ",")]
    stated = ModelMetadata.of("its metadata", values | {"input_shape": shape}, names, values["base"])
    if isinstance(threshold := values["threshold"], float) and 0 < threshold < 1:
        stated = stated.changed(threshold=threshold)
    return _agreeing(stated, spec)


def with_configs_beside(own: ModelMetadata, path: Path, input_name: str, spec: InputSpec) -> ModelMetadata:
    """Add what the configs beside an ONNX file or above its `onnx/` folder say, if they are this model's."""
    for folder in path.absolute().parents[: 2 if path.parent.name == "onnx" else 1]:
        with suppress(InputError):
            config = read_json(folder / CONFIG)
            if input_name == "pixel_values" or "pretrained_cfg" in config:
                beside = _agreeing(stated_in(folder, config), spec)
                if beside.class_names or beside.unmatched or beside.options.model_dump(exclude_defaults=True):
                    first, second = (own, beside) if own.options.states_scale else (beside, own)
                    names = first.class_names or second.class_names
                    return first.changed(class_names=names, base=own.base, threshold=own.threshold)
    return own


def as_metadata(stated: ModelMetadata) -> dict[str, str]:
    """Return the ONNX metadata that `read_metadata` reads back as `stated`."""
    values = stated.options.model_dump(exclude_defaults=True)
    values |= {"class_names": stated.class_names, "base_model": stated.base, "threshold": stated.threshold}
    given = {key: value for key, value in values.items() if value is not None}
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in given.items()}


def _parsed(text: str) -> Any:
    """JSON, or a Python literal as Ultralytics writes them. Neither can run code."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    return text


def _shape(size: Any, spec: InputSpec) -> tuple[int, ...] | None:
    sides = [size] * 2 if isinstance(size, int) else size
    if not isinstance(sides, list | tuple) or not all(isinstance(side, int) for side in sides):
        return None
    channels = next((side for side in spec.dims or () if side in (1, 3)), 3)
    return {2: (channels, *sides), 3: tuple(sides), 4: tuple(sides[1:])}.get(len(sides))


def _agreeing(stated: ModelMetadata, spec: InputSpec) -> ModelMetadata:
    """The graph's own input comes before what is said about it."""
    dims = spec.dims or ()
    if len(dims) == 3:
        stated = stated.with_channels(next((side for side in (dims[0], dims[2]) if side in (1, 3)), None))
    if not (shape := stated.options.input_shape) or not dims:
        return stated
    channels, height, width = shape
    forms = (shape, (height, width, channels), (height, width), (channels * height * width,))
    return stated if any(map(spec.admits, forms)) else stated.without(*SIZE)
