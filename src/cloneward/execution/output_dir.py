"""An output folder: one set of settings, one process at a time, and every finished piece kept."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from cloneward.errors import IncompleteError, InputError
from cloneward.files import write_atomically

FORMAT = 1
MANIFEST = "cloneward.json"
AUDIT_PRODUCTS = ("result.json", "report.html", "clones", "work")

R = TypeVar("R", bound=BaseModel)


def content_name(readable: str, content: object) -> str:
    """A file name that a person can recognise and that changes whenever `content` does."""
    digest = hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()
    return f"{re.sub(r'[^a-z0-9]+', '-', readable.lower())[:80].strip('-')}-{digest[:10]}"


class OutputDir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.work = path / "work"

    def clone_file(self, run_id: str) -> Path:
        return self.path / "clones" / f"{run_id}.safetensors"

    def checkpoint(self, name: str) -> Path:
        return self.work / f"{name}.checkpoint"

    def load(self, name: str, kind: type[R]) -> R | None:
        """A finished piece of work. One that is missing or damaged is simply done again."""
        try:
            return kind.model_validate_json((self.work / f"{name}.json").read_bytes())
        except (OSError, ValidationError):
            return None

    def save(self, name: str, record: BaseModel) -> None:
        write_atomically(self.work / f"{name}.json", record.model_dump_json())
        self.checkpoint(name).unlink(missing_ok=True)


@contextmanager
def open_output_dir(
    path: Path, settings: Mapping[str, Any], overwrite: bool = False, products: Sequence[str] = AUDIT_PRODUCTS
) -> Iterator[OutputDir]:
    """Claim `path` for work with these settings: afresh, or to resume the same work.

    `products` are the only entries that the work writes, and that `overwrite` deletes.
    """
    settings = json.loads(json.dumps(settings, default=str))
    lock = FileLock(path / ".lock", timeout=0)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"{path} is in use by another cloneward. Wait for it, or choose another --out."
        ) from None
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot use {path} as a folder: {error.strerror}. Choose another --out.") from error
    except OSError as error:
        raise IncompleteError(f"Cannot write in {path}: {error.strerror}. Choose another --out.") from error
    try:
        _claim(path, settings, overwrite, products)
        yield OutputDir(path)
    finally:
        lock.release()


def _claim(path: Path, settings: dict[str, Any], overwrite: bool, products: Sequence[str]) -> None:
    earlier = _read_manifest(path / MANIFEST)
    present = [path / name for name in products if (path / name).exists()]
    if earlier is None and present:
        raise InputError(
            f"{present[0]} is there already, and no {MANIFEST} marks it as ours. Choose another --out."
        )
    if overwrite:
        for product in present:
            shutil.rmtree(product) if product.is_dir() else product.unlink()
    elif earlier is not None and present:
        if earlier["format"] > FORMAT:
            raise InputError(f"A newer cloneward wrote {path}. Upgrade, or choose another --out.")
        before = earlier["settings"]
        if changed := [name for name in before | settings if before.get(name) != settings.get(name)]:
            raise InputError(
                f"{path} holds work with other settings ({', '.join(changed)}). "
                "Choose another --out, or add --overwrite to discard that work."
            )
    for ours in (path, path / "clones", path / "work"):
        for leftover in ours.glob(".*.partial"):
            leftover.unlink()
    write_atomically(path / MANIFEST, json.dumps({"format": FORMAT, "settings": settings}, indent=2))


def _read_manifest(path: Path) -> dict[str, Any] | None:
    try:
        manifest = json.loads(path.read_bytes())
        return {"format": int(manifest["format"]), "settings": dict(manifest["settings"])}
    except (OSError, ValueError, KeyError, TypeError):
        return None
