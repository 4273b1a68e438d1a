"""A local model that computes its answer to an image once, however often it is asked."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cloneward.data.cache import RowCache, image_digests, padded
from cloneward.devices import CPU, inference_batch
from cloneward.targets.base import Answers, Target
from cloneward.targets.local import probe_images

_SHOWN = (
    *("name", "description", "shape", "classes", "class_names", "resizing", "base"),
    *("threshold", "gives_probabilities", "taps", "device", "shareable"),
)


class CachedTarget(Target):
    """A cache of answers stands behind the Oracle and any defense, so queries are counted and defended."""

    def __init__(self, target: Target, cache: RowCache | None = None) -> None:
        """With a `cache`, processes share the answer to each image. With none, this and its copies do."""
        self._target, self._cache = target, cache
        # A digest misses changes to a module's code, so no later audit is given these answers.
        self._key = f"{cache.opening} {target.digest()} {target.taps}" if cache else ""
        self._kept: dict[bytes, bytes] = {}
        vars(self).update({name: getattr(target, name) for name in _SHOWN})

    @property
    def undefended(self) -> Target:
        """The model itself, which remembers nothing."""
        return self._target

    def answer(self, images: Tensor, rng: torch.Generator | None = None) -> Answers:
        if self.device != CPU or not len(images):  # a GPU answers sooner than the CPU could look it up
            return self._target.answer(images, rng)
        names, compute, batch = image_digests(images), partial(self._rows, rng=rng), inference_batch(CPU)
        if self._cache:
            rows = self._cache.rows(
                self._key, names, lambda new: padded(compute, images[new], batch), torch.float32, 2 * batch
            )
        else:
            if new := [row for row, name in enumerate(names) if name not in self._kept]:
                computed = zip(new, compute(images[new]).cpu().numpy(), strict=True)
                self._kept.update({names[row]: values.tobytes() for row, values in computed})
            content = bytearray().join(self._kept[name] for name in names)
            rows = torch.frombuffer(content, dtype=torch.float32).view(len(names), -1)
        rows = rows.to(images.device)
        return Answers(rows[:, : self.classes], features=rows[:, self.classes :] if self.taps else None)

    def _rows(self, images: Tensor, rng: torch.Generator | None) -> Tensor:
        answers = self._target.answer(images, rng)
        return torch.cat([part for part in (answers.probabilities, answers.features) if part is not None], 1)

    def digest(self) -> str:
        return self._target.digest()

    def network(self) -> nn.Module | None:
        return self._target.network()

    def on(self, device: torch.device) -> "CachedTarget":
        moved = self._target.on(device)
        return self.changed(_target=moved, device=moved.device)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CachedTarget":
        return self.changed(_target=copy.deepcopy(self._target, memo))


def remembering(target: Target, cache: RowCache | None = None) -> Target:
    """Return the target with a cache of the model's answers behind any defense, if one would be right."""
    model = target.undefended
    # Nothing is known of a function, which may count its callers.
    if model.remote or not model.shareable or answers_at_random(model):
        return target
    cached = CachedTarget(model, cache)
    return cached if model is target else target.changed(original=cached)


def answers_at_random(target: Target) -> bool:
    """Tell whether a local model, behind any defense, answers one image in two ways."""
    model, images = target.undefended, probe_images(target.shape, 2)
    with torch.random.fork_rng(devices=[]):
        return not target.remote and not model(images).equal(model(images))
