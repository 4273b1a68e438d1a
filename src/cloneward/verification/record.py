"""What `verify` found, as plain versioned data."""

import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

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
    """watermark or decoys."""
    client: str | None = None
    """Whose own mark was tested, if it was not the shared one."""
    z: float
    p_value: float
    """Corrected for the number of tests."""


class Verification(_Record):
    """What `verify` found, as `verification.json` holds it."""

    format: int = FORMATS["verification"]
    p_value: float
    """The chance of as much agreement with the key, for any model that is independent of the key."""
    queries: int
    """The images that the suspect was sent."""
    client: str | None = None
    """The client whose own mark agrees best, if that is evidence."""
    tests: list[KeyTest]
    """The smallest p-value first. Of the clients' tests, only the first few are kept."""
    tests_made: int
    commitment: str | None
    """The SHA-256 of the hardened file. None for a model that was never written to one."""
    commitment_checked: bool
    """Whether it was compared with a published one."""
    key_checked: bool
    probes_committed: bool
    """Whether the probes came from the images that the hardened file names."""
    probes: dict[str, int]
    """How many came from each source."""
    model: str
    suspect: str
    suspect_sha256: str | None
    """Of its file. None for an endpoint, a folder or an object."""
    suspect_preprocessing: str
    answers: Literal["probabilities", "label"]
    classes: list[int]
    """The suspect's number for each of the model's classes, or -1."""
    agreement: float
    """How often the two name the same class for the owner's own images. It is no evidence."""
    agreement_is_balanced: bool = False
    """Whether each of the model's classes counts equally in `agreement`, however rare it is."""
    data: str
    notes: list[str] = []
    cloneward: str
    created: str

    @classmethod
    def read(cls, path: str | Path) -> "Verification":
        try:
            return cls.model_validate(read_json("verification", Path(path)))
        except (OSError, UnicodeDecodeError, json.JSONDecodeError, ValidationError) as error:
            raise InputError(
                f"Cannot read {path}: {first_line(error)}. Give a verification.json that verify wrote."
            ) from error
