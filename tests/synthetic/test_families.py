import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cloneward.randomness import generator
from cloneward.synthetic.styles import FAMILIES, TRAITS, draw, render
from cloneward.transforms.random_fields import field, fractal
from cloneward_runtime.shape import ImageShape

GREY, COLOUR = ImageShape(1, 20, 20), ImageShape(3, 20, 21)
sides = st.integers(1, 70)


def styled(shape=GREY, count=40, **options):
    styles = {
        trait: torch.full((count,), list(names).index(options[trait]) if trait in options else 0)
        for trait, names in TRAITS.items()
    }
    return render(styles, shape, generator(0))


@given(st.integers(0, 30), st.builds(ImageShape, st.sampled_from([1, 3]), sides, sides))
def test_any_count_and_shape_gives_valid_images(count, shape):
    images = draw(count, shape, generator(count))
    assert images.shape == (count, *shape) and images.dtype == torch.float32
    assert ((images >= 0) & (images <= 1)).all()


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    "shape", [ImageShape(1, 1, 1), ImageShape(1, 2, 9), ImageShape(3, 224, 100)], ids=str
)
def test_each_family_fits_extreme_shapes(name, shape):
    images = FAMILIES[name](3, shape, generator(0))
    assert images.shape == (3, *shape) and images.isfinite().all()


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_is_varied_and_follows_its_generator_alone(name):
    before = torch.get_rng_state()
    images = FAMILIES[name](64, COLOUR, generator(0))
    assert images.equal(FAMILIES[name](64, COLOUR, generator(0)))
    assert torch.get_rng_state().equal(before)
    assert images.std(0).mean() > 0.1 and images.std((2, 3)).median() > 0.05


def test_the_ground_sets_the_polarity():
    dark, light = styled(ground="black"), styled(ground="white")
    assert dark[..., 0, 0].max() == 0 and dark.amax((1, 2, 3)).median() == 1
    assert light.allclose(1 - dark)


@pytest.mark.parametrize("shape", [GREY, COLOUR], ids=str)
def test_only_mirrored_figures_are_symmetric(shape):
    mirrored, free = (styled(shape, fill="clouds", symmetry=option) for option in ("mirrored", "free"))
    assert mirrored.allclose(mirrored.flip(3), atol=1e-6) and not free.allclose(free.flip(3), atol=0.1)


def test_tints_rise_in_saturation():
    grey, muted, vivid = (styled(COLOUR, family="leaves", tint=tint).std(1).mean() for tint in TRAITS["tint"])
    assert grey < 1e-6 < muted < vivid


@pytest.mark.parametrize(("make", "smooth", "rough"), [(field, 1.5, 6.0), (fractal, 2.0, 0.5)])
def test_fields_have_unit_variance_and_the_roughness_asked_for(make, smooth, rough):
    calm, busy = (make(200, GREY, torch.tensor(value), generator(0)) for value in (smooth, rough))
    assert 0.7 < calm.square().mean() < 1.4 and 0.7 < busy.square().mean() < 1.4
    assert busy.diff().abs().mean() > 2 * calm.diff().abs().mean()
