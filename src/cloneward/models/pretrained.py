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
from cloneward.errors import InputError
from cloneward.files import file_digest
from cloneward.limits import check_classes, check_image_shape, check_memory
from cloneward.models.libraries import repository as hub
from cloneward.models.libraries.metadata import CONFIG, public_name, read_json
from cloneward.models.libraries.network_spec import NetworkSpec, misfits
from cloneward.models.libraries.repository import Repository, UsualInput
from cloneward.settings import suggest
from cloneward.storage.weights import read_weights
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
    files = _files(source, zoo)
    folder, (header, tensors) = files[0].parent, read_weights(files, r"^(module\.)?(timm_model\.)?")
    if header is not None:
        if header.get("kind") != "network":
            raise InputError(f"{source} is a hardened or wrapped model. Give a file from `train`.")
        network = stored_network(header, shape, classes, zoo)
        fresh = network.state_dict()  # a layer that is sized for other images or classes stays so
        kept = {k: v for k, v in _fitted(tensors, fresh).items() if k in fresh and v.shape == fresh[k].shape}
        network.load_state_dict(fresh | kept)
        return network, header["architecture"]
    try:
        repository = Repository.open(source, folder, has_weights=True)
        return _with_new_head(repository, repository.tensors(tensors), shape, classes)
    except InputError:  # the config beside a ResNet may be absent, or another model's
        if hub.has_adapter(folder) or (
            (folder / CONFIG).is_file() and "layer4.1.conv2.weight" not in tensors
        ):
            raise
    config = {"pretrained_cfg": None}
    with suppress(InputError):
        config["pretrained_cfg"] = read_json(folder / CONFIG).get("pretrained_cfg")
    for spec in (NetworkSpec(library="torchvision", name=name) for name in _RESNETS):
        with suppress(InputError):
            return _with_new_head(
                Repository(folder, hub.full_name(source), config, spec), tensors, shape, classes
            )
    raise InputError(
        f"{source} holds no network that cloneward has, or a variant of ResNet. "
        "Put the weights beside their own config.json, or give hf:ORG/NAME or timm:NAME."
    )


def _with_new_head(
    source: Repository, tensors: _Tensors, shape: ImageShape, classes: int
) -> tuple[Adapted, str]:
    """The network must have a place for exactly these weights, but for its head."""
    spec, usual = source.spec.with_classes(classes), source.usual_input()
    if spec.library == "transformers":
        body = {key: tensor for key, tensor in tensors.items() if "classifier" not in key}
        network, _ = spec.load_transformers(body, source.name, may_lack="classifier|pooler")
    else:
        spec = spec.with_config(in_chans=3) if "in_chans" in spec.config else spec
        wanted, head = spec.weights_and_head()
        layers = tuple(key.rpartition(".")[0] + "." for key in head)
        wanted = {key: tensor for key, tensor in wanted.items() if not key.startswith(layers)}
        body = _fitted({key: tensor for key, tensor in tensors.items() if not key.startswith(layers)}, wanted)
        spec.refuse(source.name, misfits(wanted, body))
        network = spec.build()
        network.load_state_dict(body, strict=False)
    native = usual.shape.height, usual.shape.width
    adapted = Adapted(network, native if usual.fixed_size else working_size(shape), spec)
    if adapted.size != native:
        try:
            with torch.no_grad():
                adapted(torch.zeros(1, *shape))
        except (RuntimeError, ValueError, AssertionError):  # it cannot take images of this size
            adapted.size = native
    adapted.mean[:], adapted.std[:] = torch.tensor(usual.mean), torch.tensor(usual.std)
    adapted.base = public_name(source.name)
    return adapted, str(spec)


def weights_digest(source: str) -> str:
    """Return a SHA-256 of the files that `build_pretrained` reads."""
    first, *others = map(file_digest, _files(source))
    return hashlib.sha256(" ".join([first, *others]).encode()).hexdigest() if others else first


def _fitted(tensors: _Tensors, wanted: _Tensors) -> dict[str, Tensor]:
    """A first layer for the other channel count is changed, and then answers grey images as it did."""
    fitted = dict(tensors)
    for key in tensors.keys() & wanted.keys():
        saved, fresh = tensors[key], wanted[key]
        if saved.ndim == fresh.ndim == 4 and {saved.shape[1], fresh.shape[1]} == {1, 3}:
            fitted[key] = saved.sum(1, keepdim=True).repeat(1, fresh.shape[1], 1, 1) / fresh.shape[1]
    return fitted


def _files(source: str, architectures: Iterable[str] = ()) -> list[Path]:
    if source.startswith((hub.HUB_PREFIX, hub.TIMM_PREFIX)) or os.path.isdir(source):  # noqa: PTH112
        folder = hub.locate(source)
        lone = [file for file in folder.iterdir() if file.suffix.lower() in _SUFFIXES]
        if not hub.weight_files(folder) and len(lone) != 1:
            raise InputError(f"{source} holds {len(lone)} files of weights. Give the path of one such file.")
        return hub.weight_files(folder) or lone
    if not source.lower().endswith(_SUFFIXES):
        raise InputError(f"There is no architecture {source!r}. {suggest(source, architectures)}")
    if not Path(source).is_file():
        raise InputError(f"There is no file {source}. Check the path of the pretrained weights.")
    return [Path(source)]
