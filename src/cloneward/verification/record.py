"""What `verify` found, as plain versioned data."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from cloneward.errors import InputError, first_line
from cloneward.storage.migrations import FORMATS, read_json

SMALLEST_P = 1e-300
"""Smaller p-values are given as this."""
STRONG = 1e-6
"""The one threshold: a chance of 1% for an owner who tried 10,000 keys, which takes three hours of a core."""
STRONG_WORDS = "strong evidence"


def is_strong(p_value: float) -> bool:
    """Tell whether a p-value is a finding, for `verify`, `harden` and the audit alike."""
    return p_value < STRONG


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow", use_attribute_docstrings=True)


class KeyTest(_Record):
    """The score and the p-value of one keyed part of the model."""

    of: str
    """watermark, decoys, tie-breaks, or together, which is the best mark with the tie-breaks."""
    client: str | None = None
    """Whose own mark was tested, if it was not the shared one."""
    z: float
    p_value: float
    """Corrected for the number of tests. It is 1 if the test is void."""
    release: int | None = None
    """The place in `releases` of the file whose mark or decoys were tested."""
    binds_owner: bool = False
    """Whether it holds against a dishonest owner too, once the commitment's date is known."""
    control_p_value: float | None = None
    """What the best of the control models got."""
    is_void: bool = False
    """Whether a control matched too, which shows that the test was rigged."""

    def sharing(self, share: float) -> "KeyTest":
        """The same test as one of several, with this share of the threshold (Bonferroni)."""
        return self.model_copy(update={"p_value": min(max(self.p_value / share, SMALLEST_P), 1.0)})

    def beside_control(self, p_value: float, is_void: bool) -> "KeyTest":
        own = 1.0 if is_void else self.p_value
        return self.model_copy(update={"control_p_value": p_value, "is_void": is_void, "p_value": own})


class ReleaseRecord(_Record):
    """One release that the verification covered."""

    name: str | None = None
    """None if it is known only from the kept evidence."""
    commitment: str | None = None
    pledge: str | None = None
    """The hash of all that was fixed before its mark was drawn. None if the owner knew the mark before."""
    beacon: str = ""
    probes_committed: bool = False
    copied: bool = False


class TieReply(_Record):
    """A kept image that the suspect was asked about."""

    sha256: str
    """Of its pixels, as a .npy file."""
    served: str
    outcome: int
    """1 if the suspect prefers the class that was served, -1 if the other, and 0 if neither."""


class Verification(_Record):
    """What `verify` found, as `verification.json` holds it."""

    format: int = FORMATS["verification"]
    p_value: float
    """The chance of as much agreement with the key, for any model that is independent of the key."""
    queries: int
    """The images that the suspect was sent."""
    accounts: list[str] = []
    """The clients whose queries the suspect learnt from."""
    client: str | None = None
    """The client whose own mark agrees best, if that is evidence."""
    forwards: bool | None = None
    """Whether the suspect gives the model's very answers, as a reseller does. None if that is not known."""
    tests: list[KeyTest]
    """The smallest p-value first. A client's own test is kept only if it is evidence."""
    tests_made: int
    releases: list[ReleaseRecord] = []
    commitment: str | None
    """The SHA-256 of the hardened file that fits best. None for a model that was never written to one."""
    commitment_checked: bool
    """Whether it was compared with a published one."""
    key_checked: bool
    clients_tested: int = 0
    """How many clients' own marks were looked for."""
    seal: str | None = None
    """The hash of the kept evidence that was read."""
    seal_checked: bool = False
    ties: list[TieReply] = []
    probes_committed: bool
    """Whether the probes came from the images that the hardened file names."""
    probes: dict[str, int]
    """How many came from each source."""
    model: str
    suspect: str
    suspect_sha256: str | None
    suspect_sha256_of: Literal["file", "folder", "answers"] = "file"
    answers_sha256: str | None = None
    """Of every image that the suspect was sent, and its answer."""
    suspect_preprocessing: str
    answers: Literal["probabilities", "label"]
    classes: list[int]
    """The suspect's number for each of the model's classes, or -1."""
    agreement: float
    """How often the two name the same class for the owner's own images. It is no evidence. With kept
    images, either of the model's two likeliest classes counts."""
    agreement_is_balanced: bool = False
    """Whether each of the model's classes counts equally in `agreement`, however rare it is."""
    data: str
    command: str | None = None
    """It repeats the test. Words in capitals stand for files."""
    notes: list[str] = []
    cloneward: str
    created: str

    @classmethod
    def read(cls, path: str | Path) -> "Verification":
        try:
            return cls.model_validate(read_json("verification", Path(path)))
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {path}: {first_line(error)}. Give what verify wrote.") from error
