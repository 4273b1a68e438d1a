"""What a model says of itself: how images reach it, what its classes are called, and where it came from."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cloneward.data.readers.filesystem import File
from cloneward.data.readers.image_folder import listed_classes
from cloneward.data.resize import ResizeSpec
from cloneward.errors import InputError, first_line
from cloneward.models.libraries import quiet
from cloneward.options.model import Interpolation, ModelOptions, ResizeSteps
from cloneward.randomness import generator
from cloneward.settings import Settings
from cloneward_runtime.resize import check_resized_side
from cloneward_runtime.shape import ImageShape

CONFIG = "config.json"
PROCESSORS = ("processor_config.json", "preprocessor_config.json")
REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"

FRAMING = ("resize", "crop", "crop_offset", "squash", "resize_steps")
SIZE = ("input_shape", *FRAMING)
SCALE = ("pixel_range", "mean", "std")

_LISTS = ("labels", "classes", "class_names", "index_to_name", "id2label", "class_indices", "class_to_idx")
_SIZES = ((427, 301), (263, 389), (250, 333), (373, 251))
"""The widths and heights of the photos on which a processor is compared."""
_SAME = 1 / 255
"""The mean difference that rounding explains. A crop that is one pixel off differs far more."""
_FLAGS = "--resize-steps, --resize and --crop, or --squash"

_Options = dict[str, Any]
_Undo = Callable[[Tensor], Tensor]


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
    fixed_size: bool = False
    """Whether it takes no other size, or works far worse at one."""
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
        is_for_colour = max(len(options.mean or ()), len(options.std or ())) > channels
        return stated.without(*SCALE) if is_for_colour else stated

    def overridden_by(self, flags: ModelOptions) -> ModelOptions:
        """The flags, with what they leave unsaid filled in. Fine-tuning may have changed any of it."""
        shape = flags.input_shape
        own = self.with_channels(1).options if shape and shape[0] == 1 else self.options
        names = ("input_shape", "interpolation", "crop_offset", "bgr", *(() if flags.states_scale else SCALE))
        filled = {name: getattr(own, name) for name in names if getattr(flags, name) is None}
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
    with suppress(OSError, ValueError, RecursionError):
        content = json.loads(path.read_bytes()) if path.is_file() else {}
        if isinstance(content, dict):
            return content
    raise InputError(f"Cannot read {path} as JSON that holds a model's config. Copy or save the model again.")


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
            if 0 < path.stat().st_size < 2**24 and (names := class_names(_read_names(path))):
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
    return base if isinstance(base, str) and re.fullmatch(rf"hf:{REPOSITORY}|timm:\w[\w.]*", base) else None


def is_timm_config(config: Mapping[str, Any]) -> bool:
    """Return whether a config.json describes a network of timm."""
    return isinstance(config.get("architecture"), str) and config.get("model_type") in (None, "timm_wrapper")


def _framing_values(steps: ResizeSteps) -> dict[str, Any]:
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
        values |= _framing_values(ResizeSteps.parse(str(steps)))
    return values


def stated_in(folder: Path | None, config: Mapping[str, Any]) -> ModelMetadata:
    """Return what a config of timm or transformers says, with the processor's config in `folder`."""
    if is_timm_config(config) or "pretrained_cfg" in config:
        return _stated_by_timm(config, f"its {CONFIG}" if folder else "its pretrained_cfg")
    vision = section(config, "vision_config") or config
    attends = "num_attention_heads" in vision or "num_heads" in vision
    # Convolutional networks give a mere default here, and DINOv2 the size of its position embeddings.
    side = vision.get("image_size") if attends and vision.get("image_size") != 518 else None
    source, values, unmatched = (folder and _read_processor(folder, bool(side))) or (CONFIG, {}, "")
    values.setdefault("input_shape", _colour(side))
    stated = ModelMetadata.of(f"its {source}", values, config.get("id2label"))
    return stated.changed(unmatched=unmatched, fixed_size=attends).with_channels(vision.get("num_channels"))


def _stated_by_timm(config: Mapping[str, Any], source: str) -> ModelMetadata:
    values = dict(section(config, "pretrained_cfg") or config)  # older configs have it at the top
    arguments, fixed_size = section(config, "model_args"), bool(values.get("fixed_input_size"))
    names = config.get("label_names") or values.get("label_names") or values.get("labels")
    if size := _colour(arguments.get("img_size")) or values.get("input_size"):
        with_defaults = import_module("timm.data").resolve_data_config
        values = with_defaults(pretrained_cfg=values | {"input_size": size})
    stated = ModelMetadata.of(source, timm_values(values), names or config.get("id2label"))
    return stated.changed(inherited=True, fixed_size=fixed_size).with_channels(arguments.get("in_chans"))


def _colour(side: Any) -> tuple[Any, ...] | None:
    """The shape of a colour image, from one side or both."""
    return (3, *side) if isinstance(side, list | tuple) else (3, side, side) if side else None


def _read_processor(folder: Path, fixed_size: bool) -> tuple[str, _Options, str] | None:
    """An image processor's file, the options that are seen to do the same to a photo, and any obstacle."""
    joint, own = (folder / name for name in PROCESSORS)
    file = joint if "image_processor" in read_json(joint) else own  # the first may be a tokeniser's alone
    if not read_json(file):
        return None
    try:
        with quiet("transformers"):
            load = import_module("transformers").AutoImageProcessor.from_pretrained
            processor = load(folder, local_files_only=True, trust_remote_code=False)
            for name, value in processor.to_dict().items():  # it is about to allocate whatever these ask for
                for side in value.values() if isinstance(value, dict) else [value]:
                    if isinstance(side, int) and side > 0:  # a switch or a filter may be 0
                        check_resized_side(side, name)
            scale, as_pixels = _scale(processor)
            framing, problem = _framing(processor, as_pixels, fixed_size)
    except Exception as error:  # transformers raises many kinds
        problem = f"transformers cannot run it: {first_line(error).rstrip('.')}. Give {_FLAGS}"
        scale, framing = {}, {}
    unmatched = problem and f"The image processor in {file} cannot be copied: {problem}."
    return file.name, scale | framing, unmatched


def _run(processor: Any, photo: Image.Image) -> Tensor:
    return processor(photo, return_tensors="pt")["pixel_values"][0].double()


def _scale(processor: Any) -> tuple[_Options, _Undo]:
    """The options for its scaling, and a way back to RGB in 0..1, from the centres of three plain images."""
    images = (_run(processor, Image.new("RGB", (64, 64), name)) for name in ("black", "white", "red"))
    black, white, red = (image[:, image.shape[1] // 2, image.shape[2] // 2] for image in images)
    span = white - black
    bgr = int(((red - black) / span).argmax()) == 2
    if not getattr(processor, "do_normalize", False) and len(black.unique()) == len(white.unique()) == 1:
        options: _Options = {"pixel_range": _rounded(torch.stack([black[0], white[0]]))}
    else:
        count = 1 if np.size(processor.image_mean) == np.size(processor.image_std) == 1 else 3
        mean, std = _rounded(-black / span), _rounded(1 / span)
        options = {"pixel_range": (0, 1), "mean": mean[:count], "std": std[:count]}

    def as_pixels(values: Tensor) -> Tensor:
        pixels = (values - black.view(-1, 1, 1)) / span.view(-1, 1, 1)
        return pixels.flip(0) if bgr else pixels

    return options | {"bgr": bgr}, as_pixels


def _rounded(values: Tensor) -> list[float]:
    return [float(f"{value:.6g}") + 0.0 for value in values.tolist()]  # the sum turns -0 into 0


def _framing(processor: Any, as_pixels: _Undo, fixed_size: bool) -> tuple[_Options, str]:
    """The options that frame a photo as the processor does, or else what stands in the way."""
    named = getattr(processor, "resample", None)
    named = Image.Resampling(named).name.lower() if isinstance(named, int) else "bilinear"
    filters = sorted(get_args(Interpolation), key=lambda name: name != named)
    window, other = (_run(processor, Image.new("RGB", size)).shape[1:] for size in _SIZES[:2])
    if (window[::-1], other[::-1]) == _SIZES[:2]:
        return {}, ""
    if window != other:
        if fixed_size:  # only photos of the model's own proportions ever reached it
            return {"squash": True, "interpolation": filters[0]}, ""
        return {}, f"it gives each photo a size of its own, and cloneward needs one for all. Give {_FLAGS}"
    shape, detail = ImageShape(3, *window), min(64, max(2, min(window) // 3))
    coarse = torch.rand(detail, detail, 3, generator=generator("processor")).mul(255).byte()
    photos = [Image.fromarray(coarse.numpy()).resize(size, Image.Resampling.BICUBIC) for size in _SIZES]
    wanted = torch.stack([as_pixels(_run(processor, photo)) for photo in photos])
    pixels = [torch.from_numpy(np.array(photo)).permute(2, 0, 1)[None] for photo in photos]
    usual = {"input_shape": shape, "interpolation": filters[0], "crop_offset": "floor"}

    def gap(options: _Options) -> float:
        spec = ResizeSpec.of(ModelOptions.model_validate(usual | options), shape)
        return float((torch.cat(list(map(spec.apply, pixels))) / 255 - wanted).abs().mean((1, 2, 3)).max())

    candidates = list(_candidates(processor, (shape.height, shape.width)))
    steps = next((steps for steps in candidates if gap(steps) <= _SAME), None) or min(candidates, key=gap)
    # Some backends lack the filter that the processor names, and use another.
    best = min((steps | {"interpolation": name} for name in filters), key=gap)
    if gap(best) <= _SAME:
        return usual | best | ({"crop_offset": None} if "squash" in steps else {}), ""
    flags = " ".join(f"--{name.replace('_', '-')} {value!r}" for name, value in steps.items())
    flags = flags.removesuffix(" True")
    return usual, f"it frames a photo in a way that cloneward lacks. To accept the nearest, give {flags}"


def _candidates(processor: Any, window: tuple[int, int]) -> Iterator[_Options]:
    """The framings that its sizes could stand for, the simplest first. Each class has rules of its own."""
    settings = processor.to_dict()
    boxes = [window]
    for size in (settings.get(name) for name in ("size", "resize_short", "crop_size")):
        sides = size if isinstance(size, dict) else {"shortest_edge": size}
        height, width = (sides.get(name) or sides.get("shortest_edge") for name in ("height", "width"))
        if height and width:
            share = settings.get("crop_pct") or 224 / 256
            boxes += [(height, width), (int(height / share), int(width / share))]
    modes = ("stretch", "shorter", "cover", "trim", "contain")
    for mode in ("cover", *modes) if settings.get("resize_short") else modes:  # PP-LCNet rounds as cover does
        for box in dict.fromkeys(boxes):
            if mode != "trim" or (box[0] >= window[0] and box[1] >= window[1]):
                yield _framing_values(ResizeSteps(mode, box, window))
    if window[0] == window[1]:
        yield {"crop": window[0]}
