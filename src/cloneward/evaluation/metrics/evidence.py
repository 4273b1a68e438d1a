"""Whether the monitor would have noticed an attack, and whether `verify` would find the mark in its clone."""

import math
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cloneward.data.images import Dataset
from cloneward.evaluation.result import Detection, MarkFound
from cloneward.monitoring.monitor import MEMORY, ClientState, Monitor, SequentialTest
from cloneward.monitoring.prada import Prada
from cloneward.options.verify import DEFAULT_PROBES
from cloneward.progress import ProgressCallback
from cloneward.targets.base import Answers, Target
from cloneward.targets.oracle import top_label
from cloneward.verification.probes import Keyed, Probes, ProbeSources, choose_probes
from cloneward.verification.statistics import Replies, key_tests

_ENOUGH = 10_000
"""Once an attack has been noticed, so many queries show how fast it uses up accounts."""


class Detector:
    """A detector watches one run. An image that raises an alarm counts as the first of another account."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor, self._watch, self._prada = monitor, ClientState(), Prada()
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
                self._watch = ClientState()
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
        bets = {name: SequentialTest(**watch[name]) for name in ("foreign", "variations")}
        self._watch = ClientState(**watch | bets | {"memory": watch["memory"].numpy().view(MEMORY)})
        self._counts, self._prada = state["counts"], Prada(**state["prada"])


def is_marked(target: Target) -> bool:
    """Tell whether a target's answers carry a watermark."""
    return (keyed := Keyed.of(target)) is not None and keyed.mark is not None


def probes_for(target: Target, data: Dataset, device: torch.device, progress: ProgressCallback) -> Probes:
    """Choose probes from no pool and no training images, as an owner would lack those that a thief holds."""
    keyed = Keyed.of(target)
    assert keyed is not None
    keyed = replace(keyed, model=keyed.model.on(device))
    return choose_probes(
        keyed, ProbeSources.gather(replace(data, train=None), None), DEFAULT_PROBES, False, progress
    )


@torch.no_grad()
def find_mark(clone: nn.Module, target: Target, probes: Probes) -> MarkFound:
    """Test a clone for the target's watermark, as `verify` would."""
    keyed, device = Keyed.of(target), next(clone.parameters()).device
    assert keyed is not None
    answers = torch.cat([clone(batch.to(device)).cpu() for batch in probes.images.batches()])
    answers = answers.nan_to_num(0, 0, 0).softmax(1)
    shown, labels = (
        key_tests(keyed, probes, Replies.of(probes, rows))[0] for rows in (answers, top_label(answers))
    )
    return MarkFound(p_value=shown.p_value, p_value_of_labels=labels.p_value, queries=len(probes))
