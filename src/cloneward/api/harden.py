"""`cloneward.harden`."""

from functools import partial
from pathlib import Path
from typing import Unpack

from cloneward.api.kwargs import Kwargs
from cloneward.api.messages import names_keywords
from cloneward.api.types import DataSource, HardenKwargs
from cloneward.defenses.hardened import Hardened
from cloneward.defenses.watermark.defense import Watermark
from cloneward.devices import choose_device
from cloneward.errors import LimitError
from cloneward.evaluation.checks import check_eval_set, check_expectation
from cloneward.evaluation.metrics.accuracy import EvalSet, evaluation_images
from cloneward.evaluation.metrics.utility import answer_test_images, measure_before_and_after
from cloneward.evaluation.result import TargetResult
from cloneward.execution.output_file import OutputFile, command_digest, open_output_file
from cloneward.hardening.calibration import Calibration
from cloneward.hardening.fit import (
    DefenseData,
    check_fits,
    check_hardenable,
    choose_watermark,
    create_defense,
    fit_defense,
    split_pool,
)
from cloneward.hardening.keys import obtain_key
from cloneward.loading.detect.quirks import check_output_survives
from cloneward.loading.formats.model_file import check_savable, save_model
from cloneward.loading.inputs import open_inputs
from cloneward.loading.load import ModelSource
from cloneward.options.harden import HardenOptions
from cloneward.options.model import ModelOptions
from cloneward.progress import Progress, silent
from cloneward.verification.commitment import Commitment, describe_test
from cloneward.verification.keyed import Keyed
from cloneward.verification.probes import ProbeSources


class HardenedModel(Hardened):
    """A hardened model, with what `harden` learnt of it."""

    calibration: Calibration
    before: TargetResult
    """What benign users got from the undefended model, on the test split."""
    after: TargetResult
    class_names: tuple[str, ...] | None
    notes: tuple[str, ...]
    commitment: Commitment | None = None
    """The hash to publish, if it was written to a file and `verify` can test it."""


@names_keywords
def harden(
    model: ModelSource,
    data: DataSource,
    out: str | Path | None = None,
    *,
    progress: Progress = silent,
    **options: Unpack[HardenKwargs],
) -> HardenedModel:
    """Fit a defense to `model`, as strong as `max_accuracy_drop` allows.

    Args:
        model, data, progress: As for `audit`. The model cannot be a URL, and the data needs a training split.
        out: The .safetensors file to write.
        **options: The hardening, calibration and model options of docs/reference.md.

    Raises:
        LimitError: If the defense cannot keep within `max_accuracy_drop`. Nothing is written.

    Example:
        hardened = cloneward.harden("model.onnx", "photos/", "hardened.safetensors", defense="decoy")
    """
    given = Kwargs(options, HardenOptions, ModelOptions)
    if out is None:
        return _harden(model, data, None, given, progress)
    with open_output_file(Path(out), ".safetensors", [model, data, *options.values()]) as output:
        return _harden(model, data, output, given, progress)


def _harden(
    model: ModelSource, data: DataSource, output: OutputFile | None, given: Kwargs, progress: Progress
) -> HardenedModel:
    settings = given[HardenOptions]
    defense, watermark = choose_watermark(create_defense(settings.defense), settings)
    max_drop = settings.max_accuracy_drop
    device = choose_device(settings.device)
    inputs = open_inputs(model, data, given[ModelOptions], None, progress)
    undefended = inputs.target
    check_hardenable(undefended)
    check_output_survives(undefended)
    for each in filter(None, (defense, watermark)):
        check_fits(undefended, each)
    if output is not None:
        check_savable(undefended, defense)
    notes = [*inputs.data.all_notes, *inputs.notes]
    validation = (
        None if settings.validation is None else inputs.open_labelled(settings.validation, progress, notes)
    )
    pool = inputs.open_pool(settings.pool, progress, notes)
    fitted_pool, tested_pool = (None, None) if pool is None else split_pool(pool)
    if pool is not None and not defense.uses_pool:
        fitted_pool = None
        if not (watermark or isinstance(defense, Watermark)):  # the commitment names it, for verify
            notes.append(f"{defense.name} learns nothing from --pool.")
    defense_data = DefenseData.gather(inputs.data, validation, max_drop, fitted_pool)
    images = evaluation_images(inputs.data.test, None, progress)
    probabilities = answer_test_images(undefended.on(device), images, device, progress)
    eval_set = EvalSet(images, probabilities.argmax(1))
    check_expectation(eval_set, given[ModelOptions].expect_accuracy)

    task = f"Fitting {defense.name}"
    key = obtain_key(settings.key_file)
    fitted, calibration = fit_defense(
        undefended,
        defense,
        defense_data,
        max_drop,
        key,
        settings.seed,
        settings.device,
        lambda done: progress(task, done),
        watermark,
    )
    progress(task, 1)
    if not calibration.within_limit:
        raise LimitError(
            f"{defense.label} cannot act within --max-accuracy-drop {max_drop:g}: at strength "
            f"{calibration.strength:g} it loses {calibration.drop:.2f} points on the validation images. "
            "Nothing was written. Raise the limit, or choose another defense."
        )
    notes += defense_data.notes
    commitment = None
    if output is not None:
        images_used = [
            part.fingerprint() for part in (defense_data.train, defense_data.validation, fitted_pool) if part
        ]
        stated = [defense.label, max_drop, settings.seed, key if settings.key_file else None]
        test = describe_test(ProbeSources.gather(inputs.data, pool)) if Keyed.of(fitted) else None
        stated += [watermark.label, test] if watermark else []
        command = command_digest("harden", undefended.digest(), images_used, stated)
        save_model(fitted, output.draft, command=command, test=test)
        commitment = Commitment.of(output.draft) if test else None
        # A commitment names every byte of a file, so the same command does not make another as good.
        notes += output.publish(None if test else command)

    hardened = HardenedModel(fitted.original, defense, fitted.guard)
    hardened.calibration, hardened.class_names = (
        calibration,
        inputs.data.class_names or undefended.class_names,
    )
    hardened.commitment = commitment
    scoring = partial(progress, f"Scoring {defense.name}")
    hardened.before, hardened.after = measure_before_and_after(
        fitted, eval_set, probabilities, tested_pool, settings.device, scoring
    )
    warnings = [message for _, message in inputs.warnings] + [
        c.message for c in check_eval_set(eval_set, undefended.classes)
    ]
    hardened.notes = tuple(dict.fromkeys([*notes, *warnings]))
    return hardened
