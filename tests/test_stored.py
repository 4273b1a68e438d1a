"""What users stored with the last release of 0.1.0 opens whole. make.py, beside the files, wrote them."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch
from loopback import serving
from toy import toy_images

import cloneward
from cloneward.monitoring.record import ScanResult
from cloneward.randomness import generator
from cloneward.reporting.page import render_report
from cloneward.reporting.verification import render_verification
from cloneward.targets.endpoint.ledger import Ledger, images_sent
from cloneward.verification.record import Verification

STORED = Path(__file__).parent / "fixtures" / "release-0.1.0"
EXPECTED = json.loads((STORED / "expected.json").read_text())
IMAGES = torch.cat([toy_images(8, 7).floats(), torch.rand(60, 1, 16, 16, generator=generator(0))[:8]])


def holds(whole, part):
    """Later versions may add keys, at any depth."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_a_hardened_file_answers_as_it_did(name):
    model, expected = cloneward.load(STORED / f"{name}.safetensors"), EXPECTED["models"][name]
    to_eve = model.answer_clients(IMAGES, ["eve"] * len(IMAGES), generator(0)).probabilities
    for answers, key in ((model(IMAGES, generator(0)), "answers"), (to_eve, "answers_to_eve")):
        torch.testing.assert_close(answers, torch.tensor(expected[key]), rtol=0.01, atol=1e-30)
    assert model.digest() == expected["digest"]


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_a_published_commitment_verifies_as_it_did(name, dataset):
    file, expected = STORED / f"{name}.safetensors", EXPECTED["models"][name]
    checks = {"commitment": expected["commitment"], "key_file": STORED / "key"}
    found = cloneward.verify(file, file, dataset, budget=200, **checks)
    assert found.probes_committed
    # Another processor rounds otherwise, and may then choose a few other probes.
    assert {test.of: test.z for test in found.tests} == pytest.approx(expected["z"], rel=0.05, abs=0.2)


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        ("audit/result.json", cloneward.Result),
        ("verification/verification.json", Verification),
        ("scan/scan.json", ScanResult),
    ],
)
def test_a_record_keeps_every_value(path, kind):
    text = (STORED / path).read_text()
    record = ScanResult.model_validate_json(text) if kind is ScanResult else kind.read(STORED / path)
    assert holds(record.model_dump(mode="json"), json.loads(text))


def test_an_audits_folder_gives_its_report_and_its_clones(dataset):
    result = cloneward.Result.read(STORED / "audit/result.json")
    assert "marked-decoy" in render_report(result) and len(result.runs) == 2
    for run in result.runs:
        named = cloneward.load(STORED / "audit" / run.clone_file)(dataset.test.pixels).argmax(1)
        assert (named == dataset.test.labels).float().mean() == pytest.approx(run.accuracy, abs=0.011)


def test_a_verification_names_its_client_and_keeps_what_was_paid_for(tmp_path):
    folder = shutil.copytree(STORED / "verification", tmp_path / "out")
    assert "the client “ann”" in render_verification(Verification.read(folder / "verification.json"))
    with closing(sqlite3.connect(folder / "work/ledger.sqlite")) as database:
        entries = database.execute("SELECT run, position, query FROM answers").fetchall()
    answers = [rows for entry in entries for rows in Ledger(folder / "work").lookup(entry).values()]
    assert sum(map(len, answers)) == images_sent(folder / "work") == 60


def test_a_server_goes_on_with_its_tokens_counts_and_alarms(tmp_path, monkeypatch):
    monkeypatch.setenv("CLONEWARD_TOKEN", "the owner's")
    state, clients = shutil.copytree(STORED / "state", tmp_path / "state"), tmp_path / "clients.json"
    shutil.copy(STORED / "clients.json", clients)
    with serving(cloneward.load(STORED / "marked-decoy.safetensors"), clients=clients, state=state) as server:
        headers = {"Authorization": f"Bearer {EXPECTED['tokens']['eve']}"}
        body = {"instances": IMAGES[:1].tolist()}
        assert server.post("/v1/models/model:predict", json=body, headers=headers).status_code == 200
        listed = server.get("/clients", headers={"Authorization": "Bearer the owner's"}).json()
    kept = {row["name"]: (row["images"], row["alarm_after"]) for row in listed}
    assert kept == {"ann": (68, 25), "eve": (61, 7)}
