"""The monitor: it notices thieves, gives honest clients credit, and says how much each could have learnt.

Each test is an allowance: a share of a client's images, and a burst beyond it. A client who stays within
that in every stretch of its traffic is never accused, however its images depend on each other.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cloneward_runtime.memory import PROBES, WIDTH, Memory, Recognised, describe, unit
from cloneward_runtime.outputs import Outputs, Pixels, Rows
from cloneward_runtime.ties import tilted
from cloneward_runtime.watch import PRICE, Alarm, Allowance, Watch

NO_MONITOR = (
    "{} has no monitor, since that needs the gate of decoy. Harden the model with --defense "
    "decoy:mode=count to watch clients without changing an answer."
)
NO_SKETCHES = (
    "{} was hardened by an older cloneward, so its monitor cannot notice variations on a few images, or "
    "work out exposure. Harden the model again."
)
POOLED = Allowance(0.3, 100, "unlike the owner's")
"""Here a trial is a new account, and an event is a foreign image."""
_CLEARS_ITSELF = 8
"""With fewer images, a thief's account may well have most of them pass by chance."""
MOST_CREDIT, _MOST_DEBT = 500, 10
_BADLY_LIT, _CONTRAST_OVER = 0.5, 20
"""A badly lit image has less than this share of the contrast of about so many accepted ones before it."""
_STRAYS_BELOW, _NIGHT_ABOVE = 0.65, 0.9
"""Of kinship. The tiles of a photo are somewhat alike, and a camera's black frames are all the same."""
_GATHERING = 0.2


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
    threshold: float | None = None
    """For two classes: the score above which the model is taken to name the second."""

    @property
    def notices_variations(self) -> bool:
        return len(self.references) > 1

    @cached_property
    def allowances(self) -> dict[str, Allowance]:
        """For each sign of a thief. Those that rest on the gate allow more where it is strong."""
        foreign, stray, dark = (min(max(share, 2 * self.strength), 1) for share in (0.35, 0.15, 0.3))
        strays = "unlike the owner's, and unlike those just before them"
        return {
            "foreign": Allowance(foreign, 15, "unlike the owner's"),
            "stray": Allowance(stray, 20, strays),
            "opening": Allowance(self.strength, 11, strays),  # a new account has no past to speak for it
            "dark": Allowance(dark, 150, "unlike the owner's, and much dimmer than its others"),
            "returns": Allowance(0.2, 20, "variations on images that it had already sent and come back to"),
            "walks": Allowance(0.05, 12, "near copies that closed in on a boundary between classes"),
        }

    def observe(
        self, watch: Watch, shared: Watch | None, pixels: Pixels, outputs: Outputs, earns: bool = True
    ) -> NDArray[np.bool_]:
        """Add one client's images to its record, and say which of them get the true reply.

        `shared` is the record of all new accounts, which is needed only while `watch.is_new`. Callers who
        cannot be told apart must not earn, or a thief would spend the credit of the others. A rejected
        image takes the same steps as any other, or the time of a reply would tell a decoy.
        """
        scores = tilted(outputs.undefended, self.threshold)
        memory, (sightings, sketches) = Memory(watch.seen.memory), describe(pixels, outputs.sketches, scores)
        is_true, owners = np.empty(len(pixels), bool), [2.0] * len(pixels)
        if self.notices_variations:
            # The second nearest, since the nearest may be one that a thief has.
            owners = np.partition(sketches @ self._probes[0], -2)[:, -2].tolist()
        for row, (image, rejected) in enumerate(zip(sightings, outputs.rejected.tolist(), strict=True)):
            is_new = watch.is_new
            number = watch.seen.latest = watch.images = watch.images + 1
            found = memory.recognise(image, number, owners[row])
            is_true[row] = answered = _settle(watch, found, rejected, earns)
            memory.note_answer(answered or found.copies_true)

            # A scene counts once however many frames show it, and a dark or blank image says little.
            is_badly_lit = image.contrast < _BADLY_LIT * watch.contrast
            watch.contrast += (not rejected) * (image.contrast - watch.contrast) / min(number, _CONTRAST_OVER)
            counts = rejected and not (found.is_retry or found.is_next)
            is_foreign = counts and not is_badly_lit
            is_stray = is_foreign and found.kinship < _STRAYS_BELOW
            if not found.is_retry:
                if is_foreign == rejected:
                    self._test(watch, "foreign", is_foreign)
                if is_new:
                    self._test(watch, "opening", is_stray)
                self._test(watch, "stray", is_stray)
                self._test(watch, "dark", counts and is_badly_lit and found.kinship < _NIGHT_ABOVE)
                self._test(watch, "returns", found.returns)
                self._test(watch, "walks", found.closes_in)
            if is_new and shared:
                _pool(shared, watch, is_foreign)
        if self.notices_variations:
            exposure = self._expose(memory, sketches, scores.argmax(1), is_true | (not self.withholds))
            watch.exposure = max(watch.exposure, exposure)
        watch.seen.memory = memory.to_bytes()
        return is_true

    def _test(self, watch: Watch, kind: str, event: bool) -> None:
        stretch, allowed = watch.seen.stretches[kind], self.allowances[kind]
        if stretch.passes(allowed, event, watch.images) and not watch.alarm:
            who = "a new" if kind == "opening" else "an honest"
            words = (
                f"{stretch.events:,} of its last {stretch.trials:,} new images were {allowed.words}. "
                f"For {who} client we allow {allowed.share:.1%}, and {allowed.burst} more."
            )
            watch.seen.alarm = Alarm(watch.images, words, tuple(stretch.images))

    def _expose(self, memory: Memory, sketches: Rows, named: NDArray[Any], is_true: NDArray[Any]) -> float:
        """Score the clone that gives each probe the class of the nearest image that got a true answer."""
        _, gathered, classes, weights = self._probes
        nearness, agrees = memory.nearness[: len(classes)], memory.agrees[: len(classes)]
        offered = (sketches @ gathered + 1) * (63.5 * is_true[:, None])
        for near, name in zip(offered.astype(np.int8), named.tolist(), strict=True):
            np.putmask(agrees, near > nearness, classes == name)
            np.maximum(nearness, near, out=nearness)
        return float(weights @ agrees)

    @cached_property
    def _probes(self) -> tuple[NDArray[Any], ...]:
        """Some of the owner's images of each class: their sketches as columns, the same drawn towards their
        class as a clone would learn them, their classes, and weights that make each class count alike.
        """
        order = np.argsort(self.classes, kind="stable")
        rank_in_class = np.arange(len(order)) - np.searchsorted(self.classes[order], self.classes[order])
        rows = order[np.argsort(rank_in_class, kind="stable")[:PROBES]]
        sketches, classes = unit(self.references[rows, :WIDTH].astype(np.float32)), self.classes[rows]
        centres = unit((classes[:, None] == classes) @ sketches)
        gathered = sketches + _GATHERING * (centres - sketches)
        weights = 1 / np.bincount(classes)[classes]
        return sketches.T.copy(), gathered.T.copy(), classes, weights / weights.sum()


def _settle(watch: Watch, found: Recognised, rejected: bool, earns: bool) -> bool:
    """Earn or spend credit, and say whether the image gets the true reply.

    A rejected image is charged even if it cannot be paid for, so that the few foreign images which pass
    the gate never add up to credit.
    """
    is_paid_for = found.copies_true and not watch.alarm
    is_bought = rejected and earns and (is_paid_for or watch.credit > 0)
    change = -PRICE * (not is_paid_for) if rejected else not (found.is_copy or found.is_retry)
    watch.balance = min(max(watch.balance + earns * change, -PRICE * _MOST_DEBT), PRICE * MOST_CREDIT)
    watch.rejected += rejected
    watch.bought += is_bought
    return is_bought or not rejected


def _pool(shared: Watch, watch: Watch, is_foreign: bool) -> None:
    """Count a new account's image. What the account has added is taken back once most of its images pass."""
    shared.seen.latest = shared.images = shared.images + 1
    stretch, added = shared.seen.stretches["foreign"], watch.seen.stretches["pooled"]
    counts = is_foreign and 2 * watch.rejected > watch.images
    added.events += counts
    if watch.images >= _CLEARS_ITSELF and 2 * watch.rejected < watch.images:
        stretch.events, added.events = max(stretch.events - added.events, 0), 0
    if stretch.passes(POOLED, counts, shared.images, watch.images == 1) and not shared.alarm:
        words = (
            f"{stretch.events:,} images {POOLED.words} came from the last {stretch.trials:,} new "
            f"accounts. We allow {POOLED.share:g} for each account, and {POOLED.burst} more. This accuses "
            "no single client."
        )
        shared.seen.alarm = Alarm(shared.images, words)
