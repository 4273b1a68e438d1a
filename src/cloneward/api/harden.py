"""`cloneward.harden`."""

from functools import partial
from pathlib import Path
from typing import Unpack

from cloneward.api.kwargs import Kwargs
from cloneward.api.messages import names_keywords
from cloneward.api.types import DataSource, HardenKwargs
from cloneward.defenses.hardened import Hardened
from cloneward.devices import choose_device
from cloneward.errors import LimitError
from cloneward.evaluation.checks import check_eval_set, check_expectation
from cloneward.evaluation.metrics.accuracy import EvalSet, evaluation_images
from cloneward.evaluation.metrics.utility import answer_test_images, measure_target
from cloneward.evaluation.result import TargetResult
from cloneward.files import check_destination
from cloneward.hardening.calibration import Calibration
from cloneward.hardening.fit import DefenseData, check_fits, check_hardenable, create_defense, fit_defense
from cloneward.hardening.keys import obtain_key
from cloneward.loading.formats.model_file import check_savable, save_model
from cloneward.loading.inputs import open_inputs
from cloneward.loading.load import ModelSource
from cloneward.options.harden import HardenOptions
from cloneward.options.model import ModelOptions
from cloneward.progress import Progress, silent


class HardenedModel(Hardened):
    """A hardened model, with what `harden` learnt of it."""

    calibration: Calibration
    before: TargetResult
    """What benign users got from the undefended model, on the test split."""
    after: TargetResult
    class_names: tuple[str, ...] | None
    notes: tuple[str, ...]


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
    settings = given[HardenOptions]
    defense, max_drop = create_defense(settings.defense), settings.max_accuracy_drop
    device = choose_device(settings.device)
    if out is not None:
        check_destination(Path(out), ".safetensors", inputs=[model, data, settings.key_file])
    inputs = open_inputs(model, data, given[ModelOptions], None, progress)
    undefended = inputs.target
    check_hardenable(undefended)
    check_fits(undefended, defense)
    if out is not None:
        check_savable(undefended, defense)
    validation = None if settings.validation is None else inputs.open_labelled(settings.validation, progress)
    defense_data = DefenseData.gather(inputs.data, validation, max_drop)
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
    )
    progress(task, 1)
    if not calibration.within_limit:
        raise LimitError(
            f"{defense.label} cannot act within --max-accuracy-drop {max_drop:g}: at strength "
            f"{calibration.strength:g} it loses {calibration.drop:.2f} points on the validation images. "
            "Nothing was written. Raise the limit, or choose another defense."
        )
    if out is not None:
        save_model(fitted, Path(out))

    hardened = HardenedModel(undefended, defense, fitted.guard)
    hardened.calibration, hardened.class_names = (
        calibration,
        inputs.data.class_names or undefended.class_names,
    )
    hardened.before, hardened.after = (
        measure_target(
            label,
            target,
            eval_set,
            probabilities,
            True,
            settings.device,
            partial(progress, f"Scoring {title}"),
        )
        for label, target, title in (
            ("none", undefended, "shifted images"),
            (defense.name, fitted, defense.name),
        )
    )
    warnings = [message for _, message in inputs.warnings] + [
        c.message for c in check_eval_set(eval_set, undefended.classes)
    ]
    hardened.notes = tuple(dict.fromkeys([*inputs.data.notes, *inputs.notes, *defense_data.notes, *warnings]))
    return hardened
