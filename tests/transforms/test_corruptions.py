import pytest
import torch
from toy import accuracy

from cloneward.data.images import Images
from cloneward.randomness import generator
from cloneward.transforms.corruptions import CORRUPTIONS, UNSEEN_CORRUPTIONS


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 17, 9), (1, 1, 1), (3, 70, 96)])
@pytest.mark.parametrize("name", CORRUPTIONS)
def test_a_shift_gives_seeded_images_of_the_same_shape(name, shape):
    images = torch.rand(3, *shape, generator=generator(0))
    before = images.clone()
    shifted = CORRUPTIONS[name](images, generator(1))
    assert shifted.shape == images.shape and shifted.dtype == torch.float32
    assert shifted.min() >= 0 and shifted.max() <= 1
    assert torch.equal(shifted, CORRUPTIONS[name](images, generator(1)))
    assert torch.equal(images, before)


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_a_shift_changes_the_image_but_not_what_it_shows(name, dataset, target):
    images = dataset.test.floats()
    shifted = CORRUPTIONS[name](images, generator(0))
    assert (shifted - images).abs().mean() > 1e-3
    assert accuracy(target.network(), Images(shifted, dataset.test.labels)) > 0.95


def test_rotation_keeps_a_disc_round_in_a_wide_image():
    rows, columns = torch.meshgrid(torch.arange(40) - 19.5, torch.arange(120) - 59.5, indexing="ij")
    disc = (-(rows**2 + columns**2) / 60).exp().expand(8, 1, 40, 120)
    assert (CORRUPTIONS["rotate"](disc, generator(0)) - disc).abs().max() < 0.02


def test_jpeg_keeps_the_colour_channels_in_order():
    orange = torch.tensor([0.9, 0.5, 0.1]).view(1, 3, 1, 1).expand(2, 3, 16, 24)
    assert (CORRUPTIONS["jpeg"](orange, generator(0)) - orange).abs().max() < 0.03


def test_unseen_kinds_are_some_of_the_shifts():
    assert set() < set(UNSEEN_CORRUPTIONS) < set(CORRUPTIONS)
