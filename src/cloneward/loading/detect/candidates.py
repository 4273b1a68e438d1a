"""The ways of feeding a model that are left open, and the labelled images on which they are tried."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial

import torch
from torch import Tensor

from cloneward.data.decode import common_shape
from cloneward.data.images import Dataset, Images
from cloneward.data.resize import ResizeSpec
from cloneward.data.splits import concatenate
from cloneward.devices import one_thread
from cloneward.errors import InputError
from cloneward.loading.detect.conventions import (
    OWN_STATISTICS,
    Framing,
    are_thumbnails,
    crops,
    describe_resizing,
    is_oblong,
    scalings,
    sizes,
    within,
)
from cloneward.loading.detect.input_layout import adapt, expected_shape, input_forms, probed
from cloneward.loading.load import OpenedModel, resizing_with_flags, with_threshold
from cloneward.options.model import ModelOptions
from cloneward.randomness import generator
from cloneward.targets.backend import Backend
from cloneward.targets.base import Target
from cloneward.targets.local import WrappedTarget
from cloneward.targets.outputs import OutputSpec
from cloneward.targets.preprocessing import Preprocessing
from cloneward_runtime.shape import ImageShape

FEWEST = 8
_MOST = 8192
"""Two candidates that so many images cannot tell apart are within a point of each other."""
_MOST_VALUES = 2**28
_CLASSES_AT_ONCE = 12
_IMAGES_AT_ONCE = 4
"""Of many classes, a dozen come first with this many images each, so that a wrong class order shows early."""


@dataclass(frozen=True, eq=False)
class Candidate:
    """A candidate is one way of feeding the model: a size, a crop, a scaling and a bit depth."""

    place: tuple[int, int, int]
    """How unusual its size, its crop and its scaling are, each counted from 0."""
    name: str
    """Of its scaling and its order of pixels."""
    preprocessing: Preprocessing
    framing: Framing
    data: Dataset
    """The data, in this candidate's bit depth."""
    build: Callable[[], Target]

    @cached_property
    def target(self) -> Target:
        return self.build()

    @property
    def for_photos(self) -> bool:
        return bool(self.data.pictures) and self.framing.for_photos

    @property
    def is_rare(self) -> bool:
        return self.preprocessing.bgr or self.name.startswith(OWN_STATISTICS)

    @property
    def gain(self) -> float:
        """How strong an input it makes of the same image."""
        return abs(sum(self.preprocessing.affine()[0]))

    def is_near(self, other: "Candidate") -> bool:
        """Whether they differ in one respect at most. Small images are cheap, so there all are near."""
        respects = sum(mine != theirs for mine, theirs in zip(self.place, other.place, strict=True))
        return respects <= 1 or not (self.framing.for_photos or other.framing.for_photos)

    def flags_against(self, others: Sequence["Candidate"]) -> str:
        """What to type to get this one, and none of the others."""
        flags = [self.preprocessing.flags]
        if any(other.preprocessing.layout != self.preprocessing.layout for other in others):
            flags.append(f"--layout {self.preprocessing.layout}")
        if any(other.framing != self.framing for other in others):
            flags.append(self.framing.flags)
        return " ".join(flags)


def settled_candidates(
    target: Target, flags: ModelOptions, data: Dataset, notes: list[str]
) -> list[Candidate]:
    """List the candidates of a saved model or an endpoint, which leave only the data's bit depth open."""
    resizing, plain = resizing_with_flags(target, flags), target.undefended
    squashes = any(is_oblong(own, target.shape) for own in data.image_shapes)
    if resizing.resize or resizing.window:
        source = "as the model says" if resizing == target.resizing else "as given"
        notes.append(f"Images are {describe_resizing(resizing)}, {source}.")
    elif squashes and not (target.resizing or flags.squash):
        side = min(target.shape[1:])
        notes.append(
            f"Images are {describe_resizing(resizing)}, which changes their aspect ratio. "
            f"If the model was made for central crops, give --resize {side} --crop {side}."
        )
    steps, framing = Preprocessing(shape=plain.input_shape), Framing(plain.input_shape, resizing)
    depths = [data, data.stretched()] if data.stretched and not target.remote else [data]
    depths.sort(key=lambda depth: depth.white != resizing.white)
    return [Candidate((0, 0, n), "", steps, framing, each, lambda: plain) for n, each in enumerate(depths)]


def open_candidates(
    backend: Backend, opened: OpenedModel, data: Dataset, notes: list[str]
) -> list[Candidate]:
    """List every size, crop, scaling and bit depth that is left open, the most usual first."""
    options = opened.options
    forms, framings = _forms_and_framings(backend, opened, data, notes)
    plain, first = forms[0], framings[0][0]
    depths = [data.stretched(), data] if data.stretched else [data]  # few models learnt from dark images
    photos, found = bool(data.pictures) and first.for_photos, []
    for depth in depths:
        images = depth.train or depth.test  # about four million values give the data's own statistics
        typical = images[:: max(1, len(images) * first.shape.size // 2**22)].resized(first.resizing)
        for form in forms:
            steps = form.preprocessing
            order = "" if form is plain else f", as {'x'.join(map(str, steps.dims))} in {steps.layout} order"
            found += [(name + order, each, depth) for name, each in scalings(steps, options, typical, photos)]
    if len(found) == len(depths) and not data.pictures and not training_splits(data):
        framings = [[first]]  # arrays are seldom wrong enough to spend test images on

    @cache
    def output_spec(steps: Preprocessing) -> OutputSpec:
        """Faint logits can pass for probabilities, so unless they are logits each scaling is probed."""
        if plain.output_spec.kind == "logits" or steps == plain.preprocessing:
            return plain.output_spec
        with one_thread():
            spec, _ = probed(plain.backend, steps, options, plain.classes)
        if spec.classes != plain.classes:
            raise InputError(f"{plain.name}'s number of classes changes with the scale of its input.")
        return spec

    def build(steps: Preprocessing, framing: Framing) -> Target:
        sized = steps.changed(shape=framing.taken)
        return with_threshold(WrappedTarget(plain.backend, sized, output_spec(steps), framing.shape), options)

    return [
        Candidate((size, crop, scaling), name, steps, framing, depth, partial(build, steps, framing))
        for size, at_size in enumerate(framings)
        for crop, framing in enumerate(at_size)
        for scaling, (name, steps, depth) in enumerate(found)
    ]


def _forms_and_framings(
    backend: Backend, opened: OpenedModel, data: Dataset, notes: list[str]
) -> tuple[list[WrappedTarget], list[list[Framing]]]:
    """The model in each order of pixels that it takes, and the framings at each size."""
    shapes, files, taken, options = data.image_shapes, bool(data.pictures), opened.taken, opened.options
    declared = options.states_framing and not opened.flags.states_framing
    tiny = taken and are_thumbnails(shapes) and all(2 * max(shape[1:]) <= taken.height for shape in shapes)
    if (declared and tiny) or (taken and not options.crop and (options.resize, options.resize) == taken[1:]):
        options = options.changed(resize=None, crop=None, resize_steps=None, squash=True)  # scaled up later
    if taken is None:
        found = common_shape([ResizeSpec.of(options, None).result(shape) for shape in shapes], notes)
    elif expected_shape(taken, options) or (declared and not are_thumbnails(shapes)):
        found = taken
    else:
        found = within(taken, shapes, notes)
    sized = taken or options.resize or options.crop or options.resize_steps
    free = not sized and _takes_any_size(backend, options)
    inputs = sizes(found, shapes, files) if free and not are_thumbnails(shapes) else [taken or found]
    classes = len(options.class_order or ()) or data.classes or None
    forms, place = _first_that_runs(backend, options, inputs, classes)

    own = forms[0].shape
    inputs = [own, *(shape._replace(channels=own.channels) for shape in inputs[place + 1 :])]
    framings = []
    for shape in inputs:
        native = not free or shape[1:] == found[1:]
        whole = Framing(shape, ResizeSpec.of(options, within(shape, [found], []) if native else shape))
        framings.append(crops(whole, shapes, options, files or not native))
    if len(inputs) > 1 or framings[0][0].shape[1:] != found[1:] or framings[0][0].resizing.window:
        notes.clear()  # they tell of the common shape, which the images do not get
    return forms, framings


def _first_that_runs(
    backend: Backend, options: ModelOptions, inputs: list[ImageShape], classes: int | None
) -> tuple[list[WrappedTarget], int]:
    errors = []
    for place, shape in enumerate(inputs):
        try:
            with one_thread():  # as in the search, so that onnxruntime opens the graph once
                return adapt(backend, options, shape, classes), place
        except InputError as error:
            if error.__cause__ is None and len(inputs) > 1:  # it ran, so the size is not the trouble
                raise
            errors.append(error)
    raise errors[0]


def _takes_any_size(backend: Backend, options: ModelOptions) -> bool:
    """As far as it says. A torch module says nothing, and may yet fail on all sizes but one."""
    odd = ImageShape(3, 37, 41)
    with suppress(InputError):
        return input_forms(backend.spec, options, backend.name, odd)[0].shape[1:] == odd[1:]
    return False


def training_splits(data: Dataset) -> list[Images]:
    """Return the splits that may decide something, which are the labelled ones that are not for testing."""
    splits = [split for split in (data.train, data.validation) if split and split.labels is not None]
    return splits if sum(map(len, splits)) >= FEWEST else []


def balanced_sample(splits: list[Images]) -> Images:
    """Return images of these splits in which the classes take turns, until the rarer ones run out."""
    samples = [split[_balanced_order(split)] for split in splits if split.shape == splits[0].shape]
    if len(samples) == 1:
        return samples[0]
    joined = concatenate(samples)
    return joined[_balanced_order(joined)]


def labels_of(images: Images) -> Tensor:
    """Return the labels of images that are known to have them."""
    assert images.labels is not None
    return images.labels


def _balanced_order(images: Images) -> Tensor:
    rng = generator("search")
    shuffled = torch.randperm(len(images), generator=rng)
    present, labels = labels_of(images)[shuffled].unique(return_inverse=True)
    labels, by_class = torch.randperm(len(present), generator=rng)[labels].sort(stable=True)
    sizes = labels.bincount()
    turn = torch.arange(len(labels)) - (sizes.cumsum(0) - sizes)[labels]
    group = turn // _IMAGES_AT_ONCE * len(present) + labels // _CLASSES_AT_ONCE
    order = shuffled[by_class[(group * _IMAGES_AT_ONCE + turn % _IMAGES_AT_ONCE).argsort(stable=True)]]
    return order[: _MOST if images.lazy else min(_MOST, _MOST_VALUES // images.shape.size)]
