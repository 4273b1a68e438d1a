"""What a plain reading of image files would lose: the real depth of 16-bit pixels, and further frames."""

import warnings
from collections.abc import Sequence

import numpy as np

from cloneward.data.decode.image_files import WHITE_16_BIT, opened_image
from cloneward.data.readers.filesystem import File

_OPENED = 32
_DECODED_PIXELS = 2**26


def white_level(brightest: float, notes: list[str], among: str = "") -> int:
    """Cameras and scanners store 10, 12 or 14 bits in 16, which would otherwise be nearly black."""
    bits = next(bits for bits in (8, 10, 12, 14, 16) if brightest < 2**bits or bits == 16)
    white: int = 2**bits - 1
    note = f"Pixels were read as {bits}-bit, 0..{white}. The brightest{among} is {brightest:g}."
    if bits < 16:
        note += (
            f" If the model was trained on them divided by {WHITE_16_BIT}, "
            f"give --pixel-range 0 {white / WHITE_16_BIT:.4g}."
        )
    notes.append(note)
    return white


def survey_files(files: Sequence[File], notes: list[str]) -> int:
    """The 16-bit value that stands for white in these files, as far as an even sample tells."""
    # Each stretch of this order is spread over all the files.
    order = np.argsort(np.arange(len(files)) * 0.6180339887 % 1).tolist()
    brightest, seen, decoded = 0, 0, 0
    with warnings.catch_warnings(action="ignore"):
        for count, file in enumerate(map(files.__getitem__, order)):
            if count >= _OPENED and (not seen or decoded > _DECODED_PIXELS or brightest >= 2**14):
                break
            with opened_image(file) as image:
                if image.mode[0] == "I":
                    brightest = max(brightest, int(np.asarray(image).max()))
                    seen, decoded = seen + 1, decoded + max(2**14, image.width * image.height)
                # A camera's JPEG is an MPO if it holds a preview.
                if image.format != "MPO" and getattr(image, "is_animated", False):
                    notes.append(
                        f"Of {image.format} files with several frames, only the first frame is used."
                    )
    if not 0 < brightest < 2**14:
        return WHITE_16_BIT
    return white_level(brightest, notes, f" in {seen:,} of the files" * (seen < len(files)))
