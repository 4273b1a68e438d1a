"""Models as torch's users keep them: its own files, checkpoints with `--arch`, and factories."""

import argparse
import inspect
import pickle
import pkgutil
import re
import sys
import warnings
import zipfile
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cloneward.errors import InputError, first_line, listed, with_place
from cloneward.loading.formats.library_models import open_module
from cloneward.models.libraries.metadata import ModelMetadata, timm_values
from cloneward.models.libraries.network_spec import NetworkSpec, misfits
from cloneward.models.libraries.repository import timm_base, timm_config
from cloneward.models.zoo import ARCHITECTURES, build_network
from cloneward.options.model import ModelOptions
from cloneward.randomness import generator, seeded
from cloneward.settings import suggest
from cloneward.storage.migrations import renamed_network_keys
from cloneward.targets.backend import Backend, InputSpec, outputs_match
from cloneward.targets.base import Target
from cloneward.targets.torch import ModuleBackend
from cloneward_runtime.shape import ImageShape

_SCALAR = np.float64(0).__reduce__()[0]
_PLAIN_DATA: list[Any] = [
    argparse.Namespace,
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("float32", "float64", "int32", "int64")),
    *((_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]
"""What training scripts save beside the weights: their arguments and their best score. None runs code."""
_NEEDS_TRUST = "so opening it can run code. Add --trust if you trust its source, or give the model as ONNX."
_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_USUAL = ("state_dict", "model_state_dict", "model_state", "model", "net", "weights", "network", "state")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|averaged?|avg|polyak)(?![a-z])|(ema|swa)model|modelema", re.I)
_COUNTERS = ("n_averaged", "num_updates", "initted")
_OPTIMISER_STATE = re.compile(r"optimi[sz]er|(?<![a-z])(optim|grads?|gradients?|exp_avg)(?![a-z])", re.I)
_FOR_TRAINING = r"(?i)loss|criteri|metric|aux|teacher|discriminator|(?<![a-z])(ema|swa)(?![a-z])"
_DERIVED = re.compile(r"(total_(ops|params)|position_ids|position_index|attn_mask|num_batches_tracked)$")
"""What profilers add to each layer, and tables that only some versions of a library save."""

Weights = dict[str, Tensor]


class SavedTensor(NamedTuple):
    """This is one tensor of a checkpoint, with its place there."""

    folder: str
    """The keys that lead to the mapping which holds it."""
    key: str
    value: Tensor


def names_code(text: str) -> bool:
    """Return whether the text has the form `package.module:factory` or `file.py:factory`."""
    return re.fullmatch(r"(\w[\w.]*|.+\.py):[^\W\d][\w.]*", text) is not None


def call_factory(name: str) -> Any:
    """Return what the factory gives. A model, or a function of images, is returned and not called."""
    module, _, attribute = name.rpartition(":")
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = Path(module).resolve().parent, Path(module).stem
    # It stays on the path, as with `python -m`: workers import the model's classes by name.
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        found = pkgutil.resolve_name(f"{module}:{attribute}")
        if isinstance(found, nn.Module | Target) or not (inspect.isclass(found) or _needs_nothing(found)):
            return found
        with seeded(generator("factory")):
            return found()
    except (Exception, SystemExit) as error:
        raise InputError(
            f"Cannot import {name} and call it: {with_place(error)}. Run from the folder that holds the "
            "module, or install it. The name after the colon must take no arguments and return the model."
        ) from error


def _needs_nothing(function: Any) -> bool:
    with suppress(TypeError, ValueError):
        inspect.signature(function).bind()
        return True
    return False


def open_torch_file(path: Path, trust: bool) -> Any:
    """Open TorchScript or an exported program as a Backend, and any other file as what was saved in it."""
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as stream:
            listed = zipfile.ZipFile(stream).namelist() if stream.read(2) == b"PK" else []
            members = {name.rpartition("/")[2] for name in listed}
            stream.seek(0)
            if members.isdisjoint({"constants.pkl", "archive_format", "serialized_exported_program.json"}):
                with torch.serialization.safe_globals(_PLAIN_DATA):
                    return torch.load(stream, map_location="cpu", weights_only=not trust)
            if not trust:
                raise InputError(f"{path} is TorchScript or an exported program, {_NEEDS_TRUST}")
            if "constants.pkl" in members:
                return ModuleBackend(torch.jit.load(stream, map_location="cpu"), path.name)
            return _exported(torch.export.load(stream), path.name)
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and not trust:
            raise InputError(f"{path} holds Python objects besides weights, {_NEEDS_TRUST}") from error
        fix = "Save it again, or name the code that builds it as package.module:factory."
        raise InputError(f"torch cannot open {path}: {first_line(error)}. {fix}") from error


def _exported(program: torch.export.ExportedProgram, name: str) -> Backend:
    inputs = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    if len(inputs) != 1:
        raise InputError(f"{name} takes {len(inputs)} inputs. Export it with the images as its only one.")
    example: Tensor = inputs[0].meta["val"]
    batch, *dims = (size if isinstance(size, int) else None for size in example.shape)
    module = program.module(check_guards=False)  # the guards cannot be pickled
    module.validate_inputs = False  # type: ignore[assignment]
    _leave_training_mode(module)
    spec = InputSpec(tuple(dims), str(example.dtype).removeprefix("torch."), batch)
    backend = ModuleBackend(module, name, spec)
    if batch is None:
        return backend
    _free_the_batch(module, batch)
    freed = ModuleBackend(module, name, replace(spec, batch=None))
    return freed if outputs_match(backend, freed) else backend


def _free_the_batch(module: torch.fx.GraphModule, batch: int) -> None:
    """An export fixes the batch size by default, which mostly shows only where a tensor is reshaped."""
    for node in module.graph.nodes:
        if node.target in (torch.ops.aten.view.default, torch.ops.aten.reshape.default):
            sizes = getattr(node.meta.get("val"), "shape", ())
            if sizes[:1] == (batch,) and all(isinstance(size, int) for size in sizes):
                node.update_arg(1, [-1, *sizes[1:]])
    module.recompile()


def _leave_training_mode(module: torch.fx.GraphModule) -> None:
    """An export fixes the mode of dropout and batch norm as an argument of each call."""
    for node in module.graph.nodes:
        arguments = node.target._schema.arguments if hasattr(node.target, "_schema") else ()
        values = {argument.name: value for argument, value in zip(arguments, node.args, strict=False)}
        for position, name in enumerate(values):
            # Batch norm without running statistics uses those of the batch in either mode.
            if name in ("train", "training") and values.get("running_mean", True) is not None:
                node.update_arg(position, False)
    module.recompile()


def open_checkpoint(
    saved: Mapping[Any, Any], name: str, options: ModelOptions, images: ImageShape | None = None
) -> ModuleBackend:
    """Open the model in a state dict, or in a training checkpoint. The zoo builds to the size of `images`."""
    arch, found = options.arch, list(entries(saved))
    modules = {str(key): each for key, each in saved.items() if isinstance(each, nn.Module)}
    sets = {key: each.state_dict() for key, each in modules.items() if list(each.parameters())}
    if sets and not arch:  # whole modules were pickled
        place = _deployed(sets, options.weights, name)
        return open_module(modules[place], name).changed(notes=_notes(place, sets))
    if not found:
        raise InputError(f"{name} holds no weights. Save them with torch.save(model.state_dict(), ...).")
    if arch is None:
        kinds = "timm:NAME, torchvision:NAME, a network from `cloneward list`, or package.module:factory"
        cause = f"{name} holds weights but not their architecture"
        raise InputError(f"{cause}. Name it with --arch: {kinds} for your own.")
    if arch in ARCHITECTURES:
        return _of_zoo(arch, found, name, options, images)
    if arch.startswith(("timm:", "torchvision:")):
        return _of_library(arch, found, name, options)
    if not names_code(arch):
        raise InputError(f"There is no architecture {arch!r} for --arch. {suggest(arch, ARCHITECTURES)}")
    if not isinstance(network := call_factory(arch), nn.Module):
        raise InputError(f"--arch {arch} must return a torch module for the weights to fill.")
    network = ModuleBackend(network, name).user_module()  # a copy, as the factory may keep its own
    tensors, notes = choose_weights(found, network.state_dict(), options.weights, name)
    return open_module(_filled(network, tensors, name, arch), name).changed(notes=notes)


def _of_zoo(
    arch: str, found: list[SavedTensor], name: str, options: ModelOptions, images: ImageShape | None
) -> ModuleBackend:
    shape = ImageShape(*options.input_shape) if options.input_shape else images
    if shape is None:
        raise InputError(f"Give the shape of {name}'s images with --input-shape, such as 1x28x28.")
    renamed = renamed_network_keys(entry.key for entry in found)
    found = [entry._replace(key=renamed.get(entry.key, entry.key)) for entry in found]
    # The first and the last layer of any network in the zoo tell its channels and its classes.
    wanted = build_network(arch, shape, 2, generator(0)).state_dict()
    tensors, notes = choose_weights(found, wanted, options.weights, name)
    first = next((tensors[key] for key in wanted if key in tensors and tensors[key].ndim == 4), None)
    if first is not None and first.shape[1] in (1, 3):
        shape = shape._replace(channels=first.shape[1])
    classes = tensors.get(list(wanted)[-1], torch.empty(2)).shape[:1].numel()
    network = _filled(build_network(arch, shape, classes, generator(0)), tensors, name, arch)
    return ModuleBackend.from_zoo(network, name, arch, shape).changed(notes=notes)


def _of_library(arch: str, found: list[SavedTensor], name: str, options: ModelOptions) -> ModuleBackend:
    """The name says nothing certain of how the weights were fine-tuned."""
    library, _, tagged = arch.partition(":")
    spec = NetworkSpec.model_validate({"library": library, "name": tagged.partition(".")[0]})
    spec.check()
    values, fixed = _usual_for(spec, tagged)
    size = (options.input_shape or values["input_shape"])[1:]
    if fixed and size != tuple(values["input_shape"][1:]):
        spec = spec.with_config(**{"img_size": size} if library == "timm" else {"image_size": size[0]})
    tensors, notes = choose_weights(found, spec.outline().state_dict(), options.weights, name)
    if library == "torchvision" and spec.name in ("googlenet", "inception_v3"):
        # Their auxiliary heads serve training only, and often keep ImageNet's classes.
        tensors = {key: value for key, value in tensors.items() if not key.lower().startswith("aux")}
        spec = spec.with_config(aux_logits=False)
    spec = spec.sized_for(tensors)
    with seeded(generator("filled")):
        network = _filled(spec.with_classes(spec.config["num_classes"] or 2).build(), tensors, name, arch)
    channels = spec.config.get("in_chans", 3)
    backend = ModuleBackend(network, name, InputSpec((channels, *(size if fixed else (None, None)))))
    backend.stated = ModelMetadata(base=timm_base(tagged))
    backend.usual = ModelMetadata.of(arch, values).with_channels(channels)
    return backend.changed(blueprint=spec, notes=notes, gives_logits=True)


def _usual_for(spec: NetworkSpec, tagged: str) -> tuple[dict[str, Any], bool]:
    """The options that its published weights take, and whether it can only take images of their size."""
    if spec.library == "timm":
        from timm.models import PretrainedCfg

        config = timm_config(tagged) or timm_config(spec.name) or vars(PretrainedCfg())
        return timm_values(config), config["fixed_input_size"]
    from torchvision.models import get_model_weights

    steps = get_model_weights(spec.name).DEFAULT.transforms()
    crop = 224 if spec.name.startswith("vit_") else steps.crop_size[0]  # as it is built without weights
    values = {"input_shape": (3, crop, crop), "resize": max(steps.resize_size[0], crop), "crop": crop}
    values |= {"mean": steps.mean, "std": steps.std, "interpolation": steps.interpolation.value}
    return values, spec.name.startswith(("vit_", "maxvit_"))


def _filled(network: nn.Module, tensors: Weights, name: str, arch: str) -> nn.Module:
    if problems := misfits(network.state_dict(), tensors):
        fix = "Check --input-shape, or name the network's code with --arch package.module:factory."
        raise InputError(f"{name} does not fit --arch {arch}: {listed(problems, 1)}. {fix}")
    network.load_state_dict(tensors, strict=False)
    return network


def entries(saved: Any, folder: str = "", depth: int = 0) -> Iterator[SavedTensor]:
    """Yield every tensor in a checkpoint."""
    if isinstance(saved, nn.Module):
        saved = saved.state_dict()
    for key, value in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
        if isinstance(value, Tensor):
            yield SavedTensor(folder, str(key), value)
        elif depth < 5 and isinstance(value, Mapping | nn.Module | list | tuple):
            yield from entries(value, f"{folder}{key}.", depth + 1)


def choose_weights(
    found: list[SavedTensor], wanted: Mapping[str, Tensor], asked: str | None, name: str
) -> tuple[Weights, tuple[str, ...]]:
    """Return the set that fits `wanted` best, if not well, under its keys, and notes that say which."""
    # A network may have a part of its own that is called `module`.
    wrappers = _WRAPPERS - ({"module"} if any("module" in key.split(".") for key in wanted) else set())
    keys = {_bare(key, wrappers): key for key in wanted}
    flat = {_bare(entry.folder + entry.key, wrappers): entry for entry in found}
    sets = _fitting_sets(flat, keys, wanted)
    if 2 * max(map(len, sets.values()), default=0) < len(wanted):  # any likeness is by chance
        return {entry.key: entry.value for entry in found}, ()
    weights = {place: {key: flat[path].value for key, path in paths.items()} for place, paths in sets.items()}
    stale = [place for place in sets if _is_stale(place, flat)]
    place = _deployed(weights, asked and _bare(asked, wrappers), name, stale)
    used = {path for paths in sets.values() for path in paths.values()}
    folders = {flat[path].folder for path in sets[place].values()}
    rest = [path for path, entry in flat.items() if path not in used and entry.folder in folders]
    parts = {key.partition(".")[0] for key in keys}
    inside = {path: path.removeprefix(f"{place}.") for path in rest if path.startswith(place and f"{place}.")}
    # Layers that the network has no place for are kept, as they show that it is the wrong network.
    layers = {path: key for path, key in inside.items() if _is_layer(key, flat[path].value, parts)}
    notes = _notes(place, sets)
    if left_out := [flat[path].key for path in rest if path not in layers]:
        notes += (f"Left out of the checkpoint, as --arch has no place for them: {_listed(left_out)}.",)
    return weights[place] | {key: flat[path].value for path, key in layers.items()}, notes


def _bare(key: str, wrappers: set[str]) -> str:
    return ".".join(part for part in key.split(".") if part and part not in wrappers)


def _is_stale(place: str, flat: Mapping[str, SavedTensor]) -> bool:
    if _OPTIMISER_STATE.search(place) or (place == "ema_state_dict" and f"{place}.steps" in flat):
        return True  # mmengine swaps the two as it saves, so that `state_dict` holds the average
    # An average may not have begun. It keeps its counter with its weights, or one level above them.
    paths = [f"{at}.{name}".lstrip(".") for at in (place, place.rpartition(".")[0]) for name in _COUNTERS]
    return bool(_AVERAGED.search(place)) and any(not flat[path].value.any() for path in paths if path in flat)


def _fitting_sets(
    flat: Mapping[str, SavedTensor], keys: Mapping[str, str], wanted: Mapping[str, Tensor]
) -> dict[str, dict[str, str]]:
    """For each prefix that fits as well as any, the path of each wanted key."""
    sets: dict[str, dict[str, str]] = {}
    for path in flat:
        parts = path.split(".")
        for start in range(len(parts)):
            if key := keys.get(".".join(parts[start:])):
                sets.setdefault(".".join(parts[:start]), {})[key] = path
    for place, paths in list(sets.items()):
        if place.rpartition(".")[2] == "backbone":  # OpenMMLab keeps the last layer apart
            sets[place] = sets.get(place.removesuffix("backbone") + "head", {}) | paths
    fullest = max(sets.values(), key=len, default={})
    for place, paths in sets.items():
        # An average often leaves out batch norm's statistics and frozen layers, which are the model's own.
        apart = set(paths.values()).isdisjoint(fullest.values())
        if apart and _AVERAGED.search(place) and len(paths) >= len(fullest) / 3:
            sets[place] = fullest | paths

    def fit(paths: Mapping[str, str]) -> tuple[int, int]:
        pairs = [(wanted[key], flat[path].value) for key, path in paths.items() if not _DERIVED.search(key)]
        return len(pairs), sum(nn.parameter.is_lazy(own) or own.shape == given.shape for own, given in pairs)

    best = max(map(fit, sets.values()), default=None)
    return {place: paths for place, paths in sets.items() if fit(paths) == best}


def _deployed(sets: Mapping[str, Weights], asked: str | None, name: str, stale: Container[str] = ()) -> str:
    if asked:
        named = [asked] if asked in sets else [place for place in sets if f".{asked}." in f".{place}."]
        if not named:
            raise InputError(f"{name} has no --weights {asked!r}. {suggest(asked, filter(None, sets))}")
        sets = {place: sets[place] for place in named}

    def rank(place: str) -> tuple[int, int]:
        parts = place.split(".") if place else []
        if place in stale:
            return 5, 0
        if _AVERAGED.search(place) and "online" not in place:
            return 0, len(parts)
        if all(part in _USUAL for part in parts):
            return 1, _USUAL.index(parts[0]) if parts else len(_USUAL)
        if re.search("best|student", place):
            return 2, 0
        return 4 if "teacher" in place else 3, parts[0] not in _USUAL

    first, *others = sorted(sets, key=rank)
    own, rivals = sets[first], [sets[other] for other in others if rank(other) == rank(first) >= (3, 0)]
    if any(own.keys() != rival.keys() or not all(own[k].equal(rival[k]) for k in own) for rival in rivals):
        raise InputError(f"{name} holds several sets of weights: {_listed(sets)}. Choose one with --weights.")
    return first


def _is_layer(key: str, value: Tensor, parts: set[str]) -> bool:
    """As opposed to a counter, a loss's class weights or a head that only training uses."""
    part = key.partition(".")[0]
    if _DERIVED.search(key) or (part not in parts and re.search(_FOR_TRAINING, part)):
        return False
    return part in parts or value.squeeze().ndim > 1 or key.endswith(".bias")


def _notes(place: str, places: Iterable[str]) -> tuple[str, ...]:
    taken = f"The weights are the checkpoint's {_listed([place])}"
    if others := [other for other in places if other != place]:
        return (f"{taken}, not its {_listed(others)}. --weights takes another.",)
    return (f"{taken}.",) if place else ()


def _listed(keys: Iterable[str]) -> str:
    return listed((repr(key) if key else "outermost set" for key in keys), 4)
