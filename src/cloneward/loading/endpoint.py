"""From a URL and options to a Target. The endpoint's metadata fills in what the options leave open."""

from collections.abc import Sequence

import numpy as np

from cloneward.data.images import batch_size_for
from cloneward.errors import InputError
from cloneward.limits import check_classes
from cloneward.loading.detect.probing import input_forms
from cloneward.options.model import EndpointOptions, ModelOptions
from cloneward.settings import suggest
from cloneward.targets.backend import InputSpec
from cloneward.targets.endpoint.protocols import MALFORMED, V2, Endpoint, Signature, TorchServe, open_endpoint
from cloneward.targets.endpoint.target import PROBE_IMAGES, EndpointTarget
from cloneward.targets.outputs import OutputSpec
from cloneward_runtime.shape import ImageShape

_SENDABLE = ("float32", "float64", "float16", "uint8", "int8", "int16", "int32", "int64")
_LONGEST_NUMBER = 26  # bytes that one number can take in JSON
_ENVELOPE = 1024  # room for whatever a request holds besides its images


def connect(
    url: str,
    options: ModelOptions,
    flags: EndpointOptions,
    images: ImageShape | None = None,
    classes: int | None = None,
    class_names: Sequence[str] = (),
) -> EndpointTarget:
    """Open an endpoint. The last three arguments are the data's, and fill in what is left open."""
    endpoint = open_endpoint(url, flags)
    # TorchServe answers with names. One that is a number could stand for a position instead.
    are_usable = class_names and not any("," in name or name.isdecimal() for name in class_names)
    if isinstance(endpoint, TorchServe) and are_usable and not flags.endpoint_labels:
        endpoint.options = flags.changed(endpoint_labels=",".join(class_names))
    try:
        endpoint.introduce(optional=options.input_shape is not None)
    except MALFORMED as error:  # the flags may say all that is needed
        if isinstance(error, InputError):
            raise
    endpoint.input, classes = _choose_input(endpoint), len(endpoint.options.class_names) or classes
    target = _taking_images(endpoint, options, images)
    declared, is_settled = _declared_output(endpoint, options, classes)
    answers = declared or target.probe(classes)
    check_classes(answers.classes, f"The output {answers.output!r} of {endpoint.name}")
    target.classes, target.gives_probabilities = answers.classes, answers.kind != "labels"
    target.probe_queries = 0 if is_settled else PROBE_IMAGES
    gives = f"{'scores' if target.gives_probabilities else 'labels'} for {answers.classes} classes"
    if is_settled or not declared:
        target.output_spec, gives = answers, answers.describe()
    is_scale_known = options.states_scale or endpoint.is_cloneward
    target.assumed = "float" in target.preprocessing.dtype and not is_scale_known
    takes = f"{target.shape} images as PNG" if target.as_png else target.preprocessing.describe()
    target.description = f"takes {takes}{' (assumed)' if target.assumed else ''} and gives {gives}"
    return target


def _choose_input(endpoint: Endpoint) -> Signature | None:
    name, listed = endpoint.options.input_name, {given.name: given for given in endpoint.inputs}
    if not listed:
        return None if name is None else Signature(name, None, ())
    if name is None and len(listed) > 1:
        raise InputError(f"{endpoint.name} has the inputs {', '.join(listed)}. Choose with --input-name.")
    if name is not None and name not in listed:
        raise InputError(f"{endpoint.name} has no input {name!r} for --input-name. {suggest(name, listed)}")
    return endpoint.inputs[0] if name is None else listed[name]


def _taking_images(endpoint: Endpoint, options: ModelOptions, images: ImageShape | None) -> EndpointTarget:
    """Work out in what form and number images are sent."""
    name, (_, declared, shape) = endpoint.name, endpoint.input or Signature("", None, ())
    dtype = endpoint.options.input_type or declared or "float32"
    if as_png := dtype in ("png", "png-base64", "text"):
        is_alone = declared == "uint8" and len(shape) == 1
        if options.states_scale or options.bgr:
            raise InputError(f"{name} takes PNG files. Leave out --pixel-range, --mean, --std and --bgr.")
    elif dtype in _SENDABLE:
        is_unbatched = isinstance(endpoint, V2) and endpoint.max_batch < 1
        is_alone = is_unbatched and _is_one_image(shape, options, images)
    else:
        raise InputError(f"{name} takes {dtype}, which images are not sent as. Choose an --input-type.")
    if is_alone:
        shape = (1, *shape)
        endpoint.outputs = [output._replace(shape=(1, *output.shape)) for output in endpoint.outputs]
    fixed, *sizes = (size if size > 0 else None for size in shape or (0,))
    if as_png:
        fixed = 1 if declared == "uint8" else fixed  # a file that goes as numbers fills a request
        form = input_forms(InputSpec(dtype="uint8"), options.changed(layout="nhwc"), name, images)[0]
    else:
        form = input_forms(InputSpec(tuple(sizes) or None, dtype, fixed), options, name, images)[0]
    number = np.dtype(dtype).itemsize if endpoint.binary and not as_png else _LONGEST_NUMBER
    fitting = endpoint.max_body > 0 and max(1, (endpoint.max_body - _ENVELOPE) // (number * form.shape.size))
    most = endpoint.options.request_batch, batch_size_for(form.shape), endpoint.max_batch, fitting
    batch = fixed or min(limit for limit in most if limit > 0)
    return EndpointTarget(endpoint, options, form, as_png, batch, bool(fixed), not is_alone)


def _is_one_image(shape: tuple[int, ...], options: ModelOptions, images: ImageShape | None) -> bool:
    """Whether an input has no batch axis, as in Triton with a max_batch_size of 0."""
    stated = options.input_shape
    match shape:
        case (size,):
            return size > 1
        case (height, width):
            return height > 1 and (height == width or shape == tuple(stated or images or ())[1:])
        case (first, _, last):
            return last in (1, 3) or (first == 3 and (stated is None or stated[0] == 3))
    return False


def _declared_output(
    endpoint: Endpoint, options: ModelOptions, classes: int | None
) -> tuple[OutputSpec | None, bool]:
    """What is known of the answers without asking for one, and whether that is enough to read them."""
    kind, classes = options.output_kind, options.classes or classes
    match endpoint.outputs:
        case [Signature(name, _, (_, width)), *_] if endpoint.is_cloneward:
            return OutputSpec(output=name, kind="probabilities", classes=width), True
        case [Signature(name, _, _)] if options.output not in (None, name):
            return None, False
        case [Signature(name, "float32" | "float64" | "float16", (_, width))] if width > 1:
            if kind != "labels" and options.classes in (None, width):
                return OutputSpec(output=name, kind=kind or "logits", classes=width), bool(kind)
        case [Signature(name, "int32" | "int64" | "text", (_,) | (_, 1))]:
            if classes and kind in (None, "labels"):
                return OutputSpec(output=name, kind="labels", classes=classes), True
    if options.classes and kind:
        return OutputSpec(output="", kind=kind, classes=options.classes), False
    return None, False
