"""`cloneward.audit` and `cloneward.compare`."""

import csv
import io
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Unpack

from cloneward.api.keywords import Kwargs, entry_point
from cloneward.api.types import AuditKwargs, CompareKwargs, DataSource
from cloneward.defenses import DEFENSES, Defense
from cloneward.defenses.hardened import Hardened
from cloneward.devices import choose_device
from cloneward.errors import ClonewardError, InputError
from cloneward.evaluation.audit import dry_run_result
from cloneward.evaluation.driver import PlannedAudit, run_audits
from cloneward.evaluation.limits import check_coverage, enforce_limit
from cloneward.evaluation.plan import AuditPlan
from cloneward.evaluation.result import Invocation, OptionValue, Result
from cloneward.evaluation.runs import AttackerData, check_treatments
from cloneward.execution.jobs import Workers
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
from cloneward.loading.load import ModelSource
from cloneward.options.commands import AuditOptions
from cloneward.options.harden import CompareOptions
from cloneward.options.model import EndpointOptions, ModelOptions
from cloneward.progress import ProgressCallback, silent
from cloneward.reporting.output import write_for_pipeline, write_result
from cloneward.storage.output_folder import AUDIT_PRODUCTS, OutputDir, open_output_dir
from cloneward.targets.base import Target
from cloneward.targets.endpoint.ledger import images_sent

_URL = re.compile(r"\s*([a-z][a-z0-9+.-]*://)(?:[^/?#]*@)?([^?#]*)", re.IGNORECASE)
_STANDARD_DEFENSES = ("decoy", "meco", "misinformation", "p-poison", "randp", "label-only")
_IMAGES = ("pool", "field", "validation", "defense_pool")


@entry_point
def audit(
    model: ModelSource,
    data: DataSource,
    out: str | Path | None = None,
    *,
    progress: ProgressCallback = silent,
    announce: Callable[[Result], None] = lambda planned: None,
    interim: Callable[[Result], None] | None = None,
    **options: Unpack[AuditKwargs],
) -> Result:
    """Attack `model` as a thief would, and score the clones on `data`'s test split.

    Args:
        model: A file, a folder, a URL, `hf:ORG/NAME`, `package.module:factory`, a torch module or a function.
        data: A file, a folder, a name such as "cifar10", arrays or a torch Dataset.
        out: The folder for the report, result.json and the clones. The same call resumes the work in it.
        progress: Called with a task's name and the fraction of it that is done.
        announce: Called before the first query with the plan, as a Result that has no runs.
        interim: Called during a long audit with the Result so far, once each thief has a first clone.
        **options: The attack, model and endpoint options of docs/reference.md.

    Raises:
        LimitError: If a clone passes `fail_above` or `fail_gain`. The error has the written `result`.

    Example:
        result = cloneward.audit("model.onnx", "photos/", "audit/", budget="10k")
    """
    given = Kwargs(options, AuditOptions, ModelOptions, EndpointOptions)
    return _audit(model, data, out, given, None, progress, announce, interim)


@entry_point
def compare(
    model: ModelSource,
    data: DataSource,
    out: str | Path | None = None,
    *,
    progress: ProgressCallback = silent,
    announce: Callable[[Result], None] = lambda planned: None,
    interim: Callable[[Result], None] | None = None,
    **options: Unpack[CompareKwargs],
) -> Result:
    """Fit each defense at the same cost to honest users, and audit it against its best attacker.

    Args:
        model, data, out, progress, announce, interim: As for `audit`, but the model cannot be a URL.
        **options: The comparison, calibration, attack and model options of docs/reference.md.

    Example:
        result = cloneward.compare("model.onnx", "photos/", "comparison/", defense=["decoy", "randp"])
    """
    given = Kwargs(options, CompareOptions, AuditOptions, ModelOptions)
    return _audit(model, data, out, given, given[CompareOptions], progress, announce, interim)


def _audit(
    model: ModelSource,
    data: DataSource,
    out: str | Path | None,
    given: Kwargs,
    comparison: CompareOptions | None,
    progress: ProgressCallback,
    announce: Callable[[Result], None],
    interim: Callable[[Result], None] | None,
) -> Result:
    settings, endpoint = given[AuditOptions], given[EndpointOptions]
    device, baseline = choose_device(settings.device), _read_baseline(settings.baseline)
    invocation = record_invocation(model, data, out, given.stated)
    inputs = open_inputs(model, data, given[ModelOptions], None if comparison else endpoint, progress)
    target = inputs.target
    if comparison:
        check_hardenable(target)
    plan = _plan(inputs, settings, progress)
    defenses = _Defenses(plan, comparison, progress) if comparison else None
    compared = defenses.settings if defenses else {}
    workers = Workers(settings.workers or (None if target.shareable else 1), device)
    planned = dry_run_result(plan, compared, invocation, workers.worker_count())
    planned = planned.model_copy(update={"baseline": baseline})
    check_coverage(planned)
    announce(planned)
    if settings.dry_run:
        return planned

    if target.remote and endpoint.max_queries is not None:
        _check_cap(plan.planned_queries, endpoint.max_queries, out if settings.overwrite else None)
    identity = plan.identity() | (defenses.identity() if defenses else {})
    with open_output(out, identity, settings.overwrite, [model, data, *given.stated.values()]) as folder:
        plan.rank_bases(folder.work, progress)
        fits = defenses.fits(folder) if defenses else {}
        ready = PlannedAudit(plan, folder, fits, plan.add, compared, given[ModelOptions].expect_accuracy)
        (result,) = run_audits([ready], workers, progress, interim and partial(_show_early, interim))
        result = result.model_copy(update={"invocation": invocation, "baseline": baseline})
        if out is not None:
            write_result(result, folder.path)
            write_for_pipeline(result, folder.path)
        else:
            result = _without_clone_files(result)
    try:
        enforce_limit(result)
    except ClonewardError as error:
        error.result = result
        raise
    return result


def _show_early(show: Callable[[Result], None], result: Result) -> None:
    show(result.model_copy(update={"settings": result.settings | {"interim": True}}))


def _read_baseline(path: Path | None) -> Result | None:
    if path is None:
        return None
    return Result.read(path / "result.json" if path.is_dir() else path).as_baseline()


def _plan(inputs: Inputs, settings: AuditOptions, progress: ProgressCallback) -> AuditPlan:
    notes: list[str] = []
    pool, target = inputs.open_pool(settings.pool, progress, notes), inputs.target
    field = inputs.open_pool(settings.field, progress, notes)
    images = AttackerData.gather(inputs.data, settings.known_images, pool, field)
    plan = AuditPlan(inputs, settings, images, progress)
    plan.notes += notes
    plan.add(target.defense.name if isinstance(target, Hardened) else "none", target)
    return plan


def _check_cap(planned: int, cap: int, overwritten: str | Path | None) -> None:
    """This comes before any paid answer is discarded."""
    if planned > cap:
        raise InputError(
            f"This audit sends up to {planned:,} queries, and --max-queries is {cap:,}. "
            "Raise it, or lower --budget or --evaluation-images."
        )
    if overwritten is not None and (sent := images_sent(OutputDir(Path(overwritten)).work)) + planned > cap:
        raise InputError(
            f"{sent:,} images have been sent for {overwritten}, and starting again sends up to {planned:,} "
            f"more, which would pass --max-queries {cap:,}. Raise it, or leave out --overwrite to resume."
        )


@contextmanager
def open_output(
    out: str | Path | None,
    identity: Mapping[str, Any],
    overwrite: bool,
    inputs: list[object],
    products: tuple[str, ...] = AUDIT_PRODUCTS,
) -> Iterator[OutputDir]:
    """Claim the folder `out`, or a temporary one if the caller wants no files."""
    if out is not None:
        with open_output_dir(Path(out), identity, overwrite, products, inputs) as folder:
            yield folder
    else:
        with TemporaryDirectory(prefix="cloneward-") as scratch:
            yield OutputDir(Path(scratch))


def _without_clone_files(result: Result) -> Result:
    runs, bounds = (
        [run.model_copy(update={"clone_file": None}) for run in runs] for runs in (result.runs, result.bounds)
    )
    return result.model_copy(update={"runs": runs, "bounds": bounds})


class _Defenses:
    """The defenses of a comparison, checked before any is fitted, and the images that they learn from."""

    def __init__(self, plan: AuditPlan, options: CompareOptions, progress: ProgressCallback) -> None:
        inputs, self._plan, self._options = plan.inputs, plan, options
        self._defenses = _choose_defenses(options.defense, inputs.target, plan.notes)
        for defense in self._defenses.values():
            check_treatments(plan.options.treatment, defense)
        validation = None
        if options.validation is not None:
            validation = inputs.open_labelled(options.validation, progress, plan.notes)
        pool = inputs.open_pool(options.defense_pool, progress, plan.notes)
        self._data = DefenseData.gather(inputs.data, validation, pool)
        plan.notes += self._data.notes
        labels = [defense.label for defense in self._defenses.values()]
        self.settings = {"defense": labels, "max_accuracy_drop": options.max_accuracy_drop}

    def identity(self) -> dict[str, Any]:
        pool = self._data.pool.fingerprint() if self._data.pool else None
        return {**self.settings, "validation": self._data.validation.digest(), "defense pool": pool}

    def fits(self, folder: OutputDir) -> dict[str, CachedDefenseFit]:
        model, seed, options = self._plan.inputs.target, self._plan.options.seed, self._options
        key = trial_key(seed) if options.key_file is None else obtain_key(options.key_file)
        return {
            label: CachedDefenseFit(
                model, defense, self._data, options.max_accuracy_drop, key, seed, folder.work
            )
            for label, defense in self._defenses.items()
        }


def _choose_defenses(choices: tuple[Any, ...], model: Target, notes: list[str]) -> dict[str, Defense]:
    """By label: the name, with the settings where one defense comes twice."""
    offered = DEFENSES.names if "all" in choices else [] if choices else _STANDARD_DEFENSES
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


def record_invocation(
    model: Any, data: Any, out: str | Path | None, options: Mapping[str, Any]
) -> Invocation:
    """Record a call, without its secrets, so that the report can write the commands to run next."""
    given = {name: value for name, value in options.items() if not _is_absent(value)}
    # A name that no variable has may be the token itself, given by mistake.
    if str(given.get("token_env")) not in os.environ:
        given.pop("token_env", None)
    sources = [model, data, *(given.get(name) for name in _IMAGES)]
    return Invocation(
        model=_typed(model),
        data=_typed(data),
        out=_typed(out),
        options={name: _option(name, value) for name, value in given.items()},
        url_shortened=any(isinstance(source, str) and _typed(source) != source for source in sources),
        taken=[] if out is None else _neighbours(Path(out)),
    )


def _is_absent(value: object) -> bool:
    return value is None or (isinstance(value, list | tuple) and not value)


def _typed(source: object) -> str | None:
    """A path or a name, or a URL with no user, password or query. None for any other object."""
    if not isinstance(source, str | os.PathLike):
        return None
    text = os.fsdecode(source)
    if url := _URL.match(text):
        return url[1] + url[2]
    # JSON cannot hold a file name that is not valid Unicode.
    return None if re.search(r"[\ud800-\udfff]", text) else text


def _option(name: str, value: Any) -> OptionValue | None:
    if name in ModelOptions.model_fields and (name == "pixel_range" or not isinstance(value, str)):
        value = getattr(ModelOptions.parse({name: value}), name)
        if isinstance(value, tuple):
            words = [str(part).removesuffix(".0") if isinstance(part, float) else str(part) for part in value]
            return words if name == "pixel_range" else _comma_separated(words)
    if isinstance(value, bool):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, list | tuple) and name not in _IMAGES:
        named = [word for item in value if (word := _typed(item)) is not None]
        return named if len(named) == len(value) else None
    return _typed(value)


def _comma_separated(words: list[str]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(words)
    return line.getvalue()


def _neighbours(out: Path) -> list[str]:
    try:
        names = [entry.name for entry in out.parent.iterdir() if entry.name.startswith(f"{out.name}-")]
    except OSError:
        return []
    return sorted(name for name in names if _typed(name))
