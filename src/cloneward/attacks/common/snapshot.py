"""An attack's state as plain tensors and numbers, which load without running code."""

from dataclasses import fields, is_dataclass
from typing import Any

import torch

from cloneward.devices import CPU

_RELEASED_FIELDS = {
    "stages": "agenda",
    "decoy_model": "mimic",
    "gate_model": "scout",
    "untrusted": "doubted",
    "decoy_residual": "surprise",
    "consistency": "support",
}
"""What the release's checkpoints call the fields of a state."""


def snapshot(state: Any) -> Any:
    """Follows dataclasses, lists and anything with a `state_dict`. Save it before the attack goes on."""
    if isinstance(state, torch.Generator):
        return state.get_state()
    if hasattr(state, "state_dict"):
        return state.state_dict()
    if is_dataclass(state):
        return {field.name: snapshot(getattr(state, field.name)) for field in fields(state)}
    if isinstance(state, list):
        return [snapshot(item) for item in state]
    return state


def restore(state: Any, saved: Any, device: torch.device = CPU) -> Any:
    """Load a snapshot into a freshly started state. Tensors go where the fresh ones are, or to `device`."""
    if isinstance(state, torch.Generator):
        state.set_state(saved)
    elif hasattr(state, "load_state_dict"):
        state.load_state_dict(saved)
    elif is_dataclass(state):
        for field in fields(state):
            key = field.name if field.name in saved else _RELEASED_FIELDS[field.name]
            setattr(state, field.name, restore(getattr(state, field.name), saved[key], device))
    elif isinstance(state, list):
        fresh = state + [None] * (len(saved) - len(state))
        return [restore(item, kept, device) for item, kept in zip(fresh, saved, strict=False)]
    elif isinstance(saved, torch.Tensor):
        return saved.to(state.device if isinstance(state, torch.Tensor) else device)
    else:
        return saved
    return state
