"""What each term of MeCo's equation 27 does to a batch of CIFAR-10.

    python experiments/meco_robust_step.py [DATA]

The network is trained with the perturbation and without the flow, as in Table 12. Each term moves 16
batches of its training images for two steps, at the speed that it has within the whole flow.
"""

import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import cloneward
from cloneward.data.load import open_data
from cloneward.defenses.meco import MecoGuard, velocity
from cloneward.hardening.fit import hold_back
from cloneward.randomness import generator
from cloneward.reporting.tables.table import Table, to_markdown

DEFENSE = "meco:strength=0.15,start=scratch,recipe=muon,epochs=6,generator=random"
STEPS, STEP_SIZE, BATCH = 2, 0.002, 256
HEADER = ["Term", "Size beside the whole", "Loss", "Loss, perturbed", "Accuracy, %"]
Term = Callable[[Tensor, Tensor], Tensor]
TERMS: dict[str, Term] = {
    "None": lambda points, gradients: 0 * points,
    "The image's own gradient": lambda points, gradients: gradients / len(points),
    "The other images' gradients": lambda points, gradients: (
        velocity(points, gradients) - velocity(points, 0 * gradients) - gradients / len(points)
    ),
    "Repulsion": lambda points, gradients: velocity(points, 0 * gradients),
    "All": velocity,
}


def effect(guard: MecoGuard, images: Tensor, labels: Tensor, term: Term, rng: torch.Generator) -> list[float]:
    """Return the figures in the order of `HEADER`."""
    for _ in range(STEPS):
        moving = images.detach().requires_grad_()
        (gradients,) = torch.autograd.grad(
            F.cross_entropy(guard.network(moving), labels, reduction="sum"), moving
        )
        move, whole = (part(images.flatten(1), gradients.flatten(1)) for part in (term, velocity))
        images = (images + STEP_SIZE * move.view_as(images) / whole.square().mean().sqrt()).clamp(0, 1)
    with torch.no_grad():
        noise = torch.rand(len(images), guard.noise_size, generator=rng)
        logits = guard.network(images), guard.network(guard.perturb(images, noise))
    losses = [float(F.cross_entropy(each, labels)) for each in logits]
    return [
        float(move.norm() / whole.norm()),
        *losses,
        100 * float((logits[0].argmax(1) == labels).float().mean()),
    ]


if __name__ == "__main__":
    data = open_data(sys.argv[1] if sys.argv[1:] else "cifar10", None)
    model = cloneward.train(data, arch="compact-half", recipe="muon", epochs=6)
    guard = cloneward.harden(model, data, defense=DEFENSE, max_accuracy_drop=100).guard.eval()
    _, train = hold_back(data.train)
    batches = list(zip(train.floats(slice(16 * BATCH)).split(BATCH), train.labels.split(BATCH), strict=False))
    rows = []
    for name, term in TERMS.items():
        rng = generator(0)
        *figures, accuracy = torch.tensor([effect(guard, *batch, term, rng) for batch in batches]).mean(0)
        rows.append([name, *(f"{figure:.2f}" for figure in figures), f"{accuracy:.1f}"])
    print(to_markdown(Table("", HEADER, rows)))
