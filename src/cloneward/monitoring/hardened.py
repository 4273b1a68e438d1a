"""The runtime's monitor for a hardened model."""

import hashlib
from typing import Any

import numpy as np

from cloneward.defenses.hardened import Hardened
from cloneward.defenses.watermark import without_mark
from cloneward.targets.base import Target
from cloneward_runtime.monitor import Monitor


def monitor_of(target: Target) -> Monitor | None:
    """Return the monitor of a model that has decoy's gate, or None for any other."""
    if not (isinstance(target, Hardened) and target.defense.name == "decoy"):
        return None
    guard: Any = without_mark(target.guard)
    state = {name: part.cpu().contiguous().numpy() for name, part in guard.state_dict().items()}
    classes = state.get("sketcher.classes", np.zeros(0, np.int32))
    references = state.get("sketcher.references", np.zeros((0, 0), np.int8))
    sketching = hashlib.sha256(state.get("sketcher.axes", b""))
    judging = hashlib.sha256(state["gate.thresholds"].tobytes() + state["strength"].tobytes())
    return Monitor(
        gate=sketching.hexdigest()[:16] + judging.hexdigest()[:16],
        strength=float(guard.strength),
        withholds=guard.mode != "count",
        references=references[classes >= 0],
        classes=classes[classes >= 0],
        threshold=target.threshold,
    )
