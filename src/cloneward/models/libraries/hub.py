"""From a model's name to the folder with its files, in Hugging Face's cache or from its hub."""

import fnmatch
import os
import re
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from cloneward.errors import InputError, first_line
from cloneward.models.libraries import quiet
from cloneward.models.libraries.metadata import CARD, CONFIG, PROCESSORS, REPOSITORY, read_json
from cloneward.models.libraries.network_spec import closest, names_network, needs_remote_code

HUB_PREFIX = "hf:"
TIMM_PREFIX = "timm:"
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
MERGE_IT = "Load it with peft, save `model.merge_and_unload()` in a new folder, and give that."

_PATIENCE = 5
"""Seconds to wait for the hub's first answer."""
_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "pytorch_model.bin", "pytorch_model-*-of-*.bin")
"""The first that is there is taken. Shards are found by their names, since an index could point anywhere."""
_BESIDE_WEIGHTS = (CONFIG, *PROCESSORS, CARD, *ADAPTER_FILES)
_IN_TIMM = {
    "mobilenet_v2": "mobilenetv2_100",
    "mobilenet_v3_large": "mobilenetv3_large_100",
    "mobilenet_v3_small": "mobilenetv3_small_100",
    "efficientnet_v2_s": "tf_efficientnetv2_s",
    "swin_t": "swin_tiny_patch4_window7_224",
    "swin_s": "swin_small_patch4_window7_224",
    "swin_b": "swin_base_patch4_window7_224",
    "vit_b_16": "vit_base_patch16_224",
    "vit_b_32": "vit_base_patch32_224",
    "vit_l_16": "vit_large_patch16_224",
}
"""torchvision's networks that timm has under another name."""


class UnknownModelError(InputError):
    """The hub was reached, and has no such model for this user."""


def full_name(name: str) -> str:
    """Return `hf:ORG/NAME` for each way of naming a repository, and a folder's name as it is."""
    if os.path.exists(name):  # noqa: PTH110 - Path.exists raises on a long name
        return name
    if not name.startswith(TIMM_PREFIX):
        return HUB_PREFIX + name if re.fullmatch(rf"{REPOSITORY}(@.+)?", name) else name
    name = name.removeprefix(TIMM_PREFIX)
    if repository := timm_config(name).get("hf_hub_id"):
        return HUB_PREFIX + repository
    from timm import list_pretrained

    raise InputError(f"timm has no pretrained weights called {name!r}. {closest(name, list_pretrained())}")


def timm_config(name: str) -> dict[str, Any]:
    """Return timm's `pretrained_cfg` for `resnet18` or `resnet18.a1_in1k`, which is empty if it has none."""
    with quiet("timm"), suppress(RuntimeError):  # an unknown tag
        from timm.models import get_pretrained_cfg

        if config := get_pretrained_cfg(name):
            return vars(config)
    return {}


def timm_base(name: str) -> str | None:
    """Return `timm:NAME` if timm has weights for this network of its own or of torchvision's."""
    names = (_IN_TIMM.get(name, name), name.partition(".")[0])
    return next((TIMM_PREFIX + name for name in names if timm_config(name).get("hf_hub_id")), None)


def locate(name: str, notes: list[str] | None = None, newest: bool = False) -> Path:
    """Return the folder with a model's configs and weights.

    What is in the cache costs no request, unless `newest` is set or the name has a branch or a tag.
    """
    name = full_name(name)
    if os.path.isdir(path := os.path.expanduser(name)):  # noqa: PTH111, PTH112 - Path's raise on odd names
        return Path(path)
    if not re.fullmatch(rf"{HUB_PREFIX}({REPOSITORY}|\w[\w.-]*)(@.*)?", name) or ".." in name:
        raise InputError(
            f"{name} is neither a folder nor the name of a repository. "
            "Give a model's folder, hf:ORG/NAME, hf:ORG/NAME@REVISION or timm:NAME."
        )
    repository, _, revision = name.removeprefix(HUB_PREFIX).partition("@")
    cached = cached_folder(repository, revision)
    cached = cached if cached and weight_files(cached) else None
    if cached and (revision == cached.name or not (newest or revision)):
        # Another program may have fetched the weights and left the processor's config. timm has none.
        proofs = (*(cached / file for file in PROCESSORS), _receipt(cached))
        if any(map(Path.exists, proofs)) or "architecture" in read_json(cached / CONFIG):
            return cached
        revision = cached.name
    try:
        with quiet("huggingface_hub"):
            return _download(repository, revision)
    except InputError:
        raise
    except Exception as error:  # the client's own errors, and its HTTP library's
        if not cached:
            raise _not_downloaded(repository, error) from error
    if revision != cached.name and notes is not None:
        notes.append(
            f"Hugging Face did not say which commit of {repository} is the newest, so this is the one "
            f"in the cache, {cached.name[:7]}."
        )
    return cached


def cached_folder(repository: str, revision: str = "") -> Path | None:
    """Return the repository's folder in the cache, if its config is there."""
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(repository, CONFIG, revision=revision or None)
    except ValueError:  # not a name that the hub allows, which the download will say
        return None
    return Path(config).parent if isinstance(config, str) else None


def weight_files(folder: Path) -> list[Path]:
    """Return the files with a model's weights, or none unless all of them are there."""
    for pattern in _WEIGHTS:
        files = sorted(filter(Path.is_file, folder.glob(pattern)))
        counts = {(file.stem.partition("-of-")[2] or "1").lstrip("0") for file in files}
        if counts == {str(len(files))}:
            return files
    return []


def has_adapter(folder: Path) -> bool:
    """Return whether peft has saved an adapter in the folder, or a part of one."""
    return any((folder / name).is_file() for name in ADAPTER_FILES)


def read_config(folder: Path, name: str, has_weights: bool) -> dict[str, Any]:
    """Return the config of a model that timm or transformers can build, or raise with what is missing."""
    config = read_json(folder / CONFIG)
    if not (names_network(config) and has_weights):
        if has_adapter(folder):
            raise InputError(f"{name} holds an adapter, without the weights of its base. {MERGE_IT}")
        _refuse_checkpoints(folder, name)
        lack = "lacks model.safetensors, or a part of it" if names_network(config) else f"has no {CONFIG}"
        raise InputError(f"{name} {lack}. Give a whole folder of transformers or timm, or the model's file.")
    if needs_remote_code(config):
        raise InputError(
            f"{name} needs code from its repository, which cloneward never runs. "
            "Export it to ONNX, or load it yourself and pass it from Python."
        )
    return config


def _refuse_checkpoints(folder: Path, name: str) -> None:
    """A trainer's output holds several models, and only their owner knows which one is deployed."""
    if steps := [path for path in folder.glob("checkpoint-*") if path.name.partition("-")[2].isdecimal()]:
        last = max(steps, key=lambda path: int(path.name.partition("-")[2]))
        state = read_json(last / "trainer_state.json")
        best = folder / PureWindowsPath(str(state.get("best_model_checkpoint"))).name  # with either slash
        which = f"its best is {best}" if best in steps else f"its last is {last}"
        raise InputError(f"{name} holds a trainer's checkpoints. Give the one that you deploy: {which}.")


def _receipt(folder: Path) -> Path:
    """Marks a revision of which everything has been fetched, however little that was."""
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "cloneward", "fetched", folder.name)


def _download(repository: str, revision: str) -> Path:
    from huggingface_hub import model_info, snapshot_download

    # Unlike a download, this is not retried for minutes when there is no network.
    listing = model_info(repository, revision=revision or None, timeout=_PATIENCE)
    files = [file.rfilename for file in listing.siblings or ()]
    weights = [pattern for pattern in _WEIGHTS if fnmatch.filter(files, pattern)]
    folder = Path(snapshot_download(repository, revision=revision or None, allow_patterns=[*_BESIDE_WEIGHTS]))
    read_config(folder, HUB_PREFIX + repository, bool(weights))  # before the long download
    # By its commit, so that a push cannot come between the config and the weights.
    snapshot_download(repository, revision=folder.name, allow_patterns=weights[:1])
    with suppress(OSError):
        _receipt(folder).mkdir(parents=True, exist_ok=True)
    return folder


def _not_downloaded(repository: str, error: Exception) -> InputError:
    from huggingface_hub.errors import HFValidationError

    start, end = f"Cannot download {repository} from Hugging Face:", "or give the model's folder."
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404) or isinstance(error, HFValidationError):
        fix = "Check the name, log in with `hf auth login`"
        return UnknownModelError(f"{start} it has no such model or revision that you may read. {fix}, {end}")
    return InputError(f"{start} {first_line(error).rstrip('.')}. Check the connection, {end}")
