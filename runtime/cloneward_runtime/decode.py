"""From an image file or a Pillow image to pixels, at their real depth."""

import io
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from math import inf
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from cloneward_runtime.errors import ClonewardError, ImageError, InputError, RequestError, unreadable
from cloneward_runtime.outputs import Pixels
from cloneward_runtime.resize import MAX_IMAGE_PIXELS, WHITE_16_BIT, Resizing, as_floats, check_image_size
from cloneward_runtime.shape import ImageShape

# Pillow can open more, some of it by starting other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000", "HEIF")
_HEIF_SUFFIXES = (".heic", ".heif", ".hif")
_HUGE_PIXELS = 2**25
_HEADROOM = 4
"""A huge image stays this many times larger than needed, so that the real resizing decides its look."""
_ONE_HUGE_IMAGE = threading.Lock()
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""What undoes each of EXIF's orientations."""
_GLARE = 0.01
"""The share of pixels that may be brighter than the white of a sample of files."""
_BACKGROUND = 0.1
"""With a smaller share of transparent pixels, as in rounded corners, the background matters little."""
_SAME_COLOUR = 8 / 255

Photo = bytes | str | os.PathLike[str] | Image.Image


def decode_photo(photo: Photo, resizing: Resizing, max_megapixels: float = inf, name: str = "") -> Pixels:
    """Decode a caller's photo into a batch of one, and bring it to a model's shape as its data was brought.

    The pixels are uint8, or float32 if the image has more than 8 bits. No labels are at hand to show that
    a guess was wrong, so an image that needs one is refused. A message gives bytes the `name`.
    """
    try:
        return _decode(*_as_source(photo, name), resizing, max_megapixels)
    except InputError as error:
        raise ImageError(str(error)) from error


def _decode(source: IO[bytes] | Image.Image, name: str, resizing: Resizing, max_megapixels: float) -> Pixels:
    assert resizing.shape is not None
    with opened_image(source, name) as image:
        if image.width * image.height > max_megapixels * 1e6:
            size = f"{image.width:,} by {image.height:,}"
            raise RequestError(f"Expected at most {max_megapixels:g} megapixels, not {size}.", 413)
        if deep := is_deep(image):
            _check_depth(deep_values(image), resizing, name)
        if deep or _is_huge(image) or (mode := _plain_mode(image)) not in ("L", "RGB"):
            pixels = decoded(image, resizing.needed_side, resizing.white if deep else WHITE_16_BIT)
        else:
            scaled = resizing.first_step(_converted(_upright(image), mode))
            # Pillow separates the channels of an 8-bit image three times as fast as numpy does.
            planes = bytearray().join(scaled.tobytes("raw", band) for band in scaled.getbands())
            pixels = np.frombuffer(planes, np.uint8).reshape(1, -1, scaled.height, scaled.width)
    if pixels.shape[1] in (2, 4) and _is_drawing(pixels[0], resizing.shape.channels):
        problem = f"{name} is a drawing on a transparent background, whose colour would decide the answer."
        raise InputError(f"{problem} Send it on the background that the model was trained with.")
    return np.ascontiguousarray(resizing.resized(pixels))


def _as_source(photo: Photo, name: str) -> tuple[IO[bytes] | Image.Image, str]:
    """What Pillow can open, and the name that a message gives it."""
    if isinstance(photo, Image.Image):
        return photo, "The image"
    if isinstance(photo, bytes | bytearray | memoryview):
        return io.BytesIO(photo), name or "The file"
    if not isinstance(photo, str | os.PathLike):
        kind = type(photo).__name__
        raise InputError(f"Expected an image file's bytes, its path or a Pillow image, not {kind}.")
    try:
        return io.BytesIO(Path(photo).expanduser().read_bytes()), os.fspath(photo)
    except (OSError, ValueError) as error:
        raise unreadable(os.fspath(photo)[:300], error, "Check the path.") from error


@contextmanager
def opened_image(source: IO[bytes] | Image.Image, name: str) -> Iterator[Image.Image]:
    """Open an image's header and check its size. Whatever Pillow raises in the block names the image."""
    try:
        image = source if isinstance(source, Image.Image) else Image.open(source, formats=_formats())
        if 0 in image.size:
            raise ValueError("it has no pixels")
        check_image_size(image.height, image.width, name)
        yield image
    except ClonewardError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{name} has over {MAX_IMAGE_PIXELS:,} pixels. Use a smaller size.") from error
    except Exception as error:  # Pillow's decoders raise many kinds
        if isinstance(error, UnidentifiedImageError) and not isinstance(source, Image.Image):
            source.seek(0)
            raise _not_an_image(source.read(16), name) from error
        raise unreadable(name, error) from error


def checked_start(start: bytes, name: str) -> bytes:
    """Return a file's first bytes, or refuse it if they are not an image's."""
    tests = (Image.OPEN[kind][1] for kind in _formats())
    if not any(accepts(start[:16]) for accepts in tests if accepts):
        raise _not_an_image(start, name)
    return start


@cache
def _formats() -> list[str]:
    Image.init()
    with suppress(ImportError):
        from pillow_heif import register_heif_opener

        register_heif_opener()
    return [name for name in _FORMATS if name in Image.OPEN]


def _not_an_image(start: bytes, name: str) -> InputError:
    # Phones also save HEIC under the name .jpg.
    if (name.lower().endswith(_HEIF_SUFFIXES) or start[4:11] == b"ftyphei") and "HEIF" not in _formats():
        return InputError(f"{name} is a HEIC photo. To read it: pip install pillow-heif.")
    return InputError(f"{name} is damaged, or not one of {', '.join(_formats())}. Give a whole image.")


def decoded(image: Image.Image, side: int | None, white: int) -> Pixels:
    """Return an image's pixels. A huge one may be scaled down, to well over a given shorter side."""
    with _ONE_HUGE_IMAGE if _is_huge(image) else nullcontext():
        pixels = pillow_pixels(_reduced(image, side) if side and _is_huge(image) else image)
    if white == WHITE_16_BIT:
        return pixels
    return to_uint8_if_lossless((as_floats(pixels) * (WHITE_16_BIT / white)).clip(max=1))


def _is_huge(image: Image.Image) -> bool:
    return image.width * image.height > _HUGE_PIXELS


def _reduced(image: Image.Image, side: int) -> Image.Image:
    """Strip by strip, since Pillow would first convert a copy of the whole."""
    image.load()  # a TIFF is turned as it loads
    if (factor := min(image.size) // (_HEADROOM * side)) < 2:
        return image
    mode, rows = _plain_mode(image), 256 // factor + 1
    small = Image.new(mode, (round(image.width / factor), round(image.height / factor)))
    step = image.height / small.height
    for top in range(0, small.height, rows):
        bottom = min(top + rows, small.height)
        strip = image.crop((0, round(top * step), image.width, round(bottom * step)))
        strip = _converted(strip, mode).resize((small.width, bottom - top), Image.Resampling.BOX)
        small.paste(strip, (0, top))
    small.getexif()[ExifTags.Base.Orientation] = _orientation(image)
    return small


def pillow_shape(image: Image.Image) -> ImageShape:
    """Return the shape of a Pillow image once it is upright, without decoding it."""
    width, height = image.size[::-1] if _orientation(image) in (5, 6, 7, 8) else image.size  # on its side
    return ImageShape(1 if _is_grey(image) else 3, height, width)


def pillow_pixels(image: Image.Image) -> Pixels:
    """Return a Pillow image upright, as a batch of one that keeps any alpha."""
    image = _upright(image)
    if image.mode[0] in "IF":
        values = np.asarray(image, np.float32) / (1 if image.mode == "F" else WHITE_16_BIT)
        if not 0 <= values.min() <= values.max() <= 1:
            raise ValueError("its pixels are neither 16-bit numbers nor floats in 0..1")
        return to_uint8_if_lossless(values)[None, None]
    return np.atleast_3d(np.array(_converted(image, _plain_mode(image)))).transpose(2, 0, 1)[None]


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also writes the EXIF again, which fails on any tag of an odd type."""
    if (orientation := _orientation(image)) in _TURNS:
        return image.transpose(_TURNS[orientation])
    image.load()  # a TIFF is turned as it loads
    return image


def _orientation(image: Image.Image) -> int | None:
    """EXIF's number for how the pixels lie, unless the EXIF is too damaged to say."""
    if image.format == "TIFF":  # Pillow turns these itself
        return None
    with suppress(SyntaxError, ValueError, TypeError, struct.error):
        # A PNG's own method decodes the pixels, to look for EXIF behind them.
        exif = Image.Image.getexif(image) if _is_huge(image) else image.getexif()
        return exif.get(ExifTags.Base.Orientation)
    return None


def _plain_mode(image: Image.Image) -> str:
    if image.mode[0] in "IF":
        return image.mode[0]
    colours = "L" if _is_grey(image) else "RGB"
    return f"{colours}A" if image.has_transparency_data else colours


def _converted(image: Image.Image, mode: str) -> Image.Image:
    if image.mode == mode:
        return image
    return (image.convert("RGBA") if mode == "LA" else image).convert(mode)


def _is_grey(image: Image.Image) -> bool:
    if image.mode == "P":
        palette = image.getpalette() or []
        return palette[0::3] == palette[1::3] == palette[2::3]
    return Image.getmodebase(image.mode) == "L"


def _is_drawing(pixels: Pixels, channels: int) -> bool:
    """Whether much of it is transparent, and the model sees in the rest only greys, or only one colour."""
    step = max(pixels.shape[1:]) // 512 + 1
    values = as_floats(pixels[:, ::step, ::step].reshape(len(pixels), -1))
    colours, alpha = values[:-1], values[-1]
    if (alpha <= _SAME_COLOUR).mean() < _BACKGROUND:
        return False
    ink = colours[:, alpha >= alpha.max() / 2]
    spreads = [float(np.ptp(ink, axis).max()) for axis in (0, 1)]
    return channels == 1 or min(spreads) <= _SAME_COLOUR


def to_uint8_if_lossless(pixels: Pixels) -> Pixels:
    """Return floats in 0..1 as uint8 if that loses nothing, and otherwise as they are."""
    levels = (pixels * 255).round()
    return levels.astype(np.uint8) if abs(levels / 255 - pixels).max() < 1e-6 else pixels


def white_level(brightest: float) -> int:
    """Return the top of the smallest depth that holds a 16-bit value. Cameras store 8 to 14 bits in 16."""
    return next((top for top in (255, 1023, 4095, 16383) if 0 < brightest <= top), WHITE_16_BIT)


def _check_depth(values: NDArray[Any], spec: Resizing, name: str) -> None:
    """Refuse 16-bit pixels of another depth than the model's data had."""
    brightest, white = int(values.max()), spec.white
    found = f"{name} holds 16-bit pixels up to {brightest:,}"
    fix = f"Scale them to 0..{white}, or send an 8-bit file."
    if white < WHITE_16_BIT and (values > white).mean() > _GLARE:
        raise InputError(f"{found}, but the model's data was {white.bit_length()}-bit. {fix}")
    if white == WHITE_16_BIT > (top := white_level(brightest)) and not spec.dim:
        raise InputError(f"{found}, as {top.bit_length()}-bit data does, so its white is unknown. {fix}")


def is_deep(image: Image.Image) -> bool:
    """Say whether a file has 16 bits a value. For colour, Pillow shows that only until it loads it."""
    tiles = getattr(image, "tile", ()) if image.format in ("PNG", "TIFF") else ()
    return image.mode[0] == "I" or any(";16" in str(tile[3]) for tile in tiles)


def deep_values(image: Image.Image) -> NDArray[Any]:
    """Return the pixels in 0..65535. Those of a colour file are as coarse as Pillow leaves them."""
    return np.asarray(image) if image.mode[0] == "I" else np.asarray(image.convert("RGB"), np.uint16) << 8
