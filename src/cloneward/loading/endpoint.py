"""From a URL and options to a Target. The endpoint's metadata fills in what the options leave open."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cloneward import limits
from cloneward.data.images import batch_size_for
from cloneward.errors import InputError, logger
from cloneward.loading.detect.input_layout import input_forms
from cloneward.options.model import EndpointOptions, ModelOptions
from cloneward.settings import suggest
from cloneward.targets.backend import InputSpec
from cloneward.targets.endpoint.http import EndpointUrl, Transport
from cloneward.targets.endpoint.ledger import InMemoryCounter
from cloneward.targets.endpoint.protocols import MALFORMED, PROTOCOLS, V2, Metadata, Signature
from cloneward.targets.endpoint.target import PROBE_IMAGES, EndpointClient, EndpointTarget
from cloneward.targets.outputs import OutputSpec
from cloneward.targets.preprocessing import Preprocessing
from cloneward_runtime.shape import ImageShape

_SENDABLE = ("float32", "float64", "float16", "uint8", "int8", "int16", "int32", "int64")
_LONGEST_NUMBER = 26
"""Bytes that one number can take in JSON."""
_ENVELOPE = 1024
"""Room for whatever a request holds besides its images."""


def connect(
    url: str,
    options: ModelOptions,
    endpoint: EndpointOptions,
    images: ImageShape | None = None,
    classes: int | None = None,
    class_names: Sequence[str] = (),
) -> EndpointTarget:
    """Open an endpoint. The last three arguments are the data's, and fill in what is left open."""
    address = EndpointUrl.parse(url, endpoint)
    # TorchServe answers with names. One that is a number could stand for a position instead.
    are_usable = class_names and not any("," in name or name.isdecimal() for name in class_names)
    if address.protocol == "torchserve" and are_usable and not endpoint.endpoint_labels:
        endpoint = endpoint.changed(endpoint_labels=",".join(class_names))
        address = replace(address, options=endpoint)
    if address.ignores_password:
        logger.warning(
            "The token in %s is sent, so the URL's user and password are not. To send those, unset it.",
            endpoint.token_env,
        )
    classes = len(endpoint.class_names) or classes
    transport, protocol = Transport(address, InMemoryCounter()), PROTOCOLS[address.protocol](address.path)
    try:
        metadata = protocol.describe(transport, optional=options.input_shape is not None)
    except InputError:
        raise
    except MALFORMED:
        metadata = Metadata()
    given = _choose_input(metadata, address)
    dtype = endpoint.input_type or (given.dtype if given else None) or "float32"
    as_png = dtype in ("png", "png-base64", "text")
    shape = given.shape if given else ()
    file_as_numbers = as_png and given is not None and given.dtype == "uint8"
    if as_png:
        alone = file_as_numbers and len(shape) == 1
    else:
        batched = metadata.max_batch or not isinstance(protocol, V2)
        alone = not batched and _is_one_image(shape, options, images)
    if alone:
        outputs = [replace(output, shape=(1, *output.shape)) for output in metadata.outputs]
        shape, metadata = (1, *shape), replace(metadata, outputs=outputs)
    spec = _input_spec((1,) if file_as_numbers else shape, "uint8" if as_png else dtype, address)
    if as_png:
        preprocessing = _png_form(options, images, address)
    else:
        preprocessing = input_forms(spec, options, str(address), images)[0]
    batch = min(endpoint.request_batch, metadata.max_batch or endpoint.request_batch)
    if metadata.max_body:
        number = np.dtype(spec.dtype).itemsize if protocol.binary and not as_png else _LONGEST_NUMBER
        batch = min(batch, max(1, (metadata.max_body - _ENVELOPE) // (number * preprocessing.shape.size)))
    batch = spec.batch or min(batch, batch_size_for(preprocessing.shape))
    client = EndpointClient(
        transport, protocol, given, preprocessing, as_png, batch, bool(spec.batch), not alone
    )

    declared, is_settled = _declared_output(metadata, options, classes)
    answers = declared or client.probe(options, classes)
    if answers.classes > limits.MAX_CLASSES:
        raise InputError(
            f"{address} answers with {answers.classes:,} classes, and the limit is {limits.MAX_CLASSES:,}. "
            "If that output is not its class scores, choose with --output."
        )
    assumed = "float" in preprocessing.dtype and not (
        options.states_scale or metadata.platform == "cloneward"
    )
    target = EndpointTarget(client, options, answers, is_settled or not declared, assumed)
    return target.changed(probe_queries=0 if is_settled else PROBE_IMAGES)


def _choose_input(metadata: Metadata, address: EndpointUrl) -> Signature | None:
    name, listed = address.options.input_name, {given.name: given for given in metadata.inputs}
    if not listed:
        return None if name is None else Signature(name, None, ())
    if name is None and len(listed) > 1:
        raise InputError(f"{address} has several inputs: {', '.join(listed)}. Choose with --input-name.")
    if name is not None and name not in listed:
        raise InputError(f"{address} has no input {name!r} for --input-name. {suggest(name, listed)}")
    return metadata.inputs[0] if name is None else listed[name]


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


def _input_spec(shape: tuple[int, ...], dtype: str, address: EndpointUrl) -> InputSpec:
    if dtype not in _SENDABLE:
        raise InputError(f"{address} takes {dtype}, which images are not sent as. Choose an --input-type.")
    sizes = [size if size > 0 else None for size in shape]
    return InputSpec(tuple(sizes[1:]) or None, dtype, sizes[0]) if sizes else InputSpec(dtype=dtype)


def _png_form(options: ModelOptions, images: ImageShape | None, address: EndpointUrl) -> Preprocessing:
    if options.states_scale or options.bgr:
        raise InputError(f"{address} takes PNG files. Leave out --pixel-range, --mean, --std and --bgr.")
    return input_forms(InputSpec(dtype="uint8"), options.changed(layout="nhwc"), str(address), images)[0]


def _declared_output(
    metadata: Metadata, options: ModelOptions, classes: int | None
) -> tuple[OutputSpec | None, bool]:
    """What is known of the answers without asking for one, and whether that is enough to read them."""
    kind, classes = options.output_kind, options.classes or classes
    match metadata.outputs:
        case [Signature(name, _, (_, width)), *_] if metadata.platform == "cloneward":
            return OutputSpec(output=name, kind="probabilities", classes=width), True
        case [Signature(name, _, _)] if options.output not in (None, name):
            return None, False
        case [Signature(name, "float32" | "float64" | "float16", (_, width))] if width > 1:
            if kind != "labels" and options.classes in (None, width):
                return OutputSpec(output=name, kind=kind or "logits", classes=width), bool(kind)
        case [Signature(name, "int32" | "int64" | "text", (_,) | (_, 1))] if kind in (None, "labels"):
            if classes:
                return OutputSpec(output=name, kind="labels", classes=classes), True
    if options.classes and kind:
        return OutputSpec(output="", kind=kind, classes=options.classes), False
    return None, False
