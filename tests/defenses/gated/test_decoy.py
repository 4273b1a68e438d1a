import copy
import json
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from toy import CLASSES, SHAPE, toy_images

import cloneward
from cloneward.data.images import Images
from cloneward.defenses import DEFENSES, Owner
from cloneward.defenses.base import WholeModel
from cloneward.defenses.common.keyed_random import keyed_normal
from cloneward.defenses.decoy.defense import Decoy
from cloneward.defenses.decoy.examples import flat, match_histogram, mine
from cloneward.defenses.decoy.gate import FeatureScore, lower_confidence_quantiles
from cloneward.defenses.decoy.guard import COARSE_DITHER
from cloneward.defenses.decoy.responses import DecoyAnswers
from cloneward.defenses.hardened import Hardened
from cloneward.errors import InputError
from cloneward.evaluation.scores import foreign_passed
from cloneward.models.zoo import build_network
from cloneward.randomness import generator, seeded
from cloneward.storage.migrations import FORMATS
from cloneward.storage.model_file import save_model
from cloneward.storage.weights import read_safetensors
from cloneward.synthetic import styles as families
from cloneward.synthetic.unseen import UNSEEN_FAMILIES
from cloneward.targets.local import WrappedTarget, with_features
from cloneward.targets.oracle import centred_logits
from cloneward.transforms.corruptions import CORRUPTIONS, UNSEEN_CORRUPTIONS
from cloneward_runtime.shape import ImageShape

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[2] / "fixtures"
KEY = b"a key for the tests"


def fit(target, images, key=KEY, **settings):
    return Hardened.fit(target, Decoy(**settings), Owner(images, generator(0), key))


def refit(hardened, model=None, **settings):
    """The same weights under other settings, or in front of another model."""
    defense, model = Decoy(**settings), model or hardened.original
    state = hardened.guard.state_dict() | {"strength": torch.tensor(float(defense.strength))}
    return Hardened(model, defense, defense.restore(model, state))


def share(mask):
    return mask.float().mean().item()


@pytest.fixture(scope="module")
def hardened(target):
    # Enough images that the fifth held back fixes a threshold of 2% to within a point.
    return fit(
        target,
        Images(toy_images(4000, seed=0).pixels),
        gate="both",
        strength=0.02,
        steps=100,
        withhold="blobs",
    )


@pytest.fixture(scope="module")
def outliers():
    return families.draw(1024, SHAPE, generator(1))


def test_honest_images_get_true_answers_under_every_shift_it_trained_on(hardened, target):
    images = toy_images(1000, seed=7).floats()
    for name in CORRUPTIONS.keys() - UNSEEN_CORRUPTIONS:
        shifted = CORRUPTIONS[name](images, generator(0))
        answers = hardened.answer(shifted)
        assert share(answers.flagged) < 0.035, name
        served, truth = answers.probabilities[~answers.flagged], target(shifted)[~answers.flagged]
        torch.testing.assert_close(
            served, truth, rtol=1.1 * float(hardened.guard.dither_size or COARSE_DITHER), atol=0
        )


EVERY_FAMILY = {**families.FAMILIES, **UNSEEN_FAMILIES, "flat": flat}


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_the_toys_gate_rejects_every_family_of_outliers(hardened, name):
    """Even those that it never saw. On real data such a family gets through more often."""
    assert share(hardened.answer(EVERY_FAMILY[name](200, SHAPE, generator(2))).flagged) > 0.9


@pytest.mark.parametrize("gate", ["features", "pixels"])
def test_each_kind_of_gate_works_alone(gate, target, dataset, outliers):
    alone = fit(target, dataset.train, gate=gate, strength=0.025, steps=100)
    assert alone.guard.gate.kind == gate
    assert share(alone.answer(dataset.test.floats()).flagged) < 0.04
    assert share(alone.answer(outliers).flagged) > 0.8


def test_the_pixels_are_chosen_where_the_features_are_blind(dataset, outliers):
    network = build_network("lenet5-fifth", SHAPE, CLASSES, generator(0))
    network[0].weight.data.zero_()  # every image has the same features
    blind = WrappedTarget.of_network(network, "lenet5-fifth", SHAPE, CLASSES)
    blind = blind.with_taps(tuple(blind.backend.layer_inputs(blind.preprocessing(outliers[:2])))[-2:])
    chosen = fit(blind, dataset.train, strength=0.025, steps=100)
    assert chosen.guard.gate.kind != "features" and share(chosen.answer(outliers).flagged) > 0.8


def test_a_pool_teaches_the_gate_to_reject_its_kind(target, dataset):
    def lookalikes(count, seed):
        images = toy_images(count, seed).floats()
        return (images + 0.8 * images.flip(2, 3) * (images.flip(2, 3) > 0.3)).clamp(0, 1)

    def passing(pool):
        owner = Owner(dataset.train, generator(0), KEY, pool=pool)
        hardened = Hardened.fit(target, Decoy(gate="features", strength=0.01, steps=200), owner)
        assert hardened.guard.has_seen(Images(lookalikes(300, 3))) == (pool is not None)
        assert not hardened.guard.has_seen(Images(lookalikes(300, 4)))
        return share(~hardened.answer(lookalikes(300, 4)).flagged)

    assert passing(Images(lookalikes(300, 3))) < min(0.03, passing(None) + 1e-9)


def test_the_distance_is_mahalanobis_where_all_axes_are_kept():
    rng = generator(0)
    benign = torch.randn(500, 12, generator=rng) @ torch.randn(12, 12, generator=rng)
    score, tried = FeatureScore(12), 3 * torch.randn(20, 12, generator=rng)
    score.fit(benign, tried, 1, Owner(None, rng, KEY))
    covariance = benign.T @ benign / 500
    covariance += 0.05 * covariance.diagonal().mean() * torch.eye(12)
    expected = (tried @ covariance.inverse() * tried).sum(1)
    torch.testing.assert_close((-score(tried)[:, 0]).exp(), expected, rtol=1e-3, atol=0)


def test_calibration_also_counts_the_training_images_out_of_fold(target, dataset):
    guard = fit(target, dataset.train, gate="features", strength=0.2, steps=50).guard
    rejected, classes = guard.more_rejections()
    new = toy_images(1000, seed=9).floats()
    assert len(rejected) == len(classes) == 640
    assert share(rejected) == pytest.approx(share(guard(with_features(target), new, new[:, :0])[1]), abs=0.05)


def test_a_rejection_out_of_fold_counts_against_the_images_own_class(target, dataset):
    odd = torch.rand(12, *SHAPE, generator=generator(0))
    train = Images(torch.cat([dataset.train[:200].floats(), odd]), (torch.arange(212) >= 200).long())
    owner = Owner(train, generator(0), KEY, validation=dataset.test)
    guard = Hardened.fit(target, Decoy(gate="features", strength=0.025, steps=50), owner).guard
    rejected, classes = guard.more_rejections()
    assert share(rejected[classes == 1]) > 0.7 and share(rejected[classes == 0]) < 0.1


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
    assert not flags[0].any() and share(flags[-1]) > 0.75
    assert all((later >= earlier).all() for earlier, later in pairwise(flags))


def test_the_modes_share_one_verdict(hardened, target, dataset, outliers):
    images = torch.cat([dataset.test.floats()[:20], outliers[:20]])
    flagged = hardened.answer(images).flagged
    counted = refit(hardened, mode="count", strength=0.02).answer(images)
    abstaining = refit(hardened, mode="abstain", strength=0.02)
    assert torch.equal(counted.flagged, flagged) and torch.equal(counted.probabilities, target(images))
    assert torch.equal(abstaining(images), torch.where(flagged[:, None], 1 / CLASSES, target(images)))
    assert abstaining.guard.abstains and not hardened.guard.abstains


def test_a_decoy_does_not_read_the_true_answer(hardened, outliers):
    def other(images):
        answers = hardened.original.answer(images)
        return replace(answers, probabilities=answers.probabilities.flip(1))

    rejected = outliers[hardened.answer(outliers).flagged]
    assert torch.equal(hardened(rejected), hardened.guard(WholeModel(other), rejected, rejected[:, :0])[0])


def test_decoys_are_useless_yet_as_confident_as_true_answers(hardened, target, outliers):
    decoys, truth = hardened(outliers), target(outliers)
    assert share(decoys.argmax(1) == truth.argmax(1)) < 0.45
    assert (decoys.mean(0) - truth.mean(0)).abs().sum() < 0.5
    usual = truth.amax(1)
    assert usual.quantile(0.2) < decoys.amax(1).median() < usual.quantile(0.8)


def test_an_answer_alone_and_in_a_batch_differs_as_much_for_a_decoy_as_for_the_truth(hardened, outliers):
    def changes(model):
        alone = torch.cat([model(image[None]) for image in outliers[:200]])
        return (alone.log() - model(outliers[:200]).log()).abs().mean(1)

    opened = copy.deepcopy(hardened)
    opened.guard.gate.thresholds.fill_(-1e9)
    of_decoys, of_truths = changes(hardened), changes(opened)
    assert of_truths.min() > 0 and abs(share(of_decoys[:, None] > of_truths) - 0.5) < 0.08


def test_decoys_repeat_and_survive_jitter_but_do_not_stand_still(hardened, outliers):
    decoys = hardened(outliers)
    assert torch.equal(decoys, hardened(outliers))
    jittered = hardened((outliers + 0.01 * torch.randn(outliers.shape, generator=generator(0))).clamp(0, 1))
    assert share(jittered.argmax(1) == decoys.argmax(1)) > 0.9
    assert share((jittered != decoys).any(1)) > 0.99


def keyed_decoys(key):
    """For a model of 40 classes whose logits span 10 dimensions. Gives decoys, and true logits."""
    rng = generator(0)
    features, head = torch.randn(2000, 64, generator=rng), torch.randn(10, 40, generator=rng)
    answers, scores = (features[:, :10] @ head / 2).softmax(1), torch.zeros(1000)
    decoys = DecoyAnswers(64, 40, 1024)
    changes = torch.randn(500, 64, generator=rng)
    with seeded(rng):
        decoys.fit(key, {"pool": (features[:1000], scores, answers[:1000])}, changes)
    return decoys(features[1000:], scores), centred_logits(answers[1000:])


def test_another_key_gives_unrelated_decoys():
    first, again, other = (keyed_decoys(key)[0].argmax(1) for key in (KEY, KEY, KEY + b"!"))
    assert torch.equal(first, again) and share(first == other) < 0.12


def test_decoys_fill_the_subspace_of_true_answers_and_never_leave_it():
    decoys, truth = keyed_decoys(KEY)
    spreads = [torch.linalg.svdvals(rows) for rows in (decoys, truth, torch.cat([decoys, truth]))]
    torch.testing.assert_close(spreads[0][:10], spreads[1][:10], rtol=0.15, atol=0)
    assert spreads[2][10] < 1e-3 * spreads[2][9]


def test_keyed_numbers_are_normal():
    numbers = keyed_normal(KEY, "test", 20_000)
    assert abs(numbers.mean()) < 0.03 and abs(numbers.std() - 1) < 0.03


def test_a_model_of_labels_gets_decoys_of_labels(hardened, target, outliers):
    labeller = copy.copy(hardened.original)
    labeller.gives_probabilities = False
    rejected = outliers[hardened.answer(outliers).flagged]
    expected = F.one_hot(hardened(rejected).argmax(1), CLASSES).float()
    assert torch.equal(refit(hardened, labeller, strength=0.02)(rejected), expected)


def test_large_images_many_classes_and_two_images_to_learn_from():
    shape = ImageShape(3, 45, 83)
    model = WrappedTarget.of_network(
        build_network("lenet5-fifth", shape, 1000, generator(0)), "wide", shape, 1000
    )
    images = torch.rand(2, *shape, generator=generator(0))
    guard = fit(model, Images(images), steps=1).guard
    assert all(tensor.isfinite().all() for tensor in guard.state_dict().values())


def test_a_fine_pattern_cannot_ride_past_a_gate_that_has_no_features_to_read():
    shape = ImageShape(3, 72, 72)

    def smooth(count, seed):
        return F.interpolate(
            torch.rand(count, 3, 3, 3, generator=generator(seed)), shape[1:], mode="bilinear"
        )

    model = cloneward.load(lambda images: 9 * images.mean((2, 3)), input_shape=shape, pixel_range=(0, 1))
    hardened = fit(model, Images(smooth(200, 0)), gate="features", strength=0.025, steps=60)
    carriers = 0.3 + 0.4 * smooth(40, 1)
    stripes = 0.3 * (-1.0) ** torch.arange(72)  # they cancel in each block of the reduced image
    assert hardened.guard.stand_in is not None
    assert share(hardened.answer(smooth(40, 1)).flagged) < 0.1
    assert hardened.answer(carriers + stripes).flagged.all()


@pytest.mark.parametrize("version", [1, 3])
def test_a_stored_file_answers_as_it_did_and_can_be_saved_and_exported(version, tmp_path):
    expected = json.loads((FIXTURES / f"decoy-{version}.json").read_text())
    images = torch.linspace(0, 1, 256).mul(37).sin().abs().view(4, 1, 8, 8)
    images[0], images[0, :, 1:3] = 0.05, 0.85
    stored = cloneward.load(FIXTURES / f"decoy-{version}.safetensors")
    save_model(stored, tmp_path / "again.safetensors")
    cloneward.export(stored, tmp_path / "model.onnx")
    assert read_safetensors(tmp_path / "again.safetensors")[0]["format"] == FORMATS["model file"]
    for model in (stored, cloneward.load(tmp_path / "again.safetensors")):
        assert model.digest() == expected["digest"]
        assert model.answer(images).flagged.tolist() == expected["flagged"] == [False, True, True, True]
    for model in (stored, cloneward.load(tmp_path / "model.onnx")):
        atol = 1e-5 if version == 1 else 1e-3
        torch.testing.assert_close(model(images), torch.tensor(expected["probabilities"]), atol=atol, rtol=0)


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

    score, families = hardened.guard.gate.pixels.score, [lookalikes, flat, flat, flat]
    *_, (_, hard) = islice(mine(score, families, dataset.train.floats(), generator(0)), 3)
    assert counts[-1] > 1.5 * counts[0]
    assert share(hardened.answer(hard).flagged) < 0.1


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


def test_a_generated_kind_that_gets_through_is_learnt(monkeypatch):
    shape = ImageShape(3, 12, 12)

    def smooth(count, rng):
        coarse = torch.rand(count, 3, 2, 2, generator=rng)
        return F.interpolate(coarse, shape[1:], mode="bilinear")

    def striped(count, shape, rng):
        return 0.3 + 0.4 * smooth(count, rng) + 0.1 * torch.tensor([1.0, -1]).repeat(6)

    model = WrappedTarget.of_network(
        build_network("lenet5-fifth", shape, 4, generator(0)), "lenet5-fifth", shape, 4
    )

    def passing():
        hardened = fit(model, Images(smooth(400, generator(0))), gate="features", strength=0.025, steps=200)
        return share(~hardened.answer(striped(200, shape, generator(1))).flagged), foreign_passed(hardened)

    unlearnt, _ = passing()
    monkeypatch.setitem(UNSEEN_FAMILIES, "static", striped)
    learnt, reported = passing()
    assert learnt < unlearnt / 2 and "static (learnt)" in reported
