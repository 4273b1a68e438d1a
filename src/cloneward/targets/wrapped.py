"""Anybody's model as a Target: preprocessing, then the runner, then the reading of its output."""

import copy
import hashlib
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cloneward.data.images import batch_size_for
from cloneward.devices import CPU
from cloneward.errors import InputError
from cloneward.models.libraries.declared import Declared
from cloneward.options.model import ModelOptions
from cloneward.randomness import generator
from cloneward.shape import ImageShape
from cloneward.targets.backends.base import Backend
from cloneward.targets.base import Answers, Target
from cloneward.targets.outputs import OutputSpec
from cloneward.targets.preprocessing import Preprocessing


class WrappedTarget(Target):
    unchecked: ModelOptions | None = None
    """The options it was opened with, if no data was at hand to check what they left unsaid."""

    def __init__(
        self,
        runner: Backend,
        preprocessing: Preprocessing,
        reading: OutputSpec,
        shape: ImageShape | None = None,
        remark: str = "",
    ) -> None:
        """`shape` may be smaller than the model's input. `remark` says how the preprocessing was chosen."""
        remark = remark or _credit(runner.stated, preprocessing)
        self.runner, self.preprocessing, self.reading, self.remark = runner, preprocessing, reading, remark
        self.name, self.shareable, self.remote = runner.name, runner.shareable, runner.remote
        self.shape, self.classes = shape or preprocessing.shape, reading.classes
        self.class_names = runner.class_names if len(runner.class_names or ()) == self.classes else None
        self.base = runner.base
        self.gives_probabilities = reading.kind != "labels"
        scaled = f", scaled up from {self.shape}" if self.shape != preprocessing.shape else ""
        takes = preprocessing.describe() + scaled + (f" ({remark})" if remark else "")
        self.description = f"takes {takes} and gives {reading.describe()}"

    @torch.no_grad()
    def answer(self, images: Tensor, rng: torch.Generator | None = None) -> Answers:
        if not len(images):
            return Answers(images.new_zeros(0, self.classes))
        # MPS has no float64.
        inputs = images.detach().cpu() if self.preprocessing.dtype == "float64" else images.detach()
        rows = [
            self.reading.read(self.runner.run(self.preprocessing(batch)), len(batch), self.name)
            for batch in inputs.split(batch_size_for(self.preprocessing.shape, images.device))
        ]
        return Answers(torch.cat(rows).to(images.device))

    def digest(self) -> str:
        return self._digest

    @cached_property
    def _digest(self) -> str:
        steps = f"{self.shape} {self.preprocessing.model_dump_json()} {self.reading.model_dump_json()}"
        digest = hashlib.sha256(f"{self.runner.digest()} {steps}".encode())
        if not self.shareable and not self.remote:
            # A function's weights are out of sight, so its answers stand in for them.
            digest.update(self(probe_images(self.shape)).round(decimals=3).numpy().tobytes())
        return digest.hexdigest()

    def network(self) -> nn.Module | None:
        if not self.gives_probabilities or "float" not in self.preprocessing.dtype:
            return None
        module = self.runner.module()
        if module is None:
            return None
        weights = [weight.requires_grad_() for weight in module.parameters() if weight.is_floating_point()]
        return _Pipeline(self.preprocessing, module, self.reading).eval() if weights else None

    def on(self, device: torch.device) -> "WrappedTarget":
        moved = copy.copy(self)
        moved.runner = self.runner.on(device)
        if moved.runner is not self.runner and device != CPU:
            try:
                moved.answer(probe_images(self.shape, 2))
            except InputError:  # it keeps constants on the CPU, or uses an operator that the device lacks
                return self
        return moved


def _credit(stated: Declared, steps: Preprocessing) -> str:
    """Where the scaling was read, unless a flag has changed it."""
    said = stated.options
    same = (said.mean or (0,), said.std or (1,)) == (steps.mean, steps.std)
    return f"as {stated.source} says" * (
        said.states_scale and same and said.pixel_range in (None, steps.pixel_range)
    )


class _Pipeline(nn.Module):
    def __init__(self, preprocessing: Preprocessing, model: nn.Module, reading: OutputSpec) -> None:
        super().__init__()
        self.preprocessing, self.model, self.reading = preprocessing, model, reading

    def forward(self, images: Tensor) -> Tensor:
        return self.reading.logits(self.model(self.preprocessing(images))[self.reading.output])


def probe_images(shape: ImageShape, count: int = 11) -> Tensor:
    """Fixed images, coarse to fine and dark to light, that draw varied answers from a model."""
    rng = generator("probe")
    images = []
    for index in range(count):
        side = 2 ** (1 + index % 5)
        field = torch.rand(1, shape.channels, side, side, generator=rng)
        images.append(F.interpolate(field, shape[1:], mode="bilinear") ** (0.3, 1, 4)[index % 3])
    return torch.cat(images)
