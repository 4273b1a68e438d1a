"""An ONNX graph, run by onnxruntime on the CPU, with more outputs if its features are read."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper
from torch import Tensor

from cloneward.errors import InputError, first_line
from cloneward.models.features import FEATURES, FeatureLayer, LayerInputs, pool
from cloneward.targets.backend import Backend, Outputs, in_batches_of, outputs_match
from cloneward.targets.onnx_graph import (
    add_constant,
    class_names,
    image_inputs,
    input_spec,
    parse_graph,
    quantised_outputs,
    read_graph,
    with_free_batch,
)
from cloneward.targets.onnx_metadata import read_beside, read_metadata

_CONVOLUTIONS = ("Conv", "QLinearConv", "ConvInteger", "FusedConv")
_PRODUCTS = ("Gemm", "MatMul", "QGemm", "QLinearMatMul", "MatMulInteger", "FusedGemm")
_float_value = partial(helper.make_tensor_value_info, elem_type=TensorProto.FLOAT, shape=None)


class Session:
    """A session runs an ONNX graph on as many threads as torch has, and can be pickled."""

    def __init__(self, graph: bytes, name: str) -> None:
        self.graph, self.name = graph, name
        self._open: dict[int, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": {}}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Session":
        """Threads can share a session, and each one would hold the weights again."""
        return self

    def run(self, feeds: Mapping[str, NDArray[Any]]) -> list[Any]:
        session = self._session()
        try:
            # An exporter drops an input that the graph does not use.
            return session.run(None, {value.name: feeds[value.name] for value in session.get_inputs()})
        except Exception as error:
            shapes = ", ".join("x".join(map(str, feed.shape)) for feed in feeds.values())
            raise InputError(
                f"{self.name} fails on an input of {shapes}: {first_line(error)}. "
                "Say what it takes with --input-shape and --layout."
            ) from error

    def digest(self) -> str:
        return hashlib.sha256(self.graph).hexdigest()

    def _session(self) -> Any:
        threads = torch.get_num_threads()
        if threads not in self._open:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = threads
            options.log_severity_level = 4  # errors are raised, so they need not be printed too
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            try:
                self._open[threads] = onnxruntime.InferenceSession(
                    self.graph, options, providers=["CPUExecutionProvider"]
                )
            except Exception as error:
                raise InputError(
                    f"onnxruntime cannot open {self.name}: {first_line(error)}. "
                    "Export the model again, or upgrade onnxruntime."
                ) from error
        return self._open[threads]


class OnnxBackend(Backend):
    """This backend runs an ONNX graph, at any batch size."""

    def __init__(self, graph: bytes, name: str) -> None:
        """`graph` is a serialised model with its weights inside."""
        model = parse_graph(graph)
        self.graph, self.name = graph, name
        self.input, self.spec = input_spec(model, name)
        self.listed_labels = self.class_names = class_names(model)
        """The labels that a scikit-learn model answers with."""
        self.adopt(read_metadata({entry.key: entry.value for entry in model.metadata_props}, self.spec))
        self._outputs = [output.name for output in model.graph.output]
        self._session, self.fixed_batch = Session(graph, name), self.spec.batch
        self.quantised, self.random_by_design = quantised_outputs(model), model.producer_name == "cloneward"
        if self.fixed_batch:
            freed = Session(with_free_batch(model, self.fixed_batch).SerializeToString(), name)
            if outputs_match(self.spec, self.run, partial(self._run, freed)):
                self._session, self.fixed_batch = freed, None

    @classmethod
    def open(cls, path: Path, given: Mapping[str, float] = {}) -> "OnnxBackend":
        """`given` are values for its inputs besides the images."""
        graph, fixed = read_graph(path, given)
        backend = cls(graph, path.name)
        backend.fixed_inputs = fixed
        backend.notes = tuple(
            f"The input {name!r} is fixed at {value:g}, and a file that is written from this model lacks it."
            for name, value in fixed.items()
        )
        if beside := read_beside(path, backend.input, backend.spec):
            says_more = backend.stated.options.states_scale
            backend.adopt(
                backend.stated.changed(class_names=backend.class_names or beside.class_names)
                if says_more
                else beside.changed(threshold=backend.stated.threshold)
            )
        return backend

    def run(self, batch: Tensor) -> Outputs:
        return in_batches_of(self.fixed_batch, partial(self._run, self._session), batch.cpu())

    def digest(self) -> str:
        return hashlib.sha256(self.graph).hexdigest()

    def layer_inputs(self, batch: Tensor) -> LayerInputs:
        model = parse_graph(self._session.graph)
        if not (values := _layer_values(model)):
            return {}
        del model.graph.output[:]
        model.graph.output.extend(
            [_float_value(_add(model, "Cast", n, to=TensorProto.FLOAT)) for n in values]
        )
        session = Session(model.SerializeToString(), self.name)
        taps: dict[str, FeatureLayer] = {}

        def pooled(part: Tensor) -> Outputs:
            arrays = session.run({self.input: part.numpy()})
            rows = {}
            for (name, is_map), array in zip(values.items(), arrays, strict=True):
                if array.ndim >= 2 and len(array) == len(part):
                    taps[name] = FeatureLayer(name, array.shape[1 if is_map else -1], is_map)
                    rows[name] = pool(torch.from_numpy(array), taps[name])
            return rows

        return {
            taps[name]: rows for name, rows in in_batches_of(self.fixed_batch, pooled, batch.cpu()).items()
        }

    def with_taps(self, taps: tuple[FeatureLayer, ...]) -> "OnnxBackend":
        tapped, model = copy.copy(self), parse_graph(self._session.graph)
        tapped._session = Session(with_features(model, taps).SerializeToString(), self.name)
        tapped.taps, tapped._outputs = taps, [*self._outputs, FEATURES]
        return tapped

    def _run(self, session: Session, batch: Tensor) -> Outputs:
        values = zip(self._outputs, session.run({self.input: batch.numpy()}), strict=True)
        arrays = {name: self._numbers(value) for name, value in values}
        return {name: torch.from_numpy(array) for name, array in arrays.items() if array.dtype.kind in "biuf"}

    def _numbers(self, value: Any) -> NDArray[Any]:
        """Undo what scikit-learn's converter does: scores in a dict an image, labels by name."""
        if isinstance(value, list):
            if not value or not isinstance(value[0], dict):
                return np.array(None)
            keys = {str(key): key for key in value[0]}
            order = [keys[name] for name in self.listed_labels or keys]
            return np.array([[row[key] for key in order] for row in value], np.float32)
        array = np.asarray(value)
        if self.listed_labels and array.dtype.kind in "iOU":
            positions = {name: position for position, name in enumerate(self.listed_labels)}
            return np.array([positions.get(str(label), -1) for label in array.flat]).reshape(array.shape)
        return array


def _layer_values(model: ModelProto) -> dict[str, bool]:
    """The values that meet weights in a convolution or a product, and whether each is a map."""
    from_images = {value.name for value in image_inputs(model)}
    # Dynamic quantisation scales each batch anew, so the value from before it is the one to read.
    unquantised = {n.output[0]: n.input[0] for n in model.graph.node if n.op_type == "DynamicQuantizeLinear"}
    found = {}
    for node in model.graph.node:
        variable = [name in from_images for name in node.input]
        if node.op_type in (*_CONVOLUTIONS, *_PRODUCTS) and variable[:2] == [True, False]:
            found[unquantised.get(node.input[0], node.input[0])] = node.op_type in _CONVOLUTIONS
        if any(variable) and node.op_type != "Shape":
            from_images.update(node.output)
    return found


def with_features(model: ModelProto, taps: Sequence[FeatureLayer]) -> ModelProto:
    """Return a copy of a graph that gives its pooled features as one more output."""
    model = copy.deepcopy(model)
    pooled = []
    for tap in taps:
        value = _add(model, "Cast", tap.name, to=TensorProto.FLOAT)
        if not tap.is_map:
            sizes = add_constant(model, f"{value}/sizes", np.array([0, -1, tap.width]))
            value = _add(model, "Transpose", _add(model, "Reshape", value, sizes), perm=[0, 2, 1])
        pooled.append(_add(model, "Flatten", _add(model, "GlobalAveragePool", value)))
    model.graph.node.append(helper.make_node("Concat", pooled, [FEATURES], axis=1))
    model.graph.output.append(_float_value(FEATURES))
    return model


def _add(model: ModelProto, operator: str, *inputs: str, **attributes: object) -> str:
    output = f"{FEATURES}/{len(model.graph.node)}"
    model.graph.node.append(helper.make_node(operator, inputs, [output], **attributes))  # type: ignore[arg-type]
    return output
