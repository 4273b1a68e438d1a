import pytest
import torch

from cloneward.attacks.common.generators import build_discriminator, build_generator
from cloneward.randomness import generator
from cloneward.shape import ImageShape

SMALL = [ImageShape(1, 28, 28), ImageShape(3, 13, 30), ImageShape(3, 1, 2)]


@pytest.mark.parametrize(
    ("name", "shape"),
    [(name, shape) for name in ("light", "dfme", "mega") for shape in SMALL]
    + [("light", ImageShape(3, 224, 224))],
)
def test_any_shape_of_image_is_made_and_judged(name, shape):
    rng = generator(0)
    images = build_generator(name, shape, rng).sample(1, rng)
    assert images.shape == (1, *shape)
    assert 0 <= images.min() <= images.max() <= 1
    assert build_discriminator(name, shape, rng)(images).shape == (1, 1)


def test_with_fixed_statistics_an_image_depends_on_its_code_alone():
    rng = generator(0)
    network = build_generator("light", SMALL[0], rng)
    codes = network.codes(64, rng)
    together = network(codes)
    network.fix_statistics(codes)
    torch.testing.assert_close(network(codes[:1]), together[:1], atol=0.01, rtol=0)
