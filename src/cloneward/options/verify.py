"""What `verify` can be told."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from cloneward.settings import Settings, UserPath, parse_count

DEFAULT_PROBES, FEWEST_PROBES = 2000, 20


def _as_hash(value: object) -> str:
    text = str(value).strip().lower().removeprefix("sha256:")
    if not re.fullmatch(r"[0-9a-f]{64}", text):
        raise ValueError("give the 64 letters and digits that harden printed")
    return text


class VerifyOptions(Settings):
    """These options say how `verify` questions a suspect."""

    pool: Any = None
    """Unrelated images to ask about too. They help to find a clone that was trained on such images."""
    budget: Annotated[int, Field(ge=FEWEST_PROBES, le=100_000), BeforeValidator(parse_count)] = DEFAULT_PROBES
    """The most images to send to the suspect."""
    key_file: UserPath | None = None
    """Check that the hardened file was made from this key."""
    commitment: Annotated[str, BeforeValidator(_as_hash)] | None = None
    """Check that the hardened file is the one that this published hash commits to."""
    clients: UserPath | None = None
    """Also test the mark of each client in this file, if the server had --mark-clients."""
    state: UserPath | None = None
    """The same for each client that a server with this --state has answered."""
    device: str = "auto"
    """Where the models run: auto, cpu, cuda, cuda:N or mps. auto takes a CUDA GPU if there is one."""
    overwrite: bool = False
    """Discard an earlier verification in the output folder, and any answers that it kept."""
