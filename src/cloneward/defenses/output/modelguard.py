"""Tang, Dai, DiValentin, Ding, Hass, Gong, Chen and Li, "ModelGuard: Information-Theoretic Defense
Against Model Extraction Attacks", USENIX Security 2024. Both forms keep the top class."""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cloneward.defenses.base import Defense, Guard, Model, Owner
from cloneward.defenses.common.probabilities import move_towards, normalised
from cloneward.defenses.common.training import outliers
from cloneward.defenses.output.simple import RuleGuard
from cloneward.targets.base import Target
from cloneward.targets.oracle import top_label

_MARGIN = 1e-4
_GRID, _ZOOMS = 9, 8
_MOST_CENTROID_SCORES = 2**21
_FITTED_ON = 500


class ModelGuard(Defense):
    """Both forms of ModelGuard keep the top class, and move an answer by at most `max_l1`."""

    imitable = True
    keeps_top_class = True
    invites = ("bayes", "ddae")

    max_l1: float = Field(1.0, gt=0, le=2)
    """The paper's epsilon: the most that one answer may differ from the model's, in l1."""


def most_misleading(rows: Tensor, max_l1: float) -> Tensor:
    """Minimise the sum of y' log y within `max_l1`, keeping the top class: the paper's linear programme.

    Once the top probability is fixed, the best y' is greedy. The cost is convex in that one number,
    so a grid that zooms in finds it, for a whole batch at once and with no solver.
    """
    order = (rows + top_label(rows)).argsort(1, descending=True)
    ranked = rows.gather(1, order)[:, None]
    top, classes = ranked[..., :1], rows.shape[1]
    low = (top - max_l1 / 2).clamp_min((1 + (classes - 1) * _MARGIN) / classes)
    high = (top + max_l1 / 2).clamp_max(1)
    steps = torch.linspace(0, 1, _GRID).to(rows)[:, None]
    logs = (ranked + 1e-6).log()
    for _ in range(_ZOOMS):
        tried, excess = _greedy(ranked, low + steps * (high - low), max_l1 / 2)
        # Near a flat optimum, the sums themselves would differ by less than float32 can hold.
        costs = ((tried - tried[:, :1]) * (logs - logs.mean(2, keepdim=True))).sum(2) + 1e4 * excess[..., 0]
        best = tried.gather(1, costs.argmin(1).view(-1, 1, 1).expand(-1, 1, classes))
        reach = (high - low) / (_GRID - 1)
        low, high = (best[..., :1] - reach).maximum(low), (best[..., :1] + reach).minimum(high)
    served = normalised(torch.zeros_like(rows).scatter(1, order, best[:, 0]))
    return move_towards(rows, served, max_l1)  # for a limit that is too small to open the margin


def _greedy(ranked: Tensor, top: Tensor, budget: float) -> tuple[Tensor, Tensor]:
    """The best rows with these top probabilities, and by how much they move more mass than `budget`."""
    cap, others = top - _MARGIN, ranked[..., 1:]
    capped = others.minimum(cap)
    removed = (others - capped).sum(2, keepdim=True) + (ranked[..., :1] - top).relu()
    added = (top - ranked[..., :1]).relu()
    # With no limit, the least likely classes would be filled to the cap, one after another.
    ranks = torch.arange(others.shape[2], device=others.device).flip(0)
    unlimited = (1 - top - ranks * cap).relu().minimum(cap)
    surplus, room = (capped - unlimited).relu(), (unlimited - capped).relu()
    forced = removed.maximum(added)
    moved = (removed + surplus.sum(2, keepdim=True)).clamp_max(budget).maximum(forced)
    taken, given = _first(surplus, moved - removed), _first(room.flip(2), moved - added).flip(2)
    return torch.cat([top, capped - taken + given], 2), (forced - budget).relu()


def _first(amounts: Tensor, total: Tensor) -> Tensor:
    """As much of each amount, in turn, as makes up the total."""
    return (total - amounts.cumsum(2) + amounts).relu().minimum(amounts)


class ModelGuardW(ModelGuard):
    """Move probability from the likeliest classes to the least likely (ModelGuard-W)."""

    name = "modelguard-w"

    def build(self, model: Target) -> Guard:
        return RuleGuard(self._rule)

    def _rule(self, rows: Tensor, strength: Tensor, noise: Tensor) -> Tensor:
        return most_misleading(rows, self.max_l1)


class QuantisingGuard(Guard):
    """It serves the first stored answer of the same class that lies within the limit."""

    def __init__(self, classes: int, max_l1: float) -> None:
        super().__init__()
        self.max_l1 = max_l1
        places = min(max(_MOST_CENTROID_SCORES // classes**2, 2), 64)
        # For each top class, a list of answers. Places that fitting has not filled hold that class alone.
        self.centroids = nn.Buffer(torch.eye(classes)[:, None].repeat(1, places, 1))

    def forward(self, model: Model, images: Tensor, noise: Tensor) -> tuple[Tensor, None]:
        undefended = model(images)
        listed = self.centroids[undefended.argmax(1)]
        distances = (listed - undefended[:, None]).abs().sum(2)
        # The first within the limit or, if there is none, as far as is allowed towards the nearest.
        places = torch.arange(listed.shape[1], device=listed.device)
        chosen = torch.where(distances <= self.max_l1, places - 100.0, distances).argmin(1)
        centroids = (listed * F.one_hot(chosen, listed.shape[1])[..., None]).sum(1)
        return move_towards(undefended, centroids, self.max_l1), None


class ModelGuardS(ModelGuard):
    """Answer with the first stored answer of the same class that lies near enough (ModelGuard-S)."""

    name = "modelguard-s"
    uses_pool = True

    def build(self, model: Target) -> Guard:
        return QuantisingGuard(model.classes, self.max_l1)

    def fit(self, guard: QuantisingGuard, model: Target, owner: Owner) -> None:
        """The paper grows its lists as queries come. A guard has no state, so it grows them here."""
        sources = [owner.train, owner.pool or outliers(model, _FITTED_ON, owner.rng)]
        samples = [images.sample(_FITTED_ON, owner.rng) for images in sources if len(images)]
        answers = torch.cat([model.answer_all(images, owner.rng).probabilities for images in samples])
        filled = [0] * model.classes
        for answer in answers[torch.randperm(len(answers), generator=owner.rng)].to(guard.centroids):
            label = int(answer.argmax())
            listed = guard.centroids[label]
            is_covered = ((listed[: filled[label]] - answer).abs().sum(1) <= self.max_l1).any()
            # A tie for the top would hand it to the wrong class.
            if not is_covered and filled[label] < len(listed) - 1 and answer.topk(2).values.diff() < 0:
                listed[filled[label]] = answer
                filled[label] += 1
