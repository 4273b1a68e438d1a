"""What the engine needs of a model: one call, from a batch of images to one record of arrays."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.float32]
Pixels = NDArray[Any]
"""NCHW images at the model's size: uint8, or float32 in 0..1."""


class Outputs(NamedTuple):
    """What a model and its guard make of a batch, in one row for each image. Callers see only a reply."""

    replies: Rows
    """The probabilities that the guard serves."""
    true_replies: Rows
    """What it would serve had the gate accepted the image, with any mark and dither. Credit buys these."""
    undefended: Rows
    """The model's own probabilities, which depend on no key."""
    rejected: NDArray[np.bool_]
    """The gate's verdict, which is False where there is no gate."""
    sketches: NDArray[np.int8]
    """A few numbers that mild edits hardly move. There are no columns if the guard makes no sketches."""

    @classmethod
    def of(cls, replies: Rows, **others: NDArray[Any]) -> "Outputs":
        """The record of a model that gives only some of the columns."""
        rejected, sketches = np.zeros(len(replies), bool), np.zeros((len(replies), 0), np.int8)
        return cls(replies, replies, replies, rejected, sketches)._replace(**others)

    @classmethod
    def joined(cls, parts: Sequence["Outputs"]) -> "Outputs":
        return parts[0] if len(parts) == 1 else cls._make(map(np.concatenate, zip(*parts, strict=True)))

    def rows(self, kept: slice) -> "Outputs":
        return Outputs._make(column[kept] for column in self)

    def chosen(self, is_true: NDArray[np.bool_]) -> Rows:
        """The true reply to the images that are marked, and the guard's to the others."""
        return np.where(is_true[:, None], self.true_replies, self.replies)


Model = Callable[[Pixels, Sequence[str]], Outputs]
"""An exported graph or a torch model. Given a client's name for each image, any mark is that client's own."""
