import pytest
import torch
from fashion import steal

from cloneward.attacks import ATTACKS
from cloneward.attacks.generative import build_discriminator, build_generator
from cloneward.errors import InputError
from cloneward.randomness import generator
from cloneward_runtime.shape import ImageShape

SMALL = [ImageShape(1, 28, 28), ImageShape(3, 13, 30), ImageShape(3, 1, 2)]


@pytest.mark.parametrize(
    ("name", "shape"),
    [(name, shape) for name in ("light", "layers", "dfme", "mega") for shape in SMALL]
    + [("light", ImageShape(3, 224, 224)), ("layers", ImageShape(3, 224, 96))],
)
def test_any_shape_of_image_is_made_and_judged(name, shape):
    rng = generator(0)
    images = build_generator(name, shape, rng).sample(1, rng)
    assert images.shape == (1, *shape)
    assert 0 <= images.min() <= images.max() <= 1
    assert build_discriminator(name, shape, rng)(images).shape == (1, 1)


@pytest.mark.parametrize("shape", [ImageShape(3, 32, 32), ImageShape(1, 24, 40)])
def test_layers_has_more_of_its_power_at_low_frequencies_than_dfmes_generator(shape):
    def low_share(name):
        images = build_generator(name, shape, generator(0)).sample(16, generator(1))
        power = torch.fft.fft2(images - images.mean((2, 3), keepdim=True)).abs().square()
        is_low = torch.hypot(torch.fft.fftfreq(shape.height)[:, None], torch.fft.fftfreq(shape.width)) < 0.1
        return power[..., is_low].sum() / power.sum()

    assert low_share("layers") > 1.25 * low_share("dfme")


def test_with_fixed_statistics_an_image_depends_on_its_code_alone():
    rng = generator(0)
    network = build_generator("light", SMALL[0], rng)
    codes = network.codes(64, rng)
    together = network(codes)
    network.fix_statistics(codes)
    torch.testing.assert_close(network(codes[:1]), together[:1], atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("choice", "darkest", "brightest"),
    [("dfme", 0, 1), ("dfme:preset=paper", 0.28, 0.68), ("maze:preset=paper-mnist", 0, 0.44)],
)
def test_an_attacks_images_span_its_pixel_range(choice, darkest, brightest):
    sent = steal(f"{choice}{',' if ':' in choice else ':'}generator=light,batch_size=16", 100).queries
    assert (sent.min().item(), sent.max().item()) == pytest.approx((darkest, brightest))


@pytest.mark.parametrize("text", ["0.4", "1..0", "0..255", "-1..0", "nan..1", "0-1"])
def test_a_pixel_range_with_no_contrast_or_in_other_units_is_refused(text):
    with pytest.raises(InputError, match="pixel_range cannot be"):
        ATTACKS.create(f"dfme:pixel_range={text}")
