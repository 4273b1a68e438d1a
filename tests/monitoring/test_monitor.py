import io
import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import fashion
import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats

import cloneward
from cloneward.attacks import Attacker
from cloneward.attacks.adaptive import DecoyCredit
from cloneward.errors import InputError
from cloneward.evaluation.measures import WatchedClient
from cloneward.monitoring.hardened import monitor_of
from cloneward.monitoring.prada import Prada, shapiro_wilk
from cloneward.monitoring.record import ScanResult
from cloneward.randomness import generator
from cloneward.reporting.page import render_report
from cloneward.reporting.scan import render_scan
from cloneward.reporting.summary import summary
from cloneward.storage.migrations import FORMATS
from cloneward.storage.weights import read_state, write_state
from cloneward.synthetic.styles import draw
from cloneward.transforms import corruptions
from cloneward_runtime.watch import Watch

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"
HONEST = fashion.sample().test.floats()
FOREIGN = draw(300, fashion.SHAPE, generator("foreign"))


def gated():
    return fashion.hardened(fashion.DECOY)


@cache
def monitor():
    return monitor_of(gated())


def watched(images):
    watch, pixels = Watch(monitor().gate), images.numpy()
    monitor().observe(watch, None, pixels, gated().outputs(pixels))
    return watch


def test_thieves_are_noticed_and_honest_clients_are_not():
    rng, labels = generator(0), fashion.sample().test.labels
    alone = watched(FOREIGN)
    assert alone.alarm.after <= 30 and "unlike the owner's" in alone.alarm.evidence and alone.bought == 0

    # The owner's training images are among those that the monitor compares with.
    for known in (HONEST[:100], fashion.sample().train[:100].floats()):
        edited = watched(corruptions.camera(corruptions.noise(known.repeat(4, 1, 1, 1), rng, 0.01), rng))
        assert edited.alarm.after <= 400 and "variations" in edited.alarm.evidence

    retries = torch.cat([HONEST[:50], FOREIGN[:1]]).repeat(10, 1, 1, 1)
    frames = corruptions.move(HONEST[:60].repeat_interleave(10, 0), rng)
    second_pass = torch.cat([HONEST[:100], corruptions.jpeg(HONEST[:100], rng, 90)])
    for images in (HONEST, retries, frames, second_pass, *(HONEST[labels == label] for label in range(10))):
        watch = watched(images)
        assert watch.alarm is None and watch.images == len(images)


def test_exposure_follows_a_clone_of_the_answers():
    few, many, one_class = HONEST[:5], HONEST[:500], HONEST[fashion.sample().test.labels == 1]
    assert watched(FOREIGN[:30]).exposure < 0.2 and watched(one_class).exposure < 0.3
    assert watched(few.repeat(100, 1, 1, 1)).exposure == watched(few).exposure < 0.5
    assert watched(many).exposure > 0.7


def test_a_file_with_no_sketches_is_watched_for_foreign_images_only():
    old = cloneward.load(FIXTURES / "decoy-1.safetensors")
    watch, pixels = Watch("old"), torch.rand(40, *old.shape, generator=generator(0)).numpy()
    monitor_of(old).observe(watch, None, pixels, old.outputs(pixels)._replace(rejected=np.ones(40, bool)))
    assert watch.alarm.after <= 30 and not monitor_of(old).notices_variations
    assert monitor_of(fashion.model()) is None and monitor().notices_variations


def test_another_strength_is_another_gate():
    stricter = gated().on(torch.device("cpu"))
    assert monitor_of(stricter).gate == monitor().gate
    stricter.guard.strength += 0.01
    assert monitor_of(stricter).gate != monitor().gate


@pytest.mark.parametrize("count", [101, 2000])
def test_shapiro_wilk_is_scipys(count):
    values = torch.rand(count, generator=generator(0)).double() ** 3
    assert shapiro_wilk(values) == pytest.approx(stats.shapiro(values.numpy()).statistic, abs=1e-6)


def test_prada_notices_small_steps_from_real_images_and_not_the_images_themselves():
    steps = torch.cat([HONEST[:150], corruptions.noise(HONEST[[0] * 150], generator(0), 0.01)])
    for images, noticed in ((HONEST[:300], False), (steps, True)):
        prada = Prada()
        prada.observe(images, torch.zeros(300, dtype=torch.long))
        assert (prada.alarm_after is not None) == noticed


def test_a_watched_run_goes_on_from_its_checkpoint(tmp_path):
    whole, resumed = WatchedClient(monitor()), WatchedClient(monitor())
    images = torch.cat([HONEST[:103], FOREIGN])
    for part in images.split(107):
        write_state(tmp_path / "state", resumed.state_dict())
        resumed = WatchedClient(monitor())
        resumed.load_state_dict(read_state(tmp_path / "state"))
        for client in (whole, resumed):
            client.serve(part, gated().answer(part))
    found = resumed.result(len(images))
    assert found == whole.result(len(images)) and 103 < found.noticed_after < 145 and 10 < found.accounts < 30


def test_a_run_gets_the_replies_that_the_engine_would_serve():
    images = torch.cat([HONEST[:60], FOREIGN[:60], HONEST[60:100], FOREIGN[60:70]])
    answers, watch = gated().answer(images), Watch(monitor().gate)
    is_true = monitor().observe(watch, None, images.numpy(), answers.outputs())
    served = WatchedClient(monitor()).serve(images, answers)
    assert np.array_equal(served.probabilities, answers.outputs().chosen(is_true))
    assert np.array_equal(served.flagged, ~is_true) and watch.bought >= 10 and watch.alarm


def test_the_thief_who_buys_credit_gets_true_answers_with_no_alarm():
    attack, client = DecoyCredit(effort=0.01), WatchedClient(monitor())
    oracle = fashion.RecordingOracle(gated(), 600, "probabilities", generator(0))
    attacker = Attacker(generator(0), "compact", fashion.sample().train[:100])
    list(attack.run(attack.start(oracle, attacker), oracle, attacker))
    served = client.serve(sent := torch.cat(oracle.sent), gated().answer(sent))
    assert client.result(600).bought > 50 and served.flagged.sum() < 15


def test_an_audit_says_when_each_attack_is_noticed():
    data = replace(fashion.sample(), test=fashion.sample().test[:50])
    options = {"budget": 200, "answers": "label", "defense_aware": False, "workers": 1}
    result = cloneward.audit(gated(), data, attack="noise:effort=0.1", **options)
    assert result.runs[0].detection.noticed_after <= 30 and result.runs[0].detection.accounts > 8
    assert "monitor noticed each attack" in " ".join(summary(result))
    assert "When the monitor notices each attack" in render_report(result)


def test_scan_reads_each_clients_folder_in_the_order_of_the_numbers(tmp_path):
    logged = {"<i>thief": torch.cat([HONEST[:30], FOREIGN[:40]]), r".CORP\honest": HONEST[:40]}
    for name, images in logged.items():
        (tmp_path / "logs" / name).mkdir(parents=True)
        for number, image in enumerate(images.mul(255).round().byte()):
            Image.fromarray(image[0].numpy()).save(stream := io.BytesIO(), "PNG")
            (tmp_path / "logs" / name / f"request-{number}").write_bytes(stream.getvalue())
    (tmp_path / "logs" / name / "broken.jpg").write_bytes(b"\xff\xd8\xff")
    (tmp_path / "logs/json").mkdir()
    (tmp_path / "logs/json/1").write_text("{}")
    thief, honest, _ = cloneward.scan(gated(), tmp_path / "logs", tmp_path / "out").clients
    assert "Another 1 could not be scanned" in (tmp_path / "out/report.html").read_text()
    assert (thief.name, thief.images, thief.alarm) == ("<i>thief", 70, True) and 50 < thief.alarm_after <= 70
    assert thief.evidence_files[-1] == f"request-{thief.alarm_after - 1}" and len(thief.evidence_files) > 20
    assert set(thief.evidence_files) <= {f"request-{number}" for number in range(30, 70)}
    assert thief.evidence_files[0] in (tmp_path / "out/report.html").read_text() and honest.exposure > 0.4
    assert (honest.name, honest.images, honest.unreadable, honest.alarm) == (name, 40, 1, False)
    assert json.loads((tmp_path / "out/scan.json").read_text())["format"] == FORMATS["scan"]
    assert "&lt;i&gt;thief" in (tmp_path / "out/report.html").read_text()
    for model, folder, message in [
        (gated(), "logs/json", "no client's folder"),
        (gated(), "nowhere", "is not a folder"),
        (fashion.model(), "logs", "decoy:mode=count"),
    ]:
        with pytest.raises(InputError, match=message):
            cloneward.scan(model, tmp_path / folder)


def test_scan_asks_for_the_hardened_file_in_place_of_its_export(tmp_path):
    with pytest.raises(InputError, match="the file that harden wrote"):
        cloneward.scan(FIXTURES / "runtime-1.onnx", tmp_path)


def test_scan_sees_files_that_start_with_a_dot_and_keeps_an_earlier_finding(tmp_path):
    for folder, images in (("first/eve", FOREIGN[:30]), ("second/ann", HONEST[:5])):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / ".DS_Store").write_text("x")
        for number, image in enumerate(images.mul(255).round().byte()):
            Image.fromarray(image[0].numpy()).save(tmp_path / folder / f".{number}.png")
    (eve,) = cloneward.scan(gated(), tmp_path / "first", tmp_path / "out").clients
    assert (eve.images, eve.unreadable, eve.alarm) == (30, 0, True)
    finding = (tmp_path / "out/scan.json").read_text()
    assert "scan.replaced-1.json" in cloneward.scan(gated(), tmp_path / "second", tmp_path / "out").notes[-1]
    assert (tmp_path / "out/scan.replaced-1.json").read_text() == finding


def test_scan_raises_the_pooled_alarm_and_accuses_no_small_account(tmp_path):
    for number, image in enumerate(FOREIGN[:200].mul(255).round().byte()):
        (tmp_path / str(number // 5)).mkdir(exist_ok=True)
        Image.fromarray(image[0].numpy()).save(tmp_path / str(number // 5) / f"{number}.png")
    scanned = cloneward.scan(gated(), tmp_path)
    assert "new accounts" in scanned.pooled_alarm and not any(client.alarm for client in scanned.clients)
    assert "raised the pooled alarm" in render_scan(scanned)


@pytest.mark.parametrize("name", ["scan-1.json", "scan-2.json"])
def test_a_stored_scan_opens(name):
    assert "1 of 2 clients raised" in render_scan(
        ScanResult.model_validate_json((FIXTURES / name).read_text())
    )
