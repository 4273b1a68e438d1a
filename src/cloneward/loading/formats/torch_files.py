"""torch's own files, and models named as `package.module:factory`. Both can run code."""

import argparse
import inspect
import pickle
import pkgutil
import re
import sys
import warnings
import zipfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cloneward.errors import InputError, first_line, with_place
from cloneward.randomness import generator, seeded
from cloneward.targets.backend import Backend, InputSpec, outputs_match
from cloneward.targets.base import Target
from cloneward.targets.torch import ModuleBackend

_SCALAR = np.float64(0).__reduce__()[0]
_PLAIN_DATA: list[Any] = [
    argparse.Namespace,
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("float32", "float64", "int32", "int64")),
    *((_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]
"""What training scripts save beside the weights: their arguments and their best score. None runs code."""
_NEEDS_TRUST = "so opening it can run code. Add --trust if you trust its source, or give the model as ONNX."


def names_code(text: str) -> bool:
    """Return whether the text has the form `package.module:factory` or `file.py:factory`."""
    return re.fullmatch(r"(\w[\w.]*|.+\.py):[^\W\d][\w.]*", text) is not None


def call_factory(name: str) -> Any:
    """Return what the factory gives. A model, or a function of images, is returned and not called."""
    module, _, attribute = name.rpartition(":")
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = Path(module).resolve().parent, Path(module).stem
    # It stays on the path, as with `python -m`: workers import the model's classes by name.
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        found = pkgutil.resolve_name(f"{module}:{attribute}")
        if isinstance(found, nn.Module | Target) or not (inspect.isclass(found) or _needs_nothing(found)):
            return found
        with seeded(generator("factory")):
            return found()
    except (Exception, SystemExit) as error:
        raise InputError(
            f"Cannot import {name} and call it: {with_place(error)}. Run from the folder that holds the "
            "module, or install it. The name after the colon must take no arguments and return the model."
        ) from error


def _needs_nothing(function: Any) -> bool:
    with suppress(TypeError, ValueError):
        inspect.signature(function).bind()
        return True
    return False


def open_torch_file(path: Path, trust: bool) -> Any:
    """Open TorchScript or an exported program as a Backend, and any other file as what was saved in it."""
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as stream:
            listed = zipfile.ZipFile(stream).namelist() if stream.read(2) == b"PK" else []
            members = {name.rpartition("/")[2] for name in listed}
            stream.seek(0)
            if members.isdisjoint({"constants.pkl", "archive_format", "serialized_exported_program.json"}):
                with torch.serialization.safe_globals(_PLAIN_DATA):
                    return torch.load(stream, map_location="cpu", weights_only=not trust)
            if not trust:
                raise InputError(f"{path} is TorchScript or an exported program, {_NEEDS_TRUST}")
            if "constants.pkl" in members:
                return ModuleBackend(torch.jit.load(stream, map_location="cpu"), path.name)
            return _exported(torch.export.load(stream), path.name)
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and not trust:
            raise InputError(f"{path} holds Python objects besides weights, {_NEEDS_TRUST}") from error
        raise InputError(
            f"torch cannot open {path}: {first_line(error)}. Save it again, or name the code that "
            "builds it as package.module:factory."
        ) from error


def _exported(program: torch.export.ExportedProgram, name: str) -> Backend:
    inputs = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    if len(inputs) != 1:
        raise InputError(f"{name} takes {len(inputs)} inputs. Export it with the images as its only one.")
    example: Tensor = inputs[0].meta["val"]
    batch, *dims = (size if isinstance(size, int) else None for size in example.shape)
    module = program.module(check_guards=False)  # the guards cannot be pickled
    module.validate_inputs = False  # type: ignore[assignment]
    _leave_training_mode(module)
    spec = InputSpec(tuple(dims), str(example.dtype).removeprefix("torch."), batch)
    backend = ModuleBackend(module, name, spec)
    if batch is None:
        return backend
    _free_the_batch(module, batch)
    freed = ModuleBackend(module, name, replace(spec, batch=None))
    return freed if outputs_match(backend, freed) else backend


def _free_the_batch(module: torch.fx.GraphModule, batch: int) -> None:
    """An export fixes the batch size by default, which mostly shows only where a tensor is reshaped."""
    for node in module.graph.nodes:
        if node.target in (torch.ops.aten.view.default, torch.ops.aten.reshape.default):
            sizes = getattr(node.meta.get("val"), "shape", ())
            if sizes[:1] == (batch,) and all(isinstance(size, int) for size in sizes):
                node.update_arg(1, [-1, *sizes[1:]])
    module.recompile()


def _leave_training_mode(module: torch.fx.GraphModule) -> None:
    """An export fixes the mode of dropout and batch norm as an argument of each call."""
    for node in module.graph.nodes:
        arguments = node.target._schema.arguments if hasattr(node.target, "_schema") else ()
        values = {argument.name: value for argument, value in zip(arguments, node.args, strict=False)}
        for position, name in enumerate(values):
            # Batch norm without running statistics uses those of the batch in either mode.
            if name in ("train", "training") and values.get("running_mean", True) is not None:
                node.update_arg(position, False)
    module.recompile()
