"""What `audit`, `train` and `run` can be told, apart from the model."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from cloneward.settings import Count, Settings, UserPath, parse_count

Treatment = Literal["none", "top-label", "average", "floor", "robust", "bayes", "ddae", "told"]
RecipeName = Literal["quick", "meco-mnist", "meco-cifar"]
Augmentation = Literal["none", "shift", "shift-flip"]
Precision = Literal["auto", "float32", "bfloat16"]
Thief = Literal["no-data", "similar-data", "few-images", "field-images"]
DEFAULT_LABEL_PRICE = "$40"


def as_tuple(value: Any) -> Any:
    """Return choices as a tuple, since one may be given without a list around it."""
    if value is None:
        return ()
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _as_names(value: Any) -> Any:
    return tuple(os.fspath(name) if isinstance(name, os.PathLike) else name for name in as_tuple(value))


def split_price(text: str) -> tuple[float, str | None]:
    """Return the amount in a price, and any currency before or after it."""
    match = re.fullmatch(
        r"([^\d\s.,+-]{1,5})? ?(\d+\.?\d*|\.\d+|[\d.]+e-\d+) ?([^\d\s.,+-]{1,5})?", text.strip()
    )
    if not match or (match[1] and match[3]) or match[3] in ("k", "m", "M"):
        raise ValueError("write the price of 1,000 with a decimal point, such as 1.50 or '1.50 EUR'")
    return float(match[2]), match[1] or match[3]


def _as_price(value: object) -> str:
    split_price(str(value))
    return str(value)


Methods = Annotated[tuple[Any, ...], BeforeValidator(as_tuple)]


class WorkOptions(Settings):
    """These options are for every command that trains."""

    seed: int = 0
    """The same seed gives the same scores on the CPU."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps. auto takes a CUDA GPU if there is one."""


class AuditOptions(WorkOptions):
    """These options say which attacks an audit runs, and how."""

    attack: Methods = ()
    """An attack, as NAME or NAME:setting=value,other=value. Repeatable. Default: the standard suite."""
    budget: Count | None = None
    """Queries for each run, such as 5000, 10k or 2M. Default: 10k, or 1,500 for thieves with backbones."""
    backbone: Annotated[tuple[str, ...], BeforeValidator(_as_names)] = ()
    """A public model that thieves start from: hf:ORG/NAME, timm:NAME, a folder, or none. Repeatable.
    Default for photos: ResNet-18, DINOv2-small and your model's own base."""
    price: Annotated[str, BeforeValidator(_as_price)] | None = None
    """What 1,000 queries cost a caller, such as 1.50 or '1.50 EUR'. The report then gives money too."""
    label_price: Annotated[str, BeforeValidator(_as_price)] | None = None
    """What it costs to have 1,000 images labelled, to set beside a thief's queries. Default: $40."""
    answers: Literal["probabilities", "label"] | None = None
    """What the API returns. Default: each mode that the model offers."""
    clone: str | None = None
    """The attacker's network: an architecture, or pretrained weights to fine-tune. Default: compact."""
    pool: Any = None
    """Unrelated images that a thief could find, such as a folder of any photos."""
    field: Any = None
    """Unlabelled images of your field, for a thief who is a customer. Default: the training split."""
    known_images: Annotated[int, Field(ge=0), BeforeValidator(parse_count)] | None = None
    """How many of your training images an attacker has. Default: 100. With 0, no thief has any."""
    repeats: int = Field(1, ge=1, le=1000)
    """Runs of each attack, with consecutive seeds."""
    fail_above: float | None = Field(None, gt=0, le=1)
    """Exit with status 1 if a clone passes this fraction of the model's score, such as 0.8."""
    fail_gain: float | None = Field(None, ge=0, lt=100)
    """Exit with status 1 if the API adds more than this many points to any thief's clone, such as 15."""
    fail_for: Annotated[tuple[Thief, ...], BeforeValidator(as_tuple)] = ()
    """A thief whom those two limits cover. Repeatable. Default: all. The others are still reported."""
    baseline: UserPath | None = None
    """An earlier audit's folder. The report then gives each score before and after."""
    treatment: Annotated[tuple[Treatment, ...], BeforeValidator(as_tuple)] = ()
    """What the attacker does to answers first. Repeatable. Default: whichever a defense invites."""
    defense_aware: bool = True
    """Against a hardened model, add the attacks that are aimed at its defense."""
    transfer: bool = False
    """Also test whether adversarial examples made on each clone fool the model."""
    transfer_epsilon: float | None = Field(None, gt=0, le=1)
    """Their largest change to a pixel in 0..1. Default: 0.25 for grey images, 8/255 for colour."""
    diagnose: bool = False
    """Also measure the labels that a defense flips, and the bias and noise in the clone's gradient."""
    evaluation_images: Count | None = None
    """The most test images to score on. Default: 10k, or fewer if they are large."""
    show_images: bool = False
    """Let the report show queries that were made from your images."""
    cache: Path | None = None
    """A folder in which the features of your images are kept for later audits too. Default: inside --out."""
    workers: int | None = Field(None, ge=1)
    """Worker processes. Default: one a core, as far as memory allows, and at most four on a GPU."""
    overwrite: bool = False
    """Discard the earlier work in the output folder instead of resuming it."""
    dry_run: bool = False
    """Show the plan and its number of queries, then stop."""


class TrainOptions(WorkOptions):
    """These options choose the network that `train` makes, and its recipe."""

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


class RunOptions(Settings):
    """These options say at which scale an experiment runs, and where."""

    scale: str = "cpu"
    """Which of the file's scales to run, such as cpu or paper."""
    data_dir: Path | None = None
    """A folder that holds the data sets by name. Default: the experiment's folder, then downloads."""
    cache: Path | None = None
    """Where trained targets and fitted defenses are kept. Default: `trained` in the download cache."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps. auto takes a CUDA GPU if there is one."""
    workers: int | None = Field(None, ge=1)
    """Local worker processes. Default: one a core, as far as memory allows."""
    ray: str | None = None
    """Run on the Ray cluster at this address instead."""
    gpus_per_run: float = Field(0, ge=0, le=1)
    """With --ray, the share of a GPU that each run reserves."""
    overwrite: bool = False
    """Discard the earlier work in the output folder instead of resuming it."""
    dry_run: bool = False
    """Show the plan and a time estimate, then stop."""
