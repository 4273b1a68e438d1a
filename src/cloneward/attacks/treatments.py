"""What a thief can do to defended answers before training on them.

Partial Bayes and D-DAE+ are from Tang et al., "ModelGuard", USENIX Security 2024.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cloneward.models.training.trainer import Recipe, Trainer, plain
from cloneward.options.commands import Treatment
from cloneward.randomness import draw_seed, generator
from cloneward.targets.oracle import Oracle, abstained, centred_logits, top_label

_CONCENTRATION = 8
_RADIUS = 0.01
_SCORES_AN_ANSWER = 2**12
_TABLE_SCORES = 2**21
_STEPS, _BATCH, _HIDDEN = 1000, 256, 256

Conversion = Callable[[Tensor, torch.Generator], Tensor]
"""From answers to answers: a defense as the thief can run it, or a way to undo one."""


def with_filter(oracle: Oracle, treatment: Treatment, imitate: Conversion | None, seed: int) -> Oracle:
    """Return the oracle with the treatment applied to its answers.

    `top-label` and `told` need no filter, since the oracle itself is asked for them. `robust` changes
    the training.
    """
    if treatment == "bayes" and imitate is not None:
        return _Filtered(oracle, partial(_recovered, oracle, partial(partial_bayes, imitate), seed))
    if treatment == "ddae" and imitate is not None:
        return _Filtered(oracle, partial(_recovered, oracle, train_ddae(imitate, oracle.classes, seed), seed))
    if treatment == "average":
        repeats = min(4, oracle.budget)
        return _Filtered(oracle, partial(_averaged, oracle, repeats), cost=repeats)
    if treatment == "floor" and oracle.mode == "probabilities":
        return _Filtered(oracle, partial(_floored, oracle))
    return oracle


class _Filtered(Oracle):
    """Answers through `ask`, which spends `cost` of the oracle's queries on each image."""

    def __init__(self, oracle: Oracle, ask: Callable[[Tensor], Tensor], cost: int = 1) -> None:
        self._oracle, self._ask, self._cost = oracle, ask, cost
        self.shape, self.classes = oracle.shape, oracle.classes
        self.mode, self.budget = oracle.mode, oracle.budget // cost

    @property
    def used(self) -> int:
        return self._oracle.used // self._cost

    def query(self, images: Tensor) -> Tensor:
        return self._ask(images)


def _averaged(oracle: Oracle, repeats: int, images: Tensor) -> Tensor:
    """Ask several times, which shrinks independent noise. Labels become votes."""
    answers = oracle.query(images.repeat_interleave(repeats, 0))
    mean = answers.view(len(images), repeats, oracle.classes).mean(1)
    return top_label(mean) if oracle.mode == "label" else mean


def _floored(oracle: Oracle, images: Tensor) -> Tensor:
    """Lift exact zeros, whose logarithm would otherwise swamp a loss on logits."""
    answers = oracle.query(images)
    floored = answers.maximum(answers.where(answers > 0, 1).amin(1, keepdim=True) / 100)
    return floored / floored.sum(1, keepdim=True)


def _recovered(oracle: Oracle, recover: Conversion, seed: int, images: Tensor) -> Tensor:
    """Estimate what each answer was before the defense."""
    rng = generator(seed, "recovery", oracle.used)  # so a resumed run needs no state of its own
    answers = oracle.query(images)
    if not len(answers):
        return answers
    recovered = torch.cat([recover(rows, rng) for rows in answers.cpu().split(64)])
    return torch.where(abstained(answers)[:, None], answers, recovered.to(answers))


def partial_bayes(imitate: Conversion, answers: Tensor, rng: torch.Generator) -> Tensor:
    """Return the mean of the candidates that the defense turns into nearly each answer, or the nearest."""
    count, classes = answers.shape
    half = max(_SCORES_AN_ANSWER // classes, 32) // 2
    shapes = (_CONCENTRATION * classes * answers)[:, None].expand(-1, half, -1).numpy()
    near = torch.from_numpy(np.random.default_rng(draw_seed(rng)).gamma(shapes)).float() + 1e-12
    # The paper's candidates all lie near the defended answer, and a strong defense moves it far.
    far = _plausible_answers(count * half, classes, rng).view(count, half, classes)
    far = _in_order_of(far, answers, rng)
    candidates = torch.cat([near / near.sum(2, keepdim=True), far], 1)
    defended = imitate(candidates.flatten(0, 1), rng).view_as(candidates)
    distances = (defended - answers[:, None]).abs().sum(2)
    chosen = distances <= distances.amin(1, keepdim=True).clamp_min(_RADIUS)
    return (candidates * chosen[..., None]).sum(1) / chosen.sum(1, keepdim=True)


def _in_order_of(candidates: Tensor, answers: Tensor, rng: torch.Generator) -> Tensor:
    """Ranks each candidate's classes as its answer does, but for up to two runners-up, perhaps planted."""
    order = answers.argsort(dim=1, descending=True, stable=True)
    orders = [torch.cat([order[:, :1], order[:, end:], order[:, 1:end].flip(1)], 1) for end in (1, 2, 3)]
    order = torch.stack(orders, 1)[:, torch.randint(3, candidates.shape[1:2], generator=rng)]
    return torch.empty_like(candidates).scatter_(2, order, candidates.sort(2, descending=True).values)


@torch.enable_grad()
def train_ddae(imitate: Conversion, classes: int, seed: int) -> Conversion:
    """Train D-DAE+, a network from defended answers to true ones. It sees classes by rank, to learn fast."""
    rng = generator(seed, "d-dae+")
    true = _plausible_answers(min(_TABLE_SCORES // classes, _STEPS * _BATCH), classes, rng)
    defended = torch.cat([imitate(rows, rng) for rows in true.split(1024)])
    ranked, order = defended.sort(dim=1, descending=True, stable=True)
    true = true.gather(1, order)
    recipe = Recipe(plain(torch.optim.Adam, fused=True), 3e-3, lambda progress, _: 1 - progress)
    trainer = Trainer(_perceptron(classes, rng), recipe)

    def logits_of(ranked: Tensor) -> Tensor:
        given = centred_logits(ranked).clamp(-30, 30)
        return given + 5 * trainer.network(torch.cat([4 * ranked, given / 5], 1))

    for step in range(_STEPS):
        rows = torch.randint(len(true), (_BATCH,), generator=rng)
        logits = logits_of(ranked[rows])
        # A clone learns much from small probabilities, which the paper's l1 loss alone ignores.
        loss = (logits.softmax(1) - true[rows]).abs().sum(1).mean()
        loss += F.smooth_l1_loss(logits - logits.mean(1, keepdim=True), centred_logits(true[rows]))
        trainer.step(loss, step / _STEPS)

    @torch.no_grad()
    def recover(answers: Tensor, rng: torch.Generator) -> Tensor:
        ranked, order = answers.sort(dim=1, descending=True, stable=True)
        return torch.empty_like(answers).scatter_(1, order, logits_of(ranked).softmax(1))

    return recover


def _perceptron(classes: int, rng: torch.Generator) -> nn.Module:
    """Drawn from `rng` alone, since runs on threads share the global generator. It starts by giving zeros."""
    layers: list[nn.Module] = []
    for inputs, outputs, gain in ((2 * classes, _HIDDEN, 1), (_HIDDEN, _HIDDEN, 1), (_HIDDEN, classes, 0)):
        layer = nn.utils.skip_init(nn.Linear, inputs, outputs)
        nn.init.normal_(layer.weight, std=gain * inputs**-0.5, generator=rng)
        nn.init.zeros_(layer.bias)
        layers += [layer, nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers[:-1])


def _plausible_answers(count: int, classes: int, rng: torch.Generator) -> Tensor:
    """From flat to very confident."""
    spread = torch.empty(count, 1).uniform_(-1, 1.5, generator=rng).exp()
    logits = spread * torch.randn(count, classes, generator=rng)
    lead = 8 * torch.rand(count, 1, generator=rng) ** 2
    return (logits + lead * F.one_hot(logits.argmax(1), classes)).softmax(1)
