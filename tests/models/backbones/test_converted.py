import logging
from dataclasses import replace

import pytest
import torch
from photos import SHAPE, save_backbone, tinted

from cloneward.data import cache
from cloneward.data.cache import users_cache
from cloneward.devices import CPU
from cloneward.models import backbones
from cloneward.models.backbones import BackboneSpec, Embedder
from cloneward.models.scene_bank import SceneBank

pytestmark = pytest.mark.slow

IMAGES = tinted(6, 0).floats()


@pytest.fixture
def computed(monkeypatch):
    images, features = [], BackboneSpec.features
    monkeypatch.setattr(BackboneSpec, "features", lambda *given: images.extend(given[1]) or features(*given))
    return images


def error(spec):
    exact = Embedder((replace(spec, converted=False),))(IMAGES).float()
    return float((Embedder((spec,))(IMAGES) - exact).square().mean(0).sum() / exact.var(0).sum())


@pytest.mark.parametrize("kind", ["resnet", "vit"])
def test_a_backbone_in_8_bits_gives_nearly_its_features_in_any_batch(kind, tmp_path, monkeypatch):
    spec = replace(BackboneSpec.choose(save_backbone(tmp_path, kind), SHAPE), converted=True)
    handlers = list(logging.root.handlers)
    assert 0 < error(spec) < 0.1 and logging.root.handlers == handlers
    (graph,) = users_cache().values(spec.identity(), [b"graph"], None, 1)
    assert b"QuantizeLinear" in graph
    backbones._graph.cache_clear()
    monkeypatch.setattr(backbones, "_fastest_graph", None)  # the next command finds it in the user's cache
    assert spec.features(IMAGES, CPU)[2].equal(spec.features(IMAGES[2:3], CPU)[0])


def test_a_backbone_that_8_bits_would_spoil_stays_in_floats(tmp_path, monkeypatch):
    monkeypatch.setattr(backbones, "_MOST_ERROR", 1e-7)
    spec = replace(BackboneSpec.choose(save_backbone(tmp_path, seed=5), SHAPE), converted=True)
    assert error(spec) < 0.02
    (graph,) = users_cache().values(spec.identity(), [b"graph"], None, 1)
    assert graph and b"QuantizeLinear" not in graph


def test_a_conversion_that_failed_leaves_nothing_for_the_next_command(tmp_path, monkeypatch):
    spec = replace(BackboneSpec.choose(save_backbone(tmp_path, seed=6), SHAPE), converted=True)
    scenes = SceneBank(0).take(range(2), SHAPE)
    with monkeypatch.context() as patch:
        patch.setattr(backbones, "TemporaryDirectory", lambda prefix: (tmp_path / "missing").read_bytes())
        in_torch = Embedder((spec,))(scenes)
    backbones._graph.cache_clear()
    cache._opened_once.cache_clear()
    assert not Embedder((spec,))(scenes).equal(in_torch)


def test_only_the_features_of_scenes_reach_the_users_cache(tmp_path, computed):
    embedder = Embedder((BackboneSpec.choose(save_backbone(tmp_path), SHAPE),))
    images = torch.cat([IMAGES[:2], SceneBank(0).take(range(3), SHAPE), IMAGES[2:3]])
    first = embedder(images)
    assert first.equal(embedder.backbones[0].features(images, CPU).half())
    computed.clear()
    assert embedder(images).equal(first) and torch.stack(computed).equal(IMAGES[:3])


def test_a_scene_depends_on_its_bank_and_number_alone(tmp_path, monkeypatch):
    scenes = SceneBank(0).take(range(4), SHAPE)
    assert len(torch.cat([scenes, SceneBank("0").take(range(4), SHAPE)]).unique(dim=0)) == 8
    assert SceneBank(0).take([3, 1], SHAPE).equal(scenes[[3, 1]])
    (tmp_path / "file").touch()
    monkeypatch.setenv("CLONEWARD_CACHE", str(tmp_path / "file" / "unwritable"))
    assert SceneBank(0).take([3, 1], SHAPE).equal(scenes[[3, 1]])
