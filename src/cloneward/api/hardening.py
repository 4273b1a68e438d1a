"""`harden`."""

from functools import partial
from pathlib import Path
from typing import Any

from cloneward.api.kwargs import Kwargs
from cloneward.defenses.hardened import Hardened
from cloneward.devices import choose_device
from cloneward.errors import LimitError
from cloneward.evaluation.checks import check_eval_set, check_expectation
from cloneward.evaluation.metrics.accuracy import EvalSet, evaluation_images
from cloneward.evaluation.metrics.utility import answer_test_images, measure_target
from cloneward.evaluation.result import TargetResult
from cloneward.files import check_destination
from cloneward.hardening.calibration import Calibration
from cloneward.hardening.fit import (
    DefenseData,
    check_fits,
    check_hardenable,
    create_defense,
    fit_defense,
)
from cloneward.hardening.keys import obtain_key
from cloneward.loading.formats.model_file import check_savable, save_model
from cloneward.loading.inputs import open_inputs
from cloneward.options.harden import HardenOptions
from cloneward.options.model import ModelOptions
from cloneward.progress import Progress, silent


class HardenedModel(Hardened):
    """A hardened model, with what `harden` learnt of it."""

    calibration: Calibration
    before: TargetResult
    """What honest users got from the bare model, on the test split."""
    after: TargetResult
    class_names: tuple[str, ...] | None
    notes: tuple[str, ...]


def harden(
    model: Any, data: Any, out: str | Path | None = None, *, progress: Progress = silent, **options: Any
) -> HardenedModel:
    """Fit a defense to `model`, as strong as `max_accuracy_drop` allows, and save it to `out` if given.

    `options` are the fields of HardenOptions and ModelOptions. If the limit cannot be met, LimitError
    says by how much and nothing is written.
    """
    given = Kwargs(options, HardenOptions, ModelOptions)
    settings = given[HardenOptions]
    defense, max_drop = create_defense(settings.defense), settings.max_accuracy_drop
    device = choose_device(settings.device)
    if out is not None:
        check_destination(Path(out), ".safetensors", inputs=[model, data, settings.key_file])
    inputs = open_inputs(model, data, given[ModelOptions], None, progress)
    bare = inputs.target
    check_hardenable(bare)
    check_fits(bare, defense)
    if out is not None:
        check_savable(bare, defense)
    validation = None if settings.validation is None else inputs.open_labelled(settings.validation, progress)
    owner_data = DefenseData.gather(inputs.data, validation, max_drop)
    images = evaluation_images(inputs.data.test, None, progress)
    probabilities = answer_test_images(bare.on(device), images, device, progress)
    eval_set = EvalSet(images, probabilities.argmax(1))
    check_expectation(eval_set, given[ModelOptions].expect_accuracy)

    task = f"Fitting {defense.name}"
    key = obtain_key(settings.key_file)
    fitted, calibration = fit_defense(
        bare,
        defense,
        owner_data,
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

    hardened = HardenedModel(bare, defense, fitted.guard)
    hardened.calibration, hardened.class_names = calibration, inputs.data.class_names or bare.class_names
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
        for label, target, title in (("none", bare, "shifted images"), (defense.name, fitted, defense.name))
    )
    warnings = [message for _, message in inputs.warnings] + [
        c.message for c in check_eval_set(eval_set, bare.classes)
    ]
    hardened.notes = tuple(dict.fromkeys([*inputs.data.notes, *inputs.notes, *owner_data.notes, *warnings]))
    return hardened
