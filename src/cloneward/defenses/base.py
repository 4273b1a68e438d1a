"""What a defense is: frozen settings that build and fit a guard around a model."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from cloneward.data.images import Images
from cloneward.devices import CPU
from cloneward.errors import InputError
from cloneward.options.commands import Treatment
from cloneward.progress import ProgressCallback, silent, within
from cloneward.settings import Method
from cloneward.targets.base import Answers, Target

Model = Callable[[Tensor], Tensor]
"""The undefended model, from images to probabilities."""


@dataclass(frozen=True)
class WholeModel:
    """A `Model` from which `ask` gets the features too."""

    answer: Callable[[Tensor], Answers]

    def __call__(self, images: Tensor) -> Tensor:
        return self.answer(images).probabilities


def ask(model: Model, images: Tensor) -> Answers:
    """Return a model's probabilities and any features, from one forward pass."""
    return model.answer(images) if isinstance(model, WholeModel | Target) else Answers(model(images))


def largest(is_allowed: Callable[[float], bool], low: float, high: float, halvings: int) -> float:
    """Bisect for the largest allowed value between two ends, given that all smaller ones are allowed too."""
    for _ in range(halvings):
        middle = (low + high) / 2
        low, high = (middle, high) if is_allowed(middle) else (low, middle)
    return low


def descend(excess: Callable[[float], float], high: float) -> float:
    """Lower a value until its cost is at most 1 times the limit, in few trials. Return 0 if none is."""
    for _ in range(12):
        if (times := excess(high)) <= 1:
            return high
        high *= min(0.8, max(0.5, times**-0.5))  # noise costs about the square of its size
    return 0


class Guard(nn.Module):
    """The part of a defense that answers. It is a pure function of its weights, images and noise."""

    noise_size: int = 0
    """How many uniform random numbers one answer takes."""
    abstains: bool = False
    """Whether a caller is told that an image was rejected. Its row is then uniform."""
    useful_strength: float = 0.0
    """Below this, fitting found that its gate lets even generated images through. It is not stored."""
    leeway: float = 0.0
    """How far another runtime's arithmetic may move one of its probabilities, beyond the usual."""
    ceiling: float | None = None
    """If each trial of a strength runs a photo model, the search descends from this. It is not stored."""
    strength: Tensor

    def __init__(self, strength: float = 0.0) -> None:
        super().__init__()
        self.strength = nn.Buffer(torch.tensor(float(strength)))

    def _load_from_state_dict(self, state: Mapping[str, Tensor], prefix: str, *others: Any) -> None:
        """A buffer that was registered as None is optional, and takes its shape from the state."""
        for name, buffer in self._buffers.items():
            if buffer is None and prefix + name in state:
                setattr(self, name, state[prefix + name].clone())
        super()._load_from_state_dict(state, prefix, *others)

    def forward(self, model: Model, images: Tensor, noise: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the probabilities to serve and, if there is a gate, which images it rejected."""
        answers = self.respond(model, images, noise)
        return answers.probabilities, answers.flagged

    def respond(self, model: Model, images: Tensor, noise: Tensor, clients: Sequence[str] = ()) -> Answers:
        """Override this in place of `forward` to tell the owner more, or to heed each image's sender."""
        return Answers(*self(model, images, noise))

    def more_rejections(self) -> tuple[Tensor, Tensor]:
        """Whether its gate would now reject each honest image that fitting held out, and their classes."""
        return torch.zeros(0, dtype=torch.bool), torch.zeros(0, dtype=torch.long)


@dataclass(frozen=True)
class Owner:
    """All that fitting may use besides the model."""

    train: Images
    rng: torch.Generator
    key: bytes = field(repr=False)
    """The secret behind keyed answers."""
    device: torch.device = CPU
    progress: ProgressCallback = silent
    validation: Images | None = None
    """More of the owner's images, to set thresholds by. Nothing may be trained on them."""
    pool: Images | None = None
    """Unrelated images, for a gate to learn to reject."""
    validation_is_unseen: bool = False
    """Whether the model is known not to have been trained on `validation`."""
    max_drop: float = 0.0
    """The points of accuracy that honest users may lose."""

    def during(self, start: float, end: float) -> "Owner":
        """For a task that is that stretch of the fitting."""
        return replace(self, progress=within(self.progress, start, end))


class Defense(Method):
    """A defense is a set of settings, which `build` a guard that `fit` trains or a saved file fills."""

    needs_weights: ClassVar[bool] = False
    """Whether it retrains the model, which takes a torch network."""
    keyed: ClassVar[bool] = False
    """Whether its guard holds a secret."""
    exportable: ClassVar[bool] = True
    """Whether its guard can be written as ONNX."""
    reads_features: ClassVar[bool] = False
    """Whether `build` and `fit` get the model with taps, where it has layers in sight."""
    uses_pool: ClassVar[bool] = False
    """Whether `fit` learns from the owner's pool."""
    truncates: ClassVar[bool] = False
    """Whether it only cuts digits or classes from the model's answer, which a watermark must not put back."""
    imitable: ClassVar[bool] = False
    """Whether a thief can run it on any answer: its guard reads no image, or it overrides `imitate`."""
    keeps_top_class: ClassVar[bool] = False
    invites: ClassVar[tuple[Treatment, ...]] = ()
    """Treatments of its answers that every audit tries, with the best thief who has no real images."""

    def suited_to(self, model: Target) -> Self:
        """The defense with any setting chosen that was left to depend on the model."""
        return self

    @abstractmethod
    def build(self, model: Target) -> Guard: ...

    def fit(self, guard: Any, model: Target, owner: Owner) -> None:
        """Train the guard that `build` made, which is on the owner's device. Many need nothing."""

    def bounded_strength(self, guard: Any, model: Target, images: Images) -> float:
        """The guard's strength, lowered until these images keep any stated bound. The caller sets it."""
        return float(guard.strength)

    def restore(self, model: Target, state: Mapping[str, Tensor]) -> Guard:
        """The guard that had this state. Override it if `fit` decides which parts a guard has."""
        guard = self.build(model)
        guard.load_state_dict(state)
        return guard

    def imitate(self, guard: Any, answers: Tensor, rng: torch.Generator) -> Tensor:
        """These answers, defended as a thief could do it without the images. It is `imitable`."""
        noise = torch.rand(len(answers), guard.noise_size, generator=rng).to(answers.device)
        return guard(lambda images: answers, answers[:, :0], noise)[0]

    def trainable_copy(self, model: Target) -> nn.Module:
        """The model's network, for a defense that `needs_weights`."""
        network = model.network()
        if network is None:
            raise InputError(
                f"{self.label} retrains the model, and {model.name} has no trainable weights. "
                "Give the torch model instead, or choose a defense that needs none, such as decoy."
            )
        return network.requires_grad_()

    @property
    def strength_range(self) -> tuple[float, float] | None:
        """Weakest and strongest `guard.strength` to search, or None if the settings fix it."""
        return None


class TunableDefense(Defense):
    """A defense with one dial: 0 perturbs nothing, and the cost to honest users grows with it."""

    typical_strength: ClassVar[float]
    """Where the dial stands until it is solved for."""
    strongest: ClassVar[float]
    """The most that solving may choose."""

    strength: float | None = Field(None, ge=0)

    @property
    def initial_strength(self) -> float:
        return self.typical_strength if self.strength is None else self.strength

    @property
    def strength_range(self) -> tuple[float, float] | None:
        return (0.0, self.strongest) if self.strength is None else None
