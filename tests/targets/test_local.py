from pathlib import Path

import torch

import cloneward
from cloneward.targets.local import CachedTarget, probe_images, with_features

STORED = Path(__file__).parents[1] / "fixtures" / "release-0.1.0"


def test_an_own_network_answers_with_the_softmax_of_its_logits(target):
    images = probe_images(target.shape)
    assert target(images).equal(target.network()(images).softmax(1))


def test_a_model_says_what_it_is_in_one_line(target):
    assert repr(target) == "<lenet5-fifth: a classifier of 1x16x16 images into 4 classes>"
    assert repr(cloneward.load(STORED / "decoy.safetensors")).startswith("<decoy.safetensors: a hardened ")


def test_a_cached_model_computes_a_batch_once_with_its_features(target):
    tapped, images, asked = with_features(target), probe_images(target.shape), []
    cached = CachedTarget(tapped.changed(answer=lambda *given: asked.append(1) or tapped.answer(*given)))
    for _ in range(2):
        torch.testing.assert_close(vars(cached.answer(images)), vars(tapped.answer(images)), rtol=0, atol=0)
    assert len(asked) == 1
