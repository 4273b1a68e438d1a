"""The number of each stored format, and the upgrade of older files as they are read.

It imports no torch at the start, since a result opens without it.
"""

import json
import re
import sqlite3
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from cloneward.errors import InputError
from cloneward_runtime.shape import ImageShape

FORMATS = {
    "model file": 6,
    "result": 2,
    "verification": 1,
    "scan": 2,
    "experiment result": 1,
    "checkpoint": 1,
    "output folder": 1,
    "ledger": 1,
    "clients": 1,
}
"""The server's state has its number and its upgrade in the runtime, which must open it alone."""
EARLIER_RUN = ""
"""In a ledger, the run of the answers that an earlier version paid for. Any run may use them."""
SAME_IN_EVERY_VERSION = ("data", "seed", "budget", "answers")
"""The settings by which another version's output folder is known to be that of the same command."""

_ABOUT_PRIORS = {"backbones-missing", "no-pretrained-thief"}
_RENAMED_TENSORS = {
    "liar": "misinformer",
    "perturber": "generator",
    "chooser": "router",
    "decoys.habits": "decoys.sensitivities",
    "decoys.head_starts": "decoys.patch_biases",
}
_ONCE_NUMBERED = {
    "4.branch.5.weight": "densenet121",
    "1.branch.1.0.weight": "mobilenetv2",
    "1.branches.0.0.weight": "googlenet",
}
"""By a key that only their old form has. Its layers were numbered in the order that they still have."""


def check_format(kind: str, found: object, path: Path | str) -> None:
    """Refuse a file of this kind whose format number is higher than this version knows."""
    if isinstance(found, int) and found > FORMATS[kind]:
        cause = f"{path} is in {kind} format {found}, and this version reads up to {FORMATS[kind]}"
        raise InputError(f"{cause}. Upgrade cloneward to read it.")


def read_json(kind: str, path: Path) -> Any:
    """Return the content of a JSON file of this kind, unless a newer version wrote it."""
    stored = json.loads(path.read_bytes())
    check_format(kind, stored.get("format") if isinstance(stored, dict) else None, path)
    return stored


def upgrade_result(stored: Any) -> Any:
    """Give the first release's result each run's `prior`, and the check that no thief had public weights."""
    with suppress(AttributeError, LookupError, TypeError):  # damage, which validation will name
        for run in stored["runs"]:
            if any(note.startswith(f"The clone starts from {run['clone']},") for note in stored["notes"]):
                run.setdefault("prior", "pretrained")
        is_scratch = {run.get("prior", "scratch") for run in stored["runs"]} == {"scratch"}
        checks = {check["id"] for check in stored["checks"]}
        if is_scratch and ImageShape(*stored["model"]["shape"]).is_photo and not checks & _ABOUT_PRIORS:
            message = "Every clone was trained from scratch, where a real thief starts from public weights."
            stored["checks"].append({"id": "no-pretrained-thief", "message": message})
    return stored


def upgrade_model_file(header: dict[str, Any], tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Bring a model file's header to the present format, and return its tensors under their present names."""
    names = renamed_network_keys(tensors) if header["format"] < 5 else {}
    prefix = "original." if "original" in header else ""
    part: Any = header
    while isinstance(part, dict):
        if "remark" in part:
            part.setdefault("assumed", str(part["remark"]).startswith("assumed"))
        for tap in part.get("taps", ()) if names else ():
            key = f"{prefix}{tap[0]}.weight"
            tap[0] = names.get(key, key).removeprefix(prefix).removesuffix(".weight")
        part = part.get("original")
    return {names.get(key, key): tensor for key, tensor in tensors.items()}


def renamed_network_keys(keys: Iterable[str]) -> dict[str, str]:
    """Return the present name of each key that belongs to a network of release 0.1.0, under any prefix."""
    keys, layers = set(keys), dict[str, str]()
    for sign, architecture in _ONCE_NUMBERED.items():
        for prefix in (key.removesuffix(sign) for key in keys if f".{key}".endswith(f".{sign}")):
            from cloneward.models.zoo import build_network
            from cloneward.randomness import generator

            present = build_network(architecture, ImageShape(3, 32, 32), 2, generator(0)).state_dict()
            names = [key.removesuffix("weight") for key in present if key.endswith(".weight")]
            numbered = re.compile(rf"{re.escape(prefix)}\d+(\.(\d+|branch|branches))*\.weight")
            old = [key.removesuffix("weight") for key in filter(numbered.fullmatch, keys)]
            old.sort(key=lambda layer: [int(number) for number in re.findall(r"\d+", layer)])
            layers |= {layer: prefix + name for layer, name in zip(old, names, strict=False)}
    for prefix in (key.removesuffix("mean") for key in keys if f".{key}".endswith(".mean")):
        if f"{prefix}resnet.conv1.weight" in keys:
            old = [key.removesuffix("weight") for key in keys if key.startswith(f"{prefix}resnet.")]
            layers |= {layer: layer.replace(f"{prefix}resnet.", f"{prefix}network.", 1) for layer in old}
    split = ((key[: key.rfind(".") + 1], key) for key in keys)
    return {key: layers[layer] + key.removeprefix(layer) for layer, key in split if layer in layers}


def upgrade_guard_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Give a guard's stored tensors the names that its attributes have now."""
    old = re.compile(rf"^({'|'.join(map(re.escape, _RENAMED_TENSORS))})\b")
    return {old.sub(lambda name: _RENAMED_TENSORS[name[0]], key): value for key, value in state.items()}


def upgrade_ledger(database: sqlite3.Connection) -> None:
    """Free the answers that attacks paid for from their runs' ids, which differ between versions."""
    ends_in_digest = "*-" + "[0-9a-f]" * 10
    database.execute("UPDATE OR REPLACE answers SET run = ? WHERE run GLOB ?", (EARLIER_RUN, ends_in_digest))
