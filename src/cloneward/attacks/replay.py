"""Keeping images for training: answers already paid for, and equally many of each class."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from cloneward.targets.oracle import Oracle
from cloneward_runtime.shape import ImageShape

MAX_BYTES = 2**30
EVERY_ANSWER = MAX_BYTES
"""More than any replay holds."""


class Replay:
    """A replay keeps images at 8 bits with their answers. Past `MAX_BYTES` the oldest make room."""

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
        rows = rows.to(self._pixels.device, non_blocking=True) if isinstance(rows, Tensor) else rows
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
        rows = (self._added + torch.arange(len(images), device=self._pixels.device)) % capacity
        self._pixels[rows] = images.clamp(0, 1).mul(255).round().to(self._pixels)
        self._answers[rows] = answers.to(self._answers)
        self._added += len(images)

    def sample(self, count: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        return self[torch.randint(len(self), (count,), generator=rng)]

    def state_dict(self) -> dict[str, Any]:
        # Saving a view would write the whole buffer, filled or not.
        pixels = self._pixels if len(self) == len(self._pixels) else self._pixels[: len(self)].clone()
        return {"pixels": pixels, "answers": self.answers.clone(), "added": self._added}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._added = state["added"]
        self._pixels[: len(self)] = state["pixels"]
        self._answers[: len(self)] = state["answers"]


class BalancedSet:
    """A balanced set has fixed slots, and a class takes more than its share only if others leave room."""

    state_names = ("items", "labels")

    def __init__(self, slots: Tensor) -> None:
        self.items, self.labels = slots, torch.full((len(slots),), -1)  # on the CPU, and -1 while empty

    def offer(self, items: Tensor, labels: Tensor) -> None:
        """Candidates take the empty slots, then those of classes more frequent than their own."""
        size = len(self.labels)
        everyone = torch.cat([self.labels, labels.cpu()])
        ranks = rank_in_class(everyone).masked_fill(everyone < 0, len(everyone))
        stays = torch.zeros(len(everyone), dtype=torch.bool)
        stays[ranks.argsort(stable=True)[:size]] = True
        self.items[~stays[:size]] = items[stays[size:]]
        self.labels[~stays[:size]] = everyone[size:][stays[size:]]

    def is_even(self, classes: int) -> bool:
        counts = torch.bincount(self.labels + 1, minlength=classes + 1)
        return bool(counts[0] == 0 and counts[1:].max() - counts[1:].min() <= 1)


def even_batches(labels: Tensor, size: int, rng: torch.Generator) -> Iterator[Tensor]:
    """Yield endless batches of rows, in which every class that occurs at all is equally likely."""
    ordered, rows = labels.cpu().sort(stable=True)
    counts = ordered.unique_consecutive(return_counts=True)[1]
    starts = counts.cumsum(0) - counts
    while True:
        classes = torch.randint(len(counts), (size,), generator=rng)
        yield rows[starts[classes] + torch.randint(2**31, (size,), generator=rng) % counts[classes]]


def rank_in_class(labels: Tensor) -> Tensor:
    """Count for each row how many earlier rows have the same label."""
    ordered, order = labels.sort(stable=True)
    ranks = torch.arange(len(labels)) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(ranks).index_put_((order,), ranks)
