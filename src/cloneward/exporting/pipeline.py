"""A target as one graph: its input, then the model, then the guard, then its outputs."""

import copy
import secrets
from collections.abc import Callable

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx import ModelProto, TensorProto, ValueInfoProto, helper
from torch import Tensor

from cloneward.data.resize import scale_to
from cloneward.defenses.base import Guard, WholeModel
from cloneward.defenses.watermark import Marked
from cloneward.exporting.graph import GraphBuilder, opset_of
from cloneward.exporting.outputs import SLACK, answer_outputs, difference
from cloneward.loading.formats.onnx_snapshot import TOLERANCE, guard_to_onnx, snapshot_model, to_onnx
from cloneward.models.features import FEATURES
from cloneward.targets.base import Target
from cloneward.targets.local import WrappedTarget, probe_images
from cloneward.targets.onnx import OnnxBackend, with_features
from cloneward.targets.onnx_graph import class_names, image_inputs, parse_graph, with_free_batch
from cloneward.targets.outputs import OutputSpec
from cloneward.targets.torch import ModuleBackend
from cloneward_runtime.exported import MANIFEST_KEY

_BATCHES = [1, 7, 8, 8, 8]
"""The sizes in which the self-check sends its images."""
_STRAY = 0.01
"""The share of its pixels that an image may have far out of range, and still be clipped."""
_TABLE = 4096
_SALT_BITS = 12
_COLUMNS = {
    "true_replies": ("true_replies", TensorProto.FLOAT),
    "truth": ("undefended", TensorProto.FLOAT),
    "flagged": ("rejected", TensorProto.BOOL),
    "scores": ("scores", TensorProto.FLOAT),
    "sketches": ("sketches", TensorProto.INT8),
}
"""For each value of the graph, the name and the type of the engine's column."""


def own_graph(target: Target) -> ModelProto | None:
    """Return the graph of a model that came as ONNX. A saved torch module has no signature to keep."""
    if not (isinstance(target, WrappedTarget) and isinstance(target.backend, OnnxBackend)):
        return None
    source = parse_graph(target.backend.graph)
    ends = [value.name for value in (*image_inputs(source), *source.graph.output)]
    is_snapshot = source.producer_name == "pytorch" and ends == ["input", "output"]
    return source if not is_snapshot or target.name.lower().endswith(".onnx") else None


class Pipeline:
    """This joins a model and any guard into one graph. A `drop_in` keeps the original's signature.

    A graph for the `runtime` gives the engine's columns, and trusts its input to lie in 0..1.
    """

    def __init__(
        self, original: Target, guard: Guard | None, threshold: float | None, runtime: bool = False
    ) -> None:
        self.original, self.guard, self.threshold = original, guard, threshold
        self.drop_in = not runtime and own_graph(original) is not None
        self.model, self.source = _as_onnx(original)
        backend = self.model.backend
        assert isinstance(backend, OnnxBackend)
        self._batch = backend.spec.batch if self.drop_in else backend.fixed_batch
        if backend.spec.batch and not self._batch:
            self.source = with_free_batch(self.source, backend.spec.batch)
        self._input = _tensor("images", TensorProto.FLOAT, self._batch or "batch", *original.shape)
        self._given: Callable[[Tensor], Tensor] = torch.clone
        """From images in 0..1 to what the file takes. `_undo` goes back."""
        self._undo: Callable[[Tensor], Tensor] = torch.clone
        self._graph = GraphBuilder(opset_of(self.source))
        self._examples = probe_images(original.shape, 11 if self.drop_in else 5)
        self._answers = answer_outputs(self.source, self.model, self._examples, threshold)
        self.output_specs = [
            OutputSpec(output="probabilities", kind="probabilities", classes=original.classes)
        ]
        if self.drop_in:
            self._input = image_inputs(self.source)[0]
            self._given, self._undo = self.model.preprocessing, _inverse_preprocessing(self.model)
            self.output_specs = [output.output_spec for output in self._answers]

        # The model is fed from the guard's images, so it never sees what a gate has not.
        images = self._input.name if runtime else self._add_input()
        undefended = self._add_model(images)
        self._values = {"images": images, "truth": self._add_truth(undefended)}
        """By the names that a guard's graph has for them."""
        self._values["probabilities"] = self._values["truth"]
        self._asks_model = False
        if guard is not None:
            self._add_guard(guard, undefended.get(FEATURES))
        self._outputs = self._add_outputs(undefended) + (self._columns() if runtime else [])

    def export(self, verdict: str | None) -> ModelProto:
        """`verdict` names one more output, which says whether the gate rejected each image."""
        outputs = list(self._outputs)
        if verdict and "flagged" in self._values:
            batch = next(iter(self._input.type.tensor_type.shape.dim), None)
            size = None if batch is None else self._batch or batch.dim_param or None
            outputs.append((_tensor(verdict, TensorProto.BOOL, size), self._values["flagged"]))
        model = self._graph.model([self._input], outputs)
        if self.drop_in:
            model.metadata_props.extend(
                kept for kept in self.source.metadata_props if kept.key != MANIFEST_KEY
            )
        return model

    @torch.no_grad()
    def check(self, quick: bool = False) -> tuple[float, bool]:
        """Compare the graph's truth, answer and outputs with torch's, and raise ValueError if they differ.

        It returns the largest difference, and whether one image was left out, as rounding put it on the other
        side of one of the guard's steps. A gate rejects most of these images, so the truth is compared too.
        """
        shown = [
            (_tensor(f"check/{name}", TensorProto.BOOL if name == "flagged" else TensorProto.FLOAT), value)
            for name, value in self._values.items()
            if name in ("truth", "probabilities", "true_replies", "flagged", "noise")
        ]
        graph = self._graph.model([self._input], [*self._outputs, *shown])
        backend = OnnxBackend(graph.SerializeToString(), "the export")
        backend.listed_labels = class_names(self.source)
        sizes = _BATCHES[:2] if quick else _BATCHES
        count = sum(sizes) + -sum(sizes) % (self._batch or 1)
        of_model, of_guard, of_outputs = [], [], []
        for batch in self._given(probe_images(self.original.shape, count)).split(self._batch or sizes):
            got, images = backend.run(batch), self._seen(batch)
            expected, answer = self.original.answer(images), got["check/probabilities"]
            of_model.append(_distances(got["check/truth"], expected.probabilities))
            if self.guard is not None:
                once = WholeModel(lambda asked, truth=expected: truth)  # type: ignore[misc]
                expected = self.guard.respond(once, images, got.get("check/noise", answer[:, :0]))
            distances = _distances(answer, expected.probabilities)
            if expected.true_replies is not None:
                distances = distances.maximum(_distances(got["check/true_replies"], expected.true_replies))
            misjudged = 0 if expected.flagged is None else got["check/flagged"].flatten() != expected.flagged
            of_guard.append(distances + misjudged)
            of_outputs += [
                difference(spec, got[spec.output], answer, self.threshold) for spec in self.output_specs
            ]
        largest, second = torch.cat(of_guard).topk(2).values.tolist()
        leeway = 0 if self.guard is None else self.guard.leeway
        on_an_edge = self.guard is not None and largest > TOLERANCE + leeway
        model, guard = float(torch.cat(of_model).max()), second if on_an_edge else largest
        limit = SLACK if self._input.type.tensor_type.elem_type == TensorProto.FLOAT16 else TOLERANCE
        worst = max(model, guard, *of_outputs)
        if max(model, guard - leeway) > limit or max(of_outputs) > SLACK:
            raise ValueError(f"the graph's probabilities differ from the original's by {worst:.2g}")
        return worst, on_an_edge

    def _seen(self, given: Tensor) -> Tensor:
        """The images that a guard gets. It is audited on 0..1 only, and NaN would pass its gate."""
        images = self._undo(given.float())
        return torch.where(images == images, images, 0.0).clamp(0, 1)

    def _add_input(self) -> str:
        """The images in 0..1, behind a node that fails if they were sent on another scale."""
        graph, steps, value = self._graph, self.model.preprocessing, self._input.name
        if not self.drop_in and self.guard is None and self.original.assumed:
            return value  # nobody knows what its callers send
        takes = steps.describe() if self.drop_in else "pixels in 0..1"
        eight_bit = self.drop_in and min(map(abs, steps.affine()[0])) > 100
        example, value = self._given(self._examples).float(), graph.node("Cast", value, to=TensorProto.FLOAT)
        count = self._stage(
            lambda given: _count_misscaled(given, self._undo(given), eight_bit), example, value
        )
        # ONNX has no assertion. An index out of bounds is an error, and onnxruntime quotes the node's name.
        name = f"The pixels are on another scale. This model takes {takes}"
        value = graph.node(
            "Add", value, graph.node("Gather", graph.constant([0], np.float32), count, name=name)
        )
        return (
            self._stage(self._seen, example, value, antialias=True) if self.drop_in or self.guard else value
        )

    def _add_model(self, images: str) -> dict[str, str]:
        """Its outputs by name, with any features and the tensor behind each ZipMap."""
        model, taken = self.model, self._input.name
        if self.guard is not None or not self.drop_in:
            taken = self._stage(model.preprocessing, self._examples, images)
        part = with_features(self.source, model.taps) if model.taps else copy.deepcopy(self.source)
        hidden = {output.tensor for output in self._answers} - {value.name for value in part.graph.output}
        part.graph.output.extend(_tensor(name, TensorProto.FLOAT) for name in hidden)
        return self._graph.include(part, {image_inputs(part)[0].name: taken})

    def _add_truth(self, undefended: dict[str, str]) -> str:
        model, spec = self.model, self.model.output_spec
        chosen = next(output for output in self._answers if output.output_spec == spec)
        example = model.backend.run(model.preprocessing(self._examples))[spec.output]
        rows = chosen.read(self._graph, undefended[chosen.tensor])
        return self._stage(spec.probabilities, example.reshape(len(self._examples), -1).float(), rows)

    def _add_guard(self, guard: Guard, features: str | None) -> None:
        values = self._values
        if features:
            values["features"] = features
        if guard.noise_size:
            values["noise"] = _add_noise(self._graph, self._input.name, guard.noise_size)
        steps = guard.steps if isinstance(guard, Marked) else [guard]
        for step in steps:
            part = onnx.load_model_from_string(guard_to_onnx(step, self.original))
            self._asks_model |= step is steps[0] and any(value.name == "truth" for value in part.graph.input)
            if "true_replies" in values:
                self._mark_both(part)
            else:
                values |= self._graph.include(part, values | {"truth": values["probabilities"]})

    def _mark_both(self, mark: ModelProto) -> None:
        """The replies and the true replies go through the mark as one batch, which halves its steps."""
        graph, values, both = self._graph, self._values, ("probabilities", "true_replies")
        feeds = {name: graph.node("Concat", value, value, axis=0) for name, value in values.items()}
        feeds["truth"] = graph.node("Concat", *map(values.__getitem__, both), axis=0)
        marked = graph.include(mark, feeds)["probabilities"]
        halves = graph.node("Reshape", marked, graph.constant([2, -1, self.original.classes]))
        for half, name in enumerate(both):
            values[name] = graph.node("Gather", halves, graph.constant(half))

    def _columns(self) -> list[tuple[ValueInfoProto, str]]:
        """What the engine reads besides the reply. A guard with a network of its own needs no second one."""
        values = self._values | {"truth": self._values["truth"] if self._asks_model else ""}
        return [(_tensor(*column), values[name]) for name, column in _COLUMNS.items() if values.get(name)]

    def _add_outputs(self, undefended: dict[str, str]) -> list[tuple[ValueInfoProto, str]]:
        answer = self._values["probabilities"]
        if not self.drop_in:
            sizes = self._batch or "batch", self.original.classes
            return [(_tensor("probabilities", TensorProto.FLOAT, *sizes), answer)]
        answers, outputs = {output.declared.name: output for output in self._answers}, []
        example = self.model(self._examples)
        for declared in self.source.graph.output:
            output = answers.get(declared.name)
            if output and (self.guard is not None or output.output_spec.kind == "labels"):
                numbers = self._stage(output.numbers, example, answer)
                outputs.append((declared, output.write(self._graph, numbers, undefended[output.tensor])))
            elif self.guard is None:
                outputs.append((declared, undefended[declared.name]))
        return outputs

    def _stage(
        self, function: Callable[[Tensor], Tensor], example: Tensor, value: str, antialias: bool = False
    ) -> str:
        """The result of a torch function of one value."""
        part = onnx.load_model_from_string(
            to_onnx(lambda x: [function(x)], {"x": example}, ["y"], self.original.name)
        )
        for node in part.graph.node:
            # As `scale_to` does it. A trace at the model's own size has not seen that branch.
            if antialias and node.op_type == "Resize":
                node.attribute.extend(
                    helper.make_attribute(name, 1) for name in ("antialias", "exclude_outside")
                )
        return self._graph.include(part, {"x": value})["y"]


def _as_onnx(target: Target) -> tuple[WrappedTarget, ModelProto]:
    """A torch model becomes the graph that its model file would hold."""
    if not isinstance(target, WrappedTarget) and (network := target.network()) is not None:
        target = WrappedTarget.of_network(network, target.name, target.shape, target.classes)
    if isinstance(target, WrappedTarget) and isinstance(target.backend, ModuleBackend):
        target = snapshot_model(target, target.backend)
    if not (isinstance(target, WrappedTarget) and isinstance(target.backend, OnnxBackend)):
        raise ValueError("it is neither a torch module nor an ONNX graph")
    return target, parse_graph(target.backend.graph)


def _tensor(name: str, elem_type: int, *shape: int | str | None) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, elem_type, shape or None)


def _distances(got: Tensor, expected: Tensor) -> Tensor:
    if got.shape != expected.shape:
        raise ValueError("the graph does not give one row an image")
    return (got - expected).abs().nan_to_num(1).amax(1)


def _count_misscaled(given: Tensor, images: Tensor, eight_bit: bool) -> Tensor:
    """How many of the images were sent on another scale than the file's. `images` are `given` in 0..1.

    Only an input that is `eight_bit`, with white some 255 above black, can be seen to be too faint.
    """
    wrong = ((images - 0.5).abs() > 1).flatten(1).float().mean(1) > _STRAY
    if eight_bit:
        rows = given.flatten(1)
        fractions = ((rows > 0.25) & (rows < 1)).float().mean(1)
        wrong = wrong | ((fractions > _STRAY) & (rows.amin(1) >= 0) & (rows.amax(1) <= 1))
    return wrong.long().sum(0, keepdim=True)


def _inverse_preprocessing(target: WrappedTarget) -> Callable[[Tensor], Tensor]:
    """The inverse of its preprocessing: from the model's own input, as floats, to images in 0..1."""
    steps = target.preprocessing
    channels, height, width = steps.shape
    gain, offset = (torch.tensor(values).view(1, -1, 1, 1) for values in steps.affine())
    any_size = None in (target.backend.spec.dims or (None,))
    rows, columns = _downscaling(height, target.shape.height), _downscaling(width, target.shape.width).T

    def undo(given: Tensor) -> Tensor:
        last = steps.layout == "nhwc"
        if steps.form == "flat":
            given = given.reshape(-1, *((height, width, channels) if last else steps.shape))
        images = given[:, None] if steps.form == "plane" else given.permute(0, 3, 1, 2) if last else given
        if any_size:
            images = scale_to(images, (height, width))
        images = (images - offset) / gain
        if steps.bgr and channels == 3:
            images = images.flip(1)
        return images if steps.shape == target.shape else rows @ images @ columns

    return undo


def _downscaling(large: int, small: int) -> Tensor:
    """The matrix that undoes bilinear scaling along one axis, and fits any other image by least squares."""
    upscaling = F.interpolate(torch.eye(small, dtype=torch.float64)[None], large, mode="linear")[0].T
    return torch.linalg.pinv(upscaling).float()


def _add_noise(graph: GraphBuilder, batch: str, size: int) -> str:
    """A row of `size` numbers in 0..1 for each row of `batch`: the runtime's, salted, plus secret ones.

    onnxruntime's own come from 31 bits of state, and two sessions in one process draw the same ones.
    """
    count = graph.node("Shape", batch, end=1)

    def zeros(*sizes: int) -> str:
        return graph.node("ConstantOfShape", graph.node("Concat", count, graph.constant(sizes), axis=0))

    def number(value: float) -> str:
        return graph.constant(value, np.float32)

    # Dropout is the one operator that takes a new seed for each call, from a counter that sessions share.
    mask = graph.node("Dropout", zeros(size, _SALT_BITS), number(0.5), graph.constant(True, bool), output=1)
    powers = graph.constant(2.0 ** np.arange(_SALT_BITS), np.float32)
    salt = graph.node("MatMul", graph.node("Cast", mask, to=TensorProto.FLOAT), powers)
    total = graph.node("RandomUniformLike", zeros(size))
    secret = np.random.default_rng(secrets.randbits(256))
    for _ in range(2):
        drawn = graph.node("Mul", graph.node("RandomUniformLike", zeros(size)), number(_TABLE))
        place = graph.node("Cast", graph.node("Add", drawn, salt), to=TensorProto.INT64)
        table = graph.constant(secret.random(_TABLE), np.float32)
        total = graph.node(
            "Add", total, graph.node("Gather", table, graph.node("Mod", place, graph.constant(_TABLE)))
        )
    return graph.node("Sub", total, graph.node("Floor", total))
