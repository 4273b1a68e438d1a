"""From a model's outputs to probabilities. How to read them is decided once, from a probe."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from cloneward.errors import InputError
from cloneward.options.model import ModelOptions, OutputKind
from cloneward.settings import Settings, suggest

Outputs = dict[str, Tensor]
"""By name, or by position for outputs that have none."""

NO_CLASS = -1
"""Fills the rest of a list of top classes that is shorter than its neighbours."""
_LARGEST = 1e30
_FEW_CLASSES = 32
"""With no more than these, rounding to 8 bits loses little of a row's sum."""
SLACK = 0.01
"""How far rounding or half precision may move a probability, or a sum of them."""
_FULL_SCALES = ((256, 0), (256, -128), (100, 0), (127, 0), (2**15, 0), (2**16, 0), (2**16, -(2**15)))
"""How many steps make a probability of 1, and which number stands for 0."""
_COARSEST = 0.1


class Quantisation(NamedTuple):
    """A quantised output stands for (value - zero) * scale."""

    scale: float = 1.0
    zero: int = 0

    def undo(self, values: Tensor) -> Tensor:
        return (values.float() - self.zero) * self.scale


class OutputSpec(Settings):
    """An output spec says which of a model's outputs is its answer, and how that becomes probabilities."""

    output: str
    kind: OutputKind
    classes: int
    single: bool = False
    """Whether one score, that of class 1, stands for two classes."""
    quantisation: Quantisation | None = None
    cut: bool = False
    """Whether small probabilities come as 0, so that those classes share what the row lacks."""
    multi_label: bool = Field(False, exclude=True)
    """Whether each class has a score of its own. It is read as a distribution all the same."""

    def probabilities(self, values: Tensor) -> Tensor:
        """A pure function of the output, whose first axis is the batch."""
        if self.kind == "labels":
            return F.one_hot(values.reshape(-1).long(), self.classes).float()
        if self.kind != "probabilities":
            return self.logits(values).softmax(1)
        scores = self.rows(values).clamp(min=0)
        if self.single:
            return torch.cat([1 - scores, scores], 1).clamp(0, 1)
        if self.cut:  # scaling the rest up instead would make a top score of 0.3 look like certainty
            unscored, left = scores == 0, (1 - scores.sum(1, keepdim=True)).clamp(min=0)
            share = left / unscored.sum(1, keepdim=True).clamp(min=1)
            smallest = (scores + unscored).amin(1, keepdim=True)
            scores = torch.where(unscored, share.minimum(0.99 * smallest), scores)
        total = scores.sum(1, keepdim=True)
        # Rows that sum to 1 but for rounding keep their bits, so an endpoint scores as its model does.
        total = torch.where((total - 1).abs() < 1e-6, 1.0, total)
        return torch.where(total > 0, scores / total.clamp(min=1 / _LARGEST), 1 / self.classes)

    def logits(self, values: Tensor) -> Tensor:
        if self.kind in ("labels", "probabilities"):
            return self.probabilities(values).clamp(min=1 / _LARGEST).log()
        scores = self.rows(values).clamp(-_LARGEST, _LARGEST)
        if not self.single:
            return scores
        if self.kind == "log-probabilities":
            return torch.cat([(1 - scores.exp()).clamp(min=1 / _LARGEST).log(), scores], 1)
        return torch.cat([torch.zeros_like(scores), scores], 1)

    def read(self, outputs: Outputs, count: int, model: str) -> Tensor:
        """The probabilities of `count` images, once the output is seen to be what the probe found."""
        values = outputs.get(self.output)
        if values is None or values.numel() != count * self.width:
            got = "nothing" if values is None else f"shape {tuple(values.shape)}"
            fix = "It must give one row an image, at any batch size."
            raise InputError(f"{model} answered {count} images with {got}, not {count}x{self.width}. {fix}")
        low, high = (float(bound) for bound in self.rows(values).aminmax())
        if low != low:
            raise _nan_error(model)
        if self.kind == "labels" and not 0 <= low <= high < self.classes:
            cause = f"{model} answered class {low if low < 0 else high:g}, outside 0 to {self.classes - 1}"
            raise InputError(f"{cause}. Give the number of classes with --classes, or another --output-kind.")
        ceiling = 1 + SLACK if self.single else _LARGEST
        if self.kind == "probabilities" and (low < -SLACK or high > ceiling):
            cause = f"{model}'s output was read as probabilities, but holds {low if low < -SLACK else high:g}"
            raise InputError(f"{cause}. Say what it is with --output-kind, such as --output-kind logits.")
        return self.probabilities(values)

    def describe(self) -> str:
        quantised = "quantised " if self.quantisation else ""
        if self.single:
            score = "logit" if self.kind == "logits" else self.kind.replace("ties", "ty")
            return f"one {quantised}{score} for two classes"
        if self.multi_label:
            return f"multi-label scores for {self.classes} classes, read as a distribution over them"
        cut = ", with the small ones cut to 0" if self.cut and not quantised else ""
        return f"{quantised}{self.kind} for {self.classes} classes{cut}"

    @property
    def width(self) -> int:
        return 1 if self.single or self.kind == "labels" else self.classes

    def rows(self, values: Tensor) -> Tensor:
        """The output as one row of floats an image, with any quantisation undone."""
        rows = values.reshape(-1, self.width).float()
        return self.quantisation.undo(rows) if self.quantisation else rows


class TopKOutput(OutputSpec):
    """A top-k answer lists classes in one output and scores them in another. The rest share what is left."""

    labels: str

    def read(self, outputs: Outputs, count: int, model: str) -> Tensor:
        labels, scores = outputs.get(self.labels), outputs.get(self.output)
        if labels is None or scores is None or labels.shape != scores.shape or labels.shape[:1] != (count,):
            raise InputError(f"{model} no longer gives {self.labels!r} and {self.output!r} for each image.")
        labels, scores = labels.reshape(count, -1).long(), scores.reshape(count, -1).float()
        if not scores.isfinite().all():
            raise _nan_error(model)
        if labels.min() < NO_CLASS or labels.max() >= self.classes:
            raise InputError(f"{model} answered a class outside 0 to {self.classes - 1}. Give --classes.")
        listed = labels != NO_CLASS
        if self.kind != "probabilities":
            scores = scores.where(listed, -1e30).softmax(1)
        scores = scores.clamp(min=0) * listed
        left = (1 - scores.sum(1, keepdim=True)).clamp(min=0)
        share = left * (left > 1e-5) / (self.classes - listed.sum(1, keepdim=True)).clamp(min=1)
        # No class that was left out may pass one that was named.
        share = share.minimum(scores.where(listed, 1).amin(1, keepdim=True) / 2)
        rows = share.repeat(1, self.classes + 1).scatter(1, labels.where(listed, self.classes), scores)
        return OutputSpec(output="", kind="probabilities", classes=self.classes).probabilities(rows[:, :-1])

    def describe(self) -> str:
        return f"its top classes of {self.classes}, with their {self.kind}"


def _nan_error(model: str) -> InputError:
    return InputError(
        f"{model} answered NaN. Check its weights, and that --pixel-range, --mean and --std give it "
        "the values that it was trained on. It must answer any image, a blank one too."
    )


def choose_output_spec(
    outputs: Outputs,
    count: int,
    options: ModelOptions,
    model: str,
    classes: int | None = None,
    quantised: Mapping[str, Quantisation] = {},
) -> OutputSpec:
    """Decide how to read a model's output, from its answers to `count` varied images.

    `classes` is the data's number, if known. `quantised` is what the model itself says of its outputs.
    """
    classes = options.classes or classes
    if (choice := options.output) is not None:
        names = {str(position): name for position, name in enumerate(outputs)} | {n: n for n in outputs}
        if choice not in names:
            raise InputError(f"{model} has no output {choice!r} for --output. {suggest(choice, outputs)}")
        outputs = {names[choice]: outputs[names[choice]]}
    rows = {
        name: values.reshape(count, -1).cpu()
        for name, values in outputs.items()
        if values.shape[:1] == (count,) and sum(size != 1 for size in values.shape[1:]) <= 1
    }
    if not rows:
        found = ", ".join(f"{name!r} {tuple(values.shape)}" for name, values in outputs.items())
        cause = f"{model} does not answer like a classifier: {count} images gave {found or 'no numbers'}"
        raise InputError(f"{cause}. It must give one row of class scores, or one class number, an image.")
    if any(values.isnan().any() for values in rows.values()):
        raise _nan_error(model)
    specs = {name: _spec_of(name, values, classes, quantised.get(name)) for name, values in rows.items()}
    name = _pick(rows, specs, options.output_kind, classes, model)
    spec, width = specs[name], rows[name].shape[1]
    kind = options.output_kind or spec.kind
    in_doubt = not options.output_kind and (kind == "logits" or classes) and rows[name].float().max() > 1
    if in_doubt and _are_class_numbers(rows[name], classes):
        fix = "Give the model without that last step. If they are scores, say so with --output-kind."
        raise InputError(f"{model} seems to give the numbers of its top {width} classes, not scores. {fix}")
    if kind != "labels":
        if options.classes not in (None, spec.classes):
            raise InputError(f"{model} scores {spec.classes} classes, not {classes}. Leave out --classes.")
        if kind != spec.kind:
            spec = spec.changed(kind=kind, quantisation=quantised.get(name), cut=False)
        return spec.changed(multi_label=False) if options.output_kind else spec
    if width > 1:
        raise InputError(f"{model} gives {width} numbers an image, not a label. Change --output-kind.")
    if classes is None:
        raise InputError(f"{model} gives labels only. Say how many classes it has with --classes.")
    seen = int(rows[name].max()) + 1
    return OutputSpec(output=name, kind=kind, classes=options.classes or max(classes, seen, 2))


def choose_top_k(
    outputs: Outputs, count: int, options: ModelOptions, model: str, classes: int | None, local: bool = False
) -> TopKOutput | None:
    """Decide how to read class numbers beside their scores, unless a wider output scores every class.

    A `local` model's other outputs may be anything, so its numbers must plainly be those of its top classes.
    """
    rows = {name: rows.reshape(count, -1) for name, rows in outputs.items() if rows.shape[:1] == (count,)}
    floats = [name for name in rows if rows[name].is_floating_point() and options.output in (None, name)]
    if not floats or options.output_kind == "labels":
        return None
    output = max(floats, key=lambda name: rows[name].numel())
    scores, width = rows[output], rows[output].shape[1]
    whole = [n for n in rows if not rows[n].is_floating_point() and outputs[n].shape == outputs[output].shape]
    if local:
        is_sorted = (scores.diff() <= 0).all()
        lists = (n for n in whole if _are_class_numbers(rows[n], None))
        whole = [n for n in lists if is_sorted or rows[n].max() >= width]
    if not whole:
        return None
    labels = rows[whole[0]]
    lists_every_class = width > 1 and bool((labels.sort(1).values == torch.arange(width)).all())
    classes = options.classes or classes or (width if lists_every_class else None)
    if classes is None:
        raise InputError(f"{model} gives its top classes only. Say how many it has in all with --classes.")
    scores = scores[labels != NO_CLASS]
    if classes == 2 and width == 1 and (scores < 0.5).any():  # class 1's score, not the label's
        return None
    kind = options.output_kind or ("probabilities" if _in_unit(scores) else "logits")
    return TopKOutput(output=output, labels=whole[0], kind=kind, classes=classes)


def _spec_of(name: str, rows: Tensor, classes: int | None, stated: Quantisation | None) -> OutputSpec:
    width = rows.shape[1]
    quantisation = stated or _quantisation_of(rows, classes)
    kind = _kind_of(quantisation.undo(rows) if quantisation else rows, classes)
    if kind == "probabilities" and width <= _FEW_CLASSES and row_total(rows) > 1:
        quantisation = None  # scaling each row to 1 does as well
    single, classes = width == 1, max(width, 2)
    spec = OutputSpec(output=name, kind=kind, classes=classes, single=single, quantisation=quantisation)
    if kind != "probabilities" or spec.single:
        return spec
    cause = why_not_one(spec.rows(rows)) or (quantisation and "cut")
    return spec.changed(multi_label=cause == "multi-label", cut=cause == "cut")


def _pick(
    rows: Outputs, specs: dict[str, OutputSpec], wanted: OutputKind | None, classes: int | None, model: str
) -> str:
    """Narrow several outputs down, skipping any test that would leave none."""
    kinds = {name: spec.kind for name, spec in specs.items()}
    answers = {name: specs[name].probabilities(rows[name]) for name in rows if kinds[name] != "labels"}
    wide = [name for name in answers if rows[name].shape[1] > 1]
    labels = [name for name in rows if name not in answers and rows[name].dtype != torch.bool]
    names = list(rows)
    for passing in (
        ["probabilities"] if "undefended" in rows else [],  # an export for the runtime
        [name for name in rows if kinds[name] == wanted],
        labels + [name for name in answers if answers[name].shape[1] >= (classes or 0)],
        [name for name in answers if any(answers[name].argmax(1).eq(rows[n][:, 0]).all() for n in labels)],
        [name for name in wide if rows[name].shape[1] == classes],
        [name for name in wide if kinds[name] != "logits"],
        labels,
    ):
        names = [name for name in names if name in passing] or names
    first, *others = (answers.get(name, rows[name].float()) for name in names)
    if not all(other.shape == first.shape and other.allclose(first, atol=SLACK) for other in others):
        listed = ", ".join(f"{name!r} ({rows[name].shape[1]} wide)" for name in names)
        raise InputError(f"{model} has several outputs that could be its answer: {listed}. Give --output.")
    return names[0]


def _kind_of(rows: Tensor, classes: int | None) -> OutputKind:
    values = rows.double()
    unit = _in_unit(values)
    if rows.shape[1] == 1:
        whole = bool(((values == values.round()) & (values >= 0) & (values < (classes or 2**15))).all())
        if not rows.is_floating_point() or (whole and not (unit and classes in (None, 2))):
            return "labels"
        return "probabilities" if unit else "logits"
    if unit or row_total(values) > 1:
        return "probabilities"
    return "log-probabilities" if (values.logsumexp(1).abs() < SLACK).all() else "logits"


def row_total(rows: Tensor) -> int:
    """Return what rows of probabilities sum to: 100 for percentages, 255 for 8-bit scores, or else 1."""
    sums = rows.double().sum(1)
    fitting = (total for total in (100, 255) if ((sums / total - 1).abs() < 2 * SLACK).all())
    return next(fitting, 1) if (rows >= 0).all() else 1


def _quantisation_of(rows: Tensor, classes: int | None) -> Quantisation | None:
    """The scale of probabilities that were rounded to whole numbers, by up to a step each."""
    values, width = rows.double(), rows.shape[1]
    if width == 1:
        is_score = rows.dtype in (torch.uint8, torch.int8) and classes == 2 and values.abs().max() > 9
        return Quantisation(1 / 256, torch.iinfo(rows.dtype).min) if is_score else None
    if (values != values.round()).any() or (_in_unit(values) and (values.sum(1) <= 1).all()):
        return None
    for total, zero in _FULL_SCALES:
        steps = values - zero
        excess = steps.sum(1) - total
        if steps.min() >= 0 and ((excess >= -1 - width) & (excess <= 1 + (steps > 0).sum(1) / 2)).all():
            return Quantisation(1 / total, zero)
    return None


def _are_class_numbers(rows: Tensor, classes: int | None) -> bool:
    """Whether each row lists several different classes, as the indices of a top-k do."""
    if rows.dtype not in (torch.int32, torch.int64) or rows.shape[1] < 2 or rows.min() < 0:
        return False
    return bool((rows.sort(1).values.diff() > 0).all()) and (classes is None or int(rows.max()) < classes)


def why_not_one(rows: Tensor) -> Literal["cut", "multi-label"] | None:
    """Tell why scores in 0..1 do not sum to 1: the small ones come as 0, or each class has its own."""
    if not _in_unit(rows) or len(levels := rows.double().unique()) == 1:
        return None
    step = float(levels.diff().min())
    is_rounded = step > 9e-4 and ((levels / step - (levels / step).round()).abs() < 0.05).all()
    step = min(step, _COARSEST) if is_rounded else 0
    missing, scored = 1 - rows.double().sum(1), rows > 0
    if (-missing > 2 * SLACK + scored.sum(1) * step / 2).any():
        return "multi-label"
    short = missing > (2 * SLACK if step else SLACK / 10)
    # A class at zero held less than the smallest score that is left.
    explained = ~scored.all(1) & (missing <= rows.shape[1] * rows.where(scored, rows.max()).amin(1))
    if short.any() and explained[short].all():
        return "cut"
    return "multi-label" if (missing > 2 * SLACK + rows.shape[1] * step).any() else None


def _in_unit(rows: Tensor) -> bool:
    """Whether every value lies in 0..1, but for rounding."""
    return bool(((rows >= 0) & (rows <= 1 + SLACK)).all())
