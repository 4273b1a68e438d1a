"""One model, its defended versions and the runs on them: the core of audit, compare and run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property, partial
from importlib.metadata import version
from typing import Any

from torch import nn

from cloneward.attacks.common.head_trainer import HeadTrainer
from cloneward.data.row_cache import RowCache
from cloneward.defenses.hardened import Hardened
from cloneward.devices import choose_device, describe_hardware
from cloneward.errors import InputError
from cloneward.evaluation.checks import (
    check_class_order,
    check_eval_set,
    check_expectation,
    check_priors,
    check_runs,
)
from cloneward.evaluation.metrics.accuracy import EvalSet, commonest_share, evaluation_images
from cloneward.evaluation.metrics.transferability import transfer_queries
from cloneward.evaluation.metrics.utility import (
    answer_test_images,
    measure_target,
    shifted_images,
    with_latency,
)
from cloneward.evaluation.planning.priors import choose_priors, expects_backbones, input_shape
from cloneward.evaluation.planning.runs import DEFAULT_BUDGET, PHOTO_BUDGET, AttackerData, plan_runs
from cloneward.evaluation.planning.time_estimate import answering_seconds, run_seconds
from cloneward.evaluation.result import Check, DataInfo, ModelInfo, Result, RunResult, TargetResult
from cloneward.evaluation.run_attack import TRANSFER_IMAGES, ExtraMetrics, failure, run_attack
from cloneward.evaluation.run_spec import RunSpec
from cloneward.execution.jobs import Job
from cloneward.execution.output_dir import OutputDir, content_name
from cloneward.loading.formats.model_file import save_model
from cloneward.loading.inputs import Inputs
from cloneward.models.backbones.head import HEAD, Embedder
from cloneward.models.pretrained import weights_digest
from cloneward.models.zoo import ARCHITECTURES, stored_name
from cloneward.options.audit import AuditOptions, split_price
from cloneward.progress import Progress, silent
from cloneward.targets.base import Target
from cloneward.targets.network import NetworkTarget

_WORKER_SECONDS = 5


class Audit:
    """Use: `add` each target, `begin`, complete the `jobs`, and read the `result`."""

    def __init__(
        self, inputs: Inputs, options: AuditOptions, attacker_data: AttackerData, progress: Progress = silent
    ) -> None:
        model, self._progress = inputs.target, progress
        budget = options.budget or (PHOTO_BUDGET if expects_backbones(options, model) else DEFAULT_BUDGET)
        self._inputs, self._options = inputs, options.changed(budget=budget)
        self._device = choose_device(options.device)
        if options.diagnose and model.remote:
            raise InputError("--diagnose needs the undefended model, which an endpoint hides. Leave it out.")
        self.bare = model.original if isinstance(model, Hardened) else model
        self.images = evaluation_images(inputs.data.test, options.evaluation_images, progress)
        self._priors = choose_priors(options, model, progress)
        self._attacker_data = (
            replace(attacker_data, by_pixels=False) if self._priors.backbones else attacker_data
        )
        self.targets: dict[str, Target] = {"none": self.bare}
        self.runs: dict[str, RunSpec] = {}
        self.notes = [*dict.fromkeys([*inputs.data.notes, *inputs.notes])]
        self.within_limit: dict[str, bool] = {}
        self._measured: dict[str, TargetResult] = {}
        self._finished: dict[str, RunResult] = {}

    def add(self, label: str, target: Target, options: AuditOptions | None = None) -> list[RunSpec]:
        """Plan the attacks on one target. No query is sent."""
        self.targets[label] = target
        planned = plan_runs(
            options or self._options, label, target, self._attacker_data, self.images, self._priors
        )
        self.runs |= {run.id: run for run in planned}
        return planned

    @property
    def planned_queries(self) -> int:
        """The most images that a model will be sent, evaluation included, if it is an endpoint."""
        transfer = 0
        if self._options.transfer:
            transfer = transfer_queries(
                min(TRANSFER_IMAGES, len(self.images)), white_box=not self.bare.remote
            )
        runs = [run for run in self.runs.values() if self._twin(run) is None]
        return self.bare.probe_queries + len(self.images) + sum(run.budget + transfer for run in runs)

    def planned_seconds(self, workers: int) -> float:
        """From the start, with an endpoint's own time left out."""
        seconds = list(self._seconds().values())
        scoring = len(self.images) + len(self.targets) * shifted_images(self.images, len(self.targets) > 1)
        total = sum(seconds) + scoring * self._answering
        workers = min(workers, len(seconds) + len(self.targets))
        starting = _WORKER_SECONDS * (workers > 1 and not all(run.backbones for run in self.runs.values()))
        return starting + max(total / workers, 0 if self._priors.backbones else max(seconds))

    @cached_property
    def _answering(self) -> float:
        return answering_seconds(self.bare, self._device)

    def _seconds(self) -> dict[str, float]:
        runs = [run for run in self.runs.values() if self._twin(run) is None]
        return run_seconds(runs, self.bare.shape, self._answering, len(self.images), self._device)

    def identity(self) -> dict[str, Any]:
        """Whatever must be the same for a folder's earlier work to be resumed."""
        return {
            "cloneward version": version("cloneward"),
            "model": self._inputs.target.digest(),
            "data": self.images.digest(),
            "pool": self._attacker_data.pool_digest,
            "pretrained weights": [weights_digest(clone) for clone in self._pretrained_clones()],
            "device": self._device.type,
            **self.settings(),
            # Left unset where they are not in use, as they are in a folder from before they existed.
            "backbone": [[spec.name, spec.digest] for spec in self._priors.backbones] or None,
            "price": None,
            "currency": None,
            "repeats": None,  # each run is named by its seed, so more can be added
        }

    def _pretrained_clones(self) -> list[str]:
        return sorted({run.clone for run in self.runs.values()} - {*ARCHITECTURES, HEAD})

    def settings(self) -> dict[str, Any]:
        unrecorded = {"attack", "pool", "cache", "workers", "overwrite", "dry_run", "fail_above", "device"}
        price, currency = split_price(self._options.price) if self._options.price else (None, None)
        return {
            "attack": list(dict.fromkeys(run.attack.label for run in self.runs.values())),
            **self._options.model_dump(mode="json", exclude=unrecorded),
            "known_images": self._attacker_data.known,
            "backbone": [spec.name for spec in self._priors.backbones],
            "price": price,
            "currency": currency,
        }

    def begin(self, folder: OutputDir, expect_accuracy: float | None = None) -> None:
        """Ask the bare model about the evaluation images, which every score refers to."""
        self._folder = folder
        self.bare = self.targets["none"] = self.bare.keeping_ledger(folder.work)
        self._cache = (
            RowCache.open((self._options.cache or folder.work) / "features.sqlite")
            if self._priors.backbones
            else None
        )
        asked = self.bare.on(self._device).for_run("evaluation")
        self._probabilities = answer_test_images(asked, self.images, self._device, self._progress)
        self._eval_set = EvalSet(self.images, self._probabilities.argmax(1))
        check_expectation(self._eval_set, expect_accuracy)

    def jobs(self, checkpoints: bool = True) -> list[Job]:
        """What the folder does not hold yet."""
        jobs, seconds = [], self._seconds()
        for label, target in self.targets.items():
            name = content_name(f"honest {label}", [target.digest(), len(self.images), len(self.targets) > 1])
            if measured := self._folder.recall(name, TargetResult):
                self._measured[label] = measured
            else:
                jobs.append(self._measuring_job(label, name))
        for run in self.runs.values():
            finished = self._folder.recall(run.id, RunResult)
            if finished and self._folder.clone_file(run.id).exists():
                self._finished[run.id] = finished
            elif self._twin(run) is None:
                jobs.append(self._attacking_job(run, checkpoints, seconds[run.id]))
        return jobs

    def _twin(self, run: RunSpec) -> RunSpec | None:
        """Keeping only the top label is, step for step, the label-only run. That is done once."""
        if run.treatment != "top-label":
            return None
        return self.runs.get(replace(run, answers="label", treatment="none").id)

    def _measuring_job(self, label: str, name: str) -> Job:
        def keep(measured: TargetResult) -> None:
            self._folder.remember(name, measured)
            self._measured[label] = measured

        arguments = {
            "label": label,
            "target": self.targets[label],
            "eval_set": self._eval_set,
            "bare": self._probabilities,
            "thorough": len(self.targets) > 1,
            "device": self._options.device,
        }
        cost = 1e-3 + self._answering * shifted_images(self.images, len(self.targets) > 1)
        return Job(
            f"honest users, defense {label}",
            measure_target,
            arguments,
            keep,
            cost=cost,
            threaded=bool(self._priors.backbones),
        )

    def _attacking_job(self, run: RunSpec, checkpoints: bool, seconds: float) -> Job:
        options, shape = self._options, self.bare.shape
        epsilon = options.transfer_epsilon or (0.25 if shape.channels == 1 else 8 / 255)
        images = self._attacker_data.images(run.attack, run.seed)
        arguments = {
            "run": run,
            "target": self.targets[run.defense],
            "eval_set": self._eval_set,
            "images": images,
            "extras": ExtraMetrics(
                epsilon if options.transfer else None, options.show_images, options.diagnose
            ),
            "device": options.device,
            "checkpoint": self._folder.checkpoint(run.id) if checkpoints else None,
            "cache": self._cache if checkpoints else None,
        }
        held = sum(part.nbytes for part in (self.images, images) if part is not None)
        needed = run.attack.memory_needed(shape, self.bare.classes, run.budget)
        if run.backbones:
            needed = HeadTrainer.bytes_needed(Embedder(run.backbones), run.budget)
        return Job(
            run.title,
            run_attack,
            arguments,
            keep=partial(self._keep_run, run),
            recover=lambda error: self._keep_run(run, (failure(run, error), None)),
            cost=seconds,
            threaded=bool(run.backbones),
            memory=needed + 2 * held,
        )

    def _keep_run(self, run: RunSpec, outcome: tuple[RunResult, nn.Module | None]) -> None:
        result, clone = outcome
        # A failed run is not remembered, so the same command tries it again.
        if clone is not None:
            path = self._folder.clone_file(run.id)
            architecture = HEAD if run.backbones else stored_name(run.clone)
            stored = NetworkTarget(clone, architecture, self.bare.shape, self.bare.classes)
            stored.resizing, stored.class_names = self.bare.resizing, self.bare.class_names
            save_model(stored, path, private=True)
            result = result.model_copy(update={"clone_file": path.relative_to(self._folder.path).as_posix()})
            self._folder.remember(run.id, result)
        self._finished[run.id] = result

    def result(self, settings: Mapping[str, Any]) -> Result:
        runs = [self._run_result(run) for run in self.runs.values()]
        checks = [
            *check_eval_set(self._eval_set, self.bare.classes),
            *(Check(id=name, message=message) for name, message in self._inputs.warnings),
            *(check_class_order(self._eval_set, self._class_names()) if self.bare.remote else ()),
            *self._priors.checks,
            *check_priors(runs, photos=input_shape(self.bare).is_photo and not self._priors.checks),
            *check_runs(runs, self._class_names()),
        ]
        return self._describe([self._target_result(label) for label in self.targets], runs, checks, settings)

    def outline(self, settings: Mapping[str, Any], workers: int = 1) -> Result:
        """The result of a dry run: what would be audited, and no scores."""
        plan = {"planned_runs": len(self.runs), "planned_queries": self.planned_queries, **settings}
        plan |= {"planned_seconds": self.planned_seconds(workers), "remote": self.bare.remote}
        return self._describe([TargetResult(accuracy=None)], [], self._priors.checks, plan)

    def _run_result(self, run: RunSpec) -> RunResult:
        if twin := self._twin(run):
            same = {"id": run.id, "answers": run.answers, "treatment": run.treatment}
            return self._finished[twin.id].model_copy(update=same)
        return self._finished[run.id]

    def _target_result(self, label: str) -> TargetResult:
        measured = self._measured[label].model_copy(update={"within_limit": self.within_limit.get(label)})
        if len(self.targets) == 1:
            return measured
        # Timed last, when the workers have left the machine quiet.
        return with_latency(measured, self.targets[label], self.images, self._options.device)

    def _guessing(self) -> float | None:
        if self.images.labels is not None:
            return commonest_share(self.images.labels)
        return commonest_share(self._eval_set.reference) if hasattr(self, "_eval_set") else None

    def _class_names(self) -> list[str]:
        names = list(self._inputs.data.class_names or ())[: self.bare.classes]
        return names + [str(index) for index in range(len(names), self.bare.classes)]

    def _describe(
        self,
        targets: list[TargetResult],
        runs: list[RunResult],
        checks: Sequence[Check],
        settings: Mapping[str, Any],
    ) -> Result:
        model, data = self._inputs.target, self._inputs.data
        return Result(
            cloneward=version("cloneward"),
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            hardware=describe_hardware(self._device),
            model=ModelInfo(
                name=model.name,
                sha256=model.digest(),
                shape=model.shape,
                classes=model.classes,
                preprocessing=model.description,
            ),
            data=DataInfo(
                name=data.name,
                sha256=self.images.digest(),
                class_names=self._class_names(),
                evaluation_images=len(self.images),
                training_images=0 if data.train is None else len(data.train),
                labelled=self.images.labels is not None,
                guessing=self._guessing(),
            ),
            settings={**self.settings(), **settings},
            targets=targets,
            runs=runs,
            checks=list(checks),
            notes=self.notes
            + [
                f"The clone starts from {clone}, so every attacker also has what those weights learnt."
                for clone in self._pretrained_clones()
            ],
        )
