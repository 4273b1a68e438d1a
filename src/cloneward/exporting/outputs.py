"""Giving a hardened model the outputs of the ONNX model that it replaces."""

from typing import Any

import numpy as np
import torch
from onnx import ModelProto, NodeProto, TensorProto, helper
from torch import Tensor

from cloneward.decisions import decide
from cloneward.exporting.graph import GraphBuilder
from cloneward.models.features import FEATURES
from cloneward.options.model import OutputKind
from cloneward.targets.local import WrappedTarget
from cloneward.targets.onnx_graph import class_names
from cloneward.targets.outputs import OutputSpec, Quantisation, row_total

_ML_DOMAIN = "ai.onnx.ml"
SLACK = 0.02
"""How far half precision or 8 bits may move a probability."""

_TINY = torch.finfo(torch.float32).tiny
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BFLOAT16)
_NARROW = (TensorProto.UINT8, TensorProto.INT8, TensorProto.UINT16, TensorProto.INT16)
_KINDS: tuple[OutputKind, ...] = ("labels", "probabilities", "logits", "log-probabilities")


class Output:
    """This is one of the original's outputs that holds its answer in some form."""

    def __init__(self, model: ModelProto, spec: OutputSpec, values: Tensor, threshold: float | None) -> None:
        """`values` are what it gave for some images. A label of two classes is decided at the `threshold`."""
        self.spec, self._threshold = spec, threshold
        self.declared = next(output for output in model.graph.output if output.name == spec.output)
        self._total = row_total(spec.rows(values).mean(0, keepdim=True))
        self.tensor, self._type = spec.output, self.declared.type.tensor_type.elem_type
        self._zip_map = _zip_map(model, spec.output)
        if self._zip_map:  # it packs the scores as one dictionary an image
            self.tensor, self._type = self._zip_map.input[0], TensorProto.FLOAT
        self._names = class_names(model) if spec.kind == "labels" and self._type not in _FLOATS else None
        """What a scikit-learn model answers with, in place of the classes' positions."""

    def read(self, graph: GraphBuilder, value: str) -> str:
        """The output as `OutputSpec.probabilities` takes it: floats, with classes by position."""
        if self._names:
            value = graph.node("Cast", value, to=TensorProto.STRING)
            table: Any = {"cats_strings": self._names, "cats_int64s": range(len(self._names))}
            value = graph.node("CategoryMapper", value, domain=_ML_DOMAIN, **table)
        return graph.node("Cast", value, to=TensorProto.FLOAT)

    def numbers(self, probabilities: Tensor) -> Tensor:
        """The labels or the scores by which this output would give these probabilities."""
        spec = self.spec
        if spec.kind == "labels":
            return decide(probabilities, self._threshold)
        if spec.kind == "probabilities":
            rows = probabilities * self._total
            if spec.cut and not spec.quantisation:  # the classes that share the rest go back to 0
                rows = torch.where(rows == rows.amin(1, keepdim=True), 0.0, rows)
        else:
            # Even a true answer gets these logits and not its own, which would tell it from a decoy.
            rows = probabilities.clamp(min=_TINY).log()
        if spec.single:
            rows = rows[:, 1:] - rows[:, :1] if spec.kind == "logits" else rows[:, 1:]
        if self._type in _FLOATS and not spec.quantisation:
            return rows
        scale, zero = spec.quantisation or Quantisation()
        rows = rows / scale
        if self._type not in _NARROW:
            return rows.round() + zero
        limits = np.iinfo(helper.tensor_dtype_to_np_dtype(self._type))
        if spec.kind == "logits" and not spec.single:
            # Logarithms are negative, so they are moved up to where the type has room for them.
            rows, zero = rows - rows.amax(1, keepdim=True), limits.max
        return (rows.round() + zero).clamp(limits.min, limits.max)  # a cast would wrap 256 round to 0

    def write(self, graph: GraphBuilder, value: str, like: str) -> str:
        """What `numbers` gave, in the type and the shape of this output's undefended value, `like`."""
        if self._names:
            value = graph.node("Gather", np.array(self._names, object), value)
        value = graph.node("Cast", value, to=self._type)
        value = graph.node("Reshape", value, graph.node("Shape", like))
        if self._zip_map is None:
            return value
        keys = {setting.name: helper.get_attribute_value(setting) for setting in self._zip_map.attribute}
        return graph.node("ZipMap", value, domain=_ML_DOMAIN, **keys)


def answer_outputs(
    model: ModelProto, target: WrappedTarget, images: Tensor, threshold: float | None
) -> list[Output]:
    """Return the outputs that are seen, on these images, to say what the chosen one says."""
    seen, expected = target.backend.run(target.preprocessing(images)), target(images)
    specs = (_reading(target, name, seen[name], expected) for name in seen if name != FEATURES)
    return [Output(model, spec, seen[spec.output], threshold) for spec in specs if spec]


def _reading(target: WrappedTarget, name: str, values: Tensor, expected: Tensor) -> OutputSpec | None:
    """The first way to read an output that gives the expected probabilities."""
    own, stated = target.output_spec, target.backend.quantised.get(name)
    if name == own.output:
        return own
    single = own.classes == 2 and values.numel() == len(expected)
    for kind in _KINDS:
        spec = own.changed(output=name, kind=kind, single=single, quantisation=stated, cut=bool(stated))
        # A label of two classes may have been decided at any threshold.
        thresholds = [None, *expected[:, 1].tolist()] if kind == "labels" and single else [None]
        if any(difference(spec, values, expected, threshold) <= SLACK for threshold in thresholds):
            return spec
    return None


def difference(spec: OutputSpec, values: Tensor, probabilities: Tensor, threshold: float | None) -> float:
    """Return how far an output, read in this way, lies from these probabilities."""
    count, values = len(probabilities), values.flatten()
    if len(values) != count * spec.width:
        return 1.0
    if spec.kind == "probabilities" and spec.rows(values).min() < -SLACK:  # sure logits would pass for them
        return 1.0
    if spec.kind != "labels":
        return float((spec.probabilities(values) - probabilities).abs().nan_to_num(1).max())
    if (values != (labels := values.long())).any() or not 0 <= labels.min() <= labels.max() < spec.classes:
        return 1.0
    if threshold is None:
        return float((probabilities.amax(1) - probabilities[torch.arange(count), labels]).max())
    wrong = labels != decide(probabilities, threshold)
    return float(((probabilities[:, 1] - threshold).abs() * wrong).max())


def _zip_map(model: ModelProto, name: str) -> NodeProto | None:
    node = next((node for node in model.graph.node if name in node.output), NodeProto())
    if node.op_type == "Identity":
        return _zip_map(model, node.input[0])
    return node if node.op_type == "ZipMap" else None
