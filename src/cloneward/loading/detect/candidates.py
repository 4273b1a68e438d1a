"""The usual ways of scaling pixels and of framing a photo, and those that a model leaves open."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import torch

from cloneward.data.images import Dataset, Images
from cloneward.data.resize import LARGEST_COMMON_SIDE, ResizeSpec, common_shape
from cloneward.errors import InputError
from cloneward.loading.detect.probing import adapt, expected_shape, probed
from cloneward.loading.load import OpenedModel, describe_resizing, resizing_with_flags, with_threshold
from cloneward.models.libraries.metadata import SCALE
from cloneward.options.model import ModelOptions
from cloneward.targets.backend import Backend
from cloneward.targets.base import Target
from cloneward.targets.local import WrappedTarget
from cloneward.targets.outputs import OutputSpec
from cloneward.targets.preprocessing import Preprocessing
from cloneward_runtime.shape import ImageShape


class _Scaling(NamedTuple):
    pixel_range: tuple[float, float] = (0.0, 1.0)
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)


_RANGES = {"0..1": _Scaling(), "0..255": _Scaling((0.0, 255.0)), "-1..1": _Scaling((-1.0, 1.0))}
_GREY = {
    "the MNIST statistics": _Scaling(mean=(0.1307,), std=(0.3081,)),
    "the Fashion-MNIST statistics": _Scaling(mean=(0.286,), std=(0.353,)),
}
_COLOUR = {
    "the ImageNet statistics": _Scaling(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
    "the CIFAR-10 statistics": _Scaling(mean=(0.4914, 0.4822, 0.4465), std=(0.247, 0.2435, 0.2616)),
    # Not the data's true deviations, but copied into a great many training scripts.
    "the narrow CIFAR-10 statistics": _Scaling(mean=(0.4914, 0.4822, 0.4465), std=(0.2023, 0.1994, 0.201)),
    "the CIFAR-100 statistics": _Scaling(mean=(0.5071, 0.4865, 0.4409), std=(0.2673, 0.2564, 0.2762)),
    "Caffe's ImageNet mean": _Scaling((0.0, 255.0), mean=(123.68, 116.779, 103.939)),
}
_OWN_STATISTICS = "the data's own statistics"
_FOR_PHOTOS = ("the ImageNet statistics", "-1..1", "0..1", "0..255", "Caffe's ImageNet mean")
"""The most usual first. On photos, CIFAR's statistics cannot be told from ImageNet's."""
_SAME_STATISTICS = 0.03
_PHOTO_SIDE = 96
"""A model that takes this many pixels a side, or more, was made for photos."""
_SIDES = (224, 256, 299, 384, 160, 128, 96, 64, 32, 28)
"""Common input sizes, the most usual first."""
_MOST_ENLARGED = 1.5
_LARGEST_NATIVE = 512
_MARGIN = 224 / 256
FEWEST_IMAGES = 8


@dataclass(eq=False)
class Candidate:
    """A candidate is one way of feeding the model: a size, a crop, a scaling and a bit depth."""

    place: tuple[int, int, int]
    """How unusual its size, its crop and its scaling are, each counted from 0."""
    name: str
    """Of its scaling and its order of pixels."""
    target: Target
    preprocessing: Preprocessing
    resizing: ResizeSpec
    """It ends in the model's input, or in a smaller shape that the target scales up."""
    data: Dataset
    """The data, in this candidate's bit depth."""
    is_stated: bool = False
    """Whether the model or a flag states its scaling. Only one that makes fewer errors can replace it."""

    def __post_init__(self) -> None:
        self.framing = self.place[:2]
        self.is_large = min(self.target.shape[1:]) >= _PHOTO_SIDE
        self.for_photos = bool(self.data.pictures) and self.is_large
        self.is_rare = self.preprocessing.bgr or self.name.startswith(_OWN_STATISTICS)
        self.gain = abs(sum(self.preprocessing.affine()[0]))
        """How strong an input it makes of the same image."""

    def is_near(self, other: "Candidate") -> bool:
        """Whether they differ in one respect at most. Small images are cheap, so there all are near."""
        respects = sum(mine != theirs for mine, theirs in zip(self.place, other.place, strict=True))
        return respects <= 1 or not (self.is_large or other.is_large)

    def flags_against(self, others: Sequence["Candidate"]) -> str:
        """What to type to get this one, and none of the others."""
        steps, resizing, flags = self.preprocessing, self.resizing, self.preprocessing.flags
        if any(other.preprocessing.layout != steps.layout for other in others):
            flags += f" --layout {steps.layout}"
        if all(other.framing == self.framing for other in others):
            return flags
        if not resizing.crop:
            return f"{flags} --input-shape {steps.shape} --squash"
        offset = " --crop-offset floor" if resizing.crop_offset == "floor" else ""
        return f"{flags} --resize {resizing.resize} --crop {resizing.crop}{offset}"


def list_candidates(
    model: Target | Backend, opened: OpenedModel, data: Dataset, notes: list[str]
) -> list[Candidate]:
    """List the ways of feeding a model that are left open, the most usual first."""
    if isinstance(model, Backend):
        notes += model.notes
        return _of_backend(model, opened, data)
    flags = opened.flags  # a saved model or an endpoint leaves only the data's bit depth open
    resizing, plain = resizing_with_flags(model, flags), model.undefended
    if resizing.resize or resizing.window:
        source = "as the model says" if resizing == model.resizing else "as given"
        notes.append(f"Images are {describe_resizing(resizing)}, {source}.")
    elif _squashes(data.image_shapes, model.shape) and not (model.resizing or flags.squash):
        side = min(model.shape[1:])
        fix = f"If the model was made for central crops, give --resize {side} --crop {side}."
        notes.append(f"Images are {describe_resizing(resizing)}, which changes their aspect ratio. {fix}")
    depths = [data, data.stretched()] if data.stretched and not model.remote else [data]
    depths.sort(key=lambda depth: depth.white != resizing.white)
    steps = Preprocessing(shape=plain.input_shape)
    return [Candidate((0, 0, n), "", plain, steps, resizing, depth) for n, depth in enumerate(depths)]


def _of_backend(backend: Backend, opened: OpenedModel, data: Dataset) -> list[Candidate]:
    """Each size and crop, with each scaling and bit depth."""
    options, (forms, framings) = opened.options, _forms_and_framings(backend, opened, data)
    plain, first = forms[0], framings[0, 0][1]
    shape = first.shape or plain.shape
    photos = bool(data.pictures) and min(shape[1:]) >= _PHOTO_SIDE
    tried = [options]
    # timm keeps the config of the base through fine-tuning, so the usual scalings may replace its own.
    if backend.stated.inherited and options.states_scale and not opened.flags.states_scale:
        tried += [options.changed(**dict.fromkeys(SCALE))] if training_splits(data) else []
    depths = [data.stretched(), data] if data.stretched else [data]  # few models learnt from dark images
    found: dict[tuple[Preprocessing, Dataset], tuple[str, OutputSpec, bool]] = {}
    for given, depth, form in product(tried, depths, forms):
        images = depth.train or depth.test  # about four million values give the data's own statistics
        typical = images[:: max(1, len(images) * shape.size // 2**22)].resized(first)
        steps = form.preprocessing
        order = "" if form is plain else f", as {'x'.join(map(str, steps.dims))} in {steps.layout} order"
        for name, scaled in scalings(steps, given, typical, photos):
            with suppress(InputError):  # a wrong scale may overflow
                # Faint logits can pass for probabilities, so unless they are logits each scaling is probed.
                is_known = plain.output_spec.kind == "logits" or scaled == plain.preprocessing
                spec = plain.output_spec if is_known else probed(backend, scaled, options, plain.classes)[0]
                if spec.classes == plain.classes:
                    found.setdefault((scaled, depth), (name + order, spec, given.states_scale))
    if len(found) == len(depths) and not data.pictures and not training_splits(data):
        framings = {(0, 0): framings[0, 0]}  # arrays are seldom wrong enough to spend test images on
    candidates = []
    for framing, (taken, resizing) in framings.items():
        for n, ((scaled, depth), (name, spec, is_stated)) in enumerate(found.items()):
            steps = scaled.changed(shape=taken)
            target = with_threshold(WrappedTarget(backend, steps, spec, resizing.shape), options)
            candidates.append(Candidate((*framing, n), name, target, steps, resizing, depth, is_stated))
    return candidates


def training_splits(data: Dataset) -> list[Images]:
    """Return the splits that may decide something, which are the labelled ones that are not for testing."""
    splits = [split for split in (data.train, data.validation) if split and split.labels is not None]
    return splits if sum(map(len, splits)) >= FEWEST_IMAGES else []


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
        conventions = {"{:g}..{:g}".format(*plain.pixel_range): _Scaling(plain.pixel_range)}
    else:
        if photos and colour:
            conventions = {name: conventions[name] for name in _FOR_PHOTOS}
        if own := _own_statistics(images, list(conventions.values())):
            conventions[_OWN_STATISTICS] = own
    for bgr in (False, True) if colour and options.bgr is None else (plain.bgr,):
        step = -1 if bgr else 1
        for name, (pixel_range, mean, std) in conventions.items():
            scaled = plain.changed(pixel_range=pixel_range, mean=mean[::step], std=std[::step], bgr=bgr)
            yield f"{name}, blue first" if bgr else name, scaled


def _own_statistics(images: Images, known: list[_Scaling]) -> _Scaling | None:
    std, mean = torch.std_mean(images.floats(), dim=(0, 2, 3), correction=0)
    gaps = (torch.cat([mean - torch.tensor(each.mean), std - torch.tensor(each.std)]) for each in known)
    if any(gap.abs().max() < _SAME_STATISTICS for gap in gaps) or std.min() < _SAME_STATISTICS:
        return None
    means, stds = (tuple(round(value, 3) for value in values.tolist()) for values in (mean, std))
    return _Scaling(mean=means, std=stds)


def _forms_and_framings(
    backend: Backend, opened: OpenedModel, data: Dataset
) -> tuple[list[WrappedTarget], dict[tuple[int, int], tuple[ImageShape, ResizeSpec]]]:
    """The model in each order of pixels that it takes, and its input and resizing for each size and crop."""
    shapes, files, taken, options = data.image_shapes, bool(data.pictures), opened.taken, opened.options
    declared = options.states_framing and not opened.flags.states_framing
    thumbnails = all(max(shape[1:]) <= 64 for shape in shapes)  # made for a model, and given to it whole
    tiny = taken and thumbnails and _are_far_smaller(shapes, taken)
    if (declared and tiny) or (taken and not options.crop and (options.resize, options.resize) == taken[1:]):
        options = options.changed(resize=None, crop=None, resize_steps=None, squash=True)  # scaled up later
    if taken is None:
        found = common_shape([ResizeSpec.of(options, None).result(shape) for shape in shapes], [])
    elif expected_shape(taken, options) or (declared and not thumbnails):
        found = taken
    else:
        found = _within(taken, shapes)
    dims = backend.spec.dims or (None,)  # a torch module says nothing, and may yet fail on all sizes but one
    sized = taken or options.resize or options.crop or options.resize_steps
    free = not sized and dims.count(None) >= min(2, len(dims))
    inputs = _sizes(found, shapes, files) if free and not thumbnails else [taken or found]
    classes, errors = len(options.class_order or ()) or data.classes or None, []
    for shape in inputs:
        try:
            forms = adapt(backend, options, shape, classes)
            break
        except InputError as error:
            if error.__cause__ is None:  # it ran, so the size is not the trouble
                raise
            errors.append(error)
    else:
        raise errors[0]
    own, others, framings = forms[0].shape, inputs[len(errors) + 1 :], {}
    for size, shape in enumerate([own, *(other._replace(channels=own.channels) for other in others)]):
        native = not free or shape[1:] == found[1:]
        whole = ResizeSpec.of(options, _within(shape, [found]) if native else shape)
        for crop, resizing in enumerate(_crops(shape, whole, shapes, options, files or not native)):
            framings[size, crop] = shape, resizing
    return forms, framings


def _sizes(native: ImageShape, shapes: Sequence[ImageShape], files: bool) -> list[ImageShape]:
    """The inputs that a model of any size may be meant for, the one that wins a tie first."""
    shorter = sorted(min(shape[1:]) for shape in shapes)[len(shapes) // 2]
    likely = [side for side in _SIDES if side <= max(_MOST_ENLARGED * shorter, _SIDES[0])]
    common = [ImageShape(native.channels, side, side) for side in likely]
    prepared = len({shape[1:] for shape in shapes}) == 1 and native.height == native.width <= _SIDES[0]
    if not files or prepared or shorter * _MOST_ENLARGED < _SIDES[0]:
        return list(dict.fromkeys([native, *common]))
    return list(dict.fromkeys([*common, native] if max(native[1:]) <= _LARGEST_NATIVE else common))


def _crops(
    taken: ImageShape, whole: ResizeSpec, shapes: Sequence[ImageShape], options: ModelOptions, files: bool
) -> list[ResizeSpec]:
    """The resizings to one size, the one that wins a tie first. `whole` is the one that crops nothing."""
    side, oblong = taken.height, _squashes(shapes, taken)
    if options.states_framing or _are_far_smaller(shapes, taken) or side != taken.width:
        return [whole]
    # A plain crop is mostly written by hand, with //. The margin is torchvision's recipe.
    central = ResizeSpec(taken, side, side, whole.interpolation, options.crop_offset or "floor")
    margin = ResizeSpec(taken, int(side / _MARGIN), side, whole.interpolation, whole.crop_offset)
    found, photos = [whole, central] if oblong else [whole], side >= _PHOTO_SIDE
    if photos and files and (oblong or whole.shape == taken):
        # Even if these photos are square, those of a pool or a caller may not be.
        found = [central, whole] if oblong else [central]
    if photos and (files or any(shape[1:] != taken[1:] for shape in shapes)):
        found.append(margin)
    return found


def _within(ceiling: ImageShape, shapes: Sequence[ImageShape]) -> ImageShape:
    """The shape for the images: that of the `ceiling`, unless they are smaller and stay so."""
    channels, height, width = ceiling
    kept = [ImageShape(channels, h, w) if h <= height and w <= width else ceiling for _, h, w in shapes]
    shape = common_shape(kept, [])
    return ceiling if max(shape[1:]) == LARGEST_COMMON_SIDE < max(height, width) else shape


def _are_far_smaller(shapes: Sequence[ImageShape], taken: ImageShape) -> bool:
    return all(2 * max(shape[1:]) <= taken.height for shape in shapes)


def _squashes(shapes: Sequence[ImageShape], taken: ImageShape) -> bool:
    return any(abs(width * taken.height / (height * taken.width) - 1) > 0.02 for _, height, width in shapes)
