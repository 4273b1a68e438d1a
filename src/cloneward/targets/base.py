"""What every model looks like once its adapter has hidden the details."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cloneward.data.images import Images
from cloneward.shape import ImageShape


@dataclass(frozen=True)
class Answers:
    probabilities: Tensor
    """N x classes, float32, finite, each row summing to 1. One-hot if the model gives labels only."""
    flagged: Tensor | None = None
    """Which images a defense's gate rejected. For the owner: no attack ever sees it."""


class Target(ABC):
    """A classifier of float32 NCHW images in 0..1. It can be pickled, to reach a worker process."""

    name: str
    shape: ImageShape
    classes: int
    gives_probabilities: bool = True
    description: str = ""
    """How images reach the model and how its output is read, in words for the report."""
    shareable: bool = True
    """False if a copy in another process might not be the same thing, as with a function."""
    remote: bool = False
    """True if each answer costs the owner a request, so none may be spent on extras."""

    @abstractmethod
    def answer(self, images: Tensor, rng: torch.Generator | None = None) -> Answers:
        """Answer a batch of any size, on the images' device. With no `rng`, any noise is fresh."""

    @abstractmethod
    def digest(self) -> str:
        """A SHA-256 of whatever decides the answers."""

    def __call__(self, images: Tensor, rng: torch.Generator | None = None) -> Tensor:
        return self.answer(images, rng).probabilities

    def answer_all(self, images: Images, rng: torch.Generator | None = None) -> Answers:
        parts = [self.answer(batch, rng) for batch in images.batches()]
        flags = [part.flagged for part in parts if part.flagged is not None]
        return Answers(torch.cat([part.probabilities for part in parts]), torch.cat(flags) if flags else None)

    def network(self) -> nn.Module | None:
        """A differentiable copy from images in 0..1 to logits, in evaluation mode, if there is one."""
        return None

    def on(self, device: torch.device) -> "Target":
        """This target computing on `device`, if it can. The original stays where it is."""
        return self

    def for_run(self, run: str, position: int = 0) -> "Target":
        """This target as one run uses it, `position` images in. An endpoint keeps its ledger by both."""
        return self
