"""Bounds on what cloneward takes in, and on its memory. They are checked before the work."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from cloneward.errors import InputError

MAX_CLASSES = 100_000
MAX_ARCHIVE_FILES = 2_000_000
MAX_EXPANSION = 200
"""How many times its own size an archive may unpack to, once it passes `SMALL_ARCHIVE_BYTES`."""
SMALL_ARCHIVE_BYTES = 2**28
MAX_MEMORY_SHARE = 0.75
"""How much of the machine's memory one piece of work may plan to fill."""

_LITTLE = 2**24  # asking the system takes longer than reading a small file
_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
"""By controller, which cgroup v2 does not name: the limit, the usage, and the prefix in memory.stat."""


class Memory(NamedTuple):
    """Amounts of memory, in bytes."""

    total: int
    available: int


def machine_memory() -> Memory:
    """Return the bytes of the machine, or of a container or a batch job that is given less."""
    host = psutil.virtual_memory()
    totals, available = zip(Memory(host.total, host.available), *_cgroup_limits(), strict=True)
    return Memory(min(totals), max(0, min(available)))


def _cgroup_limits() -> Iterator[Memory]:
    """A group is also bound by those above it. A container may see its own group at the root."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for _, controller, path in (line.split(":", 2) for line in lines):
        if controller not in _FILES:
            continue
        limit_file, usage_file, prefix = _FILES[controller]
        group = Path(path.lstrip("/"))
        for folder in (_CGROUPS / controller / part for part in (group, *group.parents)):
            with suppress(OSError, ValueError):  # no such group in sight, or a limit of "max"
                limit, used = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                yield Memory(limit, limit - used + _cached_files(folder, prefix))


def _cached_files(folder: Path, prefix: str) -> int:
    """They count as used, but the kernel gives their memory back on demand."""
    with suppress(OSError):  # some sandboxes keep no statistics
        stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return sum(int(stat.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
    return 0


def format_bytes(count: int) -> str:
    """Write a number of bytes in MB or GB."""
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def check_classes(classes: int, owner: str) -> None:
    """Refuse a model or a data set with too many classes."""
    if classes > MAX_CLASSES:
        fix = "Check that it is for classification, with classes numbered from 0."
        raise InputError(f"{owner} has {classes:,} classes, and the limit is {MAX_CLASSES:,}. {fix}")


def check_expansion(packed: int, unpacked: int, owner: str) -> None:
    """Refuse an archive that unpacks to far more than its size."""
    if unpacked > max(SMALL_ARCHIVE_BYTES, MAX_EXPANSION * packed):
        raise InputError(
            f"{owner} would unpack from {format_bytes(packed)} to {format_bytes(unpacked)} or more, and the "
            f"limit is {MAX_EXPANSION} times its size. If you trust it, unpack it and give the result."
        )


def check_memory(needed: int, owner: str, fix: str = "Give a part of the data.") -> None:
    """Refuse work that would fill most of the machine's memory."""
    if needed > _LITTLE and needed > (allowed := int(MAX_MEMORY_SHARE * machine_memory().total)):
        limit = f"the limit on this machine is {format_bytes(allowed)}"
        raise InputError(f"{owner} would take {format_bytes(needed)} of memory, and {limit}. {fix}")
