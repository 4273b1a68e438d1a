"""What the monitor knows of one client, and how that is stored."""

import json
import zlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

FORMAT = 1
NEW_FOR = 30
"""An account is new for so many images, which also count towards the pooled alarm."""
PRICE = 2
"""So many distinct accepted images buy the true answer to a rejected one."""
_NAMED = 40
_OTHER_GATE_KEPT_FOR = 1000
_HEAD_BYTES = 1024


class Alarm(NamedTuple):
    """An alarm, with the evidence for it."""

    after: int
    """How many images had been sent by then."""
    evidence: str
    images: tuple[int, ...] = ()
    """The numbers of the latest images that count as evidence, where the first image ever sent is 1."""


class Allowance(NamedTuple):
    """In any stretch of honest trials, an event happens in at most this share, and `burst` more."""

    share: float
    burst: int
    words: str


@dataclass
class Stretch:
    """The trials since an event last was within its share. This is Page's (1954) cumulative sum."""

    trials: int = 0
    events: int = 0
    images: list[int] = field(default_factory=list)

    def passes(self, allowed: Allowance, event: bool, image: int, trials: int = 1) -> bool:
        """Add a trial, and say whether the events now pass their allowance."""
        if self.events <= allowed.share * self.trials:
            self.trials, self.events, self.images = 0, 0, []
        self.trials += trials
        self.events += event
        if event:
            self.images = [*self.images[1 - _NAMED :], image]
        return self.events > allowed.share * self.trials + allowed.burst


@dataclass
class Watch:
    """The record of one client, or the one that all new accounts share, as one gate's server sees it."""

    gate: str
    images: int = 0
    rejected: int = 0
    bought: int = 0
    """How many of the rejected images got true answers."""
    balance: int = 0
    """In distinct accepted images. Rejected ones may take it below zero."""
    exposure: float = 0.0
    """The share of the owner's images on which a clone of its answers could agree with the model."""
    contrast: float = 0.0
    """The usual contrast of its accepted images."""
    alarm: Alarm | None = None
    """This and the next two are what its gate has made of the client, and mean nothing to another gate."""
    stretches: defaultdict[str, Stretch] = field(default_factory=lambda: defaultdict(Stretch))
    memory: bytes = field(default=b"", repr=False)
    other: "Watch | None" = None
    """As the file before or after this one left it, which shares the state during a rolling upgrade."""

    @property
    def credit(self) -> int:
        """How many rejected images would now get true answers."""
        return 0 if self.alarm else max(self.balance // PRICE, 0)

    @property
    def is_new(self) -> bool:
        return self.images < NEW_FOR

    def clear(self) -> None:
        """End any alarm, and start the evidence again from nothing."""
        self.balance, self.alarm, self.other = max(self.balance, 0), None, None
        self.stretches.clear()

    def to_bytes(self) -> bytes:
        gates = [self]
        if self.other and self.images - self.other.images < _OTHER_GATE_KEPT_FOR:
            gates.append(self.other)
        counts = [self.images, self.rejected, self.bought, self.balance, self.exposure, self.contrast]
        heads = []
        for each in gates:
            stretches = {kind: vars(stretch) for kind, stretch in each.stretches.items()}
            heads.append([each.gate, each.alarm, each.images, stretches, len(each.memory)])
        head = json.dumps([FORMAT, counts, heads]).encode()
        # SQLite rewrites a whole row whose length has changed, and that time would tell the gate's verdict.
        body = b"".join([*(each.memory for each in gates), b"\n", head, b" " * (-len(head) % _HEAD_BYTES)])
        return zlib.crc32(body).to_bytes(4) + body

    @classmethod
    def from_bytes(cls, stored: bytes, gate: str) -> "Watch":
        """Read a record for the server of this gate. It raises ValueError if the record is damaged."""
        if zlib.crc32(body := stored[4:]).to_bytes(4) != stored[:4]:
            raise ValueError("its checksum is wrong")
        memories, _, head = body.rpartition(b"\n")
        version, counts, heads = json.loads(head.rstrip().decode())
        if version != FORMAT:
            raise ValueError(f"it is in format {version}")
        watch = cls(gate, *counts)
        for name, alarm, images, stretches, size in heads:
            # The first release named a gate by what is now the first half of its name.
            each = watch if gate.startswith(name) else cls(name, images)
            each.alarm = alarm and Alarm(alarm[0], alarm[1], tuple(alarm[2]))
            each.stretches = defaultdict(Stretch, {kind: Stretch(**run) for kind, run in stretches.items()})
            each.memory, memories = memories[:size], memories[size:]
            if each is not watch:
                watch.other = watch.other or each
        return watch
