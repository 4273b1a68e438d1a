"""What every model looks like once its wrapper has hidden the details."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Generator, Tensor, nn

from cloneward.data.images import Images
from cloneward.data.resize import ImageSource, ResizeSpec, decode_images
from cloneward.devices import CPU
from cloneward.errors import InputError
from cloneward.models.features import FeatureLayer
from cloneward_runtime.outputs import Outputs, Pixels
from cloneward_runtime.resize import as_floats
from cloneward_runtime.shape import ImageShape


@dataclass(frozen=True)
class Answers:
    """A target's answers to a batch come with what only its owner may see."""

    probabilities: Tensor
    """N x classes, float32, finite, each row summing to 1. One-hot if the model gives labels only."""
    flagged: Tensor | None = None
    """Which images a defense's gate rejected. For the owner: no attack ever sees it."""
    features: Tensor | None = None
    """One row an image, if the target has taps. No attack sees these either."""
    true_replies: Tensor | None = None
    """This and the rest are the engine's columns of the same names, where a guard gives them."""
    undefended: Tensor | None = None
    sketches: Tensor | None = None

    def outputs(self) -> Outputs:
        """As the engine's record."""
        named = {**vars(self), "replies": self.probabilities, "rejected": self.flagged}
        present = (name for name in Outputs._fields if named[name] is not None)
        return Outputs.of(**{name: named[name].cpu().numpy() for name in present})

    def to(self, device: torch.device) -> "Answers":
        return Answers(**{name: part.to(device) for name, part in vars(self).items() if part is not None})


class Changeable:
    """Targets and backends are shared, so they are changed by copying."""

    def changed(self, **attributes: Any) -> Self:
        """A shallow copy with other values for these attributes."""
        other = copy.copy(self)
        vars(other).update(attributes)
        return other


class Target(Changeable, ABC):
    """A target classifies float32 NCHW images in 0..1. It can be pickled, to reach a worker process."""

    name: str
    shape: ImageShape
    classes: int
    class_names: tuple[str, ...] | None = None
    """The classes in the order of the answers, if the model names them."""
    architecture: str | None = None
    """Its name, if cloneward built the network. That takes pixels in 0..1, so it cannot be fed wrongly."""
    resizing: ResizeSpec | None = None
    """How a photo is brought to `shape`, if the model says so or an audit has found it."""
    base: str | None = None
    """The public model that it was fine-tuned from, as hf:ORG/NAME or timm:NAME, if that is known."""
    threshold: float | None = None
    """For two classes: the score of the second above which its callers take that to be the answer."""
    gives_probabilities: bool = True
    description: str = ""
    """How images reach the model and how its output is read, in words for the report."""
    assumed: bool = False
    """Whether the scaling of its pixels is a guess, which no flag, model or data vouches for."""
    notes: tuple[str, ...] = ()
    """What `load` decided about the model, and what it saw that could mislead."""
    device: torch.device = CPU
    """Where the model really computes. `on` leaves an ONNX graph, a function and an endpoint on the CPU."""
    shareable: bool = True
    """False if a copy in another process might not be the same thing, as with a function."""
    remote: bool = False
    """True if each answer costs the owner a request, so none may be spent on extras."""
    probe_queries: int = 0
    """Images that an endpoint is sent to learn how its answers are read."""
    max_queries: int | None = None
    """The most images that an endpoint may be sent."""
    taps: tuple[FeatureLayer, ...] = ()
    """Where it reads the features that come with its answers."""

    @abstractmethod
    def answer(self, images: Tensor, rng: Generator | None = None) -> Answers:
        """Answer a batch of any size, on the images' device. With no `rng`, any noise is fresh."""

    @abstractmethod
    def digest(self) -> str:
        """A SHA-256 of whatever decides the answers."""

    @property
    def undefended(self) -> "Target":
        """The model behind any defense. A plain model is its own."""
        return self

    @property
    def input_shape(self) -> ImageShape:
        """The shape at which it computes. Images of a smaller `shape` are scaled up to it."""
        return self.shape

    def __repr__(self) -> str:
        kind = "a classifier" if self.undefended is self else "a hardened classifier"
        return f"<{self.name}: {kind} of {self.shape} images into {self.classes:,} classes>"

    def __call__(
        self, images: Tensor | ArrayLike | ImageSource | Sequence[ImageSource], rng: Generator | None = None
    ) -> Tensor:
        """Return a row of probabilities for each image.

        Give a path or a Pillow image, or a list of those, which are decoded and resized as `serve` does it.
        Or give a tensor or an array of NCHW images at the model's size: floats in 0..1, or uint8.
        """
        given: Sequence[Any] = images if isinstance(images, list | tuple) else [images]
        if given and all(isinstance(each, str | os.PathLike | Image.Image) for each in given):
            images = decode_images(given, self.shape, self.resizing)
        batch = images if isinstance(images, Tensor) else _as_batch(images)
        if tuple(batch.shape[1:]) != self.shape:
            found = "x".join(map(str, batch.shape)) or "one number"
            cause = f"{self.name} takes Nx{self.shape} pixels, not {found}"
            raise InputError(f"{cause}. Put their channels first, or resize them.")
        if batch.dtype != torch.uint8 and not ((batch.float() - 0.5).abs() < 2).all():
            cause = f"Pixels must be floats in 0..1, or uint8, not {batch.min():g} to {batch.max():g}"
            raise InputError(f"{cause}. Scale them; the model's own preprocessing is applied for you.")
        return self.answer(batch / 255 if batch.dtype == torch.uint8 else batch.float(), rng).probabilities

    def outputs(self, images: Pixels, clients: Sequence[str] = ()) -> Outputs:
        """Answer as the engine's `Model`."""
        return self.answer_clients(torch.from_numpy(as_floats(images)).contiguous(), clients).outputs()

    def answer_clients(self, images: Tensor, clients: Sequence[str], rng: Generator | None = None) -> Answers:
        """With a client's name for each image, any watermark is that client's own."""
        return self.answer(images, rng)

    def answer_all(self, images: Images, rng: Generator | None = None) -> Answers:
        parts = [self.answer(batch, rng) for batch in images.batches()]
        flags = [part.flagged for part in parts if part.flagged is not None]
        return Answers(torch.cat([part.probabilities for part in parts]), torch.cat(flags) if flags else None)

    def network(self) -> nn.Module | None:
        """A differentiable copy from images in 0..1 to logits, in evaluation mode, if there is one."""
        return None

    def with_taps(self, taps: tuple[FeatureLayer, ...]) -> "Target":
        """The same model, giving features from these layers in the same forward pass."""
        raise NotImplementedError

    def on(self, device: torch.device) -> "Target":
        """This target computing on `device`, if it can. The original stays where it is."""
        return self

    def for_thread(self) -> "Target":
        """One that can answer beside this one. A user's module may keep state during a forward pass."""
        return copy.deepcopy(self) if self.shareable else self

    def keeping_ledger(self, folder: Path) -> "Target":
        """This target, keeping in `folder` whatever answers would cost something to ask for again."""
        return self

    def for_run(self, run: str, position: int = 0) -> "Target":
        """This target as one run uses it, `position` images in. An endpoint keeps its ledger by both."""
        return self


def _as_batch(images: object) -> Tensor:
    try:
        is_bytes = getattr(images, "dtype", None) == np.uint8
        return torch.from_numpy(np.array(images, np.uint8 if is_bytes else np.float32))
    except (TypeError, ValueError) as error:
        raise InputError("Give paths, Pillow images, or pixels as one tensor or numpy array.") from error
