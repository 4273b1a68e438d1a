"""Everything that the command line prints. Results go to stdout; progress and errors go to stderr."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn

from cloneward.evaluation.wording import plain

R = TypeVar("R")

_LOG_EVERY_SECONDS = 10


def show(*lines: str, stderr: bool = False) -> None:
    """Print lines as plain text that cannot control the terminal."""
    # Made on each call, so that it writes wherever the streams point now, above any progress bars.
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    for line in lines:
        # A Windows pipe has a code page that lacks most of the world's class names.
        console.print(plain(line).encode(console.encoding, "backslashreplace").decode(console.encoding))


def with_progress(function: Callable[..., R], /, *arguments: Any, **options: Any) -> R:
    """Call an entry point, and show its progress as bars on a terminal, or else as a line now and then."""
    console, logged, shown = Console(stderr=True), time.monotonic(), dict[str, TaskID]()

    def log(task: str, done: float) -> None:
        nonlocal logged
        is_inner = task.startswith(" ")
        if done < 1 and not is_inner and time.monotonic() - logged >= _LOG_EVERY_SECONDS:
            logged = time.monotonic()
            show(f"{task}: {min(done, 0.99):.0%}", stderr=True)

    def draw(task: str, done: float) -> None:
        if done < 1:
            if task not in shown:
                shown[task] = bars.add_task(plain(task), total=1)
            bars.update(shown[task], completed=done)
        elif task in shown:
            bars.remove_task(shown.pop(task))

    if not console.is_terminal:
        return function(*arguments, progress=log, **options)
    title = TextColumn("{task.description}", markup=False)
    columns = title, BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=4, speed_estimate_period=3600
    ) as bars:
        return function(*arguments, progress=draw, **options)
