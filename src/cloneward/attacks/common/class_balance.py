"""Choosing equally many of each class from a stream of labelled candidates."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class BalancedSet:
    """A fixed number of slots. A class takes more than its share only where others leave room."""

    items: Tensor
    labels: Tensor
    """On the CPU; -1 in a slot that is still empty."""

    @classmethod
    def over(cls, items: Tensor) -> "BalancedSet":
        return cls(items, torch.full((len(items),), -1))

    def offer(self, items: Tensor, labels: Tensor) -> None:
        """Candidates take the empty slots, then those of classes more frequent than their own."""
        size = len(self.labels)
        everyone = torch.cat([self.labels, labels.cpu()])
        ranks = _rank_in_class(everyone).masked_fill(everyone < 0, len(everyone))
        stays = torch.zeros(len(everyone), dtype=torch.bool)
        stays[ranks.argsort(stable=True)[:size]] = True
        self.items[~stays[:size]] = items[stays[size:]]
        self.labels[~stays[:size]] = everyone[size:][stays[size:]]

    def is_even(self, classes: int) -> bool:
        counts = torch.bincount(self.labels + 1, minlength=classes + 1)
        return bool(counts[0] == 0 and counts[1:].max() - counts[1:].min() <= 1)


def even_batches(labels: Tensor, size: int, rng: torch.Generator) -> Iterator[Tensor]:
    """Endless batches of rows, in which every class that occurs at all is equally likely."""
    ordered, rows = labels.cpu().sort(stable=True)
    counts = ordered.unique_consecutive(return_counts=True)[1]
    starts = counts.cumsum(0) - counts
    while True:
        classes = torch.randint(len(counts), (size,), generator=rng)
        yield rows[starts[classes] + torch.randint(2**31, (size,), generator=rng) % counts[classes]]


def _rank_in_class(labels: Tensor) -> Tensor:
    """How many earlier rows have the same label."""
    ordered, order = labels.sort(stable=True)
    ranks = torch.arange(len(labels)) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(ranks).index_put_((order,), ranks)
