"""What an exported file says of itself, so that whoever opens it treats a photo as the audit did."""

from typing import Any

from onnx import ModelProto, helper

from cloneward.loading.formats.model_file import resizing_options
from cloneward.loading.load import assumption
from cloneward.models.libraries.declared import Declared
from cloneward.targets.backends.onnx import OnnxBackend
from cloneward.targets.backends.onnx_metadata import as_metadata
from cloneward.targets.base import Target
from cloneward.targets.wrapped import WrappedTarget


def describe(model: ModelProto, target: Target, drop_in: bool) -> None:
    """Add to the model's metadata. A `drop_in` takes the original's input, and any other pixels in 0..1."""
    original, resizing = getattr(target, "original", target), target.resizing
    values: dict[str, Any] = {"input_shape": target.shape, "pixel_range": (0, 1)}
    names = target.class_names if len(target.class_names or ()) == target.classes else None
    if drop_in:
        assert isinstance(original, WrappedTarget) and isinstance(original.backend, OnnxBackend)
        steps = original.preprocessing
        values = {"input_shape": steps.shape}
        if not assumption(target):
            values |= steps.model_dump(include={"pixel_range", "mean", "std", "bgr"})
        names = None if names == original.backend.listed_labels else names
    if resizing:
        values |= resizing_options(resizing)
    stated = Declared.of("", values, names, target.base)
    scales = resizing and (resizing.resize or resizing.crop or resizing.interpolation != "bilinear")
    if drop_in and not (scales or stated.class_names or stated.base):
        return  # there is nothing to tell a server that has run the original
    held = {entry.key: entry.value for entry in model.metadata_props}
    helper.set_model_props(model, held | as_metadata(stated))
