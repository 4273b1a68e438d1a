"""The recipe and the training step that clones, generators, defenses and targets all share."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from cloneward.options.commands import Augmentation, Precision

Network = TypeVar("Network", bound=nn.Module)
Optimisers = Callable[[nn.Module, float], list[Optimizer]]
"""From a network and its peak learning rate to the optimisers that share its weights."""
Schedule = Callable[[float, int], float]
"""From the progress of training, in 0..1, and the step's number to a share of the peak rate."""


@dataclass(frozen=True)
class Recipe:
    """A recipe says how to train a network. Its last three fields are for loops over a set of images."""

    optimisers: Optimisers
    learning_rate: float
    schedule: Schedule
    precision: Precision | Literal["fastest"] = "float32"
    """`fastest` is bfloat16 wherever the hardware has it, and `auto` only for a large network."""
    max_gradient_norm: float | None = None
    epochs: float = 10
    batch_size: int = 64
    augment: Augmentation = "none"

    def takes_bfloat16(self, network: nn.Module) -> bool:
        fastest = self.precision == "fastest" or (self.precision == "auto" and is_large(network))
        return self.precision == "bfloat16" or (fastest and has_bfloat16(next(network.parameters()).device))

    def at_precision(self, network: nn.Module) -> nn.Module:
        return InBfloat16(network) if self.takes_bfloat16(network) else network

    def overridden_by(self, settings: object) -> Self:
        """Return the recipe with each value that a user's settings give in place of its own."""
        names = ("learning_rate", "epochs", "batch_size", "augment")
        given = {name: getattr(settings, name) for name in names}
        return replace(self, **{name: value for name, value in given.items() if value is not None})


class Trainer(Generic[Network]):
    """A trainer takes gradient steps on a network. `rates` gives each of its parts a peak rate of its own."""

    state_names: tuple[str, ...] = ("steps", "network", "optimisers")
    """What a checkpoint of an attack keeps."""

    def __init__(self, network: Network, recipe: Recipe, rates: Mapping[nn.Module, float] | None = None):
        self.network, self.steps, self._recipe = network.train(), 0, recipe
        parts = (rates or {network: recipe.learning_rate}).items()
        self.optimisers = [optimiser for part, rate in parts for optimiser in recipe.optimisers(part, rate)]
        self._peak_rates = [group["lr"] for group in self._groups()]
        self._bfloat16 = recipe.takes_bfloat16(network)

    def forward(self, images: Tensor, network: nn.Module | None = None, training: bool = True) -> Tensor:
        """Run the network, or a copy of it, at the recipe's precision. The output is float32."""
        network = self.network if network is None else network
        if network.training != training:
            network.train(training)
        return (InBfloat16(network) if self._bfloat16 else network)(images)

    def step(self, loss: Tensor, progress: float) -> None:
        """Lower the mean of `loss`, `progress` of the way through training. No other network learns."""
        self.steps += 1
        weights = [weight for group in self._groups() for weight in group["params"] if weight.requires_grad]
        loss.mean().backward(inputs=weights)
        if self._recipe.max_gradient_norm:
            nn.utils.clip_grad_norm_(weights, self._recipe.max_gradient_norm)
        for group, peak in zip(self._groups(), self._peak_rates, strict=True):
            group["lr"] = peak * self._recipe.schedule(progress, self.steps)
        for optimiser in self.optimisers:
            optimiser.step()
            optimiser.zero_grad()

    def _groups(self) -> list[dict[str, Any]]:
        # Loading an optimiser's state replaces its groups, so they are looked up each time.
        return [group for optimiser in self.optimisers for group in optimiser.param_groups]


class InBfloat16(nn.Module):
    """This runs a network in mixed precision, and gives its output as float32."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network, self.training = network, network.training

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16):
            return self.network(images).float()


def plain(optimiser: Callable[..., Optimizer], **settings: Any) -> Optimisers:
    """Give all of a network's weights to one torch optimiser with these settings."""
    return lambda network, rate: [optimiser(network.parameters(), rate, **settings)]


def muon_with_adam(network: nn.Module, rate: float) -> list[Optimizer]:
    """Give the hidden layers to Muon at ten times `rate`, and the other weights to AdamW at `rate`."""
    hidden = [layer.weight for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Linear)][:-1]
    rest = [weight for weight in network.parameters() if all(weight is not other for other in hidden)]
    adam = torch.optim.AdamW(rest, rate, betas=(0.9, 0.99), fused=True)
    return [adam, Muon(hidden, 10 * rate, 0.1)] if hidden else [adam]


def one_cycle(peak: float) -> Schedule:
    """Raise the rate from zero until this share of the training is done, and then lower it to zero."""
    return lambda progress, _: min(progress / peak, (1 - progress) / (1 - peak))


def drops(factor: float, *shares: float) -> Schedule:
    """Multiply the rate by `factor` once each of these shares of the training is done."""
    return lambda progress, _: factor ** sum(progress >= share for share in shares)


RECIPES = {
    "meco-mnist": Recipe(plain(torch.optim.Adam), 1e-3, lambda progress, _: 1.0, epochs=10, batch_size=256),
    "meco-cifar": Recipe(
        plain(torch.optim.SGD, momentum=0.9, weight_decay=5e-4),
        learning_rate=0.1,
        schedule=drops(0.1, 80 / 200, 120 / 200),
        epochs=200,
        batch_size=128,
        augment="shift-flip",
    ),
    "muon": Recipe(
        muon_with_adam, 3e-3, one_cycle(0.03), "fastest", epochs=36, batch_size=256, augment="shift-flip"
    ),
}
"""The first two are those of MeCo's section 7.1. Muon needs far fewer epochs."""


def is_large(network: nn.Module) -> bool:
    """Tell whether a network is large enough to train faster in bfloat16. On a CPU, MobileNetV2 is not."""
    return sum(weights.numel() for weights in network.parameters()) >= 4_000_000


def has_bfloat16(device: torch.device) -> bool:
    """Tell whether a device has instructions for bfloat16. Emulated, it is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()


def fastest_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if the device has instructions for it, and otherwise float32."""
    return torch.bfloat16 if has_bfloat16(device) else torch.float32


def orthogonalise(matrix: Tensor, iterations: int = 3) -> Tensor:
    """Keep the singular vectors and push the singular values towards 1, by Newton-Schulz steps."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T, iterations).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(iterations):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
    return matrix


class Muon(Optimizer):
    """Muon (Jordan et al., 2024) is momentum whose every direction is scaled to about the same length.

    It is for weights of two or more dimensions, the first being the outputs. torch's own takes no
    convolution kernels, and always computes in bfloat16, which most CPUs emulate slowly.
    """

    def __init__(self, weights: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.9})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                # With inputs last, a channels-last kernel is a matrix as it lies in memory.
                gradient = weight.grad.movedim(1, -1).flatten(1)
                if not (state := self.state[weight]):
                    state["velocity"] = torch.zeros_like(gradient)
                velocity = state["velocity"].lerp_(gradient, 1 - group["momentum"])
                ahead = gradient.lerp(velocity, group["momentum"])
                update = orthogonalise(ahead.to(fastest_dtype(weight.device)))
                rate = group["lr"] * max(1, update.shape[0] / update.shape[1]) ** 0.5
                kernel = weight.mul_(1 - group["lr"] * group["weight_decay"]).movedim(1, -1)
                kernel.sub_(update.reshape(kernel.shape), alpha=rate)
