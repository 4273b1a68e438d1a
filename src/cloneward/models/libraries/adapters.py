"""A LoRA adapter as peft saves it, merged into the weights of its base."""

import re
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from cloneward.errors import InputError
from cloneward.models.libraries.metadata import read_json
from cloneward.storage.weights import read_tensors

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
MERGE_IT = "Load it with peft, save `model.merge_and_unload()` in a new folder, and give that."

_VARIANTS = (
    r"use_(?!rslora)\w+|(?!eva_|runtime_)\w+_config|\w+_(tokens|indices|replication|parameters)"
    r"|alpha_pattern|fan_in_fan_out"
)
"""Settings under which a layer is not its base plus one scaled product."""
_KEEPS_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""The other ways to start an adapter, such as PiSSA, also change the base's weights."""
_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"

_Tensors = dict[str, Tensor]


def has_adapter(folder: Path) -> bool:
    """Return whether peft has saved an adapter in the folder, or a part of one."""
    return any((folder / name).is_file() for name in ADAPTER_FILES)


def merge_adapter(folder: Path, owner: str, base: _Tensors, renamed: Callable[[], _Tensors]) -> _Tensors:
    """Return the base's weights with the adapter in the folder merged in. Each of its tensors must fit.

    `renamed` gives the base's weights under the names that they have in the library's network.
    """

    def unmerged(cause: str) -> InputError:
        return InputError(f"{owner} holds an adapter that cloneward cannot merge: {cause}. {MERGE_IT}")

    config = read_json(folder / ADAPTER_FILES[0])
    file = next((folder / name for name in ADAPTER_FILES[1:] if (folder / name).is_file()), None)
    if file is None or not config:
        raise unmerged(f"{ADAPTER_FILES[1 if config else 0]} is missing")
    is_usual = {
        "peft_type": config.get("peft_type") == "LORA",
        "lora_alpha": isinstance(config.get("lora_alpha"), int | float),
        "init_lora_weights": config.get("init_lora_weights", True) in _KEEPS_BASE,
        **{key: not value for key, value in config.items() if re.fullmatch(_VARIANTS, key)},
    }
    if odd := [key for key in is_usual if not is_usual[key]]:
        raise unmerged(f"it sets {odd[0]} to {config.get(odd[0])}")
    tensors = {
        re.sub(r"^(base_model\.model\.)?(timm_model\.)?|\.base_layer\b", "", key): tensor
        for key, tensor in read_tensors(file).items()
    }
    # Beside its pairs of low rank, it may hold whole tensors, such as a new head's.
    targets = {key.replace(_DOWN, ".weight").replace(_UP, ".weight") for key in tensors}
    weights = dict(base if targets <= base.keys() else renamed())
    for key in sorted(targets):
        if key not in weights or tensors.get(key, weights[key]).shape != weights[key].shape:
            raise unmerged(f"the base has no place for its {key}")
        weights[key] = weight = tensors.get(key, weights[key])
        down, up = (tensors.get(key.removesuffix(".weight") + end) for end in (_DOWN, _UP))
        if down is None and up is None:
            continue
        if down is None or up is None or not _fits(down, up, weight):
            raise unmerged(f"its pair for {key} does not fit the base")
        gain = config["lora_alpha"] / max(len(down), 1) ** (0.5 if config.get("use_rslora") else 1)
        change = up.float().flatten(1) @ down.float().flatten(1)
        weights[key] = weight.float() + change.view(weight.shape) * gain
    return weights


def _fits(down: Tensor, up: Tensor, weight: Tensor) -> bool:
    if min(down.ndim, up.ndim, weight.ndim) < 2:
        return False
    return (len(up), up.shape[1:].numel(), *down.shape[1:]) == (len(weight), len(down), *weight.shape[1:])
