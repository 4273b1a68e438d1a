import pytest
import torch
import torch.nn.functional as F

from cloneward.attacks.data_free.mega import confidence_loss
from cloneward.attacks.trainer import (
    class_balance_loss,
    cross_entropy,
    distillation_loss,
    kl_divergence,
    logit_distance,
    recover_logits,
)
from cloneward.randomness import generator


def random(*size, seed=0):
    return torch.randn(*size, generator=generator(seed), dtype=torch.float64)


def input_gradient(loss, gap, *, white_box):
    """Of a loss between two linear models whose weights are `gap` apart."""
    images, weights = random(8, 6).requires_grad_(), random(6, 4, seed=1)
    answers = (images @ weights).softmax(1)
    logits = images @ (weights + gap * random(6, 4, seed=2))
    return torch.autograd.grad(loss(logits, answers if white_box else answers.detach()).sum(), images)[0]


def test_with_a_black_box_target_kl_and_cross_entropy_have_one_gradient():
    """The first claim of MEGA's appendix A."""
    kl, entropy = (input_gradient(loss, 1, white_box=False) for loss in (kl_divergence, cross_entropy))
    assert kl.norm() > 1
    torch.testing.assert_close(kl, entropy)


def test_with_a_white_box_target_only_the_gradient_of_kl_vanishes_as_the_clone_converges():
    """The second claim."""
    gaps = (1, 1e-1, 1e-2, 1e-3)
    kl = [input_gradient(kl_divergence, gap, white_box=True).norm() for gap in gaps]
    entropy = [input_gradient(cross_entropy, gap, white_box=True).norm() for gap in gaps]
    assert kl == sorted(kl, reverse=True)
    assert kl[-1] < 1e-4 * kl[0]
    assert min(entropy) > 0.5


def test_recovered_logits_are_the_true_ones_less_their_mean():
    logits = 5 * random(8, 10)
    torch.testing.assert_close(recover_logits(logits.softmax(1)), logits - logits.mean(1, keepdim=True))


def test_mismatch_regresses_logits_where_it_can_and_reads_a_one_hot_as_a_label():
    logits = random(2, 3).requires_grad_()
    answers = torch.tensor([[0.7, 0.2, 0.1], [0, 1, 0]], dtype=torch.float64)
    losses = distillation_loss(logits, answers)
    assert losses[0] == logit_distance(logits, answers)[0]
    torch.testing.assert_close(losses[1], F.cross_entropy(logits[1], torch.tensor(1)))
    assert torch.autograd.grad(losses.sum(), logits)[0].isfinite().all()


def test_doubt_is_minus_the_log_of_the_top_probability():
    assert confidence_loss(torch.tensor([[0.2, 0.5, 0.3]]).log()).exp().item() == pytest.approx(2)


def test_imbalance_is_least_for_even_classes_and_has_a_gradient_where_one_is_missing():
    lopsided = torch.eye(3)[[0, 0, 1]].requires_grad_()
    assert class_balance_loss(torch.eye(3)) < class_balance_loss(lopsided)
    assert torch.autograd.grad(class_balance_loss(lopsided), lopsided)[0].isfinite().all()
