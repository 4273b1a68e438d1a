"""Joining several ONNX graphs, and a few nodes between them, into one model with one operator set."""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from cloneward.loading.formats.onnx_snapshot import OPSET
from cloneward.targets.onnx_graph import add_constant, image_inputs, nested, values_read

_END = 2**31 - 1
_UNKNOWN = "cloneward.unknown"
_RETIRED = {
    "Affine": (("Mul", "alpha"), ("Add", "beta")),
    "Crop": (("Slice", ""),),
    "ImageScaler": (("Mul", "scale"), ("Add", "bias")),
    "ParametricSoftplus": (("Mul", "beta"), ("Softplus", ""), ("Mul", "alpha")),
    "Scale": (("Mul", "scale"),),
    "ScaledTanh": (("Mul", "beta"), ("Tanh", ""), ("Mul", "alpha")),
}
"""Operator set 10 dropped these. Each is a chain of ordinary ones, some with a setting as their operand."""

Shown = tuple[ValueInfoProto, str]
"""An output as the file declares it, and the value that it gives."""


class GraphBuilder:
    """This is a graph under construction. A value is its name, and every name made here is unique."""

    def __init__(self, opset: int) -> None:
        self._model = ModelProto(producer_name="cloneward", producer_version=version("cloneward"))
        self._graph = self._model.graph
        self._graph.name = "cloneward"
        self._opsets = {"": max(opset, OPSET)}
        self._names = (f"cloneward/{number}" for number in itertools.count(1))

    def include(self, part: ModelProto, feeds: Mapping[str, str]) -> dict[str, str]:
        """Add a model, which is used up, and feed its inputs by name. Gives its outputs' values by name."""
        part = onnx.inliner.inline_local_functions(part) if part.functions else part
        if opset_of(part) not in (0, self._opsets[""]):
            part = _converted(part, self._opsets[""])
        for imported in part.opset_import:
            if imported.domain not in ("", "ai.onnx"):
                self._opsets.setdefault(imported.domain, imported.version)
        prefix, outputs = next(self._names) + "/", [output.name for output in part.graph.output]
        for value in image_inputs(part):
            self._graph.node.append(helper.make_node("Identity", [feeds[value.name]], [prefix + value.name]))
        # Unless it is told of them, it misses the weights that a subgraph takes from the graph around it.
        weights = {tensor.name: prefix + tensor.name for tensor in nested(part, TensorProto) if tensor.name}
        onnx.compose.add_prefix_graph(part.graph, prefix, inplace=True, name_map=weights)
        self._graph.node.extend(part.graph.node)
        self._graph.initializer.extend(part.graph.initializer)
        self._graph.sparse_initializer.extend(part.graph.sparse_initializer)
        return {name: prefix + name for name in outputs}

    def node(self, operator: str, *inputs: Any, output: int = 0, **attributes: Any) -> str:
        """Gives the output in that place. An input is a value's name, or the numbers of a constant."""
        self._opsets.setdefault(attributes.get("domain", ""), 1)
        names = [given if isinstance(given, str) else self._constant(np.array(given)) for given in inputs]
        outputs = [next(self._names) for _ in range(output + 1)]
        self._graph.node.append(helper.make_node(operator, names, outputs, **attributes))
        return outputs[output]

    def _constant(self, array: Any) -> str:
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        return add_constant(self._model, next(self._names), array)

    def model(self, taken: ValueInfoProto, outputs: Sequence[Shown]) -> ModelProto:
        """What it takes to compute these values as these outputs."""
        model = copy.deepcopy(self._model)
        graph = model.graph
        for shown, value in outputs:
            if shown.type.HasField("tensor_type"):
                graph.node.append(helper.make_node("Identity", [value], [shown.name]))
            else:  # Identity takes no sequence of maps
                next(node for node in graph.node if node.output[0] == value).output[0] = shown.name
        graph.input.append(taken)
        graph.output.extend(shown for shown, _ in outputs)
        _prune(graph)
        model.opset_import.extend(itertools.starmap(helper.make_opsetid, self._opsets.items()))
        model.ir_version = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
        return strip_metadata(model)


def opset_of(model: ModelProto) -> int:
    """Return the version of the model's ordinary operators, or 0 if it has none."""
    return max((used.version for used in model.opset_import if used.domain in ("", "ai.onnx")), default=0)


def strip_metadata(model: ModelProto) -> ModelProto:
    """Remove the stack traces and paths that exporters leave on nodes and values, and return the model."""
    for part in nested(model, (FunctionProto, GraphProto, NodeProto, ValueInfoProto, TensorProto)):
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
    return model


def _prune(graph: GraphProto) -> None:
    needed, kept = {output.name for output in graph.output}, []
    for node in reversed(graph.node):
        if needed.intersection(filter(None, node.output)):
            kept.append(node)
            needed.update(values_read(node))
    weights = [tensor for tensor in graph.initializer if tensor.name in needed]
    del graph.node[:], graph.initializer[:]
    graph.node.extend(reversed(kept))
    graph.initializer.extend(weights)


def _converted(model: ModelProto, wanted: int) -> ModelProto:
    """The model, which is used up, in the `wanted` operator set."""
    for graph in nested(model, GraphProto):
        nodes = [step for node in graph.node for step in _without_retired(node)]
        del graph.node[:]
        graph.node.extend(nodes)
    # onnxruntime had some operators, such as LayerNormalization, before onnx did.
    for node in nested(model, NodeProto):
        if not node.domain and not onnx.defs.has(node.op_type, opset_of(model)):
            node.domain = _UNKNOWN  # which the converter leaves alone
    model.opset_import.add(domain=_UNKNOWN, version=1)
    model = onnx.version_converter.convert_version(model, wanted)
    model.opset_import.remove(helper.make_opsetid(_UNKNOWN, 1))
    for node in nested(model, NodeProto):
        node.domain = node.domain.removeprefix(_UNKNOWN)
    return model


def _without_retired(node: NodeProto) -> Iterator[NodeProto]:
    """The node itself, or the nodes that stand in for it."""
    if node.domain or node.op_type not in _RETIRED:
        yield node
        return
    settings = {setting.name: helper.get_attribute_value(setting) for setting in node.attribute}
    value = node.input[0]
    for place, (operator, setting) in enumerate(_RETIRED[node.op_type]):
        inputs, value = [value], f"{node.output[0]}/retired/{place}"
        if setting:
            operand = np.array(settings.get(setting, 1 if operator == "Mul" else 0), np.float32)
            operand = operand.reshape(-1, 1, 1) if setting == "bias" else operand
            inputs.append(f"{value}/{setting}")
            yield helper.make_node("Constant", [], inputs[1:], value=onnx.numpy_helper.from_array(operand))
        window = _window(settings) if operator == "Slice" else {}
        yield helper.make_node(operator, inputs, [value], **window)
    yield helper.make_node("Identity", [value], node.output)


def _window(crop: Mapping[str, Any]) -> dict[str, Any]:
    left, top, right, bottom = crop["border"]
    size = crop.get("scale")
    ends = [top + size[0], left + size[1]] if size else [-bottom or _END, -right or _END]
    return {"axes": [2, 3], "starts": [top, left], "ends": ends}
