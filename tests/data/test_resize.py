import hashlib

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from cloneward.data.resize import ResizeSpec
from cloneward.options.model import ResizeSteps
from cloneward.randomness import generator
from cloneward_runtime.decode import decode_photo
from cloneward_runtime.resize import Resizing
from cloneward_runtime.shape import ImageShape

SHAPE = ImageShape(3, 28, 28)


def noise(*shape):
    return torch.randint(256, (2, *shape), generator=generator(0), dtype=torch.uint8)


@pytest.mark.parametrize("size", [(1, 128), (128, 1), (3, 100), (50, 40), (32, 64)])
@pytest.mark.parametrize("floats", [False, True])
def test_a_crop_is_that_of_the_whole_scaled_image_and_holds_nothing_else(size, floats):
    pixels = noise(3, *size) / 255 if floats else noise(3, *size)
    whole = F.interpolate(pixels, [side * 32 // min(size) for side in size], mode="bilinear", antialias=True)
    top, left = (round((side - 28) / 2) for side in whole.shape[2:])
    got = ResizeSpec(SHAPE, 32, 28).apply(pixels)
    slack = 0 if min(size) > 3 else 1e-3 if floats else 1
    torch.testing.assert_close(got, whole[:, :, top : top + 28, left : left + 28], atol=slack, rtol=0)
    assert got.untyped_storage().nbytes() == got.nbytes


@pytest.mark.parametrize(
    "steps", [{"crop": 28}, {}, {"steps": ResizeSteps.parse("cover 32x32, crop 28x28")}], ids=str
)
def test_a_strip_is_never_blown_up(steps, monkeypatch):
    sizes, scale = [], ResizeSpec._scaled
    monkeypatch.setattr(ResizeSpec, "_scaled", lambda *given: sizes.append(given[2]) or scale(*given))
    assert ResizeSpec(SHAPE, 32, **steps).apply(noise(1, 1, 30_000)).shape[1:] == SHAPE
    assert max(map(max, sizes)) <= 32


def test_steps_are_read_as_they_are_written():
    for text in ("stretch 256x200, crop 224x180", "contain 9x9, crop 8x8, fill 1 0 255"):
        assert str(ResizeSteps.parse(text)) == text
    for text in ("stretch 0x9, crop 8x8", "contain 9x9, crop 8x8, fill 1 0 256", "9"):
        with pytest.raises(ValueError, match="as in"):
            ResizeSteps.parse(text)


@pytest.mark.parametrize("size", [(50, 40), (20, 31), (3, 100), (97, 203)])
@pytest.mark.parametrize(
    "steps",
    [{}, {"resize": 32}, {"crop": 28}, {"resize": 32, "crop": 28, "interpolation": "bicubic"}]
    + [
        {"steps": ResizeSteps.parse(f"{mode} 32x36, crop 28x28, fill 9 9 9")}
        for mode in ("shorter", "cover", "contain", "stretch", "trim")
    ],
    ids=str,
)
def test_a_sent_photo_is_framed_as_the_data_is(size, steps):
    pixels = noise(3, *size)[:1]
    sent = decode_photo(Image.fromarray(pixels[0].permute(1, 2, 0).numpy()), Resizing(SHAPE, **steps))
    assert (sent == Resizing(SHAPE, **steps).resized(pixels.numpy())).all()
    torch.testing.assert_close(
        torch.from_numpy(sent), ResizeSpec(SHAPE, **steps).apply(pixels), atol=2, rtol=0
    )


@pytest.mark.parametrize(("method", "digest"), [("bilinear", "784f31be9dbb"), ("bicubic", "0ea886ee2616")])
def test_data_keeps_the_pixels_whose_hashes_the_first_release_stored(method, digest):
    pixels = (torch.arange(3 * 97 * 203) ** 2 % 251).byte().view(1, 3, 97, 203)
    resized = ResizeSpec(SHAPE, 32, 28, method).apply(pixels)
    assert hashlib.sha256(resized.contiguous().numpy()).hexdigest().startswith(digest)
