"""Carry out plans in their folders, and put the scores together: the core of audit, compare and run."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from typing import Any

from torch import Tensor, nn

from cloneward.attacks.head import HeadTrainer
from cloneward.data.cache import RowCache
from cloneward.decisions import decide
from cloneward.defenses.hardened import Hardened
from cloneward.devices import describe_hardware
from cloneward.evaluation.doubts import check_eval_set, check_expectation, check_images, check_runs, raised
from cloneward.evaluation.measures import is_marked, probes_for
from cloneward.evaluation.plan import AuditPlan
from cloneward.evaluation.result import Check, DataInfo, ModelInfo, Result, RunResult, TargetResult
from cloneward.evaluation.run_attack import Attempt, lost_run
from cloneward.evaluation.runs import RunSpec
from cloneward.evaluation.scores import EvalSet, Fields, answer_test_images, latency, measure_target
from cloneward.execution.jobs import Executor, Job, run_jobs
from cloneward.hardening.fit import CachedDefenseFit
from cloneward.loading.detect.class_order import order_warning
from cloneward.loading.detect.probing import MULTI_LABEL
from cloneward.models.backbones import HEAD, Embedder
from cloneward.models.zoo import ARCHITECTURES, stored_name
from cloneward.progress import ProgressCallback
from cloneward.source_digest import source_digest
from cloneward.storage.model_file import save_model
from cloneward.storage.output_folder import OutputDir, content_name
from cloneward.targets.base import Target
from cloneward.targets.endpoint.ledger import images_sent
from cloneward.targets.endpoint.target import EndpointTarget
from cloneward.targets.known_answers import KNOWN_IMAGES, KnownAnswers
from cloneward.targets.local import WrappedTarget, answers_at_random, remembering
from cloneward.verification.probes import Probes

_LONG_SECONDS = 60
"""Of work, on all cores together. A shorter audit gives no interim result."""
_FIRST_SECONDS = 2.5
"""The work after which a head is first scored. A whole network gets four times as much."""
_OVERLAP = 0.01


@dataclass(eq=False)
class Audit:
    """An audit is a plan in its folder, with any defenses that are still to be fitted and attacked."""

    plan: AuditPlan
    folder: OutputDir
    fits: Mapping[str, CachedDefenseFit]
    plan_runs: Callable[[str, Target], object]
    """Adds a hardened model to the plan under its label, with the runs on it."""
    expect_accuracy: float | None = None
    interim: Callable[[Result], None] | None = None
    """If the audit is long and fits no defense, this gets the result so far once each thief has a clone."""

    def start(self, progress: ProgressCallback) -> None:
        """Ask the undefended model about the evaluation images, which every score refers to."""
        plan, work = self.plan, self.folder.work
        plan.notes += self.folder.notes
        plan.rank_bases(work, progress)
        features = (plan.options.cache or work) / "features.sqlite"
        self._cache = RowCache.open(features) if plan.priors.backbones else None
        model, known = plan.model.keeping_ledger(work), None
        self._queries, rechecks = plan.count_queries()
        # An endpoint could change under the audit, and so could a function, which may call one.
        if rechecks or not (model.shareable or model.remote):
            known = KnownAnswers.learn(model.for_run("known"), plan.images)
            model = model.rechecking(known) if isinstance(model, EndpointTarget) else model
        asked = self._remembering(model.on(plan.device).for_run("evaluation"))
        self._answers = answer_test_images(asked, plan.images, plan.device, progress)
        if known:
            known.verify(model.for_run("evaluation-recheck"))
        self._model, self._known, self._progress = model, known, progress
        self._eval_set = EvalSet(plan.images, decide(self._answers, model.threshold), model.threshold)
        check_expectation(self._eval_set, self.expect_accuracy)

    def resume(self) -> None:
        """Add the fitted defenses to the plan, and take over the work that the folder holds."""
        plan, folder, self._within_limit = self.plan, self.folder, dict[str, bool]()
        for label, fit in self.fits.items():
            hardened, calibration = fit.fitted()
            self.plan_runs(label, hardened)
            self._within_limit[label] = calibration.within_limit
        self._targets = plan.targets | {"none": self._model}
        self._run_seconds, self._measuring_seconds = plan.seconds()
        loaded = (folder.load(self._measurement_name(label), TargetResult) for label in self._targets)
        self._measured = {measured.defense: measured for measured in loaded if measured}
        self._paused, self._finished = dict[str, RunResult](), dict[str, RunResult]()
        self._probes = dict[str, Probes]()
        for run in plan.distinct_runs:
            kept = folder.load(run.id, RunResult)
            if kept and not kept.unmeasured and folder.clone_file(run.id).exists():
                self._finished[run.id] = kept
        if self._known and self._finished:
            # What is left under the cap may be needed for unfinished runs.
            needed = max(images_sent(folder.work), self._queries) + KNOWN_IMAGES
            if needed > (self._model.max_queries or math.inf):
                plan.notes.append("--max-queries left no room to see whether the endpoint has since changed.")
            else:  # not from the ledger: earlier work is no verdict on a model that has been replaced
                self._known.verify(self._model)

    @property
    def seconds_left(self) -> float:
        """The planned time of the unfinished runs, on one worker."""
        return sum(seconds for run, seconds in self._run_seconds.items() if run not in self._finished)

    def jobs(self, shares_files: bool = True, first_clones: bool = False) -> list[Job]:
        """List the work that is left, or only as much as gives each thief a first clone."""
        # Threads share torch's global generator, so a model that draws from it could not be seeded.
        threaded = bool(self.plan.priors.backbones) and not answers_at_random(self._model)
        runs = self.plan.distinct_runs
        if first_clones:  # the plan lists a thief's plainest run first
            runs = list({run.attack.knowledge: run for run in reversed(runs)}.values())
        labels = [label for label in self._targets if label not in self._measured]
        runs = [run for run in runs if run.id not in self._finished]
        measuring = [self._measuring_job(label, shares_files, threaded) for label in labels]
        return measuring + [self._attacking_job(run, shares_files, first_clones, threaded) for run in runs]

    def result(self, **settings: Any) -> Result:
        """Put the scores so far together."""
        plan, eval_set, model = self.plan, self._eval_set, self._model
        result = _describe(plan, settings, eval_set.classes, self.expect_accuracy is not None)
        runs, bounds, scored = list[RunResult](), list[RunResult](), self._paused | self._finished
        adds_told = plan.options.defense_aware and not plan.options.treatment  # and not at the user's wish
        for run in plan.runs.values():
            if done := scored.get(plan.done_as(run).id):
                own = {"id": run.id, "answers": run.answers, "treatment": run.treatment}
                is_bound = run.treatment == "told" and adds_told and done.status != "failed"
                (bounds if is_bound else runs).append(done.model_copy(update=own))
        names, labels = result.data.class_names, plan.images.labels
        checks = [*check_eval_set(eval_set, model.classes), *_check_plan(plan)]
        if isinstance(model, EndpointTarget):  # a local model is tried for these when it is opened
            order = labels is not None and order_warning(labels, eval_set.target_labels, names, len(names))
            warnings = {"class-order": order, "multi-label": model.multi_label and MULTI_LABEL}
            checks += [Check(id=name, message=message) for name, message in warnings.items() if message]
        checks += check_runs(runs, names, eval_set.balanced)
        targets = []
        for label, target in self._targets.items():
            # Timed last, when the workers have left the machine quiet.
            is_due = plan.is_comparison and not self.seconds_left
            timed = latency(target, plan.images, plan.device) if is_due else {}
            timed["within_limit"] = self._within_limit.get(label)
            targets.append(self._measured[label].model_copy(update=timed))
        found = {"targets": targets, "runs": runs, "bounds": bounds, "checks": checks}
        return result.model_copy(update=found)

    def _remembering(self, target: Target) -> Target:
        return remembering(target, self._cache) if self._cache else target

    def _measurement_name(self, label: str) -> str:
        plan, target = self.plan, self._targets[label]
        code = source_digest(target.defense) if isinstance(target, Hardened) else None
        return content_name(f"honest {label}", [target.digest(), code, len(plan.images), plan.is_comparison])

    def _measuring_job(self, label: str, shares_files: bool, threaded: bool) -> Job:
        plan, target = self.plan, self._targets[label]

        def save(measured: TargetResult) -> None:
            self.folder.save(self._measurement_name(label), measured)
            self._measured[label] = measured

        measure = partial(measure_target, label, thorough=plan.is_comparison, device=plan.options.device)
        asked = self._remembering(target) if shares_files else target
        shared = {"target": asked, "eval_set": self._eval_set, "undefended": self._answers}
        title, cost = f"honest users, defense {label}", 1e-3 + self._measuring_seconds
        return Job(title, measure, shared, save, cost=cost, threaded=threaded)

    def _attacking_job(self, run: RunSpec, shares_files: bool, pauses: bool, threaded: bool) -> Job:
        plan, target = self.plan, self._targets[run.defense]
        if run.defense not in self._probes and is_marked(target) and not pauses:
            asked = self._remembering(target)
            self._probes[run.defense] = probes_for(asked, plan.inputs.data, plan.device, self._progress)
        images, probes = plan.attacker_data.images(run.attack, run.seed), self._probes.get(run.defense)
        checkpoint, cache = (self.folder.checkpoint(run.id), self._cache) if shares_files else (None, None)
        options = plan.options.changed(attack=(), pool=None, field=None)  # these need not travel
        pause = _FIRST_SECONDS * (1 if run.backbones else 4) if pauses else math.inf
        own: Fields = {"options": options, "checkpoint": checkpoint, "cache": cache, "pause_after": pause}
        shared = {"target": target, "eval_set": self._eval_set, "images": images, "probes": probes}
        needed = run.attack.memory_needed(target.shape, target.classes, run.budget)
        if run.backbones:
            needed = HeadTrainer.bytes_needed(Embedder(run.backbones), run.budget)
        return Job(
            run.title,
            lambda **given: Attempt(run, **own, **given).outcome(),
            shared | {"known": self._known},
            on_result=partial(self._save_run, run),
            on_error=lambda error: self._save_run(run, (lost_run(run, error, checkpoint), None)),
            cost=1 if pauses else self._run_seconds[run.id],
            threaded=threaded and bool(run.backbones),
            memory=needed + 2 * sum(part.nbytes for part in (plan.images, images) if part),
        )

    def _save_run(self, run: RunSpec, outcome: tuple[RunResult, nn.Module | None]) -> None:
        (result, clone), model = outcome, self._model
        if clone is None and result.status != "failed":
            self._paused[run.id] = result
            return
        if clone is not None and not self.folder.is_temporary:
            path, kind = self.folder.clone_file(run.id), HEAD if run.backbones else stored_name(run.clone)
            stored = WrappedTarget.of_network(clone, kind, model.shape, model.classes)
            stored.resizing, stored.class_names = model.resizing, model.class_names
            save_model(stored.changed(threshold=result.threshold), path, private=True)
            result = result.model_copy(update={"clone_file": path.relative_to(self.folder.path).as_posix()})
        if clone is not None:  # a failed run is not saved, so the same command tries it again
            self.folder.save(run.id, result)
        self._finished[run.id] = result
        if self.interim and run.id in self._paused and self.seconds_left:
            self.interim(self.result(interim=True))


def run_audits(audits: Sequence[Audit], executor: Executor, progress: ProgressCallback) -> list[Result]:
    """Score each model, fit its defenses and attack them all, on workers that the audits share."""
    for audit in audits:
        audit.start(progress)
    fits = {fit.path: (fit, audit.plan.options.device) for audit in audits for fit in audit.fits.values()}
    jobs = [job for fit, device in fits.values() for job in fit.jobs(device)]
    run_jobs("Fitting defenses", jobs, executor, progress)
    for audit in audits:
        audit.resume()
        if audit.interim and not audit.fits and audit.seconds_left > _LONG_SECONDS:
            run_jobs("Making first clones", audit.jobs(first_clones=True), executor, progress)
            audit.interim(audit.result(interim=True))
    jobs = [job for audit in audits for job in audit.jobs(executor.shares_files)]
    run_jobs("Attacking", jobs, executor, progress)
    return [audit.result() for audit in audits]


def dry_run_result(plan: AuditPlan, workers: int) -> Result:
    """Describe what would be audited and what that would cost, as a result with no scores."""
    cost: dict[str, Any] = {"planned_runs": len(plan.runs), "planned_queries": plan.count_queries()[0]}
    cost |= {"planned_seconds": plan.total_seconds(workers), "remote": plan.model.remote}
    cost["planned_thieves"] = list(dict.fromkeys(run.attack.knowledge for run in plan.runs.values()))
    result = _describe(plan, cost, plan.images.labels, False)
    of_images = check_images(result.data.class_sizes, len(plan.images), plan.model.classes)
    return result.model_copy(update={"checks": [*_check_plan(plan), *of_images]})


def _check_plan(plan: AuditPlan) -> Iterator[Check]:
    """The checks that need no score, apart from those of the evaluation images."""
    data, pool = plan.inputs.data, plan.attacker_data.pool
    yield from (Check(id=name, message=message) for name, message in plan.inputs.warnings)
    if data.overlap >= _OVERLAP * len(data.test):
        yield raised("train-test-overlap", copies=data.overlap, images=len(data.test))
    yield from plan.priors.checks
    scratch = all(run.clone in ARCHITECTURES for run in plan.runs.values())
    if plan.runs and scratch and plan.model.input_shape.is_photo and not plan.priors.checks:
        yield raised("no-pretrained-thief")
    hardened = {label: target for label, target in plan.targets.items() if isinstance(target, Hardened)}
    # Those of a comparison may not be fitted yet.
    labels = [target.defense.label for target in hardened.values()] or plan.recorded.get("defense", ())
    yield from (raised("defense-only-counts", label=label) for label in labels if "mode=count" in label)
    for label, target in hardened.items():
        if pool and target.decoy and target.decoy.has_seen(pool):
            yield raised("defense-saw-pool", label=label)
    if plan.model.remote and not plan.count_queries()[1]:
        yield raised("answers-not-rechecked")


def _describe(plan: AuditPlan, settings: dict[str, Any], labels: Tensor | None, vouched: bool) -> Result:
    """A result with no scores yet. On unlabelled data, `labels` are the model's answers, if any."""
    model, data = plan.inputs.target, plan.inputs.data
    names = list(data.class_names or ())[: model.classes]
    sizes = [] if labels is None else labels.bincount(minlength=model.classes).tolist()
    starts = "The clone starts from {}, so every thief also has what those weights learnt."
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
            class_names=[*names, *map(str, range(len(names), model.classes))],
            evaluation_images=len(plan.images),
            training_images=len(data.train or ()),
            labelled=plan.images.labels is not None,
            guessing=max(sizes) / sum(sizes) if sizes else None,
            class_sizes=sizes,
            copied_share=data.overlap / len(data.test),
            held_out=not data.was_unsplit or vouched,
        ),
        base=plan.priors.base,
        settings=plan.settings() | plan.recorded | settings,
        targets=[TargetResult(accuracy=None)],
        runs=[],
        notes=[*plan.notes, *map(starts.format, plan.pretrained_clones())],
    )
