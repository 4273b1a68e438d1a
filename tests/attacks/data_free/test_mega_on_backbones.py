import io

import pytest
import torch
from fashion import RecordingOracle
from photos import SHAPE, save_backbone, tinted

from cloneward.attacks import ATTACKS, Attacker
from cloneward.attacks.base import restore, snapshot
from cloneward.attacks.head import EXPLORATION, HeadTrainer, steer
from cloneward.devices import CPU
from cloneward.models.backbones import BackboneSpec, Embedder, HeadClone
from cloneward.models.scene_bank import SceneBank
from cloneward.randomness import generator
from cloneward.targets.local import WrappedTarget
from cloneward.targets.oracle import Meter

pytestmark = pytest.mark.slow

BUDGET, OPENING = 102, 30


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return Embedder((BackboneSpec.choose(save_backbone(tmp_path_factory.mktemp("backbone")), SHAPE),))


@pytest.fixture(scope="module")
def detector(embedder):
    """A head on the thief's own backbone, which flags one scene in five."""
    network, features = HeadClone(embedder, 2), embedder(SceneBank(0).take(range(BUDGET), SHAPE)).float()
    direction = torch.randn(features.shape[1], generator=generator(0))
    direction *= 3 / (features @ direction).std()
    network.head.weight[1], network.head.bias[1] = direction, -(features @ direction).quantile(0.8)
    return WrappedTarget.of_network(network, "detector", SHAPE, 2)


def begin(choice, target, embedder, mode="probabilities"):
    attack, meter = ATTACKS.create(choice), Meter(target.classes)
    attacker = Attacker(generator(0), images=tinted(BUDGET, 0), embedder=embedder)
    oracle = RecordingOracle(target, BUDGET, mode, generator(0), meter)
    return attack, [attack.start(oracle, attacker), attacker.rng, meter], oracle, attacker


def sent_by(*how):
    attack, parts, oracle, attacker = begin(*how)
    list(attack.run(parts[0], oracle, attacker))
    return torch.cat(oracle.sent)


@pytest.mark.parametrize("mode", ["probabilities", "label"])
def test_the_generator_brings_out_the_class_that_scenes_rarely_show(mode, detector, embedder):
    names = "mega:train_generator=false", "mega:steps=10,exploration=0.2"  # so small a network moves slowly
    frozen, steered = (sent_by(name, detector, embedder, mode) for name in names)
    assert frozen.equal(SceneBank(0).take(range(BUDGET), SHAPE))
    assert len(steered) == BUDGET and steered[:OPENING].equal(frozen[:OPENING])
    before, after = (detector(images[OPENING:]).argmax(1).sum() for images in (frozen, steered))
    assert after > 1.5 * before


def test_the_pool_thief_moves_its_later_scenes_and_none_of_its_photos(detector, embedder):
    plain, steered = (sent_by(name, detector, embedder) for name in ("collage:steps=0", "collage"))
    assert (plain != steered).flatten(1).any(1).sum() == pytest.approx((BUDGET - OPENING) / 2, abs=2)


def test_it_resumes_to_the_same_clone(detector, embedder):
    attack, parts, oracle, attacker = begin("mega", detector, embedder)
    steps = attack.run(parts[0], oracle, attacker)
    next(steps), next(steps)
    torch.save(snapshot(parts), saved := io.BytesIO())
    *_, whole = steps

    attack, parts, oracle, attacker = begin("mega", detector, embedder)
    parts = restore(parts, torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    *_, resumed = attack.run(parts[0], oracle, attacker)
    assert resumed.clone.head.weight.equal(whole.clone.head.weight)


@pytest.mark.parametrize("shape", [(1, 1, 67, 90), (5, 3, 72, 72)])
def test_a_transformer_of_fixed_size_steers_any_number_and_shape(shape, tmp_path):
    head = HeadTrainer(Embedder((BackboneSpec.choose(save_backbone(tmp_path, "vit"), SHAPE),)), 3, CPU, None)
    images = torch.rand(shape, generator=generator(0))
    head.add(images, torch.eye(3)[[0] * len(images)])
    head.train()  # one class for all leaves only the exploration
    moved = steer(images, head, generator(0), 2, EXPLORATION)
    assert moved.shape == shape and moved.equal(moved.clamp(0, 1))
    assert (moved - images).flatten(1).std(1).min() > 0.01


def test_a_setting_of_the_generator_network_asks_for_a_network():
    assert ATTACKS.create("mega:train_generator=false,steps=2").takes_backbones(named=False)
    assert not ATTACKS.create("mega:preset=paper").takes_backbones(named=True)
