"""Two bets on each client: that it sends foreign images, and that it sends variations on a few images."""

import hashlib
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cloneward.defenses.gated.decoy.guard import DecoyGuard
from cloneward.defenses.gated.decoy.released import ReleasedGuard
from cloneward.defenses.gated.decoy.sketch import SKETCH_SIZE, Sketcher
from cloneward.defenses.hardened import Hardened
from cloneward.defenses.watermark.marked import without_mark
from cloneward.monitoring.sequential import Bet
from cloneward.targets.base import Answers, Target

FALSE_ALARMS = 1e-3
"""The most that an honest client's chance of ever being accused can be. Each bet gets half."""
REMEMBERED = 256
MEMORY = np.dtype([("digest", "<u8"), ("class", "<i4"), ("sketch", "i1", SKETCH_SIZE)])
NO_MONITOR = (
    "{} has no monitor, since that needs the gate of decoy. Harden the model with --defense "
    "decoy:mode=count to watch clients without changing an answer."
)
NO_SKETCHES = (
    "{} was hardened by an older cloneward, so its monitor cannot notice variations on a few images. "
    "Harden the model again."
)

_HONEST_FOREIGN, _MORE_FOREIGN = 0.025, 0.1
_NEARER = 0.8
"""How much smaller a squared distance must be, so that a client's own camera does not count."""
_ALIKE_ANYWAY, _MORE_ALIKE = 0.15, 0.25
"""An honest client's images share a place and a style. A thief's rate lies that far again towards 1."""


class Sighting(NamedTuple):
    """All that the monitor needs of one answered image."""

    entry: NDArray[Any]
    """One row of `MEMORY`. Its class is -1 if it has no sketch to compare."""
    foreign: bool
    second_nearest: float
    """The squared distance to the owner's images of that class. The nearest may be one that a thief has."""
    references: int
    """How many of those there are."""


@dataclass
class Watch:
    """What is known of one client. It never grows past `REMEMBERED` images."""

    images: int = 0
    foreign: Bet = field(default_factory=Bet)
    variations: Bet = field(default_factory=Bet)
    alarm: str | None = None
    """The evidence, in words."""
    alarm_after: int | None = None
    memory: NDArray[Any] = field(default_factory=lambda: np.zeros(0, MEMORY), repr=False, compare=False)


class Monitor:
    """It keeps no state of its own: each call is given the client's `Watch`."""

    def __init__(self, sketcher: Sketcher | None, honest_foreign: float = _HONEST_FOREIGN) -> None:
        self.honest_foreign, self._sketcher = honest_foreign, sketcher
        self._references: dict[int, NDArray[np.float32]] = {}
        if sketcher is not None:
            rows, classes = sketcher.references.cpu().float().numpy(), sketcher.classes.cpu().numpy()
            self._references = {
                int(label): rows[classes == label] for label in np.unique(classes[classes >= 0])
            }

    @classmethod
    def of(cls, target: Target) -> "Monitor | None":
        """It needs decoy's gate, whose strength is the share of honest images that it may reject."""
        guard = without_mark(target.guard) if isinstance(target, Hardened) else None
        if not isinstance(guard, DecoyGuard | ReleasedGuard):
            return None
        sketcher = guard.sketcher if isinstance(guard, DecoyGuard) else None
        return cls(sketcher, min(max(_HONEST_FOREIGN, float(guard.strength)), 0.99))

    @property
    def notices_variations(self) -> bool:
        return self._sketcher is not None

    @property
    def identity(self) -> str:
        """Sketches can be compared only if this is the same."""
        axes = b"" if self._sketcher is None else self._sketcher.axes.cpu().contiguous().numpy().tobytes()
        return hashlib.sha256(axes).hexdigest()[:16]

    @torch.no_grad()
    def read(self, images: Tensor, answers: Answers) -> list[Sighting]:
        assert answers.flagged is not None
        entries, foreign = np.zeros(len(images), MEMORY), answers.flagged.cpu().numpy()
        digests = (hashlib.sha256(image.data).digest()[:8] for image in images.cpu().contiguous().numpy())
        entries["digest"], entries["class"] = np.frombuffer(b"".join(digests), "<u8"), -1
        if self._sketcher is not None:
            assert answers.scaled is not None and answers.true_classes is not None
            entries["sketch"] = self._sketcher(answers.scaled.to(self._sketcher.axes)).cpu().numpy()
            entries["class"] = np.where(foreign, -1, answers.true_classes.cpu().numpy())
        sightings = []
        for row, entry in enumerate(entries):
            references = self._references.get(int(entry["class"]), np.zeros((0, SKETCH_SIZE), np.float32))
            second = np.partition(_distances(references, entry["sketch"]), 1)[1] if len(references) > 1 else 0
            sightings.append(
                Sighting(entries[row : row + 1], bool(foreign[row]), float(second), len(references))
            )
        return sightings

    def observe(self, watch: Watch, seen: Sighting) -> None:
        watch.images += 1
        (entry,), memory = seen.entry, watch.memory
        if watch.alarm or (memory["digest"] == entry["digest"]).any():  # a retry is no new evidence
            return
        honest = self.honest_foreign
        watch.foreign.update(seen.foreign, honest, honest + _MORE_FOREIGN * (1 - honest))
        earlier = memory["sketch"][memory["class"] == entry["class"]]
        if seen.references > 1 and len(earlier):
            # Were the client's images like the owner's, any two would be as likely to be the nearest.
            neither = math.comb(seen.references, 2) / math.comb(seen.references + len(earlier), 2)
            honest = 1 - neither * (1 - _ALIKE_ANYWAY)
            is_variation = bool(_distances(earlier, entry["sketch"]).min() < _NEARER * seen.second_nearest)
            watch.variations.update(is_variation, honest, honest + _MORE_ALIKE * (1 - honest))
        watch.memory = np.frombuffer(memory[1 - REMEMBERED :].tobytes() + seen.entry.tobytes(), MEMORY)
        if max(watch.foreign.wealth, watch.variations.wealth) >= 2 / FALSE_ALARMS:
            watch.alarm, watch.alarm_after = _in_words(watch), watch.images


def _distances(sketches: NDArray[Any], sketch: NDArray[Any]) -> NDArray[np.float32]:
    differences = sketches - sketch.astype(np.float32)
    squared: NDArray[np.float32] = np.einsum("ij,ij->i", differences, differences)
    return squared


def _in_words(watch: Watch) -> str:
    if watch.foreign.wealth >= watch.variations.wealth:
        bet, kind = watch.foreign, "unlike the owner's"
    else:
        bet, kind = watch.variations, "close variations on images that it had sent before"
    return (
        f"{bet.events:,} of its last {bet.recent:,} new images were {kind}. "
        f"For an honest client we allow {bet.allowed / bet.recent:.1%}."
    )
