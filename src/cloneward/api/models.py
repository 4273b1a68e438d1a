"""`load`, `train`, `export` and `serve`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cloneward.api.kwargs import Kwargs
from cloneward.data.load import open_data
from cloneward.data.resize import ResizeSpec
from cloneward.errors import InputError
from cloneward.evaluation.train_target import Trained, train_target
from cloneward.files import check_destination
from cloneward.loading.formats.model_file import save_model
from cloneward.loading.load import load_model
from cloneward.options.endpoint import EndpointOptions, is_url
from cloneward.options.model import ModelOptions
from cloneward.options.serving import ServeOptions
from cloneward.options.training import TrainOptions
from cloneward.progress import Progress, silent
from cloneward.targets.base import Target

if TYPE_CHECKING:
    from cloneward.exporting.export import Exported

_FOR_DATA = ("class_order", "expect_accuracy", "resize", "crop")


def load(model: Any, **options: Any) -> Target:
    """Any kind of model as one callable, from float NCHW images in 0..1 to probabilities.

    `options` are the fields of ModelOptions and EndpointOptions. With no data to try it on,
    preprocessing is not detected.
    """
    given = Kwargs(options, ModelOptions, EndpointOptions)
    return load_model(model, _without_data(given), given[EndpointOptions])


def train(
    data: Any, out: str | Path | None = None, *, progress: Progress = silent, **options: Any
) -> Trained:
    """Train one of cloneward's networks. With `out`, the same call resumes after an interruption.

    `options` are the fields of TrainOptions.
    """
    settings = Kwargs(options, TrainOptions)[TrainOptions]
    checkpoint = None
    if out is not None:
        check_destination(Path(out), ".safetensors", inputs=[data])
        checkpoint = Path(f"{out}.checkpoint")
    dataset = open_data(data, ResizeSpec(None, settings.resize, settings.crop), progress)
    trained = train_target(dataset, settings, checkpoint, progress)
    trained.resizing = (
        ResizeSpec(trained.shape, settings.resize, settings.crop)
        if settings.resize or settings.crop
        else None
    )
    trained.class_names = dataset.class_names
    if out is not None and checkpoint is not None:
        save_model(trained, Path(out))
        checkpoint.unlink(missing_ok=True)
    return trained


def export(model: Any, out: str | Path, *, verdict: bool = False, **options: Any) -> "Exported":
    """Write a plain or hardened model as one ONNX file. `verdict` adds the gate's as an extra output."""
    from cloneward.exporting.export import export_model

    check_destination(Path(out), ".onnx", inputs=[model])
    return export_model(_local(model, Kwargs(options, ModelOptions)), Path(out), verdict=verdict)


def serve(model: Any, *, on_ready: Callable[[str], None] = lambda url: None, **options: Any) -> None:
    """Answer HTTP requests until interrupted. `options` are the fields of ServeOptions and ModelOptions."""
    from cloneward.serving.server import serve as run_server

    given = Kwargs(options, ServeOptions, ModelOptions)
    settings = given[ServeOptions]
    run_server(_local(model, given), settings, on_ready)


def _local(model: Any, given: Kwargs) -> Target:
    if is_url(model):
        raise InputError("That model is an endpoint. Give the model's own file.")
    return load_model(model, _without_data(given))


def _without_data(given: Kwargs) -> ModelOptions:
    options = given[ModelOptions]
    if idle := [name for name in _FOR_DATA if getattr(options, name)]:
        raise InputError(f"--{idle[0].replace('_', '-')} acts on data, and there is none here. Leave it out.")
    return options
