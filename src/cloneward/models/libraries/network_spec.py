"""How a library builds a network again: plain data, which is safe to take from a file."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from cloneward import limits
from cloneward.errors import InputError, first_line, listed
from cloneward.models.libraries import quiet
from cloneward.models.libraries.metadata import is_timm_config, section
from cloneward.randomness import generator, seeded
from cloneward.settings import Settings, suggest

_NOT_STRUCTURE = re.compile(
    r"_.*|.*(implementation|_path|_dir|_file|_url|_plan|_weights|dtype)|(use_)?(pretrained|kernels)"
    r"|pretrained_(cfg|strict).*|(use_\w+_)?backbone(_\w+)?|weights|device|\w+_map|custom_\w+"
    r"|(quantization|kernel|fusion|distributed)_config|trust_remote_code|features_only|scriptable"
    r"|return_dict|torchscript|output_(attentions|hidden_states)|id2label|label2id|transformers_version"
)
"""Arguments that could fetch weights or kernels, open a file, or change what the network returns."""
_TORCHVISION = ("num_classes", "image_size", "aux_logits", "transform_input")
_MARKER = 7919
"""A class count that no layer has as its width."""


class NetworkSpec(Settings):
    """A library builds a network from this name and config."""

    library: Literal["transformers", "timm", "torchvision"]
    name: str
    """timm's or torchvision's name for the architecture, or the model type in transformers."""
    config: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies it

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self | None:
        """The network that a config.json describes, if it is one of timm or transformers."""
        if is_timm_config(config):
            name = config["architecture"].partition(".")[0]
            return cls(library="timm", name=name, config=structure(section(config, "model_args")))
        if not isinstance(config.get("model_type"), str):
            return None
        spec = cls(library="transformers", name=config["model_type"], config=structure(config))
        labels = config.get("id2label")
        return spec.with_classes(len(labels)) if isinstance(labels, Mapping) else spec

    def __str__(self) -> str:
        return f"{self.library}:{self.name}"

    def with_config(self, **values: Any) -> Self:
        return self.changed(config=self.config | values)

    def with_classes(self, classes: int) -> Self:
        key = "num_labels" if self.library == "transformers" else "num_classes"
        return self.with_config(**{key: classes})

    def check(self) -> None:
        """A name may only choose among the networks that come with the library."""
        with quiet(self.library):
            names = _names(self.library)
        if self.name not in names:
            raise InputError(f"{self.library} has no architecture {self.name!r}. {suggest(self.name, names)}")

    def is_built_in(self) -> bool:
        """Whether the library has its classes, so that any code which its repository offers is not needed."""
        with quiet(self.library):
            kinds, library = self.config.get("architectures"), import_module(self.library)
            has_all = isinstance(kinds, list) and all(hasattr(library, str(kind)) for kind in kinds)
            return bool(kinds) and has_all and self.name in _names(self.library)

    def build(self) -> nn.Module:
        """With fresh weights, drawn from torch's global generator."""
        with self._building():
            if self.library == "transformers":
                kind, config = self._in_transformers(head=True)
                return kind(config).eval()
            if self.library == "torchvision":
                return _build_torchvision(self.name, structure(self.config)).eval()
            create = import_module("timm").create_model
            return create(self.name, pretrained=False, **structure(self.config)).eval()

    def outline(self) -> nn.Module:
        """The network with shapes for weights, which costs next to no time or memory."""
        with seeded(generator("outline")):
            with suppress(InputError), torch.device("meta"):
                return self.build()
            return self.build()  # a few compute their widths with tensors

    def weights_and_head(self) -> tuple[dict[str, Tensor], list[str]]:
        """The outline of each weight, and the names of those that have a row for each class."""
        wanted = self.with_classes(_MARKER).outline().state_dict()
        return wanted, [key for key, value in wanted.items() if value.shape[:1] == (_MARKER,)]

    def sized_for(self, tensors: Mapping[str, Tensor]) -> Self:
        """With the classes and the channels that these weights have. No head counts as 0 classes."""
        wanted, head = self.weights_and_head()
        heads = [key for key in head if key in tensors]
        classes = tensors[heads[-1]].shape[:1].numel() if heads else 0
        limits.check_classes(classes, str(self))
        first = next((key for key, value in wanted.items() if value.ndim == 4 and value.shape[1] == 3), "")
        grey = first in tensors and tensors[first].shape[1:2] == (1,)
        return (self.with_config(in_chans=1) if grey else self).with_classes(classes)

    def filled(self, tensors: Mapping[str, Tensor], owner: str) -> nn.Module:
        """The classifier with exactly these weights."""
        if self.library == "transformers":
            return self.load_transformers(tensors, owner)[0]
        self.refuse(owner, misfits(self.outline().state_dict(), tensors))
        with seeded(generator("filled")):
            network = self.build()
        network.load_state_dict(tensors, strict=False)
        return network

    def load_transformers(
        self, tensors: Mapping[str, Tensor], owner: str, head: bool = True, may_lack: str = "(?!)"
    ) -> tuple[nn.Module, list[str]]:
        """The network, and the weights that it lacks, whose names must match `may_lack`."""
        # Whatever is missing gets fresh weights, without moving the caller's generator.
        with self._building(), torch.random.fork_rng(devices=[]):
            kind, config = self._in_transformers(head)
            with torch.device("meta"):
                needed = sum(4 * weight.numel() for weight in kind(config).parameters())
            limits.check_memory(needed, owner, "Check its config.")
            given = {"config": config, "state_dict": dict(tensors), "dtype": torch.float32}
            reporting = {"output_loading_info": True, "ignore_mismatched_sizes": True}
            network, report = kind.from_pretrained(None, **given, **reporting)
        odd = [f"{key} in the right shape" for key, *_ in report["mismatched_keys"]]
        missing = sorted([*report["missing_keys"], *odd])
        self.refuse(owner, [f"it lacks {key}" for key in missing if not re.search(may_lack, key)])
        return network.eval(), missing

    def refuse(self, owner: str, problems: list[str]) -> None:
        """Raise if the weights of `owner` differ from the network's in any of these ways."""
        if problems:
            raise InputError(f"{owner} does not fit {self}: {listed(problems, 1)}. Copy or save it again.")

    def _in_transformers(self, head: bool) -> tuple[Any, Any]:
        """Its class and its config."""
        from transformers import CONFIG_MAPPING, MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING, MODEL_MAPPING

        config = CONFIG_MAPPING[self.name].from_dict(structure(self.config) | {"model_type": self.name})
        mapping = MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING if head else MODEL_MAPPING
        if type(config) not in mapping:
            role, fix = "classifier" if head else "encoder", "Give a model for image classification."
            raise InputError(f"transformers has no image {role} of the type {self.name!r}. {fix}")
        found: Any = mapping[type(config)]
        kinds = found if isinstance(found, tuple | list) else [found]
        named = [kind for kind in kinds if kind.__name__ in (config.architectures or ())]
        return (named or kinds)[0], config

    @contextmanager
    def _building(self) -> Iterator[None]:
        self.check()
        try:
            with quiet(self.library):
                yield
        except InputError:
            raise
        except Exception as error:
            cause = f"{self.library} cannot build {self.name} from this config: {first_line(error)}"
            fix = f"Upgrade {self.library}, or give the model as ONNX."
            raise InputError(f"{cause.rstrip('.')}. {fix}") from error


def structure(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that only shape the network. Text that could be a path or an address is none."""
    kept = [key for key in config if not (_NOT_STRUCTURE.fullmatch(str(key)) or _may_locate(config[key]))]
    return {key: structure(config[key]) if isinstance(config[key], Mapping) else config[key] for key in kept}


def _may_locate(value: object) -> bool:
    if isinstance(value, list | tuple):
        parts = [item for item in value if isinstance(item, Mapping)]
        return any(map(_may_locate, value)) or any(structure(part) != part for part in parts)
    return isinstance(value, str) and bool(re.search(r"[/\\:]", value))


def misfits(wanted: Mapping[str, Tensor], tensors: Mapping[str, Tensor]) -> list[str]:
    """List how the tensors differ from those that a network wants."""
    in_both = [key for key in wanted if key in tensors and not nn.parameter.is_lazy(wanted[key])]
    shapes = {key: (tuple(tensors[key].shape), tuple(wanted[key].shape)) for key in in_both}
    return [
        *(f"it lacks {key}" for key in wanted if key not in tensors and "num_batches" not in key),
        *(f"{key} has no place" for key in tensors if key not in wanted),
        *(f"{key} is {given}, not {own}" for key, (given, own) in shapes.items() if given != own),
    ]


def _names(library: str) -> list[str]:
    module = import_module(library)
    if library == "transformers":
        # These two pass their config on to timm, which would take a repository for a name.
        return [name for name in module.CONFIG_MAPPING if not name.startswith("timm_")]
    return module.list_models() if library == "timm" else module.models.list_models(module.models)


def _build_torchvision(name: str, config: dict[str, Any]) -> nn.Module:
    from torchvision import models

    arguments = {key: config[key] for key in _TORCHVISION if key in config}
    if name in ("googlenet", "inception_v3"):
        arguments["init_weights"] = False  # which takes seconds
    network = models.get_model(name, weights=None, **arguments)
    if config.get("in_chans") == 1:  # it has no argument for this, so people replace the first layer
        first = next(layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
        first.in_channels, first.weight = 1, nn.Parameter(first.weight.detach()[:, :1].clone())
    return network
