"""What `audit` and `compare` can be told."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from cloneward.settings import Count, Settings, parse_count

Treatment = Literal["none", "top-label", "average", "floor"]


def as_tuple(value: Any) -> Any:
    """One choice may be given without a list around it."""
    if value is None:
        return ()
    return tuple(value) if isinstance(value, list | tuple) else (value,)


Methods = Annotated[tuple[Any, ...], BeforeValidator(as_tuple)]


class WorkOptions(Settings):
    seed: int = 0
    """The same seed gives the same scores on the CPU."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps. auto takes a GPU if there is one."""


class AuditOptions(WorkOptions):
    attack: Methods = ()
    """An attack, as NAME or NAME:setting=value,other=value. Repeatable. Default: the standard suite."""
    budget: Count = 10_000
    """Queries for each run, such as 5000, 10k or 2M."""
    answers: Literal["probabilities", "label"] | None = None
    """What the API returns. Default: each mode that the model offers."""
    clone: str | None = None
    """The attacker's network: an architecture, or pretrained weights to fine-tune. Default: compact."""
    pool: Any = None
    """Images like yours that an attacker could find, for knockoff."""
    known_images: Annotated[int, Field(ge=0), BeforeValidator(parse_count)] | None = None
    """How many of your training images an attacker has. Default: 100. With 0, none is used."""
    repeats: int = Field(1, ge=1, le=1000)
    """Runs of each attack, with consecutive seeds."""
    fail_above: float | None = Field(None, gt=0, le=1)
    """Exit with status 1 if a clone passes this fraction of the model's accuracy, such as 0.8."""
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
    workers: int | None = Field(None, ge=1)
    """Worker processes. Default: one a core, as far as memory allows."""
    overwrite: bool = False
    """Discard the earlier work in the output folder instead of resuming it."""
    dry_run: bool = False
    """Show the plan and its number of queries, then stop."""
