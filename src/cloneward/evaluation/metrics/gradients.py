"""What a clone's gradients show.

The transfer test asks whether adversarial examples made on a clone fool the target. The diagnostics say how
a defense hinders an attack: they are sections 8 and 12 of MeCo's appendix, measured on a run's queries.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cloneward.attacks.boundary import bisect, coarse_noise, signs, unit
from cloneward.attacks.data_free.zsdb3kd import Zsdb3kd
from cloneward.attacks.trainer import kl_divergence
from cloneward.data.images import Images, batch_size_for
from cloneward.decisions import decide
from cloneward.defenses.hardened import Hardened
from cloneward.defenses.watermark import without_mark
from cloneward.evaluation.metrics.accuracy import Fields, frozen_copy, share
from cloneward.evaluation.result import Transfer
from cloneward.evaluation.runs import RunSpec
from cloneward.randomness import generator
from cloneward.targets.base import Target
from cloneward.targets.oracle import MeteredOracle
from cloneward_runtime.shape import ImageShape

_MOST_IMAGES = 300
METHODS = {"fgsm": (1, 1), "bim": (20, 1 / 8), "pgd": (20, 1 / 8)}
"""Each one's steps, and their size as a share of epsilon. PGD starts from a random point."""
SAMPLES = 256
_DRAWS = 16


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
            case: Fields = {"method": name, "targeted": targeted, "epsilon": epsilon, "images": len(rows)}
            noise, own = share((noisy[rows] == classes) == targeted), None if white_box is None else rates[1]
            results.append(Transfer(**case, success=rates[0], noise_success=noise, white_box_success=own))
    return results


def diagnose(run: RunSpec, clone: nn.Module, target: Target, sent: Tensor) -> dict[str, float]:
    """Measure how a defense flips labels and disturbs gradients, on `sent`, a sample of a run's queries."""
    sent = sent.to(next(clone.parameters()).device)
    rng, unperturbed = generator(run.seed, "diagnosis"), without_noise(target)
    clean = unperturbed(sent)
    served = [target(sent, rng) for _ in range(_DRAWS)]
    labels = decide(clean, target.threshold)
    figures = {
        "label_flips": share(torch.cat([decide(draw, target.threshold) != labels for draw in served])),
        **gradient_errors(clone, sent, clean, served),
    }
    if isinstance(run.attack, Zsdb3kd):
        figures["sign_flips"] = sign_flips(run.attack, unperturbed, target, sent, rng)
    return figures


def without_noise(target: Target) -> Target:
    """Return the T(x) of MeCo's paper: the undefended model, or MeCo's network without its noise."""
    if not isinstance(target, Hardened):
        return target
    if target.defense.name != "meco":
        return target.original
    quiet = copy.deepcopy(without_mark(target.guard))
    quiet.strength.zero_()
    return Hardened(target.original, target.defense, quiet)


def gradient_errors(clone: nn.Module, images: Tensor, clean: Tensor, served: list[Tensor]) -> Fields:
    """Measure B and N of section 12's G = grad L + B + N at the final clone, relative to grad L."""
    clone = copy.deepcopy(clone).requires_grad_()
    logits = clone(images)

    def gradient(answers: Tensor) -> Tensor:
        loss = kl_divergence(logits, answers).mean()
        parts = torch.autograd.grad(loss, list(clone.parameters()), retain_graph=True, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    # The gradient is linear in the answers, so that of their mean is the mean gradient.
    true, mean = gradient(clean), gradient(torch.stack(served).mean(0))
    variance = sum(float((gradient(draw) - mean).square().sum()) for draw in served) / (len(served) - 1)
    # A mean of finitely many draws keeps some of their noise, which is not bias.
    bias_squared = max(0.0, float((mean - true).square().sum()) - variance / len(served))
    size = max(float(true.norm()), 1e-12)
    return {
        "gradient_bias": bias_squared**0.5 / size,
        "gradient_noise": variance**0.5 / size,
        "clone_loss": float(kl_divergence(logits.detach(), clean).mean()),
    }


def sign_flips(
    attack: Zsdb3kd, unperturbed: Target, target: Target, images: Tensor, rng: torch.Generator
) -> float:
    """Measure the share of equation 16's signs that the defense changes, at points on the true boundary."""
    true, defended = (MeteredOracle(asked, 10**9, "label", rng) for asked in (unperturbed, target))
    labels = true.query(images).argmax(1)
    others = torch.randperm(len(images), generator=rng)
    crossing = labels != labels[others]
    if not crossing.any():
        return 0.0
    labels = labels[crossing]
    boundary = bisect(true, images[crossing], images[others][crossing], labels, attack.halvings)
    radius = attack.probe_radius * unperturbed.shape.size**0.5
    probes = (boundary + radius * unit(coarse_noise(boundary, attack.grid, rng)) for _ in range(_DRAWS))
    changed = [signs(true, probe, labels) != signs(defended, probe, labels) for probe in probes]
    return share(torch.cat(changed))
