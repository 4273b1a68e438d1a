"""Models that the user names as `package.module:factory`."""

import inspect
import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

from torch import nn

from cloneward.errors import InputError, with_place
from cloneward.randomness import generator, seeded
from cloneward.targets.base import Target


def names_code(text: str) -> bool:
    return re.fullmatch(r"(\w[\w.]*|.+\.py):[^\W\d][\w.]*", text) is not None


def call_factory(name: str) -> Any:
    """What the factory returns. A name that is a model already, or a function of images, is not called."""
    module, _, attribute = name.rpartition(":")
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = Path(module).resolve().parent, Path(module).stem
    # It stays on the path, as with `python -m`: workers import the model's classes by name.
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        found = pkgutil.resolve_name(f"{module}:{attribute}")
    except (Exception, SystemExit) as error:
        raise InputError(
            f"Cannot import {name}: {with_place(error)}. "
            "Run from the folder that holds the module, or install it, and check the name after the colon."
        ) from error
    if isinstance(found, nn.Module | Target) or not callable(found):
        return found
    if _needs_arguments(found) and not inspect.isclass(found):
        return found
    try:
        with seeded(generator("factory")):
            return found()
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{name}() failed: {with_place(error)}. It must take no arguments and return the model."
        ) from error


def _needs_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return True
    return False
