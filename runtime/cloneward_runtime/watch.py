"""What the monitor knows of one client, and how that is stored."""

import json
import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

FORMAT = 1
NEW_FOR = 30
"""So many of an account's first images count towards the pooled alarm."""
_NAMED = 40
_OTHER_GATE_KEPT_FOR = 1000


class Alarm(NamedTuple):
    """An alarm, with the evidence for it."""

    after: int
    """How many images had been sent by then."""
    evidence: str
    images: tuple[int, ...] = ()
    """The numbers of the latest images that count as evidence, where the first image ever sent is 1."""


@dataclass
class Excess:
    """How far some event has run ahead of its allowance, since it last was within it (Page's CUSUM)."""

    level: float = 0.0
    trials: int = 0
    events: int = 0
    images: list[int] = field(default_factory=list)

    def add(self, trials: int, event: bool, allowed: float, image: int) -> None:
        if self.level <= 0:
            self.level, self.trials, self.events, self.images = 0.0, 0, 0, []
        self.level += event - allowed * trials
        self.trials += trials
        self.events += event
        self.images = [*self.images, image][-_NAMED:] if event else self.images


@dataclass
class Evidence:
    """What one gate has made of a client. It means nothing to another gate."""

    gate: str
    alarm: Alarm | None = None
    foreign: Excess = field(default_factory=Excess)
    variations: Excess = field(default_factory=Excess)
    latest: int = 0
    """The number of the last image that this gate saw."""
    memory: bytes = field(default=b"", repr=False)


@dataclass
class Watch:
    """The record of one client, or the one that all new accounts share, as one gate's server sees it."""

    seen: Evidence
    images: int = 0
    rejected: int = 0
    bought: int = 0
    """How many of the rejected images got true answers."""
    balance: float = 0.0
    exposure: float = 0.0
    other: Evidence | None = None
    """That of the file before or after this one, which shares the state during a rolling upgrade."""

    @classmethod
    def new(cls, gate: str, images: int = 0, alarm: Alarm | None = None) -> "Watch":
        return cls(Evidence(gate, alarm, latest=images), images)

    @property
    def alarm(self) -> Alarm | None:
        return self.seen.alarm

    @property
    def credit(self) -> int:
        """How many rejected images would now get true answers."""
        return 0 if self.alarm else max(int(self.balance), 0)

    @property
    def is_new(self) -> bool:
        return self.images < NEW_FOR

    def clear(self) -> None:
        """End any alarm, and start the evidence again from nothing."""
        self.seen = Evidence(self.seen.gate, latest=self.images, memory=self.seen.memory)
        self.balance, self.other = max(self.balance, 0.0), None

    def to_bytes(self) -> bytes:
        gates = [self.seen]
        if self.other and self.images - self.other.latest < _OTHER_GATE_KEPT_FOR:
            gates.append(self.other)
        counts = [self.images, self.rejected, self.bought, self.balance, self.exposure]
        heads = [
            [each.gate, each.alarm, vars(each.foreign), vars(each.variations), each.latest, len(each.memory)]
            for each in gates
        ]
        head = json.dumps([FORMAT, counts, heads]).encode()
        body = b"".join([head, b"\n", *(each.memory for each in gates)])
        return zlib.crc32(body).to_bytes(4) + body

    @classmethod
    def from_bytes(cls, stored: bytes, gate: str) -> "Watch":
        """Read a record for the server of this gate. It raises ValueError if the record is damaged."""
        if zlib.crc32(body := stored[4:]).to_bytes(4) != stored[:4]:
            raise ValueError("its checksum is wrong")
        head, _, memories = body.partition(b"\n")
        version, counts, heads = json.loads(head)
        if version != FORMAT:
            raise ValueError(f"it is in format {version}")
        gates = []
        for name, alarm, foreign, variations, latest, size in heads:
            alarm = alarm and Alarm(alarm[0], alarm[1], tuple(alarm[2]))
            gates.append(
                Evidence(name, alarm, Excess(**foreign), Excess(**variations), latest, memories[:size])
            )
            memories = memories[size:]
        # The first release named a gate by what is now the first half of its name.
        own = next((each for each in gates if gate.startswith(each.gate)), Evidence(gate))
        own.gate = gate
        watch = cls(own, *counts)
        watch.other = next((each for each in gates if each is not own), None)
        return watch
