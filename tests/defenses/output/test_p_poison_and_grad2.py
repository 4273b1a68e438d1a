"""P-poison's and GRAD2's shortcuts, against the papers' explicit Jacobians and a linear program."""

from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import linprog
from torch import nn

from cloneward.defenses import DEFENSES, Owner
from cloneward.defenses.hardened import Hardened
from cloneward.defenses.output.poisoning import (
    logit_jvp,
    most_misleading_class,
    most_misleading_set,
    redirect,
)
from cloneward.errors import InputError
from cloneward.models.zoo import build_network
from cloneward.randomness import generator, seeded
from cloneward.synthetic.styles import FAMILIES
from cloneward_runtime.shape import ImageShape

pytestmark = pytest.mark.slow


def problem(classes, count=6):
    """A small surrogate with every kind of layer that the zoo uses, images and honest answers."""
    with seeded(generator(classes)):
        surrogate = nn.Sequential(
            nn.Conv2d(2, 4, 3, padding=1, bias=False),
            nn.BatchNorm2d(4),
            nn.ReLU(inplace=True),
            nn.Conv2d(4, 4, 3, stride=2, padding=1, groups=2),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(16, classes),
        )
        surrogate[1].running_mean.normal_()
        surrogate[1].running_var.uniform_(0.5, 2)
        surrogate[1].weight.data.normal_()
        surrogate[-1].weight.data *= 4
        images, honest = 3 * torch.rand(count, 2, 8, 8), (2 * torch.randn(count, classes)).softmax(1)
    return surrogate.double().eval(), images.double(), honest.double()


def jacobian(surrogate, image, weights):
    """Row k is the gradient of the log-probability of class k."""
    rows = [
        torch.autograd.grad(log, weights, retain_graph=True)
        for log in surrogate(image[None]).log_softmax(1)[0]
    ]
    return torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])


def cosines(surrogate, image, honest, candidates):
    rows = jacobian(surrogate, image, [surrogate[-1].weight])
    return F.cosine_similarity(candidates @ rows, honest[None] @ rows)


def uniform_over(sets, classes):
    return torch.stack([torch.eye(classes).double()[list(members)].mean(0) for members in sets])


@pytest.mark.parametrize("classes", [3, 10, 30])
def test_p_poison_picks_the_class_that_turns_the_gradient_most(classes):
    surrogate, images, honest = problem(classes)
    chosen = most_misleading_class(honest, surrogate(images).softmax(1)).argmax(1)
    for image, row, choice in zip(images, honest, chosen, strict=True):
        assert choice == cosines(surrogate, image, row, torch.eye(classes).double()).argmin()


@pytest.mark.parametrize("classes", [3, 10])
def test_p_poison_picks_the_best_set_that_holds_the_top_class(classes):
    surrogate, images, honest = problem(classes)
    chosen = most_misleading_set(honest, surrogate(images).softmax(1))
    sets = [members for size in range(classes) for members in combinations(range(classes), size + 1)]
    for image, row, choice in zip(images, honest, chosen, strict=True):
        candidates = uniform_over([members for members in sets if int(row.argmax()) in members], classes)
        best = candidates[cosines(surrogate, image, row, candidates).argmin()]
        torch.testing.assert_close(choice, best, atol=2e-5, rtol=0)
        assert choice.argmax() == row.argmax()


def test_between_two_classes_p_poison_reverses_the_gradient_if_it_can():
    surrogate, images, honest = problem(2, count=20)
    chosen = most_misleading_set(honest, surrogate(images).softmax(1))
    for image, row, choice in zip(images, honest, chosen, strict=True):
        candidates = torch.cat([choice[None], uniform_over([[int(row.argmax())], [0, 1]], 2)])
        ours, *others = cosines(surrogate, image, row, candidates)
        assert ours <= min(others) + 1e-6


@pytest.mark.parametrize("classes", [11, 20])
def test_p_poison_grows_the_set_greedily_among_many_classes(classes):
    surrogate, images, honest = problem(classes, count=3)
    chosen = most_misleading_set(honest, surrogate(images).softmax(1))
    for image, row, choice in zip(images, honest, chosen, strict=True):
        path = [[int(row.argmax())]]
        while grown := [[*path[-1], other] for other in range(classes) if other not in path[-1]]:
            path.append(grown[cosines(surrogate, image, row, uniform_over(grown, classes)).argmin()])
        candidates = uniform_over(path, classes)
        best = candidates[cosines(surrogate, image, row, candidates).argmin()]
        torch.testing.assert_close(choice, best, atol=2e-5, rtol=0)


def test_grad2s_pushes_are_the_jacobian_times_ones_up_to_a_constant():
    surrogate, images, _ = problem(5)
    explicit = torch.stack(
        [jacobian(surrogate, image, list(surrogate.parameters())).sum(1) for image in images]
    )
    difference = logit_jvp(surrogate, images) - explicit
    torch.testing.assert_close(difference, difference[:, :1].expand(-1, 5))


@pytest.mark.parametrize("name", ["lenet5", "compact", "mobilenetv2"])
def test_grad2s_pushes_are_plain_forward_modes_on_the_zoos_networks(name):
    network = build_network(name, ImageShape(3, 16, 16), 5, generator(0)).double().eval()
    images = torch.rand(2, 3, 16, 16, generator=generator(1)).double()
    weights = dict(network.named_parameters())
    ones = {name: torch.ones_like(value) for name, value in weights.items()}
    _, plain = torch.func.jvp(
        lambda values: torch.func.functional_call(network, values, images), (weights,), (ones,)
    )
    torch.testing.assert_close(logit_jvp(network, images), plain)


def test_grad2s_pushes_are_the_same_in_threads_and_in_inference_mode():
    surrogate, images, _ = problem(5)
    expected = logit_jvp(surrogate, images)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(torch.inference_mode()(logit_jvp), [surrogate] * 20, [images] * 20):
            assert torch.equal(result, expected)


def best_value(honest, values, budget):
    """The linear program, over the mass added to and the mass taken from each class."""
    ones = np.ones(len(honest))
    solution = linprog(
        np.concatenate([-values, values]),
        A_ub=[np.concatenate([ones, ones])],
        b_ub=[budget],
        A_eq=[np.concatenate([ones, -ones])],
        b_eq=[0],
        bounds=[(0, None)] * len(honest) + [(0, mass) for mass in honest],
    )
    return honest @ values - solution.fun


@pytest.mark.parametrize("classes", [2, 10, 100])
@pytest.mark.parametrize("budget", [0.05, 1.0, 2.0])
def test_grad2s_answer_solves_the_linear_program(classes, budget):
    honest = problem(classes)[2]
    values = torch.randn(honest.shape, generator=generator(1)).double()
    served = redirect(honest, values, budget)
    expected = [best_value(*pair, budget) for pair in zip(honest.numpy(), values.numpy(), strict=True)]
    assert (served * values).sum(1).tolist() == pytest.approx(expected, abs=1e-6)
    room = 1 - honest.gather(1, values.argmax(1, keepdim=True))[:, 0]
    torch.testing.assert_close((served - honest).abs().sum(1), (2 * room).clamp_max(budget))
    torch.testing.assert_close(redirect(honest, 3 * values + 7, budget), served)


def test_grad2s_surrogate_learns_the_models_answers(target, dataset):
    defense = DEFENSES.create("grad2:steps=150,learning_rate=0.01")
    guard = Hardened.fit(target, defense, Owner(dataset.train, generator(0), b"key")).guard
    queries = FAMILIES["blobs"](200, target.shape, generator(1))
    labels = target(queries).argmax(1)
    majority = labels.bincount().max() / len(labels)
    assert (guard.surrogate(queries).argmax(1) == labels).float().mean() > max(0.6, majority + 0.15)


@pytest.mark.parametrize("name", ["lenet6", "hf:someone/weights", "weights.safetensors"])
def test_a_surrogate_can_only_be_one_of_the_zoos_architectures(target, name):
    with pytest.raises(InputError, match="no surrogate architecture"):
        DEFENSES.create({"name": "p-poison", "surrogate": name}).build(target)
