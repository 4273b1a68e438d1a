"""The shape of one image. Everywhere outside an adapter, a batch is float32 NCHW in 0..1."""

from typing import NamedTuple


class ImageShape(NamedTuple):
    channels: int
    height: int
    width: int

    @property
    def size(self) -> int:
        return self.channels * self.height * self.width

    @property
    def is_simple(self) -> bool:
        """Small and grey, as digits and icons are. Anything else is treated as a photograph."""
        return self.channels == 1 and max(self.height, self.width) <= 48

    def __str__(self) -> str:
        return f"{self.channels}x{self.height}x{self.width}"
