"""The stated confidence of a cost holds, with few validation images or many."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats

from cloneward.defenses import Guard
from cloneward.hardening import calibration, cost
from cloneward.hardening.cost import Cost, most_lost

pytestmark = pytest.mark.slow

SIZES = [100, 200, 800, 5000]
TRIALS = 150


@pytest.mark.parametrize(("lost", "images"), [(0, 100), (1, 200), (3, 800), (19, 5000), (40, 50)])
def test_with_no_gains_the_bound_is_clopper_and_pearsons(lost, images):
    assert most_lost(lost, None, images) == pytest.approx(
        stats.beta.ppf(0.9, lost + 1, images - lost), abs=1e-6
    )


@pytest.mark.parametrize(("lost", "gained"), [(0.005, 0), (0.02, 0.015), (0.1, 0.1), (0.01, 0.03)])
def test_with_gains_the_bound_is_too_low_at_most_one_time_in_ten(lost, gained):
    images = 100
    too_low = sum(
        stats.multinomial.pmf([down, up, images - down - up], images, [lost, gained, 1 - lost - gained])
        for down in range(16)
        for up in range(max(down - 1, 0), 24)
        if stats.binom.pmf(up, images, gained) > 1e-4 and most_lost(down, up, images) < lost - gained
    )
    assert too_low <= 0.1


def test_gains_tighten_the_bound():
    assert 0.005 < most_lost(60, 50, 2000) < 0.6 * most_lost(60, None, 2000)


class SimulatedMeter:
    """Each image changes above its own strength, and is then lost or gained. The true loss is known."""

    def __init__(self, images, gains, rng):
        self.changes_at = torch.from_numpy(rng.random(images) / 0.1)
        self.outcomes = torch.from_numpy(np.where(rng.random(images) < gains, -1, 1))
        self.has_gate, self.points = not gains, 10 * (1 - 2 * gains)
        defense = SimpleNamespace(
            strength_range=(0, 1), bounded_strength=lambda guard, *_: float(guard.strength)
        )
        self.hardened = SimpleNamespace(guard=Guard(), defense=defense, original=None)

    def __call__(self, strength):
        lost = self.outcomes * (self.changes_at < strength)
        return Cost(lost, torch.zeros_like(lost), can_gain=not self.has_gate)


@pytest.mark.parametrize("gains", [0, 0.35], ids=["a gate", "noise"])
@pytest.mark.parametrize("images", SIZES)
def test_the_true_loss_passes_the_stated_bound_about_one_time_in_ten_at_most(images, gains, monkeypatch):
    rng = np.random.default_rng(images)
    monkeypatch.setattr(cost, "most_lost", cache(most_lost))
    monkeypatch.setattr(calibration, "CostMeter", lambda hardened, meter: meter)
    meters = [SimulatedMeter(images, gains, rng) for _ in range(TRIALS)]
    solved = [calibration.calibrate(meter.hardened, meter, 0.5) for meter in meters]
    losses = np.array([each.strength for each in solved]) * meters[0].points
    broken = int((losses > [each.bound for each in solved]).sum())
    assert stats.binom.sf(broken - 1, len(meters), 0.1) > 0.02
    assert np.median(losses) > 0.03
    assert images < 800 or np.median([each.bound for each in solved]) <= 0.5


def test_a_rare_class_has_an_equal_say():
    classes = (torch.arange(1000) < 20).long()
    lost = Cost((torch.arange(1000) < 2).long(), classes, can_gain=False)
    assert (lost.drop, lost.balanced_drop) == pytest.approx((0.2, 5))
    assert not calibration.keeps_within(lost, 0.5)
    assert lost.of_worst_rare_class().drop == 10
    assert Cost(lost.lost, torch.arange(1000) % 2, False).of_worst_rare_class() is None


def test_of_several_rare_classes_the_one_that_loses_most_is_stated():
    classes = torch.tensor([0, 1, 2]).repeat_interleave(torch.tensor([1980, 11, 9]))
    worst = Cost((classes == 1).long(), classes, can_gain=False).of_worst_rare_class()
    assert (int(worst.classes[0]), worst.drop) == (1, 100) and worst.least > 50
