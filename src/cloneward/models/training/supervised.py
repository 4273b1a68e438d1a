"""Train a network on labelled images, as an owner would."""

import hashlib
import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from cloneward.data.images import Dataset, Images
from cloneward.devices import choose_device
from cloneward.errors import IncompleteError, InputError
from cloneward.models.training.checkpoint import Checkpoint
from cloneward.models.training.optimisers import Optimisers
from cloneward.models.training.precision import mixed_precision
from cloneward.models.training.recipes import Recipe, choose_recipe
from cloneward.models.zoo import build_network
from cloneward.options.training import TrainOptions
from cloneward.progress import Progress, silent
from cloneward.randomness import generator, seeded
from cloneward.transforms.augmentations import augment


def train_network(
    data: Dataset, options: TrainOptions, checkpoint: Path | None = None, progress: Progress = silent
) -> nn.Module:
    """The trained network, on the CPU in evaluation mode. Deleting `checkpoint` is left to the caller."""
    images = data.train
    if images is None or images.labels is None or len(images.labels.unique()) < 2:
        raise InputError(
            f"{data.name} has no labelled training images of two classes or more. Give data that has some."
        )
    device, images = choose_device(options.device), images.loaded(progress)
    assert images.labels is not None
    network = build_network(options.arch, images.shape, count_classes(data), generator(options.seed, "train"))
    recipe = choose_recipe(options, images, network)
    identity = _identity(options, recipe, images, network) if checkpoint else {}
    optimiser = recipe.optimiser(network.to(device).train().parameters(), lr=recipe.learning_rate)
    optimisers = Optimisers(optimiser)
    saver = Checkpoint(checkpoint, identity, network, optimiser) if checkpoint else None
    precision = mixed_precision(network, options.precision)

    # Batches of even size, and of two images at least, which batch norm needs.
    batches = min(math.ceil(len(images) / recipe.batch_size), len(images) // 2)
    steps, step = recipe.epochs * batches, saver.resume() if saver else 0
    while step < steps:
        # Random numbers are named by the epoch or the step, so a checkpoint need not hold them.
        order = torch.randperm(len(images), generator=generator(options.seed, "epoch", step // batches))
        for rows in order.tensor_split(batches)[step % batches :]:
            rng = generator(options.seed, "step", step)
            pixels = augment(images.pixels[rows].to(device), recipe.augment, rng)
            inputs = pixels / 255 if pixels.dtype == torch.uint8 else pixels
            with seeded(rng), precision:
                loss = F.cross_entropy(network(inputs), images.labels[rows].to(device))
            optimisers.step(loss, recipe.schedule((step + 0.5) / steps))
            step += 1
            if saver and saver.is_due(epoch_ended=step % batches == 0):
                _check_finite(network, recipe)
                saver.save(step)
            progress("Training", step / steps)
        _check_finite(network, recipe)
    return network.cpu().eval()


def count_classes(data: Dataset) -> int:
    splits = [split for split in (data.train, data.validation, data.test) if split]
    highest = max(int(split.labels.max()) for split in splits if split.labels is not None)
    return max(highest + 1, len(data.class_names or ()))


def _identity(options: TrainOptions, recipe: Recipe, images: Images, network: nn.Module) -> dict[str, Any]:
    start = hashlib.sha256()
    if hasattr(network, "pretrained"):
        for tensor in network.state_dict().values():
            start.update(tensor.contiguous().numpy().tobytes())
    return {
        "set of images": images.digest(),
        **{f"--{name}": getattr(options, name) for name in ("arch", "recipe", "seed", "precision")},
        "--epochs": recipe.epochs,
        "--batch-size": recipe.batch_size,
        "--learning-rate": recipe.learning_rate,
        "--augment": recipe.augment,
        "set of pretrained weights": start.hexdigest(),
    }


def _check_finite(network: nn.Module, recipe: Recipe) -> None:
    if not all(tensor.isfinite().all() for tensor in network.state_dict().values()):
        raise IncompleteError(f"Training diverged. Give a --learning-rate below {recipe.learning_rate:g}.")
