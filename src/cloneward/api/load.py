"""`cloneward.load`."""

from typing import Unpack

from cloneward.api.kwargs import Kwargs
from cloneward.api.messages import names_keywords
from cloneward.api.types import LoadKwargs
from cloneward.errors import InputError
from cloneward.loading.load import ModelSource, load_model
from cloneward.options.endpoint import EndpointOptions, is_url
from cloneward.options.model import ModelOptions
from cloneward.targets.base import Target

_FOR_DATA = ("class_order", "expect_accuracy", "resize", "crop")


@names_keywords
def load(model: ModelSource, **options: Unpack[LoadKwargs]) -> Target:
    """Open any kind of model as one callable, from float NCHW images in 0..1 to probabilities.

    Args:
        model: As for `audit`. With no data to try it on, its preprocessing is not detected.
        **options: The model and endpoint options of docs/reference.md.

    Example:
        probabilities = cloneward.load("model.onnx", pixel_range=(0, 255))(images)
    """
    given = Kwargs(options, ModelOptions, EndpointOptions)
    return load_model(model, _without_data(given), given[EndpointOptions])


def load_local(model: ModelSource, given: Kwargs) -> Target:
    if is_url(model):
        raise InputError("That model is an endpoint. Give the model's own file.")
    return load_model(model, _without_data(given))


def _without_data(given: Kwargs) -> ModelOptions:
    options = given[ModelOptions]
    if idle := [name for name in _FOR_DATA if getattr(options, name)]:
        raise InputError(f"--{idle[0].replace('_', '-')} acts on data, and there is none here. Leave it out.")
    return options
