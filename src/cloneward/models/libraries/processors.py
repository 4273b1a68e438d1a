"""An image processor of transformers, as the options that do the same."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from cloneward.models.libraries.declared import PROCESSORS, read_json
from cloneward.models.libraries.imports import quiet

_RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # Pillow's numbers
_STEPS = (
    *("do_resize", "size", "resample", "do_center_crop", "crop_size", "crop_pct"),
    *("do_rescale", "rescale_factor", "rescale_offset", "do_normalize", "image_mean", "image_std"),
    *("include_top", "do_flip_channel_order"),
)


def read_processor(folder: Path, model_type: str) -> tuple[str, dict[str, Any]]:
    """The name of the processor's file in `folder`, and the options. Both are empty if there is none."""
    for name in PROCESSORS:
        config = read_json(folder / name)
        config = config.get("image_processor", config)
        if isinstance(config, dict) and config.keys() & {"size", "image_mean", "rescale_factor"}:
            kind = config.get("image_processor_type") or config.get("feature_extractor_type") or model_type
            # Older files leave much to the defaults of the processor's class, which are slow to import.
            if not (isinstance(config.get("size"), dict) and config.keys() >= {"resample", "do_normalize"}):
                config = _with_defaults(config, str(kind))
            values: dict[str, Any] = {}
            for read in (_size, _scale):
                with suppress(TypeError, ValueError, LookupError, ArithmeticError):
                    values |= read(config, str(kind).lower())
            return name, values
    return "", {}


def _with_defaults(config: Mapping[str, Any], kind: str) -> dict[str, Any]:
    with quiet("transformers"), suppress(Exception):  # no such class, or values that it refuses
        import transformers
        from transformers.models.auto import image_processing_auto

        listed = vars(image_processing_auto)["IMAGE_PROCESSOR_MAPPING_NAMES"].get(kind, [kind])
        name = next(filter(None, listed.values() if isinstance(listed, dict) else listed))
        name = name.replace("FeatureExtractor", "ImageProcessor").removesuffix("Fast")
        if "ImageProcessor" in name and not name.startswith("Auto"):
            processor = getattr(transformers, name)(**{key: config[key] for key in _STEPS if key in config})
            return {**config, "do_normalize": None, **processor.to_dict()}
    return dict(config)


def _size(config: Mapping[str, Any], kind: str) -> dict[str, Any]:
    values: dict[str, Any] = {"interpolation": _RESAMPLING.get(config.get("resample", -1))}
    size = _sides(config.get("size")) if config.get("do_resize", True) else {}
    crop = _sides(config.get("crop_size")) if config.get("do_center_crop") else {}
    shorter, share = size.get("shortest_edge"), config.get("crop_pct")
    if shorter and share and not crop:  # ConvNeXt and ResNet, which stop cropping at 384
        size = {"height": shorter, "width": shorter}
        crop, shorter = (size, int(shorter / share)) if shorter < 384 else ({}, None)
    elif shorter and (share or kind.startswith("levit")):
        shorter = int(shorter / (share or 224 / 256))
    if not crop or (crop == size and not shorter):
        if "height" not in size:
            return values | {"resize": shorter}
        return values | {"input_shape": (3, size["height"], size["width"]), "squash": True}
    values["input_shape"] = (3, crop["height"], crop["width"])
    if crop["height"] == crop["width"]:
        resize = shorter or size.get("height")
        values |= {"resize": resize and max(resize, crop["height"]), "crop": crop["height"]}
        values["crop_offset"] = "floor"
    return values


def _sides(size: Any) -> dict[str, int]:
    if isinstance(size, int):
        return {"height": size, "width": size}
    return {name: side for name, side in dict(size or {}).items() if side}


def _scale(config: Mapping[str, Any], kind: str) -> dict[str, Any]:
    white = round(255 * config.get("rescale_factor", 1 / 255), 6) if config.get("do_rescale", True) else 255
    offset = 1 if config.get("rescale_offset") and config.get("do_rescale", True) else 0
    values: dict[str, Any] = {
        "pixel_range": (-offset, white - offset),
        "bgr": bool(config.get("do_flip_channel_order")),
    }
    if config.get("do_normalize", "image_mean" in config) and "image_mean" in config:
        values |= {"mean": config["image_mean"], "std": config["image_std"]}
    if config.get("include_top"):  # EfficientNet divides by the deviation once more
        again = config["image_std"]
        values["std"] = [a * b for a, b in zip(values.get("std", [1] * len(again)), again, strict=True)]
    return values
