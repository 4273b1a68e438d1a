"""Defenses that poison a clone's gradient, which they foresee with a surrogate.

Orekondy, Schiele and Fritz, "Prediction Poisoning: Towards Defenses Against DNN Model Stealing
Attacks", ICLR 2020. Trained towards an answer v, a network with softmax s and features f has the last-layer
gradient (s - v) f'. The features cancel in the cosine between two such gradients, so the answer that turns
the gradient furthest from the undefended y's minimises cos(v - s, y - s). That takes no backward pass.

Mazeika, Li and Forsyth, "How to Steer Your Adversary: Targeted and Efficient Model Stealing Defenses with
Gradient Redirection", ICML 2022. Every answer pushes a clone's weights along one direction, all ones, so
that the pushes add up. How hard each class pushes is the derivative of the surrogate's logits along that
direction: one forward-mode product, where the paper backpropagates twice.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cloneward.defenses.base import Guard, Model, Owner, TunableDefense
from cloneward.defenses.common.probabilities import move_towards, normalised, one_hot
from cloneward.defenses.common.training import DEFAULT_RECIPE, build_surrogate, minimise, outlier_batches
from cloneward.settings import Count
from cloneward.targets.base import Target
from cloneward.targets.oracle import top_label

_CANDIDATES = 1024
_TOP_MARGIN = 1e-5
# Torch has one forward-mode level a process, and the surrogate's weights are swapped while it is open.
_FORWARD_MODE = threading.Lock()


class SurrogateGuard(Guard):
    """It moves each answer by a rule that consults a stand-in for the clone."""

    def __init__(self, rule: Callable[..., Tensor], strength: float, surrogate: nn.Module) -> None:
        super().__init__(strength)
        self.rule, self.surrogate = rule, surrogate

    def forward(self, model: Model, images: Tensor, noise: Tensor) -> tuple[Tensor, None]:
        return self.rule(model(images), self.surrogate, images, self.strength), None


def _alignment(rows: Tensor, guess: Tensor, gaps: Tensor, guesses: Tensor, size: Tensor | int) -> Tensor:
    """The cosine, up to a row's constant, for answers that are uniform over sets of `size` classes.

    `gaps` and `guesses` hold the sums of `rows - guess` and of `guess` over each set.
    """
    inner = gaps / size - (guess * (rows - guess)).sum(1, keepdim=True)
    square = (1 - 2 * guesses) / size + guess.square().sum(1, keepdim=True)
    return inner / square.clamp_min(1e-12).sqrt()


def most_misleading_class(undefended: Tensor, guess: Tensor) -> Tensor:
    """Return the one-hot answer that turns the surrogate's gradient furthest."""
    return one_hot(_alignment(undefended, guess, undefended - guess, guess, 1).argmin(1), undefended)


def most_misleading_set(undefended: Tensor, guess: Tensor) -> Tensor:
    """Return the most misleading answer that is uniform over a set in which the top class just leads."""
    search = _try_every_set if 2 ** undefended.shape[1] <= _CANDIDATES else _grow_set
    return normalised(normalised(search(undefended, guess)) + _TOP_MARGIN * top_label(undefended))


def _try_every_set(undefended: Tensor, guess: Tensor) -> Tensor:
    classes, top = undefended.shape[1], top_label(undefended).to(undefended)
    if classes == 2:  # Every cosine is 1 or -1, and a tie would be left to rounding.
        return torch.where((top * (undefended - guess)).sum(1, keepdim=True) < 0, top, torch.ones_like(top))
    bits = torch.tensor([2**place for place in range(classes)], device=undefended.device)
    sets = (torch.arange(1, 2**classes, device=undefended.device)[:, None] // bits % 2).to(undefended.dtype)
    scores = _alignment(undefended, guess, (undefended - guess) @ sets.T, guess @ sets.T, sets.sum(1))
    return sets[scores.masked_fill(top @ sets.T == 0, torch.inf).argmin(1)]


def _grow_set(undefended: Tensor, guess: Tensor) -> Tensor:
    """Add the best class, one a round, until enough candidates are scored. Keep the best set seen."""
    classes, gap = undefended.shape[1], undefended - guess
    best = members = top_label(undefended).to(undefended)
    lowest = (_alignment(undefended, guess, gap, guess, 1) * members).sum(1, keepdim=True)
    scored = 0
    for size in range(2, classes + 1):
        gaps, guesses = (rows + (rows * members).sum(1, keepdim=True) for rows in (gap, guess))
        scores = _alignment(undefended, guess, gaps, guesses, size).masked_fill(members > 0, torch.inf)
        members = members + one_hot(scores.argmin(1), undefended)
        score = scores.amin(1, keepdim=True)
        best, lowest = torch.where(score < lowest, members, best), torch.minimum(score, lowest)
        scored += classes - size + 1
        if scored >= _CANDIDATES:
            break
    return best


class PPoison(TunableDefense):
    """Move each answer so as to turn a clone's gradient as far as possible (Prediction Poisoning)."""

    name = "p-poison"
    presets: ClassVar = {"paper": {"strength": 0.5}}
    typical_strength = 0.5

    strength: float | None = Field(None, ge=0, le=2)
    """How far an answer moves, in l1. Unset, it is solved for."""
    keep_top_class: bool = False
    """Never change the predicted class (the paper's MAD-argmax)."""
    surrogate: str | None = None
    """The untrained network that stands in for the clone. Unset, the model's own architecture."""

    def build(self, model: Target) -> Guard:
        return SurrogateGuard(self._rule, self.initial_strength, build_surrogate(self.surrogate, model))

    def _rule(self, rows: Tensor, surrogate: nn.Module, images: Tensor, strength: Tensor) -> Tensor:
        choose = most_misleading_set if self.keep_top_class else most_misleading_class
        return move_towards(rows, choose(rows, surrogate(images).softmax(1)), strength)

    def fit(self, guard: SurrogateGuard, model: Target, owner: Owner) -> None:
        guard.surrogate = build_surrogate(self.surrogate, model, owner.rng)

    @property
    def strongest(self) -> float:  # type: ignore[override]
        # With the top class kept, accuracy never stops the search: leave half of the mass in place.
        return 1.0 if self.keep_top_class else 2.0

    @property
    def keeps_top_class(self) -> bool:  # type: ignore[override]
        return self.keep_top_class


def logit_jvp(surrogate: nn.Module, images: Tensor) -> Tensor:
    """Return the Jacobian of the logits with respect to the weights, times a vector of ones."""
    with _FORWARD_MODE, torch.inference_mode(False), torch.no_grad():
        weights = dict(surrogate.named_parameters())
        ones = {name: torch.ones_like(value) for name, value in weights.items()}
        logits = partial(torch.func.functional_call, surrogate, args=images)
        return torch.func.jvp(logits, (weights,), (ones,))[1]


def redirect(undefended: Tensor, values: Tensor, budget: Tensor | float) -> Tensor:
    """Return the answer within an l1 `budget` of the true one that has the largest product with `values`.

    Mass goes to the most valuable class from the least valuable ones, each emptied before the next.
    """
    order = values.argsort(dim=1, stable=True)
    best = one_hot(order[:, -1], undefended)
    spare = (undefended * (1 - best)).gather(1, order)
    taken = (budget / 2 - (spare.cumsum(1) - spare)).clamp_min(0).minimum(spare)
    left = undefended - torch.zeros_like(undefended).scatter(1, order, taken)
    return left + best * taken.sum(1, keepdim=True)


class Grad2(TunableDefense):
    """Move each answer so as to push a clone's weights in one fixed direction (GRAD2)."""

    name = "grad2"
    exportable = False
    typical_strength = 0.5
    strongest = 2.0

    strength: float | None = Field(None, ge=0, le=2)
    """How far an answer moves, in l1. Unset, it is solved for."""
    surrogate: str | None = None
    """The network that stands in for the clone. Unset, the model's own architecture."""
    steps: Count = 400
    """Batches of 128 generated images on which the surrogate learns the model's answers."""
    learning_rate: float = Field(DEFAULT_RECIPE.learning_rate, gt=0, le=1)
    """The surrogate's peak rate."""

    def build(self, model: Target) -> Guard:
        return SurrogateGuard(self._rule, self.initial_strength, build_surrogate(self.surrogate, model))

    def _rule(self, rows: Tensor, surrogate: nn.Module, images: Tensor, strength: Tensor) -> Tensor:
        return redirect(rows, logit_jvp(surrogate, images), strength)

    def fit(self, guard: SurrogateGuard, model: Target, owner: Owner) -> None:
        guard.surrogate = build_surrogate(self.surrogate, model, owner.rng).to(owner.device)
        stream = outlier_batches(model, self.steps, 128, owner)

        def loss() -> Tensor:
            images, answers = next(stream)
            return F.cross_entropy(guard.surrogate(images), answers)

        minimise({guard.surrogate: self.learning_rate}, loss, self.steps, "Training the surrogate", owner)
