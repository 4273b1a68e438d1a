"""`audit` and `compare`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cloneward.api.invocation import record_invocation
from cloneward.api.kwargs import Kwargs
from cloneward.data.load import open_images
from cloneward.defenses import DEFENSES, Defense
from cloneward.defenses.hardened import Hardened
from cloneward.devices import choose_device
from cloneward.errors import InputError
from cloneward.evaluation.audit import Audit
from cloneward.evaluation.planning.runs import AttackerData
from cloneward.evaluation.result import Invocation, Result
from cloneward.evaluation.threshold import enforce_limit
from cloneward.execution.jobs import run_jobs
from cloneward.execution.output_dir import OutputDir, open_output_dir
from cloneward.execution.processes import Processes
from cloneward.hardening.fit import (
    CachedDefenseFit,
    DefenseData,
    check_fits,
    check_hardenable,
    create_defense,
    trial_key,
)
from cloneward.hardening.keys import obtain_key
from cloneward.loading.inputs import Inputs, open_inputs
from cloneward.options.audit import AuditOptions
from cloneward.options.endpoint import EndpointOptions
from cloneward.options.harden import CompareOptions
from cloneward.options.model import ModelOptions
from cloneward.progress import Progress, silent
from cloneward.reporting.output import write_result
from cloneward.targets.base import Target

STANDARD_DEFENSES = ("decoy", "meco", "misinformation", "p-poison", "randp", "label-only")

Announce = Callable[[Result], None]
"""Given the outline of the work before the first query: a Result with no runs."""


def audit(
    model: Any,
    data: Any,
    out: str | Path | None = None,
    *,
    progress: Progress = silent,
    announce: Announce = lambda outline: None,
    **options: Any,
) -> Result:
    """Attack `model` as a thief would, and score the clones on `data`'s test split.

    `model` is a file, a URL, `package.module:factory`, a torch module or a function. `data` is a
    file, a folder, a name, arrays or a torch Dataset. With `out`, the report, result.json and the
    clones are written there, and the same call resumes an interrupted audit. `options` are the
    fields of AuditOptions, ModelOptions and EndpointOptions. Crossing `fail_above` raises LimitError
    once everything is written.
    """
    given = Kwargs(options, AuditOptions, ModelOptions, EndpointOptions)
    settings, endpoint = given[AuditOptions], given[EndpointOptions]
    invocation = record_invocation(model, data, out, options)
    inputs = open_inputs(model, data, given[ModelOptions], endpoint, progress)
    study = _open_study(inputs, settings, progress)
    target = inputs.target
    study.add(target.defense.name if isinstance(target, Hardened) else "none", target)
    executor = _executor(target, settings)
    outline = study.outline({}, executor.worker_count())
    announce(outline)
    if settings.dry_run:
        return outline
    if target.remote and endpoint.max_queries is not None and study.planned_queries > endpoint.max_queries:
        raise InputError(
            f"This audit sends up to {study.planned_queries:,} queries, and --max-queries is "
            f"{endpoint.max_queries:,}. Raise it, or lower --budget or --evaluation-images."
        )
    with _output(out, study.identity(), settings) as folder:
        study.begin(folder, given[ModelOptions].expect_accuracy)
        run_jobs("Attacking", study.jobs(), executor, progress)
        return _conclude(study.result({}), invocation, folder if out else None, settings)


def compare(
    model: Any,
    data: Any,
    out: str | Path | None = None,
    *,
    progress: Progress = silent,
    announce: Announce = lambda outline: None,
    **options: Any,
) -> Result:
    """Fit each defense at the same cost to honest users, and audit it against its best attacker.

    As `audit`, with the fields of CompareOptions too.
    """
    given = Kwargs(options, CompareOptions, AuditOptions, ModelOptions)
    settings, comparison = given[AuditOptions], given[CompareOptions]
    invocation = record_invocation(model, data, out, options)
    inputs = open_inputs(model, data, given[ModelOptions], None, progress)
    target, max_drop = inputs.target, comparison.max_accuracy_drop
    check_hardenable(target)
    study = _open_study(inputs, settings, progress)
    study.add("none", target)
    defenses = _choose_defenses(comparison.defense, target, study.notes)
    validation = None if comparison.validation is None else inputs.open_labelled(comparison.validation)
    owner_data = DefenseData.gather(inputs.data, validation, max_drop)
    study.notes += owner_data.notes
    compared = {"defense": [defense.label for defense in defenses.values()], "max_accuracy_drop": max_drop}
    executor = _executor(target, settings)
    outline = study.outline(compared, executor.worker_count())
    announce(outline)
    if settings.dry_run:
        return outline
    key = trial_key(settings.seed) if comparison.key_file is None else obtain_key(comparison.key_file)
    identity = {**study.identity(), **compared, "validation": owner_data.validation.digest()}
    with _output(out, identity, settings) as folder:
        study.begin(folder, given[ModelOptions].expect_accuracy)
        fittings = {
            label: CachedDefenseFit(target, defense, owner_data, max_drop, key, settings.seed, folder.work)
            for label, defense in defenses.items()
        }
        jobs = [job for fitting in fittings.values() for job in fitting.jobs(settings.device)]
        run_jobs("Fitting defenses", jobs, executor, progress)
        for label, fitting in fittings.items():
            hardened, calibration = fitting.outcome()
            study.add(label, hardened)
            study.within_limit[label] = calibration.within_limit
        run_jobs("Attacking", study.jobs(), executor, progress)
        return _conclude(study.result(compared), invocation, folder if out else None, settings)


def _open_study(inputs: Inputs, settings: AuditOptions, progress: Progress) -> Audit:
    choose_device(settings.device)
    pool = None if settings.pool is None else open_images(settings.pool, inputs.fit, progress)
    return Audit(
        inputs, settings, AttackerData.gather(inputs.data.train, settings.known_images, pool), progress
    )


def _choose_defenses(choices: tuple[Any, ...], model: Target, notes: list[str]) -> dict[str, Defense]:
    """By label: the name, with the settings where one defense comes twice."""
    offered = DEFENSES.names if "all" in choices else [] if choices else STANDARD_DEFENSES
    named = [create_defense(choice) for choice in choices if choice != "all"]
    for defense in named:
        check_fits(model, defense)
    trainable = model.network() is not None
    added = [create_defense(name) for name in offered]
    if left_out := [defense.name for defense in added if defense.needs_weights and not trainable]:
        notes.append(f"Left out, since the model has no trainable weights: {', '.join(left_out)}.")
    defenses = list(dict.fromkeys([*(defense for defense in added if defense.name not in left_out), *named]))
    names = [defense.name for defense in defenses]
    return {
        defense.name if names.count(defense.name) == 1 else defense.label: defense for defense in defenses
    }


def _executor(target: Target, settings: AuditOptions) -> Processes:
    return Processes(settings.workers or (None if target.shareable else 1), choose_device(settings.device))


@contextmanager
def _output(
    out: str | Path | None, identity: Mapping[str, Any], settings: AuditOptions
) -> Iterator[OutputDir]:
    if out is not None:
        with open_output_dir(Path(out), identity, settings.overwrite) as folder:
            yield folder
    else:
        with TemporaryDirectory(prefix="cloneward-") as scratch:
            yield OutputDir(Path(scratch))


def _conclude(
    result: Result, invocation: Invocation, folder: OutputDir | None, settings: AuditOptions
) -> Result:
    result = result.model_copy(update={"invocation": invocation})
    if folder is None:
        runs = [run.model_copy(update={"clone_file": None}) for run in result.runs]
        result = result.model_copy(update={"runs": runs})
    else:
        write_result(result, folder.path)
    enforce_limit(result, settings.fail_above)
    return result
