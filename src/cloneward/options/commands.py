"""What each command can be told, apart from the model and the server."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic.fields import FieldInfo

from cloneward.options.model import EndpointOptions, ModelOptions
from cloneward.options.serving import ServeOptions, StatePlace, TokenOptions
from cloneward.settings import Count, Settings, UserPath, parse_count, requiring

Treatment = Literal["none", "top-label", "average", "floor", "robust", "bayes", "ddae", "told"]
RecipeName = Literal["quick", "meco-mnist", "meco-cifar", "muon"]
Augmentation = Literal["none", "shift", "shift-flip"]
Precision = Literal["auto", "float32", "bfloat16"]
Thief = Literal["no-data", "similar-data", "few-images", "field-images"]
DEFAULT_LABEL_PRICE = "$40"
DEFAULT_PROBES, FEWEST_PROBES = 2000, 20


def as_tuple(value: Any) -> Any:
    """Return choices as a tuple, since one may be given without a list around it."""
    if value is None:
        return ()
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def split_price(text: str) -> tuple[float, str | None]:
    """Return the amount in a price, and any currency before or after it."""
    currency = r"([^\d\s.,+-]{1,5})?"
    match = re.fullmatch(rf"{currency} ?(\d+\.?\d*|\.\d+|[\d.]+e-\d+) ?{currency}", text.strip())
    if not match or (match[1] and match[3]) or match[3] in ("k", "m", "M"):
        raise ValueError("write the price of 1,000 with a decimal point, such as 1.50 or '1.50 EUR'")
    return float(match[2]), match[1] or match[3]


Methods = Annotated[tuple[Any, ...], BeforeValidator(as_tuple)]
_Digits = BeforeValidator(lambda value: str(value).strip().lower().removeprefix("sha256:"))
_Whole = requiring(re.compile("[0-9a-f]{64}").fullmatch, "give the 64 letters and digits of the printed hash")
_Hash = Annotated[str, _Digits, _Whole]
_Name = Annotated[str, BeforeValidator(lambda x: os.fspath(x) if isinstance(x, os.PathLike) else x)]
_Price = Annotated[str, BeforeValidator(str), AfterValidator(lambda price: split_price(price) and price)]
_Device = Annotated[str, Field(description="cpu, cuda, cuda:N, mps, or auto for a CUDA GPU if there is one.")]
_Overwrite = Annotated[bool, Field(description="Discard the work in the output folder, and start again.")]


class WorkOptions(Settings):
    """These options are for every command that trains."""

    seed: int = 0
    """The same seed gives the same scores on the CPU."""
    device: _Device = "auto"


class AuditOptions(WorkOptions):
    """These options say which attacks an audit runs, and how."""

    attack: Methods = ()
    """An attack, as NAME or NAME:setting=value,other=value. Repeatable. Default: the standard suite."""
    budget: Count | None = None
    """Queries for each run, such as 5000, 10k or 2M. Default: 10k, or 1,500 for thieves with backbones."""
    backbone: Annotated[tuple[_Name, ...], BeforeValidator(as_tuple)] = ()
    """A public model that thieves start from: hf:ORG/NAME, timm:NAME, a folder, or none. Repeatable.
    Default for photos: ResNet-18, DINOv2-small and your model's own base."""
    price: _Price | None = None
    """What 1,000 queries cost a caller, such as 1.50 or '1.50 EUR'. The report then gives money too."""
    label_price: _Price | None = None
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
    overwrite: _Overwrite = False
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
    device: _Device = "auto"
    workers: int | None = Field(None, ge=1)
    """Local worker processes. Default: one a core, as far as memory allows."""
    ray: str | None = None
    """Run on the Ray cluster at this address instead."""
    gpus_per_run: float = Field(0, ge=0, le=1)
    """With --ray, the share of a GPU that each run reserves."""
    overwrite: _Overwrite = False
    dry_run: bool = False
    """Show the plan and a time estimate, then stop."""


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


class VerifyOptions(Settings):
    """These options say how `verify` questions a suspect."""

    pool: Any = None
    """Unrelated images to ask about too. They help to find a clone that was trained on such images."""
    budget: Annotated[int, Field(ge=FEWEST_PROBES, le=100_000), BeforeValidator(parse_count)] = DEFAULT_PROBES
    """The most images to send to the suspect."""
    key_file: UserPath | None = None
    """Check that the hardened file was made from this key."""
    commitment: Annotated[tuple[_Hash, ...], BeforeValidator(as_tuple)] = ()
    """Check that the hardened file is the one that this published hash commits to. Repeatable."""
    clients: UserPath | None = None
    """Also test the mark of each client in this file, if the server had --mark-clients."""
    state: StatePlace | None = Field(None, repr=False)
    """The server's folder or postgresql:// URL. Its kept evidence and its clients' marks are tested."""
    seal: _Hash | None = None
    """Use only the kept evidence that this published hash covers."""
    device: _Device = "auto"
    overwrite: bool = False
    """Discard an earlier verification in the output folder, and any answers that it kept."""


class ScanOptions(Settings):
    """These options are those of `scan`."""

    device: _Device = "auto"
    overwrite: bool = False
    """Discard a scan that was made with another model."""


GROUPS: dict[str, tuple[type[Settings], ...]] = {
    "demo": (WorkOptions,),
    "audit": (AuditOptions, ModelOptions, EndpointOptions),
    "harden": (HardenOptions, ModelOptions),
    "compare": (CompareOptions, AuditOptions, ModelOptions),
    "export": (ModelOptions,),
    "serve": (ServeOptions, ModelOptions),
    "token": (TokenOptions,),
    "scan": (ScanOptions,),
    "verify": (VerifyOptions, ModelOptions, EndpointOptions),
    "train": (TrainOptions,),
    "run": (RunOptions,),
}


def options_of(command: str) -> dict[str, FieldInfo]:
    """Return the options that a command takes as flags, and its function as keywords."""
    return {name: field for group in GROUPS.get(command, ()) for name, field in group.model_fields.items()}
