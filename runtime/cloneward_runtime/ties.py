"""Keyed tie-breaks: where two classes nearly tie, a fair sign from the key and the image picks one.

The runner-up is then nearly as likely to be right, so honest users lose little. A model that learns from
the answers learns the signs, and any other can only guess them.

The images whose ties were broken are kept in the state as evidence, in the transaction of their answer.
Each row's link is a hash of the row and of the link before it. So the last link seals all that was kept,
and an owner who has published it can no longer add, change or quietly drop a tie.
"""

import hashlib
import hmac
import io
import json
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cloneward_runtime.database import is_url
from cloneward_runtime.errors import InputError
from cloneward_runtime.outputs import Outputs, Pixels, Rows
from cloneward_runtime.state import UNNAMED, State, check_name

Fingerprint = NDArray[np.int8]

NEAR = 0.9
_WAVES, _CELL_WAVES, _UNSURE_BITS = 12, 5, 7
MEGABYTES, DAYS = 2048.0, 365.0
_ROW_BYTES, _DAY = 1024, 86_400
_EDITED = "The evidence in {} has been edited or damaged, so it proves nothing. Restore it from a backup."


@dataclass(frozen=True)
class TieBreaks:
    """What `harden` solved for one release of a model."""

    key: bytes = field(repr=False)
    """It comes from the owner's key alone, so every release gives an image the same sign."""
    width: float
    """The largest gap between two classes' log-probabilities that is a tie."""
    share: float
    """Of honest images, how many are distinct ties."""
    drop: float
    """The points that honest users are expected to lose."""
    threshold: float | None = None
    near: float = NEAR
    """The cosine between two fingerprints above which one image is a copy of the other."""
    release: str = ""
    """The SHA-256 of the hardened file."""
    spared: Sequence[int] = ()
    """The rare classes. A decision for one is never a tie, so that none loses recall."""

    def tied(self, undefended: Rows) -> list[int]:
        """Which rows are ties. That does not depend on the key."""
        scores = tilted(undefended, self.threshold)
        second, first = np.partition(scores, -2)[:, -2:].T
        close: list[int] = (second > math.exp(-self.width) * first).nonzero()[0].tolist()
        return [row for row in close if scores[row].argmax() not in self.spared]

    def swapped(self, reply: Rows, pair: list[int]) -> Rows:
        """The reply with the two classes' places changed. At a threshold, its score is mirrored there."""
        if self.threshold:
            mirrored = tilted(reply, self.threshold)[::-1] / tilted(np.ones_like(reply), self.threshold)
            return np.asarray(mirrored / mirrored.sum())
        changed = reply.copy()
        changed[pair] = reply[pair[::-1]]
        return changed


def tilted(probabilities: Rows, threshold: float | None) -> Rows:
    """Return scores whose top class is the decision, also at a threshold."""
    return probabilities * np.array([threshold, 1 - threshold], np.float32) if threshold else probabilities


def winner(key: bytes, identity: str, names: tuple[str, str]) -> str:
    """Return the class that the key picks for an image. Their order, and so the model, has no say."""
    return max(names, key=lambda name: hmac.digest(key, f"{identity} {name}".encode(), "sha256"))


def tie_key(key: bytes) -> bytes:
    """Derive the key that a hardened file keeps, which does not give away the owner's."""
    return hmac.digest(key, b"ties", "sha256")


def fingerprint_of(image: Pixels) -> Fingerprint:
    """Describe a CHW image by its lowest frequencies, which compression, scaling and light hardly change."""
    grey = image.sum(0, dtype=np.float32)
    # Without the constant waves, since stripes are often the same in a whole field.
    spectrum = cosine_waves(grey.shape[0])[1:] @ (grey - grey.mean()) @ cosine_waves(grey.shape[1])[1:].T
    # A photo's spectrum falls with the frequency, and would otherwise be all in its first few numbers.
    spectrum *= np.hypot(*np.ogrid[1 : _WAVES + 1, 1 : _WAVES + 1])
    return np.asarray(127 * spectrum / max(np.abs(spectrum).max(), 1e-9)).round().astype(np.int8).ravel()


def cells_of(fingerprint: Fingerprint) -> list[int]:
    """Hash a fingerprint by its signs. After its own cell come those in which a near copy may lie."""
    lowest = fingerprint.reshape(_WAVES, _WAVES)[:_CELL_WAVES, :_CELL_WAVES].ravel()
    cells = [sum(1 << bit for bit in np.flatnonzero(lowest > 0).tolist())]
    for bit in np.abs(lowest).argsort()[:_UNSURE_BITS].tolist():
        cells += [cell ^ 1 << bit for cell in cells]
    return cells


def cosines(ours: Fingerprint, theirs: Fingerprint) -> Rows:
    """Compare each of some fingerprints with each of some others."""
    left, right = (rows.reshape(-1, _WAVES**2).astype(np.float32) for rows in (ours, theirs))
    lengths = np.outer(np.linalg.norm(left, axis=1), np.linalg.norm(right, axis=1))
    return np.asarray(left @ right.T / lengths.clip(1))


@cache
def cosine_waves(size: int) -> Rows:
    """Return the first rows of the discrete cosine transform. The very first is constant."""
    return np.cos(np.outer(np.arange(_WAVES + 1), np.arange(size) + 0.5) * np.pi / size).astype(np.float32)


class Tie(NamedTuple):
    """One image that a client sent to a release, and the two classes between which the key chose."""

    position: int
    """How many bytes had ever been kept before it."""
    created: float
    client: str
    release: str
    identity: str
    """It decides the sign. Near copies share it."""
    first: str
    second: str
    """The two are in the order of their names, which tells nothing of the model or the sign."""
    sha256: str

    @property
    def digest(self) -> str:
        return _hash(json.dumps(self))


class Evidence:
    """It breaks the ties of one release, and keeps their images within a size and an age."""

    def __init__(
        self, state: State, ties: TieBreaks, names: Sequence[str], mb: float = MEGABYTES, days: float = DAYS
    ) -> None:
        self._state, self._ties, self._names = state, ties, names
        self._most_bytes, self._most_seconds = min(int(mb * 2**20), 2**62), days * _DAY
        with state.transaction():
            self._trim()

    def break_ties(self, client: str, pixels: Pixels, outputs: Outputs, is_true: NDArray[np.bool_]) -> Rows:
        """Return the replies to send. Call it within the client's transaction, once it has been charged."""
        ties, replies = self._ties, outputs.chosen(is_true)
        for row in ties.tied(outputs.undefended):
            pair = tilted(outputs.undefended[row], ties.threshold).argsort()[-2:].tolist()
            decided = int(tilted(replies[row], ties.threshold).argmax())
            if (is_true[row] or not outputs.rejected[row]) and decided in pair:
                first, second = sorted(self._names[each] for each in pair)
                identity = self._keep(client, pixels[row], first, second)
                if winner(ties.key, identity, (first, second)) != self._names[decided]:
                    replies[row] = ties.swapped(replies[row], pair)
        if time.time() >= self._next_expiry:
            self._trim()
        return replies

    def _keep(self, client: str, image: Pixels, first: str, second: str) -> str:
        """Keep an image, unless this client has sent this release one like it, and return its identity."""
        ties, fingerprint = self._ties, fingerprint_of(image)
        cells, key = cells_of(fingerprint), _key_name(ties.key)
        self._state.pool()  # the one lock that all servers share
        found = self._state.execute(
            "SELECT identity, client, release, fingerprint FROM cloneward_evidence "
            f"WHERE cell IN ({', '.join('?' * len(cells))}) AND key = ? ORDER BY position",
            [*cells, key],
        )
        near = cosines(fingerprint, np.frombuffer(b"".join(row[3] for row in found), np.int8))[0] > ties.near
        stored = fingerprint.tobytes()
        copies = [row[:3] for row, is_near in zip(found, near, strict=True) if is_near or row[3] == stored]
        identity: str = copies[0][0] if copies else f"{cells[0]:x}"
        if not copies and any(row[0] == identity for row in found):  # another image has this cell's sign
            identity = _hash(stored.hex())
        if (identity, client, ties.release) in copies:
            return identity

        np.save(file := io.BytesIO(), image if image.dtype == np.uint8 else image.astype(np.float16))
        content, (position, latest, link) = file.getvalue(), _end(self._state)
        facts = client, ties.release, identity, first, second, hashlib.sha256(content).hexdigest()
        tie = Tie(position, max(time.time(), latest), *facts)
        # A client's images to one release share a source, until they are erased.
        query = "SELECT source FROM cloneward_evidence WHERE client = ? AND release = ? AND key = ? LIMIT 1"
        earlier = self._state.execute(query, [client, ties.release, key])
        chained = key, earlier[0][0] if earlier else str(position), tie.digest
        row = *tie, *chained, _hash(link, *chained), len(content) + _ROW_BYTES, cells[0], stored, content
        self._state.execute(f"INSERT INTO cloneward_evidence VALUES (?{', ?' * (len(row) - 1)})", row)
        self._trim()
        return identity

    def _trim(self) -> None:
        """The oldest go first, whoever sent them, so that the owner has no say in which ties stay."""
        state, now = self._state, time.time()
        state.pool()
        bounds = _end(state)[0] - self._most_bytes, now - self._most_seconds
        state.execute("DELETE FROM cloneward_evidence WHERE position < ? OR created <= ?", bounds)
        oldest = state.execute("SELECT min(created) FROM cloneward_evidence")[0][0]
        self._next_expiry = (oldest or now) + self._most_seconds


@dataclass(frozen=True)
class Kept:
    """The ties under one key, oldest first."""

    sources: list[list[Tie]]
    """A list for each client of each release. An image is only in the list of the first to send it."""
    copies: dict[str, list[Tie]]
    """Under each identity, everyone's ties."""
    erased: int
    """How many more such lists have been erased."""
    other_releases: set[str]
    """Those whose ties were broken by another key."""
    seal: str


def read_evidence(state: State, key: bytes, seal: str | None = None) -> Kept:
    """Read what was kept under a key, or only what a published seal covers. Refuse it if it was edited."""
    query = f"SELECT {', '.join(Tie._fields)}, key, source, digest, link FROM cloneward_evidence"
    rows = state.aside.execute(f"{query} ORDER BY position")
    links = [row[-1] for row in rows]
    if seal is not None and seal not in links:
        raise InputError(f"The evidence in {state.name} does not have this seal, or all of it has expired.")
    sources: dict[str, list[Tie]] = {}
    copies: dict[str, list[Tie]] = {}
    erased, others, link, ours = set(), set(), "", _key_name(key)
    for *facts, its_key, source, digest, its_link in rows[: links.index(seal) + 1 if seal else None]:
        tie = Tie(*facts)
        is_erased = tie.client is None and tie.sha256 is None
        is_linked = not link or its_link == _hash(link, its_key, source, digest)
        if not is_linked or not (is_erased or tie.digest == digest):
            raise InputError(_EDITED.format(state.name))
        link = its_link
        if its_key != ours:
            others.add(tie.release)
        elif is_erased:
            erased.add(source)
        else:
            if tie.identity not in copies:
                sources.setdefault(source, []).append(tie)
            copies.setdefault(tie.identity, []).append(tie)
    # Erasing keeps the seal, so an owner who blanks some rows of a source must lose them all.
    whole = [ties for source, ties in sources.items() if source not in erased]
    return Kept(whole, copies, len(erased), others, link)


def image_of(state: State, tie: Tie) -> Pixels:
    """Return a tie's CHW pixels as the model saw them: uint8, or floats in 0..1."""
    rows = state.aside.execute("SELECT image FROM cloneward_evidence WHERE position = ?", [tie.position])
    if not (rows and rows[0][0]):
        raise InputError(f"Some evidence in {state.name} expired or was erased just now. Try again.")
    if hashlib.sha256(rows[0][0]).hexdigest() != tie.sha256:
        raise InputError(_EDITED.format(state.name))
    return np.asarray(np.load(io.BytesIO(rows[0][0])))


def usage(state: State) -> dict[str, tuple[int, int]]:
    """Return the number of images that are kept of each client, and their bytes."""
    query = "SELECT client, count(*), CAST(sum(size) AS BIGINT) FROM cloneward_evidence GROUP BY client"
    return {client: (count, size) for client, count, size in state.aside.execute(query) if client is not None}


def seal_of(state: State) -> str:
    """Return the hash to publish, which fixes all the evidence that has been kept so far."""
    return _end(state)[2]


def erase(state: State, client: str | None) -> int:
    """Erase a client's images, and return their number. Only hashes stay, to show that some are gone."""
    if client != UNNAMED:
        check_name(client)
    with state.transaction():
        state.pool()
        count = len(state.execute("SELECT 1 FROM cloneward_evidence WHERE client = ?", [client]))
        columns = "client", "identity", "first", "second", "sha256", "cell", "fingerprint", "image"
        emptied = ", ".join(f"{column} = NULL" for column in columns)
        state.execute(f"UPDATE cloneward_evidence SET {emptied} WHERE client = ?", [client])
    if not is_url(state.name):
        state.aside.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # SQLite's log holds old pages
    return count


def _end(state: State) -> tuple[int, float, str]:
    """The next position, and the last row's time and link."""
    query = "SELECT position + size, created, link FROM cloneward_evidence ORDER BY position DESC LIMIT 1"
    return (state.execute(query) or [(0, 0.0, "")])[0]


def _key_name(key: bytes) -> str:
    """It does not give the key away."""
    return hashlib.sha256(b"name " + key).hexdigest()[:16]


def _hash(*parts: object) -> str:
    return hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()
