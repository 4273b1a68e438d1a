"""A model and its data, opened together so that each decides what the other leaves open."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from cloneward.data.images import Dataset, Images
from cloneward.data.load import open_images, resize_data, scan_data
from cloneward.data.resize import ResizeSpec
from cloneward.loading.detect.candidates import FEWEST_IMAGES, Candidate, list_candidates, training_splits
from cloneward.loading.detect.class_order import ClassMapping, order_warning
from cloneward.loading.detect.probing import Warnings, quirks
from cloneward.loading.detect.search import Search, SearchOutcome, Splits
from cloneward.loading.load import OpenedModel, describe_resizing, open_model, with_threshold
from cloneward.loading.remembered import Settled, remember
from cloneward.options.model import EndpointOptions, ModelOptions
from cloneward.progress import ProgressCallback, silent
from cloneward.randomness import generator
from cloneward.targets.backend import Backend
from cloneward.targets.base import Target
from cloneward.targets.local import WrappedTarget

_SCALING_FLAGS = "--pixel-range, --mean, --std, --bgr and --layout"
_ALL_FLAGS = "--input-shape, --resize, --crop, --squash, " + _SCALING_FLAGS


@dataclass(frozen=True)
class Inputs:
    """The inputs of a command are a model and its data, which suit each other."""

    target: Target
    data: Dataset
    """In the target's shape, and with its classes numbered as the target's are."""
    resizing: ResizeSpec
    """Brings further images to the target's shape."""
    class_mapping: ClassMapping = field(repr=False)
    notes: tuple[str, ...] = ()
    warnings: Warnings = ()

    def open_pool(self, source: Any, progress: ProgressCallback, notes: list[str]) -> Images | None:
        """Unrelated images, if any were given, resized like the data."""
        if source is None:
            return None
        return open_images(source, self.resizing, progress, notes=notes, white=self.data.white)

    def open_labelled(self, source: Any, progress: ProgressCallback, notes: list[str]) -> Images:
        """More images of the same classes, such as a validation set, resized and numbered like the data."""
        names, white = self.class_mapping.data_names, self.data.white
        images = open_images(source, self.resizing, progress, names, "validation", notes, white)
        return self.class_mapping.relabel(images)


def open_inputs(
    model: Any,
    data: Any,
    options: ModelOptions,
    endpoint: EndpointOptions | None = None,
    progress: ProgressCallback = silent,
) -> Inputs:
    """Open the model, scan the data, detect what they leave open, and resize the images to suit."""
    opened = open_model(model, options, endpoint)
    found = _detect(opened, scan_data(data, opened.expected, progress), progress)
    resized = found.class_mapping.apply(resize_data(found.data, found.resizing, progress))

    target, names = found.target, found.class_mapping.names
    # A caller's endpoint or subclass may count its calls, which a copy would hide. Neither can be saved.
    if not (target is model and (target.remote or not type(target).__module__.startswith("cloneward."))):
        target = target.changed(resizing=found.resizing)  # so a model saved from it needs no flags
        if len(names or ()) == target.classes and "class-order" not in dict(found.warnings):
            target.class_names = target.class_names or names
    return replace(found, target=target, data=resized, warnings=quirks(target) + found.warnings)


def _detect(opened: OpenedModel, data: Dataset, progress: ProgressCallback) -> Inputs:
    """Find what the flags and the model leave open, and remember it. The data is not yet resized."""
    model, notes = opened.build(data), list[str]()
    if isinstance(model, Target):
        model = with_threshold(model, opened.flags)
    candidates = list_candidates(model, opened, data, notes)
    classes = ClassMapping.of(candidates[0].target, data, opened.options.class_order)
    splits, scored = _labelled_splits(candidates, notes)

    # With nothing to try them on, 16-bit pixels are read as they are.
    outcome, misordered = SearchOutcome(winner=[each.data for each in candidates].index(data)), None
    if splits[data] and not candidates[0].target.remote:
        search = Search(candidates, splits, classes, progress)
        outcome = search.once()
        labels, predicted = search.labels[: len(outcome.predicted)], torch.tensor(outcome.predicted)
        classes = classes.refitted(labels, predicted)
        misordered = order_warning(classes.places(labels), predicted, classes.names, classes.classes)
    chosen, *rivals = (candidates[place] for place in (outcome.winner, *outcome.rivals[:2]))
    left_open = [each for each in candidates if each.is_stated or not chosen.is_stated]
    how, doubt = _certainty(outcome, [chosen, *rivals], left_open)
    found = {"class-order": misordered, "preprocessing-ambiguous": doubt}
    warnings = tuple((check, message) for check, message in found.items() if message)

    resizing = chosen.resizing
    resizing = replace(resizing, white=chosen.data.white, dim=resizing.dim or bool(chosen.data.stretched))
    if isinstance(model, Backend):
        if candidates[0].is_stated and not chosen.is_stated:
            notes.append(f"The model does clearly worse with the scaling in {model.stated.source}.")
        model, flags = _described(chosen, left_open, opened, how, bool(doubt)), _open_flags(left_open)
        notes.append(f"The model {model.description}." + (f" {flags} override this." if flags else ""))
        if flags:  # for the commands that have no data. A doubt revokes what was found before.
            remember(model, opened.flags, None if warnings else Settled.of(model, resizing))
    if outcome.alike and not doubt:
        low, high = candidates[outcome.alike[0]].preprocessing.pixel_range
        notes.append(
            f"The model does about as well on pixels in {low:g}..{high:g}, but a hardened one takes only the "
            f"scale that it was fitted on. If your callers send those, give --pixel-range {low:g} {high:g}."
        )
    data = chosen.data if scored is None else replace(chosen.data, test=chosen.data.test[scored])
    return Inputs(model, data, resizing, classes, (*notes, *classes.notes), warnings)


def _labelled_splits(candidates: list[Candidate], notes: list[str]) -> tuple[Splits, Tensor | None]:
    """The images to search on, in each bit depth, and the test rows left if it takes some of those."""
    depths, test = {candidate.data for candidate in candidates}, candidates[0].data.test
    if not training_splits(candidates[0].data) and test.labels is not None:
        if not _open_flags(candidates) and len(test) >= FEWEST_IMAGES:  # nothing is chosen on them
            return {depth: [depth.test] for depth in depths}, None
        if len(test) >= 5 * FEWEST_IMAGES:
            count = min(len(test) // 5, 1024)
            tried, rest = Images(torch.arange(len(test)), test.labels).split(count, generator("search"))
            notes.append(f"{count:,} test images served to detect the preprocessing, and are not scored.")
            return {depth: [depth.test[tried.pixels]] for depth in depths}, rest.pixels.sort().values
    return {depth: training_splits(depth) for depth in depths}, None


def _open_flags(candidates: list[Candidate]) -> str:
    """The flags for whatever differs between the candidates. Empty if only the bit depth does."""
    if any(candidate.framing != candidates[0].framing for candidate in candidates):
        return _ALL_FLAGS
    return _SCALING_FLAGS if any(candidate.name != candidates[0].name for candidate in candidates) else ""


def _certainty(outcome: SearchOutcome, level: list[Candidate], others: list[Candidate]) -> tuple[str, str]:
    """How the winner was come by, in words, and a warning if rivals are `level` with it or none fits."""
    count, first, flags = len(outcome.predicted), others[0], _open_flags(others)
    if outcome.has_skill and outcome.rivals:
        return "assumed, as the images cannot decide", (
            f"The preprocessing is in doubt: {count:,} labelled images cannot decide between candidates that "
            "give different answers. Give more labelled images, or the flags that match the model's "
            f"training: {'; or '.join(candidate.flags_against(level) for candidate in level)}."
        )
    if outcome.has_skill:
        return f"detected on {count:,} labelled images", ""
    how, cause = "assumed", "There are too few labelled images to detect the preprocessing"
    if count:
        how += ", as none of the usual conventions fits"
        cause = "The model does poorly with each usual preprocessing"
    framed = f", from images {describe_resizing(first.resizing)}" if flags == _ALL_FLAGS else ""
    return how, flags and (
        f"{cause}, so the model is assumed to take {first.preprocessing.describe()}{framed}. If it does, "
        f"give {first.flags_against(others)}. If not, set {flags}."
    )


def _described(
    chosen: Candidate, others: list[Candidate], opened: OpenedModel, how: str, assumed: bool
) -> WrappedTarget:
    """The chosen candidate's target, whose description says how it was chosen."""
    target, resizing = chosen.target, chosen.resizing
    assert isinstance(target, WrappedTarget)
    scaled, framed = target.remark, how
    if any(other.name != chosen.name for other in others):
        # A range is in the description already.
        scaled = f"{chosen.name}, {how}" if chosen.name[0].isalpha() and not assumed else how
        framed = "also assumed" if assumed else "also detected"
    if _open_flags(others) != _ALL_FLAGS:
        stated = "as the model says" if opened.options.states_framing else "by default"
        resized = any(shape[1:] != target.shape[1:] for shape in chosen.data.image_shapes)
        framed = "as given" if opened.flags.states_framing else stated
        framed = framed if resized or resizing.resize or resizing.window else ""
    framed = framed and f"images are {describe_resizing(resizing)}, {framed}"
    return target.changed(remark="; ".join(filter(None, [scaled, framed])), assumed=assumed)
