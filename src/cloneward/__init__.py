"""Measure how cheaply an image classifier can be cloned through its API, and make it harder."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cloneward.errors import ClonewardError, IncompleteError, InputError, LimitError

if TYPE_CHECKING:
    from cloneward.api.audit import audit, compare
    from cloneward.api.evidence import evidence
    from cloneward.api.harden import harden
    from cloneward.api.run import run
    from cloneward.api.scan import scan
    from cloneward.api.ship import export, load, serve
    from cloneward.api.token import token
    from cloneward.api.train import train
    from cloneward.api.verify import verify
    from cloneward.evaluation.result import Result

__all__ = [
    "ClonewardError",
    "IncompleteError",
    "InputError",
    "LimitError",
    "Result",
    "audit",
    "compare",
    "evidence",
    "export",
    "harden",
    "load",
    "run",
    "scan",
    "serve",
    "token",
    "train",
    "verify",
]


_HOMES = {"Result": "evaluation.result", "compare": "api.audit"}
_HOMES |= dict.fromkeys(("export", "load", "serve"), "api.ship")


def __getattr__(name: str) -> Any:
    """Import on first use: torch takes seconds to load, and `cloneward --help` does not need it."""
    if name == "__version__":
        return import_module("importlib.metadata").version("cloneward")
    if name not in __all__:
        raise AttributeError(f"module 'cloneward' has no attribute {name!r}")
    home = _HOMES.get(name, f"api.{name}")
    return getattr(import_module(f"cloneward.{home}"), name)


def __dir__() -> list[str]:
    return __all__
