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
from cloneward.attacks.base import restore, snapshot
from cloneward.attacks.head import HeadTrainer, opening
from cloneward.attacks.replay import Replay
from cloneward.attacks.small_images import Augment
from cloneward.attacks.treatments import with_filter
from cloneward.data.cache import RowCache
from cloneward.data.images import Images
from cloneward.decisions import decide
from cloneward.defenses.hardened import Hardened, imitation_of
from cloneward.devices import choose_device
from cloneward.errors import FatalTargetError, explain, logger
from cloneward.evaluation.doubts import DIVERGED
from cloneward.evaluation.findings import curve_images
from cloneward.evaluation.measures import SAMPLES, WatchedClient, diagnose, find_mark, transfer_test
from cloneward.evaluation.result import RunResult
from cloneward.evaluation.runs import RunSpec
from cloneward.evaluation.scores import EvalSet, Fields, by_class, frozen_copy, logits_of, share
from cloneward.models.backbones import Embedder
from cloneward.models.scene_bank import SceneBank
from cloneward.monitoring.hardened import monitor_of
from cloneward.options.commands import AuditOptions
from cloneward.randomness import generator, seeded
from cloneward.storage.weights import read_state, write_state
from cloneward.targets.base import Target
from cloneward.targets.endpoint.target import EndpointTarget
from cloneward.targets.known_answers import KnownAnswers
from cloneward.targets.local import remembering
from cloneward.targets.oracle import Meter, MeteredOracle, Oracle
from cloneward.verification.probes import Probes

CHECKPOINT_SECONDS = 20.0
_WORK_PER_SAVE = 20
"""A large state is saved less often, so that saving takes a twentieth of the time at most."""
_MAX_TRACE = 400
_PICTURES = 12
_THUMBNAIL_SIDE = 64
_STOPPING = (BrokenPipeError, CancelledError)
"""What reporting progress raises once the audit has been stopped."""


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

    def add_point(self, queries: int, scores: Fields) -> None:
        earlier = [point for point in self.curve if point["queries"] < queries]
        self.curve = [*earlier, {"queries": queries, **scores}]


@dataclass(eq=False)
class Attempt:
    """An attempt carries out one run. If `checkpoint` holds an earlier one's state, it goes on from there."""

    run: RunSpec
    target: Target
    eval_set: EvalSet
    images: Images | None
    options: AuditOptions
    """These give the device, and the measures that are wanted besides the scores."""
    report: Callable[[float], None]
    checkpoint: Path | None = None
    cache: RowCache | None = None
    known: KnownAnswers | None = None
    probes: Probes | None = None
    """To look for the target's watermark with."""
    pause_after: float = math.inf
    """After so many seconds of work, the run is scored as it stands, and can be resumed."""

    def __post_init__(self) -> None:
        run, cache, device = self.run, self.cache or RowCache(), choose_device(self.options.device)
        embedder, images = Embedder(run.backbones, cache) if run.backbones else None, self.images
        if images and len(images) < run.budget:
            images = images.loaded()  # they will be needed more than once
        rng, robust = generator(run.seed, run.attack.name), run.treatment == "robust"
        self._attacker = Attacker(rng, run.clone, images, device, embedder, robust, SceneBank(run.seed))
        self._placed = target = (self.target.for_thread() if embedder else self.target).on(device)
        if isinstance(target, Hardened) and run.treatment in target.defense.invites:
            self._attacker = replace(self._attacker, may_steer=self._has_true_answers)
        # Scoring comes after the attack, and so may a clone that is trained with no queries.
        self._trains_again = run.attack.knowledge == "few-images" and not embedder
        self._share = 0.99 - 0.1 * self._trains_again - 0.2 * (self.options.transfer or self.options.diagnose)

        self._saved = read_state(self.checkpoint) if self.checkpoint else None
        # Runs on backbones send many of the same images, so a local model answers each once.
        asked = remembering(target, cache) if embedder else target
        self._asked = asked.for_run(run.id, self._saved["meter"]["queries"] if self._saved else 0)
        self._meter = Meter(target.classes, SAMPLES if self.options.diagnose else _PICTURES)
        self._detector = WatchedClient(monitor) if (monitor := monitor_of(asked)) else None
        self._target_rng, self._log = generator(run.seed, "target"), _Log()
        self._metered = MeteredOracle(
            self._asked,
            run.budget,
            "label" if run.treatment == "top-label" else run.answers,  # which heeds a threshold
            self._target_rng,
            self._meter,
            self._answered,
            run.treatment == "told",
            self._detector.serve if self._detector else None,
        )

    def outcome(self) -> tuple[RunResult, nn.Module | None]:
        """Return the result and the final clone. An attack that breaks, or is paused, gives no clone."""
        run = self.run
        try:
            with seeded(generator(run.seed, "layers")):
                clone = self._attack()
                if self.pause_after < math.inf:
                    unqueried = {} if self._trains_again else self._no_query_scores()
                    return run.result(**self._scores(clone), **unqueried), None
                if self.known:
                    self.known.verify(self._placed.undefended.for_run(f"{run.id}-recheck"))
                return run.result(**self._scores(clone), **self._measures(clone)), clone.cpu()
        except (FatalTargetError, *_STOPPING):
            raise
        except Exception as error:
            logger.debug("%s failed.", run.title, exc_info=True)
            sent = self._meter.queries + self._metered.unanswered
            if isinstance(self._asked, EndpointTarget):  # it may have failed in the middle of a batch
                sent = self._asked.position
            seconds = self._log.seconds
            return run.result(queries=sent, seconds=seconds, status="failed", reason=explain(error)), None

    def _has_true_answers(self) -> bool:
        """Enough to steer by. Until then, the treatments of one attack share their queries and features."""
        return self._meter.queries - self._meter.flagged >= opening(self._oracle.budget)

    def _answered(self) -> None:
        if self.run.backbones:  # its time goes into queries, and its rounds are long
            self.report(self._share * self._meter.queries / self.run.budget)

    def _attack(self) -> nn.Module:
        run, attacker, meter, log = self.run, self._attacker, self._meter, self._log
        self._oracle: Oracle = with_filter(self._metered, run.treatment, imitation_of(self._asked), run.seed)
        parts: dict[str, Any] = {
            "attack": run.attack.start(self._oracle, attacker),
            "meter": meter,
            "log": log,
            # Layers such as dropout draw from the global generator.
            "generators": [attacker.rng, self._target_rng, torch.default_generator],
            "detector": self._detector,
        }
        if saved := self._saved:
            parts = {name: restore(part, saved[name], attacker.device) for name, part in parts.items()}
        self._state, self._saved = parts["attack"], None
        subset, images = self.eval_set, self.eval_set.images
        count = curve_images(len(images), images.shape.size, bool(run.backbones) or subset.balanced)
        if count < len(images):
            subset = EvalSet(images[:count], subset.target_labels[:count], subset.threshold)
        step, started = None, time.perf_counter()
        next_save = started + CHECKPOINT_SECONDS
        for step in run.attack.run(self._state, self._oracle, attacker):
            log.seconds += time.perf_counter() - started
            if step.measures:
                if len(log.trace) >= _MAX_TRACE:
                    log.trace = log.trace[::2]
                measures = {name: float(value) for name, value in step.measures.items()}
                log.trace.append({"queries": meter.queries} | measures)
            # The last point is the final score on the whole evaluation set, so it is not drawn here.
            if self._oracle.remaining and log.wants_point(meter.queries, run.budget):
                log.add_point(meter.queries, subset.scores(subset.decisions(frozen_copy(step.clone))[0]))
            # A loop that has just ended might not yield again, so its last state is never saved.
            pauses, now = log.seconds >= self.pause_after and meter.queries > 0, time.perf_counter()
            if self.checkpoint and step.done < 1 and (pauses or now >= next_save):
                write_state(self.checkpoint, {name: snapshot(part) for name, part in parts.items()})
                next_save = now + max(CHECKPOINT_SECONDS, _WORK_PER_SAVE * (time.perf_counter() - now))
            if pauses:
                break
            self.report(self._share * min(step.done, 1))
            started = time.perf_counter()
        if step is None or not meter.queries:
            raise RuntimeError("the attack sent no query, or yielded no clone")
        return frozen_copy(step.clone)

    def _scores(self, clone: nn.Module) -> Fields:
        eval_set, meter, log, classes = self.eval_set, self._meter, self._log, self.target.classes
        predicted, threshold = eval_set.decisions(clone)
        scores, collapse = eval_set.scores(predicted), self._collapse(clone, predicted)
        log.add_point(meter.queries, scores)
        replays = (part for part in getattr(self._state, "__dict__", {}).values() if isinstance(part, Replay))
        return scores | {
            "queries": meter.queries,
            "seconds": round(log.seconds, 3),
            "status": "inconclusive" if collapse else "ok",
            "reason": collapse,
            "threshold": threshold,
            "class_accuracy": by_class(predicted, eval_set.images.labels, classes),
            "class_fidelity": by_class(predicted, eval_set.target_labels, classes),
            "answered_classes": meter.class_counts.tolist(),
            "rejected_queries": meter.flagged,
            "detection": self._detector and self._detector.result(meter.queries),
            "dropped_answers": max((replay.dropped for replay in replays), default=0),
            "curve": log.curve,
            "trace": [row for row in log.trace if torch.tensor(list(row.values())).isfinite().all()],
        }

    def _collapse(self, clone: nn.Module, predicted: Tensor) -> str | None:
        """Why a low score says more about the attack than about the model, if it does."""
        meter, target, answers = self._meter, self._placed, self.eval_set.target_labels
        if (predicted < 0).any():
            return DIVERGED
        guessing = self.eval_set.agreement(answers.mode().values.expand_as(predicted), answers)
        if self.eval_set.agreement(predicted, answers) > guessing + min(0.05, guessing, (1 - guessing) / 2):
            return None
        # A defense can explain a useless clone, unless it leaves the labels alone.
        sent, misleads = torch.stack(meter.samples), False
        if isinstance(target, Hardened) and not target.defense.keeps_top_class:
            if meter.flagged > meter.queries / 2:  # its gate has turned the attack away
                return None
            few, both = sent[:: max(1, len(sent) // _PICTURES)], (target, target.original)
            served, true = (decide(model(few, generator("misleads")), target.threshold) for model in both)
            misleads = share(served != true) >= 1 / 4
        if meter.class_counts.max() >= 0.95 * meter.queries:
            return "nearly every answer named the same class"
        if not misleads:
            return "the clone does no better than guessing"
        if len(torch.cat([logits_of(clone, Images(sent)).argmax(1), predicted]).unique()) == 1:
            return "the clone gives one class for everything"
        return None

    def _measures(self, clone: nn.Module) -> Fields:
        """What follows the attack. An error in one measure costs neither the clone nor the others."""
        sent, options = torch.stack(self._meter.samples), self.options
        measures: dict[str, Callable[[], Fields]] = {"no query accuracy": self._no_query_scores}
        if options.transfer:
            measures["transfer"] = partial(self._transfer, clone)
        if options.diagnose:
            measures["diagnostics"] = lambda: {"diagnostics": diagnose(self.run, clone, self._placed, sent)}
        if probes := self.probes:
            measures["watermark"] = lambda: {"watermark": find_mark(clone, self.target, probes)}
        fields: Fields = {"attacker_images": len(self.images or ())}
        for name, measure in measures.items():
            try:
                fields |= measure()
            except _STOPPING:
                raise
            except Exception as error:
                logger.debug("Measuring %s failed.", name, exc_info=True)
                fields.setdefault("unmeasured", f"measuring {name} failed: {explain(error)}")
        return fields | {"sent_png": _strip(sent) if self.images is None or options.show_images else None}

    def _no_query_scores(self) -> Fields:
        attacker, images = self._attacker, self._attacker.images
        if self.run.attack.knowledge != "few-images" or images is None or images.labels is None:
            return {}
        if attacker.embedder:
            head = HeadTrainer(attacker.embedder, self.target.classes, attacker.device, images)
            head.train()
            clone: nn.Module = head.clone
        else:
            rng = generator(self.run.seed, "no queries")
            offline = Attacker(rng, attacker.clone, images, attacker.device)
            clone = frozen_copy(Augment().without_queries(self._oracle, offline))
        scores = self.eval_set.scores(self.eval_set.decisions(clone)[0])
        return {f"no_query_{name}": scores[name] for name in ("accuracy", "balanced_accuracy")}

    def _transfer(self, clone: nn.Module) -> Fields:
        target, rng = self._placed, generator(self.run.seed, "transfer")
        epsilon = self.options.transfer_epsilon or (0.25 if target.shape.channels == 1 else 8 / 255)
        asked = target.for_run(f"{self.run.id}-transfer")
        return {"transfer": transfer_test(clone, asked, self.eval_set.images, epsilon, rng, target.network())}


def lost_run(run: RunSpec, error: BaseException, checkpoint: Path | None) -> RunResult:
    """Return the result of a run whose worker died, and took the count of its queries along."""
    saved = read_state(checkpoint) if checkpoint else None
    reason = f"{explain(error)} Its queries are counted only up to its last checkpoint."
    queries = saved["meter"]["queries"] if saved else 0
    return run.result(queries=queries, seconds=0.0, status="failed", reason=reason)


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
