"""Models that are Python objects: torch modules, and plain functions of tensors or arrays."""

import copy
import hashlib
import io
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from typing import Any, Self

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from cloneward.devices import CPU, full_precision
from cloneward.errors import InputError, with_place
from cloneward.models.features import FEATURES, FeatureLayer, LayerInputs, layer_inputs, pool, run_tapped
from cloneward.models.libraries.network_spec import NetworkSpec
from cloneward.targets.backend import Backend, InputSpec, in_batches_of
from cloneward.targets.outputs import Outputs
from cloneward_runtime.shape import ImageShape


class ModuleBackend(Backend):
    """This backend runs its own copy of a torch module, in evaluation mode."""

    architecture: str | None = None
    """Its name in the zoo, if it is from there."""
    blueprint: NetworkSpec | None = None
    """How a library builds it, if it is from one."""

    def __init__(self, module: nn.Module, name: str, spec: InputSpec | None = None) -> None:
        module = self.unwrapped(module)
        dtype = next((each.dtype for each in module.parameters() if each.is_floating_point()), torch.float32)
        self.name, self.spec = name, spec or InputSpec(dtype=str(dtype).removeprefix("torch."))
        self._device = CPU
        try:
            self._module = _ModuleWrapper(_copied(module), self.spec.batch).cpu().eval()
        except Exception as error:
            cause = f"{name} cannot be copied, and is never used in place: {with_place(error)}"
            raise InputError(f"{cause}. Pass a function that calls it instead.") from error
        try:
            cloudpickle.dumps(self._module)
        except Exception:
            self.shareable = False

    @staticmethod
    def unwrapped(module: nn.Module) -> nn.Module:
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            module = module.module
        return getattr(module, "_orig_mod", module)  # what torch.compile wraps

    @classmethod
    def from_zoo(cls, network: nn.Module, name: str, architecture: str, shape: ImageShape) -> Self:
        return cls(network, name, InputSpec(shape)).changed(architecture=architecture, gives_logits=True)

    def _run(self, batch: Tensor) -> Outputs:
        return self._module(batch.to(self._device, copy=True))

    def digest(self) -> str:
        return weights_digest(" ".join(type(part).__name__ for part in self._module.modules()), self._module)

    def module(self) -> nn.Module:
        """A differentiable copy that does what `run` does."""
        return _copied(self._module)

    def user_module(self) -> nn.Module:
        """A copy of the module as it was given."""
        return _copied(self._module.module)

    def weights(self) -> dict[str, Tensor]:
        """The state dict of the module as it was given. These are not copies."""
        return self._module.module.state_dict()

    def layer_inputs(self, batch: Tensor) -> LayerInputs:
        if self.spec.batch:
            return {}
        with full_precision:
            found = layer_inputs(self._module.module, batch.to(self._device, copy=True))
        return {layer: pool(values, layer) for layer, values in found.items()}

    def with_taps(self, taps: tuple[FeatureLayer, ...]) -> Self:
        return self._running(self._module.module, taps=taps)

    def in_float32(self) -> Self:
        return self._running(self.user_module().float(), spec=replace(self.spec, dtype="float32"))

    def on(self, device: torch.device) -> Self:
        if device == self._device:
            return self
        return self._running(_without_tf32(self.user_module()).to(device), _device=device)

    def _running(self, module: nn.Module, **attributes: Any) -> Self:
        other = self.changed(**attributes)
        return other.changed(_module=_ModuleWrapper(module, self.spec.batch, other.taps).eval())


class FunctionBackend(Backend):
    """This backend calls a function, with tensors or else with numpy arrays."""

    shareable = False

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.name, self._function = name, function
        self._forms: list[Callable[[Tensor], Any]] = [torch.as_tensor, Tensor.numpy]
        """What it may take. Its first answer leaves only one."""

    def digest(self) -> str:
        return hashlib.sha256(self.name.encode()).hexdigest()

    def _run(self, batch: Tensor) -> Outputs:
        errors = []
        for form in self._forms:
            try:
                with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # numpy's
                    returned = self._function(form(batch.cpu().clone()))  # it may work in place
                self._forms = [form]
                return named_outputs(returned)
            except Exception as error:
                errors.append(error)
        if len(reasons := dict.fromkeys(map(with_place, errors))) == 1:
            raise errors[0]
        raise ValueError("; and as a numpy array: ".join(reasons)) from errors[0]


def named_outputs(returned: Any) -> Outputs:
    """Return the numeric arrays in what Python code returned: one, a tuple, a dict or an object's fields."""
    # Any other list has one row, or one label, an image.
    has_batches = isinstance(returned, list) and any(getattr(item, "ndim", 0) > 1 for item in returned)
    if hasattr(returned, "_asdict"):
        returned = returned._asdict()
    elif isinstance(returned, tuple) or has_batches:
        returned = dict(enumerate(returned))
    elif is_dataclass(returned) and not isinstance(returned, Mapping):
        returned = {field.name: getattr(returned, field.name, None) for field in fields(returned)}
    elif getattr(returned, "__dict__", None) and not hasattr(returned, "__len__"):
        returned = vars(returned)
    outputs = {}
    for name, value in returned.items() if isinstance(returned, Mapping) else [(0, returned)]:
        with suppress(TypeError, ValueError, RuntimeError):  # it is no array of numbers
            tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
            outputs[str(name)] = tensor.dequantize() if tensor.is_quantized else tensor
    return outputs


def weights_digest(title: str, module: nn.Module) -> str:
    """Return a SHA-256 of the title and of every tensor in the module's state."""
    digest = hashlib.sha256(title.encode())
    for value in module.state_dict().values():
        if isinstance(value, Tensor):
            tensor = value.dequantize() if value.is_quantized else value
            digest.update(tensor.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


class _ModuleWrapper(nn.Module):
    """Gives any module named outputs, any batch size and a way to be pickled."""

    def __init__(self, module: Any, batch: int | None, taps: tuple[FeatureLayer, ...] = ()) -> None:
        super().__init__()
        self.module = _load_script(module) if isinstance(module, bytes) else module
        self.batch, self.taps = batch, taps

    def forward(self, batch: Tensor) -> Outputs:
        if self.taps:
            returned, features = run_tapped(self.module, batch, self.taps)
            return named_outputs(returned) | named_outputs({FEATURES: features})
        return in_batches_of(self.batch, lambda part: named_outputs(self.module(part)), batch)

    def train(self, mode: bool = True) -> Self:
        with suppress(NotImplementedError):  # an exported program has one mode
            super().train(mode)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "_ModuleWrapper":
        copied = _ModuleWrapper(_copied(self.module), self.batch, self.taps)
        copied.training = self.training
        return copied

    def __reduce__(self) -> tuple[Any, ...]:
        is_script = isinstance(self.module, torch.jit.ScriptModule)
        module = self.module.save_to_buffer() if is_script else self.module
        return _ModuleWrapper, (module, self.batch, self.taps)


def _load_script(archive: bytes) -> Any:
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
        return torch.jit.load(io.BytesIO(archive))


def _without_tf32(module: nn.Module) -> nn.Module:
    """Tracing writes the switch for TF32 into each convolution, where `full_precision` cannot reach it."""
    if not isinstance(module, torch.jit.ScriptModule):
        for name, part in list(module.named_children()):
            module.add_module(name, _without_tf32(part))
        return module
    script = _load_script(module.save_to_buffer())  # a mere copy shares its code with the user's module
    for part in script.modules():
        for graph in (part._c._get_method(name).graph for name in part._c._method_names()):
            for node in graph.findAllNodes("aten::_convolution"):
                if "allow_tf32" in node.schema():
                    with graph.insert_point_guard(node):
                        node.replaceInput(node.inputsSize() - 1, graph.insertConstant(False))
    return script


def _copied(module: nn.Module) -> nn.Module:
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        # Tensors kept from a training step, or by weight_norm, are part of a graph and refuse a deep copy.
        kept = [value for part in module.modules() for value in vars(part).values()]
        memo = {id(value): value.clone() for value in kept if isinstance(value, Tensor) and not value.is_leaf}
        copied = copy.deepcopy(module, memo)
    for weight, original in zip(copied.parameters(), module.parameters(), strict=True):
        weight.requires_grad_(original.requires_grad)  # TorchScript's copy forgets
    return copied
