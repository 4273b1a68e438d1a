"""Weights to start a clone from: cloneward's own file, or a ResNet's from a path or Hugging Face."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from cloneward.errors import InputError, first_line
from cloneward.files import file_digest
from cloneward.models.weights import read_safetensors

HUB_PREFIX = "hf:"
_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")
_USUAL_FILES = ("model.safetensors", "pytorch_model.bin")
_RESNETS = "ResNet-18, -34 or -50 as torchvision and timm save them"


@dataclass(frozen=True)
class Pretrained:
    source: str
    architecture: str
    tensors: Mapping[str, Tensor]
    own: bool
    """Whether cloneward wrote them, so that they are known to fit the architecture."""

    def load_into(self, network: nn.Module) -> None:
        """Copy whatever fits. A layer sized for other images or classes keeps its fresh weights."""
        fresh = network.state_dict()
        fitted = {
            name: _fitted(tensor, fresh[name]) for name, tensor in self.tensors.items() if name in fresh
        }
        kept = {name: tensor for name, tensor in fitted.items() if tensor.shape == fresh[name].shape}
        if not self.own:
            needed = {name for name in fresh if not name.endswith(("_tracked", "fc.weight", "fc.bias"))}
            if odd := (needed - {"mean", "std"} - kept.keys()) | (self.tensors.keys() - fresh.keys()):
                raise InputError(
                    f"{self.source} is a variant of ResNet: {min(odd)} differs. Give a plain {_RESNETS}."
                )
        network.load_state_dict(kept, strict=False)
        network.pretrained = True  # type: ignore[assignment]


def _fitted(saved: Tensor, fresh: Tensor) -> Tensor:
    """A first layer for the other channel count, which answers grey images as the saved one does."""
    if saved.ndim == fresh.ndim == 4 and {saved.shape[1], fresh.shape[1]} == {1, 3}:
        return saved.sum(1, keepdim=True).repeat(1, fresh.shape[1], 1, 1) / fresh.shape[1]
    return saved


def names_weights(name: str) -> bool:
    return name.startswith(HUB_PREFIX) or name.lower().endswith(_SUFFIXES) or os.path.isdir(name)  # noqa: PTH112


def read_pretrained(source: str) -> Pretrained:
    path = _locate(source)
    header, tensors = read_safetensors(path) if path.suffix.lower() == ".safetensors" else (None, _load(path))
    if header is not None:
        if header.get("kind") != "network":
            raise InputError(
                f"{source} is a hardened or wrapped model. Give a clone, or a file from `cloneward train`."
            )
        return Pretrained(source, str(header.get("architecture")), tensors, own=True)
    tensors = {name.removeprefix("module."): tensor for name, tensor in tensors.items()}
    if "layer4.1.conv2.weight" not in tensors:
        raise InputError(f"The weights in {source} are of no network that cloneward has. Give a {_RESNETS}.")
    depth = 50 if "layer1.0.conv3.weight" in tensors else 34 if "layer1.2.conv1.weight" in tensors else 18
    body = {f"resnet.{name}": tensor for name, tensor in tensors.items() if not name.startswith("fc.")}
    return Pretrained(source, f"resnet{depth}-adapted", body | _normalisation(path), own=False)


def weights_digest(source: str) -> str:
    return file_digest(_locate(source))


def _locate(source: str) -> Path:
    if source.startswith(HUB_PREFIX):
        return _download(source.removeprefix(HUB_PREFIX))
    path = Path(source)
    if not path.is_dir():
        if not path.is_file():
            raise InputError(f"There is no file {source}. Check the path of the pretrained weights.")
        return path
    usual = [path / name for name in _USUAL_FILES if (path / name).is_file()]
    files = usual[:1] or [file for file in path.iterdir() if file.suffix.lower() in _SUFFIXES]
    if len(files) != 1:
        raise InputError(f"{source} holds {len(files)} files of weights. Give the path of one such file.")
    return files[0]


def _load(path: Path) -> dict[str, Tensor]:
    """torch's restricted loader, which takes tensors and refuses code."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        return {str(name): tensor.detach() for name, tensor in saved.get("state_dict", saved).items()}
    except Exception as error:  # torch raises many kinds for a damaged file
        raise InputError(f"{path} is not a plain state dict. Save the weights as .safetensors.") from error


def _normalisation(weights: Path) -> dict[str, Tensor]:
    """What timm's config.json beside the weights says. Without one, ImageNet's statistics stay."""
    try:
        config = json.loads(weights.with_name("config.json").read_bytes())["pretrained_cfg"]
        return {name: torch.tensor(config[name], dtype=torch.float32).view(3) for name in ("mean", "std")}
    except (OSError, ValueError, LookupError, TypeError, RuntimeError):
        return {}


def _download(repository: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
    except ImportError:
        raise InputError(f"To download {repository}: pip install 'cloneward[hub]'.") from None
    name, _, revision = repository.partition("@")
    try:
        paths = []
        for file in ("config.json", "model.safetensors"):
            # Every run builds its clone anew, and all must start from the same weights without asking again.
            cached = try_to_load_from_cache(name, file, revision=revision or None)
            paths.append(
                cached if isinstance(cached, str) else hf_hub_download(name, file, revision=revision or None)
            )
    except Exception as error:  # the client's own errors, and its HTTP library's
        raise InputError(
            f"Cannot download {repository} from Hugging Face: {first_line(error).rstrip('.')}. "
            "Check the name and the connection, or give the path of a folder with its model.safetensors."
        ) from error
    return Path(paths[-1])
