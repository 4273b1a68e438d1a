"""Where tensors live, and how many threads work on them."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from cloneward.errors import InputError

CPU = torch.device("cpu")


def choose_device(name: str = "auto") -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    usable = [kind for kind in present if present[kind]]
    if name == "auto":
        return torch.device(usable[0])
    kind, _, index = name.partition(":")
    count = torch.cuda.device_count() if kind == "cuda" else 1
    if kind not in usable or (index and not (index.isdecimal() and int(index) < count)):
        raise InputError(f"This machine has no device {name!r}. Set --device to auto or {', '.join(usable)}.")
    return torch.device(name)


def describe_hardware(device: torch.device) -> str:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            cpu = match[1]
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    return f"{cpu}, {os.cpu_count()} cores; torch {torch.__version__} on the {gpu}"


@contextmanager
def one_thread() -> Iterator[None]:
    """The order of a float sum depends on the thread count, and with it every score."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def inference_batch(device: torch.device) -> int:
    """Photos in one forward pass. A CPU is quickest while the maps fit its caches."""
    return 4 if device.type == "cpu" else 32
