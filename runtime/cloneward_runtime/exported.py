"""The file that `cloneward export --runtime` writes: a graph, with a manifest in its metadata.

The graph takes `images`, float32 NCHW in 0..1, and gives `probabilities` and then columns of `Outputs`.
"""

import base64
import ctypes
import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np
import onnxruntime

from cloneward_runtime.errors import InputError, first_line, unreadable
from cloneward_runtime.monitor import Monitor
from cloneward_runtime.outputs import Outputs, Pixels, Rows
from cloneward_runtime.resize import Resizing, as_floats
from cloneward_runtime.shape import ImageShape, ResizeSteps
from cloneward_runtime.ties import TieBreaks

FORMAT = 1
MANIFEST_KEY = "cloneward_runtime"
_EXPORT = "Write one with `cloneward export MODEL --runtime --out FILE.onnx`."
_UPGRADE = "Export the model again, or upgrade onnxruntime."
_SESSIONS: WeakSet[Any] = WeakSet()


@dataclass(frozen=True)
class Manifest:
    """All that the runtime needs to know of a model, besides its outputs."""

    name: str
    resizing: Resizing
    """It ends in the model's shape."""
    class_names: tuple[str, ...]
    """No two are the same."""
    threshold: float | None
    """For two classes: the score of the second above which that is the answer."""
    abstains: bool
    monitor: Monitor | None
    ties: TieBreaks | None

    @property
    def shape(self) -> ImageShape:
        assert self.resizing.shape is not None
        return self.resizing.shape

    def decided(self, probabilities: Rows) -> list[int]:
        """The class that each row names."""
        if self.threshold is None:
            return probabilities.argmax(1).tolist()
        return (probabilities[:, 1] > self.threshold).astype(int).tolist()

    def by_name(self, probabilities: Rows) -> list[dict[str, float]]:
        """For each row, the decided class first, and then the others by probability."""
        orders = (-probabilities).argsort(1, kind="stable").tolist()
        rows = zip(probabilities.tolist(), self.decided(probabilities), orders, strict=True)
        return [{self.class_names[at]: row[at] for at in (first, *order)} for row, first, order in rows]

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **_plain(self)}, default=_plain)

    @classmethod
    def from_json(cls, text: str, name: str) -> "Manifest":
        """Read the manifest of the file that has this name."""
        try:
            stored = json.loads(text, object_hook=_restored)
            if (found := stored.pop("format")) <= FORMAT:
                stored["name"], stored["class_names"] = name, tuple(stored["class_names"])
                for key, build in (("resizing", _resizing), ("monitor", Monitor), ("ties", TieBreaks)):
                    stored[key] = stored[key] and build(**stored[key])
                return cls(**stored)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise InputError(f"The metadata of {name} is damaged. {_EXPORT}") from error
        raise InputError(f"{name} is in runtime format {found}, which is too new. Upgrade cloneward-runtime.")


class Graph:
    """An exported graph as the engine's `Model`. Any number of threads may call it at once."""

    def __init__(self, source: bytes | str, name: str, threads: int | None = None) -> None:
        self._session = open_session(source, name, threads, _EXPORT)
        if (stored := self._session.get_modelmeta().custom_metadata_map.get(MANIFEST_KEY)) is None:
            raise InputError(f"{name} was not exported for the runtime, so it cannot be watched. {_EXPORT}")
        self.manifest = Manifest.from_json(stored, name)
        self._columns = [each.name for each in self._session.get_outputs() if each.name in Outputs._fields]
        self._batch = self._session.get_inputs()[0].shape[0]

    @classmethod
    def open(cls, path: str | os.PathLike[str], threads: int | None = None) -> "Graph":
        file = Path(path).expanduser()
        try:
            file.open("rb").close()
        except OSError as error:
            raise unreadable(str(path), error, "Check the model's path.") from error
        return cls(str(file), file.name, threads)

    def __call__(self, images: Pixels, clients: Sequence[str] = ()) -> Outputs:
        """Every client gets the same mark."""
        if not isinstance(size := self._batch, int):
            return self._run(images)
        padded = np.resize(images, (math.ceil(len(images) / size), size, *images.shape[1:]))
        return Outputs.joined(list(map(self._run, padded))).rows(slice(len(images)))

    def _run(self, images: Pixels) -> Outputs:
        replies, *others = self._session.run(["probabilities", *self._columns], {"images": as_floats(images)})
        outputs = Outputs.of(replies, **dict(zip(self._columns, others, strict=True)))
        if not math.isfinite(outputs.undefended.sum()):
            raise InputError(f"{self.manifest.name} answered with NaN. Check the model's weights.")
        return outputs


def open_session(source: bytes | str, name: str, threads: int | None, fix: str = _UPGRADE) -> Any:
    """Open a graph or its path on the CPU. With no `threads`, onnxruntime takes one for each core."""
    onnxruntime.disable_telemetry_events()  # the metadata holds secrets
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = 4  # errors are raised, so they need not be printed too
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        _SESSIONS.add(session := onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"]))
    except Exception as error:
        raise InputError(f"onnxruntime cannot open {name}: {first_line(error).rstrip('.')}. {fix}") from error
    return session


def _abandon_sessions() -> None:
    """A forked process lacks their threads, so freeing one would wait for ever."""
    for session in _SESSIONS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if os.name == "posix":
    os.register_at_fork(after_in_child=_abandon_sessions)


def _plain(value: Any) -> dict[str, Any]:
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value) if field.init}
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    return {**_plain(value.tobytes()), "dtype": value.dtype.str, "shape": value.shape}


def _restored(stored: dict[str, Any]) -> Any:
    if "base64" not in stored:
        return stored
    content = base64.b64decode(stored["base64"])
    return np.frombuffer(content, stored["dtype"]).reshape(stored["shape"]) if "dtype" in stored else content


def _resizing(shape: list[int], steps: list[Any] | None, **others: Any) -> Resizing:
    exact = ResizeSteps(steps[0], *map(tuple, steps[1:])) if steps else None
    return Resizing(ImageShape(*shape), steps=exact, **others)
