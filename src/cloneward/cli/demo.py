"""`cloneward demo`: the whole story on the Fashion-MNIST sample that ships with the package."""

from pathlib import Path
from typing import Any

import cloneward
from cloneward.cli import actions
from cloneward.cli.terminal import show

DATA = "demo"


def run_demo(out: Path, options: dict[str, Any]) -> None:
    model, hardened = out / "model.safetensors", out / "hardened.safetensors"
    audit = {**options, "attack": ["procedural", "augment"], "answers": "probabilities", "overwrite": True}

    show("1. Train a small model on a sample of Fashion-MNIST (Xiao, Rasul and Vollgraf).", "")
    actions.train(DATA, model, {**options, "arch": "lenet5"})
    show("", "2. Audit it.", "")
    actions.study(cloneward.audit, str(model), DATA, out, audit)
    show("", "3. Harden it.", "")
    actions.harden(str(model), DATA, hardened, options)
    show("", "4. Audit it again, now with an attacker who knows the defense.", "")
    actions.study(cloneward.audit, str(hardened), DATA, out / "hardened", audit)
    show(f"Before the defense: {out / 'report.html'}")
