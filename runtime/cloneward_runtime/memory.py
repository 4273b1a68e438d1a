"""Recognising an image among a client's latest ones, of which only a few numbers are kept.

An image is described twice: by its sketch, which says what the model sees in it, and by its layout, which
is the lowest frequencies of its pixels. Either alone is misled. All noise has one sketch, and all X-rays
have one layout.
"""

import math
import zlib
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cloneward_runtime.outputs import Pixels, Rows

WIDTH = 32
"""The length of a layout, and of the steadiest part of a sketch, which is all that is compared."""
PROBES = 512
"""The most images of the owner's that a client's are compared with."""
REMEMBERED = 192
_ENTRY = np.dtype(
    [
        ("vector", "i1", (2, WIDTH)),
        ("seen", "<i8"),  # the number of its latest copy, whose contrast is next
        ("contrast", "<f4"),
        ("gap", "<f4"),  # that a copy must fall below to be closing in
        ("visits", "u1"),
        ("is_true", "?"),
    ]
)
_RECORD = np.dtype(
    [
        # These two change only with a true answer, so they lie between bytes that always change.
        ("nearness", "i1", PROBES),
        ("agrees", "?", PROBES),
        ("counts", "<i8", 2),  # of all digests and all entries so far
        ("digests", "<u4", REMEMBERED),
        ("entries", _ENTRY, REMEMBERED),
    ]
)
_SAMPLES = 32
"""Pixels that are read along each side."""
_COPY, _ALIKE = 0.95, 0.75
"""The mean of two cosines: that of the sketches, and that of the layouts."""
_SAME_PICTURE, _SAME_CONTRAST = 0.999, 0.05
"""Saving anew, or a still camera's noise, keeps the cosine of two layouts and their contrasts this close."""
_SAME_LAYOUT, _NEARER, _CROWD = 0.4, 0.6, 8
"""A variation keeps the layout, and is that much nearer to its original than to the eighth nearest image.

This is Lowe's (2004) ratio test. It spares a client whose images are all alike.
"""
_NEXT, _RUN = 4, 16
"""Within so many images, a like one is the next frame or tile, or at least belongs to the same run."""
_PROBING = range(2, 5)
"""The returns to one image that count. The first may be a second pass, and many are a plain background."""
_FIRST_CLOSING, _CLOSING = 1 / 8, 1 / 2
"""Each step of a bisection halves the gap. Noise sets ever fewer such records, however small the gap is."""


class Sighting(NamedTuple):
    """All that the monitor needs of one image."""

    digest: int
    vector: Rows
    """Its sketch and its layout, each of length 1."""
    contrast: float
    gap: float
    """Between the logarithms of the model's two highest probabilities, and infinite if the second is 0."""


class Recognised(NamedTuple):
    """How an image relates to those that its client sent before."""

    is_retry: bool
    is_copy: bool
    """It is all but the same as an earlier one, and below, that one got a true answer."""
    copies_true: bool
    is_next: bool
    """It is a copy, or the next frame or tile of a scene."""
    kinship: float
    """The highest cosine of its sketch with one of the last few, which is high for parts of one photo."""
    returns: bool
    """It goes back to an image from an earlier run, and not for the first time."""
    closes_in: bool
    """It is a copy that lies much nearer to a boundary between classes than any before it."""


def describe(pixels: Pixels, sketches: NDArray[np.int8], scores: Rows) -> tuple[list[Sighting], Rows]:
    """Return a sighting of each image, and all their sketches at length 1."""
    count, channels, height, width = pixels.shape
    down, across = max(height // _SAMPLES, 1), max(width // _SAMPLES, 1)
    samples = pixels[:, :, down // 2 :: down, across // 2 :: across]
    grey = np.add.reduce(samples, 1, np.float32)
    grey *= 1 / (channels * (255 if pixels.dtype == np.uint8 else 1))
    waves = (_cosines(grey.shape[1]) @ grey @ _cosines(grey.shape[2]).T).reshape(count, -1)
    vectors = np.empty((count, 2, WIDTH), np.float32)
    vectors[:, 1] = waves[:, 1 : WIDTH + 1]
    vectors[:, 0] = sketches[:, :WIDTH] if sketches.size else vectors[:, 1]
    vectors = unit(vectors)
    likeliest, sightings = np.sort(scores)[:, -2:].tolist(), []
    for row, mean in enumerate(waves[:, 0].tolist()):
        flat, (second, first) = grey[row].ravel(), likeliest[row]
        contrast = math.sqrt(max(float(flat @ flat) / len(flat) - mean**2, 0))
        gap = math.log(first / second) if second > 0 else math.inf
        # With the sketch in it, a thief cannot pass for a retry by keeping the pixels that are read.
        digest = zlib.crc32(sketches[row].tobytes(), zlib.crc32(flat.data))
        sightings.append(Sighting(digest, vectors[row], contrast, gap))
    return sightings, vectors[:, 0]


def unit(rows: NDArray[Any]) -> Rows:
    """Scale each vector along the last axis to length 1."""
    return rows / np.sqrt(np.add.reduce(rows * rows, -1, keepdims=True) + 1e-9)


@cache
def _cosines(length: int) -> Rows:
    """The first rows of the discrete cosine transform. The very first takes the mean."""
    angles = np.pi * np.arange(6)[:, None] * (np.arange(length) + 0.5) / length
    return (np.cos(angles) / length).astype(np.float32)


class Memory:
    """A client's latest images, in rings of a fixed size, so that a database rewrites little of them."""

    def __init__(self, stored: bytes) -> None:
        self._bytes = bytearray(stored.ljust(_RECORD.itemsize, b"\0"))
        record = np.frombuffer(self._bytes, _RECORD)[0]
        self.nearness: NDArray[np.int8] = record["nearness"]
        """From each probe to the nearest image that got a true answer, and below, if they share a class."""
        self.agrees: NDArray[np.bool_] = record["agrees"]
        self._counts, self._digests, self._entries = record["counts"], record["digests"], record["entries"]
        self._seen, vectors = self._entries["seen"], self._entries["vector"].swapaxes(0, 1)
        self._vectors = np.multiply(vectors, 1 / 127, dtype=np.float32, order="C")

    def to_bytes(self) -> bytes:
        unused = max(REMEMBERED - int(self._counts[1]), 0) * _ENTRY.itemsize
        return bytes(self._bytes[: len(self._bytes) - unused])

    def recognise(self, image: Sighting, number: int, owners: float) -> Recognised:
        """Compare the client's image of that number with the earlier ones, and remember it.

        `owners` is its cosine with the owner's images. An earlier one must be nearer to count.
        """
        distinct, kept = self._counts.tolist()
        if not (is_retry := bool(np.count_nonzero(self._digests == image.digest))):
            self._digests[distinct % REMEMBERED] = image.digest

        sketches, layouts = (self._vectors @ image.vector[:, :, None])[:, :, 0]
        likeness = (sketches + layouts) / 2
        row = int(likeness.argmax())
        entry, nearest, layout = self._entries[row], float(likeness[row]), float(layouts[row])
        _, seen, contrast, gap, visits, was_true = entry.item()
        last_alike = int(np.maximum.reduce(self._seen, where=likeness > _ALIKE, initial=-_RUN))
        kinship = float(np.maximum.reduce(sketches, where=self._seen >= number - _NEXT, initial=0))
        crowd = float(np.partition(likeness, -_CROWD)[-_CROWD])

        stored = self._vectors[1, row]  # which was rounded, and so is not quite of length 1
        is_copy, is_unedited = nearest > _COPY, layout > _SAME_PICTURE * math.sqrt(stored @ stored)
        is_same = is_copy and is_unedited and math.isclose(image.contrast, contrast, rel_tol=_SAME_CONTRAST)
        stands_out = 1 - nearest < _NEARER * (1 - crowd) and float(sketches[row]) > owners
        is_variation = stands_out and layout > _SAME_LAYOUT
        goes_back = is_variation and not (is_same or is_retry) and number - max(seen, last_alike) > _RUN
        closes_in = is_copy and image.gap < gap

        entry["visits"] = visits = min(visits + goes_back, _PROBING.stop)
        if is_copy:  # it is not kept, or small steps could carry a true answer to any image
            entry["seen"], entry["contrast"] = number, image.contrast
            entry["gap"] = _CLOSING * image.gap if closes_in else gap
        else:
            row, vector = kept % REMEMBERED, np.rint(127 * image.vector)
            gap = min(gap, _CLOSING * image.gap) if nearest > _ALIKE else _FIRST_CLOSING * image.gap
            self._entries[row] = vector, number, image.contrast, gap, visits * is_variation, False
            self._vectors[:, row] = vector * np.float32(1 / 127)
        self._entry, self._counts[:] = self._entries[row], (distinct + (not is_retry), kept + (not is_copy))
        return Recognised(
            is_retry=is_retry,
            is_copy=is_copy,
            copies_true=is_copy and was_true,
            is_next=is_copy or number - last_alike <= _NEXT,
            kinship=kinship,
            returns=goes_back and visits in _PROBING,
            closes_in=closes_in,
        )

    def note_answer(self, is_true: bool) -> None:
        """Of the image that was last recognised."""
        self._entry["is_true"] = is_true
