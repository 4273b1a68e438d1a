"""`collage`'s edits, made on a few of the owner's own photos."""

from pydantic import Field

from cloneward.attacks.public_data.collage import Collage


class Remix(Collage):
    """A few real photos, then crops and mixtures of them among generated scenes."""

    name = "remix"
    knowledge = "few-images"
    photos_first = True

    generated: float = Field(0.3, ge=0, le=1)
    """The share of the later queries that are generated scenes."""
