import hashlib
import json
import shlex
from pathlib import Path

import fashion
import pytest
import torch
from loopback import serving
from toy import toy_dataset
from typer.main import get_command

import cloneward
from cloneward.cli.commands import app
from cloneward.errors import InputError
from cloneward.files import folder_digest
from cloneward.reporting.page import render_report
from cloneward.reporting.verification import render_verification, verification_summary
from cloneward.targets.local import WrappedTarget
from cloneward.verification.record import Verification

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"
DATA = fashion.sample().with_splits(
    {"train": fashion.sample().train[:800], "test": fashion.sample().test[:100]}
)


@pytest.fixture(scope="module")
def owner(tmp_path_factory):
    folder = tmp_path_factory.mktemp("owner")
    (folder / "key").write_text("a key for tests only")
    file = folder / "marked.safetensors"
    return file, cloneward.harden(fashion.model(), DATA, file, defense="watermark", key_file=folder / "key")


def test_an_audit_verifies_its_clones_and_so_does_verify_with_the_classes_in_another_order(owner, tmp_path):
    file, marked = owner
    options = {"attack": "augment", "known_images": 800, "budget": 1000, "answers": "probabilities"}
    result = cloneward.audit(file, DATA, tmp_path / "audit", workers=1, **options)
    soft, hard = result.runs
    assert soft.watermark.p_value < 1e-6 < hard.watermark.p_value and hard.treatment == "top-label"
    assert "would give strong evidence against 1 of" in render_report(result)
    assert "Which clones carry the watermark" in render_report(result)

    network = cloneward.load(tmp_path / "audit" / soft.clone_file).network()
    reverse = torch.nn.Linear(10, 10, bias=False)
    reverse.weight.data = torch.eye(10).flip(0)
    suspect = WrappedTarget.of_network(
        torch.nn.Sequential(network, reverse), "<b>rival</b>", fashion.SHAPE, 10
    )
    checks = {"key_file": file.with_name("key"), "commitment": str(marked.commitment).upper()}
    found = cloneward.verify(file, suspect, DATA, tmp_path / "out", budget=500, **checks)
    assert found.p_value < 1e-6 and found.classes == list(range(9, -1, -1)) and found.agreement > 0.6
    assert found.commitment == hashlib.sha256(file.read_bytes()).hexdigest() and found.probes_committed
    stored = json.loads((tmp_path / "out/verification.json").read_text())
    assert (stored["format"], stored["p_value"], stored["queries"]) == (1, found.p_value, 500)
    page = (tmp_path / "out/report.html").read_text()
    assert "strong evidence" in page and "<b>rival" not in page and "was not compared" not in page


def test_an_innocent_model_is_not_accused_and_not_cleared(owner):
    found = cloneward.verify(owner[1], fashion.model(), DATA, budget=100)
    assert found.p_value > 1e-3 and "does not clear" in " ".join(verification_summary(found))


def test_an_endpoint_is_sent_no_more_than_the_budget_and_is_paid_once(owner, tmp_path, monkeypatch):
    monkeypatch.setenv("CLONEWARD_OWNER_TOKEN", "mine")
    with serving(owner[1]) as server:
        url = f"{server.base_url}/v2/models/model"
        first, again = (cloneward.verify(owner[0], url, DATA, tmp_path, budget=120) for _ in range(2))
        metrics = server.get("/metrics", headers={"Authorization": "Bearer mine"}).text
    assert "cloneward_images_total 120.0" in metrics
    assert first.queries == 120 and first.p_value == again.p_value < 1e-6
    assert ["an earlier run" in " ".join(found.notes) for found in (first, again)] == [False, True]


def test_a_suspect_may_lack_a_class(owner):
    found = cloneward.verify(owner[0], lambda images: owner[1](images)[:, 1:].log(), DATA, budget=200)
    assert found.p_value < 1e-6 and found.classes == list(range(-1, 9))


def test_hardening_again_with_a_new_key_keeps_the_committed_file(tmp_path):
    file = tmp_path / "marked.safetensors"
    first, _ = (cloneward.harden(fashion.model(), DATA, file, defense="watermark") for _ in range(2))
    kept = tmp_path / "marked.replaced-1.safetensors"
    found = cloneward.verify(kept, kept, DATA, budget=100, commitment=str(first.commitment))
    assert found.suspect_sha256 == found.commitment


def test_the_page_says_what_was_not_checked(owner):
    other = DATA.with_splits({"test": fashion.sample().test[100:200]})
    page = render_verification(cloneward.verify(owner[0], owner[1], other, budget=100))
    assert "was not compared with a published one" in page and "does not name" in page


def test_clients_are_named_from_their_file_or_from_the_servers_state(owner, tmp_path):
    file, clients = owner[0], tmp_path / "clients.json"
    tokens = {name: cloneward.token(name, clients) for name in ("ann", "bob")}
    with (
        serving(owner[1], clients=clients, state=tmp_path, mark_clients=True) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("CLONEWARD_ENDPOINT_TOKEN", tokens["bob"])
        url = f"{server.base_url}/v2/models/model"
        for names in ({"clients": clients}, {"state": tmp_path}):
            assert cloneward.verify(file, url, DATA, budget=100, **names).client == "bob"
        unnamed = cloneward.verify(file, url, DATA, budget=100)
    assert unnamed.client is None and "were not looked for" in " ".join(verification_summary(unnamed))


def test_the_wrong_key_commitment_or_file_is_refused_before_any_query(owner, tmp_path):
    (tmp_path / "other").write_text("another key, long enough")
    for hardened, options, message in [
        (owner[0], {"key_file": tmp_path / "other"}, "was not made from the key"),
        (owner[0], {"key_file": tmp_path / "missing"}, "Cannot read the key file"),
        (owner[0], {"commitment": "0" * 64}, "not the file that this commitment"),
        (owner[0], {"commitment": "abc"}, "64 letters and digits"),
        (fashion.model(), {}, "has no watermark"),
        (FIXTURES / "decoy-1.safetensors", {}, "has no watermark"),
    ]:
        with pytest.raises(InputError, match=message):
            cloneward.verify(hardened, lambda images: pytest.fail("asked"), DATA, tmp_path / "out", **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other"]


def test_a_stored_mark_still_answers_and_verifies_as_it_did():
    file, stored = FIXTURES / "watermark-4.safetensors", Verification.read(FIXTURES / "verification-1.json")
    found = cloneward.verify(file, file, toy_dataset(), budget=stored.queries, commitment=stored.commitment)
    assert found.probes_committed and found.probes == stored.probes
    assert {test.of: test.z for test in found.tests} == pytest.approx(
        {test.of: test.z for test in stored.tests}, abs=1
    )
    assert "strong evidence" in render_verification(stored)


def test_a_folder_is_identified_by_the_digest_of_its_files(tmp_path):
    for name in ("config.json", "weights/part 1.bin", ".git/HEAD"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    names = ("config.json", "weights/part 1.bin")
    listing = "".join(f"{hashlib.sha256(name.encode()).hexdigest()}  {name}\n" for name in names)
    assert folder_digest(tmp_path) == hashlib.sha256(listing.encode()).hexdigest()


def test_an_old_commitments_report_says_what_it_cannot_rule_out():
    file = FIXTURES / "release-0.1.0/watermark.safetensors"
    said = verification_summary(cloneward.verify(file, file, toy_dataset(), budget=200))
    assert "if the owner's records are honest" in said[0] and "cannot rule out" in " ".join(said)


def test_the_command_that_repeats_a_test_has_only_flags_that_exist(owner):
    found = cloneward.verify(owner[0], owner[1], DATA, budget=100, trust=False, squash=False)
    words = shlex.split(found.command)
    parsed = get_command(app).commands["verify"].make_context("verify", words[2:]).params
    assert (parsed["budget"], parsed["data"]) == ("100", "DATA")
