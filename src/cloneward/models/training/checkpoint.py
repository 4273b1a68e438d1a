"""Training's state on disk, so that an interrupted run goes on as if it had never stopped."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cloneward.errors import InputError
from cloneward.state_io import FORMAT, load_state, write_state

_LONGEST_GAP_SECONDS = 60


@dataclass
class Checkpoint:
    path: Path
    identity: dict[str, Any]
    """All that decides the weights, under the names that a message uses."""
    network: nn.Module
    optimiser: torch.optim.Optimizer
    _saved_at: float = field(default_factory=time.monotonic)
    _saving_took: float = 0.0

    def resume(self) -> int:
        """Load what an earlier attempt saved, if any, and give the number of steps behind it."""
        if not self.path.exists():
            return 0
        try:
            saved = load_state(self.path)
            earlier = {"checkpoint format": saved["format"], **saved["identity"]}
            wanted = {"checkpoint format": FORMAT, **self.identity}
            different = [name for name in wanted if earlier.get(name) != wanted[name]]
            if not different:
                self.network.load_state_dict(saved["network"])
                self.optimiser.load_state_dict(saved["optimiser"])
                return int(saved["steps"])
        except Exception as error:  # torch raises many kinds for a damaged file
            raise InputError(
                f"{self.path} is damaged, or is not a training checkpoint. Delete it to start anew."
            ) from error
        raise InputError(
            f"{self.path} is from a training run with another {different[0]}. "
            "Repeat that run to finish it, delete the file to start anew, or choose another --out."
        )

    def is_due(self, *, epoch_ended: bool) -> bool:
        """After an epoch and at least once a minute, while saving takes under 5% of the time."""
        gap = max(20 * self._saving_took, 0 if epoch_ended else _LONGEST_GAP_SECONDS)
        return time.monotonic() - self._saved_at >= gap

    def save(self, steps: int) -> None:
        start = time.monotonic()
        state = {"network": self.network.state_dict(), "optimiser": self.optimiser.state_dict()}
        write_state(self.path, {"identity": self.identity, "steps": steps, **state})
        self._saved_at = time.monotonic()
        self._saving_took = self._saved_at - start
