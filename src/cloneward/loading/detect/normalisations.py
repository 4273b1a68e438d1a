"""The usual ways of scaling pixels, plainest first."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from cloneward.data.images import Images
from cloneward.options.model import ModelOptions
from cloneward.targets.preprocessing import Preprocessing


class Normalisation(NamedTuple):
    pixel_range: tuple[float, float] = (0.0, 1.0)
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)


_RANGES = {
    "0..1": Normalisation(),
    "0..255": Normalisation((0.0, 255.0)),
    "-1..1": Normalisation((-1.0, 1.0)),
}
_GREY = {
    "the MNIST statistics": Normalisation(mean=(0.1307,), std=(0.3081,)),
    "the Fashion-MNIST statistics": Normalisation(mean=(0.286,), std=(0.353,)),
}
_COLOUR = {
    "the ImageNet statistics": Normalisation(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
    "the CIFAR-10 statistics": Normalisation(mean=(0.4914, 0.4822, 0.4465), std=(0.247, 0.2435, 0.2616)),
    # Not the data's true deviations, but copied into a great many training scripts.
    "the narrow CIFAR-10 statistics": Normalisation(
        mean=(0.4914, 0.4822, 0.4465), std=(0.2023, 0.1994, 0.201)
    ),
    "the CIFAR-100 statistics": Normalisation(mean=(0.5071, 0.4865, 0.4409), std=(0.2673, 0.2564, 0.2762)),
    "Caffe's ImageNet mean": Normalisation((0.0, 255.0), mean=(123.68, 116.779, 103.939)),
}
BLUE_FIRST = ", blue first"
_SAME_STATISTICS = 0.03
_FOR_PHOTOS = ("the ImageNet statistics", "-1..1", "0..1", "0..255")
_CAFFE = "Caffe's ImageNet mean"
_OWN = "the data's own statistics"
_STATISTICS_PHOTOS = 48


def variants(
    plain: Preprocessing, options: ModelOptions, images: Images
) -> Iterator[tuple[str, Preprocessing]]:
    """Each preprocessing that the options leave possible, by name. The first is `plain`.

    `images` are a sample of the data, for its own statistics.
    """
    if options.states_scale:
        yield "the given scaling", plain
        return
    colour = plain.shape.channels == 3
    conventions = {**_RANGES, **(_COLOUR if colour else _GREY)}
    if "float" not in plain.dtype:
        conventions = {"{:g}..{:g}".format(*plain.pixel_range): Normalisation(plain.pixel_range)}
    elif own := _own_statistics(images, list(conventions.values())):
        conventions[_OWN] = own
    for bgr in (False, True) if colour and options.bgr is None else (plain.bgr,):
        step = -1 if bgr else 1
        for name, (pixel_range, mean, std) in conventions.items():
            scaled = plain.changed(pixel_range=pixel_range, mean=mean[::step], std=std[::step], bgr=bgr)
            yield name + BLUE_FIRST * bgr, scaled


def photo_variants(
    plain: Preprocessing, options: ModelOptions, images: Images
) -> Iterator[tuple[str, Preprocessing]]:
    """Those in use for photos, the most usual first. CIFAR's statistics cannot be told from ImageNet's."""
    found = dict(variants(plain, options, images[:_STATISTICS_PHOTOS]))
    if plain.shape.channels == 3 and "float" in plain.dtype and not options.states_scale:
        order = [*_FOR_PHOTOS, _CAFFE + BLUE_FIRST, _OWN, _CAFFE]
        order += [name + BLUE_FIRST for name in (*_FOR_PHOTOS, _OWN)]
        found = {name: found[name] for name in order if name in found}
    yield from found.items()


def _own_statistics(images: Images, known: list[Normalisation]) -> Normalisation | None:
    std, mean = torch.std_mean(images.floats(), dim=(0, 2, 3), correction=0)
    distances = (
        max((mean - torch.tensor(other.mean)).abs().max(), (std - torch.tensor(other.std)).abs().max())
        for other in known
    )
    if min(distances) < _SAME_STATISTICS or std.min() < _SAME_STATISTICS:
        return None
    return Normalisation(
        mean=tuple(round(value, 3) for value in mean.tolist()),
        std=tuple(round(value, 3) for value in std.tolist()),
    )
