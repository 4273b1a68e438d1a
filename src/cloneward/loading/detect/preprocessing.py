"""Trying a model on a few labelled images before the audit, and saying what that showed."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cloneward.data.images import Dataset, Images
from cloneward.data.resize import ResizeSpec, resize_images
from cloneward.data.scan import Scan
from cloneward.loading.detect.candidates import CandidateSpace
from cloneward.loading.detect.class_order import order_warning
from cloneward.loading.detect.quirks import Warnings
from cloneward.loading.detect.search import Search, SearchResult
from cloneward.loading.detect.size_and_crop import Framing, describe_resizing
from cloneward.progress import Progress
from cloneward.randomness import generator
from cloneward.shape import ImageShape
from cloneward.targets.base import Target
from cloneward.targets.wrapped import WrappedTarget

_SCALING_FLAGS = "--pixel-range, --mean, --std, --bgr and --layout"
_ALL_FLAGS = "--input-shape, --resize, --crop, --squash, " + _SCALING_FLAGS
_FEWEST = 8
_PER_CLASS = 6


@dataclass(frozen=True)
class DetectionResult:
    target: Target
    resizing: ResizeSpec
    data: Dataset
    notes: tuple[str, ...] = ()
    warnings: Warnings = ()
    tried: tuple[Tensor, Tensor] | None = None
    """The labels of the images that the model was tried on, and the classes that it answered."""

    @property
    def accuracy(self) -> float:
        return float((self.tried[0] == self.tried[1]).float().mean()) if self.tried else 0.0


def check_classes_only(target: Target, resizing: ResizeSpec, data: Dataset) -> DetectionResult:
    """For a target whose preprocessing is known. Nothing is chosen here, so test images will do."""
    source = _labelled(data.train, data.validation, data.test)
    if target.remote or source is None:
        return DetectionResult(target, resizing, data)
    undefended = getattr(target, "original", target)
    taken = undefended.preprocessing.shape if isinstance(undefended, WrappedTarget) else undefended.shape
    images = source[_trial_rows(source, _trial_size(taken))]
    answers = undefended.answer_all(images, generator("class order")).probabilities
    return _with_order_checked(DetectionResult(target, resizing, data), images, answers)


def detect_preprocessing(
    space: CandidateSpace, scan: Scan, origin: str, progress: Progress
) -> DetectionResult:
    """Choose the preprocessing and resize the data. `origin` says where a fixed framing came from."""
    first, data = space.first, scan.data
    typical, plain = data.train or data.test, space.plain(first)
    scales = len(space.scalings(first, resize_images(typical[:1], first.resizing))) > 1
    if not scales and not space.files and not _labelled(data.train, data.validation):
        space = replace(space, sizes=[[first]])  # arrays are seldom wrong enough to spend test images on
    frames = len(space.framings) > 1
    flags = _ALL_FLAGS if frames else _SCALING_FLAGS

    def described(target: WrappedTarget, framing: Framing, scaling: str, how: str) -> WrappedTarget:
        resized = any(shape[1:] != framing.shape[1:] for shape in scan.sampled_shapes)
        remarks = [remark] if (remark := scaling if scales else target.remark) else []
        if frames or resized or framing.resizing.resize or framing.resizing.crop:
            remarks.append(f"images are {describe_resizing(framing.resizing)}, {how if frames else origin}")
        return WrappedTarget(
            target.backend, target.preprocessing, target.output_spec, target.shape, "; ".join(remarks)
        )

    if not scales and not frames:
        target = described(plain, first, "", "")
        detected = check_classes_only(target, first.resizing, scan.fitted(first.resizing, progress))
        return replace(detected, notes=(f"The model {target.description}.",))

    size, notes = _trial_size(first.taken), []
    if source := _labelled(data.train, data.validation):
        images = source[_trial_rows(source, size)]
    elif data.test.labels is not None and len(data.test) >= 5 * _FEWEST:
        rows = _trial_rows(data.test, min(size, len(data.test) // 5))
        scored = torch.ones(len(data.test), dtype=torch.bool).index_fill_(0, rows, False)
        images, scan.data = data.test[rows], replace(data, test=data.test[scored])
        notes.append(f"{len(rows):,} test images served to detect the preprocessing, and are not scored.")
    else:
        target = described(plain, first, "assumed", "by convention")
        framed = f", from images {describe_resizing(first.resizing)}" * frames
        warning = (
            "There are too few labelled images to detect the preprocessing, so the model is assumed to take "
            f"{plain.preprocessing.describe()}{framed}. If it does not, the scores mislead. Set {flags}."
        )
        said = (f"The model {target.description}.",)
        return DetectionResult(
            target, first.resizing, scan.fitted(first.resizing, progress), said, (_ambiguous(warning),)
        )

    found = Search(space, images, typical, progress).run()
    choice, framing = found.choice, found.framing
    how = f"detected on {len(choice.answers):,} labelled images"
    named = f"{choice.name}, " if choice.name[0].isalpha() else ""  # a range is in the description already
    if choice.fits:
        target = described(choice.target, framing, named + how, "also detected" if scales else how)
    else:
        unfit = f"assumed, as none of the {len(found.scalings)} usual conventions fits"
        target = described(choice.target, framing, unfit, "by convention")
    notes.append(f"The model {target.description}. {flags} override this.")
    if choice.tolerated:
        low, high = choice.tolerated
        notes.append(
            f"The model does about as well on pixels in {low:g}..{high:g}, but a hardened one takes only the "
            f"scale that it was fitted on. If your callers send those, give --pixel-range {low:g} {high:g}."
        )
    fitted = scan.fitted(framing.resizing, progress)
    detected = DetectionResult(target, framing.resizing, fitted, tuple(notes), _doubts(found, frames))
    return _with_order_checked(detected, images[: len(choice.answers)], choice.answers)


def _doubts(found: SearchResult, frames: bool) -> Warnings:
    choice, steps, doubts = found.choice, found.choice.target.preprocessing, []
    if not choice.fits:
        tried = "size, crop and scaling" if frames else "preprocessing"
        doubts.append(
            f"The model does poorly with each usual {tried}, so it is assumed to take "
            f"{steps.describe()}. If it should do better, set {_ALL_FLAGS}."
        )
    elif choice.rival:
        doubts.append(
            f"The preprocessing is in doubt: {choice.name} was chosen, but {choice.rival} fits the labelled "
            f"images as well, with other answers. Settle it with {steps.flags}, "
            f"or {found.scalings[choice.rival].preprocessing.flags}."
        )
    if found.rival:
        chosen, other = (describe_resizing(framing.resizing) for framing in (found.framing, found.rival))
        doubts.append(
            f"The size and crop are in doubt: images are {chosen}, but the model does as well, with other "
            f"answers, if they are {other}. Settle it with {found.framing.flags}, or {found.rival.flags}."
        )
    return (_ambiguous(" ".join(doubts)),) if doubts else ()


def _labelled(*splits: Images | None) -> Images | None:
    return next((s for s in splits if s and s.labels is not None and len(s) >= _FEWEST), None)


def _trial_size(shape: ImageShape) -> int:
    return max(128, min(1024, 2**21 // shape.size))


def _trial_rows(images: Images, count: int) -> Tensor:
    """Random rows. Of many classes only some are drawn, so that each has enough to show its place."""
    assert images.labels is not None
    rng = generator("trial")
    classes = images.labels.unique()
    drawn = classes[torch.randperm(len(classes), generator=rng)[: max(count // _PER_CLASS, 10)]]
    rows = torch.isin(images.labels, drawn).nonzero().flatten()
    if len(rows) < count:
        rows = torch.arange(len(images))
    return Images(rows, images.labels[rows]).sample(count, rng).pixels


def _ambiguous(message: str) -> tuple[str, str]:
    return "preprocessing-ambiguous", message


def _with_order_checked(detected: DetectionResult, images: Images, answers: Tensor) -> DetectionResult:
    assert images.labels is not None
    tried = images.labels, answers.argmax(1).cpu()
    message = order_warning(*tried, detected.data.class_names, answers.shape[1])
    warnings = () if message is None else (("class-order", message),)
    return replace(detected, warnings=warnings + detected.warnings, tried=tried)
