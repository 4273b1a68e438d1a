"""What `harden` and `audit` say about the images that a gate lets through."""

import copy

import pytest
import torch
from photos import colour_data, colour_model, save_backbone, tinted
from toy import SHAPE, toy_images

import cloneward
from cloneward.cli.hardening import hardening_summary
from cloneward.data.images import Images
from cloneward.errors import IncompleteError, InputError
from cloneward.randomness import generator
from cloneward.synthetic.unseen import UNSEEN_FAMILIES
from cloneward_runtime.shape import ImageShape

pytestmark = pytest.mark.slow

DECOY = {"defense": "decoy:gate=features,steps=60", "max_accuracy_drop": 2}
QUICK = {"attack": "knockoff:effort=0.05", "budget": 100, "workers": 1, "clone": "lenet5-fifth"}


def static(seed):
    return Images((255 * torch.rand(80, *SHAPE, generator=generator(seed))).byte())


def said(hardened, photos=False):
    shown = copy.copy(hardened)
    shown.shape = ImageShape(3, 224, 224) if photos else hardened.shape
    return "\n".join(hardening_summary(shown))


@pytest.fixture(scope="module")
def hardened(target, dataset):
    return cloneward.harden(target, dataset, pool=static(0), **DECOY)


def test_harden_tests_the_gate_on_a_part_of_the_pool_that_it_did_not_learn(hardened):
    passed = hardened.after.foreign_passed
    assert [name.removesuffix(" (learnt)") for name in passed] == ["pool", *UNSEEN_FAMILIES] and (
        passed["pool"].count,
        passed["pool"].total,
    ) == (
        0,
        20,
    )
    assert hardened.guard.has_seen(static(0)[:60]) and not hardened.guard.has_seen(static(0)[60:])
    assert "the pool's held-back images" in said(hardened) and "the model's own features" in said(hardened)
    assert "no unrelated photos were tried" not in said(hardened, photos=True)


def test_a_gate_that_leaks_says_so(target, dataset):
    leaky = cloneward.harden(target, dataset, pool=toy_images(80, seed=5), **DECOY)
    assert leaky.after.foreign_passed["pool"].count > 15
    assert "of the pool's held-back images pass the gate and get true answers" in said(leaky)


def test_with_no_pool_it_says_that_photos_were_not_tried(target, dataset):
    assert "no unrelated photos were tried" in said(cloneward.harden(target, dataset, **DECOY), photos=True)


def test_a_tiny_pool_is_refused_and_an_unused_one_noted(target, dataset):
    with pytest.raises(InputError, match="has 5 images"):
        cloneward.harden(target, dataset, pool=static(0)[:5])
    assert (
        "top-k learns nothing from --pool."
        in cloneward.harden(target, dataset, defense="top-k", pool=static(0)).notes
    )


def test_an_audit_with_the_gates_own_pool_cannot_pass(hardened, dataset):
    options = QUICK | {"defense_aware": False, "answers": "probabilities", "treatment": "none"}
    fair = cloneward.audit(hardened, dataset, pool=static(1), **options)
    assert "defense-saw-pool" not in {check.id for check in fair.checks}
    with pytest.raises(IncompleteError, match="defense-saw-pool"):
        cloneward.audit(hardened, dataset, pool=static(0), fail_above=0.99, **options)


def test_recovery_is_refused_for_a_defense_that_needs_the_images(target, dataset):
    poisoned = cloneward.harden(target, dataset, defense="misinformation:steps=2,strength=0.1")
    with pytest.raises(InputError, match="misinformation needs the images"):
        cloneward.audit(poisoned, dataset, pool=static(0), treatment="bayes", **QUICK)


def test_the_audit_of_a_photo_model_adds_thieves_with_backbones_who_know_the_gate(tmp_path):
    data, backbone = colour_data(), save_backbone(tmp_path / "backbone")
    hardened = cloneward.harden(colour_model(), data, defense="decoy:gate=features,steps=20,strength=0.02")
    options = {"attack": "collage", "budget": 40, "answers": "probabilities", "known_images": 6, "workers": 1}
    result = cloneward.audit(hardened, data, pool=tinted(20, 2), backbone=backbone, **options)
    assert {(run.attack, run.treatment) for run in result.runs} == {
        *(("collage", treatment) for treatment in ("none", "top-label", "robust", "bayes", "ddae")),
        ("decoy-search", "none"),
        ("decoy-search", "robust"),
        ("decoy-hide", "none"),
        ("decoy-credit", "none"),
    }
    assert [run.attack for run in result.bounds] == ["collage", "decoy-search"]
    assert all(run.backbones and run.status != "failed" for run in result.runs)
