"""The transfer test: do adversarial examples made on a clone fool the target?"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cloneward.data.images import Images, batch_size_for
from cloneward.decisions import decide
from cloneward.evaluation.metrics.accuracy import frozen_copy, share
from cloneward.evaluation.result import Transfer
from cloneward.targets.base import Target
from cloneward_runtime.shape import ImageShape

_MOST_IMAGES = 300
METHODS = {"fgsm": (1, 1), "bim": (20, 1 / 8), "pgd": (20, 1 / 8)}
"""Each one's steps, and their size as a share of epsilon. PGD starts from a random point."""


def craft(
    method: str,
    network: nn.Module,
    images: Tensor,
    classes: Tensor,
    epsilon: float,
    rng: torch.Generator,
    targeted: bool,
) -> Tensor:
    """Move each image away from its class or, if `targeted`, towards it, by at most epsilon a pixel."""
    device = next(network.parameters(), images).device
    offsets = torch.zeros_like(images)
    if method == "pgd":
        offsets.uniform_(-epsilon, epsilon, generator=rng)
    steps, size = METHODS[method]
    step = (-1 if targeted else 1) * size * epsilon
    examples = []
    for rows in torch.arange(len(images)).split(batch_size_for(ImageShape(*images.shape[1:]))):
        clean, wanted = images[rows].to(device), classes[rows].to(device)
        low, high = (clean - epsilon).clamp(min=0), (clean + epsilon).clamp(max=1)
        moved = (clean + offsets[rows].to(device)).clamp(low, high)
        for _ in range(steps):
            moved = (moved + step * _loss_gradient(network, moved, wanted).sign()).clamp(low, high)
        examples.append(moved.cpu())
    return torch.cat(examples)


@torch.enable_grad()
def _loss_gradient(network: nn.Module, images: Tensor, classes: Tensor) -> Tensor:
    """Has the sign of the cross entropy's gradient, but does not round to zero on a confident network."""
    images = images.detach().requires_grad_()
    logits = network(images)
    own = F.one_hot(classes, logits.shape[1]).bool()
    # Cross entropy is the softplus of this margin.
    margin = logits.masked_fill(own, -torch.inf).logsumexp(1) - logits[own]
    return torch.autograd.grad(margin.sum(), images)[0].nan_to_num()


def transfer_queries(images: int, *, white_box: bool = True) -> int:
    """Count the most that `transfer_test` sends: each image clean, with noise, and once an example."""
    return min(images, _MOST_IMAGES) * (2 + 2 * len(METHODS) * (2 if white_box else 1))


def transfer_test(
    clone: nn.Module,
    target: Target,
    images: Images,
    epsilon: float,
    rng: torch.Generator,
    white_box: nn.Module | None = None,
) -> list[Transfer]:
    """Try each method's examples on the target. `white_box` is the target's own network, if it has one."""

    def ask(pixels: Tensor) -> Tensor:
        return decide(target.answer_all(Images(pixels), rng).probabilities, target.threshold).cpu()

    images = images[:_MOST_IMAGES]
    clean = images.floats()
    answers = ask(clean)
    signs = torch.randint(2, clean.shape, generator=rng) * 2 - 1
    noisy = ask((clean + epsilon * signs).clamp(0, 1))
    goals = (answers + torch.randint(1, target.classes, answers.shape, generator=rng)) % target.classes
    everything = torch.arange(len(images))
    right = everything if images.labels is None else everything[answers == images.labels]
    networks = [frozen_copy(network) for network in (clone, white_box) if network is not None]

    results = []
    for targeted, rows, classes in ((False, right, answers[right]), (True, everything, goals)):
        for name in METHODS if len(rows) else ():
            examples = (craft(name, each, clean[rows], classes, epsilon, rng, targeted) for each in networks)
            rates = [share((ask(pixels) == classes) == targeted) for pixels in examples]
            results.append(
                Transfer(
                    method=name,
                    targeted=targeted,
                    epsilon=epsilon,
                    images=len(rows),
                    success=rates[0],
                    noise_success=share((noisy[rows] == classes) == targeted),
                    white_box_success=None if white_box is None else rates[1],
                )
            )
    return results
