"""What every registered attack promises, whatever its method."""

import io
from functools import cache

import pytest
import torch
from fashion import RecordingOracle
from toy import CLASSES, SHAPE, toy_images

from cloneward.attacks import ATTACKS, Attacker
from cloneward.attacks.base import restore, snapshot
from cloneward.data.images import Images
from cloneward.evaluation.run_attack import Attempt
from cloneward.evaluation.runs import RunSpec
from cloneward.evaluation.scores import EvalSet
from cloneward.models.zoo import build_network
from cloneward.options.commands import AuditOptions
from cloneward.randomness import generator
from cloneward.targets.base import Answers, Target
from cloneward.targets.local import WrappedTarget
from cloneward.targets.oracle import Meter
from cloneward_runtime.shape import ImageShape

pytestmark = pytest.mark.parametrize("name", ATTACKS.names)

BUDGET = 401
CLONE = "lenet5-fifth"


class Watched(Target):
    """Counts the images it is sent. With `temperature` its scores change and its labels do not."""

    def __init__(self, target, temperature=1.0):
        self.name, self.shape, self.classes = target.name, target.shape, target.classes
        self.target, self.temperature, self.seen = target, temperature, 0

    def answer(self, images, rng=None):
        self.seen += len(images)
        scores = self.target(images) ** (1 / self.temperature)
        return Answers(scores / scores.sum(1, keepdim=True))

    def digest(self):
        return "watched"


@cache
def quick(name):
    """The defaults, with less training where that is a setting: no promise here is about accuracy."""
    less = {"effort": 0.1, "clone_epochs": 2}
    return ATTACKS.create(
        {"name": name, **{key: less[key] for key in less.keys() & ATTACKS[name].model_fields}}
    )


def attacker_data(attack, shape=SHAPE):
    if attack.knowledge == "no-data":
        return None
    if shape == SHAPE:
        return toy_images(40 if attack.knowledge == "few-images" else 1200, seed=5)
    return Images(torch.randint(256, (30, *shape), generator=generator(5), dtype=torch.uint8))


def attempt(name, target, mode, budget=BUDGET, eval_seed=1):
    attack = quick(name)
    images = (
        toy_images(60, eval_seed) if target.shape == SHAPE else attacker_data(quick("knockoff"), target.shape)
    )
    labels = torch.arange(len(images)) % target.classes
    eval_set = EvalSet(Images(images.pixels, labels), labels)
    run = RunSpec(attack, "none", mode, "none", CLONE, budget, 0, "toy")
    given = attacker_data(attack, target.shape)
    result, clone = Attempt(run, target, eval_set, given, AuditOptions(device="cpu"), float).outcome()
    assert result.status != "failed", result.reason
    return result, clone


def same_weights(one, other):
    return all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))


def test_counts_exactly_and_learns_nothing_from_what_it_must_not_see(name, target):
    mode = "probabilities" if quick(name).needs_probabilities else "label"
    watched = Watched(target)
    result, clone = attempt(name, watched, mode)
    assert watched.seen == result.queries == sum(result.answered_classes) == result.curve[-1].queries
    assert BUDGET / 2 < result.queries <= BUDGET

    # Other evaluation images and, for an attack on labels, other scores behind the same labels.
    _, again = attempt(name, Watched(target, 1.0 if mode == "probabilities" else 3.0), mode, eval_seed=2)
    assert same_weights(clone, again)


def check_pixels(name, oracle):
    """The oracle clips what it is sent. An attack that left it to do so would learn from other images."""
    pixels = torch.cat(oracle.sent)
    assert pixels.isfinite().all()
    if name != "zsdb3kd":  # its probes around a boundary do overshoot, but it keeps only their signs
        torch.testing.assert_close(pixels, pixels.clamp(0, 1))


def test_sends_valid_pixels_and_resumes_to_the_same_clone(name, target):
    attack = quick(name)

    def begin():
        attacker, meter = Attacker(generator(0), CLONE, attacker_data(attack)), Meter(CLASSES)
        oracle = RecordingOracle(target, 600, "probabilities", generator(1), meter)
        return [attack.start(oracle, attacker), attacker.rng, meter], oracle, attacker

    parts, oracle, attacker = begin()
    saves = []
    for whole in attack.run(parts[0], oracle, attacker):
        if whole.done < 1:
            torch.save(snapshot(parts), stream := io.BytesIO())
            saves.append(stream.getvalue())
    assert whole.done == 1
    check_pixels(name, oracle)

    parts, resumed_oracle, attacker = begin()
    parts = restore(parts, torch.load(io.BytesIO(saves[len(saves) // 2]), weights_only=True))
    *_, resumed = attack.run(parts[0], resumed_oracle, attacker)
    assert resumed_oracle.used == oracle.used
    assert same_weights(whole.clone, resumed.clone)


@pytest.mark.parametrize(("budget", "shape", "classes"), [(1, SHAPE, 2), (67, ImageShape(3, 13, 21), 100)])
def test_takes_any_budget_shape_and_class_count(name, budget, shape, classes):
    target = WrappedTarget.of_network(
        build_network(CLONE, shape, classes, generator(0)), CLONE, shape, classes
    )
    result, clone = attempt(name, target, "probabilities", budget)
    assert 0 < result.queries <= budget
    logits = clone(torch.rand(2, *shape, generator=generator(0)))
    assert logits.shape == (2, classes) and logits.isfinite().all()


def test_is_described(name):
    attack = ATTACKS[name]
    assert attack.name == name and attack.summary()
    assert all(field.description for field in attack.model_fields.values())
    assert all(ATTACKS.create(f"{name}:preset={preset}").name == name for preset in attack.presets)
