"""From a model's name to its folder, as transformers or timm writes it, and to the network in that."""

import fnmatch
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple, Self

import huggingface_hub as hub
from torch import Tensor, nn

from cloneward.errors import InputError, first_line
from cloneward.models.libraries import quiet
from cloneward.models.libraries.metadata import CONFIG, PROCESSORS, REPOSITORY, read_json, stated_in
from cloneward.models.libraries.network_spec import NetworkSpec
from cloneward.settings import suggest
from cloneward.storage.weights import read_weights
from cloneward_runtime.shape import ImageShape

HUB_PREFIX = "hf:"
TIMM_PREFIX = "timm:"
CARD = "README.md"

_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "pytorch_model.bin", "pytorch_model-*-of-*.bin")
"""The first that is there is taken. Shards are found by their names, since an index could point anywhere."""
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
_UNKNOWN = "it has no such model or revision that you may read. Check the name, log in with `hf auth login`"
_MERGE_IT = "Load it with peft, save `model.merge_and_unload()` in a new folder, and give that."
_VARIANTS = (
    r"use_(?!rslora)\w+|(?!eva_|runtime_)\w+_config|\w+_(tokens|indices|replication|parameters)"
    r"|alpha_pattern|fan_in_fan_out"
)
"""An adapter's settings under which a layer is not its base plus one scaled product."""
_KEEPS_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""The other ways to start an adapter, such as PiSSA, also change the base's weights."""
_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"
_IN_TIMM = {
    "mobilenet_v2": "mobilenetv2_100",
    "mobilenet_v3_large": "mobilenetv3_large_100",
    "mobilenet_v3_small": "mobilenetv3_small_100",
    "efficientnet_v2_s": "tf_efficientnetv2_s",
    "swin_t": "swin_tiny_patch4_window7_224",
    "swin_s": "swin_small_patch4_window7_224",
    "swin_b": "swin_base_patch4_window7_224",
    "vit_b_16": "vit_base_patch16_224",
    "vit_b_32": "vit_base_patch32_224",
    "vit_l_16": "vit_large_patch16_224",
}
"""torchvision's networks that timm has under another name."""


class UsualInput(NamedTuple):
    """A pretrained network takes such images. The defaults are ImageNet's."""

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    """For pixels in 0..1, as is `std`."""
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    shape: ImageShape = ImageShape(3, 224, 224)
    fixed_size: bool = False


@dataclass(frozen=True)
class Repository:
    """A model's folder gives its weights, its network without the head, and the images that it takes."""

    folder: Path
    name: str
    config: dict[str, Any]
    spec: NetworkSpec

    @classmethod
    def open(cls, name: str, folder: Path | None = None, has_weights: bool | None = None) -> Self:
        """`name` is `hf:ORG/NAME`, `ORG/NAME`, `timm:NAME` or a folder. `folder` saves locating it.

        `has_weights` is for weights that may have another name, or are not fetched yet.
        """
        name, folder = full_name(name), folder or locate(name)
        spec = NetworkSpec.of(config := read_json(folder / CONFIG))
        if not (spec and (weight_files(folder) if has_weights is None else has_weights)):
            if has_adapter(folder):
                raise InputError(f"{name} holds an adapter, without the weights of its base. {_MERGE_IT}")
            _refuse_checkpoints(folder, name)
            lack = "lacks model.safetensors, or a part of it" if spec else f"has no {CONFIG}"
            raise InputError(f"{name} {lack}. Give a whole folder of transformers or timm, or a model file.")
        if "auto_map" in config and not spec.is_built_in():
            fix = "Export it to ONNX, or load it yourself and pass it from Python."
            raise InputError(f"{name} needs code from its repository, which cloneward never runs. {fix}")
        return cls(folder, name, config, spec)

    def tensors(self, weights: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
        """Its weights or these, with any adapter merged in, as transformers applies one that lies there."""
        weights = weights or read_weights(weight_files(self.folder), r"^timm_model\.")[1]
        try:
            return self._merged(weights) if has_adapter(self.folder) else weights
        except (ValueError, TypeError, IndexError, RuntimeError) as cause:  # torch's, for other odd shapes
            raise InputError(f"Cannot merge the adapter in {self.name}: {cause}. {_MERGE_IT}") from cause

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
            if down is None or up is None or (len(up), *down.shape[1:]) != weight.shape:
                raise ValueError(f"its pair for {key} does not fit the base")
            gain = config["lora_alpha"] / max(len(down), 1) ** (0.5 if config.get("use_rslora") else 1)
            change = up.float().flatten(1) @ down.float().flatten(1)
            weights[key] = weight.float() + change.view(weight.shape) * gain
        return weights

    def backbone(self) -> nn.Module:
        """On the CPU, in float32 and evaluation mode.

        timm's gives pooled features. That of transformers gives `last_hidden_state`, and a `pooler_output`
        unless the pooler's weights were never published.
        """
        tensors = self.tensors()
        if self.spec.library == "timm":
            network: Any = self.spec.sized_for(tensors).filled(tensors, self.name)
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
        """The images that it says it takes, with ImageNet's conventions where it is silent."""
        stated, usual = stated_in(self.folder, self.config), UsualInput()
        options, mean, std = stated.options, usual.mean, usual.std
        if options.states_scale:
            black, white = options.pixel_range or (0, 1)
            mean = tuple((value - black) / (white - black) for value in options.mean or (0.0,))
            std = tuple(value / (white - black) for value in options.std or (1.0,))
        shape = ImageShape(*options.input_shape) if options.input_shape else usual.shape
        return UsualInput(mean * (3 // len(mean)), std * (3 // len(std)), shape, stated.fixed_size)


def _read_adapter(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    config = read_json(folder / _ADAPTER[0])
    files = [folder / name for name in _ADAPTER[1:] if (folder / name).is_file()]
    if not (config and files):
        raise ValueError(f"{_ADAPTER[1 if config else 0]} is missing")
    is_usual = {
        "peft_type": config.get("peft_type") == "LORA",
        "lora_alpha": isinstance(config.get("lora_alpha"), int | float),
        "init_lora_weights": config.get("init_lora_weights", True) in _KEEPS_BASE,
        **{key: not value for key, value in config.items() if re.fullmatch(_VARIANTS, key)},
    }
    if odd := [key for key in is_usual if not is_usual[key]]:
        raise ValueError(f"it sets {odd[0]} to {config.get(odd[0])}")
    return config, read_weights(files[:1], r"^(base_model\.model\.)?(timm_model\.)?|\.base_layer\b")[1]


def _refuse_checkpoints(folder: Path, name: str) -> None:
    """A trainer's output holds several models, and only their owner knows which one is deployed."""
    if steps := [path for path in folder.glob("checkpoint-*") if path.name.partition("-")[2].isdecimal()]:
        last = max(steps, key=lambda path: int(path.name.partition("-")[2]))
        state = read_json(last / "trainer_state.json")
        best = folder / PureWindowsPath(str(state.get("best_model_checkpoint"))).name  # with either slash
        which = f"its best is {best}" if best in steps else f"its last is {last}"
        raise InputError(f"{name} holds a trainer's checkpoints. Give the one that you deploy: {which}.")


class UnknownModelError(InputError):
    """The hub was reached, and has no such model for this user."""


def full_name(name: str) -> str:
    """Return `hf:ORG/NAME` for each way of naming a repository, and a folder's name as it is."""
    if os.path.exists(name):  # noqa: PTH110 - Path.exists raises on a long name
        return name
    if not name.startswith(TIMM_PREFIX):
        return HUB_PREFIX + name if re.fullmatch(rf"{REPOSITORY}(@.+)?", name) else name
    name = name.removeprefix(TIMM_PREFIX)
    if repository := timm_config(name).get("hf_hub_id"):
        return HUB_PREFIX + repository
    known = import_module("timm").list_pretrained()
    raise InputError(f"timm has no pretrained weights called {name!r}. {suggest(name, known)}")


def timm_config(name: str) -> dict[str, Any]:
    """Return timm's `pretrained_cfg` for `resnet18` or `resnet18.a1_in1k`, which is empty if it has none."""
    with quiet("timm"), suppress(RuntimeError):  # an unknown tag
        if config := import_module("timm").get_pretrained_cfg(name):
            return vars(config)
    return {}


def timm_base(name: str) -> str | None:
    """Return `timm:NAME` if timm has weights for this network, with this tag or else with its usual one."""
    names = (_IN_TIMM.get(name, name), name.partition(".")[0])
    return next((TIMM_PREFIX + name for name in names if timm_config(name).get("hf_hub_id")), None)


def locate(name: str, notes: list[str] | None = None, newest: bool = False) -> Path:
    """Return the folder with a model's configs and weights.

    What is in the cache costs no request, unless `newest` is set or the name has a branch or a tag.
    """
    name = full_name(name)
    if os.path.isdir(path := os.path.expanduser(name)):  # noqa: PTH111, PTH112 - Path's raise on odd names
        return Path(path)
    if not re.fullmatch(rf"{HUB_PREFIX}({REPOSITORY}|\w[\w.-]*)(@.*)?", name) or ".." in name:
        fix = "Give a model's folder, hf:ORG/NAME, hf:ORG/NAME@REVISION or timm:NAME."
        raise InputError(f"{name} is neither a folder nor the name of a repository. {fix}")
    repository, _, revision = name.removeprefix(HUB_PREFIX).partition("@")
    cached = cached_folder(repository, revision)
    cached = cached if cached and weight_files(cached) else None
    if cached and (revision == cached.name or not (newest or revision)):
        # A library may have fetched the weights, and left the card and the processor's config. timm has none.
        is_whole = any((cached / file).exists() for file in (CARD, *PROCESSORS))
        if is_whole or "architecture" in read_json(cached / CONFIG):
            return cached
        revision = cached.name
    try:
        with quiet("huggingface_hub"):
            return _download(repository, revision or None)
    except InputError:
        raise
    except Exception as error:  # the client's own errors, and its HTTP library's
        if not cached:
            status = getattr(getattr(error, "response", None), "status_code", None)
            is_unknown = status in (401, 403, 404) or isinstance(error, hub.errors.HFValidationError)
            cause = _UNKNOWN if is_unknown else f"{first_line(error).rstrip('.')}. Check the connection"
            message = f"Cannot download {repository} from Hugging Face: {cause}, or give the model's folder."
            raise (UnknownModelError if is_unknown else InputError)(message) from error
    if revision != cached.name and notes is not None:
        taken = f"this is the one in the cache, {cached.name[:7]}"
        notes.append(f"Hugging Face did not say which commit of {repository} is the newest, so {taken}.")
    return cached


def cached_folder(repository: str, revision: str = "") -> Path | None:
    """Return the repository's folder in the cache, if its config is there."""
    with suppress(ValueError):  # not a name that the hub allows, which the download will say
        config = hub.try_to_load_from_cache(repository, CONFIG, revision=revision or None)
        return Path(config).parent if isinstance(config, str) else None
    return None


def weight_files(folder: Path) -> list[Path]:
    """Return the files with a model's weights, or none unless all of them are there."""
    for pattern in _WEIGHTS:
        files = sorted(filter(Path.is_file, folder.glob(pattern)))
        counts = {(file.stem.partition("-of-")[2] or "1").lstrip("0") for file in files}
        if counts == {str(len(files))}:
            return files
    return []


def has_adapter(folder: Path) -> bool:
    """Return whether peft has saved an adapter in the folder, or a part of one."""
    return any((folder / name).is_file() for name in _ADAPTER)


def _download(repository: str, revision: str | None) -> Path:
    # Unlike a download, this is not retried for minutes when there is no network.
    listing = hub.model_info(repository, revision=revision, timeout=5)
    files = [file.rfilename for file in listing.siblings or ()]
    weights = [pattern for pattern in _WEIGHTS if fnmatch.filter(files, pattern)]
    configs = [CONFIG, *PROCESSORS, CARD, *_ADAPTER]
    folder = Path(hub.snapshot_download(repository, revision=revision, allow_patterns=configs))
    Repository.open(HUB_PREFIX + repository, folder, bool(weights))  # it may refuse before the long download
    # By its commit, so that a push cannot come between the config and the weights.
    hub.snapshot_download(repository, revision=folder.name, allow_patterns=weights[:1])
    return folder
