"""The one way from a client's images to its replies: limits, model, monitor and credit, ties and state."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cloneward_runtime.accounts import UNNAMED, Accounts, Limits, Ticket
from cloneward_runtime.alarms import Alarm
from cloneward_runtime.errors import InputError, RequestError
from cloneward_runtime.evidence import Evidence
from cloneward_runtime.exported import Manifest
from cloneward_runtime.monitor import NO_MONITOR
from cloneward_runtime.outputs import Outputs, Pixels
from cloneward_runtime.state import Account, Place, State


class Request(NamedTuple):
    """A request that has been admitted, and that the model has seen."""

    ticket: Ticket
    pixels: Pixels
    outputs: Outputs


class Answered(NamedTuple):
    """The replies to a request, and what only the owner may know of them."""

    probabilities: NDArray[np.float32]
    rejected: NDArray[np.bool_]
    withheld: NDArray[np.bool_]
    """The rejected images for which no credit bought the true reply."""


class Engine:
    """It stands between a model's outputs and its callers. Any number of threads may use it at once.

    ticket = engine.accounts.admit(name, len(pixels))
    (outcome,) = engine.settle([Request(ticket, pixels, model(pixels, ()))])
    """

    def __init__(
        self,
        manifest: Manifest,
        state: Place | None,
        limits: Limits,
        *,
        keeping: tuple[float, float] | None = None,
        alarm_callback: Callable[[Alarm], object] | None = None,
        alarm_webhook: str | None = None,
    ) -> None:
        """With `keeping`, it breaks ties, and keeps so many megabytes of them for so many days."""
        self._monitor = manifest.monitor
        if self._monitor is None and limits.on_alarm != "log":
            reason = NO_MONITOR.format(manifest.name)
            raise InputError(f"--on-alarm {limits.on_alarm} would never act. {reason}")
        gate = self._monitor.gate if self._monitor else ""
        self.accounts = Accounts(State(state), limits, gate, alarm_callback, alarm_webhook)
        self._evidence = keeping and Evidence(
            self.accounts.state, manifest.ties, manifest.class_names, *keeping
        )

    def settle(self, requests: Sequence[Request]) -> list[Answered | RequestError]:
        """Watch and charge some requests in one transaction. Each gets its replies, or its refusal."""
        outcomes: list[Answered | RequestError] = []
        with self.accounts.transaction(request.ticket.name for request in requests) as held:
            for request in requests:
                try:
                    outcomes.append(self._settle(held[request.ticket.name], request))
                except RequestError as refusal:
                    if refusal.status >= 500:  # the state has failed, so nothing of this may be kept
                        raise
                    outcomes.append(refusal)
        return outcomes

    def _settle(self, account: Account, request: Request) -> Answered:
        ticket, pixels, outputs = request
        accounts, is_true = self.accounts, ~outputs.rejected
        accounts.check(account, ticket)
        if self._monitor:
            # Callers with no name earn no credit, which a thief among them would spend.
            is_named = ticket.name != UNNAMED
            with (
                accounts.watching(account) as watch,
                accounts.watching() if is_named and watch.is_new else nullcontext() as shared,
            ):
                is_true = self._monitor.observe(watch, shared, pixels, outputs, earns=is_named)
        accounts.charge(account, ticket)
        if self._evidence:
            replies = self._evidence.break_ties(ticket.name, pixels, outputs, is_true)
        else:
            replies = outputs.chosen(is_true)
        return Answered(replies, outputs.rejected, ~is_true)
