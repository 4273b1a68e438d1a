"""An output folder: one set of settings, one process at a time, and nothing deleted that others wrote."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from pydantic import BaseModel, RootModel, ValidationError

from cloneward.errors import IncompleteError, InputError
from cloneward.files import locked, named_paths, set_aside, write_atomically
from cloneward.storage.migrations import FORMATS, SAME_IN_EVERY_VERSION, check_format
from cloneward.targets.endpoint.ledger import FILE_NAME as LEDGER
from cloneward.targets.endpoint.ledger import Ledger, forget_answers

_MANIFEST = "cloneward.json"
_VERSION = "cloneward version"
"""The setting by which resumable work names the version that began it."""
_PIPELINE_REPORTS = ("summary.md", "junit.xml")
AUDIT_PRODUCTS = ("result.json", "report.html", *_PIPELINE_REPORTS, "clones", "work")
_FOLDERS = ("clones", "work", "tables")

_NAME = r"[a-z0-9-]*-[0-9a-f]{10}"  # as `content_name` makes them
_RECORD = rf"{_NAME}\.json"
_WORK = rf"{_NAME}\.(checkpoint|guard)|features\.sqlite(-journal)?"
_TABLES = r"tables\.(md|tex)|table-\d+\.csv|plot-\d+\.svg"
_LEFTOVER = r"\.[0-9a-f]{12}\.partial"  # what a killed process was writing
_OF_THE_RUN = {"created", "cloneward", "notes"}
"""The keys in which two records of one finding may differ."""
_ELSEWHERE = "Choose another --out"
R = TypeVar("R", bound=BaseModel)


class _Manifest(BaseModel):
    format: int
    settings: dict[str, Any]


def content_name(readable: str, content: object) -> str:
    """Return a file name that a person can recognise and that changes whenever `content` does."""
    digest = hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()
    return f"{re.sub(r'[^a-z0-9]+', '-', readable.lower())[:80].strip('-')}-{digest[:10]}"


class OutputDir:
    """The files of one command's work. `products` are the only entries that it writes."""

    def __init__(self, path: Path, products: tuple[str, ...] = AUDIT_PRODUCTS, is_temporary: bool = False):
        self.path, self.work, self.is_temporary = path, path / "work", is_temporary
        self.notes: list[str] = []
        """What became of an earlier version's work."""
        self._products = products
        self.reports = [path / name for name in products if name.endswith((".json", ".html"))]

    def clone_file(self, run_id: str) -> Path:
        return self.path / "clones" / f"{run_id}.safetensors"

    def checkpoint(self, name: str) -> Path:
        return self.work / f"{name}.checkpoint"

    def load(self, name: str, kind: type[R]) -> R | None:
        """A finished piece of work. One that is missing or damaged is simply done again."""
        return _read(self.work / f"{name}.json", kind)

    def save(self, name: str, record: BaseModel) -> None:
        write_atomically(self.work / f"{name}.json", record.model_dump_json())
        self.checkpoint(name).unlink(missing_ok=True)

    def keep_earlier(self, name: str, finding: R) -> R:
        """Set aside the record `name` and its report if they hold another finding, and add a note."""
        record, report, found = self.path / name, self.path / "report.html", finding.model_dump(mode="json")
        earlier = _read_object(record)
        if not record.exists() or all(earlier.get(key) == found[key] for key in found.keys() - _OF_THE_RUN):
            return finding
        try:
            note = f"{self.path} held another finding, which is now in {_set_aside([record, report])}."
        except OSError as error:
            raise IncompleteError(f"Cannot move {error.filename}: {error.strerror}. {_ELSEWHERE}.") from error
        return finding.model_copy(update={"notes": [*found["notes"], note]})

    def claim(self, settings: dict[str, Any], overwrite: bool, spared: set[Path]) -> None:
        """Make the folder ready for work with these settings. No file in `spared` is deleted."""
        path, manifest = self.path, self.path / _MANIFEST
        earlier, present = _read(manifest, _Manifest), [n for n in self._products if (path / n).exists()]
        if present and not manifest.exists():
            cause = f"{path / present[0]} is there already, and no {_MANIFEST} marks it as ours"
            raise InputError(f"{cause}. {_ELSEWHERE}.")
        is_damaged = manifest.exists() and earlier is None
        result_format = _read_object(path / "result.json").get("format")
        if overwrite:
            self._discard(spared, is_damaged)
        elif is_damaged:
            raise InputError(f"{manifest} is damaged. {_ELSEWHERE}, or add --overwrite to start again.")
        elif earlier and present:
            check_format("output folder", earlier.format, path)
            self._take_over(earlier.settings, settings)
        # An earlier pass must not stand for an audit that breaks off.
        for report in (path / name for name in present if name in _PIPELINE_REPORTS):
            if result_format in (None, 1):
                set_aside(report)  # no such audit wrote it
            else:
                report.unlink()
        for leftover in (file for name in (".", *_FOLDERS) for file in _matching(path / name, _LEFTOVER)):
            leftover.unlink()
        content = {"format": FORMATS["output folder"], "settings": settings}
        write_atomically(manifest, json.dumps(content, indent=2))

    def _take_over(self, before: dict[str, Any], settings: dict[str, Any]) -> None:
        """Another version's runs cannot be resumed. Its reports, its clones and what it paid for are kept."""
        changed = [name for name in before | settings if before.get(name) != settings.get(name)]
        if not changed or not self._own_files():
            return
        is_older = _VERSION in changed and _VERSION in before.keys() & settings.keys()
        if changed := [name for name in changed if name in SAME_IN_EVERY_VERSION or not is_older]:
            fix = f"{_ELSEWHERE}, or add --overwrite to discard that work."
            raise InputError(f"{self.path} holds work with other settings ({', '.join(changed)}). {fix}")
        if (self.work / LEDGER).exists():
            Ledger(self.work).upgrade()
        moved = f" Its results are now in {kept}." if (kept := _set_aside(self.reports)) else ""
        for file in OutputDir(self.path, ("work",))._own_files():
            file.unlink()
        began = f"cloneward {before[_VERSION]} began the work in {self.path}"
        self.notes.append(f"{began}, so the runs were started again.{moved}")

    def _discard(self, spared: set[Path], is_damaged: bool) -> None:
        ours = [file for file in self._own_files() if not named_paths([file]) & spared]
        # Found out first, so that the earlier work is either whole or gone.
        if closed := [file.parent for file in ours if not os.access(file.parent, os.W_OK)]:
            raise InputError(f"{closed[0]} is read-only. Make it writable, or choose another --out.")
        if "work" in self._products:
            forget_answers(self.work)
        if is_damaged:  # with no manifest to go by, files of such common names may be the user's
            _set_aside([*self.reports, self.path / _MANIFEST])
        for file in ours:
            file.unlink(missing_ok=True)
        for folder in (self, *self._audits()):
            for name in set(_FOLDERS).intersection(folder._products):
                with suppress(OSError):  # unless it is empty
                    (folder.path / name).rmdir()
            if folder is not self and {entry.name for entry in folder.path.iterdir()} <= {_MANIFEST, ".lock"}:
                shutil.rmtree(folder.path)

    def _own_files(self) -> list[Path]:
        """Each comes before the record that marks it as ours. A ledger is left out, to keep its count."""
        records = [file for file in _matching(self.work, _RECORD) if "defense" in _read_object(file)]
        ids = {file.stem for file in records}
        with suppress(LookupError, TypeError):
            ids |= {run["id"] for run in _read_object(self.path / "result.json")["runs"]}
        found = {
            "clones": [file for file in self.path.glob("clones/*.safetensors") if file.stem in ids],
            "work": [*_matching(self.work, _WORK), *records],
            "tables": _matching(self.path / "tables", _TABLES),
            "audits": [file for audit in self._audits() for file in audit._own_files()],
        }
        files = [file for name in self._products for file in found.get(name, ())]
        return files + [report for report in self.reports if report.is_file()]

    def _audits(self) -> list["OutputDir"]:
        """The output folders inside an experiment's."""
        inside = _matching(self.path / "audits", _NAME) if "audits" in self._products else []
        return [OutputDir(path) for path in inside if (path / _MANIFEST).is_file()]


@contextmanager
def open_output_dir(
    out: str | Path | None,
    settings: Mapping[str, Any],
    overwrite: bool = False,
    products: tuple[str, ...] = AUDIT_PRODUCTS,
    inputs: Iterable[object] = (),
) -> Iterator[OutputDir]:
    """Claim `out`, or else a temporary folder, for work with these settings: afresh, or to resume it.

    `overwrite` deletes what cloneward wrote there, unless one of the command's `inputs` names it.
    """
    if out is None:
        with TemporaryDirectory(prefix="cloneward-") as scratch:
            yield OutputDir(Path(scratch), is_temporary=True)
        return
    folder, spared = OutputDir(Path(out), products), named_paths(inputs)
    for file in (folder.path / _MANIFEST, *folder.reports):
        if named_paths([file]) & spared:
            raise InputError(f"--out would replace {file}, which is an input. Choose another folder.")
    with locked(folder.path / ".lock", folder.path):
        try:
            folder.claim(json.loads(json.dumps(settings, default=str)), overwrite, spared)
        except OSError as error:
            fix = "Make its folder writable, or choose another --out"
            raise InputError(f"Cannot change {error.filename}: {error.strerror}. {fix}.") from error
        yield folder


def _matching(folder: Path, pattern: str) -> list[Path]:
    return [path for path in folder.glob("*") if re.fullmatch(pattern, path.name)]


def _set_aside(files: Iterable[Path]) -> str:
    return " and ".join(set_aside(file).name for file in files if file.exists())


def _read(path: Path, kind: type[R]) -> R | None:
    with suppress(OSError, ValidationError):
        return kind.model_validate_json(path.read_bytes())
    return None


def _read_object(path: Path) -> dict[str, Any]:
    """The JSON object in a file, which is empty if the file is missing or damaged."""
    return stored.root if (stored := _read(path, RootModel[dict[str, Any]])) else {}
