"""Muon (Jordan et al., 2024): momentum whose every direction is scaled to about the same length.

torch's own takes no convolution kernels and always computes in bfloat16, which most CPUs emulate slowly.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from cloneward.models.training.optimisers import Optimisers
from cloneward.models.training.precision import fastest_dtype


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


class Muon(torch.optim.Optimizer):
    """For weights of two or more dimensions, the first being the outputs."""

    def __init__(
        self, weights: Iterable[Tensor], lr: float, weight_decay: float, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.9})
        self._dtype = dtype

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
                update = orthogonalise(gradient.lerp(velocity, group["momentum"]).to(self._dtype))
                rate = group["lr"] * max(1, update.shape[0] / update.shape[1]) ** 0.5
                kernel = weight.mul_(1 - group["lr"] * group["weight_decay"]).movedim(1, -1)
                kernel.sub_(update.reshape(kernel.shape), alpha=rate)


def muon_with_adam(network: nn.Module, rate: float = 3e-3) -> Optimisers:
    """AdamW at `rate`, but for the hidden layers, which get Muon at ten times that."""
    *hidden, _ = (layer.weight for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Linear))
    rest = [weight for weight in network.parameters() if all(weight is not other for other in hidden)]
    adam = torch.optim.AdamW(rest, rate, betas=(0.9, 0.99), fused=True)
    if not hidden:
        return Optimisers(adam)
    return Optimisers(adam, Muon(hidden, 10 * rate, 0.1, fastest_dtype(hidden[0].device)))
