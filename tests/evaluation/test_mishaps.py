"""Whole audits in which something goes wrong half way. Their attack trains nothing, to be quick."""

from contextlib import contextmanager

import pytest
import torch
from mock_endpoint import V2_PATH, images_in, mock_endpoint, v2_images, v2_pages, v2_tensor

import cloneward
from cloneward.attacks import Attack, replay
from cloneward.attacks.base import Step
from cloneward.data.images import Dataset
from cloneward.defenses import DEFENSES
from cloneward.defenses.decoy import guard
from cloneward.defenses.hardened import Hardened
from cloneward.errors import FatalTargetError, IncompleteError
from cloneward.evaluation import run_attack
from cloneward.reporting.summary import summary

pytestmark = pytest.mark.slow

QUICK = {"budget": 20, "answers": "label", "clone": "lenet5-fifth", "workers": 1}


class Idle(Attack):
    """Spends its budget on the owner's images, and gives a clone that only guesses."""

    name = "idle"
    knowledge = "few-images"

    def start(self, oracle, attacker):
        return None

    def run(self, state, oracle, attacker):
        oracle.query(attacker.images.floats(torch.arange(oracle.budget) % len(attacker.images)))
        clone = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(oracle.shape.size, oracle.classes))
        torch.nn.init.zeros_(clone[1].weight)
        yield Step(clone, 1)


@pytest.fixture
def audit(dataset, monkeypatch):
    monkeypatch.setattr("cloneward.api.audit.write_result", lambda *args: None)
    monkeypatch.setattr(run_attack.Attempt, "_no_query_scores", lambda *args: {})
    small = Dataset("toy", dataset.train[:40], dataset.test[:40])
    usual = {"attack": Idle(), "budget": 600, "answers": "probabilities", "workers": 1}
    return lambda model, out=None, **options: cloneward.audit(model, small, out, **usual | options)


@contextmanager
def endpoint(target, spoilt=(), trouble=lambda number: None):
    """It rotates its classes in the requests whose numbers are in `server.spoilt`."""

    def predict(body):
        rows = target(v2_images(body)).roll(int(len(server.posts) in server.spoilt), 1)
        return {"outputs": [v2_tensor("y", "FP32", rows)]}

    pages = v2_pages() | {"/v2": {"name": "mock", "extensions": ["binary_tensor_data"]}}
    with mock_endpoint(predict, pages, trouble) as server:
        server.spoilt, server.model = spoilt, server.url + V2_PATH
        yield server


@pytest.mark.parametrize(
    "spoilt", [range(4, 99), range(8, 12), range(17, 99)], ids=["scoring", "for a while", "at the very end"]
)
def test_an_endpoint_that_changes_stops_the_audit_for_good(audit, target, tmp_path, spoilt):
    with endpoint(target, spoilt) as server:
        with pytest.raises(FatalTargetError, match="changed its answers"):
            audit(server.model, tmp_path, fail_above=0.8)
        server.spoilt = ()
        with pytest.raises(FatalTargetError, match="overwrite"):
            audit(server.model, tmp_path, fail_above=0.8)


def test_finished_work_is_no_verdict_on_a_new_model(audit, target, tmp_path):
    with endpoint(target) as server:
        planned = audit(server.model, dry_run=True).settings["planned_queries"]
        audit(server.model, tmp_path)
        assert images_in(server.posts) == planned
        server.spoilt = range(99)
        with pytest.raises(FatalTargetError, match="changed its answers"):
            audit(server.model, tmp_path)


def test_a_cap_with_no_room_to_ask_again_passes_no_limit(audit, target):
    options = {"budget": 50, "max_queries": 11 + 40 + 50, "fail_above": 0.8}
    with endpoint(target) as server:
        planned = audit(server.model, dry_run=True, **options)
        assert "answers-not-rechecked" in [check.id for check in planned.checks]
        with pytest.raises(IncompleteError, match="answers-not-rechecked"):
            audit(server.model, **options)


@pytest.mark.parametrize("is_rotated", [False, True])
def test_an_endpoints_class_order_is_checked_on_the_evaluation_answers(target, dataset, is_rotated):
    data = Dataset("toy", dataset.train[:40], dataset.test, class_names=("top", "bottom", "left", "right"))
    with endpoint(target, range(99 * is_rotated)) as server:
        result = cloneward.audit(server.model, data, attack="noise:effort=0.01", **QUICK)
    said = [check.message for check in result.checks if check.id == "class-order"]
    assert len(said) == is_rotated and all("--class-order right,top,bottom,left" in each for each in said)


def test_a_function_that_changes_stops_the_audit(audit, target):
    seen = []

    def model(images):
        seen.append(len(images))
        return target(images).roll(int(77 in seen), 1)

    with pytest.raises(FatalTargetError, match="changed its answers"):
        audit(model, budget=77, pixel_range=(0, 1))


@pytest.mark.parametrize("status", [400, 503])
def test_a_failed_run_counts_what_it_sent(audit, target, status):
    with endpoint(target, trouble=lambda number: (status, {}, b"") if number >= 8 else None) as server:
        (run,) = audit(server.model, retries=0).runs
    assert (run.status, run.queries) == ("failed", 3 * 64)


@pytest.mark.parametrize(("flag", "function"), [("transfer", "transfer_test"), ("diagnose", "diagnose")])
def test_a_failed_measure_keeps_the_clone(audit, target, tmp_path, monkeypatch, flag, function):
    def broken(*args):
        raise FatalTargetError("On purpose.")

    monkeypatch.setattr(run_attack, function, broken)
    options = {"attack": "noise:effort=0.01", "budget": 20, "clone": "lenet5-fifth", flag: True}
    result = audit(target, tmp_path, **options)
    assert result.runs[0].accuracy is not None and (tmp_path / result.runs[0].clone_file).exists()
    assert any(check.id == "measure-failed" and "On purpose" in check.message for check in result.checks)
    monkeypatch.setattr(run_attack, function, lambda *args: [] if flag == "transfer" else {})
    assert audit(target, tmp_path, **options).runs[0].unmeasured is None


@pytest.mark.parametrize(
    ("choice", "status"),
    [
        ("decoy:mode=count", "inconclusive"),
        ("round", "inconclusive"),
        ("randp:strength=0.01", "inconclusive"),
        ("decoy:mode=abstain", "ok"),
    ],
)
def test_only_a_defense_that_misleads_explains_a_useless_clone(audit, target, monkeypatch, choice, status):
    monkeypatch.setattr(
        guard, "is_below", lambda scores, *_: torch.ones(len(scores), dtype=bool, device=scores.device)
    )
    defense = DEFENSES.create(choice)
    hardened = Hardened(target, defense, defense.build(target))
    result = audit(hardened, budget=48, defense_aware=False, treatment="none")
    assert result.runs[0].status == status
    assert ("mode=count" in " ".join(summary(result))) == ("count" in choice)


def test_dropped_answers_are_reported(audit, target, monkeypatch):
    monkeypatch.setattr(replay, "MAX_BYTES", 30 * (16 * 16 + 4 * 4))
    result = audit(target, attack="noise:effort=0.01", budget=50, clone="lenet5-fifth")
    assert any(check.id == "answers-dropped" and "20 of 50" in check.message for check in result.checks)
