"""Turning torch code into ONNX graphs, which can be stored and opened without running any code."""

import copy
import hashlib
import io
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from typing import Any, Self
from unittest.mock import patch

import onnx
import torch
from torch import Tensor, nn

from cloneward.defenses.base import Guard, Model, WholeModel
from cloneward.defenses.meco import HeadGuard
from cloneward.errors import InputError, first_line
from cloneward.models.features import FEATURES, FeatureLayer
from cloneward.models.libraries import quiet
from cloneward.randomness import generator
from cloneward.targets.base import Answers, Target
from cloneward.targets.local import WrappedTarget, probe_images
from cloneward.targets.onnx import OnnxBackend, Session
from cloneward.targets.torch import ModuleBackend

TOLERANCE = 2e-3
"""How far a graph's probabilities may lie from those of the torch code."""
OPSET = 18
"""Every graph is written in this set, since newer operators, such as Gelu, cannot be converted down."""

COLUMNS = ("probabilities", "flagged", "true_replies", "sketches")
"""The fields of `Answers` that a guard's graph may give. A guard that lacks one lacks all later ones."""

_Function = Callable[..., Sequence[Tensor | None]]
_Inputs = Mapping[str, Tensor]
_Names = Sequence[str]


def snapshot_model(target: WrappedTarget, backend: ModuleBackend) -> WrappedTarget:
    """Return a torch model as an ONNX graph from `input` to `output`, with the same taps."""
    module, preprocessing = backend.module(), target.preprocessing
    if "float" in preprocessing.dtype:  # onnxruntime lacks many operators in other precisions
        module, preprocessing = module.float(), preprocessing.changed(dtype="float32")
    taps = tuple(FeatureLayer(f"tap/{depth}", tap.width, False) for depth, tap in enumerate(target.taps))

    def answer(batch: Tensor) -> Sequence[Tensor]:
        outputs = module(batch)
        features = outputs[FEATURES].split([tap.width for tap in taps], 1) if taps else ()
        return outputs[target.output_spec.output], *features

    inputs = {"input": preprocessing(probe_images(target.shape, 5))}
    graph = to_onnx(answer, inputs, ["output", *(tap.name for tap in taps)], target.name, module)
    model = onnx.load_model_from_string(graph)
    del model.graph.output[1:]  # the features stay in the graph as values that taps can name
    frozen = OnnxBackend(model.SerializeToString(), target.name)
    spec = target.output_spec.changed(output="output")
    snapshot = WrappedTarget(frozen, preprocessing, spec, target.shape, target.remark, target.assumed)
    return snapshot.with_taps(taps) if taps else snapshot


def guard_to_onnx(guard: Guard, target: Target, network: nn.Module | None = None) -> bytes:
    """Return a graph from `images` and any `noise` to `probabilities`, and whichever of `COLUMNS` it has.

    It holds the undefended `network` if that is given, and else takes its `truth` and any `features`.
    """
    if isinstance(guard, OnnxGuard):
        return guard.graph
    examples = {"images": probe_images(target.shape, 5 if network is None else 11)}
    if network is None:
        answers = target.answer(examples["images"])
        examples["truth"] = answers.probabilities
        if answers.features is not None:
            examples["features"] = answers.features
    if guard.noise_size:
        size = len(examples["images"]), guard.noise_size
        examples["noise"] = torch.rand(size, generator=generator("probe"))

    def answer(*values: Tensor) -> Sequence[Tensor | None]:
        given = dict(zip(examples, values, strict=True))
        images = given["images"]

        def model(asked: Tensor) -> Answers:
            if network is not None:
                return Answers(network(asked).softmax(1))
            if asked is not images and not isinstance(guard, HeadGuard):  # export feeds it those
                raise ValueError("its defense asks the model about other images than the caller's")
            return Answers(given["truth"], features=given.get("features"))

        answers = guard.respond(WholeModel(model), images, given.get("noise", images[:, :0, 0, 0]))
        return [getattr(answers, name) for name in COLUMNS]

    return to_onnx(answer, examples, COLUMNS, target.name, guard, network, leeway=guard.leeway)


class OnnxGuard(Guard):
    """This guard holds a retrained copy of the user's network, as one graph with the model inside."""

    def __init__(self, graph: bytes, strength: float, noise_size: int, abstains: bool) -> None:
        super().__init__(strength)
        self.noise_size, self.abstains = noise_size, abstains
        self.graph = graph
        self._session = Session(graph, "The hardened model")
        self.register_buffer("fingerprint", torch.tensor(list(hashlib.sha256(graph).hexdigest().encode())))

    @classmethod
    def of(cls, guard: Guard, network: nn.Module, target: Target) -> Self:
        """`network` is the undefended `target`, from images to logits."""
        graph = guard_to_onnx(copy.deepcopy(guard).cpu(), target, network.cpu())
        return cls(graph, float(guard.strength), guard.noise_size, guard.abstains)

    def forward(self, model: Model, images: Tensor, noise: Tensor) -> tuple[Tensor, Tensor | None]:
        feeds = {"images": images.cpu().numpy(), "noise": noise.cpu().numpy()}
        probabilities, *flagged = (torch.from_numpy(x).to(images.device) for x in self._session.run(feeds))
        return probabilities, flagged[0] if flagged else None


@torch.no_grad()
def to_onnx(
    answer: _Function, inputs: _Inputs, outputs: _Names, name: str, *used: nn.Module | None, leeway: float = 0
) -> bytes:
    """Return a graph for any batch size, which is seen to answer as the function does.

    `inputs` hold at least 5 rows, and `used` hold the function's weights. Its last outputs may be None.
    """
    module, errors = _AsModule(answer, used).eval(), []
    few = {key: value[:3] for key, value in inputs.items()}
    # On a failure this prints the whole graph from C++. It has a switch, but the exporter turns that on.
    no_log, sink = patch.object(torch._C, "_jit_onnx_log", lambda *_: None, create=True), io.StringIO()
    for export in (_trace, _capture):
        try:
            with quiet("torch"), redirect_stdout(sink), redirect_stderr(sink), no_log:
                graph = export(module, few, outputs[: len(module(*few.values()))])
                session = Session(graph, name)
                for rows in (slice(1), slice(None)):
                    _compare(module, session, {key: value[rows] for key, value in inputs.items()}, leeway)
            return graph
        except Exception as error:
            errors.append(error)
    cause = f"{name} cannot be written as ONNX, which saving it takes: {first_line(errors[0])}"
    fix = "Export it to ONNX yourself and give that file, or use the hardened model from Python."
    raise InputError(f"{cause}. {fix}") from errors[0]


class _AsModule(nn.Module):
    def __init__(self, function: _Function, used: Sequence[nn.Module | None]) -> None:
        super().__init__()
        self.function, self.used = function, nn.ModuleList(part for part in used if part is not None)

    def forward(
        self, w: Tensor, x: Tensor | None = None, y: Tensor | None = None, z: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        # Named, since torch.export cannot match dynamic shapes to *args.
        outputs = self.function(*(given for given in (w, x, y, z) if given is not None))
        return tuple(output for output in outputs if output is not None)


def _trace(module: nn.Module, inputs: _Inputs, outputs: _Names) -> bytes:
    """The older exporter: many times quicker, and the only one that reads TorchScript."""
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        module = torch.jit.trace(module, tuple(inputs.values()), check_trace=False)  # or it cannot enter them
    stream, axes = io.BytesIO(), {name: {0: "batch"} for name in (*inputs, *outputs)}
    _export(module, inputs, outputs, f=stream, dynamic_axes=axes, dynamo=False)
    return stream.getvalue()


def _capture(module: nn.Module, inputs: _Inputs, outputs: _Names) -> bytes:
    shapes = tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs)
    program = _export(module, inputs, outputs, dynamic_shapes=shapes, dynamo=True, verbose=False)
    return program.model_proto.SerializeToString()


def _export(module: nn.Module, inputs: _Inputs, outputs: _Names, **settings: Any) -> Any:
    settings |= {"input_names": list(inputs), "output_names": list(outputs), "opset_version": OPSET}
    return torch.onnx.export(module, tuple(inputs.values()), **settings)


def _compare(module: nn.Module, session: Session, inputs: _Inputs, leeway: float) -> None:
    answers = session.run({key: value.numpy() for key, value in inputs.items()})
    for got, expected in zip(answers, module(*inputs.values()), strict=True):
        step = expected.dtype == torch.int8  # a sketch may be rounded the other way
        got, expected = torch.from_numpy(got).float(), expected.float()
        bound = step + leeway + TOLERANCE * max(1.0, float(expected.nan_to_num(0, 0, 0).abs().max()))
        if got.shape != expected.shape or not got.allclose(expected, rtol=0, atol=bound):
            raise ValueError("the converted graph answers differently")
