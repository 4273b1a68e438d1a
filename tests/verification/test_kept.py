"""verify with a server's kept evidence, over a model's life."""

import copy
import json
import shlex
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import fashion
import numpy as np
import pytest
import torch
from mock_endpoint import V2_PATH, images_in, mock_endpoint, v2_images, v2_pages, v2_tensor
from programs import PASSWORD

import cloneward
from cloneward.errors import InputError
from cloneward.randomness import generator
from cloneward.reporting.verification import verification_summary
from cloneward.targets.local import WrappedTarget
from cloneward.verification.record import STRONG
from cloneward_runtime.state import State
from cloneward_runtime.ties import Evidence

pytestmark = pytest.mark.slow

SAMPLE = fashion.sample()
DATA = SAMPLE.with_splits({"train": SAMPLE.train[:800], "test": SAMPLE.test[:400]})
STOLEN, HONEST = SAMPLE.train[800:2800], SAMPLE.train[2800:3600]
NAMES = tuple(map(str, range(10)))
AS_IS = {"pixel_range": (0, 1), "budget": 200}


def harden(model, file, data=DATA, **options):
    key = file.parent.parent / "key"
    key.write_text("a key for tests only")
    return cloneward.harden(
        model, data, file, defense="watermark", key_file=key, max_accuracy_drop=2, **options
    )


def send(hardened, place, client, images):
    """Return the replies of a server that keeps evidence."""
    pixels = images.pixels.numpy()
    with closing(State(place)) as state:
        evidence, outputs = (
            Evidence(state, hardened.ties, NAMES[: hardened.classes]),
            hardened.outputs(pixels),
        )
        with state.transaction([client]) as held:
            held[client].images += len(pixels)
            return torch.from_numpy(evidence.break_ties(client, pixels, outputs, np.ones(len(pixels), bool)))


def trained_on(images, labels):
    """A kernel machine, which shows only labels."""
    rows = images.floats().flatten(1)

    def kernel(pixels):
        return (-torch.cdist(pixels.flatten(1), rows) / 4).exp()

    weights = torch.linalg.solve(kernel(rows) + 0.01 * torch.eye(len(rows)), torch.eye(10)[labels])
    return lambda pixels: (kernel(pixels) @ weights).argmax(1)


@pytest.fixture(scope="module")
def life(tmp_path_factory):
    """Two accounts steal from the January release. The model is then retrained."""
    folder = tmp_path_factory.mktemp("life")
    january, state = harden(fashion.model(), folder / "releases/january.safetensors"), folder / "state"
    send(january, state, "honest-customer", HONEST)
    replies = [send(january, state, f"thief-{half}", STOLEN[half::2]) for half in (0, 1)]
    stolen = torch.stack(replies, 1).flatten(0, 1)

    network = copy.deepcopy(fashion.model().network())
    for weights in network.parameters():
        weights.data *= 1 + 0.1 * torch.randn(weights.shape, generator=generator(0))
    retrained = WrappedTarget.of_network(network, "compact", fashion.SHAPE, 10)
    harden(retrained, folder / "releases/february.safetensors")
    return folder, january, trained_on(STOLEN, stolen.argmax(1))


def test_labels_from_200_queries_name_the_thiefs_accounts_and_the_release_even_after_retraining(
    life, tmp_path
):
    (folder, january, clone), asked = life, []

    def suspect(images):
        asked.append(len(images))
        return clone(images).where(clone(images) > 1, 1 - clone(images))  # two classes change places

    file = folder / "releases/february.safetensors"
    found = cloneward.verify(file, suspect, out=tmp_path, state=folder / "state", **AS_IS)
    assert found.p_value < STRONG and found.queries <= 200 and found.forwards is False
    assert sorted(found.accounts) == ["thief-0", "thief-1"] and found.answers == "label"
    assert [release.commitment for release in found.releases if release.copied] == [str(january.commitment)]
    assert found.suspect_sha256_of == "answers" and found.classes[:3] == [1, 0, 2]
    assert json.loads((tmp_path / "verification.json").read_text())["accounts"] == found.accounts
    assert not any("honest-customer" in path.read_text() for path in tmp_path.glob("*.*"))
    assert (
        "was trained on" in (said := " ".join(verification_summary(found))) and "records are honest" in said
    )
    assert "Only a seal" in said and "The mark was tested" not in said


def test_a_model_of_the_same_images_with_true_labels_is_not_accused(life):
    innocent = trained_on(STOLEN, STOLEN.labels)
    found = cloneward.verify(life[0] / "releases", innocent, state=life[0] / "state", **AS_IS)
    assert found.p_value > 0.01 and found.accounts == [] and not any(each.copied for each in found.releases)


def test_an_endpoint_gets_no_more_than_the_budget_and_the_report_says_how_to_repeat_the_test(life, tmp_path):
    folder, january, clone = life

    def predict(body):
        return {"outputs": [v2_tensor("y", "FP32", torch.eye(10)[clone(v2_images(body).float())])]}

    file, given = folder / "releases/january.safetensors", {"state": folder / "state", **AS_IS}
    with mock_endpoint(predict, v2_pages(("FP32", [-1, 1, 14, 14]), ("FP32", [-1, 10]))) as server:
        found = cloneward.verify(file, server.url + V2_PATH, out=tmp_path, **given)
        checks = {"seal": found.seal, "commitment": found.commitment}
        again = cloneward.verify(file, server.url + V2_PATH, out=tmp_path, **given, **checks)
    assert images_in(server.posts) == found.queries <= 200 and found.p_value == again.p_value < STRONG
    assert found.suspect_sha256 == again.suspect_sha256 and again.seal_checked
    assert shlex.split(found.command)[2:] == [
        *("january.safetensors", "SUSPECT", "--out", "DIR", "--budget", "200", "--state", "STATE"),
        *("--seal", found.seal, "--commitment", str(january.commitment), "--pixel-range", "0", "1"),
    ]


@pytest.mark.parametrize("shown", ["labels", "scores"])
def test_a_reseller_is_told_from_a_clone_and_no_customer_is_named(life, tmp_path, shown):
    (folder, january, _), live = life, shutil.copytree(life[0] / "state", tmp_path / "live")

    def reseller(images):
        replies = send(january, live, "reseller", fashion.Images(images.mul(255).round().byte()))
        return replies.argmax(1) if shown == "labels" else replies

    found = cloneward.verify(folder / "releases", reseller, state=folder / "state", classes=10, **AS_IS)
    assert found.p_value < STRONG and found.forwards and found.accounts == []
    assert "passes requests on" in verification_summary(found)[0]


def test_the_mark_of_an_earlier_release_is_found_beside_ties_that_say_nothing(life, tmp_path):
    folder, january, _ = life
    clone = fashion.steal("knockoff", 1500, january, images=1500).clone
    send(january, tmp_path / "state", "honest-customer", HONEST)
    found = cloneward.verify(folder / "releases", clone, DATA, state=tmp_path / "state", **AS_IS)
    assert found.p_value < STRONG and found.tests[0].binds_owner and found.forwards is False
    assert [each.name for each in found.releases if each.copied] == [found.model] == ["january.safetensors"]

    # harden sets the older file aside under this name.
    shutil.copy(folder / "releases/january.safetensors", tmp_path / "model.replaced-1.safetensors")
    newest = shutil.copy(folder / "releases/february.safetensors", tmp_path / "model.safetensors")
    assert cloneward.verify(newest, clone, DATA, **AS_IS).model == "model.replaced-1.safetensors"


def test_a_state_that_was_edited_or_filled_with_many_true_labels_gives_no_finding(life, tmp_path):
    folder, january, _ = life
    file, innocent = folder / "releases/january.safetensors", trained_on(STOLEN, STOLEN.labels)
    edited = shutil.copytree(folder / "state", tmp_path / "edited")
    with closing(sqlite3.connect(edited / "clients.sqlite")) as database, database:
        database.execute("DELETE FROM cloneward_evidence WHERE rowid % 3 = 0")
    with pytest.raises(InputError, match="edited"):
        cloneward.verify(file, innocent, state=edited, **AS_IS)

    january = january.changed(ties=replace(january.ties, width=3.0))
    served = send(january, tmp_path / "trial", "anyone", SAMPLE.train).argmax(1)
    send(january, tmp_path / "filled", "victim", SAMPLE.train[served == SAMPLE.train.labels])
    for data in (DATA, None):
        found = cloneward.verify(file, innocent, data, state=tmp_path / "filled", **AS_IS)
        ties = next(test for test in found.tests if test.of == "tie-breaks")
        assert ties.z > 5 and ties.is_void and found.p_value > STRONG and found.accounts == []


def test_void_ties_name_nobody_even_if_the_mark_is_found(life, tmp_path, monkeypatch):
    monkeypatch.setattr("cloneward.verification.ties.chances_of_sense", lambda *given: [0.001])
    monkeypatch.setattr("cloneward.verification.procedure._forwards", lambda *given: False)
    folder, january, clone = life

    def suspect(images):
        return january(images).log() + 3 * torch.eye(10)[clone(images)]

    file = folder / "releases/january.safetensors"
    found = cloneward.verify(file, suspect, DATA, state=folder / "state", **AS_IS)
    assert found.p_value < STRONG and found.tests[-1].z > 5 and found.accounts == []


def test_a_state_in_postgresql_is_read_and_its_password_is_not_shown(life, database, tmp_path):
    (folder, january, clone), place = life, database.new_state()
    send(january, place, "thief", STOLEN)
    found = cloneward.verify(folder / "releases", clone, out=tmp_path, state=place, **AS_IS)
    assert found.p_value < STRONG and found.accounts == ["thief"]
    assert not any(PASSWORD in path.read_text() for path in tmp_path.glob("*.*"))


def test_ties_at_a_threshold_expose_a_clone_whose_two_classes_are_reversed(tmp_path):
    splits = {name: part.with_labels((part.labels == 6).long()) for name, part in DATA.splits.items()}
    network = fashion.model().network().requires_grad_(False)

    class Detector(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, images):
            return self.network(images).softmax(1)[:, 6:7].logit(1e-6)

    (tmp_path / "releases").mkdir()
    file = tmp_path / "releases/detector.safetensors"
    hardened = harden(Detector().eval(), file, DATA.with_splits(splits), threshold=0.3, pixel_range=(0, 1))
    hardened.ties = replace(hardened.ties, width=max(hardened.ties.width, 0.3))
    clone = trained_on(STOLEN, (send(hardened, tmp_path / "state", "thief", STOLEN)[:, 1] > 0.3).long())
    found = cloneward.verify(file, lambda images: 1 - clone(images), state=tmp_path / "state", **AS_IS)
    assert found.p_value < STRONG and found.classes == [1, 0] and found.accounts == ["thief"]


def test_what_is_missing_is_named_before_any_query(life, tmp_path):
    State(tmp_path).close()
    file = life[0] / "releases/january.safetensors"
    for hardened, options, message in [
        (file, {}, "the --data that harden had"),
        (file, {"state": tmp_path}, "has no kept evidence"),
        (file, {"state": life[0] / "state", "seal": "0" * 64}, "does not have this seal"),
        (tmp_path, {}, "no hardened model"),
    ]:
        with pytest.raises(InputError, match=message):
            cloneward.verify(hardened, lambda images: pytest.fail("asked"), **options)
