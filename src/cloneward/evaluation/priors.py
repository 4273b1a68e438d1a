"""The public networks that an audit's thieves start from, and finding the model's own base among them."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from cloneward.attacks import ATTACKS, Attack
from cloneward.attacks.head import regression_targets
from cloneward.errors import InputError
from cloneward.evaluation.checks import raised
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
from cloneward.models.libraries.repository import Repository, UnknownModelError, full_name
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


class Priors:
    """Priors are the public backbones that an audit's thieves start from."""

    def __init__(self, options: AuditOptions, model: Target) -> None:
        """This decides whether the thieves are to have any, and `fetch` then gets them."""
        self._model, self._options = model, options
        self._named = [name for name in options.backbone if name != _NO_BACKBONE]
        suited = not options.attack or any(
            isinstance(attack, Attack) and attack.takes_backbones(named=False)
            for attack in map(ATTACKS.create, options.attack)
        )
        by_default = not options.backbone and options.clone is None and model.input_shape.is_photo and suited
        self.expected = bool(self._named) or by_default
        self.backbones: Backbones = ()
        self.checks: list[Check] = []
        self.base: BaseInfo | None = None
        """None if the base was not looked for."""
        self.ranking_queries = 0
        """What `rank` sends, for a model that shows neither its weights nor its base."""

    @property
    def scratch(self) -> bool:
        """Whether every attack also runs without backbones."""
        return not self.backbones or _NO_BACKBONE in self._options.backbone or self._options.clone is not None

    def of(self, attack: Attack) -> list[Backbones]:
        """The backbones of each of the attack's runs. An empty tuple is a clone network of its own."""
        if not (self.backbones and attack.takes_backbones(named=bool(self._named))):
            return [()]
        return [self.backbones, ()] if self.scratch else [self.backbones]

    def fetch(self, progress: ProgressCallback) -> None:
        """A backbone that the user named must load. A default one may be missing."""
        progress("Loading backbones", 0)
        model = self._model
        layers = [] if self._named else _layers(model)
        self.base = None if self._named else find_base(layers, model.base)
        base = self.base.name if self.base else None
        names, chosen = self._named or [*filter(None, [base]), *DEFAULT_BACKBONES], dict[str, BackboneSpec]()
        # The model's own base sees images at the model's size, whatever that costs.
        largest = DEFAULT_BACKBONES | {model.base if self._named else base: None}
        for place, name in enumerate(names, 1):
            try:
                spec = BackboneSpec.choose(name, model.input_shape, largest.get(full_name(name)))
                chosen.setdefault(spec.digest, spec)
            except InputError as error:
                if self._named:
                    raise
                is_local = name == base and isinstance(error, UnknownModelError)  # a config may name a path
                kind = "base-not-found" if is_local else "backbones-missing"
                self.checks.append(raised(kind, name=name, error=error))
                if name == base:
                    self.base = BaseInfo(not_compared=[name])
            progress("Loading backbones", place / len(names))
        self.backbones = tuple(chosen.values())
        # Labels alone rank the candidates hardly better than chance.
        has_scores = model.gives_probabilities and self._options.answers != "label"
        if chosen and has_scores and not (self._named or layers or base):
            self.ranking_queries = _RANKING_QUERIES

    def rank(self, model: Target, device: torch.device, progress: ProgressCallback) -> None:
        """Put the candidate first whose features best explain the model's answers to scenes."""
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
        self.base = BaseInfo(ranking={spec.name: shares[spec] for spec in order})
        if order and shares[best := order[0]] >= _LEAST_EXPLAINED:
            self.backbones = best, *(spec for spec in self.backbones if spec.digest != best.digest)
            self.base = self.base.model_copy(update={"name": best.name, "source": "answers"})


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
