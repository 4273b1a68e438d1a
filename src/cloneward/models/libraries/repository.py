"""A folder as transformers' `save_pretrained` or timm's hub writes it, and what its configs say."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from cloneward.errors import InputError
from cloneward.models.libraries import hub
from cloneward.models.libraries.metadata import (
    CARD,
    CONFIG,
    ModelMetadata,
    is_timm_config,
    public_name,
    read_json,
    section,
    timm_values,
)
from cloneward.models.libraries.network_spec import NetworkSpec
from cloneward.models.libraries.processors import read_processor
from cloneward.storage.weights import read_tensors
from cloneward_runtime.shape import ImageShape

_VARIANTS = (
    r"use_(?!rslora)\w+|(?!eva_|runtime_)\w+_config|\w+_(tokens|indices|replication|parameters)"
    r"|alpha_pattern|fan_in_fan_out"
)
"""An adapter's settings under which a layer is not its base plus one scaled product."""
_KEEPS_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""The other ways to start an adapter, such as PiSSA, also change the base's weights."""
_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"


class UsualInput(NamedTuple):
    """A pretrained network takes such images. The defaults are ImageNet's."""

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    """For pixels in 0..1, as is `std`."""
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    shape: ImageShape = ImageShape(3, 224, 224)
    fixed_size: bool = False
    """Whether it takes no other size, or works far worse at one."""


@dataclass(frozen=True)
class Repository:
    """A model's folder gives its classifier, or its network without the head."""

    folder: Path
    name: str
    config: dict[str, Any]
    spec: NetworkSpec

    @classmethod
    def open(cls, name: str, folder: Path | None = None) -> Self:
        """`name` is `hf:ORG/NAME`, `ORG/NAME`, `timm:NAME` or a folder. `folder` saves locating it."""
        name, folder = hub.full_name(name), folder or hub.locate(name)
        config = hub.read_config(folder, name, bool(hub.weight_files(folder)))
        return cls(folder, name, config, NetworkSpec.of(config))

    def tensors(self) -> dict[str, Tensor]:
        """Its weights, with any adapter merged in, as transformers applies one that lies beside them."""
        weights = _read(hub.weight_files(self.folder), r"^timm_model\.")
        try:
            return self._merged(weights) if hub.has_adapter(self.folder) else weights
        except ValueError as cause:
            raise InputError(f"Cannot merge the adapter in {self.name}: {cause}. {hub.MERGE_IT}") from cause

    def _merged(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The weights with those of a LoRA adapter as peft saves it. Each of its tensors must fit."""
        config, tensors = _read_adapter(self.folder)
        # Beside its pairs of low rank, it may hold whole tensors, such as a new head's.
        targets = {key.replace(_DOWN, ".weight").replace(_UP, ".weight") for key in tensors}
        if self.spec.library == "transformers" and not targets <= weights.keys():
            # It saves some layers under older names than those that an adapter sees.
            network, missing = self.spec.load_transformers(weights, self.name, may_lack=".*")
            weights = {key: value for key, value in network.state_dict().items() if key not in missing}
        for key in sorted(targets):
            if key not in weights or tensors.get(key, weights[key]).shape != weights[key].shape:
                raise ValueError(f"the base has no place for its {key}")
            weights[key] = weight = tensors.get(key, weights[key])
            down, up = (tensors.get(key.removesuffix(".weight") + end) for end in (_DOWN, _UP))
            if down is None and up is None:
                continue
            if down is None or up is None or not _fits(down, up, weight):
                raise ValueError(f"its pair for {key} does not fit the base")
            gain = config["lora_alpha"] / max(len(down), 1) ** (0.5 if config.get("use_rslora") else 1)
            change = up.float().flatten(1) @ down.float().flatten(1)
            weights[key] = weight.float() + change.view(weight.shape) * gain
        return weights

    def classifier(self) -> tuple[NetworkSpec, nn.Module]:
        spec, tensors = self.spec, self.tensors()
        if spec.library == "timm":
            spec = spec.sized_for(tensors)
            headed = spec.config["num_classes"] > 0
        elif kinds := self.config.get("architectures"):
            headed = "ForImageClassification" in str(kinds)
        else:
            headed = any("classifier" in key for key in tensors)
        if not headed:
            raise no_head(self.name)
        return spec, spec.filled(tensors, self.name)

    def backbone(self) -> nn.Module:
        """On the CPU, in float32 and evaluation mode.

        timm's gives pooled features. That of transformers gives `last_hidden_state`, and a `pooler_output`
        unless the pooler's weights were never published.
        """
        network: Any
        tensors = self.tensors()
        if self.spec.library == "timm":
            network = self.spec.sized_for(tensors).filled(tensors, self.name)
            network.reset_classifier(0)
            return network.eval()
        network, missing = self.spec.load_transformers(tensors, self.name, head=False, may_lack=r"^pooler\.")
        if missing:  # a classifier is saved without it, and a random one would spoil the features
            network.pooler = None
        network = getattr(network, "vision_model", network)  # CLIP and its like also hold a text model
        if getattr(network, "main_input_name", "pixel_values") != "pixel_values":
            raise InputError(f"{self.name} does not take images. Give a vision model.")
        return network

    def usual_input(self) -> UsualInput:
        return usual_input(self.folder, self.config)


def _read(files: list[Path], wrappers: str) -> dict[str, Tensor]:
    return {re.sub(wrappers, "", key): value for file in files for key, value in read_tensors(file).items()}


def _read_adapter(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    config = read_json(folder / hub.ADAPTER_FILES[0])
    files = [folder / name for name in hub.ADAPTER_FILES[1:] if (folder / name).is_file()]
    if not (config and files):
        raise ValueError(f"{hub.ADAPTER_FILES[1 if config else 0]} is missing")
    is_usual = {
        "peft_type": config.get("peft_type") == "LORA",
        "lora_alpha": isinstance(config.get("lora_alpha"), int | float),
        "init_lora_weights": config.get("init_lora_weights", True) in _KEEPS_BASE,
        **{key: not value for key, value in config.items() if re.fullmatch(_VARIANTS, key)},
    }
    if odd := [key for key in is_usual if not is_usual[key]]:
        raise ValueError(f"it sets {odd[0]} to {config.get(odd[0])}")
    return config, _read(files[:1], r"^(base_model\.model\.)?(timm_model\.)?|\.base_layer\b")


def _fits(down: Tensor, up: Tensor, weight: Tensor) -> bool:
    if min(down.ndim, up.ndim, weight.ndim) < 2:
        return False
    return (len(up), up.shape[1:].numel(), *down.shape[1:]) == (len(weight), len(down), *weight.shape[1:])


def no_head(name: str) -> InputError:
    """Return the error for a network that is given as a classifier, and is none."""
    return InputError(
        f"{name} has no head for image classification, so it gives no classes. "
        "Give a classifier, such as one that was fine-tuned from it."
    )


def usual_input(folder: Path, config: Mapping[str, Any]) -> UsualInput:
    """Return the images that a model says it takes, with ImageNet's conventions where it is silent."""
    options, usual = stated_in(folder, config).options, UsualInput()
    shape = ImageShape(*options.input_shape) if options.input_shape else usual.shape
    fixed = bool(_pretrained_cfg(config).get("fixed_input_size")) or _attends(_vision(config))
    if not options.states_scale:
        return usual._replace(shape=shape, fixed_size=fixed)
    black, white = options.pixel_range or (0, 1)
    mean, std = (values * (3 // len(values)) for values in (options.mean or (0.0,), options.std or (1.0,)))
    span = white - black
    return UsualInput(tuple((m - black) / span for m in mean), tuple(s / span for s in std), shape, fixed)


def stated_in(folder: Path | None, config: Mapping[str, Any]) -> ModelMetadata:
    """Return what a config of timm or transformers says, with the processor's config in `folder`."""
    if is_timm_config(config) or "pretrained_cfg" in config:
        return _stated_by_timm(config, f"its {CONFIG}" if folder else "its pretrained_cfg")
    vision = _vision(config)
    # Convolutional networks give a mere default here, and DINOv2 the size of its position embeddings.
    side = vision.get("image_size") if _attends(vision) and vision.get("image_size") != 518 else None
    stated = (folder and read_processor(folder, bool(side))) or ModelMetadata(source=f"its {CONFIG}")
    values = {"input_shape": _colour(side)} | stated.options.model_dump(exclude_defaults=True)
    whole = ModelMetadata.of(stated.source, values, config.get("id2label"))
    return whole.changed(unmatched=stated.unmatched).with_channels(vision.get("num_channels"))


def published_base(folder: Path | None, config: Mapping[str, Any], own: str = "") -> str | None:
    """Return the public model from which the one called `own` was fine-tuned, by its card or its config."""
    base = None
    for name in (_card_base(folder) if folder else None, config.get("_name_or_path")):
        # A path such as out/checkpoint-500 looks like a repository.
        if public_name(f"hf:{name}") and not re.search(r"/checkpoint-\d+$", str(name)):
            base = None if os.path.exists(str(name)) else f"hf:{name}"  # noqa: PTH110 - as in full_name
            break
    else:
        if is_timm_config(config):
            tag = _pretrained_cfg(config).get("tag")
            base = hub.timm_base(config["architecture"] + (f".{tag}" if tag else ""))
    is_itself = base and own.partition("@")[0].lower() == base.replace("timm:", "hf:timm/").lower()
    return None if is_itself else base


def _stated_by_timm(config: Mapping[str, Any], source: str) -> ModelMetadata:
    values, arguments = dict(_pretrained_cfg(config)), section(config, "model_args")
    names = config.get("label_names") or values.get("label_names") or values.get("labels")
    if size := _colour(arguments.get("img_size")) or values.get("input_size"):
        from timm.data.config import resolve_data_config

        values = resolve_data_config(pretrained_cfg=values | {"input_size": size})  # with timm's defaults
    stated = ModelMetadata.of(source, timm_values(values), names or config.get("id2label"))
    return stated.changed(inherited=True).with_channels(arguments.get("in_chans"))


def _card_base(folder: Path) -> object:
    with suppress(Exception):  # no card, or one whose YAML is broken
        from huggingface_hub import metadata_load

        card = metadata_load(folder / CARD) or {}
        # The base of a quantised or merged model is the owner's own.
        if card.get("base_model_relation") in (None, "finetune", "adapter"):
            base = card.get("base_model")
            return base[0] if isinstance(base, list) and len(base) == 1 else base
    return None


def _pretrained_cfg(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """timm's older configs have it at the top."""
    return section(config, "pretrained_cfg") or config


def _vision(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return section(config, "vision_config") or config


def _attends(config: Mapping[str, Any]) -> bool:
    return "num_attention_heads" in config or "num_heads" in config


def _colour(side: Any) -> tuple[Any, ...] | None:
    """The shape of a colour image, from one side or both."""
    return (3, *side) if isinstance(side, list | tuple) else (3, side, side) if side else None
