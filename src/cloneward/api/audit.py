"""`cloneward.audit` and `cloneward.compare`."""

import csv
import glob
import io
import os
import re
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Unpack

from cloneward.api.keywords import Kwargs, entry_point
from cloneward.api.types import AuditKwargs, CompareKwargs, DataSource
from cloneward.defenses import DEFENSES, Defense
from cloneward.defenses.hardened import Hardened
from cloneward.devices import choose_device
from cloneward.errors import InputError
from cloneward.evaluation.audit import Audit, dry_run_result, run_audits
from cloneward.evaluation.plan import AuditPlan
from cloneward.evaluation.result import Invocation, OptionValue, Result
from cloneward.evaluation.runs import check_treatments
from cloneward.evaluation.verdict import enforce_limit
from cloneward.execution.jobs import Workers
from cloneward.files import write_atomically
from cloneward.hardening import fit
from cloneward.hardening.keys import obtain_key
from cloneward.loading.inputs import open_inputs
from cloneward.loading.load import ModelSource
from cloneward.options.commands import AuditOptions, CompareOptions, as_tuple
from cloneward.options.model import EndpointOptions, ModelOptions
from cloneward.progress import ProgressCallback, silent
from cloneward.reporting.page import write_result
from cloneward.reporting.summary import render_junit, render_markdown
from cloneward.storage.output_folder import OutputDir, open_output_dir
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
    device, asked = choose_device(settings.device), dict[str, Any]()
    asked["invocation"] = record_invocation(model, data, out, given.stated)
    if path := settings.baseline:
        asked["baseline"] = Result.read(path / "result.json" if path.is_dir() else path).as_baseline()
    inputs = open_inputs(model, data, given[ModelOptions], None if comparison else endpoint, progress)
    target, notes = inputs.target, list[str]()
    if comparison:
        fit.check_hardenable(target)
    pool, field = (inputs.open_pool(source, progress, notes) for source in (settings.pool, settings.field))
    plan = AuditPlan(inputs, settings, pool, field, progress)
    plan.notes += notes
    plan.add(target.defense.name if isinstance(target, Hardened) else "none", target)
    defenses = _Defenses(plan, comparison, progress) if comparison else None
    workers = Workers(settings.workers or (None if target.shareable else 1), device)
    planned = dry_run_result(plan, workers.worker_count()).model_copy(update=asked)
    _check_coverage(settings, planned.settings["planned_thieves"])
    announce(planned)
    if settings.dry_run:
        return planned

    if target.remote and (cap := endpoint.max_queries):
        _check_cap(planned.settings["planned_queries"], cap, out if settings.overwrite else None)
    identity = plan.identity() | (defenses.identity() if defenses else {})
    sources = [model, data, *given.stated.values()]
    with open_output_dir(out, identity, settings.overwrite, inputs=sources) as folder:
        fits = defenses.fits(folder.work) if defenses else {}
        audit = Audit(plan, folder, fits, plan.add, given[ModelOptions].expect_accuracy, interim)
        result = run_audits([audit], workers, progress)[0].model_copy(update=asked)
        if out is not None:
            write_result(result, folder.path)
            write_atomically(folder.path / "summary.md", render_markdown(result))
            write_atomically(folder.path / "junit.xml", render_junit(result))
    enforce_limit(result)
    return result


def _check_coverage(settings: AuditOptions, thieves: list[str]) -> None:
    if settings.fail_for and settings.fail_above is None and settings.fail_gain is None:
        raise InputError("--fail-for chooses the thieves of a limit. Add --fail-gain or --fail-above.")
    if absent := [kind for kind in settings.fail_for if kind not in thieves]:
        fix = f"Give that thief's images and attacks, or choose from: {', '.join(thieves)}."
        raise InputError(f"--fail-for names {absent[0]}, and this audit has no such thief. {fix}")


def _check_cap(planned: int, cap: int, overwritten: str | Path | None) -> None:
    """This comes before any paid answer is discarded."""
    said = f"This audit sends up to {planned:,} queries, and --max-queries is {cap:,}. Raise it, or"
    if planned > cap:
        raise InputError(f"{said} lower --budget or --evaluation-images.")
    if overwritten is not None and (sent := images_sent(OutputDir(Path(overwritten)).work)) + planned > cap:
        raise InputError(f"{sent:,} images have been sent for {overwritten}. {said} drop --overwrite.")


class _Defenses:
    """The defenses of a comparison, checked before any is fitted, and the images that they learn from."""

    def __init__(self, plan: AuditPlan, options: CompareOptions, progress: ProgressCallback) -> None:
        inputs, self._plan, self._options = plan.inputs, plan, options
        self._defenses = _choose_defenses(options.defense, inputs.target, plan.notes)
        for defense in self._defenses.values():
            check_treatments(plan.options.treatment, defense)
        source = options.validation
        validation = None if source is None else inputs.open_labelled(source, progress, plan.notes)
        pool = inputs.open_pool(options.defense_pool, progress, plan.notes)
        self._data = fit.DefenseData.gather(inputs.data, validation, pool)
        plan.notes += self._data.notes
        labels = [defense.label for defense in self._defenses.values()]
        plan.recorded = {"defense": labels, "max_accuracy_drop": options.max_accuracy_drop}

    def identity(self) -> dict[str, Any]:
        pool = self._data.pool.fingerprint() if self._data.pool else None
        return {**self._plan.recorded, "validation": self._data.validation.digest(), "defense pool": pool}

    def fits(self, work: Path) -> dict[str, fit.CachedDefenseFit]:
        model, seed, drop = self._plan.model, self._plan.options.seed, self._options.max_accuracy_drop
        key = fit.trial_key(seed) if self._options.key_file is None else obtain_key(self._options.key_file)
        return {
            label: fit.CachedDefenseFit(model, defense, self._data, drop, key, seed, work, self._plan.images)
            for label, defense in self._defenses.items()
        }


def _choose_defenses(choices: tuple[Any, ...], model: Target, notes: list[str]) -> dict[str, Defense]:
    """By label: the name, with the settings where one defense comes twice."""
    offered = DEFENSES.names if "all" in choices else [] if choices else _STANDARD_DEFENSES
    if not choices and model.shape.is_photo:  # where meco is slow, and barely hinders a thief
        offered = [name for name in offered if name != "meco"]
    named = [fit.create_defense(choice).suited_to(model) for choice in choices if choice != "all"]
    for defense in named:
        fit.check_fits(model, defense)
    trainable = model.network() is not None
    added = [fit.create_defense(name).suited_to(model) for name in offered]
    if left_out := [defense.name for defense in added if defense.needs_weights and not trainable]:
        notes.append(f"Left out, since the model has no trainable weights: {', '.join(left_out)}.")
    defenses = list(dict.fromkeys([*(defense for defense in added if defense.name not in left_out), *named]))
    names = [defense.name for defense in defenses]
    return {each.name if names.count(each.name) == 1 else each.label: each for each in defenses}


def record_invocation(model: Any, data: Any, out: Any, options: Mapping[str, Any]) -> Invocation:
    """Record a call, without its secrets, so that the report can write the commands to run next."""
    given = {name: value for name, value in options.items() if as_tuple(value)}
    # A name that no variable has may be the token itself, given by mistake.
    if str(given.get("token_env")) not in os.environ:
        given.pop("token_env", None)
    sources = [model, data, *(given.get(name) for name in _IMAGES)]
    # Unlike Path.glob, this leaves a bad folder to be named when it is claimed.
    beside = [] if out is None else glob.glob(f"{glob.escape(str(Path(out)))}-*")  # noqa: PTH207
    return Invocation(
        model=_typed(model),
        data=_typed(data),
        out=_typed(out),
        options={name: _option(name, value) for name, value in given.items()},
        url_shortened=any(isinstance(source, str) and _typed(source) != source for source in sources),
        taken=sorted(filter(_typed, (Path(path).name for path in beside))),
    )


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
            csv.writer(line := io.StringIO(), lineterminator="").writerow(words)
            return words if name == "pixel_range" else line.getvalue()
    if isinstance(value, bool):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, list | tuple) and name not in _IMAGES:
        named = [word for item in value if (word := _typed(item)) is not None]
        return named if len(named) == len(value) else None
    return _typed(value)
