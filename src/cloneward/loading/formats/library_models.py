"""Models of transformers, timm and torchvision: from a folder or the hub, and as objects from Python.

An object is first described by the config that its library would save, so both are read in one way.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from torch import Tensor, nn

from cloneward.errors import InputError
from cloneward.models.libraries import metadata
from cloneward.models.libraries import repository as hub
from cloneward.models.libraries.network_spec import NetworkSpec, misfits
from cloneward.targets.local import WrappedTarget, probe_images
from cloneward.targets.torch import ModuleBackend

_NO_HEAD = "has no head for image classification. Give a classifier, such as one that was fine-tuned from it."


def open_repository(name: str) -> ModuleBackend:
    """Open the classifier in a folder, or the one that `hf:ORG/NAME` or `timm:NAME` names."""
    notes: list[str] = []
    folder = hub.locate(name, notes, newest=name.startswith(hub.HUB_PREFIX))
    repository = hub.Repository.open(name, folder)
    if hub.has_adapter(folder):
        notes.append("The LoRA adapter beside its weights was merged into them.")
    spec, config, tensors = repository.spec, repository.config, repository.tensors()
    if spec.library == "timm":
        spec = spec.sized_for(tensors)
        has_head = spec.config["num_classes"] > 0
    elif kinds := config.get("architectures"):
        has_head = "ForImageClassification" in str(kinds)
    else:
        has_head = any("classifier" in key for key in tensors)
    if not has_head:
        raise InputError(f"{repository.name} {_NO_HEAD}")
    network, base = spec.filled(tensors, repository.name), _published_base(folder, config, repository.name)
    title = folder.resolve().name if folder == Path(name) else name
    return _described(network, title, config, folder, base).changed(blueprint=spec, notes=tuple(notes))


def open_module(module: nn.Module, name: str) -> ModuleBackend:
    """Open any torch module, with whatever it says of itself."""
    module = ModuleBackend.unwrapped(module)
    config = _config_of(module)
    if _library(module) == "transformers" and config.get("model_type") == "timm_wrapper":
        module = module.get_submodule("timm_model")
    config |= _timm_config_of(module, config)
    library, kind, spec = _library(module), type(module).__name__, None
    is_headless_timm = library == "timm" and getattr(module, "num_classes", None) == 0
    if is_headless_timm or (library == "transformers" and "Classification" not in kind):
        raise InputError(f"{name} {_NO_HEAD}")
    # The spec is a guess, which `rebuilds` checks before a file relies on it. With none, it is saved as ONNX.
    with suppress(InputError, TypeError, ValueError, LookupError):
        found = NetworkSpec.of(config | {"architectures": [kind]})
        if library == "torchvision":
            spec = _torchvision_spec(module, module.state_dict())
        elif found and found.library == library:
            found = found.sized_for(module.state_dict()) if library == "timm" else found
            spec = NetworkSpec.model_validate_json(found.model_dump_json())
    folder, base = _origin(config)
    base = hub.timm_base(spec.name) if spec and library == "torchvision" else base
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
    stated = metadata.stated_in(folder, config).with_channels(channels).changed(base=base)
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


def _torchvision_spec(module: nn.Module, tensors: Mapping[str, Tensor]) -> NetworkSpec | None:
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
            return spec
    return None


def _origin(config: Mapping[str, Any]) -> tuple[Path | None, str | None]:
    """The folder that transformers loaded a module from, and the public model that it was fine-tuned from."""
    origin, folder, base = str(config.get("_name_or_path") or ""), None, _published_base(None, config)
    if "pretrained_cfg" in config:
        return None, base
    if os.path.isdir(origin):  # noqa: PTH112 - Path.is_dir raises on a long name
        folder = Path(origin)
    elif re.fullmatch(metadata.REPOSITORY, origin):
        folder = hub.cached_folder(origin)
        if folder and hub.weight_files(folder):
            hub.locate(hub.HUB_PREFIX + origin)  # loading a model does not fetch its processor's config
    if folder:
        saved = metadata.read_json(folder / metadata.CONFIG)
        # With the same classes it was loaded from the owner's own weights, and not fine-tuned from these.
        same = len(saved.get("id2label") or range(2)) == len(config.get("id2label") or ())
        if not base or (same and "Classification" in str(saved.get("architectures"))):
            base = _published_base(folder, saved, hub.HUB_PREFIX + origin)
    return folder, base


def _published_base(folder: Path | None, config: Mapping[str, Any], own: str = "") -> str | None:
    """The public model from which the one called `own` was fine-tuned, by its card or its config."""
    base, named = None, (str(folder and _card_base(folder)), str(config.get("_name_or_path")))
    # A path such as out/checkpoint-500 looks like a repository.
    names = [name for name in named if re.fullmatch(rf"(?!.*/checkpoint-\d+$){metadata.REPOSITORY}", name)]
    if names and not os.path.exists(names[0]):  # noqa: PTH110 - as in full_name
        base = hub.HUB_PREFIX + names[0]
    elif not names and metadata.is_timm_config(config):
        tag = (metadata.section(config, "pretrained_cfg") or config).get("tag")
        base = hub.timm_base(config["architecture"] + (f".{tag}" if tag else ""))
    is_itself = base and own.partition("@")[0].lower() == base.replace("timm:", "hf:timm/").lower()
    return None if is_itself else base


def _card_base(folder: Path) -> object:
    with suppress(Exception):  # no card, or one whose YAML is broken
        card = huggingface_hub.metadata_load(folder / hub.CARD) or {}
        # The base of a quantised or merged model is the owner's own.
        if card.get("base_model_relation") in (None, "finetune", "adapter"):
            base = card.get("base_model")
            return base[0] if isinstance(base, list) and len(base) == 1 else base
    return None
