"""A model and its data, opened together so that each decides what the other leaves open."""

import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from cloneward.data.decode.image_files import common_shape
from cloneward.data.images import Dataset, Images
from cloneward.data.load import open_images, scan_data
from cloneward.data.resize import ResizeSpec
from cloneward.data.scan import Scan
from cloneward.loading.detect.candidates import expected_shape, open_space
from cloneward.loading.detect.class_mapping import ClassMapping, class_count
from cloneward.loading.detect.preprocessing import DetectionResult, check_classes_only, detect_preprocessing
from cloneward.loading.detect.quirks import Warnings, quirks
from cloneward.loading.detect.size_and_crop import describe_resizing, is_oblong, stated_resizing
from cloneward.loading.load import open_model
from cloneward.options.endpoint import EndpointOptions, is_url
from cloneward.options.model import ModelOptions
from cloneward.progress import Progress, silent
from cloneward.shape import ImageShape
from cloneward.targets.base import Target


@dataclass(frozen=True)
class Inputs:
    target: Target
    data: Dataset
    """In the target's shape, and with its classes numbered as the target's are."""
    resizing: ResizeSpec
    """Brings further images to the target's shape."""
    notes: tuple[str, ...] = ()
    warnings: Warnings = ()
    class_mapping: ClassMapping | None = field(default=None, repr=False)

    def open_labelled(
        self, source: Any, progress: Progress = silent, notes: list[str] | None = None
    ) -> Images:
        """More images of the same classes, such as a validation set, resized and numbered like the data."""
        class_mapping = self.class_mapping or ClassMapping.of(self.target, self.data, None)
        return class_mapping.relabel(
            open_images(source, self.resizing, progress, class_mapping.data_names, "validation", notes)
        )


def open_inputs(
    model: Any,
    data: Any,
    options: ModelOptions,
    endpoint: EndpointOptions | None = None,
    progress: Progress = silent,
) -> Inputs:
    """Scan the data, choose one preprocessing, and resize the images. Files are decoded when used."""
    notes: tuple[str, ...]
    opened, stated = (None, options) if is_url(model) else open_model(model, options)
    if opened is None or isinstance(opened, Target):
        shape = ImageShape(*stated.input_shape) if stated.input_shape else None
        scan = scan_data(data, shape if opened is None else opened.shape, progress)
        target = opened or _connect(model, scan, options, endpoint or EndpointOptions())
        detect, notes = partial(_resize_for_known, target, scan, options, progress), ()
    else:
        scan = scan_data(data, expected_shape(opened, stated), progress)
        space, origin = open_space(opened, scan, options, stated)
        target = space.forms[0]
        detect, notes = partial(detect_preprocessing, space, scan, origin, progress), target.backend.notes
    given = scan.data
    class_mapping = ClassMapping.of(target, given, stated.class_order, bool(scan.pictures))
    scan.data = class_mapping.apply(given)
    detected = detect()
    if detected.tried and (refitted := class_mapping.refitted(given, *detected.tried)):
        # The preprocessing was judged by the wrong labels.
        class_mapping, scan.data = refitted, refitted.apply(given)
        detected = detect()
    target = _annotated_target(detected, detected.target is model)
    notes += detected.notes + class_mapping.notes
    warnings = quirks(target) + detected.warnings
    return Inputs(target, detected.data, detected.resizing, notes, warnings, class_mapping)


def _connect(url: str, scan: Scan, options: ModelOptions, endpoint: EndpointOptions) -> Target:
    """The data comes first: it may be all that tells the shape and the classes, and it costs no query."""
    from cloneward.loading.endpoint import connect

    resizing = stated_resizing(ImageShape(*options.input_shape) if options.input_shape else None, options)
    shape = common_shape([resizing.result(shape) for shape in scan.shapes()], [])
    return connect(url, options, endpoint, shape, class_count(scan.data, options.class_order))


def _resize_for_known(
    target: Target, scan: Scan, options: ModelOptions, progress: Progress
) -> DetectionResult:
    """A saved model or an endpoint. No crop is tried: the flags count, or else its own resizing."""
    own: ResizeSpec | None = target.resizing or getattr(target, "original", target).resizing
    resizing = stated_resizing(target.shape, options)
    if own:
        steps = resizing if options.resize or options.crop or options.squash else own.ending_in(target.shape)
        interpolation, offset = options.interpolation or own.interpolation, options.crop_offset
        resizing = replace(steps, interpolation=interpolation, crop_offset=offset or steps.crop_offset)
    notes = []
    if resizing.resize or resizing.crop:
        origin = "as the model says" if resizing == own else "as given"
        notes.append(f"Images are {describe_resizing(resizing)}, {origin}.")
    elif (
        not own
        and not options.squash
        and any(is_oblong(shape, target.shape) for shape in scan.sampled_shapes)
    ):
        side = min(target.shape[1:])
        notes.append(
            f"Images are {describe_resizing(resizing)}, which changes their aspect ratio. "
            f"If the model was made for central crops, give --resize {side} --crop {side}."
        )
    return replace(check_classes_only(target, resizing, scan.fitted(resizing, progress)), notes=tuple(notes))


def _annotated_target(detected: DetectionResult, is_callers: bool) -> Target:
    """The target with what was learnt of it, so that a model that is saved from it needs no flags."""
    target, names = detected.target, detected.data.class_names
    if is_callers:
        if target.remote or not type(target).__module__.startswith("cloneward."):
            return target  # it may count its calls, which a copy would hide, and it cannot be saved anyway
        target = copy.copy(target)
    target.resizing = detected.resizing
    misordered = "class-order" in dict(detected.warnings)
    if not target.class_names and names and len(names) == target.classes and not misordered:
        target.class_names = names
    return target
