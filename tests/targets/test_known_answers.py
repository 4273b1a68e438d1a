from types import SimpleNamespace

import pytest
import torch

from cloneward.data.images import Images
from cloneward.errors import FatalTargetError
from cloneward.randomness import generator
from cloneward.targets.base import Answers
from cloneward.targets.known_answers import KnownAnswers
from cloneward.targets.oracle import top_label
from cloneward_runtime.shape import ImageShape

LABELS = torch.arange(200) // 20
TEST = Images((LABELS * 25).byte().view(-1, 1, 1, 1).repeat(1, 1, 2, 2), LABELS)


def model(change=torch.clone, labels_only=False):
    """Its ten classes are ten shades of grey."""

    def answer(images):
        rows = change((-((images.mean((1, 2, 3))[:, None] * 10.2 - torch.arange(10)) ** 2) * 4).softmax(1))
        return Answers(top_label(rows) if labels_only else rows)

    shape = ImageShape(1, 2, 2)
    return SimpleNamespace(name="it", shape=shape, answer=answer, gives_probabilities=not labels_only)


@pytest.mark.parametrize("labels_only", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda p: p.roll(1, 1),
        lambda p: p.flip(0),
        lambda p: p.roll(1, 0),
        lambda p: p[:1].expand_as(p),
        lambda p: p[:, [0, 1, 2, 3, 4, 5, 6, 7, 9, 8]],
    ],
    ids=["classes rotated", "rows reversed", "rows shifted", "stuck", "two classes swapped"],
)
def test_a_change_is_noticed(change, labels_only):
    known = KnownAnswers.learn(model(labels_only=labels_only), TEST)
    with pytest.raises(FatalTargetError, match="changed its answers"):
        known.verify(model(change, labels_only))


def test_a_change_that_keeps_every_label_is_noticed():
    with pytest.raises(FatalTargetError):
        KnownAnswers.learn(model(), TEST).verify(model(lambda p: p.softmax(1)))


@pytest.mark.parametrize("labels_only", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_noise_is_no_change_and_hides_none(seed, labels_only):
    rng = generator(seed)

    def noisy(p):
        return (
            p + 0.3 * torch.rand(p.shape, generator=rng) + (torch.rand(p.shape, generator=rng) < 0.005)
        ) / 2.5

    known = KnownAnswers.learn(model(noisy, labels_only), TEST)
    for _ in range(100):
        known.verify(model(noisy, labels_only))
    with pytest.raises(FatalTargetError):
        known.verify(model(lambda p: noisy(p).roll(1, 1), labels_only))


def test_noise_from_torchs_own_generator_is_no_change():
    noisy = model(lambda p: (p.log() + 2 * torch.randn_like(p)).softmax(1))
    known = KnownAnswers.learn(noisy, TEST)
    torch.rand(5)
    known.verify(noisy)
    assert not torch.equal(known.first, known.second)
