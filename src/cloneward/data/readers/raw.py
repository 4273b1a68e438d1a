"""What a reader returns, before pixels are scaled, labels numbered and splits assigned."""

import re
import unicodedata
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from cloneward.shape import ImageShape

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

    from cloneward.data.readers.filesystem import File

Split = Literal["train", "validation", "test", "all"]

SPLIT_WORDS: dict[str, Split] = {
    **dict.fromkeys(("training", "train"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("testing", "test", "t10k"), "test"),
}


def split_named(*names: str) -> Split:
    """The first split that is mentioned in the names, as in `seg_train` or `t10k-images`."""
    for name in names:
        for word in re.findall(r"t10k|[a-z]+", unicodedata.normalize("NFKC", name).lower()):
            if split := SPLIT_WORDS.get(word.removesuffix("set")):
                return split
    return "all"


@dataclass(frozen=True, slots=True)
class LazyImage:
    """One image, decoded only when its final size is known, so that large photos never pile up."""

    shape: Callable[[], ImageShape]
    pixels: Callable[[], "Tensor"]
    """1xCxHxW, with any alpha as the second or the fourth channel."""
    file: "File | None" = None
    """Unless it comes from a Python object."""
    shrunk: Callable[[int], "Tensor"] | None = None
    """Like `pixels`, but a huge image may come scaled down, to well over the given shorter side."""
    content_key: Hashable = None
    """The same for copies, where the image has no file and its pixels are slow to get."""

    def pixels_for(self, side: int | None) -> "Tensor":
        return self.shrunk(side) if self.shrunk and side else self.pixels()


@dataclass(frozen=True)
class RawSplit:
    images: "NDArray[Any] | list[LazyImage]"
    labels: "NDArray[Any] | Sequence[Any] | None" = None
    places: Sequence[str] = ()
    """Where each label is written, if that is neither its image's file nor a row of an array."""
    origin: str = ""
    """The folder, file or key that it was found under."""


@dataclass
class RawDataset:
    splits: dict[Split, RawSplit]
    class_names: Sequence[str] | None = None
    """The classes in their order, where the source gives one."""
    other_labels: Sequence[str] = ()
    """Classes that exist though they may have no image, such as an empty folder's."""
    notes: list[str] = field(default_factory=list)
    form: str = ""
    """The kind of files that were read, in words."""
    shallow_white: int | None = None
    """The top of a smaller depth that holds all its 16-bit pixels, once they have been measured."""

    @property
    def has_labels(self) -> bool:
        return any(split.labels is not None for split in self.splits.values())
