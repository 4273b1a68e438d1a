"""Telling what kind of model a user has named, and opening it."""

import os
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from cloneward.errors import InputError
from cloneward.loading.factories import call_factory, names_code
from cloneward.loading.model_file import restore_model
from cloneward.loading.state_dicts import StateDict
from cloneward.loading.torch_files import open_torch_file
from cloneward.models.weights import read_safetensors
from cloneward.options.endpoint import EndpointOptions
from cloneward.options.model import ModelOptions
from cloneward.shape import ImageShape
from cloneward.targets.adapted import AdaptedTarget
from cloneward.targets.base import Target
from cloneward.targets.forms import adapt, stated_scale
from cloneward.targets.preprocessing import Preprocessing
from cloneward.targets.runner import Runner
from cloneward.targets.torch_runner import FunctionRunner, ModuleRunner

ModelSource = str | os.PathLike[str] | Target | nn.Module | Mapping[str, Any] | Callable[..., Any]

_FORMS = (
    "Give an .onnx file, a .safetensors file, a torch file, package.module:factory, or a URL; "
    "from Python, also a torch module or a function."
)


def load_model(
    source: ModelSource, options: ModelOptions | None = None, endpoint: EndpointOptions | None = None
) -> Target:
    """Open a model with no data at hand, so preprocessing that the options leave unsaid is assumed."""
    options = options or ModelOptions()
    model = open_model(source, options, endpoint)
    if isinstance(model, Target):
        return model
    runner = model if isinstance(model, Runner) else model.runner(options, None)
    options = with_published_preprocessing(runner, options)
    likeliest = adapt(runner, options)[0]
    assumed = "" if options.states_scale or "float" not in runner.spec.dtype else "assumed"
    target = AdaptedTarget(runner, likeliest.preprocessing, likeliest.reading, remark=assumed)
    target.unchecked = options
    return target


def open_model(
    source: Any, options: ModelOptions, endpoint: EndpointOptions | None = None
) -> Target | Runner | StateDict:
    """A Target if the source settles everything, else as much as can be opened without the data."""
    name = getattr(source, "__name__", type(source).__name__)
    if isinstance(source, str | os.PathLike):
        text = os.fspath(source)
        if text.lower().startswith(("http://", "https://")):
            from cloneward.targets.endpoint import connect

            return connect(text, options, endpoint or EndpointOptions())
        path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
        if names_code(text) and not os.path.exists(path):  # noqa: PTH110
            name, source = text, call_factory(text)
        else:
            name, source = path.name, _open_file(path, options)
    if isinstance(source, Mapping):
        return StateDict.find(source, name, options.arch)
    if options.arch:
        raise InputError(f"--arch is for a bare state dict, and {name} is a whole model. Leave it out.")
    if isinstance(source, Target):
        _refuse_contradictions(source, options)
    if isinstance(source, Target | Runner):
        return source
    if isinstance(source, nn.Module):
        return ModuleRunner(source, name)
    if callable(source) and not isinstance(source, type):
        return FunctionRunner(source, name)
    raise InputError(f"{name} is not a model: its type is {type(source).__name__}. {_FORMS}")


def with_published_preprocessing(runner: Runner, options: ModelOptions) -> ModelOptions:
    """Fill in what a timm model says of itself in `pretrained_cfg`."""
    config = runner.config if isinstance(runner, ModuleRunner) else {}
    if options.states_scale or not {"mean", "std"} <= config.keys():
        return options
    published = ModelOptions.parse({"mean": config["mean"], "std": config["std"]}, runner.name)
    return options.changed(mean=published.mean, std=published.std)


def _open_file(path: Path, options: ModelOptions) -> Any:
    try:
        with path.open("rb") as stream:
            start = stream.read(64)
    except OSError as error:
        raise InputError(f"Cannot open the model {path}: {error.strerror}. {_FORMS}") from error
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the model. Fetch it with `git lfs pull`.")
    suffix = path.suffix.lower()
    if start.startswith((b"PK", b"\x80")) and start[8:10] != b'{"' and suffix not in (".keras", ".npz"):
        if suffix != ".onnx" or zipfile.is_zipfile(path):
            return open_torch_file(path, options.trust)
    if start[8:10] == b'{"' or suffix == ".safetensors":
        header, tensors = read_safetensors(path)
        return tensors if header is None else restore_model(header, tensors, path)
    if start.startswith(b"\x08") or suffix == ".onnx":
        from cloneward.targets.onnx_runner import OnnxRunner

        return OnnxRunner.open(path)
    raise InputError(
        f"{path} is {'not a kind of model that cloneward reads' if start else 'empty'}. {_FORMS}"
    )


def _refuse_contradictions(target: Target, options: ModelOptions) -> None:
    """A flag that cannot act must not pass in silence."""
    while hasattr(target, "original"):
        target = target.original
    held = target.preprocessing if isinstance(target, AdaptedTarget) else Preprocessing(shape=target.shape)
    if target.remote or (isinstance(target, AdaptedTarget) and target.unchecked):
        return
    stated = held.changed(**stated_scale(options, held))
    contradicted = {
        "--pixel-range, --mean and --std": options.states_scale and stated.affine() != held.affine(),
        "--bgr": options.bgr is not None and stated.bgr != held.bgr,
        "--layout": options.layout not in (None, held.layout) and held.shape.channels > 1,
        "--input-shape": options.input_shape and ImageShape(*options.input_shape) != held.shape,
        "--classes": options.classes not in (None, target.classes),
    }
    if flags := [flag for flag, differs in contradicted.items() if differs]:
        raise InputError(
            f"{target.name} carries its own preprocessing: it {target.description}. Leave out {flags[0]}."
        )
