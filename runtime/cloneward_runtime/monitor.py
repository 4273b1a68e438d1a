"""The monitor: it notices thieves, gives honest clients credit, and says how much each could have learnt.

Each test is an allowance: a share of a client's images, and a burst beyond it. A client who stays within
that in every stretch of its traffic is never accused, however its images depend on each other.

Of a client's latest images it keeps only a few numbers. Each is described twice: by its sketch, which says
what the model sees in it, and by its layout, which is the lowest frequencies of its pixels. Either alone is
misled. All noise has one sketch, and all X-rays have one layout.
"""

import math
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cloneward_runtime.outputs import Outputs, Pixels, Rows
from cloneward_runtime.ties import cosine_waves, tilted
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
WIDTH = 32
"""The length of a layout, and of the steadiest part of a sketch, which is all that is compared."""
PROBES = 512
"""The most images of the owner's that a client's are compared with."""
REMEMBERED = 192
_ENTRY = [
    ("vector", "i1", (2, WIDTH)),
    ("seen", "<i8"),  # the number of its latest copy, whose contrast is next
    ("contrast", "<f4"),
    ("gap", "<f4"),  # that a copy must fall below to be closing in
    ("visits", "u1"),
    ("is_true", "?"),
]
_RECORD = np.dtype(
    [
        # These two change only with a true answer, so they lie between bytes that always change.
        ("nearness", "i1", PROBES),
        ("agrees", "?", PROBES),
        ("counts", "<i8", 2),  # of all digests and all entries so far
        ("digests", "<u4", REMEMBERED),
        ("entries", _ENTRY, REMEMBERED),
    ]
)
_SAMPLES = 32
"""Pixels that are read along each side."""
_COPY, _ALIKE = 0.95, 0.75
"""The mean of two cosines: that of the sketches, and that of the layouts."""
_SAME_PICTURE, _SAME_CONTRAST = 0.999, 0.05
"""Saving anew, or a still camera's noise, keeps the cosine of two layouts and their contrasts this close."""
_SAME_LAYOUT, _NEARER, _CROWD = 0.4, 0.6, 8
"""A variation keeps the layout, and is that much nearer to its original than to the eighth nearest image.

This is Lowe's (2004) ratio test. It spares a client whose images are all alike.
"""
_NEXT, _RUN = 4, 16
"""Within so many images, a like one is the next frame or tile, or at least belongs to the same run."""
_PROBING = range(2, 5)
"""The returns to one image that count. The first may be a second pass, and many are a plain background."""
_MOST_IN_TURN, _LATE, _MOST_SKIPPING = 64, 3, 3
"""So many cameras, or images of a batch with several views, may take turns, each a few places late."""
_FIRST_CLOSING, _CLOSING = 1 / 8, 1 / 2
"""Each step of a bisection halves the gap. Noise sets ever fewer such records, however small the gap is."""


class Sighting(NamedTuple):
    """All that the monitor needs of one image."""

    digest: int
    vector: Rows
    """Its sketch and its layout, each of length 1."""
    contrast: float
    gap: float
    """Between the logarithms of the model's two highest probabilities, and infinite if the second is 0."""


class Recognised(NamedTuple):
    """How an image relates to those that its client sent before."""

    is_retry: bool
    is_copy: bool
    """It is all but the same as an earlier one, and below, that one got a true answer."""
    copies_true: bool
    is_next: bool
    """It is a copy, or the next frame or tile of a scene."""
    kinship: float
    """The highest cosine of its sketch with one of the last few, which is high for parts of one photo."""
    lag: int
    """How far it goes back, if to an image from an earlier run, and below, whether not for the first time."""
    returns: bool
    closes_in: bool
    """It is a copy that lies much nearer to a boundary between classes than any before it."""


class Memory:
    """A client's latest images, in rings of a fixed size, so that a database rewrites little of them."""

    def __init__(self, stored: bytes) -> None:
        self._bytes = bytearray(stored.ljust(_RECORD.itemsize, b"\0"))
        record = np.frombuffer(self._bytes, _RECORD)[0]
        self.nearness: NDArray[np.int8] = record["nearness"]
        """From each probe to the nearest image that got a true answer, and below, if they share a class."""
        self.agrees: NDArray[np.bool_] = record["agrees"]
        self._counts, self._digests, self._entries = record["counts"], record["digests"], record["entries"]
        self._seen, vectors = self._entries["seen"], self._entries["vector"].swapaxes(0, 1)
        self._vectors = np.multiply(vectors, 1 / 127, dtype=np.float32, order="C")

    def to_bytes(self) -> bytes:
        unused = max(REMEMBERED - int(self._counts[1]), 0) * self._entries.itemsize
        return bytes(self._bytes[: len(self._bytes) - unused])

    def recognise(self, image: Sighting, number: int, owners: float) -> Recognised:
        """Compare the client's image of that number with the earlier ones, and keep it as `latest`.

        `owners` is its cosine with the owner's images. An earlier one must be nearer to count.
        """
        distinct, kept = self._counts.tolist()
        if not (is_retry := bool(np.count_nonzero(self._digests == image.digest))):
            self._digests[distinct % REMEMBERED] = image.digest

        sketches, layouts = (self._vectors @ image.vector[:, :, None])[:, :, 0]
        likeness = (sketches + layouts) / 2
        row = int(likeness.argmax())
        entry, nearest, layout = self._entries[row], float(likeness[row]), float(layouts[row])
        _, seen, contrast, gap, visits, was_true = entry.item()
        last_alike = int(np.maximum.reduce(self._seen, where=likeness > _ALIKE, initial=-_RUN))
        kinship = float(np.maximum.reduce(sketches, where=self._seen >= number - _NEXT, initial=0))
        crowd = float(np.partition(likeness, -_CROWD)[-_CROWD])

        stored = self._vectors[1, row]  # which was rounded, and so is not quite of length 1
        is_copy, is_unedited = nearest > _COPY, layout > _SAME_PICTURE * math.sqrt(stored @ stored)
        is_same = is_copy and is_unedited and math.isclose(image.contrast, contrast, rel_tol=_SAME_CONTRAST)
        stands_out = 1 - nearest < _NEARER * (1 - crowd) and float(sketches[row]) > owners
        is_variation = stands_out and layout > _SAME_LAYOUT
        lag = number - max(seen, last_alike)
        goes_back = is_variation and not (is_same or is_retry) and lag > _RUN
        closes_in = is_copy and image.gap < gap

        is_burst = is_variation and not is_retry and number - seen == 1  # cameras do this, and come back
        entry["visits"] = visits = _PROBING.stop if is_burst else min(visits + goes_back, _PROBING.stop)
        if is_copy:  # it is not kept, or small steps could carry a true answer to any image
            entry["seen"], entry["contrast"] = number, image.contrast
            entry["gap"] = _CLOSING * image.gap if closes_in else gap
        else:
            row, vector = kept % REMEMBERED, np.rint(127 * image.vector)
            gap = min(gap, _CLOSING * image.gap) if nearest > _ALIKE else _FIRST_CLOSING * image.gap
            self._entries[row] = vector, number, image.contrast, gap, visits * is_variation, False
            self._vectors[:, row] = vector * np.float32(1 / 127)
        self.latest, self._counts[:] = self._entries[row], (distinct + (not is_retry), kept + (not is_copy))
        is_next, returns = is_copy or number - last_alike <= _NEXT, goes_back and visits in _PROBING
        copies_true = is_copy and was_true
        return Recognised(
            is_retry, is_copy, copies_true, is_next, kinship, lag * goes_back, returns, closes_in
        )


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
        memory, (sightings, sketches) = Memory(watch.memory), _describe(pixels, outputs.sketches, scores)
        is_true, owners = np.empty(len(pixels), bool), [2.0] * len(pixels)
        if self.notices_variations:
            probes, _, _, _ = self._probes
            # The second nearest, since the nearest may be one that a thief has.
            owners = np.partition(sketches @ probes, -2)[:, -2].tolist()
        for row, (image, rejected) in enumerate(zip(sightings, outputs.rejected.tolist(), strict=True)):
            is_new = watch.is_new
            number = watch.images = watch.images + 1
            found = memory.recognise(image, number, owners[row])
            is_true[row] = answered = _settle(watch, found, rejected, earns)
            memory.latest["is_true"] = answered or found.copies_true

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
                is_in_turn = found.lag and _takes_its_turn(watch, found.lag)
                self._test(watch, "returns", found.returns and not is_in_turn)
                self._test(watch, "walks", found.closes_in)
            if is_new and shared:
                _pool(shared, watch, is_foreign)
        if self.notices_variations:
            exposure = self._expose(memory, sketches, scores.argmax(1), is_true | (not self.withholds))
            watch.exposure = max(watch.exposure, exposure)
        watch.memory = memory.to_bytes()
        return is_true

    def _test(self, watch: Watch, kind: str, event: bool) -> None:
        stretch, allowed = watch.stretches[kind], self.allowances[kind]
        if stretch.passes(allowed, event, watch.images) and not watch.alarm:
            who = "a new" if kind == "opening" else "an honest"
            seen = f"{stretch.events:,} of its last {stretch.trials:,} new images were {allowed.words}."
            rule = f"For {who} client we allow {allowed.share:.1%}, and {allowed.burst} more."
            watch.alarm = Alarm(watch.images, f"{seen} {rule}", tuple(stretch.images))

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
        sketches, classes = _unit(self.references[rows, :WIDTH].astype(np.float32)), self.classes[rows]
        centres = _unit((classes[:, None] == classes) @ sketches)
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


def _takes_its_turn(watch: Watch, lag: int) -> bool:
    """Say whether an image goes back by one cycle, or now and then by several. If not, a new cycle starts."""
    cycle = watch.stretches["cycle"]  # its length, and how many images in a row have skipped a turn
    cycle.events = cycle.events + 1 if lag > cycle.trials + _LATE else 0
    fits = 0 < cycle.trials <= _MOST_IN_TURN + _LATE and (lag + _LATE) % cycle.trials <= 2 * _LATE
    if not (is_in_turn := fits and cycle.events <= _MOST_SKIPPING):
        cycle.trials, cycle.events = lag, 0
    return is_in_turn


def _pool(shared: Watch, watch: Watch, is_foreign: bool) -> None:
    """Count a new account's image. What the account has added is taken back once most of its images pass."""
    shared.images += 1
    stretch, added = shared.stretches["foreign"], watch.stretches["pooled"]
    counts = is_foreign and 2 * watch.rejected > watch.images
    added.events += counts
    if watch.images >= _CLEARS_ITSELF and 2 * watch.rejected < watch.images:
        stretch.events, added.events = max(stretch.events - added.events, 0), 0
    if stretch.passes(POOLED, counts, shared.images, watch.images == 1) and not shared.alarm:
        seen = f"{stretch.events:,} images {POOLED.words} came from the last {stretch.trials:,} new accounts."
        rule = f"We allow {POOLED.share:g} for each account, and {POOLED.burst} more."
        shared.alarm = Alarm(shared.images, f"{seen} {rule} This accuses no single client.")


def _describe(pixels: Pixels, sketches: NDArray[np.int8], scores: Rows) -> tuple[list[Sighting], Rows]:
    """Return a sighting of each image, and all their sketches at length 1."""
    count, channels, height, width = pixels.shape
    down, across = max(height // _SAMPLES, 1), max(width // _SAMPLES, 1)
    samples = pixels[:, :, down // 2 :: down, across // 2 :: across]
    grey = np.add.reduce(samples, 1, np.float32)
    grey *= 1 / (channels * (255 if pixels.dtype == np.uint8 else 1))
    rows, columns = (cosine_waves(side)[:6] for side in grey.shape[1:])
    waves = (rows @ grey @ columns.T).reshape(count, -1) / grey[0].size  # so that the first is the mean
    vectors = np.empty((count, 2, WIDTH), np.float32)
    vectors[:, 1] = waves[:, 1 : WIDTH + 1]
    vectors[:, 0] = sketches[:, :WIDTH] if sketches.size else vectors[:, 1]
    vectors = _unit(vectors)
    likeliest, sightings = np.sort(scores)[:, -2:].tolist(), []
    for row, mean in enumerate(waves[:, 0].tolist()):
        flat, (second, first) = grey[row].ravel(), likeliest[row]
        contrast = math.sqrt(max(float(flat @ flat) / len(flat) - mean**2, 0))
        gap = math.log(first / second) if second > 0 else math.inf
        # With the sketch in it, a thief cannot pass for a retry by keeping the pixels that are read.
        digest = zlib.crc32(sketches[row].tobytes(), zlib.crc32(flat.data))
        sightings.append(Sighting(digest, vectors[row], contrast, gap))
    return sightings, vectors[:, 0]


def _unit(rows: NDArray[Any]) -> Rows:
    """Scale each vector along the last axis to length 1."""
    return rows / np.sqrt(np.add.reduce(rows * rows, -1, keepdims=True) + 1e-9)
