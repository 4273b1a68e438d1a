"""When the server's monitor would have noticed an attack, with PRADA beside it."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cloneward.evaluation.result import Detection
from cloneward.monitoring.monitor import MEMORY, Monitor, Watch
from cloneward.monitoring.prada import Prada
from cloneward.monitoring.sequential import Bet
from cloneward.targets.base import Answers

_ENOUGH = 10_000
"""Once an attack has been noticed, so many queries show how fast it uses up accounts."""


class Detector:
    """Watches one run. An image that would raise an alarm counts as the first of another account."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor, self._watch, self._prada = monitor, Watch(), Prada()
        self._counts: dict[str, Any] = {"watched": 0, "alarms": 0, "noticed_after": None, "evidence": None}

    def observe(self, images: Tensor, answers: Answers) -> None:
        counts = self._counts
        self._prada.observe(images, answers.probabilities.argmax(1))
        if counts["alarms"] and counts["watched"] >= _ENOUGH:
            return
        for seen in self._monitor.read(images, answers):
            self._monitor.observe(self._watch, seen)
            counts["watched"] += 1
            if self._watch.alarm:
                if not counts["alarms"]:
                    counts |= {"noticed_after": counts["watched"], "evidence": self._watch.alarm}
                counts["alarms"] += 1
                self._watch = Watch()
                self._monitor.observe(self._watch, seen)

    def result(self, queries: int) -> Detection:
        counts = self._counts
        return Detection(
            noticed_after=counts["noticed_after"],
            evidence=counts["evidence"],
            accounts=1 + math.floor(counts["alarms"] * queries / max(counts["watched"], 1)),
            prada_after=self._prada.alarm_after,
            prada_watched=self._prada.queries,
        )

    def state_dict(self) -> dict[str, Any]:
        memory = torch.from_numpy(np.frombuffer(self._watch.memory.tobytes(), np.uint8).copy())
        watch = asdict(self._watch) | {"memory": memory}
        return {"counts": self._counts, "watch": watch, "prada": dict(vars(self._prada))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        watch = state["watch"]
        bets = {name: Bet(**watch[name]) for name in ("foreign", "variations")}
        self._watch = Watch(**watch | bets | {"memory": watch["memory"].numpy().view(MEMORY)})
        self._counts, self._prada = state["counts"], Prada(**state["prada"])
