"""What the gate sees in the pixels, through a small network of its own."""

from torch import Tensor, nn

from cloneward.defenses.common.pixels import reduced_shape, standardise
from cloneward.models.architectures.compact import compact
from cloneward.shape import ImageShape


class PixelScore(nn.Module):
    """A classifier of reduced images with one class more than the model: the last is "outlier"."""

    def __init__(self, shape: ImageShape, classes: int) -> None:
        super().__init__()
        self.outlier_class = classes
        self.layers = compact(reduced_shape(shape), classes + 1)

    def forward(self, reduced: Tensor) -> Tensor:
        return self.layers(0.4 + standardise(reduced) / 2)  # about the range of pixels

    def score(self, reduced: Tensor) -> Tensor:
        """The log-odds that an image is benign."""
        logits = self(reduced)
        return logits[:, :-1].logsumexp(1) - logits[:, -1]
