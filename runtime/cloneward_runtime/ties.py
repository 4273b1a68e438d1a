"""Keyed tie-breaks: where two classes nearly tie, a fair sign from the key and the image picks one.

The runner-up is then nearly as likely to be right, so honest users lose little. A model that learns from
the answers learns the signs, and any other can only guess them.
"""

import hmac
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from cloneward_runtime.outputs import Pixels, Rows

Fingerprint = NDArray[np.int8]

NEAR = 0.9
_WAVES, _CELL_WAVES, _UNSURE_BITS = 12, 5, 7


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
    spectrum = _waves(grey.shape[0]) @ (grey - grey.mean()) @ _waves(grey.shape[1]).T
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


@lru_cache(8)
def _waves(size: int) -> Rows:
    """The cosine transform, without the constant wave: stripes are often the same in a whole field."""
    return np.cos(np.outer(np.arange(1, _WAVES + 1), np.arange(size) + 0.5) * np.pi / size).astype(np.float32)
