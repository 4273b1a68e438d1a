"""Putting a model to use: `cloneward.load`, `export` and `serve`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from cloneward.api.keywords import Kwargs, entry_point
from cloneward.api.types import LoadKwargs, ModelKwargs, ServeKwargs
from cloneward.errors import InputError
from cloneward.exporting.export import Exported, export_model, is_for_runtime
from cloneward.loading.load import ModelSource, load_model, refuse_guess
from cloneward.options.model import EndpointOptions, ModelOptions, is_url
from cloneward.options.serving import ServeOptions
from cloneward.storage.output_file import open_output_file
from cloneward.targets.base import Target

_FOR_DATA = ("class_order", "expect_accuracy")


@entry_point
def load(model: ModelSource, **options: Unpack[LoadKwargs]) -> Target:
    """Open any kind of model as one callable, from images to probabilities.

    Args:
        model: As for `audit`. Nothing is detected here, but what an earlier command found is used.
        **options: The model and endpoint options of docs/reference.md.

    Example:
        probabilities = cloneward.load("model.onnx", pixel_range=(0, 255))(images)
    """
    given = Kwargs(options, ModelOptions, EndpointOptions)
    return load_model(model, _check_without_data(given), given[EndpointOptions])


@entry_point
def export(
    model: ModelSource,
    out: str | Path,
    *,
    verdict: bool = False,
    runtime: bool = False,
    **options: Unpack[ModelKwargs],
) -> Exported:
    """Write a plain or hardened model as one ONNX file.

    Args:
        model: As for `audit`, but not a URL.
        out: The .onnx file to write.
        verdict: Add an output that says which images the defense's gate rejected.
        runtime: Write all that `cloneward_runtime.Shield` needs to answer, count and watch.
        **options: The model options of docs/reference.md.

    Example:
        cloneward.export("hardened.safetensors", "hardened.onnx")
    """
    with open_output_file(Path(out), ".onnx", inputs=[model]) as output:
        unused = _FOR_DATA if runtime else (*_FOR_DATA, "resize", "crop")
        stated = _check_without_data(Kwargs(options, ModelOptions), unused)
        target = load_local(model, stated)
        if not stated.states_scale:
            refuse_guess(target)
        exported = export_model(target, output.draft, verdict=verdict, runtime=runtime)
        return replace(exported, notes=exported.notes + output.publish())


@entry_point
def serve(
    model: ModelSource, *, on_ready: Callable[[str], None] = lambda url: None, **options: Unpack[ServeKwargs]
) -> None:
    """Answer HTTP requests with a plain or hardened model until interrupted.

    Args:
        model: As for `audit`, but not a URL.
        on_ready: Called with the model's URL once the server listens.
        **options: The server and model options of docs/reference.md.

    Example:
        cloneward.serve("hardened.safetensors", port=8000, on_ready=print)
    """
    try:
        from cloneward.serving.server import serve as run_server
    except ModuleNotFoundError as error:
        raise InputError(f'Serving needs {error.name}. Install it with: pip install ".[serve]"') from error

    given = Kwargs(options, ServeOptions, ModelOptions)
    settings, stated = given[ServeOptions], _check_without_data(given)
    target = load_local(model, stated)
    if is_for_runtime(target) and stated != ModelOptions():
        raise InputError(f"{target.name} says how it is run. Leave out the model's flags, or export again.")
    if settings.mark_clients and is_for_runtime(target):
        raise InputError("--mark-clients needs the file that harden wrote, and not its export.")
    run_server(target, settings, on_ready)


def _check_without_data(given: Kwargs, unused: tuple[str, ...] = _FOR_DATA) -> ModelOptions:
    options = given[ModelOptions]
    if idle := [name for name in unused if getattr(options, name)]:
        raise InputError(f"--{idle[0].replace('_', '-')} acts on data, and there is none here. Leave it out.")
    return options


def load_local(model: ModelSource, options: ModelOptions | None = None) -> Target:
    """Open a model for a command that cannot work on an endpoint."""
    if is_url(model):
        raise InputError("That model is an endpoint. Give the model's own file.")
    return load_model(model, options)
