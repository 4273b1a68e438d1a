"""What the owner watches. The share of rejected images shows drift, and the alarms show single clients."""

from collections import deque
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

RECENT_IMAGES = 1000
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


class Metrics:
    def __init__(self, in_flight: Callable[[], int]) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._recent: deque[bool] = deque(maxlen=RECENT_IMAGES)
        self._requests = Counter(
            "cloneward_requests", "Inference requests.", ["protocol", "status"], registry=registry
        )
        self._seconds = Histogram(
            "cloneward_request_seconds", "Time to answer a request.", buckets=_SECONDS, registry=registry
        )
        self._images = Counter("cloneward_images", "Images answered.", registry=registry)
        self._rejected = Counter("cloneward_rejected_images", "Images the gate rejected.", registry=registry)
        self.alarms = Counter("cloneward_alarms", "Alarms that the monitor raised.", registry=registry)
        Gauge(
            "cloneward_rejected_share",
            f"Share of the last {RECENT_IMAGES} images that the gate rejected.",
            registry=registry,
        ).set_function(lambda: sum(self._recent) / max(1, len(self._recent)))
        Gauge("cloneward_requests_in_flight", "Requests in the server.", registry=registry).set_function(
            in_flight
        )

    def count_request(self, protocol: str, status: int, seconds: float) -> None:
        self._requests.labels(protocol, status).inc()
        if status == 200:
            self._seconds.observe(seconds)

    def count_images(self, flagged: NDArray[np.bool_]) -> None:
        verdicts = flagged.tolist()
        self._images.inc(len(verdicts))
        self._rejected.inc(sum(verdicts))
        self._recent.extend(verdicts)
