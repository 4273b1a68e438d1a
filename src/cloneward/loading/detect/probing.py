"""How an image can fill a model's input, and what the model's answers to a few generated ones show."""

import math
from contextlib import suppress
from itertools import product
from typing import get_args

import torch
from torch import Tensor

from cloneward import limits
from cloneward.errors import InputError
from cloneward.options.model import Layout, ModelOptions
from cloneward.targets.backend import Backend, InputSpec
from cloneward.targets.base import Target
from cloneward.targets.local import WrappedTarget, probe_images
from cloneward.targets.outputs import OutputSpec, choose_output_spec, choose_top_k
from cloneward.targets.preprocessing import Form, Preprocessing
from cloneward_runtime.resize import check_image_shape
from cloneward_runtime.shape import ImageShape

Warnings = tuple[tuple[str, str], ...]
"""Each a check's id and its message."""

_CHANCE = 1e-3
_BATCH = 0.1
"""As shares of the output's span. Dynamic quantisation and half precision vary a little with the batch."""
_EVALUATE = "Call eval() on it before it is exported or wrapped, and give that model."
MULTI_LABEL = (
    "The model scores each class on its own, as a multi-label model's sigmoids do. Its answers are "
    "rescaled to sum to 1, and only the top class is scored, so a thief may learn more than is shown."
)


def adapt(
    backend: Backend, options: ModelOptions, images: ImageShape | None = None, classes: int | None = None
) -> list[WrappedTarget]:
    """Return a Target for each arrangement of the pixels that the model takes, likeliest first.

    `images` and `classes` are the data's, and fill in what the model and the options leave open.
    """
    found: list[tuple[WrappedTarget, Tensor]] = []
    errors: list[InputError] = []
    for form in input_forms(backend.spec, options, backend.name, images):
        if found and form.shape != found[0][0].shape:
            continue
        try:
            output_spec, answers = probed(backend, form, options, classes)
        except InputError as error:
            errors.append(error)
            continue
        # Code that flattens whatever it gets takes several forms, most of them to the same effect.
        if not any(answers.equal(known) for _, known in found):
            found.append((WrappedTarget(backend, form, output_spec), answers))
    if not found:
        # A model that ran, but whose answer could not be read, was probably given the right input.
        raise min(errors, key=lambda error: error.__cause__ is not None)
    return sorted((target for target, _ in found), key=lambda target: target.classes != classes)


def probed(
    backend: Backend, form: Preprocessing, options: ModelOptions, classes: int | None
) -> tuple[OutputSpec, Tensor]:
    """Probe a model, and return how to read its output, with its answers to the probe."""
    probe = probe_images(form.shape, 11 if form.shape.size < 2**16 else 5)  # unlike any other axis
    outputs = backend.run(form(probe))
    if backend.gives_logits and not options.output_kind:
        options = options.changed(output_kind="logits")
    count, name, named = len(probe), backend.name, len(backend.stated.class_names or ())
    top_k = choose_top_k(outputs, count, options, name, named or classes, local=True)
    output_spec = top_k or choose_output_spec(outputs, count, options, name, classes, backend.quantised)
    if backend.multi_label and not (options.output_kind or output_spec.single):
        output_spec = output_spec.changed(multi_label=True)
    limits.check_classes(output_spec.classes, name)
    return output_spec, output_spec.read(outputs, count, name)


def input_forms(
    spec: InputSpec, options: ModelOptions, name: str, images: ImageShape | None = None
) -> list[Preprocessing]:
    """List each preprocessing that agrees with the spec and the options, without running the model."""
    wanted = options.layout
    match spec.dims:  # ?x?x3 holds images with channels last, and not images that are three pixels wide
        case (None, _, 1 | 3) | (1 | 3, _, None):
            wanted = wanted or ("nchw" if spec.dims[0] else "nhwc")
    stated = [ImageShape(*options.input_shape)] if options.input_shape else None
    forms = [
        Preprocessing(shape=shape, form=form, layout=layout, dtype=spec.dtype)
        for form, layout in product(get_args(Form), get_args(Layout))
        for shape in stated or _shapes(spec, layout, images)
        if (wanted in (None, layout) if form == "image" or shape.channels == 3 else layout == "nchw")
    ]
    forms = [form for form in forms if math.prod(form.dims) == form.shape.size and spec.admits(form.dims)]
    if not forms:
        raise InputError(_no_form(spec, options, name))
    forms = [form for form in forms if _takes(form, options)] or forms
    forms.sort(key=lambda form: bool(images and form.shape.channels != images.channels))
    check_image_shape(forms[0].shape, name)
    return [with_stated_scale(form, options) for form in forms]


def stated_shape(backend: Backend, options: ModelOptions) -> ImageShape | None:
    """Return the shape of the model's images, if it is beyond doubt before the data is seen."""
    if options.input_shape:
        return ImageShape(*options.input_shape)
    with suppress(InputError):
        forms = input_forms(backend.spec, options, backend.name)
        shapes = {form.shape for form in forms if form.form != "flat"}
        return shapes.pop() if len(shapes) == 1 else None
    return None


def expected_shape(taken: ImageShape | None, options: ModelOptions) -> ImageShape | None:
    """Return the model's shape if images get it whatever their own. Otherwise small ones stay small."""
    # Flat rows can only be read as oblong images if their shape is known.
    oblong = taken and taken.height != taken.width and taken.size < 2**14
    resizes = taken and options.resize and (options.resize, options.resize) != taken[1:]
    return taken if oblong or options.crop or options.resize_steps or resizes else None


def with_stated_scale(form: Preprocessing, options: ModelOptions) -> Preprocessing:
    """Return a preprocessing with the scaling that the options state, and the usual values for the rest."""
    if not _takes(form, options):
        raise InputError("The model takes grey images, so --mean and --std are one value each, not three.")
    white = 1.0 if "float" in form.dtype and max(options.mean or (0,)) <= 1 else 255.0
    pixel_range = (-128.0, 127.0) if form.dtype == "int8" else (0.0, white)
    mean, std, bgr = options.mean or (0.0,), options.std or (1.0,), bool(options.bgr) and form.shape[0] == 3
    return form.changed(pixel_range=options.pixel_range or pixel_range, mean=mean, std=std, bgr=bgr)


def _takes(form: Preprocessing, options: ModelOptions) -> bool:
    return all(len(values or ()) <= form.shape.channels for values in (options.mean, options.std))


def _shapes(spec: InputSpec, layout: Layout, images: ImageShape | None) -> list[ImageShape]:
    """Guesses at the image behind the input. Those that disagree with the spec are dropped later."""
    guesses = [images[1:] if images else (0, 0)]
    match spec.dims, layout:
        case ((_, height, width), "nchw") | ((height, width, _), "nhwc") | ((height, width), _):
            guesses = [(height or guesses[0][0], width or guesses[0][1])]
        case (int(size),), _:
            guesses += [(side, side) for side in (math.isqrt(size), math.isqrt(size // 3))]
    sizes = filter(all, dict.fromkeys(guesses))
    return [ImageShape(channels, *sides) for sides in sizes for channels in (3, 1)]


def _no_form(spec: InputSpec, options: ModelOptions, name: str) -> str:
    if spec.dims is not None and len(spec.dims) not in (1, 2, 3):
        return f"{name} takes {spec}, which is not a batch of images. Export it with an input of NxCxHxW."
    if options.input_shape or (options.layout and spec.dims and None not in spec.dims):
        return f"{name} takes {spec}, which --input-shape and --layout contradict. Change or drop them."
    takes = "does not say what it takes" if spec.dims is None else f"takes {spec}"
    fix = "Give it with --input-shape, such as --input-shape 3x32x32 (1 or 3 channels, height, width)."
    return f"{name} {takes}, so the shape of its images is unknown. {fix}"


def quirks(target: Target) -> Warnings:
    """Probe a user's local model, behind any defense, for answers that could mislead an audit."""
    model = target.undefended
    if not isinstance(model, WrappedTarget) or model.architecture:
        return ()
    images, found = probe_images(model.shape, 11 if model.preprocessing.shape.size < 2**16 else 5), {}
    with torch.random.fork_rng(devices=[]):
        first, again, pair = (_output(model, batch) for batch in (images, images, images[1:3]))
    chance, batch = _change(first, again, first), _change(first[1:3], pair, first)
    if batch > max(_BATCH, 3 * chance) and not (chance and model.backend.random_by_design):
        found["answers-depend-on-batch"] = (
            "The model's answer to an image depends on the rest of its batch, as with batch norm in training "
            f"mode. It is scored in large batches, so a caller with one image gets other answers. {_EVALUATE}"
        )
    if chance > _CHANCE and not model.backend.random_by_design:
        found["answers-at-random"] = (
            "The model answers the same images differently each time, as with dropout in training mode. "
            f"Unless that is meant, its scores and its clones' are too low. {_EVALUATE}"
        )
    spec = model.output_spec
    if spec.multi_label:
        found["multi-label"] = MULTI_LABEL
    if spec.kind == "logits" and not first.is_floating_point() and not spec.quantisation:
        found["output-scale-unknown"] = (
            "The model gives whole numbers with no scale. They are read as logits as they stand, so the top "
            "class is right but the probabilities may be far too sharp. Give a model that dequantises them."
        )
    return tuple(found.items())


def check_output_survives(model: Target) -> None:
    """Raise unless the model's output is one distribution over all classes, as a defense's answer is."""
    if not isinstance(model, WrappedTarget):
        return
    if model.gives_top_only:
        cause = f"{model.name} gives its top classes only, and a defense needs every class's score"
        fix = "Give the model without that last step, and cut the hardened model's answers instead."
        raise InputError(f"{cause}. {fix}")
    if model.output_spec.multi_label:
        raise InputError(
            f"{model.name} scores each class on its own, as a multi-label model's sigmoids do. Hardened, its "
            "answers would be rescaled to sum to 1, and most tags would be lost. If your callers use only "
            f"the top class, add --output-kind {model.output_spec.kind}."
        )


def _output(model: WrappedTarget, images: Tensor) -> Tensor:
    outputs = model.backend.run(model.preprocessing(images))
    model.output_spec.read(outputs, len(images), model.name)  # refuses any other shape
    return outputs[model.output_spec.output].reshape(len(images), -1).cpu().clone()


def _change(before: Tensor, after: Tensor, scale: Tensor) -> float:
    before, after, scale = (rows.double().nan_to_num(0, 0, 0) for rows in (before, after, scale))
    return float((before - after).abs().max() / (scale.max() - scale.min()).clamp(min=1e-3))
