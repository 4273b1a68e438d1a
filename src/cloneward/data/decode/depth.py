"""What a plain reading of image files would lose: the real depth of 16-bit pixels, and further frames."""

import warnings
from collections.abc import Sequence

import numpy as np

from cloneward.data.decode.image_files import opened_image
from cloneward.data.images import WHITE_16_BIT
from cloneward.data.readers.filesystem import File

_OPENED = 32
_DECODED_PIXELS = 2**26


def white_level(brightest: float) -> int:
    """Cameras and scanners store 8 to 14 bits in 16. This is the top of the smallest depth that fits."""
    return next((top for top in (255, 1023, 4095, 16383) if 0 < brightest <= top), WHITE_16_BIT)


def survey_files(files: Sequence[File], notes: list[str]) -> int:
    """The `white_level` of these files, as far as an even sample tells."""
    # Each stretch of this order is spread over all the files.
    order = np.argsort(np.arange(len(files)) * 0.6180339887 % 1).tolist()
    brightest, decoded = 0, 0
    with warnings.catch_warnings(action="ignore"):
        for count, file in enumerate(map(files.__getitem__, order)):
            if count >= _OPENED and (not decoded or decoded > _DECODED_PIXELS or brightest >= 2**14):
                break
            with opened_image(file) as image:
                if image.mode[0] == "I":
                    brightest = max(brightest, int(np.asarray(image).max()))
                    decoded += max(2**14, image.width * image.height)
                # A camera's JPEG is an MPO if it holds a preview.
                if image.format != "MPO" and getattr(image, "is_animated", False):
                    notes.append(
                        f"Of {image.format} files with several frames, only the first frame is used."
                    )
    return white_level(brightest)
