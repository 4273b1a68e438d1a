"""Measure how cheaply an image classifier can be cloned through its API, and make it harder."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cloneward.errors import ClonewardError, IncompleteError, InputError, LimitError

if TYPE_CHECKING:
    from cloneward.api.auditing import audit, compare
    from cloneward.api.hardening import harden
    from cloneward.api.models import export, load, serve, train
    from cloneward.evaluation.result import Result
    from cloneward.experiments.runner import run

__all__ = [
    "ClonewardError",
    "IncompleteError",
    "InputError",
    "LimitError",
    "Result",
    "audit",
    "compare",
    "export",
    "harden",
    "load",
    "run",
    "serve",
    "train",
]

# Imported on first use: torch takes seconds to load, and `cloneward --help` does not need it.
_HOMES = {
    "audit": "api.auditing",
    "compare": "api.auditing",
    "harden": "api.hardening",
    "export": "api.models",
    "load": "api.models",
    "serve": "api.models",
    "train": "api.models",
    "run": "experiments.runner",
    "Result": "evaluation.result",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("cloneward")
    if name not in _HOMES:
        raise AttributeError(f"module 'cloneward' has no attribute {name!r}")
    return getattr(import_module(f"cloneward.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
