"""The monitor: it notices thieves, gives honest clients credit, and says how much each could have learnt."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cloneward_runtime.outputs import Outputs, Pixels
from cloneward_runtime.watch import Alarm, Watch

NO_MONITOR = (
    "{} has no monitor, since that needs the gate of decoy. Harden the model with --defense "
    "decoy:mode=count to watch clients without changing an answer."
)
NO_SKETCHES = (
    "{} was hardened by an older cloneward, so its monitor cannot notice variations on a few images, or "
    "work out exposure. Harden the model again."
)
FOREIGN_SHARE, FOREIGN_BURST = 0.25, 16
EARNED, MOST_CREDIT, MOST_DEBT = 0.5, 500, 20
POOLED_SHARE, POOLED_BURST = 0.5, 100


@dataclass(frozen=True, eq=False)
class Monitor:
    """The monitor of one hardened model. It keeps no state: each call is given the client's own."""

    gate: str
    """A name that changes whenever the model is hardened again."""
    strength: float
    withholds: bool
    """Whether the guard keeps the true answer from a rejected image."""
    references: NDArray[np.int8]
    """Sketches of the owner's images, and below, what the model calls each. An old file has none."""
    classes: NDArray[Any]

    @property
    def notices_variations(self) -> bool:
        return len(self.references) > 1

    def observe(
        self, watch: Watch, shared: Watch | None, pixels: Pixels, outputs: Outputs, earns: bool = True
    ) -> NDArray[np.bool_]:
        """Add one client's images to its record, and say which of them get the true reply.

        `shared` is the record of all new accounts, which is needed only while `watch.is_new`. Callers who
        cannot be told apart must not earn, or a thief would spend the credit of the others.
        """
        is_true, seen = [], watch.seen
        for rejected in outputs.rejected.tolist():
            is_new, watch.images = watch.is_new, watch.images + 1
            seen.latest = watch.images
            is_true.append(not rejected or (earns and watch.credit > 0))
            watch.rejected += rejected
            watch.bought += rejected and is_true[-1]
            watch.balance = min(max(watch.balance + (-1 if rejected else EARNED), -MOST_DEBT), MOST_CREDIT)
            seen.foreign.add(1, rejected, FOREIGN_SHARE, watch.images)
            if not seen.alarm and seen.foreign.level > FOREIGN_BURST:
                words = f"{seen.foreign.events} of its last {seen.foreign.trials} were unlike the owner's."
                seen.alarm = Alarm(watch.images, words, tuple(seen.foreign.images))
            if shared and is_new:
                shared.images += 1
                shared.seen.foreign.add(watch.images == 1, rejected, POOLED_SHARE, shared.images)
                if not shared.alarm and shared.seen.foreign.level > POOLED_BURST:
                    shared.seen.alarm = Alarm(shared.images, "New accounts sent many foreign images.")
        return np.array(is_true, bool)
