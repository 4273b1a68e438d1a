"""How a defense hinders an attack: sections 8 and 12 of MeCo's appendix, measured on a run's queries."""

import copy

import torch
from torch import Tensor, nn

from cloneward.attacks.boundary import bisect, coarse_noise, signs, unit
from cloneward.attacks.data_free.zsdb3kd import Zsdb3kd
from cloneward.attacks.trainer import kl_divergence
from cloneward.decisions import decide
from cloneward.defenses.hardened import Hardened
from cloneward.defenses.watermark import without_mark
from cloneward.evaluation.metrics.accuracy import share
from cloneward.evaluation.runs import RunSpec
from cloneward.randomness import generator
from cloneward.targets.base import Target
from cloneward.targets.oracle import MeteredOracle

SAMPLES = 256
_DRAWS = 16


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


def gradient_errors(
    clone: nn.Module, images: Tensor, clean: Tensor, served: list[Tensor]
) -> dict[str, float]:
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
    return share(
        torch.cat([signs(true, probe, labels) != signs(defended, probe, labels) for probe in probes])
    )
