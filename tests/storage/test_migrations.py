"""Files of earlier versions are upgraded as they are read. test_stored.py opens the releases' own."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch
from mock_endpoint import V2_PATH, images_in, mock_endpoint, v2_logits, v2_pages

import cloneward
from cloneward.defenses import DEFENSES
from cloneward.storage.migrations import upgrade_guard_state
from cloneward.targets.endpoint.ledger import Ledger

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"
AUDIT = {"attack": "noise:effort=0.1", "clone": "lenet5-fifth", "budget": 200, "answers": "probabilities"}


@pytest.mark.parametrize(
    ("choice", "now", "released"),
    [
        ("misinformation", "misinformer.", "liar."),
        ("meco", "generator.", "perturber."),
        ("edm:meco=true", "generator.", "perturber."),
        ("edm", "router.", "chooser."),
    ],
)
def test_a_guard_loads_the_released_keys(choice, now, released, target):
    guard = DEFENSES.create(choice).build(target)
    saved = {key.replace(now, released): value + 1 for key, value in guard.state_dict().items()}
    assert saved.keys() != guard.state_dict().keys()
    guard.load_state_dict(upgrade_guard_state(saved))
    assert all(map(torch.equal, guard.state_dict().values(), saved.values()))


def test_the_same_audit_runs_again_in_an_older_folder_and_loses_nothing(dataset, tmp_path):
    release = FIXTURES / "release-0.1.0"
    folder = shutil.copytree(release / "audit", tmp_path / "audit")
    model, before = release / "marked-decoy.safetensors", (folder / "result.json").read_bytes()
    with pytest.raises(cloneward.InputError, match=r"other settings \(budget\)"):
        cloneward.audit(model, dataset, folder, defense_aware=False, workers=1, **AUDIT | {"budget": 100})
    result = cloneward.audit(model, dataset, folder, defense_aware=False, workers=1, **AUDIT)
    assert any("cloneward 0.1.0 began the work" in note for note in result.notes)
    assert (folder / "result.replaced-1.json").read_bytes() == before
    assert all((folder / run["clone_file"]).exists() for run in json.loads(before)["runs"])


def test_an_older_ledger_answers_a_run_with_a_new_id(tmp_path):
    shutil.copy(FIXTURES / "ledger-1.sqlite", tmp_path / "ledger.sqlite")
    with closing(sqlite3.connect(tmp_path / "ledger.sqlite")) as database, database:
        database.execute("UPDATE answers SET run = 'noise-none-label-0-0123456789'")
        position, query = database.execute("SELECT position, query FROM answers").fetchone()
    ledger, renamed = Ledger(tmp_path), ("noise-none-label-0-abcdef0123", position, query)
    assert ledger.lookup(renamed) is None
    ledger.upgrade()
    assert ledger.lookup(renamed) and ledger.lookup((*renamed[:2], "another")) is None


def test_an_older_audit_of_an_endpoint_does_not_pay_for_its_queries_again(target, dataset, tmp_path):
    with mock_endpoint(v2_logits(target), v2_pages()) as server:
        first = cloneward.audit(server.url + V2_PATH, dataset, tmp_path, workers=1, **AUDIT)
        manifest = tmp_path / "cloneward.json"
        manifest.write_text(manifest.read_text().replace(cloneward.__version__, "0.1.0"))
        with closing(sqlite3.connect(tmp_path / "work/ledger.sqlite")) as database, database:
            database.execute("UPDATE answers SET run = replace(run, ?, 'old-0123456789')", [first.runs[0].id])
        server.posts.clear()
        again = cloneward.audit(server.url + V2_PATH, dataset, tmp_path, workers=1, **AUDIT)
    assert again.runs[0].accuracy == first.runs[0].accuracy
    assert images_in(server.posts) < 100  # only the checks for a changed model
