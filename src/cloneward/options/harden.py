"""What `harden` and `compare` can be told about a defense."""

from pathlib import Path
from typing import Any

from pydantic import Field

from cloneward.options.commands import Methods, WorkOptions
from cloneward.settings import Settings


class CalibrationOptions(Settings):
    """These options say how the strength of a defense is solved."""

    max_accuracy_drop: float = Field(0.5, ge=0, le=100)
    """The points of accuracy that honest users may lose. The defense's strength is solved for it."""
    validation: Any = None
    """Images to solve on, which the model was not trained on. Default: part of the training split."""
    key_file: Path | None = None
    """The secret behind keyed answers. It is created if missing. Without it, harden draws a fresh one."""


class HardenOptions(CalibrationOptions, WorkOptions):
    """These options choose the defense that `harden` fits."""

    defense: Any = "decoy"
    """The defense, as NAME or NAME:setting=value,other=value."""
    pool: Any = None
    """Unrelated images, such as any photos. decoy learns from most, and is tested on the rest."""
    watermark: bool = False
    """Add a keyed mark to the defense's answers, by which `verify` can recognise a clone."""
    watermark_l1: float | None = Field(None, gt=0, le=1)
    """Add the mark, and let it move an answer this far in l1, on average. Default: 0.15."""
    watermark_flips: float | None = Field(None, ge=0, le=0.25)
    """Add the mark, and let it change this share of honest images' labels, such as 0.02. Default: 0."""
    beacon: str = Field("", max_length=1000)
    """A public random value, such as the newest round of drand, which shows how late the mark was drawn."""


class CompareOptions(CalibrationOptions):
    """These options choose the defenses that `compare` fits."""

    defense: Methods = ()
    """A defense, as NAME or NAME:setting=value, or `all`. Repeatable. Default: one of each kind."""
    defense_pool: Any = None
    """Unrelated images for the defenses to learn from, as harden's --pool. Give others than the thief's."""
