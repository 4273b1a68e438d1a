"""Train a model to audit."""

from dataclasses import replace
from pathlib import Path

from cloneward.data.images import Dataset
from cloneward.data.resize import ResizeSpec
from cloneward.errors import InputError
from cloneward.evaluation.scores import evaluation_images, frozen_copy, logits_of, share
from cloneward.hardening.fit import hold_back
from cloneward.models.training.supervised import train_network
from cloneward.models.zoo import stored_name
from cloneward.options.commands import TrainOptions
from cloneward.progress import ProgressCallback
from cloneward.targets.local import WrappedTarget


class Trained(WrappedTarget):
    """A trained model also says how well it does, and what was decided for the user."""

    accuracy: float | None
    """On the test split, if that has labels."""
    notes: tuple[str, ...]


def train_target(
    data: Dataset, options: TrainOptions, checkpoint: Path | None, progress: ProgressCallback
) -> Trained:
    """Train a classifier on the training split, and score it on the test split."""
    if data.train is None or data.train.labels is None:
        raise InputError(f"{data.name} has no labelled training images. Give data that has some.")
    notes = data.all_notes
    if data.validation is None:
        validation, rest = hold_back(data.train)
        data = replace(data, train=rest, validation=validation)
        notes += (f"{len(validation):,} training images were left out, for `harden` to solve a strength on.",)
    network = frozen_copy(train_network(data, options, checkpoint, progress)).requires_grad_()
    test = evaluation_images(data.test)
    accuracy = None if test.labels is None else share(logits_of(network, test).argmax(1) == test.labels)
    classes = network.cpu()(test.floats(slice(1))).shape[1]
    trained = Trained.of_network(network, stored_name(options.arch), test.shape, classes)
    trained.accuracy, trained.notes, trained.class_names = accuracy, notes, data.class_names
    if options.resize or options.crop:
        trained.resizing = ResizeSpec(trained.shape, options.resize, options.crop, white=data.white)
    return trained
