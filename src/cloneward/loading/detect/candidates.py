"""The ways of feeding a model that its own statements, the flags and the data leave open."""

from contextlib import suppress
from dataclasses import dataclass, replace

from cloneward.data.decode.image_files import common_shape
from cloneward.data.images import Images
from cloneward.data.scan import Scan
from cloneward.devices import one_thread
from cloneward.errors import InputError
from cloneward.loading.detect.class_mapping import class_count
from cloneward.loading.detect.input_layout import adapt, input_forms, probed
from cloneward.loading.detect.normalisations import photo_variants, variants
from cloneward.loading.detect.size_and_crop import (
    Framing,
    are_thumbnails,
    crops,
    sizes,
    stated_resizing,
    within,
)
from cloneward.loading.formats.state_dicts import StateDict
from cloneward.options.model import ModelOptions
from cloneward.shape import ImageShape
from cloneward.targets.backends.base import Backend
from cloneward.targets.outputs import OutputSpec
from cloneward.targets.preprocessing import Preprocessing
from cloneward.targets.wrapped import WrappedTarget


@dataclass(frozen=True)
class CandidateSpace:
    """What the model, the flags and the data leave open. The first of each list wins a tie."""

    forms: list[WrappedTarget]
    """The model in each order of pixels that it takes, at the first size."""
    sizes: list[list[Framing]]
    """The framings at each size."""
    options: ModelOptions
    files: bool
    """Whether the images come as photos do. Arrays have been prepared for the model more often than not."""

    @property
    def first(self) -> Framing:
        return self.sizes[0][0]

    @property
    def framings(self) -> list[Framing]:
        return [framing for size in self.sizes for framing in size]

    def races(self, framing: Framing) -> bool:
        return self.files and framing.for_photos

    def scalings(self, framing: Framing, images: Images) -> dict[str, Preprocessing]:
        """Each by name, in each order of pixels. `images` give the data's own statistics."""
        plain = self.forms[0]
        found: dict[str, Preprocessing] = {}
        for form in self.forms:
            steps = form.preprocessing.changed(shape=framing.taken)
            order = "" if form is plain else f", as {'x'.join(map(str, steps.dims))}"
            order += " with channels last" * (form is not plain and steps.layout == "nhwc")
            named = (photo_variants if self.races(framing) else variants)(steps, self.options, images)
            found |= {name + order: scaling for name, scaling in named}
        return found

    def target(self, framing: Framing, steps: Preprocessing, output_spec: OutputSpec) -> WrappedTarget:
        return WrappedTarget(
            self.forms[0].backend, steps.changed(shape=framing.taken), output_spec, framing.shape
        )

    def plain(self, framing: Framing) -> WrappedTarget:
        return self.target(framing, self.forms[0].preprocessing, self.forms[0].output_spec)

    def candidates(self, framing: Framing, images: Images) -> dict[str, WrappedTarget]:
        plain, scalings = self.forms[0], self.scalings(framing, images)
        if self.races(framing) and self._has_one_output_spec(list(scalings.values())):
            return {name: self.target(framing, steps, plain.output_spec) for name, steps in scalings.items()}
        candidates = {}
        for name, steps in scalings.items():
            # Faint logits can pass for probabilities, so each scale gets a probe of its own.
            with suppress(InputError):
                output_spec, _ = probed(plain.backend, steps, self.options, plain.classes)
                if output_spec.classes == plain.classes:
                    candidates[name] = self.target(framing, steps, output_spec)
        return candidates

    def _has_one_output_spec(self, scalings: list[Preprocessing]) -> bool:
        """Logits stay logits. Anything else must also hold for the strongest input."""
        plain = self.forms[0]
        if plain.output_spec.kind == "logits" or len(scalings) == 1:
            return True
        strongest = max(scalings, key=lambda steps: sum(steps.affine()[0]))
        with suppress(InputError):
            return probed(plain.backend, strongest, self.options, plain.classes)[0] == plain.output_spec
        return False


def expected_shape(model: Backend | StateDict, options: ModelOptions) -> ImageShape | None:
    """The shape that images get whatever their own, which helps to read arrays. Small ones may stay small."""
    shape = _stated_shape(model, options)
    scales_up = shape and not options.crop and (options.resize, options.resize) == shape[1:]
    # Flat rows can only be read as oblong images if their shape is known.
    oblong = shape and shape.height != shape.width and shape.size < 2**14
    return shape if oblong or options.crop or (options.resize and not scales_up) else None


def open_space(
    model: Backend | StateDict, scan: Scan, flags: ModelOptions, options: ModelOptions
) -> tuple[CandidateSpace, str]:
    """`options` are the `flags` with what the model adds. Also gives, in words, who stated the framing."""
    shapes, taken, files = scan.shapes(), _stated_shape(model, options), bool(scan.pictures)
    given = flags.resize or flags.crop or flags.squash
    declared = not given and bool(options.resize or options.crop or options.squash)
    origin = "as given" if given else "as the model says" if declared else "by default"
    tiny = taken and are_thumbnails(shapes) and all(2 * max(shape[1:]) <= taken.height for shape in shapes)
    if (declared and tiny) or (taken and not options.crop and (options.resize, options.resize) == taken[1:]):
        options = options.changed(resize=None, crop=None, squash=True)  # the wrapper scales up
    notes: list[str] = []
    if taken is None:
        found = common_shape([stated_resizing(None, options).result(shape) for shape in shapes], notes)
    elif expected_shape(model, options) or (declared and not are_thumbnails(shapes)):
        found = taken
    else:
        found = within(taken, shapes, notes)
    backend = model if isinstance(model, Backend) else model.backend(options, found)
    free = taken is None and not (options.resize or options.crop) and _takes_any_size(backend, options)
    inputs = sizes(found, shapes, files) if free and not are_thumbnails(shapes) else [taken or found]
    forms, place = _first_that_runs(backend, options, inputs, class_count(scan.data, options.class_order))

    own = forms[0].shape
    inputs = [own, *(shape._replace(channels=own.channels) for shape in inputs[place + 1 :])]
    framings = []
    for shape in inputs:
        native = not free or shape[1:] == found[1:]
        whole = Framing(shape, stated_resizing(within(shape, [found], []) if native else shape, options))
        framings.append(crops(whole, shapes, options, files or not native))
    if len(inputs) == 1 and framings[0][0].shape[1:] == found[1:] and not framings[0][0].resizing.crop:
        scan.data = replace(scan.data, notes=(*scan.data.notes, *notes))
    return CandidateSpace(forms, framings, options, files), origin


def _first_that_runs(
    backend: Backend, options: ModelOptions, inputs: list[ImageShape], classes: int | None
) -> tuple[list[WrappedTarget], int]:
    errors = []
    for place, shape in enumerate(inputs):
        try:
            with one_thread():  # as in the trial, so that onnxruntime opens the graph once
                return adapt(backend, options, shape, classes), place
        except InputError as error:
            if error.__cause__ is None and len(inputs) > 1:  # it ran, so the size is not the trouble
                raise
            errors.append(error)
    raise errors[0]


def _stated_shape(model: Backend | StateDict, options: ModelOptions) -> ImageShape | None:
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


def _takes_any_size(backend: Backend, options: ModelOptions) -> bool:
    """As far as it says. A torch module says nothing, and may yet fail on all sizes but one."""
    odd = ImageShape(3, 37, 41)
    with suppress(InputError):
        return input_forms(backend.spec, options, backend.name, odd)[0].shape[1:] == odd[1:]
    return False
