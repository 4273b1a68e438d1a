"""Solve for the strongest setting of a defense that honest users can afford."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from cloneward.data.images import Images
from cloneward.defenses.base import descend, largest
from cloneward.defenses.hardened import Hardened
from cloneward.hardening.cost import Cost, CostMeter
from cloneward.progress import ProgressCallback, silent

_HALVINGS = 9


@dataclass(frozen=True)
class Calibration:
    """The strength that was chosen, and what it cost on the validation images."""

    strength: float
    drop: float
    """Points of accuracy lost on the validation images. Without labels, points of agreement."""
    within_limit: bool
    bound: float
    """The most that is lost on new images like them, at 90% confidence, if the model has not seen them."""


def calibrate(hardened: Hardened, validation: Images, max_drop: float, unseen: bool = True) -> Calibration:
    """Solve for the strength, and leave the guard at it. `unseen` means new to the model."""
    meter, guard = CostMeter(hardened, validation), hardened.guard

    def is_affordable(cost: Cost) -> bool:
        pooled = cost.with_rejections(*guard.more_rejections())
        # The model has seen the images that a gate adds, so the stated bound must hold without them too.
        vouching = [pooled, cost] if unseen and len(pooled) > len(cost) else [pooled]
        return keeps_within(pooled, max_drop) and all(vouches(each, max_drop) for each in vouching)

    limits = hardened.defense.strength_range
    if limits:
        guard.strength.fill_(solve(meter, is_affordable, max_drop, limits[0], guard.ceiling or limits[1]))
    strength = hardened.defense.bounded_strength(guard, hardened.original, validation)
    cost = meter(strength)
    is_within = strength > 0 if limits else keeps_within(cost, max_drop)
    return Calibration(strength, cost.drop, is_within, cost.bound)


def weaken(
    hardened: Hardened, test: Images, max_drop: float, unseen: bool, progress: ProgressCallback = silent
) -> float:
    """Lower a calibrated strength until the test images keep the limit, and leave the guard at it.

    A random guard loses more on new images than on seen ones, and another amount in each draw. So unless
    `unseen` validation images have vouched for its limit, and the test images agree, these must vouch.
    """
    guard, strength = hardened.guard, float(hardened.guard.strength)

    def excess(at: float) -> float:  # in two draws, since one may be lucky
        trials: list[Callable[..., Cost]] = [meter.estimate, meter] if guard.ceiling else [meter]
        costs = (trial(at, draw=draw) for trial in trials for draw in ("calibration", "clean"))
        refused = (cost for cost in costs if not (keeps(cost) and vouches(cost, max_drop)))
        return next((_excess(cost, max_drop) for cost in refused), 0)

    if hardened.defense.strength_range:
        meter, keeps = CostMeter(hardened, test, progress), partial(keeps_within, max_drop=max_drop)
        must_vouch = guard.noise_size and not (unseen and keeps(meter(strength)))
        vouched = descend(excess, strength) if must_vouch else 0
        guard.strength.fill_(vouched or solve(meter, keeps, max_drop, 0, strength) or strength)
    strength = hardened.defense.bounded_strength(guard, hardened.original, test)
    return float(guard.strength.fill_(strength))


def vouches(cost: Cost, max_drop: float) -> bool:
    """Return whether the bound on new images is within the limit, or as near as so few images allow."""
    return cost.bound <= max(max_drop, cost.best_bound)


def _excess(refused: Cost, max_drop: float) -> float:
    return max(1.01, max(refused.bound, refused.balanced_drop) / max(max_drop, refused.best_bound))


def keeps_within(cost: Cost, max_drop: float) -> bool:
    """Return whether the loss that was seen is within the limit, also when a rare class has an equal say."""
    return max(cost.drop, cost.balanced_drop) <= max_drop + 1e-9


def solve(
    meter: CostMeter, is_affordable: Callable[[Cost], bool], max_drop: float, weak: float, strong: float
) -> float:
    """Return the highest affordable strength in this range.

    Among a few images, one odd one would loosen a gate until even noise passes. There the gate keeps a
    useful strength, as far as that is not shown to pass the limit.
    """

    def highest(is_allowed: Callable[[Cost], bool], low: float, high: float) -> float:
        if is_allowed(meter(high)):
            return high
        return largest(lambda at: is_allowed(meter(at)), low, high, _HALVINGS)

    if meter.hardened.guard.ceiling:
        return descend(lambda at: 0 if is_affordable(cost := meter(at)) else _excess(cost, max_drop), strong)
    strength, useful = highest(is_affordable, weak, strong), min(meter.hardened.guard.useful_strength, strong)
    if strength < useful and (not strength or meter(useful).best_bound > max_drop):
        return highest(lambda cost: cost.least <= max_drop, strength, useful)
    return strength
