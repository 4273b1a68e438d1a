import pytest
import torch
from toy import SHAPE, accuracy

from cloneward.attacks import Attacker
from cloneward.attacks.data_free.dfms_hl import DfmsHl, draw_shapes
from cloneward.attacks.trainer import class_balance_loss
from cloneward.data.images import Images
from cloneward.randomness import generator
from cloneward.targets.oracle import MeteredOracle
from cloneward_runtime.shape import ImageShape

pytestmark = pytest.mark.slow


def run(attack, target, budget, pool=None):
    oracle = MeteredOracle(target, budget, "label", generator(0))
    attacker = Attacker(generator(0), "lenet5-fifth", pool)
    state = attack.start(oracle, attacker)
    steps = list(attack.run(state, oracle, attacker))
    assert oracle.remaining == 0
    return state, steps


def test_it_learns_from_labels_and_its_diversity_loss_evens_the_classes(target, dataset):
    state, steps = run(DfmsHl(), target, 2500)
    assert accuracy(steps[-1].clone, dataset.test) > 0.9
    without, _ = run(DfmsHl(diversity=0), target, 2500)
    assert (
        class_balance_loss(state.replay.answers[-1000:])
        < class_balance_loss(without.replay.answers[-1000:]) - 0.02
    )


def test_with_a_pool_the_gan_imitates_it_and_the_run_counts_as_similar_data(target):
    pixels = torch.zeros(8, *SHAPE)
    pixels[..., :6] = 1
    attack = DfmsHl(proxy="pool", gan_epochs=50, diversity=0)
    state, _ = run(attack, target, 200, Images(pixels))
    made = state.generator.network.sample(64, generator(1))
    assert made[..., :6].mean() > made[..., 6:].mean() + 0.3
    assert (attack.knowledge, DfmsHl().knowledge) == ("similar-data", "no-data")


@pytest.mark.parametrize("shape", [ImageShape(1, 28, 28), ImageShape(3, 97, 33)])
def test_a_drawn_shape_is_a_grey_patch_of_the_size_asked_for(shape):
    images = draw_shapes(50, shape, generator(0), shapes=1, size=0.5)
    assert images.shape == (50, *shape)
    assert images[:, 0].equal(images[:, -1])
    background = images.flatten(1).median(1).values.view(-1, 1, 1, 1)
    covered = ((images - background).abs() > 1e-4).float().mean((1, 2, 3))
    assert 0.5**2 / 4 < covered.mean() < 0.5**2
