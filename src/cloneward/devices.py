"""Where tensors live, how exactly they are computed, and how many threads work on them."""

import ctypes
import platform
import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import loky
import psutil
import torch

from cloneward.errors import InputError

CPU = torch.device("cpu")

_GROWTH = 2**27

T = TypeVar("T")
R = TypeVar("R")


def choose_device(name: str = "auto") -> torch.device:
    """Return the named device. `auto` is a CUDA GPU or the CPU, since no other kind has been tested."""
    present = {"cuda": torch.cuda.is_available(), "cpu": True, "mps": torch.backends.mps.is_available()}
    usable = [kind for kind in present if present[kind]]
    if name == "auto":
        return torch.device(usable[0])
    kind, _, index = name.partition(":")
    count = torch.cuda.device_count() if kind == "cuda" else 1
    if kind not in usable or (index and not (index.isdecimal() and int(index) < count)):
        raise InputError(f"This machine has no device {name!r}. Set --device to auto or {', '.join(usable)}.")
    return torch.device(name)


def describe_hardware(device: torch.device) -> str:
    """Name the processor, the cores and the device, as a result records them."""
    cpu = platform.processor() or platform.machine()
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            cpu = match[1]
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    return f"{cpu}, {loky.cpu_count()} cores; torch {torch.__version__} on the {gpu}"


class _FullPrecision:
    """A context in which torch does not round float32 to TF32 or bfloat16.

    Rounded, an answer moves with its batch and a small probe is lost. torch's switches belong to the
    whole process, so the last thread to leave puts them back.
    """

    def __init__(self) -> None:
        self._lock, self._inside, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._inside += 1
            if self._inside == 1:
                self._switch()

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._undo.close()

    def _switch(self) -> None:
        backends: Any = torch.backends
        cudnn, mkldnn = backends.cudnn, backends.mkldnn
        operators = cudnn.conv, cudnn.rnn, backends.cuda.matmul, mkldnn.conv, mkldnn.rnn, mkldnn.matmul
        for operator in operators:
            self._undo.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
        # torch has two older switches too. Reading one raises an error if it disagrees with the newer ones.
        with suppress(RuntimeError):
            self._undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            self._undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for operator in operators:
            operator.fp32_precision = "ieee"


full_precision = _FullPrecision()


@contextmanager
def at_most_threads(count: int) -> Iterator[None]:
    """Keep torch to this many threads until the block ends."""
    before = torch.get_num_threads()
    torch.set_num_threads(min(before, count))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def one_thread() -> AbstractContextManager[None]:
    """Keep torch to one thread, since the order of a float sum, and so every score, depends on the count."""
    return at_most_threads(1)


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Map on as many threads as torch has, with each item on one, so that their number changes no bit.

    The items are drawn in the caller's thread, a few ahead of the results.
    """
    if (threads := torch.get_num_threads()) == 1:
        yield from map(work, items)
        return
    pending = deque[Future[R]]()
    with one_thread(), ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def within_cpu_quota() -> AbstractContextManager[None]:
    """Keep torch to a container's quota of cores. By itself it starts a thread for each of the host's."""
    return at_most_threads(loky.cpu_count())


class _Heap:
    """glibc cannot reuse a freed batch that lies beside a small tensor, so a loop grows by gigabytes."""

    _is_glibc, _settled = platform.libc_ver()[0] == "glibc", 0

    def trim(self) -> None:
        """Give free pages back to the system, if the process has grown much since the last time."""
        if not self._is_glibc:
            return
        resident = psutil.Process().memory_info().rss
        self._settled = min(self._settled, resident)
        if resident > self._settled + _GROWTH:
            ctypes.CDLL(None).malloc_trim(0)
            self._settled = psutil.Process().memory_info().rss


heap = _Heap()


def inference_batch(device: torch.device) -> int:
    """Return the number of photos for one forward pass. A CPU is quickest while the maps fit its caches."""
    return 4 if device.type == "cpu" else 32
