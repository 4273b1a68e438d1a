import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from cloneward.models.zoo import compact
from cloneward_runtime.shape import ImageShape


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 5, 13), (1, 47, 33), (1, 3, 300), (3, 2, 2), (3, 31, 50)])
@pytest.mark.parametrize("classes", [2, 1000])
def test_it_fits_any_shape_and_class_count(shape, classes):
    assert compact(ImageShape(*shape), classes)(torch.ones(2, *shape)).shape == (2, classes)


def test_large_images_cost_little_more_than_small_ones():
    def cost(side):
        with FlopCounterMode(display=False) as counter:
            compact(ImageShape(3, side, side), 10)(torch.ones(1, 3, side, side))
        return counter.get_total_flops()

    assert cost(224) < 3 * cost(32)
