"""The public networks that an audit's thieves start from, and finding the model's own base among them.

Fine-tuning turns a filter only a little, and folding a batch norm into it or quantising it only scales it.
So corresponding filters stay correlated (compare Horwitz et al., arXiv 2405.18432), and others do not.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.attacks import ATTACKS, Attack
from cloneward.attacks.head import regression_targets
from cloneward.errors import InputError
from cloneward.evaluation.doubts import raised
from cloneward.evaluation.result import BaseInfo, Check
from cloneward.evaluation.runs import Backbones
from cloneward.models.backbones import DEFAULT_BACKBONES, EMBEDDING_CHUNK, BackboneSpec, Embedder
from cloneward.models.libraries.repository import HUB_PREFIX, Repository, UnknownModelError, full_name
from cloneward.models.ridge import group_sizes, leave_one_out, per_feature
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
_RELATED = 0.3
"""A likeness from which a network counts as the base. Unrelated filters of 32 weights reach about 0.13."""
_LIKELIEST = (
    *("hf:timm/resnet18.a1_in1k", "hf:timm/resnet50.a1_in1k", "hf:timm/convnext_tiny.in12k_ft_in1k"),
    *("hf:timm/mobilenetv3_large_100.ra_in1k", "hf:timm/efficientnet_b0.ra_in1k"),
    *(f"hf:timm/vit_{size}_patch16_224.augreg_in21k_ft_in1k" for size in ("tiny", "small")),
)
"""The candidates when only answers are to be had. Each costs a download and a pass over the queries."""
_WELL_KNOWN = {
    (3, 911_576): "mobilenetv3_small_100.lamb_in1k",
    (3, 1_238_272): "mobilenetv4_conv_small.e2400_r224_in1k",
    (3, 1_779_296): "mobilenetv2_100.ra_in1k",
    (3, 2_918_528): "efficientnet_lite0.ra_in1k tf_efficientnet_lite0.in1k",
    (3, 2_942_040): "mobilenetv3_large_100.ra_in1k mobilenetv3_large_100.miil_in21k_ft_in1k",
    (3, 3_545_728): "efficientnet_b0.ra_in1k tf_efficientnet_b0.ns_jft_in1k tf_efficientnet_b0.aa_in1k",
    (3, 4_801_856): "mobilevit_s.cvnets_in1k",
    (3, 5_537_952): "tf_efficientnetv2_b0.in1k",
    (3, 6_026_512): "efficientnet_b1.ra4_e3600_r240_in1k efficientnet_b1.ft_in1k",
    (3, 7_121_536): "efficientnet_b2.ra_in1k tf_efficientnet_b2.ns_jft_in1k",
    (3, 7_136_944): "mobilenetv4_conv_medium.e500_r256_in1k",
    (3, 8_825_856): "resnet18d.ra2_in1k",
    (3, 9_461_184): "regnety_016.tv2_in1k",
    (3, 9_997_952): "efficientnet_b3.ra2_in1k tf_efficientnet_b3.ns_jft_in1k",
    (3, 16_590_264): "efficientnet_b4.ra2_in1k tf_efficientnet_b4.ns_jft_in1k",
    (3, 16_972_992): "regnety_032.ra_in1k regnety_032.tv2_in1k",
    (3, 19_660_096): "tf_efficientnetv2_s.in21k_ft_in1k tf_efficientnetv2_s.in1k",
    (3, 21_357_056): "inception_v3.tv_in1k",
    (3, 22_424_576): "resnet50d.ra2_in1k",
    (3, 117_469_184): "vgg16.tv_in1k",
    (4, 2_944_560): "convnext_atto.d2_in1k",
    (4, 13_267_680): "convnext_nano.in12k_ft_in1k",
    (4, 25_067_520): "swin_tiny_patch4_window7_224.ms_in1k",
    (4, 25_392_096): "convnext_tiny.in12k_ft_in1k convnext_tiny.fb_in1k convnext_tiny.fb_in22k_ft_in1k",
    (4, 46_301_184): "swin_small_patch4_window7_224.ms_in22k_ft_in1k",
    (4, 46_964_448): "convnext_small.in12k_ft_in1k convnext_small.fb_in1k",
    (4, 82_313_216): "swin_base_patch4_window7_224.ms_in22k_ft_in1k",
    (4, 83_197_568): "convnext_base.fb_in22k_ft_in1k convnext_base.fb_in1k",
    (7, 6_823_936): "densenet121.tv_in1k densenet121.ra_in1k",
    (7, 8_798_208): "resnet18.a1_in1k resnet18.tv_in1k",
    (7, 12_279_808): "densenet169.tv_in1k",
    (7, 17_817_600): "densenet201.tv_in1k",
    (7, 18_898_944): "resnet34.a1_in1k resnet34.tv_in1k",
    (7, 20_805_120): "resnext50_32x4d.a1h_in1k resnext50_32x4d.tv2_in1k resnext50_32x4d.tv_in1k",
    (7, 22_396_928): "resnet50.a1_in1k resnet50.tv2_in1k resnet50.tv_in1k microsoft/resnet-50",
    (7, 41_336_832): "resnet101.a1h_in1k resnet101.tv2_in1k resnet101.tv_in1k",
    (7, 56_934_400): "resnet152.a1h_in1k resnet152.tv2_in1k resnet152.tv_in1k",
    (7, 64_659_456): "wide_resnet50_2.racm_in1k wide_resnet50_2.tv2_in1k",
    (14, 20_643_840): "facebook/dinov2-small",
    (14, 82_575_360): "facebook/dinov2-base",
    (16, 5_160_960): "vit_tiny_patch16_224.augreg_in21k_ft_in1k deit_tiny_patch16_224.fb_in1k",
    (16, 20_643_840): "vit_small_patch16_224.augreg_in21k_ft_in1k deit_small_patch16_224.fb_in1k",
    (16, 82_575_360): "google/vit-base-patch16-224 vit_base_patch16_224.augreg2_in21k_ft_in1k",
    (32, 82_575_360): "vit_base_patch32_224.augreg_in21k_ft_in1k",
}
"""By outline, so that only networks of the model's own architecture are fetched. Bare names are timm's."""
_COMPARED_LAYERS, _FEWEST_WEIGHTS, _FILTERS = 16, 32, 64
_PENALTIES = (0.03, 0.3)


class Priors:
    """Priors are the public backbones that an audit's thieves start from."""

    def __init__(self, options: AuditOptions, model: Target) -> None:
        """This decides whether the thieves are to have any, and `fetch` then gets them."""
        self._model, self._options = model, options
        self._named = [name for name in options.backbone if name != _NO_BACKBONE]
        attacks = (each for each in map(ATTACKS.create, options.attack) if isinstance(each, Attack))
        suited = not options.attack or any(attack.takes_backbones(named=False) for attack in attacks)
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
        for place, name in enumerate(_LIKELIEST):
            progress("Ranking bases", place / len(_LIKELIEST))
            with suppress(InputError):  # the ranking lists only those that could be fetched
                spec = BackboneSpec.choose(name, model.input_shape)
                embedder = Embedder((replace(spec, converted=False),))  # too few images to repay converting
                features = torch.cat([embedder(batch, device) for batch in batches])
                shares[spec] = _explained_share(features, spec.widths, targets)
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
            alike = _likeness(layers, layer_weights(Repository.open(name).tensors()))
        except InputError:
            alike = None
        if alike is None:
            not_compared.append(name)
        elif alike >= _RELATED:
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


def layer_weights(tensors: Mapping[str, Tensor]) -> list[Tensor]:
    """Return the weights of the convolutions and linear layers in a state dict, in its order."""
    named = (tensor for name, tensor in tensors.items() if name.endswith("weight"))
    return [tensor for tensor in named if isinstance(tensor, Tensor) and tensor.ndim in (2, 4)]


def same_architecture(layers: Sequence[Tensor]) -> list[str]:
    """Name the well-known networks whose architecture these layers begin with, largest first.

    An outline is the first filter's side, and the count of weights without the first and the last layer.
    Owners replace those two for other channels and classes, and may add more layers.
    """
    counts = sorted(accumulate(layer.numel() for layer in layers[1:]), reverse=True)
    names = [name for count in counts for name in _WELL_KNOWN.get((layers[0].shape[-1], count), "").split()]
    return [HUB_PREFIX + (name if "/" in name else f"timm/{name}") for name in names]


def _likeness(layers: Sequence[Tensor], public: Sequence[Tensor]) -> float | None:
    """The median correlation of early filters with a public network's, or None if none correspond."""
    early = [layer for layer in layers[: -(-len(layers) // 2)] if layer[0].numel() >= _FEWEST_WEIGHTS]
    best = []
    for layer in early[:: 1 + len(early) // _COMPARED_LAYERS]:
        # Files order and name their layers differently, so each meets every layer of its shape.
        if alike := [_correlation(layer, other) for other in public if other.shape == layer.shape]:
            best.append(max(alike))
    return median(best) if best else None


def _explained_share(features: Tensor, widths: Sequence[int], targets: Tensor) -> float:
    """The share of the targets' variance that a linear head predicts for rows that it has not seen."""
    features, targets = features.float() - features.float().mean(0), targets - targets.mean(0)
    features *= per_feature((len(widths) * group_sizes(features, widths)).rsqrt(), widths)
    error = min((leave_one_out(features, targets, each) - targets).square().sum() for each in _PENALTIES)
    return float(1 - error / targets.square().sum()) if targets.any() else 0.0


def _correlation(layer: Tensor, other: Tensor) -> float:
    ours, theirs = (each[:_FILTERS].dequantize().flatten(1).float() for each in (layer, other))
    ours, theirs = (each - each.mean(1, keepdim=True) for each in (ours, theirs))
    return float(F.cosine_similarity(ours, theirs, eps=1e-30).abs().median())
