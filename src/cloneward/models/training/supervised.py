"""Train a network on labelled images, as an owner would. An interrupted run goes on as if it had not been."""

import hashlib
import math
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from cloneward.data.images import Dataset, Images, batch_size_for
from cloneward.devices import choose_device
from cloneward.errors import IncompleteError, InputError
from cloneward.models.training.trainer import RECIPES, Recipe, Trainer, is_large, one_cycle, plain
from cloneward.models.zoo import build_network
from cloneward.options.commands import TrainOptions
from cloneward.progress import ProgressCallback, silent
from cloneward.randomness import generator, seeded
from cloneward.storage.migrations import FORMATS, renamed_network_keys
from cloneward.storage.weights import load_state, write_state
from cloneward.transforms.augmentations import augment

_OPTIMISER_KEYS = ("optimiser", "second optimiser")


@dataclass
class Checkpoint:
    """A checkpoint saves a training run, and resumes only the run that saved it."""

    path: Path
    identity: dict[str, Any]
    """All that decides the weights, under the names that a message uses."""
    network: nn.Module
    optimisers: list[torch.optim.Optimizer]
    _saved_at: float = field(default_factory=time.monotonic)
    _saving_took: float = 0.0

    def resume(self) -> int:
        """Load what an earlier attempt saved, if any, and give the number of steps behind it."""
        if not self.path.exists():
            return 0
        try:
            saved = load_state(self.path)
            earlier = {"checkpoint format": saved["format"], **saved["identity"]}
            wanted = {"checkpoint format": FORMATS["checkpoint"], **self.identity}
            if not (different := [name for name in wanted if earlier.get(name) != wanted[name]]):
                names = renamed_network_keys(weights := saved["network"])
                self.network.load_state_dict({names.get(key, key): weights[key] for key in weights})
                for optimiser, key in zip(self.optimisers, _OPTIMISER_KEYS, strict=False):
                    optimiser.load_state_dict(saved[key])
                return int(saved["steps"])
        except Exception as error:  # torch raises many kinds for a damaged file
            fix = "Delete it to start anew."
            raise InputError(f"{self.path} is damaged, or is not a training checkpoint. {fix}") from error
        fix = "Repeat that run to finish it, delete the file to start anew, or choose another --out."
        raise InputError(f"{self.path} is from a training run with another {different[0]}. {fix}")

    def is_due(self, *, epoch_ended: bool) -> bool:
        """After an epoch and at least once a minute, while saving takes under 5% of the time."""
        gap = max(20 * self._saving_took, 0 if epoch_ended else 60)
        return time.monotonic() - self._saved_at >= gap

    def save(self, steps: int) -> None:
        start = time.monotonic()
        parts = {"network": self.network} | dict(zip(_OPTIMISER_KEYS, self.optimisers, strict=False))
        state = {key: part.state_dict() for key, part in parts.items()}
        write_state(self.path, {"identity": self.identity, "steps": steps, **state})
        self._saved_at = time.monotonic()
        self._saving_took = self._saved_at - start


def train_network(
    data: Dataset, options: TrainOptions, checkpoint: Path | None = None, progress: ProgressCallback = silent
) -> nn.Module:
    """Train a network, and return it on the CPU in evaluation mode. The caller deletes `checkpoint`."""
    images = data.train
    if images is None or images.labels is None or len(images.labels.unique()) < 2:
        fix = "Give data that has some."
        raise InputError(f"{data.name} has no labelled training images of two classes or more. {fix}")
    device, images = choose_device(options.device), images.loaded(progress)
    assert images.labels is not None
    network = build_network(options.arch, images.shape, data.classes, generator(options.seed, "train"))
    recipe = choose_recipe(options, images, network)
    identity = _identity(options, recipe, images, network) if checkpoint else {}
    trainer = Trainer(network.to(device), recipe)
    saver = Checkpoint(checkpoint, identity, network, trainer.optimisers) if checkpoint else None

    # Batches of even size, and of two images at least, which batch norm needs.
    batches = min(math.ceil(len(images) / recipe.batch_size), len(images) // 2)
    steps, step = math.ceil(recipe.epochs * batches), saver.resume() if saver else 0
    while step < steps:
        # Random numbers are named by the epoch or the step, so a checkpoint need not hold them.
        order = torch.randperm(len(images), generator=generator(options.seed, "epoch", step // batches))
        for rows in order.tensor_split(batches)[step % batches :]:
            rng = generator(options.seed, "step", step)
            pixels = augment(images.pixels[rows].to(device), recipe.augment, rng)
            inputs = pixels / 255 if pixels.dtype == torch.uint8 else pixels
            with seeded(rng):
                loss = F.cross_entropy(trainer.forward(inputs), images.labels[rows].to(device))
            trainer.step(loss, (step + 0.5) / steps)
            step += 1
            if saver and saver.is_due(epoch_ended=step % batches == 0):
                _check_finite(network, recipe)
                saver.save(step)
            progress("Training", step / steps)
        _check_finite(network, recipe)
    return network.cpu().eval()


def choose_recipe(options: TrainOptions, images: Images, network: nn.Module) -> Recipe:
    """Return the recipe that the options name, with whatever they set in its place."""
    recipe = RECIPES.get(options.recipe) or _quick_recipe(images, network)
    keeps_its_own = options.precision == "auto" and recipe.precision == "fastest"
    return (recipe if keeps_its_own else replace(recipe, precision=options.precision)).overridden_by(options)


def _quick_recipe(images: Images, network: nn.Module) -> Recipe:
    pretrained = hasattr(network, "pretrained")
    batch_size = min(128 if len(images) > 20_000 else 64, 4 * batch_size_for(images.shape))
    # A small set takes more passes, and a tiny one enough of them for 200 steps.
    epochs = max(12 if len(images) > 20_000 else 15, math.ceil(200 / math.ceil(len(images) / batch_size)))
    return Recipe(
        plain(torch.optim.AdamW, weight_decay=0.05, fused=True),
        learning_rate=3e-3 if pretrained or is_large(network) else 8e-3,
        schedule=one_cycle(0.15),
        epochs=math.ceil(epochs / 2) if pretrained else epochs,
        batch_size=batch_size,
        augment="none" if images.shape.channels == 1 else "shift",
    )


def _identity(options: TrainOptions, recipe: Recipe, images: Images, network: nn.Module) -> dict[str, Any]:
    start = hashlib.sha256()
    if hasattr(network, "pretrained"):
        for tensor in network.state_dict().values():
            start.update(tensor.contiguous().numpy().tobytes())
    values = {name: getattr(options, name) for name in ("arch", "recipe", "seed", "precision")}
    values |= {name: getattr(recipe, name) for name in ("epochs", "batch_size", "learning_rate", "augment")}
    flags = {f"--{name.replace('_', '-')}": value for name, value in values.items()}
    return {"set of images": images.digest(), **flags, "set of pretrained weights": start.hexdigest()}


def _check_finite(network: nn.Module, recipe: Recipe) -> None:
    if not all(tensor.isfinite().all() for tensor in network.state_dict().values()):
        raise IncompleteError(f"Training diverged. Give a --learning-rate below {recipe.learning_rate:g}.")
