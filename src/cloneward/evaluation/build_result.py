"""Put an audit's plan and scores together as a Result."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from torch import Tensor

from cloneward.devices import describe_hardware
from cloneward.evaluation.checks import check_overlap
from cloneward.evaluation.metrics.accuracy import commonest_share
from cloneward.evaluation.planning.plan import AuditPlan
from cloneward.evaluation.result import Check, DataInfo, ModelInfo, Result, RunResult, TargetResult


def dry_run_result(plan: AuditPlan, settings: Mapping[str, Any], workers: int) -> Result:
    """What would be audited, and no scores."""
    cost = {"planned_runs": len(plan.runs), "planned_queries": plan.planned_queries, **settings}
    cost |= {"planned_seconds": plan.planned_seconds(workers), "remote": plan.undefended.remote}
    return build_result(plan, [TargetResult(accuracy=None)], [], early_checks(plan), cost)


def early_checks(plan: AuditPlan) -> list[Check]:
    """Those that are known before any image is scored."""
    warnings = (Check(id=name, message=message) for name, message in plan.inputs.warnings)
    return [*warnings, *check_overlap(plan.inputs.data), *plan.priors.checks]


def class_names(plan: AuditPlan) -> list[str]:
    names = list(plan.inputs.data.class_names or ())[: plan.undefended.classes]
    return names + [str(index) for index in range(len(names), plan.undefended.classes)]


def build_result(
    plan: AuditPlan,
    targets: list[TargetResult],
    runs: list[RunResult],
    checks: Sequence[Check],
    settings: Mapping[str, Any],
    target_labels: Tensor | None = None,
    expected: bool = False,
) -> Result:
    """`expected` says that the model scored what its owner said it would."""
    labels = target_labels if plan.images.labels is None else plan.images.labels
    model, data = plan.inputs.target, plan.inputs.data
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
        ),
        data=DataInfo(
            name=data.name,
            sha256=plan.images.digest(),
            class_names=class_names(plan),
            evaluation_images=len(plan.images),
            training_images=0 if data.train is None else len(data.train),
            labelled=plan.images.labels is not None,
            guessing=None if labels is None else commonest_share(labels),
            copied_share=data.overlap / len(data.test),
            held_out=not data.was_unsplit or expected,
        ),
        settings={**plan.settings(), **settings},
        targets=targets,
        runs=runs,
        checks=list(checks),
        notes=plan.notes
        + [
            f"The clone starts from {clone}, so every attacker also has what those weights learnt."
            for clone in plan.pretrained_clones()
        ],
    )
