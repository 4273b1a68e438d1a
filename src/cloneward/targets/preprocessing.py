"""From images as cloneward holds them to the input that a model takes."""

from typing import Literal

import torch
from torch import Tensor

from cloneward.data.resize import scale_to
from cloneward.options.model import Layout
from cloneward.settings import Settings
from cloneward_runtime.shape import ImageShape

Form = Literal["image", "plane", "flat"]


class Preprocessing(Settings):
    """A preprocessing turns float32 NCHW images in 0..1 into a model's input, in the order of its fields."""

    shape: ImageShape
    """One image as the model takes it. Images of another size are scaled to it."""
    bgr: bool = False
    pixel_range: tuple[float, float] = (0.0, 1.0)
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    layout: Layout = "nchw"
    form: Form = "image"
    """A plane has no channel axis. A flat vector holds the pixels in the layout's order."""
    dtype: str = "float32"

    def __call__(self, images: Tensor) -> Tensor:
        channels, height, width = self.shape
        if images.shape[2:] != (height, width):
            images = scale_to(images, (height, width))
        if self.bgr and channels == 3:
            images = images.flip(1)
        if self.pixel_range != (0, 1) or self.standardises:
            gain, offset = (torch.tensor(values).to(images) for values in self.affine())
            images = images * gain.view(1, -1, 1, 1) + offset.view(1, -1, 1, 1)
        if self.layout == "nhwc":
            images = images.permute(0, 2, 3, 1)
        if self.form != "image":
            images = images.reshape(-1, *self.dims)
        dtype = getattr(torch, self.dtype)
        if not dtype.is_floating_point:
            images = images.round().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        return images.to(dtype).contiguous()

    def affine(self) -> tuple[list[float], list[float]]:
        """The range, mean and std as one gain and one offset a channel, in the model's channel order."""
        black, white = self.pixel_range
        mean, std = (values * (self.shape.channels // len(values)) for values in (self.mean, self.std))
        return [(white - black) / s for s in std], [(black - m) / s for m, s in zip(mean, std, strict=True)]

    @property
    def dims(self) -> tuple[int, ...]:
        """The axes of the model's input, after the batch."""
        channels, height, width = self.shape
        if self.form == "image":
            return (channels, height, width) if self.layout == "nchw" else (height, width, channels)
        return (height, width) if self.form == "plane" else (self.shape.size,)

    @property
    def flags(self) -> str:
        """What to type to get this scaling and channel order."""
        statistics = f" --mean {_listed(self.mean)} --std {_listed(self.std)}" if self.standardises else ""
        return f"--pixel-range {_listed(self.pixel_range, ' ')}{statistics}{' --bgr' if self.bgr else ''}"

    @property
    def standardises(self) -> bool:
        return any(self.mean) or set(self.std) != {1}

    @property
    def keeps_values(self) -> bool:
        """Whether the model gets the very numbers that it is given, in the same order of channels."""
        return self.pixel_range == (0, 1) and not self.standardises and not self.bgr

    def describe(self) -> str:
        words = [f"{self.shape} pixels in {_listed(self.pixel_range, '..')}"]
        if self.standardises:
            words.append(f"less mean {_listed(self.mean)} over std {_listed(self.std)}")
        if self.bgr:
            words.append("blue first")
        if self.layout == "nhwc":
            words.append("channels last")
        words += {"image": [], "plane": ["with no channel axis"], "flat": ["flattened"]}[self.form]
        if self.dtype != "float32":
            words.append(f"as {self.dtype}")
        return ", ".join(words)


def _listed(values: tuple[float, ...], separator: str = ",") -> str:
    return separator.join(f"{value:g}" for value in values)
