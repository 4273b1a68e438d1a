"""Carry out a plan in an output folder, and put its scores together: the core of audit, compare and run."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from typing import Any

from torch import Tensor, nn

from cloneward.attacks.common.head import HeadTrainer
from cloneward.data.cache import RowCache
from cloneward.decisions import decide
from cloneward.defenses.hardened import Hardened
from cloneward.devices import describe_hardware
from cloneward.evaluation import checks
from cloneward.evaluation.metrics.accuracy import EvalSet, commonest_share
from cloneward.evaluation.metrics.evidence import is_marked, probes_for
from cloneward.evaluation.metrics.utility import answer_test_images, latency, measure_target, shifted_images
from cloneward.evaluation.plan import AuditPlan
from cloneward.evaluation.result import (
    Check,
    DataInfo,
    Invocation,
    ModelInfo,
    Result,
    RunResult,
    TargetResult,
)
from cloneward.evaluation.run_attack import ExtraMetrics, lost_run, run_attack
from cloneward.evaluation.runs import RunSpec
from cloneward.execution.jobs import Job
from cloneward.loading.detect.quirks import MULTI_LABEL
from cloneward.models.backbones import HEAD, Embedder
from cloneward.models.zoo import ARCHITECTURES, stored_name
from cloneward.progress import ProgressCallback, silent
from cloneward.source_digest import source_digest
from cloneward.storage.model_file import save_model
from cloneward.storage.output_folder import OutputDir, content_name
from cloneward.targets.base import Target
from cloneward.targets.cached import answers_at_random, remembering
from cloneward.targets.endpoint.ledger import images_sent
from cloneward.targets.endpoint.target import EndpointTarget
from cloneward.targets.known_answers import KNOWN_IMAGES, KnownAnswers
from cloneward.targets.local import WrappedTarget
from cloneward.verification.probes import Probes

_FIRST_SECONDS = 2.5
"""The work after which a head is first scored. A whole network gets four times as much."""


@dataclass(eq=False)
class Audit:
    """An audit is a plan under way: `start` and `resume` it, complete its `jobs`, and read its `result`.

    Targets may be added to the plan before the jobs are asked for.
    """

    plan: AuditPlan
    folder: OutputDir
    model: Target
    """The undefended model. An endpoint keeps its ledger in the folder."""
    known: KnownAnswers | None
    probabilities: Tensor
    """The model's answers to the evaluation images."""
    eval_set: EvalSet
    as_expected: bool
    """Whether the model scored what its owner said it would."""
    cache: RowCache | None
    progress: ProgressCallback
    _notes: list[str] = field(default_factory=list)
    _probes: dict[str, Probes] = field(default_factory=dict)
    _measured: dict[str, TargetResult] = field(default_factory=dict)
    _finished: dict[str, RunResult] = field(default_factory=dict)
    _paused: dict[str, RunResult] = field(default_factory=dict)

    @classmethod
    def start(
        cls,
        plan: AuditPlan,
        folder: OutputDir,
        expect_accuracy: float | None = None,
        progress: ProgressCallback = silent,
    ) -> "Audit":
        """Ask the undefended model about the evaluation images, which every score refers to."""
        features = (plan.options.cache or folder.work) / "features.sqlite"
        cache = RowCache.open(features) if plan.priors.backbones else None
        model, known = plan.undefended.keeping_ledger(folder.work), None
        # An endpoint could change under the audit, and so could a function, which may call one.
        if plan.recheck_queries or not (model.shareable or model.remote):
            known = KnownAnswers.learn(model.for_run("known"), plan.images)
            model = model.rechecking(known) if isinstance(model, EndpointTarget) else model
        asked = model.on(plan.device).for_run("evaluation")
        asked = remembering(asked, cache) if cache else asked
        probabilities = answer_test_images(asked, plan.images, plan.device, progress)
        if known:
            known.verify(model.for_run("evaluation-recheck"))
        eval_set = EvalSet(plan.images, decide(probabilities, model.threshold), model.threshold)
        checks.check_expectation(eval_set, expect_accuracy)
        as_expected = expect_accuracy is not None
        return cls(plan, folder, model, known, probabilities, eval_set, as_expected, cache, progress)

    def resume(self) -> None:
        """Take over the work that the folder holds. This comes once, before any jobs."""
        for label in self._targets:
            if measured := self.folder.load(self._measurement_name(label), TargetResult):
                self._measured[label] = measured
        for run in self.plan.distinct_runs:
            finished = self.folder.load(run.id, RunResult)
            if finished and not finished.unmeasured and self.folder.clone_file(run.id).exists():
                self._finished[run.id] = finished
        if self.known and self._finished:
            self._recheck(self.known)

    @property
    def seconds_left(self) -> float:
        """The planned time of the unfinished runs, on one worker."""
        return sum(cost for run, cost in self.plan.seconds_by_run().items() if run not in self._finished)

    def jobs(self, shares_files: bool = True, first_clones: bool = False) -> list[Job]:
        """List the work that is left, or only as much as gives each thief a first clone."""
        plan, cache = self.plan, self.cache if shares_files else None
        # Threads share torch's global generator, so a model that draws from it could not be seeded.
        threaded = bool(plan.priors.backbones) and not answers_at_random(self.model)
        runs, seconds = plan.distinct_runs, plan.seconds_by_run()
        if first_clones:  # the plan lists a thief's plainest run first
            runs = list({run.attack.knowledge: run for run in reversed(runs)}.values())
        unmeasured = [label for label in self._targets if label not in self._measured]
        return [self._measuring_job(label, cache, threaded) for label in unmeasured] + [
            self._attacking_job(run, shares_files, first_clones, seconds[run.id], threaded)
            for run in runs
            if run.id not in self._finished
        ]

    def result(self, settings: Mapping[str, Any]) -> Result:
        """Put the scores so far together. `settings` are recorded beside the plan's own."""
        plan, eval_set, names = self.plan, self.eval_set, _class_names(self.plan)
        runs: list[RunResult] = []
        bounds: list[RunResult] = []
        scored = self._paused | self._finished
        for run in plan.runs.values():
            if done := scored.get((plan.equivalent_run(run) or run).id):
                own = {"id": run.id, "answers": run.answers, "treatment": run.treatment}
                is_bound = run.id in plan.bounds and done.status != "failed"
                (bounds if is_bound else runs).append(done.model_copy(update=own))
        raised = [*checks.check_eval_set(eval_set, self.model.classes), *_check_plan(plan)]
        if isinstance(self.model, EndpointTarget):
            raised += checks.check_class_order(eval_set, names)
            if self.model.multi_label:  # only answers show it
                raised.append(Check(id="multi-label", message=MULTI_LABEL))
        raised += checks.check_runs(runs, names, eval_set.balanced)
        targets = [self._target_result(label) for label in plan.targets]
        result = _describe(
            plan, settings, eval_set.classes, self.as_expected, [*self.folder.notes, *self._notes]
        )
        return result.model_copy(
            update={"targets": targets, "runs": runs, "bounds": bounds, "checks": raised}
        )

    @property
    def _targets(self) -> dict[str, Target]:
        return self.plan.targets | {"none": self.model}

    def _recheck(self, known: KnownAnswers) -> None:
        """Not from the ledger: earlier work is no verdict on a model that has since been replaced."""
        # What is left under the cap may be needed for unfinished runs.
        needed = max(images_sent(self.folder.work), self.plan.planned_queries) + KNOWN_IMAGES
        if self.model.max_queries is not None and needed > self.model.max_queries:
            self._notes.append(
                "--max-queries left no room to see whether the endpoint has changed since the kept runs."
            )
        else:
            known.verify(self.model)

    def _measurement_name(self, label: str) -> str:
        plan, target = self.plan, self._targets[label]
        code = source_digest(target.defense) if isinstance(target, Hardened) else None
        return content_name(f"honest {label}", [target.digest(), code, len(plan.images), plan.is_comparison])

    def _measuring_job(self, label: str, cache: RowCache | None, threaded: bool) -> Job:
        plan, target = self.plan, self._targets[label]

        def on_result(measured: TargetResult) -> None:
            self.folder.save(self._measurement_name(label), measured)
            self._measured[label] = measured

        arguments = {
            "label": label,
            "target": remembering(target, cache) if cache else target,
            "eval_set": self.eval_set,
            "undefended": self.probabilities,
            "thorough": plan.is_comparison,
            "device": plan.options.device,
        }
        cost = 1e-3 + plan.answer_seconds * shifted_images(plan.images, plan.is_comparison)
        title = f"honest users, defense {label}"
        return Job(title, measure_target, arguments, on_result, cost=cost, threaded=threaded)

    def _attacking_job(
        self, run: RunSpec, checkpoints: bool, pauses: bool, seconds: float, threaded: bool
    ) -> Job:
        plan, target = self.plan, self._targets[run.defense]
        options, shape = plan.options, target.shape
        if run.defense not in self._probes and is_marked(target) and not pauses:
            asked = remembering(target, self.cache) if self.cache else target
            self._probes[run.defense] = probes_for(asked, plan.inputs.data, plan.device, self.progress)
        epsilon = options.transfer_epsilon or (0.25 if shape.channels == 1 else 8 / 255)
        transfer, probes = epsilon if options.transfer else None, self._probes.get(run.defense)
        images = plan.attacker_data.images(run.attack, run.seed)
        checkpoint = self.folder.checkpoint(run.id) if checkpoints else None
        arguments = {
            "run": run,
            "target": target,
            "eval_set": self.eval_set,
            "images": images,
            "extras": ExtraMetrics(transfer, options.show_images, options.diagnose, probes),
            "device": options.device,
            "checkpoint": checkpoint,
            "cache": self.cache if checkpoints else None,
            "known": self.known,
            "pause_after": _FIRST_SECONDS * (1 if run.backbones else 4) if pauses else math.inf,
        }
        held = sum(part.nbytes for part in (plan.images, images) if part is not None)
        needed = run.attack.memory_needed(shape, target.classes, run.budget)
        if run.backbones:
            needed = HeadTrainer.bytes_needed(Embedder(run.backbones), run.budget)
        return Job(
            run.title,
            run_attack,
            arguments,
            on_result=partial(self._save_run, run),
            on_error=lambda error: self._save_run(run, (lost_run(run, error, checkpoint), None)),
            cost=1 if pauses else seconds,
            threaded=threaded and bool(run.backbones),
            memory=needed + 2 * held,
        )

    def _save_run(self, run: RunSpec, outcome: tuple[RunResult, nn.Module | None]) -> None:
        (result, clone), model = outcome, self.model
        if clone is None and result.status != "failed":
            self._paused[run.id] = result
            return
        # A failed run is not saved, so the same command tries it again.
        if clone is not None:
            path = self.folder.clone_file(run.id)
            architecture = HEAD if run.backbones else stored_name(run.clone)
            stored = WrappedTarget.of_network(clone, architecture, model.shape, model.classes)
            stated = {
                "resizing": model.resizing,
                "class_names": model.class_names,
                "threshold": result.threshold,
            }
            save_model(stored.changed(**stated), path, private=True)
            result = result.model_copy(update={"clone_file": path.relative_to(self.folder.path).as_posix()})
            self.folder.save(run.id, result)
        self._finished[run.id] = result

    def _target_result(self, label: str) -> TargetResult:
        plan = self.plan
        # Timed last, when the workers have left the machine quiet.
        is_due = plan.is_comparison and not self.seconds_left
        timed = latency(self._targets[label], plan.images, plan.device) if is_due else {}
        return self._measured[label].model_copy(
            update={"within_limit": plan.within_limit.get(label), **timed}
        )


def dry_run_result(
    plan: AuditPlan, settings: Mapping[str, Any], invocation: Invocation, workers: int
) -> Result:
    """Describe what would be audited and what that would cost, as a result with no scores."""
    cost = {"planned_runs": len(plan.runs), "planned_queries": plan.planned_queries, **settings}
    cost |= {"planned_seconds": plan.planned_seconds(workers), "remote": plan.undefended.remote}
    cost["planned_thieves"] = list(dict.fromkeys(run.attack.knowledge for run in plan.runs.values()))
    labels = plan.images.labels
    raised = [*_check_plan(plan), *checks.check_images(labels, len(plan.images), plan.undefended.classes)]
    raised += checks.check_modes(settings.get("defense", ()))  # those of a comparison are not fitted yet
    return _describe(plan, cost, labels).model_copy(update={"checks": raised, "invocation": invocation})


def _check_plan(plan: AuditPlan) -> Iterator[Check]:
    """The checks that need no score, apart from those of the evaluation images."""
    model = plan.undefended
    yield from (Check(id=name, message=message) for name, message in plan.inputs.warnings)
    yield from checks.check_overlap(plan.inputs.data)
    yield from plan.priors.checks
    scratch = all(run.clone in ARCHITECTURES for run in plan.runs.values())
    if plan.runs and scratch and model.input_shape.is_photo and not plan.priors.checks:
        yield checks.NO_PRETRAINED_THIEF
    yield from checks.check_defenses(plan.targets, plan.attacker_data.pool)
    if model.remote and not plan.recheck_queries:
        yield checks.NOT_RECHECKED


def _class_names(plan: AuditPlan) -> list[str]:
    names = list(plan.inputs.data.class_names or ())[: plan.undefended.classes]
    return names + [str(index) for index in range(len(names), plan.undefended.classes)]


def _describe(
    plan: AuditPlan,
    settings: Mapping[str, Any],
    labels: Tensor | None,
    as_expected: bool = False,
    notes: Sequence[str] = (),
) -> Result:
    """A result with no scores yet. On unlabelled data, `labels` are the model's answers, if any."""
    model, data = plan.inputs.target, plan.inputs.data
    starts = [
        f"The clone starts from {clone}, so every thief also has what those weights learnt."
        for clone in plan.pretrained_clones()
    ]
    return Result(
        cloneward=version("cloneward"),
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        hardware=describe_hardware(plan.device),
        model=ModelInfo(
            name=model.name,
            sha256=model.digest(),
            shape=model.shape,
            classes=model.classes,
            preprocessing=model.description,
            threshold=model.threshold,
        ),
        data=DataInfo(
            name=data.name,
            sha256=plan.images.digest(),
            class_names=_class_names(plan),
            evaluation_images=len(plan.images),
            training_images=0 if data.train is None else len(data.train),
            labelled=plan.images.labels is not None,
            guessing=None if labels is None else commonest_share(labels),
            class_sizes=[] if labels is None else labels.bincount(minlength=model.classes).tolist(),
            copied_share=data.overlap / len(data.test),
            held_out=not data.was_unsplit or as_expected,
        ),
        base=plan.priors.base,
        settings={**plan.settings(), **settings},
        targets=[TargetResult(accuracy=None)],
        runs=[],
        notes=[*plan.notes, *notes, *starts],
    )
