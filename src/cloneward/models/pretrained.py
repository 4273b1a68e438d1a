"""Public weights to start from, made to take 0..1 images of any size."""

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cloneward.data.resize import scale_to
from cloneward.errors import InputError
from cloneward.files import file_digest
from cloneward.limits import check_image_shape, check_memory
from cloneward.models.libraries.adapters import has_adapter
from cloneward.models.libraries.hub import HUB_PREFIX, TIMM_PREFIX, full_name, locate, weight_files
from cloneward.models.libraries.metadata import CONFIG, public_name, read_json
from cloneward.models.libraries.network_spec import NetworkSpec, misfits, summary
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
_WITH_CONFIG = "Give a folder that holds them beside their config.json, hf:ORG/NAME or timm:NAME."

_Tensors = Mapping[str, Tensor]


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


def build_adapted(header: Mapping[str, Any], classes: int) -> Adapted:
    """Build the library's network that a model file describes, with fresh weights."""
    try:
        spec = NetworkSpec.model_validate(header["blueprint"]).with_classes(classes)
        height, width = map(int, header["size"])
    except (LookupError, TypeError, ValueError) as error:
        raise InputError("The file's header is damaged. Copy or write it again.") from error
    check_image_shape(ImageShape(3, height, width), "The network")
    needed = sum(4 * weight.numel() for weight in spec.outline().parameters())
    check_memory(needed, "The network", "Check the file.")
    return Adapted(spec.build(), (height, width), spec)


def build_pretrained(
    source: str, shape: ImageShape, classes: int, zoo: Mapping[str, Callable[[ImageShape, int], nn.Module]]
) -> tuple[nn.Module, str]:
    """Build a network from a file, a folder, `hf:ORG/NAME` or `timm:NAME`, and name its architecture.

    A library's network gets a new head. One that cloneward saved keeps every layer that fits.
    """
    if not (_is_folder(source) or source.lower().endswith(_SUFFIXES)):
        raise InputError(f"There is no architecture {source!r}. {suggest(source, zoo)}")
    files, header = _files(source), None
    tensors: dict[str, Tensor] = {}
    for file in files:
        header, part = (
            read_safetensors(file) if file.suffix.lower() == ".safetensors" else (None, read_tensors(file))
        )
        tensors |= {key.removeprefix("module.").removeprefix("timm_model."): part[key] for key in part}
    if header is None:
        adapted = _with_new_head(source, *_recognised(source, files[0].parent, tensors), shape, classes)
        return adapted, str(adapted.blueprint)
    if header.get("kind") != "network":
        raise InputError(
            f"{source} is a hardened or wrapped model. Give a clone, or a file from `cloneward train`."
        )
    name = str(header.get("architecture"))
    if "blueprint" not in header and name not in zoo:
        raise InputError(f"{source} has the unknown architecture {name!r}. Upgrade cloneward.")
    network = build_adapted(header, classes) if "blueprint" in header else zoo[name](shape, classes)
    return _load_what_fits(network, tensors), name


def weights_digest(source: str) -> str:
    """Return a SHA-256 of the files that `build_pretrained` reads."""
    first, *others = map(file_digest, _files(source))
    return hashlib.sha256(" ".join([first, *others]).encode()).hexdigest() if others else first


def _with_new_head(
    source: str, spec: NetworkSpec, tensors: _Tensors, usual: UsualInput, shape: ImageShape, classes: int
) -> Adapted:
    spec = spec.with_classes(classes)
    if spec.library == "transformers":
        body = {key: tensor for key, tensor in tensors.items() if "classifier" not in key}
        network, _ = spec.load_transformers(body, source, may_lack="classifier|pooler")
    else:
        network = _load_what_fits(spec.build(), tensors)
    native = usual.shape.height, usual.shape.width
    adapted = Adapted(network, native if usual.fixed_size else working_size(shape), spec)
    if adapted.size != native:
        try:
            with torch.no_grad():
                adapted(torch.zeros(1, *shape))
        except (RuntimeError, ValueError, AssertionError):  # it cannot take images of this size
            adapted.size = native
    adapted.mean[:], adapted.std[:] = torch.tensor(usual.mean), torch.tensor(usual.std)
    adapted.base = public_name(full_name(source))
    return adapted


def _load_what_fits(network: nn.Module, tensors: Mapping[str, Tensor]) -> nn.Module:
    """Fill the network with the tensors. A layer that is sized for other images or classes stays fresh."""
    fresh = network.state_dict()
    fitted = {name: _fitted(tensor, fresh[name]) for name, tensor in tensors.items() if name in fresh}
    kept = {name: tensor for name, tensor in fitted.items() if tensor.shape == fresh[name].shape}
    network.load_state_dict(kept, strict=False)
    return network


def _fitted(saved: Tensor, fresh: Tensor) -> Tensor:
    """A first layer for the other channel count, which answers grey images as the saved one does."""
    if saved.ndim == fresh.ndim == 4 and {saved.shape[1], fresh.shape[1]} == {1, 3}:
        return saved.sum(1, keepdim=True).repeat(1, fresh.shape[1], 1, 1) / fresh.shape[1]
    return saved


def _recognised(source: str, folder: Path, tensors: _Tensors) -> tuple[NetworkSpec, _Tensors, UsualInput]:
    """The network that the config in `folder` names, or else a ResNet, with the weights for it."""
    try:
        repository = Repository.open(source, folder)
        spec, body = repository.spec, tensors
        if has_adapter(folder) and not Path(source).is_file():
            body = repository.tensors()
        if spec.library == "timm":
            spec = spec.changed(
                config={key: value for key, value in spec.config.items() if key != "in_chans"}
            )
            body, problems = _body(spec, body)
            spec.refuse(source, problems)
        elif "conv1.weight" in body:
            raise InputError(f"{source} does not fit the {CONFIG} beside it. {_WITH_CONFIG}")
        return spec, body, repository.usual_input()
    except InputError:
        # The config beside a file may be absent, or another model's.
        if "layer4.1.conv2.weight" in tensors:
            return _as_resnet(source, folder, tensors)
        if (folder / CONFIG).is_file():
            raise
    raise InputError(f"The weights in {source} are of no network that cloneward has. {_WITH_CONFIG}")


def _as_resnet(source: str, folder: Path, tensors: _Tensors) -> tuple[NetworkSpec, _Tensors, UsualInput]:
    usual, closest = UsualInput(), None
    with suppress(InputError):
        if "pretrained_cfg" in (config := read_json(folder / CONFIG)):
            usual = usual_input(folder, config)._replace(fixed_size=False)
    for name in _RESNETS:
        spec = NetworkSpec(library="torchvision", name=name)
        body, problems = _body(spec, tensors)
        if not problems:
            return spec, body, usual
        closest = min(closest or problems, problems, key=len)
    raise InputError(f"{source} is a variant of ResNet: {summary(closest or [''])}. {_WITH_CONFIG}")


def _body(spec: NetworkSpec, tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], list[str]]:
    """The weights without the head, and how they differ from the network's."""
    wanted, head = spec.weights_and_head()
    layers = tuple({key.rpartition(".")[0] + "." for key in head})
    wanted = {key: value for key, value in wanted.items() if not key.startswith(layers)}
    body = {
        key: _fitted(tensor, wanted.get(key, tensor))
        for key, tensor in tensors.items()
        if not key.startswith(layers)
    }
    return body, misfits(wanted, body)


def _is_folder(source: str) -> bool:
    return source.startswith((HUB_PREFIX, TIMM_PREFIX)) or os.path.isdir(source)  # noqa: PTH112


def _files(source: str) -> list[Path]:
    if not _is_folder(source):
        if not Path(source).is_file():
            raise InputError(f"There is no file {source}. Check the path of the pretrained weights.")
        return [Path(source)]
    folder = locate(source)
    if files := weight_files(folder):
        return files
    files = [file for file in folder.iterdir() if file.suffix.lower() in _SUFFIXES]
    if len(files) != 1:
        raise InputError(f"{source} holds {len(files)} files of weights. Give the path of one such file.")
    return files
