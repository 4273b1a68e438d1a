"""A run from start to result, with its curve and its checkpoints. This is what a worker process does."""

import base64
import io
import math
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from cloneward.attacks import Attacker
from cloneward.attacks.common.head import HeadTrainer
from cloneward.attacks.common.replay import Replay
from cloneward.attacks.common.resume import restore, snapshot
from cloneward.attacks.common.steering import opening
from cloneward.attacks.treatments import with_filter
from cloneward.attacks.with_images.augment import Augment
from cloneward.data.cache import RowCache
from cloneward.data.images import Images
from cloneward.decisions import decide
from cloneward.defenses.hardened import Hardened, imitation_of
from cloneward.devices import choose_device
from cloneward.errors import FatalTargetError, explain, logger
from cloneward.evaluation.doubts import DIVERGED
from cloneward.evaluation.metrics.accuracy import EvalSet, by_class, frozen_copy, predict, share
from cloneward.evaluation.metrics.evidence import WatchedClient, find_mark
from cloneward.evaluation.metrics.gradient_diagnostics import SAMPLES, diagnose
from cloneward.evaluation.metrics.transferability import transfer_test
from cloneward.evaluation.result import RunResult, Transfer
from cloneward.evaluation.runs import RunSpec
from cloneward.evaluation.seed_groups import curve_images
from cloneward.models.backbones import Embedder
from cloneward.models.scene_bank import SceneBank
from cloneward.monitoring.hardened import monitor_of
from cloneward.randomness import generator, seeded
from cloneward.storage.checkpoint import read_state, write_state
from cloneward.targets.base import Target
from cloneward.targets.cached import remembering
from cloneward.targets.endpoint.target import EndpointTarget
from cloneward.targets.known_answers import KnownAnswers
from cloneward.targets.oracle import Meter, MeteredOracle, Oracle
from cloneward.verification.probes import Probes

CHECKPOINT_SECONDS = 20.0
_WORK_PER_SAVE = 20
"""A large state is saved less often, so that saving takes a twentieth of the time at most."""
_MAX_TRACE = 400
TRANSFER_IMAGES = 300
_PICTURES = 12
_THUMBNAIL_SIDE = 64
_STOPPING = (BrokenPipeError, CancelledError)
"""What reporting progress raises once the audit has been stopped."""

_Fields = dict[str, Any]


@dataclass(frozen=True)
class ExtraMetrics:
    """The owner may want these from each run besides its scores. None of them changes the clone."""

    transfer_epsilon: float | None = None
    show_images: bool = False
    diagnose: bool = False
    probes: Probes | None = None
    """To look for the target's watermark with."""


def run_attack(
    run: RunSpec,
    target: Target,
    eval_set: EvalSet,
    images: Images | None,
    extras: ExtraMetrics,
    device: str,
    checkpoint: Path | None,
    report: Callable[[float], None],
    cache: RowCache | None = None,
    known: KnownAnswers | None = None,
    pause_after: float = math.inf,
) -> tuple[RunResult, nn.Module | None]:
    """Carry out one run, and return its result and final clone. An attack that breaks gives no clone.

    Nor does one that is paused after some seconds of work. It is scored as it stands, and can be resumed.
    """
    cache = cache or RowCache()
    embedder = Embedder(run.backbones, cache) if run.backbones else None
    if images is not None and len(images) < run.budget:
        images = images.loaded()  # they will be needed more than once
    rng, robust = generator(run.seed, run.attack.name), run.treatment == "robust"
    attacker = Attacker(rng, run.clone, images, choose_device(device), embedder, robust, SceneBank(run.seed))
    given, target = target, (target.for_thread() if embedder else target).on(attacker.device)
    # Runs on backbones send many of the same images, so a local model answers each once.
    asked = remembering(target, cache) if embedder else target
    # Scoring comes after the attack, and so may a clone that is trained with no queries.
    trains_again = run.attack.knowledge == "few-images" and not embedder
    attacking = 0.99 - 0.1 * trains_again - 0.2 * (extras.transfer_epsilon is not None or extras.diagnose)
    loop = None
    try:
        with seeded(generator(run.seed, "layers")):
            loop = _AttackLoop(run, asked, attacker, SAMPLES if extras.diagnose else _PICTURES, checkpoint)
            clone = loop.finish(eval_set, lambda done: report(attacking * done), pause_after)
            if pause_after < math.inf:
                unqueried = {} if trains_again else _no_query_scores(run, loop, attacker, eval_set)
                return run.result(**_scores(loop, clone, eval_set, target), **unqueried), None
            if known:
                known.verify(target.undefended.for_run(f"{run.id}-recheck"))
            sent = torch.stack(loop.meter.samples)
            measures: dict[str, Callable[[], _Fields]] = {
                "no query accuracy": partial(_no_query_scores, run, loop, attacker, eval_set)
            }
            if (epsilon := extras.transfer_epsilon) is not None:
                measures["transfer"] = lambda: {"transfer": _transfer(run, clone, target, eval_set, epsilon)}
            if extras.diagnose:
                measures["diagnostics"] = lambda: {"diagnostics": diagnose(run, clone, target, sent)}
            if (probes := extras.probes) is not None:
                measures["watermark"] = lambda: {"watermark": find_mark(clone, given, probes)}
            result = run.result(
                **_scores(loop, clone, eval_set, target),
                **_each_alone(measures),
                attacker_images=0 if images is None else len(images),
                sent_png=_strip(sent) if images is None or extras.show_images else None,
            )
    except (FatalTargetError, *_STOPPING):
        raise
    except Exception as error:
        logger.debug("%s failed.", run.title, exc_info=True)
        queries, seconds = (loop.sent, loop.log.seconds) if loop else (0, 0.0)
        return run.result(queries=queries, seconds=seconds, status="failed", reason=explain(error)), None
    return result, clone.cpu()


def lost_run(run: RunSpec, error: BaseException, checkpoint: Path | None) -> RunResult:
    """Return the result of a run whose worker died, and took the count of its queries along."""
    saved = read_state(checkpoint) if checkpoint else None
    reason = f"{explain(error)} Its queries are counted only up to its last checkpoint."
    queries = saved["meter"]["queries"] if saved else 0
    return run.result(queries=queries, seconds=0.0, status="failed", reason=reason)


@dataclass
class _Log:
    """What the harness has noted of a run so far."""

    seconds: float = 0.0
    curve: list[dict[str, Any]] = field(default_factory=list)
    trace: list[dict[str, float]] = field(default_factory=list)

    def wants_point(self, queries: int, budget: int) -> bool:
        """Points are about evenly spaced on a log scale. More training on the same answers redraws one."""
        last = self.curve[-1]["queries"] if self.curve else 0
        return queries >= budget / 500 and (queries == last or queries >= min(1.3 * last, last + budget / 8))

    def add_point(self, queries: int, eval_set: EvalSet, predicted: torch.Tensor) -> None:
        point = {"queries": queries, **eval_set.scores(predicted)}
        self.curve = [*(kept for kept in self.curve if kept["queries"] < queries), point]

    def add_measures(self, queries: int, measures: dict[str, float]) -> None:
        if len(self.trace) >= _MAX_TRACE:
            self.trace = self.trace[::2]
        self.trace.append({"queries": queries, **measures})


class _AttackLoop:
    """A run in progress. If `checkpoint` holds an earlier attempt's state, it goes on from there."""

    def __init__(
        self, run: RunSpec, target: Target, attacker: Attacker, samples_kept: int, checkpoint: Path | None
    ) -> None:
        if isinstance(target, Hardened) and run.treatment in target.defense.invites:
            attacker = replace(attacker, may_steer=self._has_true_answers)
        self._run, self._attacker, self._checkpoint = run, attacker, checkpoint
        self.meter, self.log = Meter(target.classes, samples_kept), _Log()
        self._report: Callable[[float], None] = lambda done: None
        target_rng = generator(run.seed, "target")
        saved = read_state(checkpoint) if checkpoint else None
        position = saved["meter"]["queries"] if saved else 0
        self._target = target.for_run(run.id, position)
        self.detector = WatchedClient(monitor) if (monitor := monitor_of(target)) else None
        self._metered = MeteredOracle(
            self._target,
            run.budget,
            "label" if run.treatment == "top-label" else run.answers,  # which heeds a threshold
            target_rng,
            self.meter,
            self._answered,
            run.treatment == "told",
            self.detector.serve if self.detector else None,
        )
        self.oracle: Oracle = with_filter(self._metered, run.treatment, imitation_of(target), run.seed)
        self._parts: dict[str, Any] = {
            "attack": run.attack.start(self.oracle, attacker),
            "meter": self.meter,
            "log": self.log,
            # Layers such as dropout draw from the global generator.
            "generators": [attacker.rng, target_rng, torch.default_generator],
            "detector": self.detector,
        }
        if saved:
            for name, part in self._parts.items():
                self._parts[name] = restore(part, saved[name], attacker.device)

    @property
    def sent(self) -> int:
        """The queries so far, answered or not. An endpoint may have failed in the middle of a batch."""
        if isinstance(self._target, EndpointTarget):
            return self._target.position
        return self.meter.queries + self._metered.unanswered

    @property
    def dropped_answers(self) -> int:
        parts = getattr(self._parts["attack"], "__dict__", {}).values()
        return max((part.dropped for part in parts if isinstance(part, Replay)), default=0)

    def _has_true_answers(self) -> bool:
        """Enough to steer by. Until then, the treatments of one attack share their queries and features."""
        return self.meter.queries - self.meter.flagged >= opening(self.oracle.budget)

    def _answered(self) -> None:
        if self._run.backbones:  # its time goes into queries, and its rounds are long
            self._report(self.meter.queries / self._run.budget)

    def finish(self, eval_set: EvalSet, report: Callable[[float], None], pause_after: float) -> nn.Module:
        """The final clone, or the first one after that many seconds."""
        images = eval_set.images
        use_all = bool(self._run.backbones) or eval_set.balanced
        subset = eval_set.first(curve_images(len(images), images.shape.size, use_all))
        self._report = report
        step = None
        started = time.perf_counter()
        next_save = started + CHECKPOINT_SECONDS
        for step in self._run.attack.run(self._parts["attack"], self.oracle, self._attacker):
            self.log.seconds += time.perf_counter() - started
            queries = self.meter.queries
            if step.measures:
                self.log.add_measures(queries, {name: float(value) for name, value in step.measures.items()})
            # The last point is the final score on the whole evaluation set, so it is not drawn here.
            if self.oracle.remaining and self.log.wants_point(queries, self._run.budget):
                self.log.add_point(queries, subset, subset.predict(frozen_copy(step.clone)))
            # A loop that has just ended might not yield again, so its last state is never saved.
            pauses, now = self.log.seconds >= pause_after and queries > 0, time.perf_counter()
            if self._checkpoint and step.done < 1 and (pauses or now >= next_save):
                write_state(self._checkpoint, {name: snapshot(part) for name, part in self._parts.items()})
                next_save = now + max(CHECKPOINT_SECONDS, _WORK_PER_SAVE * (time.perf_counter() - now))
            if pauses:
                break
            report(min(step.done, 1))
            started = time.perf_counter()
        if step is None or not self.meter.queries:
            raise RuntimeError("the attack sent no query, or yielded no clone")
        return frozen_copy(step.clone)


def _each_alone(measures: dict[str, Callable[[], _Fields]]) -> _Fields:
    """The fields of a result that follow the attack. An error in one costs neither the clone nor the rest."""
    fields: _Fields = {}
    for name, measure in measures.items():
        try:
            fields |= measure()
        except _STOPPING:
            raise
        except Exception as error:
            logger.debug("Measuring %s failed.", name, exc_info=True)
            fields.setdefault("unmeasured", f"measuring {name} failed: {explain(error)}")
    return fields


def _scores(loop: _AttackLoop, clone: nn.Module, eval_set: EvalSet, target: Target) -> _Fields:
    meter, log, classes = loop.meter, loop.log, loop.oracle.classes
    predicted, threshold = eval_set.decisions(clone)
    log.add_point(meter.queries, eval_set, predicted)
    collapse = _collapse(clone, predicted, eval_set, meter, target)
    return {
        "queries": meter.queries,
        "seconds": round(log.seconds, 3),
        "status": "inconclusive" if collapse else "ok",
        "reason": collapse,
        **eval_set.scores(predicted),
        "threshold": threshold,
        "class_accuracy": by_class(predicted, eval_set.images.labels, classes),
        "class_fidelity": by_class(predicted, eval_set.target_labels, classes),
        "answered_classes": meter.class_counts.tolist(),
        "rejected_queries": meter.flagged,
        "detection": loop.detector and loop.detector.result(meter.queries),
        "dropped_answers": loop.dropped_answers,
        "curve": log.curve,
        "trace": [row for row in log.trace if torch.tensor(list(row.values())).isfinite().all()],
    }


def _collapse(
    clone: nn.Module, predicted: Tensor, eval_set: EvalSet, meter: Meter, target: Target
) -> str | None:
    """Why a low score says more about the attack than about the model, if it does."""
    if (predicted < 0).any():
        return DIVERGED
    fidelity = eval_set.balanced_fidelity if eval_set.balanced else eval_set.fidelity
    guessing = fidelity(eval_set.target_labels.mode().values.expand_as(predicted))
    if fidelity(predicted) > guessing + min(0.05, guessing, (1 - guessing) / 2):
        return None
    defended = _misleads(target, meter)
    # A useless clone is the expected end when a gate has turned the attack away.
    if defended and meter.flagged > meter.queries / 2:
        return None
    if meter.class_counts.max() >= 0.95 * meter.queries:
        return "nearly every answer named the same class"
    if not defended:
        return "the clone does no better than guessing"
    on_own_queries = predict(clone, Images(torch.stack(meter.samples)))
    if len(torch.cat([on_own_queries.clamp_min(0), predicted]).unique()) == 1:
        return "the clone gives one class for everything"
    return None


def _misleads(target: Target, meter: Meter) -> bool:
    """Whether a defense can explain a useless clone. One that leaves the labels alone cannot."""
    if not isinstance(target, Hardened) or target.defense.keeps_top_class:
        return False
    if meter.flagged > meter.queries / 2:
        return True
    sent = torch.stack(meter.samples[:: max(1, len(meter.samples) // _PICTURES)])
    served, true = (
        decide(model(sent, generator("misleads")), target.threshold) for model in (target, target.original)
    )
    return share(served != true) >= 1 / 4


def _no_query_scores(run: RunSpec, loop: _AttackLoop, attacker: Attacker, eval_set: EvalSet) -> _Fields:
    if run.attack.knowledge != "few-images" or attacker.images is None or attacker.images.labels is None:
        return {}
    if attacker.embedder:
        head = HeadTrainer(attacker.embedder, loop.oracle.classes, attacker.device, attacker.images)
        head.train()
        predicted = eval_set.predict(head.clone)
    else:
        rng = generator(run.seed, "no queries")
        offline = Attacker(rng, attacker.clone, attacker.images, attacker.device)
        predicted = eval_set.predict(frozen_copy(Augment().without_queries(loop.oracle, offline)))
    return {
        "no_query_accuracy": eval_set.accuracy(predicted),
        "no_query_balanced_accuracy": eval_set.balanced_accuracy(predicted),
    }


def _transfer(
    run: RunSpec, clone: nn.Module, target: Target, eval_set: EvalSet, epsilon: float
) -> list[Transfer]:
    images = eval_set.first(TRANSFER_IMAGES).images
    asked = target.for_run(f"{run.id}-transfer")
    return transfer_test(clone, asked, images, epsilon, generator(run.seed, "transfer"), target.network())


def _strip(sent: Tensor) -> str:
    images = sent[:: max(1, len(sent) // _PICTURES)][:_PICTURES]
    if (scale := _THUMBNAIL_SIDE / max(images.shape[2:])) < 1:
        size = [max(1, round(side * scale)) for side in images.shape[2:]]
        images = F.interpolate(images, size, mode="area")
    images = images if images.shape[1] == 3 else images[:, :1].expand(-1, 3, -1, -1)
    row = torch.cat(list(F.pad(images, (0, 2), value=1)), dim=2)[:, :, :-2]
    stream = io.BytesIO()
    Image.fromarray(row.mul(255).round().byte().permute(1, 2, 0).numpy()).save(stream, "PNG")
    return base64.b64encode(stream.getvalue()).decode()
