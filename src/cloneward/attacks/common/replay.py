"""Answers already paid for."""

from typing import Any

import torch
from torch import Tensor

from cloneward.shape import ImageShape
from cloneward.targets.oracle import Oracle

MAX_BYTES = 2**30


class Replay:
    """Images at 8 bits with their answers. Past `MAX_BYTES` the oldest make room, so any budget fits."""

    def __init__(self, oracle: Oracle, device: torch.device, capacity: int | None = None) -> None:
        self._wanted = min(capacity or oracle.budget, oracle.budget)
        rows = self.capacity(oracle.shape, oracle.classes, self._wanted)
        self._pixels = torch.empty(rows, *oracle.shape, dtype=torch.uint8, device=device)
        self._answers = torch.empty(rows, oracle.classes, device=device)
        self._added = 0

    @staticmethod
    def capacity(shape: ImageShape, classes: int, wanted: int) -> int:
        return max(1, min(wanted, MAX_BYTES // (shape.size + 4 * classes)))

    @staticmethod
    def bytes_needed(shape: ImageShape, classes: int, wanted: int) -> int:
        return Replay.capacity(shape, classes, wanted) * (shape.size + 4 * classes)

    def __len__(self) -> int:
        return min(self._added, len(self._pixels))

    def __getitem__(self, rows: Tensor | slice) -> tuple[Tensor, Tensor]:
        return self._pixels[: len(self)][rows] / 255, self.answers[rows]

    @property
    def answers(self) -> Tensor:
        return self._answers[: len(self)]

    @property
    def dropped(self) -> int:
        """How many more answers it would hold but for `MAX_BYTES`."""
        return min(self._added, self._wanted) - len(self)

    def add(self, images: Tensor, answers: Tensor) -> None:
        capacity = len(self._pixels)
        self._added += max(0, len(images) - capacity)
        images, answers = images.detach()[-capacity:], answers[-capacity:]
        rows = (self._added + torch.arange(len(images))) % capacity
        self._pixels[rows] = images.clamp(0, 1).mul(255).round().to(self._pixels)
        self._answers[rows] = answers.to(self._answers)
        self._added += len(images)

    def sample(self, count: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        return self[torch.randint(len(self), (count,), generator=rng)]

    def state_dict(self) -> dict[str, Any]:
        pixels = self._pixels[: len(self)]
        # Saving a view would write the whole buffer, filled or not.
        if len(pixels) < len(self._pixels):
            pixels = pixels.clone()
        return {"pixels": pixels, "answers": self.answers.clone(), "added": self._added}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._added = state["added"]
        self._pixels[: len(self)] = state["pixels"]
        self._answers[: len(self)] = state["answers"]
