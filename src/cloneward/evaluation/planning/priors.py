"""What the audit's thieves start from: public backbones, nothing, or each in turn."""

from dataclasses import dataclass

from cloneward.attacks import ATTACKS, Attack
from cloneward.attacks.distil import Distillation
from cloneward.errors import InputError
from cloneward.evaluation.result import Check
from cloneward.models.backbones.features import DEFAULT_BACKBONES, BackboneSpec
from cloneward.models.libraries.hub import UnknownModelError, full_name
from cloneward.options.audit import AuditOptions
from cloneward.progress import Progress
from cloneward.shape import ImageShape
from cloneward.targets.base import Target
from cloneward.targets.wrapped import WrappedTarget

NO_BACKBONE = "none"
Backbones = tuple[BackboneSpec, ...]


@dataclass(frozen=True)
class Priors:
    backbones: Backbones = ()
    named: bool = False
    """Whether the user named the backbones, so that every attack that can use them does."""
    scratch: bool = True
    """Whether every attack also runs without them."""
    checks: tuple[Check, ...] = ()

    def of(self, attack: Attack) -> list[Backbones]:
        """The backbones of each of the attack's runs. An empty tuple is a clone network of its own."""
        if not (self.backbones and isinstance(attack, Distillation) and (self.named or attack.for_backbones)):
            return [()]
        return [self.backbones, ()] if self.scratch else [self.backbones]


def input_shape(target: Target) -> ImageShape:
    """What the network itself takes, which is larger than the data if that is scaled up for it."""
    undefended = getattr(target, "original", target)
    return undefended.preprocessing.shape if isinstance(undefended, WrappedTarget) else undefended.shape


def expects_backbones(options: AuditOptions, target: Target) -> bool:
    if options.backbone:
        return set(options.backbone) != {NO_BACKBONE}
    chosen = [ATTACKS.create(choice) for choice in options.attack]
    suited = not chosen or any(getattr(attack, "for_backbones", False) for attack in chosen)
    return input_shape(target).is_photo and options.clone is None and suited


def choose_priors(options: AuditOptions, target: Target, progress: Progress) -> Priors:
    """Backbones are fetched now. One that the user named must load; a default one may be missing."""
    if not expects_backbones(options, target):
        return Priors()
    named = [name for name in options.backbone if name != NO_BACKBONE]
    names = named or [*filter(None, [target.base]), *DEFAULT_BACKBONES]
    chosen: dict[str, BackboneSpec] = {}
    checks = []
    for place, name in enumerate(names):
        progress("Loading backbones", place / len(names))
        try:
            # The model's own base sees images at the model's size, whatever that costs.
            is_base = target.base is not None and _same(name, target.base)
            largest = None if is_base else DEFAULT_BACKBONES.get(full_name(name))
            spec = BackboneSpec.choose(name, input_shape(target), largest)
            chosen.setdefault(spec.digest, spec)
        except InputError as error:
            if named:
                raise
            checks.append(_missing(name, error, is_base=name == target.base))
    progress("Loading backbones", 1)
    scratch = NO_BACKBONE in options.backbone or options.clone is not None or not chosen
    return Priors(tuple(chosen.values()), bool(named), scratch, tuple(checks))


def _missing(name: str, error: InputError, is_base: bool) -> Check:
    if is_base and isinstance(error, UnknownModelError):  # a config may give a local path as its base
        message = (
            f"The model names {name} as its base, and Hugging Face offers no such model. If its base is "
            "public, the figures are too low: give it with --backbone."
        )
        return Check(id="base-not-found", message=message)
    message = f"The audit ran without the public backbone {name}, which a thief would have, so its figures"
    return Check(id="backbones-missing", message=f"{message} are too low. {error}")


def _same(name: str, other: str) -> bool:
    try:
        return full_name(name) == full_name(other)
    except InputError:
        return False
