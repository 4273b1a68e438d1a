"""An ONNX graph, run by onnxruntime on the CPU, with more outputs if its features are read."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper
from torch import Tensor

from cloneward.models.features import FEATURES, FeatureLayer, LayerInputs, pool
from cloneward.targets import onnx_graph
from cloneward.targets.backend import Backend, in_batches_of, outputs_match
from cloneward.targets.outputs import Outputs
from cloneward_runtime.exported import open_session

_FLOAT = TensorProto.FLOAT
_float_value = partial(helper.make_tensor_value_info, elem_type=_FLOAT, shape=None)


class Session:
    """A session runs an ONNX graph on as many threads as torch has, and can be pickled."""

    def __init__(self, graph: bytes, name: str) -> None:
        self.graph, self.name = graph, name
        self._on_threads = cache(partial(open_session, graph, name))

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self.graph, self.name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Session":
        """Threads can share a session, and each one would hold the weights again."""
        return self

    def run(self, feeds: Mapping[str, NDArray[Any]]) -> list[Any]:
        session = self._on_threads(torch.get_num_threads())
        # An exporter drops an input that the graph does not use.
        return session.run(None, {value.name: feeds[value.name] for value in session.get_inputs()})


class OnnxBackend(Backend):
    """This backend runs an ONNX graph, at any batch size."""

    def __init__(self, graph: bytes, name: str) -> None:
        """`graph` is a serialised model with its weights inside."""
        model = onnx_graph.parse_graph(graph)
        self.graph, self.name = graph, name
        self.input, self.spec = onnx_graph.input_spec(model, name)
        self.listed_labels = onnx_graph.class_names(model)
        """The labels that a scikit-learn model answers with."""
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        stated = onnx_graph.read_metadata(self.metadata, self.spec)
        self.stated = stated.changed(class_names=stated.class_names or self.listed_labels)
        self.quantised = onnx_graph.quantised_outputs(model)
        self.random_by_design = model.producer_name == "cloneward"
        self._outputs = [output.name for output in model.graph.output]
        self._session, self.fixed_batch = Session(graph, name), self.spec.batch
        if self.fixed_batch:
            freed = self._running(onnx_graph.with_free_batch(model, self.fixed_batch), fixed_batch=None)
            if outputs_match(self, freed):
                self._session, self.fixed_batch = freed._session, None

    @classmethod
    def open(cls, path: Path, given: Mapping[str, float] = {}) -> "OnnxBackend":
        """`given` are values for its inputs besides the images."""
        graph, notes = onnx_graph.read_graph(path, given)
        backend = cls(graph, path.name)
        stated = onnx_graph.with_configs_beside(backend.stated, path, backend.input, backend.spec)
        return backend.changed(stated=stated, notes=notes)

    def digest(self) -> str:
        return hashlib.sha256(self.graph).hexdigest()

    def layer_inputs(self, batch: Tensor) -> LayerInputs:
        model = onnx_graph.parse_graph(self._session.graph)
        if not (values := onnx_graph.layer_values(model)):
            return {}
        del model.graph.output[:]
        model.graph.output.extend([_float_value(_add(model, "Cast", name, to=_FLOAT)) for name in values])
        inner = self._running(model, fixed_batch=None)

        def pooled(part: Tensor) -> dict[FeatureLayer, Tensor]:
            found = {}
            for (name, is_map), rows in zip(values.items(), inner.run(part).values(), strict=True):
                if rows.ndim >= 2 and len(rows) == len(part):
                    tap = FeatureLayer(name, rows.shape[1 if is_map else -1], is_map)
                    found[tap] = pool(rows, tap)
            return found

        return in_batches_of(self.fixed_batch, pooled, batch)

    def with_taps(self, taps: tuple[FeatureLayer, ...]) -> "OnnxBackend":
        return self._running(with_features(onnx_graph.parse_graph(self._session.graph), taps), taps=taps)

    def _running(self, model: ModelProto, **attributes: Any) -> "OnnxBackend":
        session, outputs = Session(model.SerializeToString(), self.name), model.graph.output
        return self.changed(_session=session, _outputs=[output.name for output in outputs], **attributes)

    def _run(self, batch: Tensor) -> Outputs:
        return in_batches_of(self.fixed_batch, self._run_once, batch.cpu())

    def _run_once(self, batch: Tensor) -> Outputs:
        values = zip(self._outputs, self._session.run({self.input: batch.numpy()}), strict=True)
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


def with_features(model: ModelProto, taps: Sequence[FeatureLayer]) -> ModelProto:
    """Return a copy of a graph that gives its pooled features as one more output."""
    model = copy.deepcopy(model)
    pooled = []
    for tap in taps:
        value = _add(model, "Cast", tap.name, to=_FLOAT)
        if not tap.is_map:
            sizes = onnx_graph.add_constant(model, f"{value}/sizes", np.array([0, -1, tap.width]))
            value = _add(model, "Transpose", _add(model, "Reshape", value, sizes), perm=[0, 2, 1])
        pooled.append(_add(model, "Flatten", _add(model, "GlobalAveragePool", value)))
    model.graph.node.append(helper.make_node("Concat", pooled, [FEATURES], axis=1))
    model.graph.output.append(_float_value(FEATURES))
    return model


def _add(model: ModelProto, operator: str, *inputs: str, **attributes: object) -> str:
    output = f"{FEATURES}/{len(model.graph.node)}"
    model.graph.node.append(helper.make_node(operator, inputs, [output], **attributes))  # type: ignore[arg-type]
    return output
