"""What a model says of itself: how images reach it, what its classes are called, and where it came from."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from cloneward.data.readers.filesystem import File
from cloneward.data.readers.image_folder import listed_classes
from cloneward.errors import InputError
from cloneward.options.model import ModelOptions, ResizeSteps
from cloneward.settings import Settings

CONFIG = "config.json"
PROCESSORS = ("processor_config.json", "preprocessor_config.json")
CARD = "README.md"
REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"

FRAMING = ("resize", "crop", "crop_offset", "squash", "resize_steps")
SIZE = ("input_shape", *FRAMING)
SCALE = ("pixel_range", "mean", "std")

_LISTS = ("labels", "classes", "class_names", "index_to_name", "id2label", "class_indices", "class_to_idx")
_LARGEST_LIST = 2**24


class ModelMetadata(Settings):
    """A model says this of itself, in its configs or its file."""

    source: str = ""
    """Where the options were read, in words for the report."""
    options: ModelOptions = ModelOptions()
    class_names: tuple[str, ...] | None = None
    base: str | None = None
    threshold: float | None = None
    """For two classes: the score of the second above which it is the answer."""
    inherited: bool = False
    """Whether the options may be those of its base, as timm keeps them through fine-tuning."""
    unmatched: str = ""
    """Why its framing of a photo cannot be copied, and what to give instead."""

    @classmethod
    def of(cls, source: str, values: Mapping[str, Any], names: object = None, base: object = None) -> Self:
        """Configs are other people's work, so a group of values that makes no sense is left out."""
        options = ModelOptions()
        for group in (SIZE, SCALE, ("interpolation",), ("bgr",)):
            part = {name: values[name] for name in group if values.get(name) is not None}
            with suppress(ValueError, TypeError):
                options = ModelOptions.model_validate(options.model_dump(exclude_unset=True) | part)
        return cls(source=source, options=options, class_names=class_names(names), base=public_name(base))

    def without(self, *names: str) -> Self:
        unset = {name: ModelOptions.model_fields[name].default for name in names}
        return self.changed(options=self.options.changed(**unset))

    def with_channels(self, channels: int | None) -> Self:
        """A first layer is often replaced without a change to the config."""
        shape, options = self.options.input_shape, self.options
        if channels not in (1, 3):
            return self
        stated = self.changed(options=options.changed(input_shape=shape and (channels, *shape[1:])))
        if max(len(options.mean or ()), len(options.std or ())) > channels:
            return stated.without(*SCALE)
        return stated

    def overridden_by(self, flags: ModelOptions) -> ModelOptions:
        """The flags, with what they leave unsaid filled in. Fine-tuning may have changed any of it."""
        own, shape = self.options, flags.input_shape
        if shape and shape[0] == 1:
            own = self.with_channels(1).options
        filled: dict[str, Any] = {
            "input_shape": shape or own.input_shape,
            "interpolation": flags.interpolation or own.interpolation,
            "crop_offset": flags.crop_offset or own.crop_offset,
        }
        if not flags.states_scale:
            filled |= {name: getattr(own, name) for name in SCALE}
        if flags.bgr is None:
            filled["bgr"] = own.bgr
        if not flags.states_framing:
            if self.unmatched:
                raise InputError(self.unmatched)
            filled["squash"] = own.squash
            if not shape or not own.input_shape or shape[1:] == own.input_shape[1:]:
                filled |= {"resize": own.resize, "crop": own.crop, "resize_steps": own.resize_steps}
            elif own.resize and own.crop and shape[1] == shape[2]:  # the same share of the photo
                filled |= {"resize": shape[1] * own.resize // own.crop, "crop": shape[1]}
            elif own.resize_steps:
                filled["resize_steps"] = str(ResizeSteps.parse(own.resize_steps).ending_in(*shape[1:]))
        return flags.changed(**filled)


def read_json(path: Path) -> dict[str, Any]:
    """Return a config's content, which is empty if there is no such file."""
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else {}
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path} as JSON. Copy or save the model again.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a model's config. Copy or save the model again.")
    return content


def section(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """Return the part of a config under this key, which is empty unless it is a mapping."""
    return part if isinstance(part := config.get(key), Mapping) else {}


def class_names(labels: object) -> tuple[str, ...] | None:
    """Return the names in a list or a mapping by position. One that recurs gains its position."""
    if isinstance(labels, Mapping):
        by_position = {str(position): name for position, name in labels.items()}
        labels = [by_position.get(str(position)) for position in range(len(labels))]
    if not isinstance(labels, list | tuple) or not all(isinstance(name, str | int) for name in labels):
        return None
    if all(str(name).lower() in (f"label_{i}", f"class{i}") for i, name in enumerate(labels)):
        return None  # what transformers and Ultralytics fill in
    names: dict[str, None] = {}
    for position, name in enumerate(map(str, labels)):
        while name in names:
            name = f"{name} ({position})"
        names[name] = None
    return tuple(names)


def names_beside(model: Path) -> tuple[str, ...] | None:
    """Return the class names in a list beside a model's file or in its folder, first one named after it."""
    folder = model if model.is_dir() else model.parent
    stems = (f"{model.stem}_labels", f"{model.stem}.labels", *_LISTS)
    for path in (folder / f"{stem}.{suffix}" for stem in stems for suffix in ("txt", "json")):
        with suppress(InputError, OSError, ValueError, RecursionError):  # absent, or no list of classes
            if 0 < path.stat().st_size < _LARGEST_LIST and (names := class_names(_read_names(path))):
                return names
    return None


def _read_names(path: Path) -> object:
    if path.suffix == ".txt":
        return listed_classes(File.on_disk(path), [])
    content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        return content
    if all(isinstance(position, int) for position in content.values()):  # Keras's and torchvision's way
        return {position: name for name, position in content.items()}
    # TorchServe gives a WordNet id before each name.
    return {key: name[-1] if name and isinstance(name, list) else name for key, name in content.items()}


def public_name(base: object) -> str | None:
    """Return a name from a file if it points to a public model. It must never point to a path."""
    known = isinstance(base, str) and re.fullmatch(rf"hf:{REPOSITORY}|timm:\w[\w.]*", base)
    return str(base) if known else None


def is_timm_config(config: Mapping[str, Any]) -> bool:
    """Return whether a config.json describes a network of timm."""
    return isinstance(config.get("architecture"), str) and config.get("model_type") in (None, "timm_wrapper")


def framing_values(steps: ResizeSteps) -> dict[str, Any]:
    """Return the simplest options that ask for these steps."""
    (side, other), (height, width) = steps.box, steps.window
    if steps.mode == "stretch" and steps.box == steps.window:
        return {"squash": True}
    if steps.mode == "shorter" and side == other >= height == width:
        return {"resize": side, "crop": height}
    return {"resize_steps": str(steps)}


def timm_values(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options for what timm's own evaluation does with a `pretrained_cfg`."""
    values = {name: config.get(name) for name in ("mean", "std", "interpolation")}
    values["input_shape"] = config.get("input_size")
    with suppress(LookupError, TypeError, ValueError, ArithmeticError):  # it states no crop, or nonsense
        _, height, width = config["input_size"]
        box = math.floor(height / config["crop_pct"]), math.floor(width / config["crop_pct"])
        steps = ResizeSteps("shorter" if box[0] == box[1] else "cover", box, (height, width))
        if config.get("crop_mode") == "squash":
            steps = steps._replace(mode="stretch")
        elif config.get("crop_mode") == "border":
            fill = [round(255 * value) for value in config["mean"]]
            steps = steps._replace(mode="contain", fill=tuple(fill * (3 // len(fill))))
        values |= framing_values(ResizeSteps.parse(str(steps)))
    return values
