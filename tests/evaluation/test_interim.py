import pytest
from loopback import serving
from photos import colour_data, colour_model, save_backbone

import cloneward
from cloneward.evaluation import audit

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    backbone = save_backbone(tmp_path_factory.mktemp("backbone"))
    return {"backbone": backbone, "attack": ["scenes", "remix"], "budget": 70, "known_images": 6}


@pytest.fixture(autouse=True)
def _pausing_at_once(monkeypatch):
    monkeypatch.setattr(audit, "_LONG_SECONDS", 0)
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
    monkeypatch.setattr("cloneward.evaluation.measures.DEFAULT_PROBES", 20)
    hardened, shown = cloneward.harden(colour_model(), colour_data(), defense="watermark"), []
    one = options | {"attack": "scenes", "answers": "probabilities", "treatment": "none", "budget": 20}
    (run,) = cloneward.audit(hardened, colour_data(), interim=shown.append, **one).runs
    assert shown and run.watermark and run.clone_file is None
