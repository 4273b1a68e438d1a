"""The usual ways of scaling pixels, and of bringing a photo to a model's size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from cloneward.data.decode import LARGEST_COMMON_SIDE, common_shape
from cloneward.data.images import Images
from cloneward.data.resize import ResizeSpec
from cloneward.options.model import ModelOptions
from cloneward.targets.preprocessing import Preprocessing
from cloneward_runtime.shape import ImageShape


class _Normalisation(NamedTuple):
    pixel_range: tuple[float, float] = (0.0, 1.0)
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)


_RANGES = {
    "0..1": _Normalisation(),
    "0..255": _Normalisation((0.0, 255.0)),
    "-1..1": _Normalisation((-1.0, 1.0)),
}
_GREY = {
    "the MNIST statistics": _Normalisation(mean=(0.1307,), std=(0.3081,)),
    "the Fashion-MNIST statistics": _Normalisation(mean=(0.286,), std=(0.353,)),
}
_COLOUR = {
    "the ImageNet statistics": _Normalisation(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
    "the CIFAR-10 statistics": _Normalisation(mean=(0.4914, 0.4822, 0.4465), std=(0.247, 0.2435, 0.2616)),
    # Not the data's true deviations, but copied into a great many training scripts.
    "the narrow CIFAR-10 statistics": _Normalisation(
        mean=(0.4914, 0.4822, 0.4465), std=(0.2023, 0.1994, 0.201)
    ),
    "the CIFAR-100 statistics": _Normalisation(mean=(0.5071, 0.4865, 0.4409), std=(0.2673, 0.2564, 0.2762)),
    "Caffe's ImageNet mean": _Normalisation((0.0, 255.0), mean=(123.68, 116.779, 103.939)),
}
OWN_STATISTICS = "the data's own statistics"
_FOR_PHOTOS = ("the ImageNet statistics", "-1..1", "0..1", "0..255", "Caffe's ImageNet mean")
"""The most usual first. On photos, CIFAR's statistics cannot be told from ImageNet's."""
_SAME_STATISTICS = 0.03
PHOTO_SIDE = 96
"""A model that takes this many pixels a side, or more, was made for photos."""
_THUMBNAIL_SIDE = 64
"""Images up to this size were made for a model, and are given to it whole."""
_SIDES = (224, 256, 299, 384, 160, 128, 96, 64, 32, 28)
"""Common input sizes, the most usual first."""
_MOST_ENLARGED = 1.5
_LARGEST_NATIVE = 512
_MARGIN = 224 / 256


def scalings(
    plain: Preprocessing, options: ModelOptions, images: Images, photos: bool
) -> Iterator[tuple[str, Preprocessing]]:
    """Yield each scaling that the options leave open, the most usual first, with its name in the report.

    `images` are a sample of the data, for its own statistics.
    """
    if options.states_scale:
        yield "the given scaling", plain
        return
    colour = plain.shape.channels == 3
    conventions = {**_RANGES, **(_COLOUR if colour else _GREY)}
    if "float" not in plain.dtype:
        conventions = {"{:g}..{:g}".format(*plain.pixel_range): _Normalisation(plain.pixel_range)}
    else:
        if photos and colour:
            conventions = {name: conventions[name] for name in _FOR_PHOTOS}
        if own := _own_statistics(images, list(conventions.values())):
            conventions[OWN_STATISTICS] = own
    for bgr in (False, True) if colour and options.bgr is None else (plain.bgr,):
        step = -1 if bgr else 1
        for name, (pixel_range, mean, std) in conventions.items():
            scaled = plain.changed(pixel_range=pixel_range, mean=mean[::step], std=std[::step], bgr=bgr)
            yield f"{name}, blue first" if bgr else name, scaled


def _own_statistics(images: Images, known: list[_Normalisation]) -> _Normalisation | None:
    std, mean = torch.std_mean(images.floats(), dim=(0, 2, 3), correction=0)
    distances = (
        max((mean - torch.tensor(other.mean)).abs().max(), (std - torch.tensor(other.std)).abs().max())
        for other in known
    )
    if min(distances) < _SAME_STATISTICS or std.min() < _SAME_STATISTICS:
        return None
    return _Normalisation(
        mean=tuple(round(value, 3) for value in mean.tolist()),
        std=tuple(round(value, 3) for value in std.tolist()),
    )


@dataclass(frozen=True)
class Framing:
    """A framing is one way of bringing a photo to a model's input size."""

    taken: ImageShape
    """The model's input."""
    resizing: ResizeSpec
    """It ends in `taken`, or in a smaller shape that the wrapper scales up."""

    @property
    def shape(self) -> ImageShape:
        return self.resizing.shape or self.taken

    @property
    def for_photos(self) -> bool:
        return min(self.shape[1:]) >= PHOTO_SIDE

    @property
    def flags(self) -> str:
        """What to type to get it."""
        resizing = self.resizing
        if not resizing.crop:
            return f"--input-shape {self.taken} --squash"
        offset = " --crop-offset floor" if resizing.crop_offset == "floor" else ""
        return f"--resize {resizing.resize} --crop {resizing.crop}{offset}"


def describe_resizing(resizing: ResizeSpec) -> str:
    """Return the words that follow "images are" in a note on this resizing."""
    assert resizing.shape
    if resizing.steps:
        return f"resized by the steps '{resizing.steps}', {resizing.interpolation}"
    size = f"{resizing.shape.height}x{resizing.shape.width}"
    steps = [f"scaled to a shorter side of {resizing.resize}"] if resizing.resize else []
    steps += [f"cropped to their central {resizing.crop}x{resizing.crop}"] if resizing.crop else []
    if (resizing.crop, resizing.crop) != resizing.shape[1:]:
        steps.append(f"scaled to {size}" if resizing.crop else f"scaled whole to {size}")
    return f"{' and '.join(steps)}, {resizing.interpolation}"


def are_thumbnails(shapes: Sequence[ImageShape]) -> bool:
    """Tell whether images are so small that they were made for a model."""
    return all(max(shape[1:]) <= _THUMBNAIL_SIDE for shape in shapes)


def is_oblong(shape: ImageShape, wanted: ImageShape) -> bool:
    """Tell whether scaling an image to `wanted` would squash it."""
    return abs(shape.width * wanted.height / (shape.height * wanted.width) - 1) > 0.02


def within(ceiling: ImageShape, shapes: Sequence[ImageShape], notes: list[str]) -> ImageShape:
    """Return the shape for the images: that of the `ceiling`, unless they are smaller and stay so."""
    results = [
        shape._replace(channels=ceiling.channels)
        if shape.height <= ceiling.height and shape.width <= ceiling.width
        else ceiling
        for shape in shapes
    ]
    said: list[str] = []
    shape = common_shape(results, said)
    if shape == ceiling or max(shape[1:]) == LARGEST_COMMON_SIDE < max(ceiling[1:]):
        return ceiling
    notes += said
    return shape


def _cropped(shape: ImageShape, options: ModelOptions, margin: bool = False) -> Framing:
    # The margin is torchvision's recipe. A plain crop is mostly written by hand, with //.
    side, offset = shape.height, options.crop_offset or ("round" if margin else "floor")
    steps = {"resize": int(side / _MARGIN) if margin else side, "crop": side, "crop_offset": offset}
    return Framing(shape, ResizeSpec.of(options.changed(**steps), shape))


def crops(whole: Framing, shapes: Sequence[ImageShape], options: ModelOptions, files: bool) -> list[Framing]:
    """List the framings at one size, the one that wins a tie first. `whole` is the one that crops nothing."""
    taken = whole.taken
    small = all(2 * max(shape[1:]) <= taken.height for shape in shapes)
    if options.states_framing or small or taken.height != taken.width:
        return [whole]
    oblong, photos = any(is_oblong(shape, taken) for shape in shapes), taken.height >= PHOTO_SIDE
    found = [whole, _cropped(taken, options)] if oblong else [whole]
    if photos and files and (oblong or whole.shape == taken):
        # Even if these photos are square, those of a pool or a caller may not be.
        found = [_cropped(taken, options), whole] if oblong else [_cropped(taken, options)]
    if photos and (files or any(shape[1:] != taken[1:] for shape in shapes)):
        found.append(_cropped(taken, options, margin=True))
    return found


def sizes(native: ImageShape, shapes: Sequence[ImageShape], files: bool) -> list[ImageShape]:
    """List the inputs that a model of any size may be meant for, the one that wins a tie first."""
    shorter = sorted(min(shape[1:]) for shape in shapes)[len(shapes) // 2]
    likely = [side for side in _SIDES if side <= max(_MOST_ENLARGED * shorter, _SIDES[0])]
    common = [ImageShape(native.channels, side, side) for side in likely]
    prepared = len({shape[1:] for shape in shapes}) == 1 and native.height == native.width <= _SIDES[0]
    if not files or prepared or shorter * _MOST_ENLARGED < _SIDES[0]:
        return list(dict.fromkeys([native, *common]))
    return list(dict.fromkeys([*common, native] if max(native[1:]) <= _LARGEST_NATIVE else common))
