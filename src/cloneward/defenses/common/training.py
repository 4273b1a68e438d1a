"""What the defenses that train a network share: that network, the owner's batches, outliers and the loop."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from cloneward.data.images import Images, batch_size_for
from cloneward.defenses.base import Owner
from cloneward.defenses.common.probabilities import one_hot
from cloneward.errors import IncompleteError, InputError
from cloneward.models.training.trainer import Recipe, Trainer, one_cycle, plain
from cloneward.models.zoo import ARCHITECTURES, DEFAULT_CLONE, build_network
from cloneward.randomness import generator
from cloneward.settings import suggest
from cloneward.synthetic.styles import FAMILIES
from cloneward.targets.base import Target

DEFAULT_RECIPE = Recipe(plain(torch.optim.AdamW, fused=True), 3e-3, one_cycle(0.1))
"""How a defense trains a fresh network unless it is told otherwise."""

_MOST_OUTLIERS = 20_000
_MOST_OUTLIER_BYTES = 2**28


def build_surrogate(name: str | None, model: Target, rng: torch.Generator | None = None) -> nn.Module:
    """Build the named network, or the model's own if the zoo has it. Only `rng` gives it real weights."""
    if name is None:
        own = getattr(model, "architecture", "")
        name = own if own in ARCHITECTURES else DEFAULT_CLONE
    # Settings also come from model files, which must never name a path or a download.
    if name not in ARCHITECTURES:
        raise InputError(f"There is no surrogate architecture {name!r}. {suggest(name, ARCHITECTURES)}")
    return build_network(name, model.shape, model.classes, rng or generator("placeholder")).eval()


def outliers(model: Target, count: int, rng: torch.Generator) -> Images:
    """Generate about `count` images, or as many as are worth keeping, in equal parts of each family."""
    count = min(count, _MOST_OUTLIERS, _MOST_OUTLIER_BYTES // model.shape.size)
    size = min(batch_size_for(model.shape), count // len(FAMILIES) + 1)
    parts = [
        (family(size, model.shape, rng) * 255).round().byte()
        for _ in range(0, count, size * len(FAMILIES))
        for family in FAMILIES.values()
    ]
    return Images(torch.cat(parts))


def soft_labels(model: Target, owner: Owner) -> Tensor:
    """Return what a retrained model is to learn for each of the owner's training images."""
    if not len(owner.train):
        raise InputError("This defense learns from the owner's images, and got none. Give training data.")
    return with_labels(model.answer_all(owner.train, owner.rng).probabilities, owner.train)


def with_labels(answers: Tensor, images: Images) -> Tensor:
    """Return the mean of each image's answer and its label. Labels alone would move a model further."""
    return (answers + one_hot(answers.argmax(1) if images.labels is None else images.labels, answers)) / 2


def endless_batches(
    images: Images, values: Tensor, size: int, owner: Owner
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield full batches without end, on the owner's device. Each image comes with its row of `values`."""
    images, order = images.loaded(), torch.empty(0, dtype=torch.long)
    while True:
        while len(order) < size:
            order = torch.cat([order, torch.randperm(len(images), generator=owner.rng)])
        rows, order = order[:size], order[size:]
        yield images.floats(rows).to(owner.device), values[rows].to(owner.device)


def outlier_batches(model: Target, steps: int, size: int, owner: Owner) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield batches of generated images with the model's answers, from a pool drawn for this many steps."""
    pool = outliers(model, steps * size, owner.rng)
    return endless_batches(pool, model.answer_all(pool, owner.rng).probabilities, size, owner)


@torch.enable_grad()
def minimise(
    rates: Mapping[nn.Module, float],
    loss: Callable[[], Tensor],
    steps: int,
    task: str,
    owner: Owner,
    recipe: Recipe = DEFAULT_RECIPE,
) -> None:
    """Minimise `loss` with the recipe's optimiser and schedule, each module at its own peak rate."""
    trainer = Trainer(nn.ModuleList(rates), recipe, rates)
    for step in range(steps):
        trainer.step(loss(), (step + 0.5) / steps)
        owner.progress(task, (step + 1) / steps)
    if not all(weights.isfinite().all() for weights in trainer.network.eval().parameters()):
        raise IncompleteError(f"{task} diverged. Give the defense a lower learning_rate.")


def fine_tuning_rate(network: nn.Module) -> float:
    """Return a hundredth of the mean weight, which Adam's steps ignore though it differs between networks."""
    weights = torch.cat([tensor.detach().flatten() for tensor in network.parameters()])
    return float(weights.abs().mean()) / 100


def reset_weights(network: nn.Module) -> None:
    """Draw each layer's weights afresh. That is done on the CPU, whose generator `Hardened.fit` seeds."""
    device = next(network.parameters()).device
    for layer in network.cpu().modules():
        if callable(reset := getattr(layer, "reset_parameters", None)):
            reset()
    network.to(device)
