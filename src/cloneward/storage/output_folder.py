"""An output folder: one set of settings, one process at a time, and nothing deleted that others wrote."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from cloneward.errors import IncompleteError, InputError
from cloneward.files import locked, named_paths, set_aside, write_atomically
from cloneward.storage.migrations import FORMATS, SAME_IN_EVERY_VERSION, check_format
from cloneward.targets.endpoint.ledger import FILE_NAME as LEDGER
from cloneward.targets.endpoint.ledger import Ledger, forget_answers

MANIFEST = "cloneward.json"
VERSION = "cloneward version"
"""The setting by which resumable work names the version that began it."""
REPORTS = ("result.json", "report.html")
_PIPELINE_REPORTS = ("summary.md", "junit.xml")

_NAME = r"[a-z0-9-]*-[0-9a-f]{10}"  # as `content_name` makes them
_WORK = rf"{_NAME}\.(checkpoint|guard)|features\.sqlite(-journal)?"
_TABLES = r"tables\.(md|tex)|table-\d+\.csv|plot-\d+\.svg"
AUDIT_PRODUCTS = (*REPORTS, *_PIPELINE_REPORTS, "clones", "work")
_OF_THE_RUN = {"created", "cloneward", "notes"}
"""The keys in which two records of one finding may differ."""
R = TypeVar("R", bound=BaseModel)


def _own_files(folder: Path, products: tuple[str, ...]) -> list[Path]:
    """The files in these entries of `folder`. Each comes before the record that marks it as ours.

    An endpoint's ledger is left out, since its count outlives the work.
    """
    records = [
        path for path in _matching(folder / "work", rf"{_NAME}\.json") if "defense" in read_object(path)
    ]
    runs = read_object(folder / "result.json").get("runs")
    ids = {path.stem for path in records}
    ids |= {str(run.get("id")) for run in runs if isinstance(run, dict)} if isinstance(runs, list) else set()
    found = {
        "clones": [path for path in _matching(folder / "clones", r".*\.safetensors") if path.stem in ids],
        "work": [*_matching(folder / "work", _WORK), *records],
        "tables": _matching(folder / "tables", _TABLES),
        "audits": [path for audit in _audits(folder) for path in _own_files(audit, ("clones", "work"))],
    }
    reports = [folder / name for name in _reports_among(products) if (folder / name).is_file()]
    return [path for product in products for path in found.get(product, ())] + reports


def _reports_among(products: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in products if name.endswith((".json", ".html"))) or REPORTS


def _audits(folder: Path) -> list[Path]:
    """The output folders inside an experiment's."""
    return [audit for audit in _matching(folder / "audits", _NAME) if (audit / MANIFEST).is_file()]


def _leftovers(folder: Path) -> list[Path]:
    """What a killed process was writing."""
    parts = (folder, folder / "clones", folder / "work", folder / "tables")
    return [path for part in parts for path in _matching(part, r"\.[0-9a-f]{12}\.partial")]


def _matching(folder: Path, pattern: str) -> list[Path]:
    return [path for path in folder.glob("*") if re.fullmatch(pattern, path.name)]


def read_object(path: Path) -> dict[str, Any]:
    """The JSON object in a file, which is empty if the file is missing or damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError):
        return {}


def content_name(readable: str, content: object) -> str:
    """Return a file name that a person can recognise and that changes whenever `content` does."""
    digest = hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()
    return f"{re.sub(r'[^a-z0-9]+', '-', readable.lower())[:80].strip('-')}-{digest[:10]}"


class OutputDir:
    """The files of one command's work. `notes` say what became of an earlier version's."""

    def __init__(self, path: Path, notes: tuple[str, ...] = ()) -> None:
        self.path, self.notes = path, notes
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

    def keep_earlier(self, name: str, finding: R) -> R:
        """Set aside the record `name` and its report if they hold another finding, and add a note."""
        record, report, found = self.path / name, self.path / "report.html", finding.model_dump(mode="json")
        earlier = read_object(record)
        if not record.exists() or all(earlier.get(key) == found[key] for key in found.keys() - _OF_THE_RUN):
            return finding
        try:
            kept = [set_aside(file).name for file in (record, report) if file.exists()]
        except OSError as error:
            raise IncompleteError(
                f"Cannot move {error.filename}: {error.strerror}. Choose another --out."
            ) from error
        note = f"{self.path} held another finding, which is now in {' and '.join(kept)}."
        return finding.model_copy(update={"notes": [*found["notes"], note]})


@contextmanager
def open_output_dir(
    path: Path,
    settings: Mapping[str, Any],
    overwrite: bool = False,
    products: tuple[str, ...] = AUDIT_PRODUCTS,
    inputs: Iterable[object] = (),
) -> Iterator[OutputDir]:
    """Claim `path` for work with these settings: afresh, or to resume the same work.

    `products` are the only entries that the work writes. `overwrite` deletes from them what cloneward
    wrote, unless one of the command's `inputs` names it.
    """
    settings, spared = json.loads(json.dumps(settings, default=str)), named_paths(inputs)
    if clashes := [
        path / name for name in (MANIFEST, *_reports_among(products)) if named_paths([path / name]) & spared
    ]:
        raise InputError(f"--out would replace {clashes[0]}, which is an input. Choose another folder.")
    with locked(path / ".lock", path):
        try:
            _check_claim(path, settings, overwrite, products)
            earlier_format = read_object(path / "result.json").get("format")
            if overwrite:
                _discard(path, products, spared)
            notes = _take_over(path, settings, products)
            _withdraw([path / name for name in _PIPELINE_REPORTS if name in products], earlier_format)
            for leftover in _leftovers(path):
                leftover.unlink()
        except OSError as error:
            raise InputError(
                f"Cannot change {error.filename}: {error.strerror}. "
                "Make its folder writable, or choose another --out."
            ) from error
        write_atomically(
            path / MANIFEST, json.dumps({"format": FORMATS["output folder"], "settings": settings}, indent=2)
        )
        yield OutputDir(path, notes)


def _check_claim(path: Path, settings: dict[str, Any], overwrite: bool, products: tuple[str, ...]) -> None:
    present = [path / name for name in products if (path / name).exists()]
    if not (path / MANIFEST).exists():
        if present:
            raise InputError(
                f"{present[0]} is there already, and no {MANIFEST} marks it as ours. Choose another --out."
            )
        return
    if overwrite:
        return
    if (earlier := _read_manifest(path / MANIFEST)) is None:
        raise InputError(
            f"{path / MANIFEST} is damaged, so the work there cannot be resumed. "
            "Choose another --out, or add --overwrite to start again."
        )
    if present:
        check_format("output folder", earlier["format"], path)
    before = earlier["settings"]
    changed = [name for name in before | settings if before.get(name) != settings.get(name)]
    if VERSION in changed and VERSION in before.keys() & settings.keys():
        changed = [name for name in changed if name in SAME_IN_EVERY_VERSION]
    if changed and _own_files(path, products):
        raise InputError(
            f"{path} holds work with other settings ({', '.join(changed)}). "
            "Choose another --out, or add --overwrite to discard that work."
        )


def _withdraw(reports: list[Path], result_format: object) -> None:
    """An earlier pass must not stand for an audit that breaks off."""
    for report in filter(Path.exists, reports):
        if result_format in (None, 1):
            set_aside(report)  # no such audit wrote it
        else:
            report.unlink()


def _take_over(path: Path, settings: dict[str, Any], products: tuple[str, ...]) -> tuple[str, ...]:
    """Another version's runs cannot be resumed. Its reports, its clones and what it paid for are kept."""
    earlier = (_read_manifest(path / MANIFEST) or {"settings": settings})["settings"].get(VERSION)
    if earlier in (None, settings.get(VERSION)) or not _own_files(path, products):
        return ()
    if (path / "work" / LEDGER).exists():
        Ledger(path / "work").upgrade()
    kept = [set_aside(path / name).name for name in _reports_among(products) if (path / name).exists()]
    for file in _own_files(path, ("work",)):
        file.unlink()
    moved = f" Its results are now in {' and '.join(kept)}." if kept else ""
    return (f"cloneward {earlier} began the work in {path}, so the runs were started again.{moved}",)


def _discard(path: Path, products: tuple[str, ...], spared: set[Path]) -> None:
    ours = [file for file in _own_files(path, products) if not named_paths([file]) & spared]
    # Found out first, so that the earlier work is either whole or gone.
    if closed := [file.parent for file in ours if not os.access(file.parent, os.W_OK)]:
        raise InputError(f"{closed[0]} is read-only. Make it writable, or choose another --out.")
    if "work" in products:
        forget_answers(path / "work")
    if (path / MANIFEST).exists() and _read_manifest(path / MANIFEST) is None:
        # With no manifest to go by, files of such common names may be the user's.
        for file in (path / name for name in (*_reports_among(products), MANIFEST) if (path / name).exists()):
            set_aside(file)
    for file in ours:
        file.unlink(missing_ok=True)
    _remove_if_empty(path / name for name in ("clones", "work", "tables") if name in products)
    if "audits" in products:
        for audit in _audits(path):
            _remove_if_empty([audit / "clones", audit / "work"])
            if {entry.name for entry in audit.iterdir()} <= {MANIFEST, ".lock"}:
                shutil.rmtree(audit)


def _remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


def _read_manifest(path: Path) -> dict[str, Any] | None:
    try:
        manifest = json.loads(path.read_bytes())
        return {"format": int(manifest["format"]), "settings": dict(manifest["settings"])}
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return None
