"""From a model's outputs to probabilities. How to read them is decided once, from a probe."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.errors import InputError
from cloneward.options.model import ModelOptions, OutputKind
from cloneward.settings import Settings, suggest
from cloneward.targets.backends.base import Outputs

_SLACK = 0.01
"""How far rounding or half precision may move a probability, or a sum of them."""
_LARGEST = 1e30


class OutputSpec(Settings):
    output: str
    kind: OutputKind
    classes: int
    single: bool = False
    """Whether one score, that of class 1, stands for two classes."""

    def probabilities(self, values: Tensor) -> Tensor:
        """A pure function of the output, whose first axis is the batch."""
        if self.kind == "labels":
            return F.one_hot(values.reshape(-1).long(), self.classes).float()
        if self.kind != "probabilities":
            return self.logits(values).softmax(1)
        scores = self._rows(values).clamp(min=0)
        if self.single:
            return torch.cat([1 - scores, scores], 1).clamp(0, 1)
        total = scores.sum(1, keepdim=True)
        # Rows that sum to 1 but for rounding keep their bits, so an endpoint scores as its model does.
        total = torch.where((total - 1).abs() < 1e-6, 1.0, total)
        return torch.where(total > 0, scores / total.clamp(min=1 / _LARGEST), 1 / self.classes)

    def logits(self, values: Tensor) -> Tensor:
        if self.kind in ("labels", "probabilities"):
            return self.probabilities(values).clamp(min=1 / _LARGEST).log()
        scores = self._rows(values).clamp(-_LARGEST, _LARGEST)
        if not self.single:
            return scores
        if self.kind == "log-probabilities":
            return torch.cat([(1 - scores.exp()).clamp(min=1 / _LARGEST).log(), scores], 1)
        return torch.cat([torch.zeros_like(scores), scores], 1)

    def read(self, outputs: Outputs, count: int, model: str) -> Tensor:
        """The probabilities of `count` images, once the output is seen to be what the probe found."""
        values = outputs.get(self.output)
        if values is None or values.numel() != count * self._width:
            got = "nothing" if values is None else f"shape {tuple(values.shape)}"
            raise InputError(
                f"{model} answered {count} images with {got}, not {count}x{self._width}. "
                "It must give one row an image, at any batch size."
            )
        low, high = (float(bound) for bound in values.float().aminmax())
        if low != low:
            raise nan_error(model)
        if self.kind == "labels" and not 0 <= low <= high < self.classes:
            raise InputError(
                f"{model} answered class {low if low < 0 else high:g}, but its classes were taken to be 0 to "
                f"{self.classes - 1}. Give their number with --classes, or another --output-kind."
            )
        ceiling = 1 + _SLACK if self.single else _LARGEST
        if self.kind == "probabilities" and (low < -_SLACK or high > ceiling):
            raise InputError(
                f"{model}'s output was read as probabilities, but holds {low if low < -_SLACK else high:g}. "
                "Say what it is with --output-kind, such as --output-kind logits."
            )
        return self.probabilities(values)

    def describe(self) -> str:
        if self.single:
            return f"one {'logit' if self.kind == 'logits' else self.kind[:-3] + 'y'} for two classes"
        return f"{self.kind} for {self.classes} classes"

    @property
    def _width(self) -> int:
        return 1 if self.single or self.kind == "labels" else self.classes

    def _rows(self, values: Tensor) -> Tensor:
        return values.reshape(-1, self._width).float()


def nan_error(model: str) -> InputError:
    return InputError(
        f"{model} answered NaN. Check its weights, and that --pixel-range, --mean and --std give it "
        "the values that it was trained on. It must answer any image, a blank one too."
    )


def choose_output_spec(
    outputs: Outputs, count: int, options: ModelOptions, model: str, classes: int | None = None
) -> OutputSpec:
    """Decide from the answers to `count` varied images. `classes` is the data's number, if known."""
    classes = options.classes or classes
    rows = {
        name: values.reshape(count, -1).cpu()
        for name, values in _chosen(outputs, options.output, model).items()
        if values.shape[:1] == (count,) and sum(size != 1 for size in values.shape[1:]) <= 1
    }
    if not rows:
        found = ", ".join(f"{name!r} {tuple(values.shape)}" for name, values in outputs.items())
        raise InputError(
            f"{model} does not answer like a classifier: for {count} images it gave {found or 'no numbers'}. "
            "It must give one row of class scores, or one class number, an image."
        )
    if any(values.isnan().any() for values in rows.values()):
        raise nan_error(model)
    kinds = {name: _kind_of(values, classes) for name, values in rows.items()}
    name = _pick(rows, kinds, options.output_kind, classes, model)
    kind, width = options.output_kind or kinds[name], rows[name].shape[1]
    if kind != "labels":
        if options.classes not in (None, max(width, 2)):
            raise InputError(f"{model} scores {max(width, 2)} classes, not {classes}. Leave out --classes.")
        return OutputSpec(output=name, kind=kind, classes=max(width, 2), single=width == 1)
    if width > 1:
        raise InputError(f"{model} gives {width} numbers an image, not a label. Change --output-kind.")
    if classes is None:
        raise InputError(f"{model} gives labels only. Say how many classes it has with --classes.")
    seen = int(rows[name].max()) + 1
    return OutputSpec(output=name, kind=kind, classes=options.classes or max(classes, seen, 2))


def _chosen(outputs: Outputs, choice: str | None, model: str) -> Outputs:
    if choice is None:
        return outputs
    names = {**{str(position): name for position, name in enumerate(outputs)}, **{n: n for n in outputs}}
    if choice not in names:
        raise InputError(f"{model} has no output {choice!r} for --output. {suggest(choice, outputs)}")
    return {names[choice]: outputs[names[choice]]}


def _kind_of(rows: Tensor, classes: int | None) -> OutputKind:
    values = rows.double()
    in_unit = bool(((values >= 0) & (values <= 1 + _SLACK)).all())
    if rows.shape[1] == 1:
        whole = bool(((values == values.round()) & (values >= 0) & (values < (classes or 2**15))).all())
        if not rows.is_floating_point() or (whole and not (in_unit and classes in (None, 2))):
            return "labels"
        return "probabilities" if in_unit else "logits"
    # Percentages and 8-bit scores are probabilities too.
    scaled = any(((values.sum(1) / total - 1).abs() < 2 * _SLACK).all() for total in (100, 255))
    if in_unit or (scaled and (values >= 0).all()):
        return "probabilities"
    return "log-probabilities" if (values.logsumexp(1).abs() < _SLACK).all() else "logits"


def _pick(
    rows: Outputs, kinds: dict[str, OutputKind], wanted: OutputKind | None, classes: int | None, model: str
) -> str:
    """Narrow several outputs down, skipping any test that would leave none."""
    answers = {
        name: OutputSpec(
            output=name, kind=kinds[name], classes=max(values.shape[1], 2), single=values.shape[1] == 1
        ).probabilities(values)
        for name, values in rows.items()
        if kinds[name] != "labels"
    }
    wide = [name for name in answers if rows[name].shape[1] > 1]
    labels = [name for name in rows if name not in answers and rows[name].dtype != torch.bool]
    names = list(rows)
    for passing in (
        [name for name in rows if kinds[name] == wanted],
        labels + [name for name in answers if answers[name].shape[1] >= (classes or 0)],
        [name for name in answers if any(answers[name].argmax(1).eq(rows[n][:, 0]).all() for n in labels)],
        [name for name in wide if rows[name].shape[1] == classes],
        [name for name in wide if kinds[name] != "logits"],
        labels,
    ):
        names = [name for name in names if name in passing] or names
    first, *others = (answers.get(name, rows[name].float()) for name in names)
    if not all(other.shape == first.shape and other.allclose(first, atol=_SLACK) for other in others):
        listed = ", ".join(f"{name!r} ({rows[name].shape[1]} wide)" for name in names)
        raise InputError(
            f"{model} has several outputs that could be its answer: {listed}. Choose one with --output."
        )
    return names[0]
