"""Giving a hardened model the outputs of the ONNX model that it replaces."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper
from torch import Tensor

from cloneward.decisions import decide
from cloneward.exporting.graph import GraphBuilder
from cloneward.options.model import OutputKind
from cloneward.targets.local import WrappedTarget
from cloneward.targets.onnx_graph import class_names
from cloneward.targets.outputs import OutputSpec, Quantisation

_ML_DOMAIN = "ai.onnx.ml"
SLACK = 0.02
"""How far half precision or 8 bits may move a probability."""

_TINY = torch.finfo(torch.float32).tiny
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BFLOAT16)
_NARROW = (TensorProto.UINT8, TensorProto.INT8, TensorProto.UINT16, TensorProto.INT16)
_KINDS: tuple[OutputKind, ...] = ("labels", "probabilities", "logits", "log-probabilities")


@dataclass(frozen=True)
class Output:
    """This is one of the original's outputs that holds its answer in some form."""

    declared: ValueInfoProto
    elem_type: int
    spec: OutputSpec
    total: float
    """What its probabilities sum to: 1, 100 or 255, once any quantisation is undone."""
    zip_map: NodeProto | None
    """The node that packs it as one dictionary an image."""
    threshold: float | None
    """For a label of two classes: the probability of the second above which it is named."""
    names: tuple[str, ...] | None
    """What a scikit-learn model answers with, in place of the classes' positions."""

    @property
    def tensor(self) -> str:
        return self.zip_map.input[0] if self.zip_map else self.declared.name

    def read(self, graph: GraphBuilder, value: str) -> str:
        """The output as `OutputSpec.probabilities` takes it: floats, with classes by position."""
        if self.names:
            value = graph.node("Cast", value, to=TensorProto.STRING)
            table: Any = {"cats_strings": self.names, "cats_int64s": range(len(self.names))}
            value = graph.node("CategoryMapper", value, domain=_ML_DOMAIN, **table)
        return graph.node("Cast", value, to=TensorProto.FLOAT)

    def numbers(self, probabilities: Tensor) -> Tensor:
        """The labels or the scores by which this output would give these probabilities."""
        spec = self.spec
        if spec.kind == "labels":
            return decide(probabilities, self.threshold)
        if spec.kind == "probabilities":
            rows = probabilities * self.total
            if spec.cut and not spec.quantisation:  # the classes that share the rest go back to 0
                rows = torch.where(rows == rows.amin(1, keepdim=True), 0.0, rows)
        else:
            # Even a true answer gets these logits and not its own, which would tell it from a decoy.
            rows = probabilities.clamp(min=_TINY).log()
        if spec.single:
            rows = rows[:, 1:] - rows[:, :1] if spec.kind == "logits" else rows[:, 1:]
        if self.elem_type in _FLOATS and not spec.quantisation:
            return rows
        scale, zero = spec.quantisation or Quantisation()
        rows = rows / scale
        if self.elem_type not in _NARROW:
            return rows.round() + zero
        limits = np.iinfo(helper.tensor_dtype_to_np_dtype(self.elem_type))
        if spec.kind == "logits" and not spec.single:
            # Logarithms are negative, so they are moved up to where the type has room for them.
            rows, zero = rows - rows.amax(1, keepdim=True), limits.max
        return (rows.round() + zero).clamp(limits.min, limits.max)  # a cast would wrap 256 round to 0

    def write(self, graph: GraphBuilder, value: str, like: str) -> str:
        """What `numbers` gave, in the type and the shape of this output's undefended value, `like`."""
        if self.names:
            value = graph.node("Gather", np.array(self.names, object), value)
        value = graph.node("Cast", value, to=self.elem_type)
        value = graph.node("Reshape", value, graph.node("Shape", like))
        if self.zip_map is None:
            return value
        keys = {attribute.name: helper.get_attribute_value(attribute) for attribute in self.zip_map.attribute}
        return graph.node("ZipMap", value, domain=_ML_DOMAIN, **keys)


def answer_outputs(
    model: ModelProto, target: WrappedTarget, images: Tensor, threshold: float | None
) -> list[Output]:
    """Return the outputs that are seen, on these images, to say what the chosen one says."""
    seen, expected, found = target.backend.run(target.preprocessing(images)), target(images), []
    for declared in model.graph.output:
        name = declared.name
        if name not in seen or not (spec := _reading(target, name, seen[name], expected)):
            continue
        mean_sum = 0 if spec.quantisation else float(seen[name].double().sum()) / len(images)
        total = next((total for total in (100, 255) if abs(mean_sum / total - 1) < SLACK), 1)
        zip_map = _zip_map(model, name)
        elem_type = TensorProto.FLOAT if zip_map else declared.type.tensor_type.elem_type
        names = class_names(model) if spec.kind == "labels" and elem_type not in _FLOATS else None
        found.append(Output(declared, elem_type, spec, total, zip_map, threshold, names))
    return found


def _reading(target: WrappedTarget, name: str, values: Tensor, expected: Tensor) -> OutputSpec | None:
    """The first way to read an output that gives the expected probabilities."""
    if name == target.output_spec.output:
        return target.output_spec
    stated, classes = target.backend.quantised.get(name), target.classes
    is_signed = (stated or Quantisation()).undo(values).double().min() < -SLACK
    for kind in (kind for kind in _KINDS if kind != "probabilities" or not is_signed):
        single = kind != "labels" and classes == 2 and values.numel() == len(expected)
        cut = kind == "probabilities" and bool(stated)
        spec = OutputSpec(
            output=name, kind=kind, classes=classes, single=single, quantisation=stated, cut=cut
        )
        # A label of two classes may have been decided at any threshold.
        thresholds = [None, *expected[:, 1].tolist()] if kind == "labels" and classes == 2 else [None]
        if any(difference(spec, values, expected, threshold) <= SLACK for threshold in thresholds):
            return spec
    return None


def difference(spec: OutputSpec, values: Tensor, probabilities: Tensor, threshold: float | None) -> float:
    """Return how far an output, read in this way, lies from these probabilities."""
    count, values = len(probabilities), values.flatten()
    if len(values) != count * (1 if spec.single or spec.kind == "labels" else spec.classes):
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
    node = next((node for node in model.graph.node if name in node.output), None)
    if node is not None and node.op_type == "Identity":
        return _zip_map(model, node.input[0])
    return node if node is not None and node.op_type == "ZipMap" else None
