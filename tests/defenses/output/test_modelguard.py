import pytest
import torch

from cloneward.defenses import DEFENSES, Owner
from cloneward.defenses.hardened import Hardened
from cloneward.defenses.output.modelguard import most_misleading
from cloneward.randomness import generator


def simplex(classes, steps):
    points = torch.cartesian_prod(*[torch.arange(steps + 1)] * (classes - 1)).view(-1, classes - 1)
    points = points[points.sum(1) <= steps]
    return torch.cat([points, steps - points.sum(1, keepdim=True)], 1) / steps


@pytest.mark.parametrize(("classes", "steps"), [(2, 2000), (3, 300), (4, 60)])
@pytest.mark.parametrize("limit", [0.2, 1.0, 2.0])
def test_w_is_as_good_as_any_point_of_a_fine_grid(classes, steps, limit):
    rng, grid = generator(classes), simplex(classes, steps)
    rows = (4 * torch.rand(20, 1, generator=rng) * torch.randn(20, classes, generator=rng)).softmax(1)
    for row, served in zip(rows, most_misleading(rows, limit), strict=True):
        top, costs = row.argmax(), (row + 1e-6).log()
        allowed = ((grid - row).abs().sum(1) <= limit) & ((grid < grid[:, top, None]).sum(1) == classes - 1)
        assert served.argmax() == top and (served - row).abs().sum() <= limit + 1e-5
        assert served @ costs <= (grid[allowed] @ costs).min() + 1e-3


def test_w_gives_half_of_a_confident_answer_to_the_least_likely_class():
    served = most_misleading(torch.tensor([[0.002, 0.997, 0.0001, 0.0009]]), 1.0)[0]
    assert served.argmax() == 1 and served[2] == pytest.approx(0.5, abs=0.005)


def test_s_answers_with_a_few_stored_rows_of_the_right_class(target, dataset):
    hardened = Hardened.fit(target, DEFENSES.create("modelguard-s"), Owner(dataset.train, generator(0), b""))
    images = torch.cat([dataset.test.floats(), torch.rand(200, 1, 16, 16, generator=generator(1)) ** 3])
    served, truth = hardened(images), target(images)
    assert len(served.unique(dim=0)) < 25 and len(truth.unique(dim=0)) > 300
    assert torch.equal(served.argmax(1), truth.argmax(1)) and (served - truth).abs().sum(1).max() <= 1 + 1e-5
