import subprocess
import sys

import pytest
from loopback import serving
from photos import colour_data, colour_model, save_backbone

import cloneward
from cloneward.evaluation import audit, driver

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    backbone = save_backbone(tmp_path_factory.mktemp("backbone"))
    return {"backbone": backbone, "attack": ["scenes", "remix"], "budget": 70, "known_images": 6}


@pytest.fixture(autouse=True)
def _pausing_at_once(monkeypatch):
    monkeypatch.setattr(driver, "_LONG_SECONDS", 0)
    monkeypatch.setattr(audit, "_FIRST_SECONDS", 0)


def curves(result):
    return [(run.id, run.curve, run.watermark) for run in result.runs]


def test_every_thief_is_shown_early_and_ends_as_it_would_have(options):
    shown = []
    result = cloneward.audit(colour_model(), colour_data(), interim=shown.append, **options)
    assert [run.knowledge for run in shown[0].runs] == ["no-data", "few-images"]
    assert all(run.queries < 70 and run.accuracy > 0.5 for run in shown[0].runs)
    assert shown[0].runs[1].no_query_accuracy and len(shown) > 1
    assert max(run.queries for run in shown[1].runs) == 70
    assert curves(result) == curves(cloneward.audit(colour_model(), colour_data(), **options))


def test_a_first_verdict_costs_an_endpoint_no_query(options):
    def images_sent(**more):
        model, sent = colour_model(), []
        answer = model.answer
        counting = model.changed(answer=lambda images, rng=None: sent.extend(images) or answer(images, rng))
        with serving(counting) as client:
            cloneward.audit(f"{client.base_url}/v2/models/model", colour_data(), **options, **more)
        return len(sent)

    shown = []
    assert images_sent(interim=shown.append) == images_sent() > 280 and shown


def test_a_hardened_model_is_shown_early_and_its_mark_is_still_looked_for(options, monkeypatch):
    monkeypatch.setattr("cloneward.evaluation.metrics.evidence.DEFAULT_PROBES", 20)
    hardened, shown = cloneward.harden(colour_model(), colour_data(), defense="watermark"), []
    one = options | {"attack": "scenes", "answers": "probabilities", "treatment": "none", "budget": 20}
    (run,) = cloneward.audit(hardened, colour_data(), interim=shown.append, **one).runs
    assert shown and run.watermark and run.clone_file is None


GROWTH = """
import resource, torch
from cloneward.data.images import Images
images = Images(torch.zeros(1, 3, 224, 224, dtype=torch.uint8).expand(4000, -1, -1, -1))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
kept = [((batch - 0.5) / 0.2).mean((2, 3)) for batch in images.batches()]
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="The fault is glibc's.")
def test_a_loop_over_photos_does_not_grow_with_their_number():
    kilobytes = int(subprocess.run([sys.executable, "-c", GROWTH], capture_output=True, check=True).stdout)
    assert kilobytes < 300_000
