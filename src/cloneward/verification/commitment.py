"""What the owner publishes beforehand, a mark that the owner cannot pick, and the check of each release.

The commitment is the SHA-256 of the hardened file, which anyone can check with a common tool. All that the
test reads is fixed first, and what it takes for random is then drawn slowly from the digest of that. So an
owner who changes anything gets another mark, and can only try again (Liu et al., arXiv 2304.06607).
"""

import copy
import glob
import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor

from cloneward.defenses.common.keyed_random import keyed_uniform
from cloneward.defenses.hardened import Hardened
from cloneward.errors import InputError
from cloneward.files import file_digest
from cloneward.loading.load import ModelSource, load_model
from cloneward.options.commands import as_tuple
from cloneward.options.model import is_url
from cloneward.storage.model_file import Header, Tensors, pack_model
from cloneward.storage.weights import content_digest, read_safetensors
from cloneward.targets.onnx_graph import has_side_files
from cloneward.verification.probes import Keyed, ProbeSources
from cloneward.verification.record import ReleaseRecord
from cloneward_runtime.shape import ImageShape
from cloneward_runtime.ties import tie_key

TEST = 2
"""Names how the mark is drawn, probes chosen and scores computed. A change needs a new number, and the old
test kept. Test 1 took its mark straight from the key."""
ROUNDS = 8
"""Of scrypt with 64 MB, one after another. Together they take a processor's core about a second."""
_UNREAD = ("format", "command", "frozen", "ties")
_DRAWN = ("strength", "onnx", "seed", "weights", "scale", "flip_scale")
"""The parts of a header and of a guard that are settled after the draw. No score reads them, but the seed."""
_STORED = "guard.decoys.stored"
_AS_SERVED = "Give the file that you served, unchanged."


class Terms(BaseModel):
    """The test that a hardened file names."""

    version: int = 1
    data: str | None = None
    pool: str | None = None
    """The digests of the images that probes are made from."""
    strength: float = 0
    """The gate's at the draw. The test keeps to it, since a later change would be a choice."""
    rounds: int = Field(0, ge=0, le=1000)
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


@torch.no_grad()
def draw_mark(hardened: Hardened, sources: ProbeSources, beacon: str = "") -> dict[str, Any]:
    """Draw the mark and the decoys' coins anew, in place, and return the `test` for the model's file."""
    (header, tensors), (data, pool) = pack_model(hardened), sources.digests
    strength = float(hardened.guard.strength)
    terms = Terms(version=TEST, data=data, pool=pool, strength=strength, rounds=ROUNDS, beacon=beacon)
    seed = _slowly(_choices(header, tensors, terms), beacon, ROUNDS)
    if hardened.mark:
        hardened.mark.draw(seed)
    if hardened.decoy:
        hardened.decoy.decoys.stored.copy_(_tossed(header, tensors, seed))
    return terms.model_dump() | {"seed": seed.hex()}


def _checked_pledge(header: Header, tensors: Tensors, terms: Terms, name: str) -> str:
    seed = bytes.fromhex(terms.seed)
    if "original.onnx" in tensors and has_side_files(tensors["original.onnx"].numpy().tobytes()):
        raise InputError(f"The model in {name} reads another file, which its commitment does not fix.")
    if _STORED in tensors:
        tensors = tensors | {_STORED: _tossed(header, tensors, seed)}
    choices = _choices(header, tensors, terms)
    marks = [tensors.get(f"{part}.seed") for part in ("guard", "watermark") if f"{part}.axes" in tensors]
    uses_seed = all(used is not None and used.tolist() == list(seed) for used in marks)
    if terms.rounds < ROUNDS or not uses_seed or seed != _slowly(choices, terms.beacon, terms.rounds):
        cause = f"The mark in {name} was not drawn from what it holds, so a match would prove nothing"
        raise InputError(f"{cause}. It was changed after harden wrote it. {_AS_SERVED}")
    return hashlib.sha256(choices).hexdigest()


def _choices(header: Header, tensors: Tensors, terms: Terms) -> bytes:
    """The digest of all that the owner chose. It is secret, since the key is among those things."""
    header = {name: part for name, part in header.items() if name not in _UNREAD}
    header["test"] = terms.model_dump(exclude={"beacon", "seed"})
    drawn = {f"{guard}.{name}" for guard in ("guard", "watermark") for name in _DRAWN}
    fixed = {name: tensors[name].cpu() for name in tensors.keys() - drawn if not name.startswith("ties.")}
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


@dataclass(frozen=True)
class Release:
    """One hardened model. It is opened anew for each use, since a year's releases would fill the memory."""

    source: ModelSource
    record: ReleaseRecord
    terms: Terms
    is_keyed: bool
    """Whether it has a mark or decoys, and not only tie-breaks."""
    tie_key: bytes | None = field(repr=False)
    traces: set[bytes | None] = field(repr=False)
    """Things that the owner's key alone decides. Releases under one key have some in common."""

    @classmethod
    def checked(cls, source: ModelSource, published: Sequence[str], key: bytes | None) -> "Release":
        hardened, path = load_model(source), local_path(source)
        keyed = Keyed.of(hardened)
        if not isinstance(hardened, Hardened) or not (keyed or hardened.ties):
            cause = f"{hardened.name} has no watermark, nor decoys that can be tested"
            fix = "Give the file that harden wrote with --watermark, and then the suspect"
            raise InputError(f"{cause}. {fix}. Its ONNX export will not do.")
        commitment = Commitment.of(path) if path else getattr(source, "commitment", None)
        if commitment and commitment.pledge and not path:  # it may have been changed in memory since
            _checked_pledge(commitment.header, pack_model(hardened)[1], commitment.terms, hardened.name)
        if published and str(commitment) not in published:
            cause = f"{hardened.name} is not the file that this commitment was made for"
            own = commitment or "missing, as it was never written"
            raise InputError(f"{cause}. Its own is {own}. {_AS_SERVED}")
        signing, mark = hardened.ties.key if hardened.ties else None, hardened.mark
        decoys = keyed.decoy.decoys if keyed and keyed.decoy else None
        parts = [part for part in (mark, decoys) if part]
        if key and not (all(part.was_made_from(key) for part in parts) if parts else signing == tie_key(key)):
            raise InputError(f"{hardened.name} was not made from the key in --key-file. Give harden's key.")
        decided = ([mark.key] if mark else []) + ([decoys.places > 0] if decoys else [])
        traces = {signing, *(each.cpu().numpy().tobytes() for each in decided)} - {None}
        terms, pledge = (commitment.terms, commitment.pledge) if commitment else (Terms(), None)
        sha256, beacon = commitment and commitment.sha256, terms.beacon if pledge else ""
        record = ReleaseRecord(name=hardened.name, commitment=sha256, pledge=pledge, beacon=beacon)
        return cls(source, record, terms, bool(keyed), signing, traces)

    def open(self, device: torch.device) -> tuple[Hardened, Keyed]:
        """The model as it answers, and its parts as the commitment has fixed them for the test."""
        hardened = tested = load_model(self.source)
        assert isinstance(hardened, Hardened)
        if self.record.pledge:
            tested = hardened.changed(guard=copy.deepcopy(hardened.guard))
            tested.guard.strength.fill_(self.terms.strength)
        keyed = Keyed.of(tested) or Keyed(hardened.original, None, None)
        # Only the model moves. Its answers come back to the CPU, where the test is made.
        return hardened.on(device), replace(keyed, model=keyed.model.on(device))

    def names(self, sources: ProbeSources) -> bool:
        """Whether these are the images that it commits to. The pool may be left out."""
        data, pool = sources.digests
        return data == self.terms.data and pool in (None, self.terms.pool)


def find_releases(
    given: ModelSource | Sequence[ModelSource], published: Sequence[str], key: bytes | None
) -> list[Release]:
    """Check the models and folders that were given, and add what `harden` set aside under the same key."""
    sources: dict[Path | int, ModelSource] = {}
    for source in as_tuple(given):
        if is_url(source):
            raise InputError("The first model is an endpoint. Give your hardened file, and then the suspect.")
        if (path := local_path(source)) and path.is_dir():
            sources |= {file.resolve(): file for file in _hardened_files(path, "*")}
        else:
            sources[path.resolve() if path else id(source)] = source
    if not (releases := [Release.checked(source, published, key) for source in sources.values()]):
        raise InputError("There is no hardened model to verify with. Give the file that harden wrote.")
    if len(releases) == 1 and not published and (path := local_path(releases[0].source)):
        for file in _hardened_files(path.parent, f"{glob.escape(path.stem)}.replaced-*"):
            if (earlier := Release.checked(file, (), None)).traces & releases[0].traces:
                releases.append(earlier)
    return releases


def local_path(source: ModelSource) -> Path | None:
    """Return the file or the folder that a model's name stands for, if there is one."""
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) and not is_url(source) else None
    return path if path and os.path.exists(path) else None  # noqa: PTH110 - Path.exists raises on long names


def _hardened_files(folder: Path, stem: str) -> list[Path]:
    """Those that commit to a test, and the last name first, since releases are often named by date."""
    files = sorted(folder.glob(f"{stem}.safetensors"), reverse=True)
    return [file for file in files if (read_safetensors(file)[0] or {}).keys() & {"test", "ties"}]
