import pytest
import torch

from cloneward.randomness import generator
from cloneward.synthetic.scenes import draw_scenes
from cloneward.synthetic.styles import draw
from cloneward_runtime.shape import ImageShape


@pytest.mark.parametrize("shape", [ImageShape(3, 40, 70), ImageShape(1, 300, 5)])
def test_a_seed_gives_the_same_scenes_in_any_shape(shape):
    images = draw_scenes(6, shape, generator(0))
    assert images.shape == (6, *shape) and 0 <= images.min() < images.max() <= 1
    assert images.equal(draw_scenes(6, shape, generator(0)))
    assert not images.equal(draw_scenes(6, shape, generator(1)))


def test_scenes_have_finer_texture_than_the_families_for_small_images():
    def fine_detail(make):
        return torch.diff(make(30, ImageShape(3, 224, 224), generator(0)), n=2).abs().mean()

    assert fine_detail(draw_scenes) > 3 * fine_detail(draw)
