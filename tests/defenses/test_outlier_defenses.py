"""EDM and Adaptive Misinformation, which both treat generated images differently from real ones."""

import copy
import math

import pytest
import torch

from cloneward.data.images import Images
from cloneward.defenses import DEFENSES, Owner
from cloneward.defenses.common.training import outliers
from cloneward.defenses.edm import HashRouter, coherence
from cloneward.defenses.hardened import Hardened
from cloneward.defenses.misinformation import reverse_cross_entropy
from cloneward.errors import InputError
from cloneward.randomness import generator

pytestmark = pytest.mark.slow


def fit(target, dataset, choice):
    return Hardened.fit(target, DEFENSES.create(choice), Owner(dataset.train, generator(0), b"key"))


def agreement(first, second):
    return (first.argmax(1) == second.argmax(1)).float().mean()


@pytest.fixture(scope="module")
def strange(target):
    return outliers(target, 500, generator("strange"))


@pytest.fixture(scope="module")
def edm(target, dataset):
    return fit(target, dataset, "edm:members=3,diversity=1,steps=60,learning_rate=0.01")


@pytest.fixture(scope="module")
def misinformation(target, dataset):
    return fit(target, dataset, "misinformation:steps=120,learning_rate=0.01,strength=0.6")


def test_coherence_spans_its_stated_range():
    assert coherence(torch.eye(5)[None]) == pytest.approx(math.log(10))
    assert coherence(torch.full((1, 5, 5), 0.2)) == pytest.approx(1 + math.log(10))


def test_edms_members_agree_on_real_images_only(edm, target, dataset, strange):
    first, second, _ = edm.guard.members
    assert agreement(edm(dataset.test.floats()), target(dataset.test.floats())) > 0.97
    assert agreement(first(strange.floats()), second(strange.floats())) < 0.4


def test_edm_learns_to_disagree_on_the_owners_pool(edm, target, dataset, monkeypatch):
    monkeypatch.setattr("cloneward.defenses.common.training.outliers", None)
    owner = Owner(dataset.train, generator(0), b"key", pool=Images(1 - dataset.train.floats()))
    first, second, _ = Hardened.fit(target, edm.defense, owner).guard.members
    unseen = 1 - dataset.test.floats()
    assert agreement(first(unseen), second(unseen)) < 0.2


def test_edm_serves_the_chosen_members_answer(edm, strange):
    images = strange.floats()
    every = torch.stack([member(images).softmax(1) for member in edm.guard.members], 1)
    torch.testing.assert_close(edm(images), every[torch.arange(len(images)), edm.guard.router(images)])


def test_edms_hash_is_even_stable_and_keyed(edm, strange):
    images = strange.floats()
    chosen = edm.guard.router(images)
    jittered = images + 0.01 * torch.randn(images.shape, generator=generator(0))
    other = HashRouter(strange.shape, 3)
    other.fit(b"another key", strange)
    assert chosen.bincount().min() > 0.25 * len(images)
    assert (edm.guard.router(jittered) == chosen).float().mean() > 0.9
    assert (other(images) == chosen).float().mean() < 0.55


def test_edm_has_a_strength_only_with_meco():
    assert DEFENSES.create("edm").strength_range is None
    assert DEFENSES.create("edm:meco=true").strength_range == DEFENSES.create("meco").strength_range
    with pytest.raises(InputError, match="needs meco=true"):
        DEFENSES.create("edm:strength=0.1")


def test_reverse_cross_entropy_is_its_formula_and_survives_certainty():
    logits, answers = torch.tensor([[1.0, 2.0, 0.5]]), torch.tensor([[0.1, 0.7, 0.2]])
    assert reverse_cross_entropy(logits, answers) == pytest.approx(-math.log(1 - logits.softmax(1)[0, 1]))
    assert reverse_cross_entropy(200 * logits, answers) == pytest.approx(200)


def test_misinformation_lies_about_outliers_only(misinformation, target, dataset, strange):
    real, generated = misinformation.answer(dataset.test.floats()), misinformation.answer(strange.floats())
    assert real.flagged.float().mean() < 0.05 and generated.flagged.float().mean() > 0.8
    assert agreement(real.probabilities, target(dataset.test.floats())) > 0.95
    assert agreement(generated.probabilities, target(strange.floats())) < 0.3


def test_misinformation_rejects_more_as_its_strength_grows(misinformation, strange):
    changed, counts = copy.deepcopy(misinformation), []
    for strength in (0, 0.3, 0.5, 1):
        changed.guard.strength.fill_(strength)
        counts.append(int(changed.answer(strange.floats()).flagged.sum()))
    assert counts == sorted(set(counts)) and counts[0] == 0
