"""`cloneward.train`."""

from pathlib import Path
from typing import Unpack

from cloneward.api.kwargs import Kwargs
from cloneward.api.messages import names_keywords
from cloneward.api.types import DataSource, TrainKwargs
from cloneward.data.load import open_data
from cloneward.data.resize import ResizeSpec
from cloneward.evaluation.train_target import Trained, train_target
from cloneward.files import check_destination
from cloneward.loading.formats.model_file import save_model
from cloneward.options.training import TrainOptions
from cloneward.progress import Progress, silent


@names_keywords
def train(
    data: DataSource,
    out: str | Path | None = None,
    *,
    progress: Progress = silent,
    **options: Unpack[TrainKwargs],
) -> Trained:
    """Train a classifier to audit.

    Args:
        data, progress: As for `audit`. The data needs labelled training images.
        out: The .safetensors file to write. With it, the same call resumes after an interruption.
        **options: The training options of docs/reference.md.

    Example:
        model = cloneward.train("demo", "model.safetensors", arch="lenet5", epochs=5)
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
