import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toy import CLASSES, SHAPE, accuracy, toy_images

from cloneward.attacks.trainer import CloneTrainer, cross_entropy, named_recipe, tempered_cross_entropy
from cloneward.models.training.trainer import Muon, orthogonalise
from cloneward.models.zoo import build_network
from cloneward.randomness import generator


def teach(network, images, steps):
    student, answers = CloneTrainer(network), F.one_hot(images.labels, CLASSES).float()
    for step in range(steps):
        student.learn(images.floats(), answers, step / steps)
    return student


def network():
    return build_network("lenet5-fifth", SHAPE, CLASSES, generator(0))


@pytest.mark.parametrize("size", [(8, 40), (40, 8)])
def test_orthogonalise_approaches_the_polar_factor(size):
    matrix = torch.randn(size, generator=generator(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalise(matrix) @ right.T
    assert (core - core.diag().diag()).abs().max() < 1e-4
    assert ((core.diag() - 1).abs() < 0.35).all()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_muon_on_a_kernel_matches_torchs_on_the_flat_matrix(layout, monkeypatch):
    monkeypatch.setattr("cloneward.models.training.trainer.has_bfloat16", lambda device: False)
    rng = generator(0)
    kernel = nn.Parameter(torch.randn(6, 4, 3, 3, generator=rng).contiguous(memory_format=layout))
    flat = nn.Parameter(kernel.detach().flatten(1).clone())
    ours, theirs = Muon([kernel], 0.1, 0.1), torch.optim.Muon([flat], 0.1, 0.1, momentum=0.9, ns_steps=3)
    for _ in range(3):
        kernel.grad = torch.randn(kernel.shape, generator=rng)
        flat.grad = kernel.grad.flatten(1).clone()
        ours.step()
        theirs.step()
    assert kernel.flatten(1).allclose(flat, atol=0.01)


def test_the_loss_is_least_at_the_targets_logits_over_the_temperature():
    logits = 4 * torch.randn(50, 10, generator=generator(0))
    losses = [tempered_cross_entropy(logits / scale, logits.softmax(1)).mean() for scale in (2, 4, 8)]
    assert losses[1] < min(losses[0], losses[2])


def test_zeros_and_one_hots_give_bounded_gradients():
    logits = torch.zeros(3, 3, requires_grad=True)
    tempered_cross_entropy(logits, torch.tensor([[1, 0, 0], [0.5, 0.5, 0], [1, 1e-40, 0]])).sum().backward()
    assert logits.grad.abs().max() < 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_learns_at_either_precision(dataset, monkeypatch, dtype):
    monkeypatch.setattr(
        "cloneward.models.training.trainer.has_bfloat16", lambda device: dtype == torch.bfloat16
    )
    student = teach(network(), dataset.train[:32], 25)
    assert accuracy(student.clone, dataset.test) > 0.95
    assert student.predict(dataset.test.floats()).dtype == torch.float32


def test_pretrained_weights_move_far_less(dataset):
    def drift(pretrained):
        trained = network()
        trained.pretrained = pretrained
        teach(trained, dataset.train[:8], 10)
        return (next(trained.parameters()) - next(network().parameters())).norm()

    assert 0 < drift(True) < drift(False) / 4


def test_the_clone_lags_behind_the_network_once_the_average_reaches_back(dataset):
    def caught_up(steps):
        student = teach(network(), dataset.train[:4], steps)
        return all(map(torch.equal, student.clone.parameters(), student.network.parameters()))

    assert caught_up(16) and not caught_up(20)


def muon_trainer():
    return CloneTrainer(network(), named_recipe("muon", 3e-3, "cosine"))


def step(trainer, progress):
    images = toy_images(32, 0)
    trainer.learn(images.floats(), torch.eye(CLASSES)[images.labels], progress, cross_entropy)
    return torch.cat([weight.detach().flatten() for weight in trainer.network.parameters()])


def test_muon_and_adam_between_them_move_every_weight():
    trainer = muon_trainer()
    before = [weight.clone() for weight in trainer.network.parameters()]
    step(trainer, 0)
    assert not any(map(torch.equal, before, trainer.network.parameters()))


def test_the_schedule_stops_both():
    trainer = muon_trainer()
    assert torch.equal(step(trainer, 0), step(trainer, 1))
