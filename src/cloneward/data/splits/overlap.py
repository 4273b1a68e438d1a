"""How many test images are also among the training images."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

from torch import Tensor

from cloneward.data.images import Images
from cloneward.data.readers.filesystem import File
from cloneward.data.readers.raw import LazyImage

MOST_OPENED = 50_000
"""Files of each split. Beyond this, an even sample of them is compared."""
_COMPARED_BYTES = (2**13, 2**18)


def count_overlap(train: Images | None, test: Images) -> int:
    """Exact copies: of the pixels where those are in memory, and otherwise of the files."""
    if train is None:
        return 0
    if train.lazy is None or test.lazy is None:
        if any(images.lazy and not images.lazy.is_small for images in (train, test)):
            return 0  # files cannot be compared with pixels unless all are decoded
        known = set(_row_keys(train.pixels))
        return sum(key in known for key in _row_keys(test.pixels))
    sides: list[Sequence[LazyImage]] = [train.lazy.images, test.lazy.images]
    # Each test is dearer than the last, and sees only what that left.
    sides = [side[:: len(side) // MOST_OPENED + 1] for side in _shared(sides, _cheap_key)]
    for count in _COMPARED_BYTES:
        sides = _shared(sides, partial(_content_key, count))
    return len(sides[1])


def _shared(
    sides: list[Sequence[LazyImage]], key: Callable[[LazyImage], Hashable]
) -> list[Sequence[LazyImage]]:
    keys = [list(map(key, side)) for side in sides]
    both = set(keys[0]) & set(keys[1])
    return [
        [image for image, own in zip(side, side_keys, strict=True) if own in both]
        for side, side_keys in zip(sides, keys, strict=True)
    ]


def _row_keys(pixels: Tensor) -> list[int]:
    """At 8 bits, since one split may be held as floats and the other as bytes."""
    rows = pixels.numpy()
    if pixels.is_floating_point():
        return [hash((255 * row).round().astype("uint8").tobytes()) for row in rows]
    return [hash(row.tobytes()) for row in rows]


def _cheap_key(image: LazyImage) -> Hashable:
    return image.file.size if image.file else image.content_key or _row_keys(image.pixels())[0]


def _content_key(count: int, image: LazyImage) -> Hashable:
    return (image.file.size, hash(_middle(image.file, count))) if image.file else _cheap_key(image)


def _middle(file: File, count: int) -> bytes:
    """The starts of different files are often alike."""
    with file.open() as stream:
        stream.seek(max(0, file.size - count) // 2)
        return stream.read(count)
