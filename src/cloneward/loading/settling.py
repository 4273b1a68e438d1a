"""Trying a model on a few labelled images before the audit, and saying what that showed."""

from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cloneward.data.images import Dataset, Images
from cloneward.devices import one_thread
from cloneward.errors import InputError
from cloneward.loading.class_order import order_warning
from cloneward.loading.conventions import variants
from cloneward.loading.detection import detect
from cloneward.options.model import ModelOptions
from cloneward.progress import Progress
from cloneward.randomness import generator
from cloneward.shape import ImageShape
from cloneward.targets.adapted import AdaptedTarget
from cloneward.targets.base import Target
from cloneward.targets.forms import probed

_FLAGS = "--pixel-range, --mean, --std, --bgr and --layout"
_FEWEST = 8
_PER_CLASS = 6


@dataclass(frozen=True)
class Settled:
    target: Target
    data: Dataset
    notes: tuple[str, ...] = ()
    warnings: tuple[tuple[str, str], ...] = ()


def check_classes_only(target: Target, data: Dataset) -> Settled:
    """For a target whose preprocessing is settled. Nothing is chosen here, so test images will do."""
    source = _labelled(data.train, data.validation, data.test)
    if target.remote or source is None:
        return Settled(target, data)
    bare = getattr(target, "original", target)
    taken = bare.preprocessing.shape if isinstance(bare, AdaptedTarget) else bare.shape
    images = source[_trial_rows(source, _trial_size(taken))]
    answers = bare.answer_all(images, generator("class order")).probabilities
    return Settled(target, data, warnings=_order_warnings(images, answers, data))


def settle(forms: list[AdaptedTarget], data: Dataset, options: ModelOptions, progress: Progress) -> Settled:
    """Choose the preprocessing. `forms` holds the model in each order of pixels that it takes."""
    plain = forms[0]
    candidates = _candidates(forms, data, options)
    if len(candidates) == 1:
        return replace(check_classes_only(plain, data), notes=(f"The model {plain.description}.",))

    size, notes = _trial_size(plain.preprocessing.shape), []
    if source := _labelled(data.train, data.validation):
        images = source[_trial_rows(source, size)]
    elif data.test.labels is not None and len(data.test) >= 5 * _FEWEST:
        rows = _trial_rows(data.test, min(size, len(data.test) // 5))
        scored = torch.ones(len(data.test), dtype=torch.bool).index_fill_(0, rows, False)
        images, data = data.test[rows], replace(data, test=data.test[scored])
        notes.append(f"{len(rows):,} test images served to detect the preprocessing, and are not scored.")
    else:
        target = _remarked(plain, "assumed")
        warning = (
            f"There are too few labelled images to detect the preprocessing, so the model is assumed to "
            f"take {plain.preprocessing.describe()}. If it does not, the scores mislead. Set {_FLAGS}."
        )
        return Settled(target, data, (f"The model {target.description}.",), (_ambiguous(warning),))

    with one_thread():
        choice = detect(candidates, images, progress)
    named = f"{choice.name}, " if choice.name[0].isalpha() else ""  # a range is in the description already
    remark = f"{named}detected on {len(images):,} labelled images"
    if not choice.fits:
        remark = f"assumed, as none of the {len(candidates)} usual conventions fits"
    target = _remarked(choice.target, remark)
    notes.append(f"The model {target.description}. {_FLAGS} override this.")
    warnings = _order_warnings(images, choice.answers, data)
    if not choice.fits:
        warning = (
            f"The model does poorly with each usual preprocessing, so it is assumed to take "
            f"{plain.preprocessing.describe()}. If it should do better, set {_FLAGS}."
        )
        warnings += (_ambiguous(warning),)
    elif choice.rival:
        warning = (
            f"The preprocessing is in doubt: {choice.name} was chosen, but {choice.rival} fits the labelled "
            f"images as well, with other answers. Settle it with {target.preprocessing.flags}, "
            f"or {candidates[choice.rival].preprocessing.flags}."
        )
        warnings += (_ambiguous(warning),)
    return Settled(target, data, tuple(notes), warnings)


def _candidates(forms: list[AdaptedTarget], data: Dataset, options: ModelOptions) -> dict[str, AdaptedTarget]:
    plain, candidates = forms[0], {}
    for form in forms:
        order = "" if form is plain else f", as {'x'.join(map(str, form.preprocessing.dims))}"
        order += " with channels last" * (form is not plain and form.preprocessing.layout == "nhwc")
        for name, preprocessing in variants(form.preprocessing, options, data.train or data.test):
            # Faint logits can pass for probabilities, so each scale gets a probe of its own.
            with suppress(InputError):
                reading, _ = probed(plain.runner, preprocessing, options, plain.classes)
                if reading.classes == plain.classes:
                    candidates[name + order] = AdaptedTarget(
                        plain.runner, preprocessing, reading, plain.shape
                    )
    return candidates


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


def _remarked(target: AdaptedTarget, remark: str) -> AdaptedTarget:
    return AdaptedTarget(target.runner, target.preprocessing, target.reading, target.shape, remark)


def _ambiguous(message: str) -> tuple[str, str]:
    return "preprocessing-ambiguous", message


def _order_warnings(images: Images, answers: Tensor, data: Dataset) -> tuple[tuple[str, str], ...]:
    assert images.labels is not None
    message = order_warning(images.labels, answers.argmax(1), data.class_names, answers.shape[1])
    return () if message is None else (("class-order", message),)
