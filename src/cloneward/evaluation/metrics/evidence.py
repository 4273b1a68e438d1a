"""Whether the monitor would have noticed an attack, and whether `verify` would find the mark in its clone."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from cloneward.data.images import Dataset
from cloneward.defenses.hardened import Hardened
from cloneward.evaluation.metrics.accuracy import logits_of
from cloneward.evaluation.result import Detection, MarkFound
from cloneward.monitoring.prada import Prada
from cloneward.options.commands import DEFAULT_PROBES
from cloneward.progress import ProgressCallback
from cloneward.targets.base import Answers, Target
from cloneward.targets.oracle import top_label
from cloneward.verification.probes import Keyed, Probes, ProbeSources, choose_probes
from cloneward.verification.statistics import Replies, key_tests
from cloneward_runtime.monitor import Monitor
from cloneward_runtime.watch import Watch

_AT_ONCE = 32
_ENOUGH = 10_000
"""Once an attack has been noticed, so many queries show how fast it uses up accounts."""


class WatchedClient:
    """One run is answered as the server would answer one client, with the credit that it earns.

    An alarm ends that credit. From then on this only counts the accounts that the run would use
    up, and an image that raises an alarm is the first of another.
    """

    def __init__(self, monitor: Monitor) -> None:
        self._monitor, self._watch, self._prada = monitor, Watch(monitor.gate), Prada()
        self._found: dict[str, Any] = {"noticed_after": None, "evidence": None, "bought": 0}
        self._watched = self._alarms = 0

    def serve(self, images: Tensor, answers: Answers) -> Answers:
        """Return the answers as they are served, in which only those that stay false are flagged."""
        pixels, outputs = images.cpu().numpy(), answers.outputs()
        withheld, start = outputs.rejected.copy(), 0
        while start < len(pixels) and not (self._alarms and self._watched >= _ENOUGH):
            rows, before = slice(start, start + _AT_ONCE), self._watch.images
            is_true = self._monitor.observe(self._watch, None, pixels[rows], outputs.rows(rows))
            if not self._alarms:
                withheld[rows], self._found["bought"] = ~is_true, self._watch.bought
            count = len(is_true)
            if alarm := self._watch.alarm:
                if not self._alarms:
                    self._found |= {"noticed_after": alarm.after, "evidence": alarm.evidence}
                count = alarm.after - before - 1
                self._watch, self._alarms = Watch(self._monitor.gate), self._alarms + 1
            start, self._watched = start + count, self._watched + count
        served, flagged = (torch.from_numpy(each) for each in (outputs.chosen(~withheld), withheld))
        self._prada.observe(images, served.argmax(1))
        return Answers(served, flagged).to(images.device)

    def result(self, queries: int) -> Detection:
        return Detection(
            **self._found,
            accounts=1 + math.floor(self._alarms * queries / max(self._watched, 1)),
            prada_after=self._prada.alarm_after,
            prada_watched=self._prada.queries,
        )

    def state_dict(self) -> dict[str, Any]:
        watch = torch.frombuffer(bytearray(self._watch.to_bytes()), dtype=torch.uint8)
        counts = [self._watched, self._alarms]
        return {"found": self._found, "counts": counts, "watch": watch, "prada": dict(vars(self._prada))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._watch = Watch.from_bytes(state["watch"].numpy().tobytes(), self._monitor.gate)
        self._found, self._prada = state["found"], Prada(**state["prada"])
        self._watched, self._alarms = state["counts"]


def is_marked(target: Target) -> bool:
    """Tell whether a target's answers carry a watermark."""
    return isinstance(target, Hardened) and target.mark is not None


def probes_for(target: Target, data: Dataset, device: torch.device, progress: ProgressCallback) -> Probes:
    """Choose probes from no pool and no training images, as an owner would lack those that a thief holds."""
    keyed, sources = Keyed.of(target), ProbeSources.gather(replace(data, train=None), None)
    assert keyed is not None
    keyed = replace(keyed, model=keyed.model.on(device))
    return choose_probes(keyed, sources, DEFAULT_PROBES, False, progress)


def find_mark(clone: nn.Module, target: Target, probes: Probes) -> MarkFound:
    """Test a clone for the target's watermark, as `verify` would."""
    keyed = Keyed.of(target)
    assert keyed is not None
    answers = logits_of(clone, probes.images).nan_to_num(0, 0, 0).softmax(1)
    replies = (Replies.of(probes, rows) for rows in (answers, top_label(answers)))
    shown, labels = (key_tests(keyed, probes, each)[0].p_value for each in replies)
    return MarkFound(p_value=shown, p_value_of_labels=labels, queries=len(probes))
