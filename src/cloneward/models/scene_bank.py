"""Numbered scenes. They depend on no model, so they and their features are kept in the user's cache."""

from collections.abc import Iterable
from dataclasses import dataclass

import PIL
import torch
from torch import Tensor

from cloneward.data.cache import RowCache, image_digests, users_cache
from cloneward.randomness import generator
from cloneward.source_digest import source_digest
from cloneward.synthetic.scenes import draw_scenes
from cloneward_runtime.shape import ImageShape

PUBLIC: set[bytes] = set()
"""The digests of the kept scenes that this process has taken. No other image gets into the user's cache."""


@dataclass(frozen=True)
class SceneBank:
    """A bank gives the same scene for the same number. Banks of different names have none in common."""

    name: int | str

    def take(self, numbers: Iterable[int], shape: ImageShape) -> Tensor:
        """As float32 NCHW in 0..1."""
        wanted = [int(number) for number in numbers]
        if not wanted:
            return torch.empty(0, *shape)

        def draw(rows: list[int]) -> Tensor:
            scenes = [draw_scenes(1, shape, generator("scene", self.name, wanted[row])) for row in rows]
            return torch.cat(scenes).mul_(255).round_().flatten(1)

        is_kept = max(wanted) * shape.size < 2**29  # later scenes would only push the first ones out
        source = f"{source_digest(draw_scenes)} {PIL.__version__} {self.name!r} {shape}"
        names = [b"%d" % number for number in wanted]
        pixels = (users_cache() if is_kept else RowCache()).rows(source, names, draw, torch.uint8, 8)
        scenes = pixels.view(-1, *shape) / 255
        if is_kept:
            PUBLIC.update(image_digests(scenes))
        return scenes
