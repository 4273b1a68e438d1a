"""An image processor of transformers, as the options that are seen to do the same to a photo."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cloneward.data.resize import ResizeSpec
from cloneward.errors import first_line
from cloneward.limits import check_resized_side
from cloneward.models.libraries import quiet
from cloneward.models.libraries.metadata import PROCESSORS, ModelMetadata, framing_values, read_json
from cloneward.options.model import Interpolation, ModelOptions, ResizeSteps
from cloneward.randomness import generator
from cloneward_runtime.shape import ImageShape

_SIZES = ((427, 301), (263, 389), (250, 333), (373, 251))
"""The widths and heights of the photos on which a processor is compared."""
_SAME = 1 / 255
"""The mean difference that rounding explains. A crop that is one pixel off differs far more."""
_FLAGS = "--resize-steps, --resize and --crop, or --squash"


def read_processor(folder: Path, fixed_size: bool) -> ModelMetadata | None:
    """Return what the processor in `folder` does, if there is one. `fixed_size` is said of its model."""
    configs = {name: read_json(folder / name) for name in PROCESSORS}
    # A processor_config.json may be about a tokeniser alone.
    files = [
        name
        for name in PROCESSORS
        if configs[name] and (name == PROCESSORS[1] or "image_processor" in configs[name])
    ]
    if not files:
        return None
    source = f"its {files[0]}"
    try:
        with quiet("transformers"):
            processor = _open(folder)
            scale = _scale(processor)
            framing, problem = _framing(processor, scale, fixed_size)
    except Exception as error:  # transformers raises many kinds
        problem = f"transformers cannot run it: {first_line(error).rstrip('.')}. Give {_FLAGS}"
        scale, framing = {}, {}
    unmatched = f"The image processor in {folder / files[0]} cannot be copied: {problem}." if problem else ""
    return ModelMetadata.of(source, scale | framing).changed(unmatched=unmatched)


def _open(folder: Path) -> Any:
    from transformers import AutoImageProcessor

    load: Any = AutoImageProcessor.from_pretrained
    processor = load(folder, local_files_only=True, trust_remote_code=False)
    for name, value in processor.to_dict().items():  # it is about to allocate whatever these ask for
        for side in value.values() if isinstance(value, dict) else [value]:
            if isinstance(side, int):
                check_resized_side(side, name)
    return processor


def _run(processor: Any, photo: Image.Image) -> Tensor:
    return processor(photo, return_tensors="pt")["pixel_values"].double()


def _scale(processor: Any) -> dict[str, Any]:
    """The scaling and the order of the channels, from the centres of three plain images."""
    images = (_run(processor, Image.new("RGB", (64, 64), name))[0] for name in ("black", "white", "red"))
    black, white, red = (image[:, image.shape[1] // 2, image.shape[2] // 2] for image in images)
    values: dict[str, Any] = {"bgr": int(((red - black) / (white - black)).argmax()) == 2}
    if not getattr(processor, "do_normalize", False) and len(black.unique()) == len(white.unique()) == 1:
        return values | {"pixel_range": _rounded(torch.stack([black[0], white[0]]))}
    count = 1 if np.size(processor.image_mean) == np.size(processor.image_std) == 1 else 3
    mean, std = _rounded(-black / (white - black)), _rounded(1 / (white - black))
    return values | {"pixel_range": (0, 1), "mean": mean[:count], "std": std[:count]}


def _rounded(values: Tensor) -> list[float]:
    return [float(f"{value:.6g}") + 0.0 for value in values.tolist()]  # the sum turns -0 into 0


def _framing(processor: Any, scale: dict[str, Any], fixed_size: bool) -> tuple[dict[str, Any], str]:
    """The options that frame a photo as the processor does, or else what stands in the way."""
    shapes = [_run(processor, Image.new("RGB", size)).shape[2:] for size in _SIZES[:2]]
    if shapes == [size[::-1] for size in _SIZES[:2]]:
        return {}, ""
    if shapes[0] != shapes[1]:
        if fixed_size:  # only photos of the model's own proportions ever reached it
            return {"squash": True, "interpolation": _interpolations(processor)[0]}, ""
        return {}, f"it gives each photo a size of its own, and cloneward needs one for all. Give {_FLAGS}"
    shape = ImageShape(3, *shapes[0])
    photos = [_photo(size, min(64, max(2, min(shapes[0]) // 3))) for size in _SIZES]
    wanted = torch.cat([_unscaled(_run(processor, photo), scale) for photo in photos])
    pixels = [torch.from_numpy(np.array(photo)).permute(2, 0, 1)[None] for photo in photos]

    def differences(values: dict[str, Any]) -> Iterator[float]:
        spec = ResizeSpec.of(ModelOptions.model_validate(values), shape)
        return (float((spec.apply(a) / 255 - b).abs().mean()) for a, b in zip(pixels, wanted, strict=True))

    tried, filters = [], _interpolations(processor)
    for interpolation in filters:
        for steps in _candidates(processor, (shape.height, shape.width)):
            values = {"input_shape": shape, "interpolation": interpolation, **steps}
            values["crop_offset"] = None if "squash" in steps else "floor"
            if (first := next((gap for gap in differences(values) if gap > _SAME), None)) is None:
                # A like filter passes too, so the closest is taken.
                alike = (values | {"interpolation": name} for name in filters)
                return min(alike, key=lambda other: next(differences(other))), ""
            tried.append((first, steps))
    nearest = min(tried, key=lambda pair: pair[0])[1]
    flags = " ".join(
        f"--{name.replace('_', '-')}" + ("" if value is True else f" {value!r}")
        for name, value in nearest.items()
    )
    values = {"input_shape": shape, "interpolation": filters[0], "crop_offset": "floor"}
    return values, f"it frames a photo in a way that cloneward lacks. To accept the nearest, give {flags}"


def _interpolations(processor: Any) -> list[str]:
    """The one that it names comes first. Some backends have no such filter, and use another."""
    named = getattr(processor, "resample", None)
    name = Image.Resampling(named).name.lower() if isinstance(named, int) else "bilinear"
    return sorted(get_args(Interpolation), key=lambda other: other != name)


def _candidates(processor: Any, window: tuple[int, int]) -> Iterator[dict[str, Any]]:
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
                yield framing_values(ResizeSteps(mode, box, window))
    if window[0] == window[1]:
        yield {"crop": window[0]}


def _photo(size: tuple[int, int], detail: int) -> Image.Image:
    coarse = torch.rand(detail, detail, 3, generator=generator("processor")).mul(255).byte()
    return Image.fromarray(coarse.numpy()).resize(size, Image.Resampling.BICUBIC)


def _unscaled(values: Tensor, scale: dict[str, Any]) -> Tensor:
    """A processor's output as red, green and blue in 0..1."""
    mean, std = (
        torch.tensor(scale.get(name, [plain])).view(-1, 1, 1) for name, plain in (("mean", 0), ("std", 1))
    )
    black, white = scale["pixel_range"]
    pixels = (values * std + mean - black) / (white - black)
    return pixels.flip(1) if scale["bgr"] else pixels
