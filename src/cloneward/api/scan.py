"""`cloneward.scan`."""

import os
import re
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Unpack

from cloneward.api.keywords import Kwargs, entry_point
from cloneward.api.ship import load_local
from cloneward.api.types import ScanKwargs
from cloneward.data.images import batch_size_for
from cloneward.data.readers.filesystem import File, folder_tree, has_image_suffix, wrap_io_errors
from cloneward.data.resize import decode_images
from cloneward.devices import choose_device
from cloneward.errors import InputError, counted
from cloneward.exporting.export import is_for_runtime
from cloneward.loading.load import ModelSource
from cloneward.monitoring.hardened import monitor_of
from cloneward.monitoring.record import ScannedClient, ScanResult
from cloneward.options.commands import ScanOptions
from cloneward.progress import ProgressCallback, silent, within
from cloneward.reporting.page import write_report
from cloneward.reporting.scan import render_scan
from cloneward.storage.output_folder import open_output_dir
from cloneward.targets.base import Target
from cloneward_runtime.monitor import NO_MONITOR, NO_SKETCHES, Monitor
from cloneward_runtime.resize import join_pixels
from cloneward_runtime.watch import Watch

_NOT_LOGGED = {".git", ".ipynb_checkpoints", "__MACOSX", ".DS_Store", "Thumbs.db", "desktop.ini", "@eaDir"}
"""What other programs leave in a folder. Any other name may be a caller's choice, even with a dot first."""


@entry_point
def scan(
    hardened: ModelSource,
    data: str | Path,
    out: str | Path | None = None,
    *,
    progress: ProgressCallback = silent,
    **options: Unpack[ScanKwargs],
) -> ScanResult:
    """Run the server's monitor over logged requests.

    Args:
        hardened: A model that was hardened with decoy, in any mode.
        data: A folder of image files for each client, which are read in the order of their names.
        out: The folder for scan.json and the report.
        progress: As for `audit`.
        **options: The scan options of docs/reference.md.

    Example:
        clients = cloneward.scan("hardened.safetensors", "logs/", "scan/").clients
    """
    settings = Kwargs(options, ScanOptions)[ScanOptions]
    target = load_local(hardened)
    if is_for_runtime(target):
        raise InputError(f"{target.name} is an export. Give scan the file that harden wrote.")
    if (monitor := monitor_of(target)) is None:
        raise InputError(NO_MONITOR.format(target.name))
    notes = [] if monitor.notices_variations else [NO_SKETCHES.format(target.name)]
    logged, asked = _by_client(Path(data).expanduser(), notes), target.on(choose_device(settings.device))
    total, done = sum(map(len, logged.values())), 0
    identity, products = {"scanned with": target.digest()}, ("scan.json", "report.html")
    with open_output_dir(out, identity, settings.overwrite, products, [hardened, data]) as folder:
        shared, clients = Watch(monitor.gate), []
        for name, files in logged.items():
            part = within(progress, done / total, (done := done + len(files)) / total)
            clients.append(_scan_client(name, files, asked, monitor, shared, part))
        if not any(client.images for client in clients):
            raise InputError(f"No file in {data} can be read as an image. Give the images as files.")
        if unreadable := sum(client.unreadable for client in clients):
            notes.append(f"Left out {counted(unreadable, 'file')} that cannot be read as an image.")
        scanned = ScanResult(
            clients=sorted(clients, key=lambda client: not client.alarm),
            pooled_alarm=shared.alarm.evidence if shared.alarm else None,
            honest_foreign=monitor.allowances["stray"].share,
            model=target.name,
            data=Path(data).name,
            notes=notes,
            cloneward=version("cloneward"),
            created=datetime.now(UTC).isoformat(timespec="seconds"),
        )
        scanned = folder.keep_earlier("scan.json", scanned)
        write_report(folder.path / "scan.json", scanned, render_scan)
        return scanned


def _by_client(folder: Path, notes: list[str]) -> dict[str, list[File]]:
    """Logged bodies often have no suffix, so every file is tried. In a name, 9 comes before 10."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give one that has a folder of images for each client.")
    with wrap_io_errors(str(folder)):
        entries = sorted(folder.iterdir())
    logged = {}
    for entry in entries:
        if entry.is_dir() and entry.name not in _NOT_LOGGED:
            files = folder_tree(entry, _NOT_LOGGED.__contains__).files
            files.sort(key=lambda file: re.sub(r"\d+", lambda run: run[0].zfill(30), str(file.path)))
            logged[_as_text(entry.name)] = files
    if not any(logged.values()):
        raise InputError(f"{folder} has no client's folder with files in it. Give each client one there.")
    if loose := sum(has_image_suffix(entry.name) and entry.is_file() for entry in entries):
        notes.append(f"Left out {counted(loose, 'image')} in no client's folder.")
    return logged


def _scan_client(
    name: str, files: list[File], target: Target, monitor: Monitor, shared: Watch, progress: ProgressCallback
) -> ScannedClient:
    watch, size = Watch(monitor.gate), batch_size_for(target.shape)
    read: list[str] = []
    for start in range(0, len(files), size):
        decoded = []
        for file in files[start : start + size]:
            with suppress(InputError):
                decoded.append(decode_images([file], target.shape, target.resizing).numpy())
                read.append(_as_text(str(file.path)))
        if decoded:
            pixels = join_pixels(decoded)
            monitor.observe(watch, shared, pixels, target.outputs(pixels))
        progress("Scanning", min((start + size) / len(files), 1))
    alarm = watch.alarm
    return ScannedClient(
        name=name,
        images=watch.images,
        alarm=alarm is not None,
        alarm_after=alarm.after if alarm else None,
        evidence=alarm.evidence if alarm else None,
        evidence_files=[read[number - 1] for number in alarm.images] if alarm else [],
        foreign=watch.rejected,
        bought=watch.bought,
        exposure=watch.exposure if monitor.notices_variations else None,
        unreadable=len(files) - watch.images,
    )


def _as_text(path: str) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")
