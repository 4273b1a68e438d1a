"""A model exactly as its owner has it: its own input in, its own outputs out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from cloneward.devices import full_precision
from cloneward.errors import InputError, is_out_of_memory, with_place
from cloneward.models.features import FeatureLayer, LayerInputs
from cloneward.models.libraries.metadata import ModelMetadata
from cloneward.randomness import generator
from cloneward.targets.base import Changeable
from cloneward.targets.outputs import Outputs, Quantisation

K = TypeVar("K")


@dataclass(frozen=True)
class InputSpec:
    """An input spec is what a model says about its input. None is a size that it leaves open."""

    dims: tuple[int | None, ...] | None = None
    """The axes after the batch."""
    dtype: str = "float32"
    batch: int | None = None

    def __str__(self) -> str:
        sizes = (self.batch or "N", *(size or "?" for size in self.dims or ()))
        return "x".join(map(str, sizes))

    def admits(self, dims: tuple[int, ...]) -> bool:
        own = dims if self.dims is None else self.dims
        return len(own) == len(dims) and all(a in (None, b) for a, b in zip(own, dims, strict=True))


class Backend(Changeable, ABC):
    """A backend runs a model on its own kind of input, and holds what the model says of itself."""

    name: str
    spec: InputSpec = InputSpec()
    stated: ModelMetadata = ModelMetadata()
    """What it says of its input, its classes and its base."""
    usual: ModelMetadata = ModelMetadata()
    """What is usual for its architecture, which is assumed where there is no data to try it on."""
    quantised: Mapping[str, Quantisation] = {}
    """The outputs whose scale it states."""
    gives_logits: bool = False
    """Whether it is known to end in logits, which can pass for probabilities when they are faint."""
    multi_label: bool = False
    """Whether it says that its logits are for one sigmoid a class."""
    random_by_design: bool = False
    notes: tuple[str, ...] = ()
    """What was decided on the user's behalf when it was opened."""
    shareable: bool = True
    taps: tuple[FeatureLayer, ...] = ()
    """Where `run` reads features, which it gives as one more output."""

    def run(self, batch: Tensor) -> Outputs:
        """Answer a batch of any size."""
        try:
            with torch.no_grad(), full_precision:
                return self._run(batch)
        except Exception as error:
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            raise InputError(
                f"{self.name} fails on an input of {'x'.join(map(str, batch.shape))}: {with_place(error)}. "
                "If it takes another shape, say which with --input-shape and --layout."
            ) from error

    @abstractmethod
    def _run(self, batch: Tensor) -> Outputs: ...

    @abstractmethod
    def digest(self) -> str: ...

    def layer_inputs(self, batch: Tensor) -> LayerInputs:
        """Everywhere that features could be read. Empty if its layers are out of sight."""
        return {}

    def with_taps(self, taps: tuple[FeatureLayer, ...]) -> "Backend":
        raise NotImplementedError

    def on(self, device: torch.device) -> "Backend":
        return self


def in_batches_of(
    size: int | None, run: Callable[[Tensor], dict[K, Tensor]], batch: Tensor
) -> dict[K, Tensor]:
    """Feed a model whose batch size is fixed: pad the last batch, and trim the answers."""
    if size is None:
        return run(batch)
    count = len(batch)
    if missing := -count % size:
        batch = torch.cat([batch, batch[-1:].expand(missing, *batch.shape[1:])])
    parts = [run(part) for part in batch.split(size)]
    # A model for one image may leave the batch axis out of its outputs.
    return {
        name: torch.cat([part[name].reshape(size, -1) for part in parts])[:count]
        for name, first in parts[0].items()
        if first.numel() and first.numel() % size == 0
    }


def outputs_match(fixed: Backend, freed: Backend) -> bool:
    """Tell whether a model that was rewritten for any batch size answers as it does at its fixed one."""
    if (dims := fixed.spec.dims) is None or None in dims:
        return False
    noise = torch.rand(7, *filter(None, dims), generator=generator("batch"))
    gains = torch.tensor([0.3, 1, 1, 3, 30, 127, 127]).view(-1, *[1] * len(dims))
    batch = (noise * gains).to(getattr(torch, fixed.spec.dtype))
    try:
        expected, got = fixed.run(batch), freed.run(batch)
    except InputError:
        return False
    for name, rows in expected.items():
        if name not in got or (got[name].shape[:1], got[name].numel()) != (rows.shape[:1], rows.numel()):
            return False
        error = (got[name].reshape(rows.shape).double() - rows.double()).abs()
        if not (error <= 1e-4 * rows.double().abs().amax(1, keepdim=True)).all():
            return False
    # Rows that are all alike would hide a graph that mixes them.
    return any(len(rows.unique(dim=0)) > 2 for rows in expected.values())
