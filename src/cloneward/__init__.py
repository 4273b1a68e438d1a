"""Measure how cheaply an image classifier can be cloned through its API, and make it harder."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cloneward.errors import ClonewardError, IncompleteError, InputError, LimitError

if TYPE_CHECKING:
    from cloneward.api.admin import evidence, token
    from cloneward.api.audit import audit, compare
    from cloneward.api.harden import harden
    from cloneward.api.run import run
    from cloneward.api.scan import scan
    from cloneward.api.ship import export, load, serve
    from cloneward.api.train import train
    from cloneward.api.verify import verify
    from cloneward.evaluation.result import Result

__all__ = ["audit", "compare", "harden", "run", "train", "verify"]
__all__ += ["evidence", "export", "load", "scan", "serve", "token"]
__all__ += ["ClonewardError", "IncompleteError", "InputError", "LimitError", "Result"]

_HOMES = {"Result": "evaluation.result", "compare": "api.audit"}
_HOMES |= dict.fromkeys(("evidence", "token"), "api.admin")
_HOMES |= dict.fromkeys(("export", "load", "serve"), "api.ship")


def __getattr__(name: str) -> Any:
    """Import on first use: torch takes seconds to load, and `cloneward --help` does not need it."""
    if name == "__version__":
        return import_module("importlib.metadata").version("cloneward")
    if name not in __all__:
        raise AttributeError(f"module 'cloneward' has no attribute {name!r}")
    return getattr(import_module("cloneward." + _HOMES.get(name, f"api.{name}")), name)


def __dir__() -> list[str]:
    return __all__
