"""What `verify` can be told."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from cloneward.options.commands import as_tuple
from cloneward.options.serving import StatePlace
from cloneward.settings import Settings, UserPath, parse_count

DEFAULT_PROBES, FEWEST_PROBES = 2000, 20


def _as_hash(value: object) -> str:
    text = str(value).strip().lower().removeprefix("sha256:")
    if not re.fullmatch(r"[0-9a-f]{64}", text):
        raise ValueError("give the 64 letters and digits that cloneward printed")
    return text


_Hash = Annotated[str, BeforeValidator(_as_hash)]


class VerifyOptions(Settings):
    """These options say how `verify` questions a suspect."""

    pool: Any = None
    """Unrelated images to ask about too. They help to find a clone that was trained on such images."""
    budget: Annotated[int, Field(ge=FEWEST_PROBES, le=100_000), BeforeValidator(parse_count)] = DEFAULT_PROBES
    """The most images to send to the suspect."""
    key_file: UserPath | None = None
    """Check that the hardened file was made from this key."""
    commitment: Annotated[tuple[_Hash, ...], BeforeValidator(as_tuple)] = ()
    """Check that the hardened file is the one that this published hash commits to. Repeatable."""
    clients: UserPath | None = None
    """Also test the mark of each client in this file, if the server had --mark-clients."""
    state: StatePlace | None = Field(None, repr=False)
    """The server's folder or postgresql:// URL. Its kept evidence and its clients' marks are tested."""
    seal: _Hash | None = None
    """Use only the kept evidence that this published hash covers."""
    device: str = "auto"
    """Where the models run: auto, cpu, cuda, cuda:N or mps. auto takes a CUDA GPU if there is one."""
    overwrite: bool = False
    """Discard an earlier verification in the output folder, and any answers that it kept."""
