"""The shape of one image, and the steps that bring a photo to it."""

import re
from typing import Literal, NamedTuple, Self

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
CropOffset = Literal["round", "floor"]

_SIZE = r"([1-9]\d{0,4})x([1-9]\d{0,4})"
_STEPS = rf"(shorter|cover|contain|stretch|trim) {_SIZE},? crop {_SIZE}(?:,? fill (\d+) (\d+) (\d+))?"


class ImageShape(NamedTuple):
    """The channels, height and width of one image."""

    channels: int
    height: int
    width: int

    @property
    def size(self) -> int:
        return self.channels * self.height * self.width

    @property
    def is_small_grayscale(self) -> bool:
        """Small and grey, as digits and icons are. Anything else is drawn as a photograph."""
        return self.channels == 1 and max(self.height, self.width) <= 48

    @property
    def is_photo(self) -> bool:
        """Large enough that its owner, and so a thief, would start from a public backbone."""
        return min(self.height, self.width) > 64

    def __str__(self) -> str:
        return f"{self.channels}x{self.height}x{self.width}"


class ResizeSteps(NamedTuple):
    """Scale a photo to a box, and cut a window from its centre. Sizes are a height and a width.

    `shorter` and `cover` keep the aspect ratio and fill the box; the first rounds the longer side down.
    `contain` keeps the ratio and stays inside the box, and `stretch` takes the box's own ratio.
    `trim` keeps the part that `cover` does, but cuts it out before it scales.
    """

    mode: str
    box: tuple[int, int]
    window: tuple[int, int]
    fill: tuple[int, ...] = (0, 0, 0)
    """The colour, in 0..255, of the part of the window that the photo does not reach."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read the form that `str` gives, or raise a ValueError."""
        match = re.fullmatch(_STEPS, " ".join(text.lower().split()))
        if not match or max(fill := tuple(int(value or 0) for value in match.groups()[5:])) > 255:
            form = "shorter, cover, contain, stretch or trim with a size, then a crop and any fill"
            raise ValueError(f"write {form}, as in 'contain 256x256, crop 224x224, fill 128 128 128'")
        return cls(match[1], (int(match[2]), int(match[3])), (int(match[4]), int(match[5])), fill)

    def __str__(self) -> str:
        text = "{} {}x{}, crop {}x{}".format(self.mode, *self.box, *self.window)
        return "{}, fill {} {} {}".format(text, *self.fill) if any(self.fill) else text

    def ending_in(self, height: int, width: int) -> Self:
        """The steps that keep the same share of a photo in a window of another size."""
        box = self.box[0] * height // self.window[0], self.box[1] * width // self.window[1]
        mode = "cover" if self.mode == "shorter" and box[0] != box[1] else self.mode
        return self._replace(mode=mode, box=(max(box[0], 1), max(box[1], 1)), window=(height, width))

    def scaled_size(self, height: int, width: int) -> tuple[int, int]:
        """The size to which a photo is scaled before the window is cut from it."""
        if self.mode == "stretch":
            return self.box
        if self.mode == "shorter":
            side, shorter = min(self.box), min(height, width)
            return height * side // shorter, width * side // shorter
        ratios = height / self.box[0], width / self.box[1]
        ratio = max(ratios) if self.mode == "contain" else min(ratios)
        return max(1, round(height / ratio)), max(1, round(width / ratio))
