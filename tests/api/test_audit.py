import json
import stat
from pathlib import Path

import pytest
import torch
from toy import CLASSES, accuracy

import cloneward
from cloneward.attacks import Attack
from cloneward.data.images import Dataset, Images
from cloneward.evaluation.result import Result

pytestmark = pytest.mark.slow

QUICK = {"attack": "procedural:effort=0.3", "budget": 500, "answers": "probabilities", "workers": 1}
FIXTURES = Path(__file__).parents[1] / "fixtures"


class Broken(Attack):
    """Sends a few queries, then breaks."""

    name = "broken"

    def start(self, oracle, attacker):
        return None

    def run(self, state, oracle, attacker):
        oracle.query(torch.zeros(3, *oracle.shape))
        raise ZeroDivisionError("on purpose")


def scores(result):
    return [(run.id, run.accuracy, run.fidelity, run.curve) for run in result.runs]


def check_ids(result):
    return {check.id for check in result.checks}


@pytest.fixture(scope="module")
def audited(target, dataset, tmp_path_factory):
    out = tmp_path_factory.mktemp("audit")
    options = {"attack": ["procedural:effort=0.3", "augment:effort=0.2"], "budget": 500}
    return out, options, cloneward.audit(target, dataset, out, workers=1, **options)


def test_finds_that_the_toy_model_can_be_cloned(audited):
    *_, result = audited
    assert result.targets[0].accuracy > 0.95 and "blur" in result.targets[0].shifted_accuracy
    best = {(run.knowledge, run.answers): run for run in result.runs}
    assert len(best) == 4 and all(run.accuracy > 0.8 and run.queries == 500 for run in best.values())
    assert best["few-images", "label"].no_query_accuracy > 0.8


def test_the_transfer_test_runs_on_request(audited, target, dataset):
    assert not any(run.transfer for run in audited[2].runs)
    assert cloneward.audit(target, dataset, **QUICK, transfer=True, evaluation_images=16).runs[0].transfer


def test_writes_the_result_the_report_and_private_clones(audited, dataset):
    out, _, result = audited
    assert Result.read(out / "result.json") == result
    assert "a clone reaches" in (out / "report.html").read_text()
    for run in result.runs:
        assert stat.S_IMODE((out / run.clone_file).stat().st_mode) == 0o600
        clone = cloneward.load(out / run.clone_file)
        assert accuracy(clone.network(), dataset.test) == pytest.approx(run.accuracy)


def test_the_owners_images_are_shown_only_on_request(audited, target, dataset):
    assert {run.attack: run.sent_png is not None for run in audited[2].runs} == {
        "procedural": True,
        "augment": False,
    }
    options = {**QUICK, "attack": "augment:effort=0.05", "budget": 50}
    assert cloneward.audit(target, dataset, **options, show_images=True).runs[0].sent_png


def test_the_worker_count_changes_no_score(audited, target, dataset):
    _, options, result = audited
    assert scores(cloneward.audit(target, dataset, workers=2, **options)) == scores(result)


def test_a_finished_folder_is_reused_and_never_mixed(audited, target, dataset):
    out, options, result = audited
    again = cloneward.audit(target, dataset, out, **options)
    assert [run.seconds for run in again.runs] == [run.seconds for run in result.runs]
    with pytest.raises(cloneward.InputError, match=r"other settings \(budget\).*overwrite=True"):
        cloneward.audit(target, dataset, out, **options | {"budget": 400})
    assert Result.read(out / "result.json").runs == result.runs


def test_the_limit_is_raised_after_the_result_is_written(audited, target, dataset):
    out, options, _ = audited
    (out / "result.json").unlink()
    with pytest.raises(cloneward.LimitError, match=r"above the 0\.5"):
        cloneward.audit(target, dataset, out, **options, fail_above=0.5)
    assert (out / "result.json").exists() and 'failures="2"' in (out / "junit.xml").read_text()
    passed = cloneward.audit(
        target, dataset, out, **options, fail_gain=40, fail_for="few-images", baseline=out
    )
    assert 'failures="0"' in (out / "junit.xml").read_text() and passed.baseline.runs
    assert "Before and after" in (out / "summary.md").read_text()


def test_takes_a_module_and_arrays_and_alters_neither(target, dataset):
    module = torch.nn.Sequential(target.network(), torch.nn.Dropout(0.9)).train()
    arrays = dataset.test.pixels.numpy().copy(), dataset.test.labels.numpy().copy()
    before = torch.get_rng_state(), [weights.clone() for weights in module.parameters()]
    result = cloneward.audit(module, arrays, **QUICK)
    assert result.targets[0].accuracy > 0.95 and any("split" in note for note in result.notes)
    assert module.training and all(map(torch.equal, module.parameters(), before[1]))
    assert (arrays[0] == dataset.test.pixels.numpy()).all() and torch.equal(torch.get_rng_state(), before[0])


def test_with_no_folder_a_finished_run_leaves_no_checkpoint_behind(target, dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("cloneward.evaluation.run_attack.CHECKPOINT_SECONDS", 0)
    seen = []
    cloneward.audit(target, dataset, **QUICK, progress=lambda *_: seen.append([*tmp_path.rglob("*point")]))
    assert any(seen) and not seen[-1]


def test_a_function_is_called_in_this_process_once_a_query(target, dataset):
    sizes = []

    def model(images):
        sizes.append(len(images))
        return target(images)

    def calls(budget):
        sizes.clear()
        cloneward.audit(model, dataset, attack="noise:effort=0.05", budget=budget, pixel_range=(0, 1))
        return sum(sizes)

    assert calls(301) - calls(100) == 2 * 201


def test_one_failed_run_loses_no_other(target, dataset):
    options = {**QUICK, "attack": [Broken(), QUICK["attack"]]}
    result = cloneward.audit(target, dataset, **options)
    assert [(run.status, run.queries) for run in result.runs] == [("failed", 3), ("ok", 500)]
    assert "on purpose" in result.runs[0].reason and "run-failed" in check_ids(result)


def test_a_constant_model_is_inconclusive_and_cannot_pass_a_limit(dataset, tmp_path):
    def constant(images):
        return torch.eye(CLASSES)[[0] * len(images)] * 0.6 + 0.1

    with pytest.raises(cloneward.IncompleteError, match="inconclusive"):
        cloneward.audit(constant, dataset, tmp_path, **QUICK | {"budget": 100}, fail_above=0.9)
    result = Result.read(tmp_path / "result.json")
    assert result.runs[0].status == "inconclusive"
    assert {"target-near-chance", "attack-collapsed", "few-evaluation-images"} <= check_ids(result)


def test_unlabelled_images_give_fidelity_only(target, dataset):
    result = cloneward.audit(target, Dataset("plain", None, Images(dataset.test.pixels)), **QUICK)
    assert result.targets[0].accuracy is result.runs[0].accuracy is None
    assert result.runs[0].fidelity > 0.8


def test_a_dry_run_writes_nothing_and_counts_the_standard_suite(target, dataset, tmp_path):
    outline = cloneward.audit(target, dataset, tmp_path / "out", budget=1000, repeats=2, dry_run=True)
    assert not outline.runs and not (tmp_path / "out").exists()
    assert "augment" in outline.settings["attack"] and "knockoff" not in outline.settings["attack"]
    # Four of the runs are the field thief's, who has only 800 images to send.
    assert outline.settings["planned_queries"] == 1000 * outline.settings["planned_runs"] - 4 * 200 + len(
        dataset.test
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attack": "knockoff"}, "`pool`"),
        ({"attack": "dfme", "answers": "label"}, "needs probabilities"),
        ({"known_images": 5000}, "800 training images"),
        ({"clone": "lenet"}, "Did you mean 'lenet5'"),
        ({"baseline": "nowhere"}, "Cannot read nowhere"),
        ({"fail_for": "no-data"}, "Add `fail_gain`"),
        ({"fail_for": "similar-data", "fail_gain": 5}, "no such thief"),
        ({"budgets": 10}, "Did you mean 'budget'"),
        ({"device": "tpu"}, "no device 'tpu'"),
        ({"expect_accuracy": 0.5}, r"not the 50\.0%"),
    ],
)
def test_bad_input_names_its_cause(target, dataset, options, message):
    with pytest.raises(cloneward.InputError, match=message):
        cloneward.audit(target, dataset, **options)


def test_a_stored_result_of_format_2_opens():
    result = Result.read(FIXTURES / "result-2.json")
    assert (result.format, result.runs[0].knowledge) == (2, "field-images")
    assert result.baseline.runs[0].defense == "none" and result.verdict.tone == "high"


def test_a_stored_result_of_format_1_opens(tmp_path):
    result = Result.read(FIXTURES / "result-1.json")
    assert (result.format, result.runs[0].attack, result.runs[0].queries) == (1, "noise", 300)
    (tmp_path / "newer.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(cloneward.InputError, match="Upgrade"):
        Result.read(tmp_path / "newer.json")
