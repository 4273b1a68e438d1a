"""What the owner is told of each client, by the server and by `scan`."""

from pydantic import BaseModel

from cloneward.storage.migrations import FORMATS


class ScannedClient(BaseModel, frozen=True, extra="allow", use_attribute_docstrings=True):
    """What the monitor made of one client's images."""

    name: str
    images: int
    alarm: bool
    alarm_after: int | None = None
    """How many images it had sent by then."""
    evidence: str | None = None
    foreign: int = 0
    """How many of its images the gate rejected."""
    unreadable: int = 0
    """Files that the server would have refused."""
    evidence_files: list[str] = []
    """The latest of the images that raised its alarm, by their paths in its folder."""
    bought: int = 0
    """How many of the rejected images its credit would have paid for."""
    exposure: float | None = None
    """On what share of the owner's images a clone of its answers could agree with the model."""


class ScanResult(BaseModel, frozen=True, extra="allow", use_attribute_docstrings=True):
    """The content of scan.json: the monitor's verdict on each client, and what it assumed."""

    format: int = FORMATS["scan"]
    clients: list[ScannedClient]
    """Those with an alarm come first."""
    pooled_alarm: str | None = None
    """The evidence against the clients' first images taken together, which accuses none of them."""
    honest_foreign: float
    """The share of an honest client's images that the gate is assumed to reject at most."""
    false_alarms: float | None = None
    """Only in format 1: its bound on false alarms, which held for no client whose images came in runs."""
    model: str
    data: str
    notes: list[str] = []
    cloneward: str
    created: str
