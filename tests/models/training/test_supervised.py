import itertools
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toy import accuracy

from cloneward.data.images import Images
from cloneward.errors import IncompleteError, InputError
from cloneward.models.training import supervised as checkpoint
from cloneward.models.training.supervised import choose_recipe, train_network
from cloneward.models.zoo import ARCHITECTURES
from cloneward.options.commands import TrainOptions
from cloneward.randomness import generator
from cloneward.transforms.augmentations import augment

TINY = TrainOptions(arch="tiny", epochs=3, batch_size=100, device="cpu")


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    """A network with each kind of state that resuming must bring back."""

    def build(shape, classes):
        return nn.Sequential(
            nn.AvgPool2d(8), nn.Flatten(), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, classes)
        )

    monkeypatch.setitem(ARCHITECTURES, "tiny", build)


def interrupt_at(share):
    def progress(task, done):
        if done >= share:
            raise KeyboardInterrupt

    return progress


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"precision": "bfloat16"},
        {"recipe": "meco-mnist", "learning_rate": 0.01},
        {"recipe": "meco-cifar", "augment": "shift", "arch": "tiny"},
    ],
)
def test_each_recipe_learns(dataset, changes):
    options = TINY.changed(arch="lenet5-fifth", epochs=2, batch_size=32).changed(**changes)
    assert accuracy(train_network(dataset, options), dataset.test) > 0.95


def test_the_published_recipes(dataset):
    network = nn.Linear(1, 1)
    mnist, cifar = (
        choose_recipe(TrainOptions(recipe=r), dataset.train, network) for r in ("meco-mnist", "meco-cifar")
    )
    assert (mnist.epochs, cifar.epochs) == (10, 200)
    rates = [
        cifar.learning_rate * cifar.schedule((epoch + 0.5) / 200, 0) for epoch in (0, 79, 80, 119, 120, 199)
    ]
    assert rates == pytest.approx([0.1, 0.1, 0.01, 0.01, 0.001, 0.001])


@pytest.mark.parametrize(
    ("recipe", "arch"), [("quick", "tiny"), ("meco-cifar", "tiny"), ("muon", "lenet5-fifth")]
)
def test_resuming_in_mid_epoch_gives_the_same_weights(dataset, tmp_path, monkeypatch, recipe, arch):
    """Muon has a state of its own beside AdamW's, in a network that has hidden layers."""
    options, path, asked = TINY.changed(recipe=recipe, arch=arch), tmp_path / "checkpoint", itertools.count(1)
    monkeypatch.setattr(checkpoint.Checkpoint, "is_due", lambda self, epoch_ended: next(asked) == 11)
    with pytest.raises(KeyboardInterrupt):
        train_network(dataset, options, path, interrupt_at(0.6))
    shares = []
    resumed = train_network(dataset, options, path, lambda task, share: shares.append(share))
    assert shares[0] == 12 / 24
    torch.testing.assert_close(
        resumed.state_dict(), train_network(dataset, options).state_dict(), atol=0, rtol=0
    )


def test_a_checkpoint_of_format_1_still_resumes(dataset, tmp_path):
    path, shares = tmp_path / "checkpoint", []
    path.write_bytes((Path(__file__).parents[2] / "fixtures/training-1.checkpoint").read_bytes())
    resumed = train_network(dataset, TINY, path, lambda task, share: shares.append(share))
    assert shares[0] == 9 / 24
    torch.testing.assert_close(
        resumed.state_dict(), train_network(dataset, TINY).state_dict(), atol=1e-3, rtol=0
    )


def test_another_runs_checkpoint_is_refused_and_kept(dataset, tmp_path):
    path = tmp_path / "checkpoint"
    with pytest.raises(KeyboardInterrupt):
        train_network(dataset, TINY, path, interrupt_at(0.4))
    saved = path.read_bytes()
    with pytest.raises(InputError, match="another --epochs"):
        train_network(dataset, TINY.changed(epochs=4), path)
    with pytest.raises(InputError, match="another set of images"):
        train_network(replace(dataset, train=dataset.train[1:]), TINY, path)
    assert path.read_bytes() == saved
    path.write_bytes(saved[:100])
    with pytest.raises(InputError, match="not a training checkpoint"):
        train_network(dataset, TINY, path)


def test_a_class_missing_from_training_still_gets_an_output(dataset):
    few = replace(dataset, train=dataset.train[:3], class_names=None)
    assert train_network(few, TINY.changed(batch_size=2))(dataset.test.floats(slice(1))).shape == (1, 4)


def test_faults(dataset):
    with pytest.raises(InputError, match="no labelled training images"):
        train_network(replace(dataset, train=Images(dataset.train.pixels)), TINY)
    with pytest.raises(IncompleteError, match="--learning-rate below"):
        train_network(dataset, TINY.changed(learning_rate=1000))


def test_augmentation_gives_every_padded_crop_and_its_mirror_and_nothing_else():
    image = torch.rand(1, 3, 8, 9, generator=generator(0))
    padded = F.pad(image[0], (1, 1, 1, 1))
    crops = [padded[:, top : top + 8, left : left + 9] for top in range(3) for left in range(3)]
    wanted = {crop.numpy().tobytes() for crop in crops + [crop.flip(2) for crop in crops]}
    assert {
        crop.numpy().tobytes() for crop in augment(image.repeat(300, 1, 1, 1), "shift-flip", generator(1))
    } == wanted
