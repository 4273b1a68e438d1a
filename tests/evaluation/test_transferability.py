import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toy import CLASSES, SHAPE

from cloneward.data.images import Images
from cloneward.evaluation.measures import METHODS, craft, transfer_queries, transfer_test
from cloneward.models.zoo import build_network
from cloneward.randomness import generator
from cloneward.targets.local import WrappedTarget


class Counting(WrappedTarget):
    queries = 0

    def answer(self, images, rng=None):
        self.queries += len(images)
        return super().answer(images, rng)


@pytest.fixture(scope="module")
def images(dataset):
    return dataset.test[:24]


def test_a_faithful_clone_transfers_and_a_stranger_does_not(target, images):
    stranger = build_network("lenet5-fifth", SHAPE, CLASSES, generator("stranger"))
    faithful = transfer_test(target.network(), target, images, 0.4, generator(0), None)
    unrelated = transfer_test(stranger, target, images, 0.4, generator(0), target.network())
    assert [(row.method, row.targeted) for row in faithful] == [
        (m, t) for t in (False, True) for m in METHODS
    ]
    for good, poor in zip(faithful, unrelated, strict=True):
        assert good.success > max(good.noise_success, poor.success) + 0.3
        assert good.white_box_success is None
        assert poor.white_box_success == pytest.approx(good.success, abs=0 if good.method != "pgd" else 0.25)
    assert stranger.training


@pytest.mark.parametrize("method", METHODS)
def test_examples_use_epsilon_and_keep_within_it(target, images, method):
    with torch.no_grad():
        moved = craft(
            method, target.network(), images.floats(), images.labels, 0.1, generator(0), targeted=False
        )
    assert (moved - images.floats()).abs().max() == pytest.approx(0.1)
    assert 0 <= moved.min() <= moved.max() <= 1


def test_fgsm_follows_the_cross_entropy_even_where_its_gradient_rounds_to_zero():
    network = nn.Sequential(nn.Flatten(), nn.Linear(4, 2, bias=False))
    network[1].weight.data = torch.tensor([[1.0, 2, -1, 3], [0, 3, 1, -3]])
    clean, label = torch.full((1, 1, 2, 2), 0.5, requires_grad=True), torch.tensor([0])
    (gradient,) = torch.autograd.grad(F.cross_entropy(network(clean), label), clean)
    network[1].weight.data *= 1000
    moved = craft("fgsm", network, clean.detach(), label, 0.25, generator(0), targeted=False)
    assert torch.equal(moved, clean + 0.25 * gradient.sign())


@pytest.mark.parametrize("white_box", [False, True])
def test_the_number_of_queries_is_known_beforehand(target, images, white_box):
    counting = Counting.of_network(network := target.network(), "lenet5-fifth", SHAPE, CLASSES)
    transfer_test(
        network, counting, Images(images.pixels[:3]), 0.1, generator(0), network if white_box else None
    )
    assert counting.queries == transfer_queries(3, white_box=white_box)


def test_images_that_the_target_already_gets_wrong_do_not_count(target, images):
    for right, counts in ((1, [1, 1, 1, 4, 4, 4]), (0, [4, 4, 4])):
        labels = torch.cat([images.labels[:right], (images.labels[right:4] + 1) % CLASSES])
        rows = transfer_test(
            target.network(), target, Images(images.pixels[:4], labels), 1e-6, generator(0), None
        )
        assert [row.images for row in rows] == counts
        assert {row.success for row in rows} == {row.noise_success for row in rows} == {0}


@pytest.mark.peer
@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize("name", METHODS)
def test_agreement_with_art(target, dataset, name, targeted):
    from art.attacks.evasion import BasicIterativeMethod, FastGradientMethod, ProjectedGradientDescent
    from art.estimators.classification import PyTorchClassifier

    # In double precision, since ART's cross entropy loses its gradient on a confident network in single.
    class Exact(nn.CrossEntropyLoss):
        def forward(self, logits, labels):
            return super().forward(logits.double(), labels)

    clone, (steps, step_size), epsilon = target.network(), METHODS[name], 0.25
    classifier = PyTorchClassifier(clone, Exact(), SHAPE, CLASSES, clip_values=(0, 1), device_type="cpu")
    shared = {"eps": epsilon, "targeted": targeted, "batch_size": 200}
    stepped = {"eps_step": step_size * epsilon, "max_iter": steps, "verbose": False, **shared}
    peer = {
        "fgsm": FastGradientMethod(classifier, **shared),
        "bim": BasicIterativeMethod(classifier, **stepped),
        "pgd": ProjectedGradientDescent(classifier, num_random_init=1, **stepped),
    }[name]
    clean, classes = dataset.test.floats(), (dataset.test.labels + targeted) % CLASSES
    np.random.seed(0)
    theirs = torch.from_numpy(peer.generate(clean.numpy(), classes.numpy()))
    ours = craft(name, clone, clean, classes, epsilon, generator(0), targeted=targeted)
    rates = [
        ((target(made).argmax(1) == classes) == targeted).float().mean().item() for made in (ours, theirs)
    ]
    same = ((ours - theirs).abs() < 1e-5).float().mean()
    assert rates[0] == pytest.approx(rates[1], abs=0.05 if name == "pgd" else 0.01)
    assert name == "pgd" or same > 0.98
