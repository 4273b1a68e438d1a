"""What `train` can be told."""

from typing import Literal

from pydantic import Field

from cloneward.options.audit import WorkOptions

RecipeName = Literal["quick", "meco-mnist", "meco-cifar"]
Augmentation = Literal["none", "shift", "shift-flip"]
Precision = Literal["auto", "float32", "bfloat16"]


class TrainOptions(WorkOptions):
    arch: str = "compact"
    """The network: a name from `cloneward list`, or weights to fine-tune, such as hf:ORG/NAME."""
    recipe: RecipeName = "quick"
    """How to train. meco-mnist and meco-cifar are the recipes of MeCo's target models."""
    epochs: int | None = Field(None, ge=1, le=100_000)
    """Passes over the training images. Default: the recipe's. Its schedule is stretched to fit."""
    batch_size: int | None = Field(None, ge=2)
    """Images in one step. Default: the recipe's."""
    learning_rate: float | None = Field(None, gt=0, le=1000)
    """The schedule's highest learning rate. Default: the recipe's."""
    augment: Augmentation | None = None
    """Random changes to training images: shifts of up to an eighth, and mirroring. Default: the recipe's."""
    resize: int | None = Field(None, ge=1)
    """Scale each image's shorter side to this many pixels first."""
    crop: int | None = Field(None, ge=1)
    """Then cut out a central square of this many pixels."""
    precision: Precision = "auto"
    """auto takes bfloat16 for a large network on hardware that computes it natively."""
