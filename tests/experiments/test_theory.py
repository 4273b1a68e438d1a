"""The scripts that check the papers' derivations."""

import runpy
from pathlib import Path

import torch

from cloneward.randomness import generator

SCRIPTS = Path(__file__).parents[2] / "experiments"


def test_only_the_white_box_gradient_of_cross_entropy_survives_convergence(target):
    norms = runpy.run_path(str(SCRIPTS / "mega_appendix_a.py"))["gradient_norms"]
    far, near = (torch.tensor(norms(target, distance, 0)) for distance in (0.3, 0.0003))
    torch.testing.assert_close(near[0], near[1])
    assert (near[:3] < 0.01 * far[:3]).all() and near[3] > 0.2 * far[3]


def test_bias_and_noise_leave_an_excess_loss_within_the_bound():
    descend, rng = runpy.run_path(str(SCRIPTS / "meco_theorem_12_5.py"))["descend"], generator(0)
    features = torch.randn(40, 5, generator=rng).double()
    clean = features[:, :3].softmax(1)
    served = (features[:, :3] + 2 * torch.randn(8, 40, 3, generator=rng)).softmax(2)
    exact, noisy = (descend(features, clean, answers, rng) for answers in (clean[None], served))
    assert exact.excess_loss == exact.bias == exact.noise == 0
    assert noisy.bias > 0 and noisy.noise > 0 and 1e-3 < noisy.excess_loss < noisy.bound
