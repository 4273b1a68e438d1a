"""Public weights to start from, made to take 0..1 images of any size."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cloneward.data.resize import scale_to
from cloneward.errors import InputError, listed
from cloneward.files import file_digest
from cloneward.limits import check_classes, check_image_shape, check_memory
from cloneward.models.libraries.hub import HUB_PREFIX, TIMM_PREFIX, full_name, locate, weight_files
from cloneward.models.libraries.metadata import CONFIG, public_name, read_json
from cloneward.models.libraries.network_spec import NetworkSpec, misfits, names_network
from cloneward.models.libraries.repository import Repository, UsualInput, usual_input
from cloneward.settings import suggest
from cloneward.storage.weights import read_safetensors, read_tensors
from cloneward_runtime.shape import ImageShape

# Most shrink their maps 32 times, so a smaller image would leave the last stage a single pixel.
_SMALLEST_SIDE = 64
_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")
_RESNETS = (
    *("resnet18", "resnet34", "resnet50", "resnet101", "resnet152"),
    *("resnext50_32x4d", "resnext101_32x8d", "resnext101_64x4d", "wide_resnet50_2", "wide_resnet101_2"),
)
"""The networks that bare weights are tried in."""

_Tensors = Mapping[str, Tensor]
_Zoo = Mapping[str, Callable[[ImageShape, int], nn.Module]]


class Adapted(nn.Module):
    """This makes a network for standardised colour images of one size take any images in 0..1."""

    mean: Tensor
    std: Tensor
    base: str | None = None
    """The public model that its weights started from."""

    def __init__(
        self, network: nn.Module, size: tuple[int, int], blueprint: NetworkSpec | None = None
    ) -> None:
        super().__init__()
        self.network, self.size, self.blueprint = network, size, blueprint
        self.register_buffer("mean", torch.tensor(UsualInput().mean))
        self.register_buffer("std", torch.tensor(UsualInput().std))

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self.size:
            images = scale_to(images, self.size)
        # Broadcasting turns a grey image into three channels.
        scores = self.network((images - self.mean.view(3, 1, 1)) / self.std.view(3, 1, 1))
        return getattr(scores, "logits", scores)


def working_size(shape: ImageShape) -> tuple[int, int]:
    """Return the size to which a pretrained network that takes any size gets these images scaled."""
    return max(shape.height, _SMALLEST_SIDE), max(shape.width, _SMALLEST_SIDE)


def stored_network(header: Mapping[str, Any], shape: ImageShape, classes: int, zoo: _Zoo) -> nn.Module:
    """Build the network that a model file names, with fresh weights. A name never leads to a file."""
    check_image_shape(shape, "The network")
    check_classes(classes, "The network")
    if "blueprint" not in header:
        if (name := str(header.get("architecture"))) not in zoo:
            raise InputError(f"There is no architecture {name!r}. {suggest(name, zoo)}")
        return zoo[name](shape, classes).to(memory_format=torch.channels_last)
    try:
        spec = NetworkSpec.model_validate(header["blueprint"]).with_classes(classes)
        height, width = map(int, header["size"])
    except (LookupError, TypeError, ValueError) as error:
        raise InputError("The file's header is damaged. Copy or write it again.") from error
    check_image_shape(ImageShape(3, height, width), "The network")
    needed = sum(4 * weight.numel() for weight in spec.outline().parameters())
    check_memory(needed, "The network", "Check the file.")
    return Adapted(spec.build(), (height, width), spec)


def build_pretrained(source: str, shape: ImageShape, classes: int, zoo: _Zoo) -> tuple[nn.Module, str]:
    """Build a network from a file, a folder, `hf:ORG/NAME` or `timm:NAME`, and name its architecture.

    A library's network gets a new head. One that cloneward saved keeps every layer that fits.
    """
    files, config = _files(source, zoo), {}
    with suppress(InputError):  # the config beside a file may be anything
        config = read_json(files[0].parent / CONFIG)
    if not Path(source).is_file() and names_network(config):
        repository = Repository.open(source)
        specs, tensors, usual = [repository.spec], repository.tensors(), repository.usual_input()
    else:
        is_safe = files[0].suffix.lower() == ".safetensors"
        header, tensors = read_safetensors(files[0]) if is_safe else (None, read_tensors(files[0]))
        if header is not None:
            if header.get("kind") != "network":
                raise InputError(f"{source} is a hardened or wrapped model. Give a file from `train`.")
            network = stored_network(header, shape, classes, zoo)
            return _load_what_fits(network, tensors), header["architecture"]
        specs = [NetworkSpec(library="torchvision", name=name) for name in _RESNETS]
        tensors = {key.removeprefix("module."): tensor for key, tensor in tensors.items()}
        usual = usual_input(files[0].parent, config) if "pretrained_cfg" in config else UsualInput()
        usual = usual._replace(fixed_size=False)
    spec, network = _with_new_head(source, [spec.with_classes(classes) for spec in specs], tensors)
    adapted = _adapted(network, spec, usual, shape)
    adapted.base = public_name(full_name(source))
    return adapted, str(spec)


def _adapted(network: nn.Module, spec: NetworkSpec, usual: UsualInput, shape: ImageShape) -> Adapted:
    native = usual.shape.height, usual.shape.width
    adapted = Adapted(network, native if usual.fixed_size else working_size(shape), spec)
    if adapted.size != native:
        try:
            with torch.no_grad():
                adapted(torch.zeros(1, *shape))
        except (RuntimeError, ValueError, AssertionError):  # it cannot take images of this size
            adapted.size = native
    adapted.mean[:], adapted.std[:] = torch.tensor(usual.mean), torch.tensor(usual.std)
    return adapted


def weights_digest(source: str) -> str:
    """Return a SHA-256 of the files that `build_pretrained` reads."""
    first, *others = map(file_digest, _files(source))
    return hashlib.sha256(" ".join([first, *others]).encode()).hexdigest() if others else first


def _with_new_head(source: str, specs: list[NetworkSpec], tensors: _Tensors) -> tuple[NetworkSpec, nn.Module]:
    """The first of these networks that has a place for exactly these weights, but for its head."""
    nearest: list[str] = []
    for spec in specs:
        if spec.library == "transformers":
            body = {key: tensor for key, tensor in tensors.items() if "classifier" not in key}
            return spec, spec.load_transformers(body, source, may_lack="classifier|pooler")[0]
        spec = spec.with_config(in_chans=3) if "in_chans" in spec.config else spec
        wanted, head = spec.weights_and_head()
        layers = tuple({key.rpartition(".")[0] + "." for key in head})
        wanted = {key: tensor for key, tensor in wanted.items() if not key.startswith(layers)}
        body = _fitted({key: tensor for key, tensor in tensors.items() if not key.startswith(layers)}, wanted)
        if not (problems := misfits(wanted, body)):
            return spec, _load_what_fits(spec.build(), body)
        nearest = min(nearest or problems, problems, key=len)
    raise InputError(
        f"{source} holds no network that cloneward has, or a variant of ResNet: {listed(nearest, 1)}. "
        "Give a folder that holds the weights beside their own config.json, hf:ORG/NAME or timm:NAME."
    )


def _load_what_fits(network: nn.Module, tensors: _Tensors) -> nn.Module:
    """Fill the network with the tensors. A layer that is sized for other images or classes stays fresh."""
    fresh = network.state_dict()
    fitted = _fitted(tensors, fresh)
    kept = {key: fitted[key] for key in fresh if key in fitted and fitted[key].shape == fresh[key].shape}
    network.load_state_dict(kept, strict=False)
    return network


def _fitted(tensors: _Tensors, wanted: _Tensors) -> dict[str, Tensor]:
    """A first layer for the other channel count is changed, and then answers grey images as it did."""
    fitted = dict(tensors)
    for key in tensors.keys() & wanted.keys():
        saved, fresh = tensors[key], wanted[key]
        if saved.ndim == fresh.ndim == 4 and {saved.shape[1], fresh.shape[1]} == {1, 3}:
            fitted[key] = saved.sum(1, keepdim=True).repeat(1, fresh.shape[1], 1, 1) / fresh.shape[1]
    return fitted


def _files(source: str, architectures: Iterable[str] = ()) -> list[Path]:
    if source.startswith((HUB_PREFIX, TIMM_PREFIX)) or os.path.isdir(source):  # noqa: PTH112
        folder = locate(source)
        lone = [file for file in folder.iterdir() if file.suffix.lower() in _SUFFIXES]
        if not weight_files(folder) and len(lone) != 1:
            raise InputError(f"{source} holds {len(lone)} files of weights. Give the path of one such file.")
        return weight_files(folder) or lone
    if not source.lower().endswith(_SUFFIXES):
        raise InputError(f"There is no architecture {source!r}. {suggest(source, architectures)}")
    if not Path(source).is_file():
        raise InputError(f"There is no file {source}. Check the path of the pretrained weights.")
    return [Path(source)]
