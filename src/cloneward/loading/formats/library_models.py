"""Models of transformers, timm and torchvision: from a folder or the hub, and as objects from Python.

An object is first described by the config that its library would save, so both are read in one way.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from cloneward.errors import InputError
from cloneward.models.libraries import hub
from cloneward.models.libraries.metadata import CONFIG, REPOSITORY, read_json
from cloneward.models.libraries.network_spec import NetworkSpec, misfits
from cloneward.models.libraries.repository import Repository, no_head, published_base, stated_in
from cloneward.targets.local import WrappedTarget, probe_images
from cloneward.targets.torch import ModuleBackend


def open_repository(name: str) -> ModuleBackend:
    """Open the classifier in a folder, or the one that `hf:ORG/NAME` or `timm:NAME` names."""
    notes: list[str] = []
    folder = hub.locate(name, notes, newest=name.startswith(hub.HUB_PREFIX))
    repository = Repository.open(name, folder)
    if hub.has_adapter(folder):
        notes.append("The LoRA adapter beside its weights was merged into them.")
    spec, network = repository.classifier()
    base = published_base(folder, repository.config, repository.name)
    title = folder.resolve().name if folder == Path(name) else name
    backend = _described(network, title, repository.config, folder, base)
    return backend.changed(blueprint=spec, notes=tuple(notes))


def open_module(module: nn.Module, name: str) -> ModuleBackend:
    """Open any torch module, with whatever it says of itself."""
    module = ModuleBackend.unwrapped(module)
    config = _config_of(module)
    if _library(module) == "transformers" and config.get("model_type") == "timm_wrapper":
        module = module.get_submodule("timm_model")
    config |= _timm_config_of(module, config)
    if (_library(module) == "timm" and getattr(module, "num_classes", None) == 0) or (
        _library(module) == "transformers" and "Classification" not in type(module).__name__
    ):
        raise no_head(name)
    spec = None
    with suppress(InputError, TypeError, ValueError, LookupError):  # it is then saved as ONNX
        spec = _spec_of(module, config)
    folder, base = _origin(config)
    if spec and spec.library == "torchvision":
        base = hub.timm_base(spec.name)
    return _described(module, name, config, folder, base).changed(blueprint=spec)


def rebuilds(target: WrappedTarget, backend: ModuleBackend) -> bool:
    """Return whether its library, given the spec and the weights, is seen to build the same model."""
    if backend.blueprint is None or backend.spec.dtype != "float32":
        return False
    tensors, batch = backend.weights(), target.preprocessing(probe_images(target.shape, 5))
    try:
        network = backend.blueprint.filled(tensors, backend.name)
        got = ModuleBackend(network, backend.name).run(batch).get(target.output_spec.output)
    except InputError:
        return False
    expected = backend.run(batch)[target.output_spec.output]
    if got is None or got.shape != expected.shape or network.state_dict().keys() != tensors.keys():
        return False
    return bool((got - expected).abs().max() <= 1e-4 * expected.abs().max())


def _described(
    module: nn.Module, name: str, config: Mapping[str, Any], folder: Path | None, base: str | None
) -> ModuleBackend:
    channels = next((layer.in_channels for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    stated = stated_in(folder, config).with_channels(channels).changed(base=base)
    multi_label = config.get("problem_type") == "multi_label_classification"
    return ModuleBackend(module, name).changed(stated=stated, multi_label=multi_label)


def _library(module: nn.Module) -> str:
    return type(module).__module__.partition(".")[0]


def _config_of(module: nn.Module) -> dict[str, Any]:
    config = getattr(module, "config", None)
    if hasattr(config, "model_type") and hasattr(config, "to_dict"):
        return dict(config.to_dict())  # type: ignore[union-attr]
    labels = config.get("id2label") if isinstance(config, Mapping) else getattr(config, "id2label", None)
    return {"id2label": labels}


def _timm_config_of(module: nn.Module, config: Mapping[str, Any]) -> dict[str, Any]:
    """What timm would save of a module of its own. `config` is that of any wrapper around it."""
    if not isinstance(own := getattr(module, "pretrained_cfg", None), Mapping):
        return {}
    values, arguments = config.get("pretrained_cfg") or own, dict(getattr(module, "_model_args", {}))
    # The pretrained_cfg of a transformer does not follow the size that it was built for.
    size = getattr(getattr(module, "patch_embed", None), "img_size", None)
    if isinstance(size, tuple | list) and len(size) == 2 and [*size] != [*own.get("input_size", ())[1:]]:
        arguments["img_size"] = size
    origin = str(values.get("hf_hub_id"))
    return {
        "architecture": own.get("architecture"),
        "pretrained_cfg": values,
        "model_args": arguments,
        "_name_or_path": origin if origin.startswith("timm/") else "",  # any other may be the owner's
    }


def _spec_of(module: nn.Module, config: Mapping[str, Any]) -> NetworkSpec | None:
    """A guess, which `rebuilds` checks before a file relies on it."""
    found = None
    if _library(module) == "transformers":
        found = NetworkSpec.of({**config, "architectures": [type(module).__name__]})
    elif _library(module) == "timm":
        found = NetworkSpec.of(config).sized_for(module.state_dict())
    elif _library(module) == "torchvision":
        found = next(_torchvision_specs(module, module.state_dict()), None)
    return found and NetworkSpec.model_validate_json(found.model_dump_json())


def _torchvision_specs(module: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[NetworkSpec]:
    """Its networks do not know their names, so those of its family that are nearest in size are tried."""
    from torchvision import models

    own = ("aux_logits", "transform_input", "image_size")
    settings = {key: getattr(module, key) for key in own if hasattr(module, key)}
    builders = {name: models.get_model_builder(name) for name in models.list_models(models)}
    family = [name for name, builder in builders.items() if builder.__module__ == type(module).__module__]
    head = [weight for weight in module.parameters() if weight.ndim > 1][-1]
    size = sum(weight.numel() for weight in module.parameters()) + (1000 - len(head)) * (head[0].numel() + 1)
    family.sort(key=lambda name: abs(models.get_model_weights(name).DEFAULT.meta["num_params"] - size))
    for name in family[:2]:
        spec = NetworkSpec(library="torchvision", name=name, config=settings).sized_for(tensors)
        if not misfits(spec.outline().state_dict(), tensors):
            yield spec


def _origin(config: Mapping[str, Any]) -> tuple[Path | None, str | None]:
    """The folder that transformers loaded a module from, and the public model that it was fine-tuned from."""
    origin, folder, base = str(config.get("_name_or_path") or ""), None, published_base(None, config)
    if "pretrained_cfg" in config:
        return None, base
    if os.path.isdir(origin):  # noqa: PTH112 - Path.is_dir raises on a long name
        folder = Path(origin)
    elif re.fullmatch(REPOSITORY, origin):
        folder = hub.cached_folder(origin)
        if folder and hub.weight_files(folder):
            hub.locate(hub.HUB_PREFIX + origin)  # loading a model does not fetch its processor's config
    if folder:
        saved = read_json(folder / CONFIG)
        # With the same classes it was loaded from the owner's own weights, and not fine-tuned from these.
        same = len(saved.get("id2label") or range(2)) == len(config.get("id2label") or ())
        if not base or (same and "Classification" in str(saved.get("architectures"))):
            base = published_base(folder, saved, hub.HUB_PREFIX + origin)
    return folder, base
