"""A local model that computes its answer to an image once, however many runs ask."""

import torch
from torch import Tensor

from cloneward.data.row_cache import RowCache
from cloneward.devices import inference_batch
from cloneward.targets.base import Answers, Target
from cloneward.targets.wrapped import probe_images


class CachedTarget(Target):
    """It stands behind the Oracle and any defense, so every query is still counted and defended."""

    def __init__(self, target: Target, cache: RowCache, device: torch.device) -> None:
        self._target, self._cache = target, cache
        # A digest misses changes to a module's code, so no later audit is given these answers.
        self._key = f"{cache.opening} {target.digest()}"
        self._batch = inference_batch(device)
        self.name, self.shape, self.classes = target.name, target.shape, target.classes
        self.gives_probabilities = target.gives_probabilities

    def answer(self, images: Tensor, rng: torch.Generator | None = None) -> Answers:
        rows = self._cache.rows(self._key, images, self._target, torch.float32, self._batch)
        return Answers(rows.to(images.device))

    def digest(self) -> str:
        return self._target.digest()


def answers_at_random(target: Target) -> bool:
    """Whether a local model, behind any defense, answers one image in two ways."""
    model, images = getattr(target, "original", target), probe_images(target.shape, 2)
    with torch.random.fork_rng(devices=[]):
        return not target.remote and not model(images).equal(model(images))
