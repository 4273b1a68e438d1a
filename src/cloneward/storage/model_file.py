"""A plain or hardened model as one file, which opens without running any code from it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import TypeAdapter
from torch import Tensor, nn

from cloneward.data.resize import WHITE_16_BIT, ResizeSpec
from cloneward.defenses import DEFENSES, Defense, Guard, Model
from cloneward.defenses.common.features import coarse_responses, reduce
from cloneward.defenses.decoy.gate import SHARES, PixelScore, is_below
from cloneward.defenses.hardened import Hardened
from cloneward.defenses.watermark import Marked, Watermark, without_mark
from cloneward.devices import CPU
from cloneward.errors import InputError, first_line
from cloneward.files import file_digest
from cloneward.loading.formats.library_models import rebuilds
from cloneward.loading.formats.onnx_snapshot import OnnxGuard, snapshot_model
from cloneward.models.backbones import BackboneSpec, Embedder, HeadClone
from cloneward.models.features import FeatureLayer
from cloneward.models.libraries.metadata import public_name
from cloneward.models.libraries.network_spec import NetworkSpec
from cloneward.models.zoo import ARCHITECTURES, Adapted, stored_network
from cloneward.options.model import ModelOptions
from cloneward.randomness import generator, seeded
from cloneward.storage.migrations import upgrade_guard_state
from cloneward.storage.weights import write_weights
from cloneward.targets.backend import Backend
from cloneward.targets.base import Answers, Target
from cloneward.targets.local import WrappedTarget, probe_images
from cloneward.targets.onnx import OnnxBackend
from cloneward.targets.oracle import top_label
from cloneward.targets.outputs import OutputSpec
from cloneward.targets.preprocessing import Preprocessing
from cloneward.targets.torch import ModuleBackend
from cloneward_runtime.resize import check_image_shape
from cloneward_runtime.shape import ImageShape
from cloneward_runtime.ties import TieBreaks

Header = dict[str, Any]
Tensors = dict[str, Tensor]

_FIRST_DECOY = (
    *("filters", "centre", "projection", "directions", "patch_biases", "rows", "columns"),
    *("sensitivities", "classifiers", "bank", "anchors", "usual_contrast"),
)
"""Its tables, in the order that the model's digest takes them in."""


def save_model(target: Target, path: str | Path, private: bool = False, **extra: object) -> None:
    """Write a model as one file, with `extra` in its header. Only its owner can read a hardened one."""
    header, tensors = pack_model(target)
    header |= {name: value for name, value in extra.items() if value}
    write_weights(Path(path), header, tensors, private=private or isinstance(target, Hardened))


def check_savable(target: Target, defense: Defense) -> None:
    """Raise now what saving would raise after the fitting."""
    if defense.name not in DEFENSES.names:
        cause = f"A file with the defense {defense.name!r} would not open, since no package registers it"
        raise InputError(f"{cause}. Add an entry point for it, or use the hardened model from Python.")
    header, _ = pack_model(target)
    if defense.needs_weights and _is_graph(header) and target.network() is not None:
        with seeded(generator(0)):
            pack_model(Hardened(target, defense, defense.build(target)))


def restore_model(header: Header, tensors: Tensors, path: Path) -> Target:
    """Build the model that a file's header and tensors describe, and see that it answers."""
    try:
        with seeded(generator(0)):  # layers draw their first weights as they are built
            target = _unpack(header, tensors)
        target.answer(probe_images(target.shape, 2), generator("probe"))  # damage shows now, not mid-audit
    except InputError as error:
        raise InputError(f"Cannot open {path}. {error}") from error
    except Exception as error:
        cause = f"{path} is damaged, or another version of cloneward wrote it: {first_line(error)}"
        raise InputError(f"{cause}. Copy or write it again.") from error
    target.name = path.name
    if isinstance(target, Hardened) and target.ties:
        target.ties = replace(target.ties, release=file_digest(path))
    return target


def pack_model(target: Target) -> tuple[Header, Tensors]:
    """Return the header and the tensors that a model's file holds."""
    header, tensors = _pack_hardened(target) if isinstance(target, Hardened) else _pack_plain(target)
    known = {
        "taps": header.get("taps", target.taps),  # a snapshot has its own
        "fit": target.resizing and target.resizing.options(),
        "white": target.resizing and target.resizing.white != WHITE_16_BIT and target.resizing.white,
        "dim": target.resizing and target.resizing.dim,
        "base": target.base,
        "threshold": target.threshold,
        "class_names": target.class_names if len(target.class_names or ()) == target.classes else None,
    }
    inner = header.get("original", {})
    return header | {key: value for key, value in known.items() if value and value != inner.get(key)}, tensors


def _pack_plain(target: Target) -> tuple[Header, Tensors]:
    if target.architecture and (network := target.network()) is not None:
        header: Header = {"kind": "network", "architecture": target.architecture}
        header |= {"shape": target.shape, "classes": target.classes}
        if isinstance(network, Adapted) and network.blueprint:
            header |= {"blueprint": network.blueprint.model_dump(mode="json"), "size": network.size}
        elif isinstance(network, HeadClone):
            header["backbones"] = list(map(asdict, network.embedder.backbones))
        elif target.architecture not in ARCHITECTURES:
            module = ModuleBackend(network, target.name).with_taps(target.taps)
            return pack_model(target.changed(architecture=None, backend=module))
        return header, network.state_dict()
    target = target.on(CPU)
    if not (isinstance(target, WrappedTarget) and isinstance(target.backend, OnnxBackend | ModuleBackend)):
        kind = "an endpoint" if target.remote else "Python code with no weights in sight"
        fix = "Give the model itself, as ONNX or as a torch module."
        raise InputError(f"{target.name} is {kind}, so it cannot be saved in a file. {fix}")
    header = {
        "kind": "adapted",
        "name": target.name,
        "shape": target.shape,
        "preprocessing": target.preprocessing.model_dump(mode="json"),
        "reading": target.output_spec.model_dump(mode="json"),
        "remark": target.remark,
        "assumed": target.assumed,
    }
    backend = target.backend
    if isinstance(backend, OnnxBackend):
        return header, {"onnx": _as_tensor(backend.graph)}
    if backend.architecture:
        return {**header, "architecture": backend.architecture}, backend.weights()
    if backend.blueprint and rebuilds(target, backend):
        return {**header, "blueprint": backend.blueprint.model_dump(mode="json")}, backend.weights()
    return pack_model(snapshot_model(target, backend))


def _pack_hardened(target: Hardened) -> tuple[Header, Tensors]:
    original, defense, guard = target.original, target.defense, without_mark(target.guard)
    inner, tensors = pack_model(original)
    settings = defense.model_dump(mode="json")
    header: Header = {"kind": "hardened", "defense": defense.name, "settings": settings, "original": inner}
    # Such a guard could only be built again from the user's code.
    if defense.needs_weights and _is_graph(inner) and (network := original.network()) is not None:
        guard = OnnxGuard.of(guard, network, original)
    state = guard.state_dict(prefix="guard.")
    if isinstance(guard, OnnxGuard):
        strength = float(guard.strength)
        header["frozen"] = {"strength": strength, "noise_size": guard.noise_size, "abstains": guard.abstains}
        state = {"guard.onnx": _as_tensor(guard.graph)}
    tensors = {f"original.{name}": tensor for name, tensor in tensors.items()} | state
    if isinstance(target.guard, Marked):
        header["watermark"] = target.guard.settings.model_dump(mode="json")
        tensors |= target.guard.mark.state_dict(prefix="watermark.")
    if target.ties:
        header["ties"] = asdict(target.ties) | {"key": target.ties.key.hex(), "release": ""}
    return header, tensors


def _unpack(header: Header, tensors: Tensors) -> Target:
    target = (_unpack_hardened if header["kind"] == "hardened" else _unpack_plain)(header, tensors)
    if "taps" in header:
        target = target.with_taps(TypeAdapter(tuple[FeatureLayer, ...]).validate_python(header["taps"]))
    if "fit" in header:
        target.resizing = ResizeSpec.of(ModelOptions.model_validate(header["fit"]), target.shape)
    if target.resizing:
        white, dim = header.get("white", target.resizing.white), header.get("dim", target.resizing.dim)
        target.resizing = replace(target.resizing, white=int(white), dim=bool(dim))
    if len(names := header.get("class_names", ())) == target.classes:
        target.class_names = tuple(map(str, names))
    target.base = public_name(header.get("base")) or target.base
    target.threshold = ModelOptions(threshold=header.get("threshold")).threshold or target.threshold
    return target


def _unpack_hardened(header: Header, tensors: Tensors) -> Hardened:
    original = _unpack(header["original"], _under("original.", tensors))
    defense = DEFENSES[header["defense"]].parse(header["settings"], owner=header["defense"])
    state = upgrade_guard_state(_under("guard.", tensors))
    if "frozen" in header:
        guard: Guard = OnnxGuard(state["onnx"].numpy().tobytes(), **header["frozen"])
    elif defense.name == "decoy" and "scaler.gain" not in state:
        guard = _FirstDecoyGuard(defense, original, state)
    else:
        guard = defense.restore(original, state)
    if "watermark" in header:
        settings = Watermark.parse(header["watermark"], owner="watermark")
        mark = settings.build(original)
        mark.load_state_dict(_under("watermark.", tensors))
        guard = Marked(defense, guard, settings, mark)
    hardened = Hardened(original, defense, guard)
    if ties := header.get("ties"):
        hardened.ties = TypeAdapter(TieBreaks).validate_python(ties | {"key": bytes.fromhex(ties["key"])})
    return hardened


def _unpack_plain(header: Header, tensors: Tensors) -> Target:
    shape = ImageShape(*header["shape"])
    check_image_shape(shape, "The model in it")
    if header["kind"] == "network":
        network = _network(header, shape, header["classes"], tensors)
        return WrappedTarget.of_network(network, header["architecture"], shape, header["classes"])
    steps, spec = Preprocessing.model_validate(header["preprocessing"]), OutputSpec(**header["reading"])
    name = header["name"]
    if "architecture" in header:
        network = _network(header, steps.shape, 1 if spec.single else spec.classes, tensors)
        backend: Backend = ModuleBackend.from_zoo(network, name, header["architecture"], steps.shape)
    elif "blueprint" in header:
        blueprint = NetworkSpec.model_validate(header["blueprint"])
        backend = ModuleBackend(blueprint.filled(tensors, "It"), name).changed(blueprint=blueprint)
    else:
        backend = OnnxBackend(tensors["onnx"].numpy().tobytes(), name)
    return WrappedTarget(backend, steps, spec, shape, header["remark"], bool(header["assumed"]))


def _network(header: Header, shape: ImageShape, classes: int, tensors: Tensors) -> nn.Module:
    if "backbones" in header:
        backbones = TypeAdapter(tuple[BackboneSpec, ...]).validate_python(header["backbones"])
        network: nn.Module = HeadClone(Embedder(backbones), classes)
    else:
        network = stored_network(header, shape, classes)
    network.load_state_dict(tensors)
    return network


def _is_graph(header: Header) -> bool:
    """Whether the model is stored as ONNX, so that its torch network cannot be built again."""
    return not header.keys() & {"architecture", "blueprint"}


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


class _FirstDecoyGuard(Guard):
    """The first release's decoy answers as it did then, with a gate on the pixels alone. Nothing fits one."""

    def __init__(self, defense: Any, model: Target, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.shape, self.mode, self.abstains = model.shape, defense.mode, defense.mode == "abstain"
        self.labels_only = not model.gives_probabilities
        self.gate = PixelScore(model.shape, model.classes)
        self.gate.register_buffer("thresholds", torch.zeros(SHARES + 1))
        self.decoys = nn.Module()
        for name in _FIRST_DECOY:
            self.decoys.register_buffer(name, state[f"decoys.{name}"])
        self.load_state_dict(state)

    def respond(self, model: Model, images: Tensor, noise: Tensor, clients: Sequence[str] = ()) -> Answers:
        truth, reduced = model(images), reduce(images, self.shape)
        rejected = is_below(self.gate.score(reduced), self.gate.get_buffer("thresholds"), self.strength)
        if self.mode == "count":
            instead = truth
        elif self.mode == "abstain":
            instead = torch.full_like(truth, 1 / truth.shape[1])
        else:
            decoys = _decoys(self.decoys, images, reduced)
            instead = top_label(decoys) if self.labels_only else decoys
        return Answers(torch.where(rejected[:, None], instead, truth), rejected, true_replies=truth)


def _decoys(tables: Any, images: Tensor, reduced: Tensor) -> Tensor:
    """A short code of the image picks a patch, whose classifier blends 16 rows of a bank of logits."""
    fine = ((tables.rows @ images.flatten(1, 2)) * tables.columns).sum(2)
    contrast = (reduced - reduced.mean((1, 2, 3), keepdim=True)).abs().mean((1, 2, 3))[:, None] + 1e-3
    contrast = (contrast / tables.usual_contrast).clamp(0.1, 2.0)
    code = F.normalize((coarse_responses(reduced, tables.filters) - tables.centre) @ tables.projection)
    patch = (code @ tables.directions + tables.patch_biases).argmax(1)
    to_fine, to_contrast = tables.sensitivities[patch].split(1, 1)
    votes = (tables.classifiers[patch] * (code + to_fine * fine)[:, None]).sum(2)
    weights = (3 * votes).softmax(1) + 1.5 * (votes - votes.mean(1, keepdim=True)) / 16
    logits = (weights[:, :, None] * tables.bank[tables.anchors[patch]]).sum(1) * contrast**to_contrast
    return logits.softmax(1)
