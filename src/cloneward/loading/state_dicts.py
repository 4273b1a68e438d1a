"""Bare weights, and the network that `--arch` names for them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cloneward.errors import InputError
from cloneward.loading.factories import call_factory, names_code
from cloneward.models.zoo import ARCHITECTURES, build_network
from cloneward.options.model import ModelOptions
from cloneward.randomness import generator
from cloneward.settings import suggest
from cloneward.shape import ImageShape
from cloneward.targets.torch_runner import ModuleRunner

_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "weights")


@dataclass(frozen=True)
class StateDict:
    name: str
    arch: str
    tensors: dict[str, Tensor]

    @classmethod
    def find(cls, saved: Mapping[Any, Any], name: str, arch: str | None) -> "StateDict":
        """The weights in a state dict, or in a training checkpoint around one."""
        saved = next((saved[key] for key in _CHECKPOINT_KEYS if isinstance(saved.get(key), Mapping)), saved)
        tensors = {str(key): value for key, value in saved.items() if isinstance(value, Tensor)}
        if not tensors:
            raise InputError(f"{name} holds no weights. Save them with torch.save(model.state_dict(), ...).")
        if arch is None:
            raise InputError(
                f"{name} holds weights but not their architecture. Name it with --arch: "
                "a network from `cloneward list`, or package.module:factory for your own."
            )
        if arch not in ARCHITECTURES and not names_code(arch):
            raise InputError(f"There is no architecture {arch!r} for --arch. {suggest(arch, ARCHITECTURES)}")
        return cls(name, arch, tensors)

    def filled_factory(self) -> nn.Module:
        network = call_factory(self.arch)
        if not isinstance(network, nn.Module):
            raise InputError(f"--arch {self.arch} must return a torch module for the weights to fill.")
        return self._fill(ModuleRunner(network, self.name).bare())  # a copy, as the factory may keep its own

    def runner(self, options: ModelOptions, images: ImageShape | None) -> ModuleRunner:
        """For an architecture of the zoo, which is built to the size of the images."""
        shape = ImageShape(*options.input_shape) if options.input_shape else images
        if shape is None:
            raise InputError(f"Give the shape of {self.name}'s images with --input-shape, such as 1x28x28.")
        # The first and the last layer of any network in the zoo tell its channels and its classes.
        keys = list(build_network(self.arch, shape, 2, generator(0)).state_dict())
        tensors = self._without_prefix(keys)
        first = next((tensors[key] for key in keys if key in tensors and tensors[key].ndim == 4), None)
        if first is not None and first.shape[1] in (1, 3):
            shape = shape._replace(channels=first.shape[1])
        classes = tensors.get(keys[-1], torch.empty(2)).shape[:1].numel()
        network = build_network(self.arch, shape, classes, generator(0))
        return ModuleRunner.from_zoo(self._fill(network), self.name, self.arch, shape)

    def _fill(self, network: nn.Module) -> nn.Module:
        wanted = network.state_dict()
        tensors = self._without_prefix(list(wanted))
        problems = [
            *(f"it lacks {key}" for key in wanted if key not in tensors and "num_batches" not in key),
            *(f"{key} has no place" for key in tensors if key not in wanted),
            *(
                f"{key} is {tuple(tensors[key].shape)}, not {tuple(value.shape)}"
                for key, value in wanted.items()
                if key in tensors and not nn.parameter.is_lazy(value) and tensors[key].shape != value.shape
            ),
        ]
        if problems:
            more = f", and {len(problems) - 1} more" if len(problems) > 1 else ""
            raise InputError(
                f"{self.name} does not fit --arch {self.arch}: {problems[0]}{more}. Check --input-shape, "
                "or name the code that builds this network with --arch package.module:factory."
            )
        network.load_state_dict(tensors, strict=False)
        return network

    def _without_prefix(self, wanted: list[str]) -> dict[str, Tensor]:
        """Drop what wrappers put before every key: `module.`, `_orig_mod.`, Lightning's `model.`."""
        tensors = self.tensors
        while tensors.keys().isdisjoint(wanted):
            prefixes = {key.partition(".")[0] if "." in key else None for key in tensors}
            if len(prefixes) > 1 or None in prefixes:
                return self.tensors
            tensors = {key.partition(".")[2]: value for key, value in tensors.items()}
        return tensors
