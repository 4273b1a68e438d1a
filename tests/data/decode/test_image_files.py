import io
import struct
import zlib
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np
import pillow_heif
import pytest
import torch
from data_forms import COLOUR, GREY, nchw, save
from PIL import ExifTags, Image, ImageOps

from cloneward.data.images import Images
from cloneward.data.load import open_data, open_images, resize_data, scan_data
from cloneward.data.readers.filesystem import File
from cloneward.data.resize import ResizeSpec, decode_images
from cloneward.errors import InputError
from cloneward_runtime import decode as image_files
from cloneward_runtime.shape import ImageShape


def distance(pixels, image):
    return (pixels.int() - nchw(np.asarray(image)[None]).int()).abs().max()


@pytest.mark.parametrize(
    ("name", "image", "clean"),
    [
        ("grey.png", GREY[0], GREY),
        ("colour.BMP", COLOUR[0], COLOUR),
        ("palette.png", Image.fromarray(COLOUR[0]).quantize(48), COLOUR),
        ("grey-palette.gif", Image.fromarray(GREY[0]).convert("P"), GREY),
        ("opaque.png", Image.fromarray(COLOUR[0]).convert("RGBA"), COLOUR),
        ("opaque-grey.png", Image.fromarray(GREY[0]).convert("LA"), GREY),
        ("deep.png", GREY[0].astype(np.uint16) * 257, GREY),
        ("deep.tif", GREY[0].astype(np.uint16) * 257, GREY),
        ("float.tiff", GREY[0].astype(np.float32) / 255, GREY),
        ("cmyk.tif", Image.fromarray(COLOUR[0]).convert("CMYK"), COLOUR),
        ("bits.png", GREY[0] > 127, np.uint8(255) * (GREY > 127)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_kind_of_file_gives_the_clean_pixels(tmp_path, name, image, clean):
    save(tmp_path / name, image)
    assert torch.equal(open_images(tmp_path).pixels, nchw(clean[:1]))


def test_16_bits_are_kept_beside_8(tmp_path):
    deep = GREY[1].astype(np.uint16) * 256 + 7
    for name, image in (("a.png", GREY[0]), ("b.png", deep), ("c.png", GREY[2])):
        save(tmp_path / name, image)
    wanted = np.stack([GREY[0] / 255, deep / 65535, GREY[2] / 255]).astype(np.float32)
    torch.testing.assert_close(open_images(tmp_path).floats(), nchw(wanted), atol=1e-6, rtol=0)


def test_transparent_parts_are_laid_on_white(tmp_path):
    save(tmp_path / "a.png", np.array([[[10, 20, 30, 255], [10, 20, 30, 0], [0, 0, 0, 51]]], np.uint8))
    data = open_data(tmp_path)
    assert data.test.pixels[0, :, 0].T.tolist() == [[10, 20, 30], [255] * 3, [204] * 3]
    assert "laid on white" in data.notes[0]


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_exif_rotation_is_undone(tmp_path, orientation, turns, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    save(tmp_path / f"a.{suffix}", np.rot90(COLOUR[0], turns), exif=exif)
    assert torch.equal(open_images(tmp_path).pixels, nchw(COLOUR[:1]))


def test_mixed_sizes_and_colours_get_a_stated_common_shape(tmp_path):
    large = Image.fromarray(COLOUR[2]).resize((40, 20))
    for name, image in (("a.png", COLOUR[0]), ("b.png", GREY[1]), ("c.png", large)):
        save(tmp_path / "test" / name, image)
    data = open_data(tmp_path)
    assert "2 sizes. All were resized to 3x6x8" in data.notes[0]
    assert distance(data.test.pixels[1:2], Image.fromarray(GREY[1]).convert("RGB")) == 0
    assert distance(data.test.pixels[2:], large.resize((8, 6), Image.BILINEAR)) <= 1


def test_resize_and_crop_agree_with_pillow_for_files_and_arrays(tmp_path):
    image = Image.fromarray(COLOUR[0]).resize((80, 60))
    wanted = image.resize((40, 30), Image.BILINEAR).crop((10, 5, 30, 25))
    for source in (save(tmp_path / "a.png", image), np.asarray(image)[None]):
        assert distance(open_images(source, ResizeSpec(resize=30, crop=20)).pixels, wanted) <= 1


def test_channels_follow_the_model():
    grey = Images(nchw(COLOUR[:1])).resized(ResizeSpec(ImageShape(1, 6, 8)))
    assert distance(grey.pixels, Image.fromarray(COLOUR[0]).convert("L")) <= 1
    assert torch.equal(grey.resized(ResizeSpec(ImageShape(3, 6, 8))).pixels, grey.pixels.repeat(1, 3, 1, 1))


def test_a_crop_larger_than_the_image_pads_it():
    pixels = Images(nchw(GREY)).resized(ResizeSpec(crop=10)).pixels
    assert torch.equal(pixels[:, :, 2:8, 1:9], nchw(GREY))
    assert pixels.sum() == GREY.sum()


def test_an_impossible_size_is_refused():
    with pytest.raises(InputError, match="--resize cannot be 0"):
        ResizeSpec(resize=0)


@pytest.mark.parametrize("bits", [10, 12, 14])
def test_fewer_bits_in_16_bit_files_span_the_range(tmp_path, bits):
    values = np.round(GREY[:3] / 255 * (2**bits - 1)).astype(np.uint16)
    values[0] //= 8  # a dark image is scaled like the others
    for row, image in enumerate(values):
        save(tmp_path / f"test/{row}.tif", image)
    data = resize_data(scan_data(tmp_path).stretched(), ResizeSpec())
    torch.testing.assert_close(data.test.floats(), nchw(values / (2**bits - 1)).float())
    assert f"{bits}-bit" in data.notes[0]


def test_dark_images_and_further_frames_are_mentioned(tmp_path):
    first, second = map(Image.fromarray, COLOUR[:2] // 16)
    said = " ".join(open_data(save(tmp_path / "a.tif", first, save_all=True, append_images=[second])).notes)
    assert "only the first frame" in said and "nearly black" in said


def test_heic(tmp_path, monkeypatch):
    image = Image.fromarray(COLOUR[0]).resize((64, 48))
    pillow_heif.from_pillow(image).save(tmp_path / "a.heic", quality=-1, chroma=444)
    assert distance(open_images(tmp_path).pixels, image) <= 2
    monkeypatch.setattr(image_files, "_formats", lambda: ["PNG"])
    with pytest.raises(InputError, match=r"a\.heic is a HEIC photo.*pillow-heif"):
        open_images(tmp_path)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "I;16"])
def test_a_huge_image_is_scaled_down_before_it_becomes_a_tensor(tmp_path, monkeypatch, mode):
    image = Image.fromarray(np.dstack([COLOUR[0], GREY[1]])).resize((401, 303))
    save(
        tmp_path / "a.png",
        np.asarray(image)[..., 0] * np.uint16(257) if mode == "I;16" else image.convert(mode),
    )
    spec, sizes, decode = ResizeSpec(ImageShape(3, 8, 8)), [], image_files.pillow_pixels
    plain = open_images(tmp_path, spec).floats()
    monkeypatch.setattr(image_files, "_HUGE_PIXELS", 10_000)
    monkeypatch.setattr(image_files, "pillow_pixels", lambda image: sizes.append(image.size) or decode(image))
    torch.testing.assert_close(open_images(tmp_path, spec).floats(), plain, atol=0.02, rtol=0)
    assert sizes == [(45, 34)]


def sent(image, spec=ResizeSpec(ImageShape(1, 6, 8)), kind="PNG", **options):  # noqa: B008
    Image.fromarray(image).save(stream := io.BytesIO(), kind, **options)
    return decode_images(
        [File.from_bytes(PurePosixPath("a"), "The file", stream.getvalue())], spec.shape, spec
    )


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("huge", [False, True])
def test_a_tag_of_the_wrong_type_does_not_hide_the_orientation(orientation, huge, monkeypatch):
    tags = struct.pack("<HHIHH", 0x112, 3, 1, orientation, 0) + struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    image, clean = Image.fromarray(GREY[0]).resize((120, 90)), Image.Exif()
    clean[ExifTags.Base.Orientation] = orientation
    image.info["exif"] = clean.tobytes()
    wanted = sent(np.asarray(ImageOps.exif_transpose(image)))
    monkeypatch.setattr(image_files, "_HUGE_PIXELS", 100 if huge else 10**6)
    torch.testing.assert_close(sent(np.asarray(image), kind="JPEG", exif=exif), wanted, atol=4, rtol=0)


def test_damaged_exif_is_no_reason_to_refuse_the_pixels():
    assert torch.equal(sent(GREY[0], exif=b"Exif\0\0nonsense"), nchw(GREY[:1]))


@pytest.mark.parametrize(("ink", "channels"), [(255, 1), (0, 1), (255, 3), ((200, 0, 0), 3), (COLOUR[0], 1)])
def test_a_sent_drawing_on_a_transparent_background_is_refused(ink, channels):
    image = np.zeros((6, 8, 4), np.uint8)
    image[..., :3], image[1, :, 3], image[:, 5, 3] = ink, 255, 255
    with pytest.raises(InputError, match="transparent background"):
        sent(image, ResizeSpec(ImageShape(channels, 6, 8)))


def test_a_sent_photo_that_was_cut_out_is_laid_on_white():
    image = np.dstack([COLOUR[0], np.full((6, 8), 255, np.uint8)])
    image[:3, :, 3] = 0
    pixels = sent(image, ResizeSpec(ImageShape(3, 6, 8)))
    assert (pixels[:, :, :3] == 255).all() and torch.equal(pixels[:, :, 3:], nchw(COLOUR[:1, 3:]))


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_a_sent_16_bit_file_must_have_the_depth_of_the_data(bits):
    white, spec = 2**bits - 1, ResizeSpec(ImageShape(1, 6, 8))
    values = np.linspace(1, white, 48).reshape(6, 8).astype(np.uint16)
    with pytest.raises(InputError, match=f"as {bits}-bit data does"):
        sent(values, spec)
    assert float(Images(sent(values, replace(spec, white=white))).floats().max()) == pytest.approx(1)
    assert float(sent(values, replace(spec, dim=True)).max()) == pytest.approx(white / 65535)
    with pytest.raises(InputError, match=f"data was {bits}-bit"):
        sent(values << 16 - bits, replace(spec, white=white))


def test_12_bits_in_a_colour_file_are_seen_too():
    def chunk(kind, content):
        return (
            struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        )

    header, row = struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0), struct.pack(">BHHH", 0, 4095, 2048, 0)
    png = (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(row))
        + chunk(b"IEND", b"")
    )
    file, spec = File.from_bytes(PurePosixPath("a"), "The file", png), ResizeSpec(ImageShape(3, 1, 1))
    with pytest.raises(InputError, match="12-bit"):
        decode_images([file], spec.shape, spec)
    assert decode_images([file], spec.shape, replace(spec, white=4095)).flatten().tolist() == pytest.approx(
        [1, 0.5, 0], abs=0.07
    )
