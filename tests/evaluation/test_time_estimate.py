import pytest
import torch

import cloneward
from cloneward.attacks import ATTACKS
from cloneward.evaluation import plan
from cloneward.evaluation.runs import RunSpec
from cloneward_runtime.shape import ImageShape

SHAPE, GPU = ImageShape(3, 224, 224), torch.device("cuda")


@pytest.fixture
def estimate(monkeypatch):
    def seconds(planned, embedding=0.0, drawing=0.0, gradient=0.0, defense="none", treatment="none"):
        for name, taken in {"embedding": embedding, "drawing": drawing, "gradient": gradient}.items():
            monkeypatch.setattr(plan, f"{name}_seconds", lambda *what, taken=taken: taken)
        runs = [
            RunSpec(ATTACKS.create(attack), defense, answers, treatment, "head", 2000, 0, "", None, ("one",))
            for attack, answers in planned
        ]
        return list(plan.run_seconds(runs, SHAPE, 0.0, 500, GPU).values())

    return seconds


def test_a_fast_gpu_does_not_hide_the_time_that_making_the_queries_takes(estimate):
    assert estimate([("scenes", "label")], drawing=0.005) == pytest.approx([15])


def test_an_image_that_several_runs_send_is_paid_for_once(estimate):
    planned = [("scenes", "probabilities"), ("scenes", "label"), ("collage", "label"), ("field", "label")]
    assert estimate(planned, embedding=1) == [2500, 0, 1000, 2000]


def test_every_run_pays_for_the_images_that_it_steers(estimate):
    planned = [("mega", "probabilities"), ("mega", "label"), ("collage", "probabilities")]
    assert estimate(planned, gradient=1) == pytest.approx([1700, 1700, 850])
    assert estimate(planned, embedding=1) == pytest.approx([2500, 1700, 1850])
    assert estimate(planned[:1], gradient=1, defense="decoy", treatment="ddae") == [0]


def test_an_audit_times_the_model_once(target, dataset, monkeypatch):
    timed = []
    monkeypatch.setattr(plan, "_timed", lambda work, *how: timed.append(work) or 0.0)
    monkeypatch.setattr(plan, "training_seconds", lambda *what: 1e-6)
    cloneward.audit(target, dataset, attack="noise", budget=20, answers="label", clone="lenet5-fifth")
    assert len(timed) == 1
