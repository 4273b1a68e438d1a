import copy
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from toy import CLASSES, SHAPE, toy_images

from cloneward.data.images import Images
from cloneward.defenses import DEFENSES, Owner
from cloneward.defenses.common.keyed_random import keyed_normal
from cloneward.defenses.gated.decoy.defense import Decoy
from cloneward.defenses.gated.decoy.gate import lower_confidence_quantiles
from cloneward.defenses.gated.decoy.gate_training import HardNegativeMiner
from cloneward.defenses.gated.decoy.outliers import flat, match_histogram
from cloneward.defenses.gated.decoy.responses import BANK_SIZE, DecoyAnswers
from cloneward.defenses.hardened import Hardened
from cloneward.errors import InputError
from cloneward.models.zoo import build_network
from cloneward.randomness import generator
from cloneward.shape import ImageShape
from cloneward.synthetic import families
from cloneward.targets.network import NetworkTarget
from cloneward.transforms.augmentations import augment
from cloneward.transforms.corruptions import CORRUPTIONS, UNSEEN_CORRUPTIONS

KEY = b"a key for the tests"


def fit(target, images, key=KEY, **settings):
    return Hardened.fit(target, Decoy(**settings), Owner(images, generator(0), key))


def refit(hardened, model=None, **settings):
    """The same weights under other settings, or in front of another model."""
    defense, model = Decoy(**settings), model or hardened.original
    guard = defense.build(model)
    guard.load_state_dict(hardened.guard.state_dict() | {"strength": guard.strength})
    return Hardened(model, defense, guard)


def share(mask):
    return mask.float().mean().item()


@pytest.fixture(scope="module")
def hardened(target):
    # Enough images that the fifth held back fixes a threshold of 2% to within a point.
    return fit(target, Images(toy_images(4000, seed=0).pixels), strength=0.02, steps=100, withhold="blobs")


@pytest.fixture(scope="module")
def outliers():
    return families.draw(BANK_SIZE, SHAPE, generator(1))


def test_honest_images_get_true_answers_under_every_shift_it_trained_on(hardened, target):
    images = toy_images(1000, seed=7).floats()
    for name in CORRUPTIONS.keys() - UNSEEN_CORRUPTIONS:
        shifted = CORRUPTIONS[name](images, generator(0))
        answers = hardened.answer(shifted)
        assert share(answers.flagged) < 0.035, name
        assert torch.equal(answers.probabilities[~answers.flagged], target(shifted)[~answers.flagged])


@pytest.mark.parametrize("family", [*families.FAMILIES.values(), flat], ids=[*families.FAMILIES, "flat"])
def test_the_toys_gate_rejects_every_family_of_outliers(hardened, family):
    """Even blobs, which it never saw. On real data a withheld family gets through more often."""
    assert share(hardened.answer(family(200, SHAPE, generator(2))).flagged) > 0.93


def test_a_withheld_family_is_never_drawn(target, dataset, monkeypatch):
    drawn = set()
    for name in families.FAMILIES:
        monkeypatch.setitem(families.FAMILIES, name, lambda *how, name=name: drawn.add(name) or flat(*how))
    for name in UNSEEN_CORRUPTIONS:
        monkeypatch.setitem(CORRUPTIONS, name, None)
    fit(target, dataset.train[:20], steps=1, withhold="strokes+leaves")
    assert drawn == families.FAMILIES.keys() - {"strokes", "leaves"}


def test_strength_only_ever_adds_rejections(hardened, dataset, outliers):
    images = torch.cat([dataset.test.floats(), outliers[:200]])
    flags = [
        refit(hardened, strength=uniform_per_image).answer(images).flagged
        for uniform_per_image in (0, 1e-4, 0.02, 0.3, 1)
    ]
    assert not flags[0].any() and share(flags[-1]) > 0.9
    assert all((later >= earlier).all() for earlier, later in pairwise(flags))


def test_the_modes_share_one_verdict(hardened, target, dataset, outliers):
    images = torch.cat([dataset.test.floats()[:20], outliers[:20]])
    flagged = hardened.answer(images).flagged
    counted = refit(hardened, mode="count", strength=0.02).answer(images)
    abstaining = refit(hardened, mode="abstain", strength=0.02)
    assert torch.equal(counted.flagged, flagged) and torch.equal(counted.probabilities, target(images))
    assert torch.equal(abstaining(images), torch.where(flagged[:, None], 1 / CLASSES, target(images)))
    assert abstaining.guard.abstains and not hardened.guard.abstains


def test_a_decoy_does_not_depend_on_the_true_answer(hardened, outliers):
    other = NetworkTarget(
        build_network("lenet5-fifth", SHAPE, CLASSES, generator(9)), "other", SHAPE, CLASSES
    )
    rejected = outliers[hardened.answer(outliers).flagged]
    assert torch.equal(hardened(rejected), refit(hardened, other, strength=0.02)(rejected))


def test_decoys_are_useless_yet_as_confident_as_true_answers(hardened, target, outliers):
    decoys, truth = hardened(outliers), target(outliers)
    assert share(decoys.argmax(1) == truth.argmax(1)) < 0.4
    assert torch.bincount(decoys.argmax(1), minlength=CLASSES).min() > 50
    usual = hardened.guard.decoys.bank.softmax(1).amax(1)
    assert usual.quantile(0.2) < decoys.amax(1).median() < usual.quantile(0.8)


def test_decoys_repeat_and_survive_jitter_but_do_not_stand_still(hardened, outliers):
    decoys = hardened(outliers)
    assert torch.equal(decoys, hardened(outliers))
    jittered = hardened((outliers + 0.01 * torch.randn(outliers.shape, generator=generator(0))).clamp(0, 1))
    assert share(jittered.argmax(1) == decoys.argmax(1)) > 0.9
    assert share((jittered != decoys).any(1)) > 0.99


def test_another_key_gives_unrelated_decoys(outliers):
    bank = (5 * torch.randn(BANK_SIZE, 10, generator=generator(0))).softmax(1)

    def labels(key):
        decoys = DecoyAnswers(SHAPE, 10, 256)
        decoys.fit(key, outliers, augment(outliers, "benign", generator(0)), bank)
        return decoys(outliers, outliers).argmax(1)

    assert torch.equal(labels(KEY), labels(KEY))
    assert share(labels(KEY) == labels(KEY + b"!")) < 0.2


def test_keyed_numbers_are_normal():
    numbers = keyed_normal(KEY, "test", 20_000)
    assert abs(numbers.mean()) < 0.03 and abs(numbers.std() - 1) < 0.03


def test_a_model_of_labels_gets_decoys_of_labels(hardened, target, outliers):
    labeller = copy.copy(target)
    labeller.gives_probabilities = False
    rejected = outliers[hardened.answer(outliers).flagged]
    expected = F.one_hot(hardened(rejected).argmax(1), CLASSES).float()
    assert torch.equal(refit(hardened, labeller, strength=0.02)(rejected), expected)


def test_large_images_many_classes_and_two_images_to_learn_from():
    shape = ImageShape(3, 45, 83)
    model = NetworkTarget(build_network("lenet5-fifth", shape, 1000, generator(0)), "wide", shape, 1000)
    images = torch.rand(2, *shape, generator=generator(0))
    guard = fit(model, Images(images), steps=1).guard
    assert all(tensor.isfinite().all() for tensor in guard.state_dict().values())

    # A change that the reduced image cannot show must still move a decoy, as it would a true answer.
    reduced = torch.rand(1, 3, 23, 28, generator=generator(1)).expand(2, -1, -1, -1)
    decoys = guard.decoys(images, reduced)
    assert decoys.shape == (2, 1000) and not torch.equal(decoys[0], decoys[1])


@pytest.mark.parametrize("count", [1, 10, 200, 5000])
def test_thresholds_keep_their_promise_on_new_scores_however_few_set_them(count):
    rng = generator(count)
    tables = torch.stack(
        [lower_confidence_quantiles(2 * torch.randn(count, generator=rng)) for _ in range(50)]
    )
    assert (tables.diff() >= 0).all()
    below = torch.special.ndtr(tables[:, 40] / 2)
    assert below.median() < 0.02
    assert count < 5000 or below.median() > 0.016


def test_mining_turns_to_the_family_that_comes_closest(hardened, dataset):
    counts = []

    def lookalikes(count, shape, rng):
        counts.append(count)
        return dataset.train.floats(torch.randint(800, (count,), generator=rng))

    honest = Images(dataset.train.floats())
    miner = HardNegativeMiner([lookalikes, flat, flat, flat], honest, Owner(honest, generator(0), KEY))
    for _ in range(3):
        miner.search(hardened.guard.gate)
    assert counts[-1] > 1.5 * counts[0]
    assert share(hardened.answer(miner.hard).flagged) < 0.1


def test_a_retoned_outlier_has_the_pixels_of_an_honest_image_in_its_own_order():
    outlier, honest = torch.rand(2, 1, 1, 5, 7, generator=generator(0))
    retoned = match_histogram(outlier, honest).flatten()
    assert torch.equal(retoned.sort().values, honest.flatten().sort().values)
    assert torch.equal(retoned.argsort(), outlier.flatten().argsort())


def test_bad_input_names_the_fix(target, dataset):
    with pytest.raises(InputError, match="Did you mean 'strokes'"):
        DEFENSES.create("decoy:withhold=blobs+stroke")
    with pytest.raises(InputError, match="more training images"):
        fit(target, dataset.train[:1])
