"""The public networks that an audit's thieves start from, and finding the model's own base among them."""

from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cloneward.attacks import ATTACKS, Attack
from cloneward.attacks.common.head import regression_targets
from cloneward.errors import InputError
from cloneward.evaluation.result import BaseInfo, Check
from cloneward.evaluation.runs import Backbones
from cloneward.models.backbones import DEFAULT_BACKBONES, EMBEDDING_CHUNK, BackboneSpec, Embedder
from cloneward.models.bases import (
    LIKELIEST,
    RELATED,
    explained_share,
    layer_weights,
    likeness,
    same_architecture,
)
from cloneward.models.libraries.hub import UnknownModelError, full_name
from cloneward.models.libraries.repository import Repository
from cloneward.options.commands import AuditOptions
from cloneward.progress import ProgressCallback
from cloneward.randomness import generator
from cloneward.synthetic.scenes import draw_scenes
from cloneward.targets.base import Target
from cloneward.targets.local import WrappedTarget
from cloneward.targets.onnx import OnnxBackend
from cloneward.targets.onnx_graph import graph_weights, parse_graph
from cloneward.targets.torch import ModuleBackend

_NO_BACKBONE = "none"
_RANKING_QUERIES = 192
_LEAST_EXPLAINED = 0.05
"""Below this share of the answers, the order of the candidates is chance."""


@dataclass(frozen=True)
class Priors:
    """Priors are the public backbones that an audit's thieves start from."""

    backbones: Backbones = ()
    named: bool = False
    """Whether the user named the backbones, so that every attack that can use them does."""
    scratch: bool = True
    """Whether every attack also runs without them."""
    checks: tuple[Check, ...] = ()
    base: BaseInfo | None = None
    """None if the base was not looked for."""
    ranking_queries: int = 0
    """What `ranked` sends, for a model that shows neither its weights nor its base."""

    def of(self, attack: Attack) -> list[Backbones]:
        """The backbones of each of the attack's runs. An empty tuple is a clone network of its own."""
        if not (self.backbones and attack.takes_backbones(self.named)):
            return [()]
        return [self.backbones, ()] if self.scratch else [self.backbones]

    def ranked(self, model: Target, device: torch.device, progress: ProgressCallback) -> "Priors":
        """These priors, led by the candidate whose features best explain the model's answers to scenes."""
        batches = draw_scenes(self.ranking_queries, model.shape, generator("base")).split(EMBEDDING_CHUNK)
        targets = regression_targets(torch.cat([model.answer(batch).probabilities for batch in batches]))
        shares: dict[BackboneSpec, float] = {}
        for place, name in enumerate(LIKELIEST):
            progress("Ranking bases", place / len(LIKELIEST))
            with suppress(InputError):  # the ranking lists only those that could be fetched
                spec = BackboneSpec.choose(name, model.input_shape)
                embedder = Embedder((replace(spec, converted=False),))  # too few images to repay converting
                features = torch.cat([embedder(batch, device) for batch in batches])
                shares[spec] = explained_share(features, spec.widths, targets)
        progress("Ranking bases", 1)
        order = sorted(shares, key=shares.__getitem__, reverse=True)
        base = BaseInfo(ranking={spec.name: shares[spec] for spec in order})
        if not order or shares[order[0]] < _LEAST_EXPLAINED:
            return replace(self, base=base)
        others = [spec for spec in self.backbones if spec.digest != order[0].digest]
        base = base.model_copy(update={"name": order[0].name, "source": "answers"})
        return replace(self, backbones=(order[0], *others), base=base)


def expects_backbones(options: AuditOptions, target: Target) -> bool:
    """Tell, before any is fetched, whether an audit's thieves will have backbones."""
    if options.backbone:
        return set(options.backbone) != {_NO_BACKBONE}
    chosen = [ATTACKS.create(choice) for choice in options.attack]
    suited = not chosen or any(
        isinstance(each, Attack) and each.takes_backbones(named=False) for each in chosen
    )
    return target.undefended.input_shape.is_photo and options.clone is None and suited


def choose_priors(options: AuditOptions, target: Target, progress: ProgressCallback) -> Priors:
    """Fetch the thieves' backbones. One that the user named must load; a default one may be missing."""
    if not expects_backbones(options, target):
        return Priors()
    progress("Loading backbones", 0)
    model, named = target.undefended, [name for name in options.backbone if name != _NO_BACKBONE]
    layers = [] if named else _layers(model)
    base = find_base(layers, target.base)
    names = named or [*filter(None, [base.name]), *DEFAULT_BACKBONES]
    chosen: dict[str, BackboneSpec] = {}
    checks = []
    for place, name in enumerate(names):
        progress("Loading backbones", place / len(names))
        is_base = base.name is not None and _same(name, base.name)
        try:
            # The model's own base sees images at the model's size, whatever that costs.
            largest = None if is_base else DEFAULT_BACKBONES.get(full_name(name))
            spec = BackboneSpec.choose(name, model.input_shape, largest)
            chosen.setdefault(spec.digest, spec)
        except InputError as error:
            if named:
                raise
            checks.append(_missing(name, error, is_base))
            if is_base:
                base = BaseInfo(not_compared=[name])
    progress("Loading backbones", 1)
    scratch = _NO_BACKBONE in options.backbone or options.clone is not None or not chosen
    priors = Priors(tuple(chosen.values()), bool(named), scratch, tuple(checks), None if named else base)
    # Labels alone rank the candidates hardly better than chance.
    has_scores = model.gives_probabilities and options.answers != "label"
    if chosen and has_scores and not (named or layers or base.name):
        return replace(priors, ranking_queries=_RANKING_QUERIES)
    return priors


def find_base(layers: list[Tensor], stated: str | None) -> BaseInfo:
    """Look for the public network that has these layers, beginning with any that the model names.

    A name is believed unless the weights contradict it: a config keeps its base's name through training
    from scratch, and a bare architecture may have any of several public weights.
    """
    if not layers:
        return BaseInfo(name=stated, source="stated" if stated else "unknown")
    not_compared = []
    for name in dict.fromkeys([*filter(None, [stated]), *same_architecture(layers)]):
        try:
            alike = likeness(layers, layer_weights(Repository.open(name).tensors()))
        except InputError:
            alike = None
        if alike is None:
            not_compared.append(name)
        elif alike >= RELATED:
            return BaseInfo(name=full_name(name), source="weights", likeness=alike)
    if stated in not_compared:
        return BaseInfo(name=stated, source="stated")
    return BaseInfo(not_compared=not_compared)


def _layers(model: Target) -> list[Tensor]:
    """Empty if the weights are out of sight."""
    backend = model.backend if isinstance(model, WrappedTarget) else None
    if isinstance(backend, OnnxBackend):
        return [torch.from_numpy(layer) for layer in graph_weights(parse_graph(backend.graph))]
    return layer_weights(backend.weights()) if isinstance(backend, ModuleBackend) else []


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
