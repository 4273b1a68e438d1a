"""The program's entry: signals, errors and exit status. It imports little before it can catch a signal."""

import os
import signal
import sys
import traceback
from types import FrameType

from cloneward.errors import ClonewardError, InputError, LimitError, explain, is_out_of_memory, log_tracebacks

_INTERRUPTED = 130
_RESUMABLE = ("audit", "compare", "run", "train", "verify")


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    # A scheduler's polite stop cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, _interrupt)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # as it is in a background job
        signal.signal(signal.SIGINT, _interrupt)
    # torch's idle threads would spin, on cores that onnxruntime or another program needs.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    debug = "--debug" in sys.argv
    if debug:
        log_tracebacks()
    try:
        from cloneward.cli.commands import app

        app(prog_name="cloneward")
    except BaseException as error:
        if isinstance(error, SystemExit) and error.code != _INTERRUPTED:  # typer's form of Ctrl-C
            raise
        if debug:
            traceback.print_exc()
        if isinstance(error, KeyboardInterrupt | SystemExit):
            sys.stderr.write(_interrupted())
            sys.exit(_INTERRUPTED)
        from cloneward.cli.terminal import show

        if isinstance(error, ClonewardError):
            show(f"Error: {error.with_flags or error}", stderr=True)
        else:
            hint = "" if debug or is_out_of_memory(error) else " Add --debug to see the traceback."
            show(f"Error: {explain(error).rstrip('.')}.{hint}", stderr=True)
        # Python's own status for a crash, 1, would read as a crossed limit.
        sys.exit(1 if isinstance(error, LimitError) else 2 if isinstance(error, InputError) else 3)


def _interrupted() -> str:
    command = next((word for word in sys.argv[1:] if not word.startswith("-")), None)
    if command not in _RESUMABLE:
        return "Interrupted.\n"
    without = ", without --overwrite," if "--overwrite" in sys.argv else ""
    return f"Interrupted. Run the same command again{without} to resume.\n"


def _interrupt(number: int, frame: FrameType | None) -> None:
    # An exception inside an import may be swallowed, renamed, or abort a C++ extension. A kill is safe.
    if any("importlib._bootstrap" in caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame)):
        cursor = "\x1b[?25h" if os.isatty(2) else ""  # progress bars hide it
        os.write(2, (cursor + _interrupted()).encode())
        os._exit(_INTERRUPTED)
    raise KeyboardInterrupt
