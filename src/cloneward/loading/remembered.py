"""What searches for the preprocessing have found, kept in the user's cache folder for later commands."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

import torch
from torch import Tensor

from cloneward.data.downloads import results_folder
from cloneward.data.resize import ResizeSpec
from cloneward.devices import one_thread
from cloneward.errors import ClonewardError
from cloneward.files import write_atomically
from cloneward.options.model import ModelOptions
from cloneward.settings import Settings
from cloneward.targets.backend import Backend
from cloneward.targets.local import WrappedTarget, probe_images
from cloneward.targets.preprocessing import Preprocessing

_FORMAT = 1
T = TypeVar("T", bound=Settings)


class Settled(Settings):
    """A preprocessing that a search has settled is kept as the options that ask for it."""

    options: ModelOptions
    white: int
    dim: bool

    @classmethod
    def of(cls, target: WrappedTarget, resizing: ResizeSpec) -> Self:
        scale = target.preprocessing.model_dump(include={"pixel_range", "mean", "std", "bgr", "layout"})
        options = ModelOptions(input_shape=target.input_shape, **scale, **resizing.options())
        return cls(options=options, white=resizing.white, dim=resizing.dim)


class _Entry(Settings):
    value: str
    preprocessing: Preprocessing
    outputs: tuple[float, ...]
    """For a probe, since two torch modules may have the same weights and other code."""


def remember(target: WrappedTarget, question: str | ModelOptions, value: Settings | None) -> None:
    """Keep the answer to a question about a model, or with None drop it. The cache may be unwritable."""
    backend, steps = target.backend, target.preprocessing
    with suppress(OSError, ClonewardError, RuntimeError):
        path = _path(backend, question)
        if value is None:
            path.unlink()
        elif backend.shareable:  # a function's weights are out of sight
            outputs = tuple(_outputs(backend, steps).tolist())
            entry = _Entry(value=value.model_dump_json(), preprocessing=steps, outputs=outputs)
            text = entry.model_dump_json()
            write_atomically(path, f"{_digest(path.name + text)}\n{text}")


def recall(backend: Backend, question: str | ModelOptions, kind: type[T]) -> T | None:
    """Return the answer that was kept, unless it is missing or damaged or the model has changed."""
    with suppress(OSError, ValueError, ClonewardError, RuntimeError):  # the last: a user with no home folder
        path = _path(backend, question)
        checksum, _, text = path.read_text("utf-8").partition("\n")
        if checksum == _digest(path.name + text):
            entry = _Entry.model_validate_json(text)
            then, now = torch.tensor(entry.outputs), _outputs(backend, entry.preprocessing)
            if then.shape == now.shape and now.allclose(then, rtol=1e-3, atol=1e-4):
                return kind.model_validate_json(entry.value)
    return None


def _path(backend: Backend, question: str | ModelOptions) -> Path:
    if not isinstance(question, str):  # what was found under a flag that changes answers must not outlive it
        question = question.model_dump_json(exclude={"class_order", "threshold", "trust", "expect_accuracy"})
    return results_folder() / "preprocessing" / _digest(f"{_FORMAT} {backend.digest()} {question}")


def _outputs(backend: Backend, preprocessing: Preprocessing) -> Tensor:
    with one_thread():
        outputs = backend.run(preprocessing(probe_images(preprocessing.shape, 2)))
    return torch.cat([values.cpu().flatten()[:64].float() for values in outputs.values()]).nan_to_num()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
