"""Answer with a model that cloneward exported, and count and watch its callers, without torch."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from cloneward_runtime.errors import ClonewardError, ImageError, InputError, RequestError

if TYPE_CHECKING:
    from cloneward_runtime.engine import Alarm
    from cloneward_runtime.shield import Shield

__all__ = ["Alarm", "ClonewardError", "ImageError", "InputError", "RequestError", "Shield"]

# Or onnxruntime reports each model that it opens to its maker. It reads this as it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> Any:
    """Import on first use: cloneward shares this package's errors, and its --help needs no onnxruntime."""
    if name not in __all__:
        raise AttributeError(f"module 'cloneward_runtime' has no attribute {name!r}")
    return getattr(import_module("cloneward_runtime.shield"), name)
