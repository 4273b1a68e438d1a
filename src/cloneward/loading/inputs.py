"""A model and its data, opened together so that each settles what the other leaves open."""

from dataclasses import dataclass, field, replace
from typing import Any

from cloneward.data.fitting import Fit
from cloneward.data.images import Dataset, Images
from cloneward.data.pictures import LARGEST_COMMON_SIDE
from cloneward.data.sources import open_data, open_images
from cloneward.errors import InputError
from cloneward.loading.labelling import Labelling, class_count
from cloneward.loading.settling import check_classes_only, settle
from cloneward.loading.sources import open_model
from cloneward.loading.state_dicts import StateDict
from cloneward.options.endpoint import EndpointOptions, is_url
from cloneward.options.model import ModelOptions
from cloneward.progress import Progress, silent
from cloneward.shape import ImageShape
from cloneward.targets.adapted import AdaptedTarget
from cloneward.targets.base import Target
from cloneward.targets.forms import adapt, input_forms
from cloneward.targets.runner import Runner


@dataclass(frozen=True)
class Inputs:
    target: Target
    data: Dataset
    """In the target's shape, and with its classes numbered as the target's are."""
    fit: Fit
    """Brings further images to the target's shape."""
    notes: tuple[str, ...] = ()
    warnings: tuple[tuple[str, str], ...] = ()
    """Each a check's id and its message."""
    labelling: Labelling | None = field(default=None, repr=False)

    def open_labelled(self, source: Any, progress: Progress = silent) -> Images:
        """More images of the same classes, such as a validation set, fitted and numbered like the data."""
        labelling = self.labelling or Labelling.of(self.target, self.data, None)
        return labelling.relabel(open_images(source, self.fit, progress, labelling.data_names, "validation"))


def open_inputs(
    model: Any,
    data: Any,
    options: ModelOptions,
    endpoint: EndpointOptions | None = None,
    progress: Progress = silent,
) -> Inputs:
    forms: list[AdaptedTarget] = []
    if is_url(model):
        target, dataset = _open_endpoint(model, data, options, endpoint or EndpointOptions(), progress)
    else:
        opened, options = open_model(model, options)
        if isinstance(opened, Target):
            target = opened
            dataset = open_data(data, Fit(target.shape, options.resize, options.crop), progress)
        else:
            forms, dataset, options = _open_together(opened, data, options, progress)
            target = forms[0]
    labelling = Labelling.of(target, dataset, options.class_order)
    dataset = labelling.apply(dataset)
    settled = settle(forms, dataset, options, progress) if forms else check_classes_only(target, dataset)
    fit = Fit(target.shape, options.resize, options.crop)
    notes = settled.notes + labelling.notes
    return Inputs(settled.target, settled.data, fit, notes, settled.warnings, labelling)


def _open_endpoint(
    url: str, source: Any, options: ModelOptions, endpoint: EndpointOptions, progress: Progress
) -> tuple[Target, Dataset]:
    """The data comes first: it may be all that tells the shape and the classes, and it costs no query."""
    from cloneward.targets.endpoint import connect

    fit = Fit(ImageShape(*options.input_shape) if options.input_shape else None, options.resize, options.crop)
    data = open_data(source, fit, progress)
    target = connect(url, options, endpoint, data.test.shape, _classes(data, options))
    if target.shape != data.test.shape:
        data = open_data(source, replace(fit, shape=target.shape), progress)
    return target, data


def _classes(data: Dataset, options: ModelOptions) -> int | None:
    return len(options.class_order) if options.class_order else class_count(data)


def _open_together(
    model: Runner | StateDict, source: Any, options: ModelOptions, progress: Progress
) -> tuple[list[AdaptedTarget], Dataset, ModelOptions]:
    """The model in each order of pixels that it takes, and the data in their shape."""
    taken = _stated_shape(model, options)
    if taken and not options.crop and (options.resize, options.resize) == taken[1:]:
        options = options.changed(resize=None)  # the adapter scales up, and the data stays small
    resize, crop = options.resize, options.crop
    data = open_data(source, _fit_within(taken, resize, crop), progress)
    found = data.test.shape
    if taken and max(found[1:]) == LARGEST_COMMON_SIDE < max(taken[1:]):
        data = open_data(source, Fit(taken, resize, crop), progress)  # mixed sizes were scaled down too far
    runner = model if isinstance(model, Runner) else model.runner(options, found)
    forms = adapt(runner, options, taken or found, _classes(data, options))
    data = open_data(data, _Within(ceiling=forms[0].shape))
    shape = data.test.shape
    forms = [AdaptedTarget(runner, form.preprocessing, form.reading, shape) for form in forms]
    return forms, data, options


def _stated_shape(model: Runner | StateDict, options: ModelOptions) -> ImageShape | None:
    """The model's image shape, if it is beyond doubt before the data is seen."""
    if options.input_shape:
        return ImageShape(*options.input_shape)
    if isinstance(model, StateDict):
        return None
    try:
        forms = input_forms(model.spec, options, model.name)
    except InputError:
        return None
    shapes = {form.shape for form in forms if form.form != "flat"}
    return shapes.pop() if len(shapes) == 1 else None


def _fit_within(shape: ImageShape | None, resize: int | None, crop: int | None) -> Fit:
    # Flat rows can only be read as oblong images by a Fit that knows their shape.
    if shape is None or resize or crop or (shape.height != shape.width and shape.size < 2**14):
        return Fit(shape, resize, crop)
    return _Within(ceiling=shape)


@dataclass(frozen=True)
class _Within(Fit):
    """Brings images to the model's channels and down to its size, but never up."""

    ceiling: ImageShape = field(kw_only=True)

    def result(self, shape: ImageShape) -> ImageShape:
        smaller = shape.height <= self.ceiling.height and shape.width <= self.ceiling.width
        return self.shape or (shape._replace(channels=self.ceiling.channels) if smaller else self.ceiling)
