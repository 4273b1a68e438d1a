"""`cloneward demo`: the whole story on the Fashion-MNIST sample that ships with the package."""

from pathlib import Path
from typing import Any

import cloneward
from cloneward.cli import actions
from cloneward.cli.terminal import show
from cloneward.errors import InputError
from cloneward.files import locked, write_atomically

DATA = "demo"


def _claim(out: Path) -> None:
    """The demo replaces its own files each time, so it must never be pointed at real work."""
    marker = out / ".demo"
    if out.exists() and not marker.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} holds files that the demo did not write. Choose another --out.")
    write_atomically(marker, "`cloneward demo` replaces what is in this folder.\n")


def run_demo(out: Path, options: dict[str, Any]) -> None:
    _claim(out)
    with locked(out / ".demo.lock", out):
        _show_steps(out, options)


def _show_steps(out: Path, options: dict[str, Any]) -> None:
    model, hardened = out / "model.safetensors", out / "hardened.safetensors"
    audit = {**options, "attack": ["procedural", "augment"], "answers": "probabilities", "overwrite": True}

    show("1. Train a small model on a sample of Fashion-MNIST (Xiao, Rasul and Vollgraf).", "")
    actions.train(DATA, model, {**options, "arch": "lenet5"})
    show("", "2. Audit it.", "")
    actions.audit(cloneward.audit, str(model), DATA, out, audit)
    show("", "3. Harden it.", "")
    actions.harden(str(model), DATA, hardened, options)
    show("", "4. Audit it again, now with an attacker who knows the defense.", "")
    actions.audit(cloneward.audit, str(hardened), DATA, out / "hardened", audit)
    show(f"Before the defense: {out / 'report.html'}")
