import pytest
import torch
import torch.nn.functional as F
from toy import accuracy, steal

from cloneward.attacks.boundary import bisect, boundary_gradient
from cloneward.attacks.data_free.zsdb3kd import Zsdb3kd
from cloneward.randomness import generator
from cloneward.targets.base import Answers
from cloneward.targets.oracle import MeteredOracle
from cloneward_runtime.shape import ImageShape


class Brightest:
    """The class is the brightest of three columns, so boundaries are planes at known distances."""

    shape, classes, threshold = ImageShape(1, 2, 3), 3, None

    def answer(self, images, rng):
        return Answers(images.sum((1, 2)).softmax(1))


@pytest.fixture
def oracle():
    return MeteredOracle(Brightest(), 10**6, "label", generator(0))


def columns(*rows):
    return torch.tensor(rows)[:, None, None].repeat(1, 1, 2, 1)


def test_sign_probes_at_a_bisected_point_give_the_normal_of_the_boundary(oracle):
    label = torch.tensor([0])
    point = bisect(oracle, columns([0.9, 0.3, 0.1]), columns([0.4, 0.6, 0.1]), label, 12)
    torch.testing.assert_close(point, columns([0.525, 0.525, 0.1]), atol=1e-3, rtol=0)
    gradient = boundary_gradient(oracle, point, label, 300, 0.05, generator(0))
    assert F.cosine_similarity(gradient.flatten(1), columns([1.0, -1, 0]).flatten(1)) > 0.95
    assert oracle.used == 312


def test_the_walk_moves_away_from_the_boundary_and_keeps_each_label(oracle):
    rng = generator(0)
    images = 0.4 + 0.2 * torch.rand(40, *oracle.shape, generator=rng)
    labels = oracle.query(images).argmax(1)
    walked = Zsdb3kd().walk(images, labels, oracle, rng)
    before, after = (-batch.sum((1, 2)).topk(2).values.diff() for batch in (images, walked))
    assert oracle.query(walked).argmax(1).equal(labels)
    assert after.mean() > 2 * before.mean()


def test_a_soft_label_favours_its_own_class_and_then_the_nearer_boundary(oracle):
    images = columns([0.6, 0.5, 0.1], [0.1, 0.9, 0.1], [0.1, 0.1, 0.9])
    own, near, far = Zsdb3kd(halvings=8).soft_labels(images, torch.arange(3), oracle)[0].tolist()
    assert own == pytest.approx(near + far)
    assert near > 3 * far > 0


def test_it_learns_the_toy_problem_and_says_from_how_many_images(target, dataset):
    attack = Zsdb3kd()
    last = steal(attack, target, 5000, "label")[-1]
    assert last.measures["training_images"] == 5000 // attack.cost(target.classes)
    assert accuracy(last.clone, dataset.test) > 0.9
