"""`Shield`, which answers photos inside an owner's own server."""

import math
import os
import re
import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass

from PIL import Image

from cloneward_runtime.database import StateError
from cloneward_runtime.decode import Photo, decode_photo
from cloneward_runtime.engine import Alarm as Alarm
from cloneward_runtime.engine import Engine, Rules
from cloneward_runtime.errors import InputError, RequestError
from cloneward_runtime.exported import Graph
from cloneward_runtime.outputs import Outputs
from cloneward_runtime.resize import join_pixels
from cloneward_runtime.state import UNNAMED, Place, check_name
from cloneward_runtime.ties import erase

_VALUES_AT_ONCE = 2**20
_OPTIONAL = ("quota", "rate_limit", "threads")
_FLAG = re.compile(r"--((?:state|quota|rate|on|alarm|keep|evidence)\b[a-z-]*)")


@dataclass(eq=False, repr=False)  # the state and the webhook may hold secrets
class Shield(Rules, AbstractContextManager["Shield"]):
    """A shield decodes photos, answers them as `cloneward serve` does, and counts and watches its callers.

    Any number of threads may share one, and any number of processes may share its state.

    Args:
        model: The file that `cloneward export --runtime` wrote.
        state: A folder or a postgresql:// URL that keeps counts and alarms. With none, they are forgotten.
        quota: The images that a client may send in each period.
        quota_period: Quotas start again each day or month, in UTC.
        rate_limit: The images a second that a client may send.
        on_alarm: What follows when the monitor accuses a client: log, throttle or block.
        alarm_callback: Called with each new alarm, before the answer that raised it is returned.
        alarm_webhook: A URL to which each alarm is posted as JSON.
        keep_evidence: Break near ties by the key, and keep those images in the state for `verify`.
        evidence_mb: The most that the kept images may take, in MiB.
        evidence_days: How long they are kept.
        max_megapixels: The largest image in a file, in millions of pixels.
        threads: How many threads compute one answer. By default, there is one for each core.
    """

    model: str | os.PathLike[str]
    state: Place | None = None
    _: KW_ONLY
    max_megapixels: float = 64
    threads: int | None = None

    def __post_init__(self) -> None:
        for keyword in ("max_megapixels", "evidence_mb", "evidence_days", *_OPTIONAL):
            _check_positive(keyword, getattr(self, keyword))
        if self.quota_period not in ("day", "month"):
            raise InputError(f"`quota_period` cannot be {self.quota_period!r}. Choose day or month.")
        if self.on_alarm not in ("log", "throttle", "block"):
            raise InputError(f"`on_alarm` cannot be {self.on_alarm!r}. Choose log, throttle or block.")
        self._opening = threading.Lock()
        try:
            self._open()
        except InputError as error:  # the messages that `serve` shares name its flags
            error.args = (_FLAG.sub(lambda flag: f"`{flag[1].replace('-', '_')}`", str(error)),)
            raise
        self.class_names = self._graph.manifest.class_names

    def predict(
        self,
        photo: Photo,
        client: str | None = None,
        *,
        quota: int | None = None,
        rate_limit: float | None = None,
    ) -> dict[str, float]:
        """Return each class's probability, with the decided class first, or raise a `RequestError`.

        Args:
            photo: An image file's bytes, its path, or a Pillow image.
            client: The account that sent it. Callers with no name are watched as one, and earn no credit.
            quota: This client's own quota, in place of the shield's.
            rate_limit: This client's own rate, in place of the shield's.
        """
        return self.predict_many([photo], client, quota=quota, rate_limit=rate_limit)[0]

    def predict_many(
        self,
        photos: Iterable[Photo],
        client: str | None = None,
        *,
        quota: int | None = None,
        rate_limit: float | None = None,
    ) -> list[dict[str, float]]:
        """Answer several photos of one client as `predict` does, and charge for all of them or for none."""
        if isinstance(photos, bytes | str | os.PathLike | Image.Image):
            raise InputError("predict_many takes a list of photos. Give one photo to predict.")
        _check_positive("quota", quota)
        _check_positive("rate_limit", rate_limit)
        is_limited = quota or rate_limit or self.quota or self.rate_limit or self.on_alarm != "log"
        if client is not None or is_limited:  # a caller with no name would escape every limit
            check_name(client)
        if not (photos := list(photos)):
            return []
        engine, graph = self._own_engine(), self._graph
        resizing, size = graph.manifest.resizing, max(_VALUES_AT_ONCE // graph.manifest.shape.size, 1)
        try:
            ticket = engine.admit(client or UNNAMED, len(photos), rate_limit, quota)
            pixels = join_pixels([decode_photo(photo, resizing, self.max_megapixels) for photo in photos])
            parts = [graph(pixels[start : start + size]) for start in range(0, len(pixels), size)]
            (outcome,) = engine.settle([(ticket, pixels, Outputs.joined(parts))])
        except StateError as error:  # its message is the caller's, and does not give the cause
            error.log()
            raise
        if isinstance(outcome, RequestError):
            raise outcome
        return graph.manifest.by_name(outcome.probabilities)

    def block(self, client: str, blocked: bool = True) -> None:
        """Refuse all of a client's requests, or stop doing so."""
        self._own_engine().block(client, blocked)

    def clear_alarm(self, client: str | None) -> bool:
        """Clear a client's alarm, or with None the pooled one. It returns False if there was none."""
        return self._own_engine().clear_alarm(client)

    def erase_evidence(self, client: str) -> int:
        """Erase the images that are kept of a client, and return their number."""
        return erase(self._own_engine().state, client)

    def close(self) -> None:
        """Close the state, in which every answer has been counted already."""
        self._engine.close()

    def __exit__(self, *error: object) -> None:
        self.close()

    def _open(self) -> None:
        self._graph = Graph.open(self.model, self.threads)
        self._engine, self._process = Engine(self._graph.manifest, self.state, self), os.getpid()

    def _own_engine(self) -> Engine:
        """Threads and connections do not survive a fork, as with gunicorn's --preload."""
        if self._process != os.getpid():
            with self._opening:
                if self._process != os.getpid():
                    self.close()
                    self._open()
        return self._engine


def _check_positive(keyword: str, value: object) -> None:
    is_left_out = value is None and keyword in _OPTIONAL
    if not (is_left_out or (isinstance(value, int | float) and 0 < value < math.inf)):
        raise InputError(f"`{keyword}` cannot be {value!r}. Give a number above 0.")
