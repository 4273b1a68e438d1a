"""A target as one graph: its input, then the model, then the guard, then its outputs."""

from collections.abc import Callable

import onnx
import torch
from onnx import ModelProto, TensorProto, ValueInfoProto, helper
from torch import Tensor, nn

from cloneward.defenses.base import Guard
from cloneward.exporting import outputs
from cloneward.exporting.graph_builder import GraphBuilder, opset_of
from cloneward.exporting.stages import guard_stage, inverse_preprocessing, sanitise_input, stage
from cloneward.randomness import generator
from cloneward.targets.backends.onnx import OnnxBackend
from cloneward.targets.backends.onnx_graph import class_names, image_inputs
from cloneward.targets.backends.torch import ModuleBackend
from cloneward.targets.base import Target
from cloneward.targets.outputs import OutputSpec
from cloneward.targets.wrapped import WrappedTarget, probe_images


def onnx_source(target: Target) -> ModelProto | None:
    if isinstance(target, WrappedTarget) and isinstance(target.backend, OnnxBackend):
        return onnx.load_model_from_string(target.backend.graph)
    return None


def came_as_onnx(target: Target, source: ModelProto) -> bool:
    """As opposed to a torch module that was turned into ONNX to be saved, and has no signature to keep."""
    ends = [value.name for value in (*image_inputs(source), *source.graph.output)]
    snapshot = source.producer_name == "pytorch" and ends == ["input", "output"]
    return not snapshot or target.name.lower().endswith(".onnx")


def tensor_info(name: str, elem_type: int, *shape: int | str | None) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, elem_type, shape)


class Pipeline:
    """The graph, and the names of the values in it that the self-check looks at."""

    def __init__(self, original: Target, guard: Guard | None) -> None:
        self.original, self.guard = original, guard
        self._examples = probe_images(original.shape, 11)
        self.source = source = onnx_source(original)
        self.listed_labels = None if source is None else class_names(source)
        self.graph = GraphBuilder(0 if source is None else opset_of(source))
        self.drop_in = source is not None and came_as_onnx(original, source)
        self.input = tensor_info("images", TensorProto.FLOAT, "batch", *original.shape)
        self.given: Callable[[Tensor], Tensor] = torch.clone
        """From images in 0..1 to what the file takes."""
        self.seen: Callable[[Tensor], Tensor] = torch.clone
        """And back, as the graph does it."""
        self.fixed_batch: int | None = None
        self._answers: list[outputs.Output] = []
        self._undefended: dict[str, str] = {}

        images = self._add_input()
        self.truth = self.probabilities = self._add_model(images)
        self.noise = self.flagged = None
        if guard is not None:
            self.noise = self._add_noise(guard.noise_size) if guard.noise_size else None
            answered = self._add_guard(guard, images)
            self.probabilities, self.flagged = answered["probabilities"], answered.get("flagged")
        self.outputs: list[tuple[ValueInfoProto, str]] = []
        self.output_specs: list[OutputSpec] = []
        self._add_outputs()

    def _add_input(self) -> str:
        if not (self.drop_in and self.source and isinstance(self.original, WrappedTarget)):
            return (
                self._through(sanitise_input, self._examples, self.input.name)
                if self.guard
                else self.input.name
            )
        (self.input,) = image_inputs(self.source)
        undo = inverse_preprocessing(self.original)
        self.given, self.seen = self.original.preprocessing, lambda given: sanitise_input(undo(given.float()))
        self.fixed_batch = self.original.backend.spec.batch
        floats = self.graph.node("Cast", self.input.name, to=TensorProto.FLOAT)
        return self._through(self.seen, self.given(self._examples).float(), floats)

    def _add_model(self, images: str) -> str:
        """The model is fed from the guard's images, so it never sees what a gate has not."""
        original = self.original
        if not isinstance(original, WrappedTarget):
            network = original.network()
            assert network is not None
            return self._through(lambda x: network(x).softmax(1), self._examples, images, network)
        output_spec = original.output_spec
        if isinstance(original.backend, ModuleBackend):
            module, steps = original.backend.module(), original.preprocessing
            if "float" in steps.dtype:  # onnxruntime lacks many operators in other precisions
                module, steps = module.float(), steps.changed(dtype="float32")
            return self._through(
                lambda x: output_spec.probabilities(module(steps(x))[output_spec.output]),
                self._examples,
                images,
                module,
            )
        assert self.source is not None
        self._answers = outputs.answer_outputs(self.source, original, self._examples)
        feeds = {
            image_inputs(self.source)[0].name: self._through(original.preprocessing, self._examples, images)
        }
        self._undefended = self.graph.include(outputs.add_outputs(self.source, self._answers), feeds)
        chosen = next(output for output in self._answers if output.output_spec == output_spec)
        rows = outputs.read(self.graph, chosen, self._undefended[chosen.tensor], self.listed_labels)
        example = original.backend.run(original.preprocessing(self._examples))[output_spec.output]
        return self._through(
            output_spec.probabilities, example.reshape(len(self._examples), -1).float(), rows
        )

    def _add_noise(self, size: int) -> str:
        """With no seed, the runtime draws anew for each call."""
        count = self.graph.node("Shape", self.input.name, end=1)
        zeros = self.graph.node(
            "ConstantOfShape", self.graph.node("Concat", count, self.graph.constant([size]), axis=0)
        )
        return self.graph.node("RandomUniformLike", zeros)

    def _add_guard(self, guard: Guard, images: str) -> dict[str, str]:
        examples = {"images": self._examples, "truth": self.original(self._examples)}
        if guard.noise_size:
            examples["noise"] = torch.rand(
                len(self._examples), guard.noise_size, generator=generator("probe")
            )
        part = guard_stage(guard, examples, self.original.name)
        return self.graph.include(part, {"images": images, "truth": self.truth, "noise": self.noise or ""})

    def _add_outputs(self) -> None:
        classes = self.original.classes
        if not (self.drop_in and isinstance(self.original, WrappedTarget)):
            self.outputs.append(
                (tensor_info("probabilities", TensorProto.FLOAT, "batch", classes), self.probabilities)
            )
            self.output_specs.append(
                OutputSpec(output="probabilities", kind="probabilities", classes=classes)
            )
            return
        for output in self._answers:
            like = self._undefended[output.tensor]
            self.outputs.append(
                (
                    output.declared,
                    outputs.write(self.graph, output, self.probabilities, like, self.listed_labels),
                )
            )
            self.output_specs.append(output.output_spec)

    def _through(
        self,
        function: Callable[[Tensor], Tensor],
        example: Tensor,
        value: str,
        module: nn.Module | None = None,
    ) -> str:
        return self.graph.include(stage(function, example, self.original.name, module), {"x": value})["y"]
