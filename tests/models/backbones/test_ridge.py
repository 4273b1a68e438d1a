import pytest
import torch
from torch.testing import assert_close

from cloneward.models.ridge import fit_ridge, leave_one_out, solve_ridge
from cloneward.randomness import generator


def noise(*size):
    return torch.randn(*size, generator=generator(*size))


@pytest.mark.parametrize(("rows", "width"), [(20, 50), (50, 20)])
def test_solves_the_normal_equations_either_way(rows, width):
    features, targets = noise(rows, width), noise(rows, 3)
    wanted = torch.linalg.solve(features.T @ features + 2 * torch.eye(width), features.T @ targets)
    assert_close(solve_ridge(features, targets, 2), wanted, atol=1e-4, rtol=0)


def test_leaving_one_out_equals_fitting_again_without_it():
    features, targets = noise(12, 30), noise(12, 3)
    biased = torch.cat([features, torch.full((12, 1), 10**0.5)], 1)
    others = [torch.arange(12) != row for row in range(12)]
    wanted = torch.cat([biased[~rest] @ solve_ridge(biased[rest], targets[rest], 0.5) for rest in others])
    assert_close(leave_one_out(features, targets, 0.5), wanted, atol=1e-3, rtol=0)


def test_a_group_that_explains_nothing_fades_out():
    features, truth = noise(260, 310), noise(10, 4)
    targets = features[:, :10] @ truth

    def error(weights):
        return (features[60:] @ weights - targets[60:]).square().mean() / targets.var()

    assert error(fit_ridge(features[:60], targets[:60], [10, 300])[0]) < 0.02
    assert error(fit_ridge(features[:60], targets[:60], [310])[0]) > 0.5


@pytest.mark.parametrize("rows", [1, 2, 9])
def test_answers_that_never_change_give_no_weights(rows):
    features = noise(rows, 8)
    assert not fit_ridge(features - features.mean(0), torch.zeros(rows, 3), [4, 4])[0].any()
