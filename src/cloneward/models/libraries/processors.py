"""An image processor of transformers, as the options that are seen to do the same to a photo."""

from collections.abc import Callable, Iterator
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

_Options = dict[str, Any]
_Undo = Callable[[Tensor], Tensor]


def read_processor(folder: Path, fixed_size: bool) -> ModelMetadata | None:
    """Return what the processor in `folder` does, if there is one. `fixed_size` is said of its model."""
    joint, own = (folder / name for name in PROCESSORS)
    file = joint if "image_processor" in read_json(joint) else own  # the first may be a tokeniser's alone
    if not read_json(file):
        return None
    try:
        with quiet("transformers"):
            processor = _open(folder)
            scale, as_pixels = _scale(processor)
            framing, problem = _framing(processor, as_pixels, fixed_size)
    except Exception as error:  # transformers raises many kinds
        problem = f"transformers cannot run it: {first_line(error).rstrip('.')}. Give {_FLAGS}"
        scale, framing = {}, {}
    unmatched = problem and f"The image processor in {file} cannot be copied: {problem}."
    return ModelMetadata.of(f"its {file.name}", scale | framing).changed(unmatched=unmatched)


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
                yield framing_values(ResizeSteps(mode, box, window))
    if window[0] == window[1]:
        yield {"crop": window[0]}
