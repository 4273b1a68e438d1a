"""A target as one graph: its input, then the model, then the guard, then its outputs."""

import copy
import secrets
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from onnx import ModelProto, TensorProto, ValueInfoProto, helper
from torch import Tensor

from cloneward.data.resize import scale_to
from cloneward.defenses.base import Guard, WholeModel
from cloneward.defenses.meco import HeadGuard
from cloneward.defenses.watermark import Marked, without_mark
from cloneward.exporting.graph import GraphBuilder, Shown, opset_of
from cloneward.exporting.outputs import SLACK, answer_outputs, difference
from cloneward.loading.formats.onnx_snapshot import TOLERANCE, guard_to_onnx, snapshot_model, to_onnx
from cloneward.models.features import FEATURES
from cloneward.randomness import generator
from cloneward.targets.base import Target
from cloneward.targets.local import WrappedTarget, probe_images
from cloneward.targets.onnx import OnnxBackend, with_features
from cloneward.targets.onnx_graph import class_names, image_inputs, parse_graph, with_free_batch
from cloneward.targets.torch import ModuleBackend

_BATCHES = [1, 7, 8, 8, 8]
"""The sizes in which the self-check sends its images."""
_STRAY = 0.01
"""The share of its pixels that an image may have far out of range, and still be clipped."""
_TABLE = 4096
_SALT_BITS = 12
_CHECKED = ("truth", "probabilities", "true_replies", "flagged", "noise", "perturbed")
_COLUMNS = ("true_replies", "undefended", "flagged", "sketches")
_TYPES = {"flagged": TensorProto.BOOL, "sketches": TensorProto.INT8}
VERDICT = "rejected"
"""The output that gives `flagged`."""

_Step = Callable[[Tensor], Tensor]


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

    def __init__(self, original: Target, guard: Guard | None, threshold: float | None, runtime: bool) -> None:
        self.original, self.guard, self.threshold = original, guard, threshold
        self.drop_in = not runtime and own_graph(original) is not None
        self.model, backend = _as_onnx(original)
        self.source = parse_graph(backend.graph)
        self._batch = backend.spec.batch if self.drop_in else backend.fixed_batch
        if backend.spec.batch and not self._batch:
            self.source = with_free_batch(self.source, backend.spec.batch)
        self._graph = GraphBuilder(opset_of(self.source))
        self._examples = probe_images(original.shape, 11 if self.drop_in else 5)
        self.answers = answer_outputs(self.source, self.model, self._examples, threshold)
        self._input = _tensor("images", TensorProto.FLOAT, self._batch or "batch", *original.shape)
        self._given: _Step = torch.clone
        """From images in 0..1 to what the file takes. `_undo` goes back."""
        self._undo: _Step = torch.clone
        if self.drop_in:
            self._input = image_inputs(self.source)[0]
            self._given, self._undo = self.model.preprocessing, _inverse_preprocessing(self.model)

        # The model is fed from the guard's images, so it never sees what a gate has not.
        values = self._values = {"images": self._input.name if runtime else self._add_input()}
        """By the names that a guard's graph has for them."""
        if guard is not None and guard.noise_size:
            self._add_randomness(without_mark(guard))
        undefended = self._add_model(values.get("perturbed", values["images"]))
        values["truth"] = values["probabilities"] = self._add_truth(undefended)
        if guard is not None:
            self._add_guard(guard, undefended.get(FEATURES, ""))
        self._outputs = self._add_outputs(undefended)
        if runtime:
            self._outputs += [self._shown(name) for name in _COLUMNS if name in self._values]

    def export(self, verdict: bool) -> ModelProto:
        """`verdict` adds an output that says whether the gate rejected each image."""
        outputs = list(self._outputs)
        if verdict:
            axes = self._input.type.tensor_type.shape.dim
            outputs.append(self._shown("flagged", self._batch or (axes and axes[0].dim_param) or None))
        model = self._graph.model(self._input, outputs)
        if self.drop_in:
            model.metadata_props.extend(self.source.metadata_props)
        return model

    def _shown(self, name: str, *shape: int | str | None, prefix: str = "") -> Shown:
        shown = prefix + name if prefix or name != "flagged" else VERDICT
        return _tensor(shown, _TYPES.get(name, TensorProto.FLOAT), *shape), self._values[name]

    @torch.no_grad()
    def check(self, quick: bool = False) -> tuple[float, bool]:
        """Compare the graph's truth, answer and outputs with torch's, and raise ValueError if they differ.

        It returns the largest difference, and whether one image was left out, as rounding put it on the other
        side of one of the guard's steps. A gate rejects most of these images, so the truth is compared too.
        """
        shown = [self._shown(name, prefix="check/") for name in _CHECKED if name in self._values]
        graph = self._graph.model(self._input, self._outputs + shown)
        backend = OnnxBackend(graph.SerializeToString(), "the export")
        backend.listed_labels = class_names(self.source)
        sizes = _BATCHES[:2] if quick else _BATCHES
        count = sum(sizes) + -sum(sizes) % (self._batch or 1)
        of_model, of_guard, of_outputs = [], [], [0.0]
        for batch in self._given(probe_images(self.original.shape, count)).split(self._batch or sizes):
            got, images = backend.run(batch), self._seen(batch)
            sent, answer = got.get("check/perturbed", images).view_as(images), got["check/probabilities"]
            truth = expected = self.original.answer(sent)
            of_model.append(_distances(got["check/truth"], truth.probabilities))
            if self.guard is not None:
                plain = self.original.answer(images) if "check/perturbed" in got else truth
                once = WholeModel(lambda asked: plain if asked is images else truth)  # noqa: B023
                expected = self.guard.respond(once, images, got.get("check/noise", answer[:, :0]))
            distances = _distances(answer, expected.probabilities)
            if expected.true_replies is not None:
                distances = distances.maximum(_distances(got["check/true_replies"], expected.true_replies))
            misjudged = 0 if expected.flagged is None else got["check/flagged"].flatten() != expected.flagged
            of_guard.append(distances + misjudged)
            for spec in (output.spec for output in self.answers if self.drop_in):
                of_outputs.append(difference(spec, got[spec.output], answer, self.threshold))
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
        count = self._stage(lambda given: _misscaled(given, self._undo(given), eight_bit), example, value)
        # ONNX has no assertion. An index out of bounds is an error, and onnxruntime quotes the node's name.
        name = f"The pixels are on another scale. This model takes {takes}"
        value = graph.node("Add", value, graph.node("Gather", [0.0], count, name=name))
        is_used_as_given = self.guard is None and not self.drop_in
        return value if is_used_as_given else self._stage(self._seen, example, value, antialias=True)

    def _add_randomness(self, guard: Guard) -> None:
        """The noise, and the images that a guard makes of it for the model as it is."""
        self._values["noise"] = _add_noise(self._graph, self._input.name, guard.noise_size)
        if isinstance(guard, HeadGuard):
            noise = torch.rand(len(self._examples), guard.noise_size, generator=generator("probe"))
            given, name = {"images": self._examples, "noise": noise}, self.original.name
            traced = to_onnx(lambda *pair: [guard.perturb(*pair)], given, ["perturbed"], name, guard)
            self._values |= self._graph.include(ModelProto.FromString(traced), self._values)

    def _add_model(self, images: str) -> dict[str, str]:
        """Its outputs by name, with any features and the tensor behind each ZipMap."""
        model, taken = self.model, self._input.name
        if self.guard is not None or not self.drop_in:
            taken = self._stage(model.preprocessing, self._examples, images)
        part = with_features(self.source, model.taps) if model.taps else copy.deepcopy(self.source)
        hidden = {output.tensor for output in self.answers} - {value.name for value in part.graph.output}
        part.graph.output.extend(_tensor(name, TensorProto.FLOAT) for name in hidden)
        return self._graph.include(part, {image_inputs(part)[0].name: taken})

    def _add_truth(self, undefended: dict[str, str]) -> str:
        model, spec = self.model, self.model.output_spec
        chosen = next(output for output in self.answers if output.spec == spec)
        example = model.backend.run(model.preprocessing(self._examples))[spec.output]
        rows = chosen.read(self._graph, undefended[chosen.tensor])
        return self._stage(spec.probabilities, example.reshape(len(self._examples), -1).float(), rows)

    def _add_guard(self, guard: Guard, features: str) -> None:
        values = self._values
        if features:
            values["features"] = features
        steps = guard.steps if isinstance(guard, Marked) else [guard]
        parts = [ModelProto.FromString(guard_to_onnx(step, self.original)) for step in steps]
        # A retrained network and a perturbed model have no undefended answer.
        if "perturbed" not in values and any(value.name == "truth" for value in parts[0].graph.input):
            values["undefended"] = values["truth"]
        for part in parts:
            if "true_replies" in values:
                self._mark_both(part)
            else:
                values |= self._graph.include(part, values | {"truth": values["probabilities"]})
            # The mark reads the caller's image, and not the perturbed one.
            if "perturbed" in values and features and part is not parts[-1]:
                values["features"] = self._add_model(values["images"])[FEATURES]

    def _mark_both(self, mark: ModelProto) -> None:
        """The replies and the true replies go through the mark as one batch, which halves its steps."""
        graph, values = self._graph, self._values
        feeds = {name: graph.node("Concat", value, value, axis=0) for name, value in values.items()}
        feeds["truth"] = graph.node("Concat", values["probabilities"], values["true_replies"], axis=0)
        marked = graph.include(mark, feeds)["probabilities"]
        halves = graph.node("Reshape", marked, [2, -1, self.original.classes])
        values["probabilities"], values["true_replies"] = (graph.node("Gather", halves, at) for at in (0, 1))

    def _add_outputs(self, undefended: dict[str, str]) -> list[Shown]:
        if not self.drop_in:
            return [self._shown("probabilities", self._batch or "batch", self.original.classes)]
        answers, outputs = {output.declared.name: output for output in self.answers}, []
        example = self.model(self._examples)
        for declared in self.source.graph.output:
            output = answers.get(declared.name)
            if output and (self.guard is not None or output.spec.kind == "labels"):
                numbers = self._stage(output.numbers, example, self._values["probabilities"])
                outputs.append((declared, output.write(self._graph, numbers, undefended[output.tensor])))
            elif self.guard is None:
                outputs.append((declared, undefended[declared.name]))
        return outputs

    def _stage(self, function: _Step, example: Tensor, value: str, antialias: bool = False) -> str:
        """The result of a torch function of one value."""
        traced = to_onnx(lambda x: [function(x)], {"x": example}, ["y"], self.original.name)
        part = ModelProto.FromString(traced)
        for node in part.graph.node:
            # As `scale_to` does it. A trace at the model's own size has not seen that branch.
            if antialias and node.op_type == "Resize":
                node.attribute.extend(helper.make_attribute(on, 1) for on in ("antialias", "exclude_outside"))
        return self._graph.include(part, {"x": value})["y"]


def _as_onnx(target: Target) -> tuple[WrappedTarget, OnnxBackend]:
    """A torch model becomes the graph that its model file would hold."""
    if not isinstance(target, WrappedTarget) and (network := target.network()) is not None:
        target = WrappedTarget.of_network(network, target.name, target.shape, target.classes)
    if isinstance(target, WrappedTarget) and isinstance(target.backend, ModuleBackend):
        target = snapshot_model(target, target.backend)
    if not (isinstance(target, WrappedTarget) and isinstance(target.backend, OnnxBackend)):
        raise ValueError("it is neither a torch module nor an ONNX graph")
    return target, target.backend


def _tensor(name: str, elem_type: int, *shape: int | str | None) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, elem_type, shape or None)


def _distances(got: Tensor, expected: Tensor) -> Tensor:
    if got.shape != expected.shape:
        raise ValueError("the graph does not give one row an image")
    return (got - expected).abs().nan_to_num(1).amax(1)


def _misscaled(given: Tensor, images: Tensor, eight_bit: bool) -> Tensor:
    """How many of the images were sent on another scale than the file's. `images` are `given` in 0..1.

    Only an input that is `eight_bit`, with white some 255 above black, can be seen to be too faint.
    """
    wrong = ((images - 0.5).abs() > 1).flatten(1).float().mean(1) > _STRAY
    if eight_bit:
        rows = given.flatten(1)
        fractions = ((rows > 0.25) & (rows < 1)).float().mean(1)
        wrong = wrong | ((fractions > _STRAY) & (rows.amin(1) >= 0) & (rows.amax(1) <= 1))
    return wrong.long().sum(0, keepdim=True)


def _inverse_preprocessing(target: WrappedTarget) -> _Step:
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
    node, secret = graph.node, np.random.default_rng(secrets.randbits(256))
    count = node("Shape", batch, end=1)
    zeros = node("ConstantOfShape", node("Concat", count, [size], axis=0))
    bits = node("ConstantOfShape", node("Concat", count, [size, _SALT_BITS], axis=0))
    # Dropout is the one operator that takes a new seed for each call, from a counter that sessions share.
    mask = node("Cast", node("Dropout", bits, 0.5, True, output=1), to=TensorProto.FLOAT)
    salt, total = node("MatMul", mask, 2.0 ** np.arange(_SALT_BITS)), node("RandomUniformLike", zeros)
    for _ in range(2):
        drawn = node("Add", node("Mul", node("RandomUniformLike", zeros), float(_TABLE)), salt)
        place = node("Mod", node("Cast", drawn, to=TensorProto.INT64), _TABLE)
        total = node("Add", total, node("Gather", secret.random(_TABLE), place))
    return node("Sub", total, node("Floor", total))
