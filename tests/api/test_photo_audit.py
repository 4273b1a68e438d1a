import shutil
import threading

import pytest
import torch
from loopback import serving
from photos import SHAPE, colour_data, colour_model, save_backbone, tinted

import cloneward
from cloneward.attacks import head
from cloneward.defenses import Owner
from cloneward.defenses.decoy.defense import Decoy
from cloneward.defenses.hardened import Hardened
from cloneward.evaluation import priors
from cloneward.models.backbones import BackboneSpec, Embedder
from cloneward.randomness import generator

pytestmark = pytest.mark.slow

QUICK = {"device": "cpu", "budget": 60, "known_images": 6, "workers": 1}
SUITE = ["mega", "scenes", "collage", "remix", "field"]


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return save_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture
def defaults(monkeypatch, backbone):
    monkeypatch.setattr(priors, "DEFAULT_BACKBONES", names := {backbone: None})
    return names


def audit(out=None, model=None, **options):
    return cloneward.audit(model or colour_model(), colour_data(), out, **QUICK | options)


def plan(model=None, **options):
    return audit(None, model, dry_run=True, **{"budget": None} | options).settings


def test_the_standard_audit_of_a_photo_model(defaults, backbone, tmp_path, monkeypatch):
    embedded, tasks, embed = [], set(), BackboneSpec.features
    monkeypatch.setattr(BackboneSpec, "features", lambda *given: embedded.extend(given[1]) or embed(*given))
    result = audit(
        tmp_path, pool=tinted(12, 2), price="2.50 EUR", progress=lambda task, done: tasks.add(task)
    )

    assert [run.attack for run in result.runs] == [name for name in SUITE for _ in range(2)]
    assert all(run.prior == "pretrained" and run.backbones == [backbone] for run in result.runs)
    assert all(run.accuracy > 0.8 for run in result.runs if run.answers == "probabilities")
    assert result.runs[6].no_query_accuracy > result.data.guessing == 1 / 3
    assert (result.settings["price"], result.settings["currency"]) == (2.5, "EUR")
    assert {"Loading backbones", "Scoring your model", "Attacking"} <= tasks
    # Six runs send 180 distinct images and are scored on 60. The rest is padding and the plan's timing.
    assert 240 <= len(embedded) < 300

    run = result.runs[0]
    clone, test = cloneward.load(tmp_path / run.clone_file), colour_data().test
    assert (clone(test.floats()).argmax(1) == test.labels).float().mean() == pytest.approx(run.accuracy)
    assert (tmp_path / run.clone_file).stat().st_size < 10_000
    # A price changes no clone, so the work is kept.
    assert audit(tmp_path, pool=tinted(12, 2), price=1).runs == result.runs


def test_a_shared_cache_changes_no_score(backbone, tmp_path):
    def curves(**options):
        return [run.curve for run in audit(backbone=backbone, known_images=0, **options).runs]

    assert curves() == curves(cache=tmp_path, workers=2) == curves(cache=tmp_path)


def test_an_interruption_stops_the_threads_and_loses_nothing(backbone, tmp_path):
    def interrupt(task, done):
        if task == "Attacking" and done > 0.5:
            raise KeyboardInterrupt

    options, threads = {"backbone": backbone, "workers": 2}, threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        audit(tmp_path, progress=interrupt, **options)
    assert threading.active_count() == threads
    assert [run.curve for run in audit(tmp_path, **options).runs] == [
        run.curve for run in audit(**options).runs
    ]


class Altered(torch.nn.Module):
    """Its weights and layers, and so its digest, stay the same whatever it does."""

    def __init__(self, sign=1, noise=0):
        super().__init__()
        self.network, self.sign, self.noise = colour_model().network(), sign, noise

    def forward(self, images):
        return self.sign * self.network(images) + self.noise * torch.randn(len(images), 3)


def fidelities(model, **options):
    options |= {"known_images": 0, "pixel_range": (0, 1), "input_shape": SHAPE}
    return [point.fidelity for run in audit(None, model, **options).runs for point in run.curve]


def test_a_cache_never_serves_another_models_answers(backbone, tmp_path):
    fidelities(Altered(sign=-1), backbone=backbone, cache=tmp_path)
    assert fidelities(Altered(), backbone=backbone, cache=tmp_path) == fidelities(
        Altered(), backbone=backbone
    )


def test_a_model_that_answers_at_random_stays_off_threads(backbone, monkeypatch):
    threaded = []
    monkeypatch.setattr("cloneward.execution.jobs._threads", lambda *given: threaded.append(given))
    assert fidelities(Altered(noise=1), backbone=backbone) and not threaded


def test_an_endpoint_is_audited_on_threads_as_its_model_is(backbone):
    options = {"backbone": backbone, "known_images": 0, "workers": 2}
    with serving(colour_model()) as client:
        remote = audit(None, f"{client.base_url}/v2/models/model", **options)
    assert [run.curve for run in remote.runs] == [run.curve for run in audit(**options).runs]


def test_a_base_that_the_hub_cannot_have_does_not_spoil_the_audit(defaults):
    model = colour_model()
    model.base = "hf:runs/exp--1"
    planned = audit(None, model, dry_run=True)
    assert [check.id for check in planned.checks] == ["base-not-found", "few-evaluation-images"]
    assert "base is unknown" in planned.base.sentence and "thieves have that" not in planned.base.sentence


def test_which_thieves_run(defaults, backbone, target, dataset):
    assert plan()["attack"] == ["mega", "scenes", "remix", "field"] and plan()["budget"] == 1500
    assert plan(backbone="none")["attack"] == ["procedural", "disguide", "augment", "field"]
    assert plan(backbone=["none", backbone])["planned_runs"] == 16
    assert (plan(attack="noise")["backbone"], plan(attack="noise")["budget"]) == ([], 10_000)
    assert plan(attack="noise", backbone=backbone)["backbone"] == [backbone]
    small = cloneward.audit(target, dataset, dry_run=True).settings
    assert (small["attack"][0], small["backbone"], small["budget"]) == ("procedural", [], 10_000)
    assert plan(budget=100_000)["planned_seconds"] > 20 * plan(budget=1000)["planned_seconds"] > 0


def test_the_models_own_base_joins_the_defaults(defaults, backbone, tmp_path):
    model = colour_model()
    model.base = save_backbone(tmp_path, "vit")
    assert plan(model)["backbone"] == [model.base, backbone]


def test_without_its_backbones_the_audit_says_that_it_is_too_low(defaults, tmp_path):
    defaults.clear()
    defaults[str(tmp_path / "unreachable")] = None
    options = {"attack": "scenes:effort=0.05", "answers": "label", "budget": 8}
    with pytest.raises(cloneward.IncompleteError, match="inconclusive"):
        audit(tmp_path / "out", fail_above=1, **options)
    result = cloneward.Result.read(tmp_path / "out" / "result.json")
    assert result.runs[0].prior == "scratch"
    assert any(check.id == "backbones-missing" and "too low" in check.message for check in result.checks)
    assert "no-pretrained-thief" in [check.id for check in audit(backbone="none", **options).checks]
    with pytest.raises(cloneward.InputError, match="neither a folder"):
        audit(backbone=tmp_path / "unreachable")


def test_a_head_has_gradients_and_faces_a_defense(backbone):
    hardened = cloneward.harden(colour_model(), colour_data(), defense="top-k:k=2")
    options = {"attack": "mega", "evaluation_images": 6, "treatment": "none", "answers": "probabilities"}
    (run,) = audit(None, hardened, backbone=backbone, transfer=True, transfer_epsilon=0.3, **options).runs
    assert max(test.success - test.noise_success for test in run.transfer) > 0.3


@pytest.mark.parametrize("kind", ["resnet", "vit"])
def test_features_do_not_depend_on_their_batch(kind, tmp_path):
    embedder = Embedder((BackboneSpec.choose(save_backbone(tmp_path, kind), SHAPE),))
    images = tinted(7, 0).floats()
    features = embedder(images)
    assert features.shape == (7, sum(embedder.widths)) and len(embedder.widths) > 2
    assert features.equal(torch.cat([embedder(image[None]) for image in images]))


def test_a_clone_refuses_other_weights_under_its_backbones_name(backbone, tmp_path):
    spec = BackboneSpec.choose(shutil.copytree(backbone, tmp_path / "copy").as_posix(), SHAPE)
    other = BackboneSpec(save_backbone(tmp_path / "other", seed=1), spec.side, spec.digest, spec.widths)
    with pytest.raises(cloneward.InputError, match="not those"):
        Embedder((other,))(tinted(1, 0).floats())


@pytest.mark.parametrize("price", ["-1", "1,50", "free", "nan", "2k", "$1 EUR"])
def test_an_unclear_price_is_refused(price):
    with pytest.raises(cloneward.InputError, match="price"):
        audit(price=price)


@pytest.mark.parametrize(("strength", "steers"), [(0.5, False), (0, True)])
def test_a_treated_thief_steers_only_if_the_gate_gives_it_true_answers(
    strength, steers, backbone, monkeypatch
):
    steered = []
    monkeypatch.setattr(head, "steer", lambda images, *how: steered.append(len(images)) or images)
    owner = Owner(colour_data().train, generator(0), b"key")
    hardened = Hardened.fit(colour_model(), Decoy(gate="features", steps=20, strength=strength), owner)
    options = {"attack": "mega", "answers": "probabilities", "treatment": "robust", "defense_aware": False}
    (run,) = audit(None, hardened, backbone=backbone, **options).runs
    assert (bool(steered), run.rejected_queries == 0) == (steers, steers)


def test_a_base_that_is_named_as_a_backbone_is_not_held_to_a_default_side(defaults, backbone, monkeypatch):
    defaults[backbone], sides, choose = 32, [], BackboneSpec.choose
    monkeypatch.setattr(BackboneSpec, "choose", lambda *given: sides.append(given[2]) or choose(*given))
    for base in (None, backbone):
        plan(colour_model().changed(base=base), backbone=backbone, attack="scenes")
    assert sides == [32, None]
