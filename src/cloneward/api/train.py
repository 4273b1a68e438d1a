"""`cloneward.train`."""

from pathlib import Path
from typing import Unpack

from cloneward.api.keywords import Kwargs, entry_point
from cloneward.api.types import DataSource, TrainKwargs
from cloneward.data.load import open_data
from cloneward.data.resize import ResizeSpec
from cloneward.evaluation.train_target import Trained, train_target
from cloneward.models.zoo import ARCHITECTURES, weights_digest
from cloneward.options.commands import TrainOptions
from cloneward.progress import ProgressCallback, silent
from cloneward.storage.model_file import save_model
from cloneward.storage.output_file import command_digest, open_output_file


@entry_point
def train(
    data: DataSource,
    out: str | Path | None = None,
    *,
    progress: ProgressCallback = silent,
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
    resizing = ResizeSpec(None, settings.resize, settings.crop)
    if out is None:
        return train_target(open_data(data, resizing, progress), settings, None, progress)
    with open_output_file(Path(out), ".safetensors", inputs=[data]) as output:
        dataset, checkpoint = open_data(data, resizing, progress), Path(f"{out}.checkpoint")
        trained = train_target(dataset, settings, checkpoint, progress)
        assert dataset.train is not None
        start = None if settings.arch in ARCHITECTURES else weights_digest(settings.arch)
        stated = settings.model_dump(exclude={"device"}, exclude_defaults=True)
        command = command_digest("train", dataset.train.fingerprint(), dataset.class_names, start, stated)
        save_model(trained, output.draft, command=command)
        trained.notes += output.publish(command)
        checkpoint.unlink(missing_ok=True)
    return trained
