"""What the owner publishes beforehand, and a mark that the owner cannot pick.

The commitment is the SHA-256 of the hardened file, which anyone can check with a common tool. All that the
test reads is fixed first, and what it takes for random is then drawn slowly from the digest of that. So an
owner who changes anything gets another mark, and can only try again (Liu et al., arXiv 2304.06607).
"""

import hashlib
import json
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor

from cloneward.defenses.common.keyed_random import keyed_uniform
from cloneward.defenses.decoy.guard import DecoyGuard
from cloneward.defenses.hardened import Hardened
from cloneward.defenses.watermark import mark_of, without_mark
from cloneward.errors import InputError
from cloneward.files import file_digest
from cloneward.storage.model_file import Header, Tensors, pack_model
from cloneward.storage.weights import content_digest, read_safetensors
from cloneward.verification.probes import ProbeSources
from cloneward_runtime.shape import ImageShape

TEST = 2
"""Names how the mark is drawn, probes chosen and scores computed. A change needs a new number, and the old
test kept. Test 1 took its mark straight from the key."""
ROUNDS = 8
"""Of scrypt with 64 MB, one after another. Together they take a processor's core about a second."""
_MOST_ROUNDS = 1000
_UNREAD = ("format", "command", "frozen", "ties")
_DRAWN = ("strength", "onnx", "seed", "weights", "scale", "flip_scale")
"""The parts of a header and of a guard that are settled after the draw. No score reads them, but the seed."""
_STORED = "guard.decoys.stored"


class Terms(BaseModel):
    """The test that a hardened file names."""

    version: int = 1
    data: str | None = None
    pool: str | None = None
    """The digests of the images that probes are made from."""
    strength: float = 0
    """The gate's at the draw. The test keeps to it, since a later change would be a choice."""
    rounds: int = Field(0, ge=0, le=_MOST_ROUNDS)
    beacon: str = ""
    seed: str = Field("", pattern="^([0-9a-f]{64})?$", repr=False)


@dataclass(frozen=True)
class Commitment:
    """The hash of a hardened file, and the test that the file names."""

    sha256: str
    terms: Terms
    pledge: str | None
    """The hash of all that the owner chose before the draw. None if the mark came straight from the key."""
    header: Header = field(repr=False)

    def __str__(self) -> str:
        return self.sha256

    @classmethod
    def of(cls, path: Path) -> "Commitment":
        """Read a file's commitment, and refuse the file unless its mark was drawn from its content."""
        header, tensors = read_safetensors(path)
        header = header or {}
        try:
            terms = Terms.model_validate(header.get("test", {}))
        except ValidationError:
            raise InputError(f"{path} is damaged: its test cannot be read. Copy it again.") from None
        if terms.version > TEST:
            raise InputError(f"{path} commits to a test that this cloneward lacks. Upgrade cloneward.")
        pledge = _checked_pledge(header, tensors, terms, str(path)) if terms.version == TEST else None
        return cls(file_digest(path), terms, pledge, header)

    def check(self, hardened: Hardened) -> None:
        """Refuse a model that was changed in memory after its file was written."""
        if self.pledge:
            _checked_pledge(self.header, pack_model(hardened)[1], self.terms, hardened.name)


@torch.no_grad()
def draw_mark(hardened: Hardened, sources: ProbeSources, beacon: str = "") -> dict[str, Any]:
    """Draw the mark and the decoys' coins anew, in place, and return the `test` for the model's file."""
    guard, (header, tensors) = without_mark(hardened.guard), pack_model(hardened)
    terms = Terms(
        version=TEST,
        data=sources.digests[0],
        pool=sources.digests[1],
        strength=float(guard.strength),
        rounds=ROUNDS,
        beacon=beacon,
    )
    seed = _slowly(_choices(header, tensors, terms), beacon, ROUNDS)
    if mark := mark_of(hardened.guard):
        mark.draw(seed)
    if isinstance(guard, DecoyGuard):
        guard.decoys.stored.copy_(_tossed(header, tensors, seed))
    return terms.model_dump() | {"seed": seed.hex()}


def _checked_pledge(header: Header, tensors: Tensors, terms: Terms, name: str) -> str:
    seed = bytes.fromhex(terms.seed)
    if "original.onnx" in tensors:
        from cloneward.targets.onnx_graph import has_side_files  # onnx is slow to import

        if has_side_files(tensors["original.onnx"].numpy().tobytes()):
            raise InputError(f"The model in {name} reads another file, which its commitment does not fix.")
    if _STORED in tensors:
        tensors = tensors | {_STORED: _tossed(header, tensors, seed)}
    choices = _choices(header, tensors, terms)
    marks = [tensors.get(f"{part}.seed") for part in ("guard", "watermark") if f"{part}.axes" in tensors]
    if (
        terms.rounds < ROUNDS
        or any(used is None or used.tolist() != list(seed) for used in marks)
        or seed != _slowly(choices, terms.beacon, terms.rounds)
    ):
        raise InputError(
            f"The mark in {name} was not drawn from what it holds, so a match would prove nothing. It was "
            "changed after harden wrote it. Give the file that you served, unchanged."
        )
    return hashlib.sha256(choices).hexdigest()


def _choices(header: Header, tensors: Tensors, terms: Terms) -> bytes:
    """The digest of all that the owner chose. It is secret, since the key is among those things."""
    header = {name: part for name, part in header.items() if name not in _UNREAD}
    header["test"] = terms.model_dump(exclude={"beacon", "seed"})
    drawn = {f"{guard}.{name}" for guard in ("guard", "watermark") for name in _DRAWN}
    fixed = {
        name: tensor.cpu()
        for name, tensor in tensors.items()
        if name not in drawn and not name.startswith("ties.")
    }
    return bytes.fromhex(content_digest(json.loads(json.dumps(header)), fixed))


@lru_cache(maxsize=1)  # harden reads back the file that it has drawn for
def _slowly(choices: bytes, beacon: str, rounds: int) -> bytes:
    seed = hashlib.sha256(choices + beacon.encode(errors="surrogatepass")).digest()
    for _ in range(rounds):
        seed = hashlib.scrypt(seed, salt=b"cloneward mark", n=2**16, r=8, p=1, maxmem=2**27, dklen=32)
    return seed


def _tossed(header: Header, tensors: Tensors, seed: bytes) -> Tensor:
    """The decoys' stored answers, with a coin thrown for each term of their score. Twice undoes it."""
    stored, linear = tensors[_STORED].clone(), tensors["guard.decoys.projection"].shape[1]
    rows = stored[-linear:].view(-1, tensors["guard.decoys.means"].shape[1])
    rows[keyed_uniform(seed, "signs", len(rows)) < 0.5] *= -1
    # On small grey images the answers are gathered by class, and the score has no term for their places.
    pairs = 0 if ImageShape(*header["original"]["shape"]).is_small_grayscale else (len(stored) - linear) // 2
    if pairs:
        swapped = 2 * (keyed_uniform(seed, "swaps", pairs) < 0.5).nonzero()[:, 0]
        stored[swapped], stored[swapped + 1] = stored[swapped + 1], stored[swapped]
    return stored
