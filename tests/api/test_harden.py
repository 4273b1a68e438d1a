import stat

import pytest
import torch
from toy import toy_images

import cloneward
from cloneward.attacks import ATTACKS
from cloneward.defenses import DEFENSES
from cloneward.defenses.hardened import Hardened
from cloneward.evaluation.findings import Reading, findings
from cloneward.evaluation.recommendation import recommend

pytestmark = pytest.mark.slow

QUICK = {"attack": "procedural:effort=0.15", "budget": 400, "workers": 1, "clone": "lenet5-fifth"}


@pytest.fixture(scope="module")
def decoyed(target, dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hardened")
    hardened = cloneward.harden(target, dataset, folder / "model.safetensors", key_file=folder / "key")
    return folder, hardened


def test_decoy_is_the_default_and_its_file_is_private_and_opens(decoyed, dataset):
    folder, hardened = decoyed
    assert hardened.defense.name == "decoy" and hardened.before.accuracy - hardened.after.accuracy <= 0.02
    assert hardened.after.rejected.total == sum(rate.total for rate in hardened.after.class_rejected) == 200
    assert any("may have seen" in note for note in hardened.notes)
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    noise = torch.rand(20, 1, 16, 16)
    assert torch.equal(cloneward.load(folder / "model.safetensors")(noise), hardened(noise))


def test_an_audit_of_it_adds_the_adaptive_attackers_and_shows_no_key(decoyed, dataset, tmp_path):
    folder, _ = decoyed
    result = cloneward.audit(folder / "model.safetensors", dataset, tmp_path, **QUICK)
    assert [target.defense for target in result.targets] == ["none", "decoy"]
    assert {run.treatment for run in result.runs} >= {"none", "top-label"}
    aware = {run.attack for run in result.runs if run.defense_aware}
    assert aware == {"decoy-aware", "decoy-hide", "decoy-credit"}
    assert {"bayes", "ddae"} <= {run.treatment for run in result.runs if run.attack == "procedural"}
    assert {(run.attack, run.treatment) for run in result.bounds} == {
        ("procedural", "told"),
        ("decoy-aware", "told"),
    }
    assert all(run.treatment != "told" for run in result.runs)
    assert {run.attacker_images for run in result.runs if run.attack == "decoy-hide"} == {1}
    page = (tmp_path / "report.html").read_text()
    assert "told which answers are true" in page and "generated swirls" in page
    headline = next(finding for finding in findings(result) if finding.answers == "probabilities")
    rivals = [run for run in result.runs if run.knowledge == headline.knowledge and run.status == "ok"]
    assert headline.group.score == max(run.accuracy for run in rivals if run.answers == "probabilities")
    key = (folder / "key").read_bytes().strip()
    assert not any(key in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_a_larger_allowance_buys_a_stronger_defense_and_holds_on_new_images(target, dataset):
    options = {"defense": "meco:epochs=0", "validation": toy_images(2000, seed=7)}
    tight, loose = (cloneward.harden(target, dataset, **options, max_accuracy_drop=drop) for drop in (1, 10))
    assert 0 < tight.calibration.strength < loose.calibration.strength
    assert tight.calibration.drop <= 1 and 5 < loose.calibration.drop <= 10
    assert 0.03 < loose.before.accuracy - loose.after.accuracy < 0.16


def test_a_limit_that_cannot_be_met_is_said_and_writes_nothing(target, dataset, tmp_path):
    with pytest.raises(cloneward.LimitError, match="Nothing was written"):
        cloneward.harden(target, dataset, tmp_path / "out.safetensors", defense="randp:strength=25")
    assert not list(tmp_path.iterdir())


def test_the_search_on_the_test_split_reports_its_progress(target, dataset):
    reports = []
    cloneward.harden(target, dataset, defense="randp", progress=lambda *report: reports.append(report))
    trials = reports.count(("Measuring the cost", 1))
    assert trials >= 2 and reports.index(("Fitting randp", 1)) < reports.index(("Measuring the cost", 1))


def test_refuses_what_it_cannot_harden(decoyed, target, dataset):
    path = decoyed[0] / "model.safetensors"
    with pytest.raises(cloneward.InputError, match="no trainable weights"):
        cloneward.harden(lambda images: target(images), dataset, defense="meco:preset=paper")
    with pytest.raises(cloneward.InputError, match="own training or test images"):
        cloneward.harden(target, dataset, validation=dataset)
    with pytest.raises(cloneward.InputError, match="hardened already"):
        cloneward.harden(path, dataset)
    with pytest.raises(cloneward.InputError, match="which is an input"):
        cloneward.harden(path, dataset, path)


def test_compare_gives_each_defense_its_attackers_and_recommends_one(target, dataset, tmp_path):
    options = {
        **QUICK,
        "defense": ["decoy", "randp", "top-k:k=1"],
        "answers": "probabilities",
        "defense_aware": False,
    }
    result = cloneward.compare(target, dataset, tmp_path, **options, max_accuracy_drop=2)
    treatments = {
        t.defense: {r.treatment for r in result.runs if r.defense == t.defense} for t in result.targets
    }
    assert treatments["none"] == {"none"}
    assert "average" in treatments["randp"] and "floor" in treatments["top-k"]
    assert all(target.latency_ms > 0 for target in result.targets)
    assert recommend(Reading(result)).defense == "decoy"
    assert cloneward.compare(target, dataset, tmp_path, **options, max_accuracy_drop=2).runs == result.runs


def test_a_defense_that_ruins_the_model_passes_no_limit_and_keeps_its_folder(target, dataset, tmp_path):
    options = {**QUICK, "budget": 50, "answers": "label"}
    with pytest.raises(cloneward.LimitError, match="No defense keeps within"):
        cloneward.compare(target, dataset, tmp_path, **options, defense="p-poison:strength=2", fail_above=0.9)
    with pytest.raises(cloneward.InputError, match="other settings"):
        cloneward.audit(target, dataset, tmp_path, **options)


@pytest.mark.parametrize("name", DEFENSES.names)
def test_every_attack_runs_against_the_defense(name, target, dataset, monkeypatch):
    """A smoke test, with unfitted guards and 24 queries. The test_effect.py files ask who wins."""
    monkeypatch.setattr("cloneward.attacks.small_images._STEPS_WITHOUT_QUERIES", (1, 1))
    defense = DEFENSES.create(name)
    hardened = Hardened(target, defense, defense.build(target))
    attacks = [f"{n}:effort=0.02" if "effort" in ATTACKS[n].model_fields else n for n in ATTACKS.names]
    options = {"budget": 24, "answers": "probabilities", "treatment": "none", "defense_aware": False}
    result = cloneward.audit(
        hardened,
        dataset,
        **QUICK | options | {"attack": attacks},
        pool=toy_images(30, 3).pixels,
        evaluation_images=8,
        known_images=8,
    )
    assert [run.reason for run in result.runs if run.status == "failed"] == []
    assert {run.attack for run in result.runs} == set(ATTACKS.names)
