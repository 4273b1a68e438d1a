"""What every registered defense must do."""

import copy
import pickle
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cloneward.data.images import Images
from cloneward.defenses import DEFENSES, Owner
from cloneward.defenses.base import WholeModel
from cloneward.defenses.hardened import Hardened
from cloneward.errors import InputError
from cloneward.loading.load import load_model
from cloneward.models.zoo import build_network
from cloneward.randomness import generator
from cloneward.storage.model_file import save_model
from cloneward.targets.base import Answers, Target
from cloneward.targets.local import WrappedTarget
from cloneward_runtime.shape import ImageShape

pytestmark = pytest.mark.slow

VARIANTS = [
    "p-poison:keep_top_class=true",
    "randp:max_l1=0.1",
    "meco:flow_steps=2,start=scratch",
    "edm:meco=true",
    "misinformation:detector=model",
]
CHOICES = DEFENSES.names + VARIANTS
BOUNDED = [
    "p-poison",
    "p-poison:keep_top_class=true",
    "grad2",
    "randp:max_l1=0.1",
    "modelguard-w",
    "modelguard-s",
]
"""Those that promise to move an answer by less than 2, which is as far as any can move."""
DEFAULT_RECIPE = {"steps": 2, "epochs": 2, "meco_epochs": 1, "members": 2}
SHAPES = {2: ImageShape(1, 16, 16), 100: ImageShape(3, 15, 18)}
KEY = b"a key for tests only"

every_defense = pytest.mark.parametrize("choice", CHOICES)
few_and_many_classes = pytest.mark.parametrize("classes", SHAPES)


def brief(choice):
    defense = DEFENSES.create(choice)
    return defense.changed(
        **{name: DEFAULT_RECIPE[name] for name in DEFAULT_RECIPE.keys() & type(defense).model_fields.keys()}
    )


every_tunable_defense = pytest.mark.parametrize("choice", [c for c in CHOICES if brief(c).strength_range])


def l1_bound(defense, strength):
    return getattr(defense, "max_l1", strength)


def images_for(classes, count):
    return torch.rand(count, *SHAPES[classes], generator=generator("images", count))


@cache
def plain(classes):
    network = build_network("lenet5-fifth", SHAPES[classes], classes, generator(0))
    network[-1].weight.data *= 30  # so that it has opinions
    return WrappedTarget.of_network(network, "lenet5-fifth", SHAPES[classes], classes)


def fit(choice, model, progress=lambda task, done: None):
    unlabelled = Images(images_for(model.classes, 40))
    return Hardened.fit(model, brief(choice), Owner(unlabelled, generator(0), KEY, progress=progress))


@cache
@torch.enable_grad()  # whichever test asks first
def hardened(choice, classes):
    return fit(choice, plain(classes))


@cache
def guard_at(choice, classes, share):
    """The fitted guard, that share of the way along its range of strengths."""
    target = hardened(choice, classes)
    guard = copy.deepcopy(target.guard)
    if target.defense.strength_range:
        weakest, strongest = target.defense.strength_range
        guard.strength.fill_(weakest + share * (strongest - weakest))
    return guard


def noise_for(guard, count):
    return torch.rand(count, guard.noise_size, generator=generator("noise"))


@torch.no_grad()
def distances(choice, strength):
    """How far the guard moves each of some answers at that strength, in l1."""
    guard, images = copy.deepcopy(hardened(choice, 100).guard), images_for(100, 9)
    guard.strength.fill_(strength)
    served, _ = guard(hardened(choice, 100).original, images, noise_for(guard, 9))
    return (served - plain(100)(images)).abs().sum(1)


def check_promises(choice, share, scores):
    """Whatever the model answers, the guard serves a distribution and keeps what its defense states."""
    count, classes = scores.shape
    defense, guard = hardened(choice, classes).defense, guard_at(choice, classes, share)
    inputs = [images_for(classes, count), noise_for(guard, count), scores]
    images, noise, given_scores = copies = [tensor.clone() for tensor in inputs]
    with torch.no_grad():
        features = hardened(choice, classes).original.answer(images).features
        served, flagged = guard(
            WholeModel(lambda batch: Answers(given_scores, None, features)), images, noise
        )

    assert all(map(torch.equal, inputs, copies))
    assert served.shape == scores.shape and served.dtype == torch.float32
    assert served.isfinite().all() and served.min() >= 0
    torch.testing.assert_close(served.sum(1), torch.ones(count))
    assert flagged is None or (flagged.shape == (count,) and flagged.dtype == torch.bool)
    if choice in BOUNDED:
        assert (served - scores).abs().sum(1).max() <= l1_bound(defense, float(guard.strength)) + 1e-5
    if defense.keeps_top_class:
        assert torch.equal(served.argmax(1), scores.argmax(1))


@every_defense
@few_and_many_classes
def test_awkward_scores_and_batch_sizes(choice, classes):
    one_hot = torch.eye(classes)
    rows = torch.cat([one_hot, torch.full_like(one_hot, 1 / classes), (one_hot + one_hot.roll(1, 1)) / 2])
    rows = rows.view(3, classes, classes).transpose(0, 1).flatten(0, 1)  # the three kinds take turns
    for share in (0, 0.3, 1):
        for scores in (*rows[:3].split(1), rows[-classes:], rows[: classes + 1]):
            check_promises(choice, share, scores)


@every_defense
@given(
    classes=st.sampled_from(list(SHAPES)),
    share=st.sampled_from([0, 0.01, 0.3, 1]),
    sharpness=st.floats(0.01, 100),
    seed=st.integers(0, 1000),
)
def test_any_scores(choice, classes, share, sharpness, seed):
    check_promises(choice, share, (sharpness * torch.randn(5, classes, generator=generator(seed))).softmax(1))


@every_defense
@few_and_many_classes
@torch.no_grad()
def test_an_answer_does_not_depend_on_its_batch(choice, classes):
    guard, images = guard_at(choice, classes, 0.3), images_for(classes, 7)
    images[:2] = torch.tensor([0.0, 1.0]).view(2, 1, 1, 1)
    noise = noise_for(guard, 7)
    together, _ = guard(hardened(choice, classes).original, images, noise)
    alone = [guard(hardened(choice, classes).original, images[[row]], noise[[row]])[0] for row in range(7)]
    torch.testing.assert_close(together, torch.cat(alone), atol=1e-4, rtol=0)


@pytest.mark.parametrize("choice", BOUNDED)
def test_a_stated_bound_is_reached(choice):
    bound, reached = l1_bound(brief(choice), 0.5), distances(choice, 0.5).max()
    assert 0 < reached <= bound + 1e-4
    assert choice == "modelguard-s" or reached == pytest.approx(bound, abs=1e-4)


@pytest.mark.parametrize("choice", [choice for choice in CHOICES if choice != "decoy"])
def test_a_strong_guard_changes_the_answers(choice):
    """Decoy rightly passes these images, which are like its owner's. test_effect.py sends it others."""
    assert distances(choice, 1).max() > 0.01


@pytest.mark.parametrize("choice", [choice for choice in CHOICES if not brief(choice).strength_range])
def test_a_defense_with_no_range_of_strengths_has_no_use_for_one(choice):
    assert hardened(choice, 100).guard.strength == 0
    assert torch.equal(distances(choice, 0), distances(choice, 1))


@every_tunable_defense
@torch.no_grad()
def test_strength_zero_perturbs_nothing(choice):
    defense, guard, images = brief(choice), guard_at(choice, 100, 0), images_for(100, 9)
    served, _ = guard(hardened(choice, 100).original, images, noise_for(guard, 9))
    if defense.needs_weights:
        assert torch.equal(served, guard(hardened(choice, 100).original, images, 1 - noise_for(guard, 9))[0])
    else:
        torch.testing.assert_close(served, plain(100)(images))


@every_tunable_defense
def test_a_given_strength_is_used_and_not_solved_for(choice):
    defense = brief(choice).changed(strength=0.25)
    assert defense.strength_range is None
    assert defense.build(plain(2)).strength == 0.25


@every_defense
@few_and_many_classes
def test_saving_and_loading_changes_nothing(choice, classes, tmp_path):
    before, images = hardened(choice, classes), images_for(classes, 9)
    save_model(before, tmp_path / "model.safetensors")
    for after in (load_model(tmp_path / "model.safetensors"), pickle.loads(pickle.dumps(before))):
        assert after.defense == before.defense and after.digest() == before.digest()
        assert torch.equal(after(images, generator(1)), before(images, generator(1)))


@every_defense
def test_fitting_is_repeatable_and_leaves_no_trace(choice):
    model, state, reports = plain(2), torch.get_rng_state(), []
    digest = model.digest()
    again = fit(choice, model, lambda task, done: reports.append(done))
    assert again.digest() == hardened(choice, 2).digest()
    assert model.digest() == digest and torch.equal(torch.get_rng_state(), state)
    if type(again.defense).model_fields.keys() & {"steps", "epochs"}:  # it trains something
        assert reports and min(reports) > 0 and max(reports) == reports[-1] == 1
    else:
        assert not reports


@every_defense
def test_noise_is_fresh_unless_seeded(choice):
    target, images = hardened(choice, 100), images_for(100, 9)
    assert torch.equal(target(images, generator(1)), target(images, generator(1)))
    assert torch.equal(target(images), target(images)) == (target.guard.noise_size == 0)


class Opaque(Target):
    """A model with no weights in sight, as an ONNX file is."""

    name, shape, classes = "opaque.onnx", SHAPES[2], 2

    def answer(self, images, rng=None):
        return Answers(plain(2)(images))

    def digest(self):
        return "opaque"


@every_defense
def test_only_a_defense_that_says_so_needs_weights(choice):
    if brief(choice).needs_weights:
        with pytest.raises(InputError, match=r"opaque\.onnx has no trainable weights"):
            fit(choice, Opaque())
    else:
        assert fit(choice, Opaque())(images_for(2, 3)).shape == (3, 2)


@pytest.mark.parametrize("name", DEFENSES.names)
def test_presets_are_valid_and_settings_have_help(name):
    kind = DEFENSES[name]
    assert kind.name == name and kind.summary()
    assert all(field.description for field in kind.model_fields.values())
    for preset in kind.presets:
        assert isinstance(DEFENSES.create(f"{name}:preset={preset}"), kind)
