"""A short description of an image that mild edits hardly move, and those of some of the owner's images."""

import torch
from torch import Tensor, nn

from cloneward.defenses.common.features import steadiest_axes, unit

SKETCH_SIZE = 64
REFERENCES = 4096


class Sketcher(nn.Module):
    """Only the monitor reads it, so it changes no answer and is not exported."""

    axes: Tensor
    references: Tensor
    classes: Tensor
    """What the model calls each reference, or -1 where there is none."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("axes", torch.zeros(width, SKETCH_SIZE))
        self.register_buffer("references", torch.zeros(REFERENCES, SKETCH_SIZE, dtype=torch.int8))
        self.register_buffer("classes", torch.full((REFERENCES,), -1, dtype=torch.int32))

    def forward(self, scaled: Tensor) -> Tensor:
        return (127 * unit(scaled @ self.axes)).round().to(torch.int8)

    def fit(self, scaled: Tensor, classes: Tensor, changes: Tensor) -> None:
        """From at most `REFERENCES` honest images, and how mild shifts change the features of some."""
        count, kept = min(SKETCH_SIZE, scaled.shape[1]), slice(len(scaled))
        self.axes[:, :count] = steadiest_axes(scaled, changes, count)
        self.references[kept], self.classes[kept] = self(scaled), classes
