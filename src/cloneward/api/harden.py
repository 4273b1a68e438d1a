"""`cloneward.harden`."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Unpack

from cloneward.api.keywords import Kwargs, entry_point
from cloneward.api.types import DataSource, HardenKwargs
from cloneward.data.images import Images
from cloneward.data.load import open_data
from cloneward.decisions import decide
from cloneward.defenses.hardened import Hardened
from cloneward.defenses.meco import Meco
from cloneward.defenses.watermark import Watermark
from cloneward.devices import CPU, choose_device
from cloneward.errors import LimitError
from cloneward.evaluation import acceptance
from cloneward.evaluation.doubts import check_eval_set, check_expectation
from cloneward.evaluation.result import TargetResult
from cloneward.evaluation.scores import EvalSet, answer_test_images, evaluation_images, measure_target
from cloneward.hardening.calibration import Calibration
from cloneward.hardening.fit import (
    DefenseData,
    check_fits,
    check_hardenable,
    choose_watermark,
    create_defense,
    fit_defense,
    quickest_form,
    split_pool,
    with_feature_outputs,
)
from cloneward.hardening.keys import obtain_key
from cloneward.hardening.ties import solve_ties
from cloneward.loading.detect.probing import check_output_survives
from cloneward.loading.inputs import open_inputs
from cloneward.loading.load import ModelSource, load_model
from cloneward.options.commands import HardenOptions
from cloneward.options.model import ModelOptions
from cloneward.progress import ProgressCallback, silent, within
from cloneward.randomness import generator
from cloneward.storage.model_file import Header, check_savable, save_model
from cloneward.storage.output_file import open_output_file
from cloneward.targets.base import Target
from cloneward.targets.local import CachedTarget
from cloneward.verification.commitment import Commitment, draw_mark
from cloneward.verification.probes import Keyed, ProbeSources
from cloneward_runtime.outputs import Outputs
from cloneward_runtime.ties import TieBreaks


class HardenedModel(Hardened):
    """This is a hardened model, with what `harden` learnt of it."""

    calibration: Calibration
    cost: acceptance.StatedCost
    mark_p_value: float | None = None
    """What `verify` gives for an exact copy, with a few probes, if there is a watermark."""
    before: TargetResult
    """What honest users got from the undefended model, on the test split."""
    after: TargetResult
    class_names: tuple[str, ...] | None
    notes: tuple[str, ...]
    commitment: Commitment | None = None
    """The hash to publish, if it was written to a file and `verify` can test it."""


@entry_point
def harden(
    model: ModelSource,
    data: DataSource,
    out: str | Path | None = None,
    *,
    progress: ProgressCallback = silent,
    **options: Unpack[HardenKwargs],
) -> HardenedModel:
    """Fit a defense to `model`, as strong as `max_accuracy_drop` allows, and test what it promises.

    Args:
        model, data, progress: As for `audit`. The model cannot be a URL, and the data needs a training split.
        out: The .safetensors file to write.
        **options: The hardening, calibration and model options of docs/reference.md.

    Raises:
        LimitError: If the defense cannot keep within that limit, or fails a test. Nothing is written.
        InputError: If the data cannot decide how the model is to be read. The message names the option.

    Example:
        hardened = cloneward.harden("model.onnx", "photos/", "hardened.safetensors", defense="decoy")
    """
    given = Kwargs(options, HardenOptions, ModelOptions)
    sources = [model, data, *options.values()]
    with nullcontext() if out is None else open_output_file(Path(out), ".safetensors", sources) as output:
        steps = _Hardening(model, data, given, progress)
        steps.check_model(is_saved=output is not None)
        steps.open_images()
        steps.score_undefended()
        hardened = steps.fit()
        probes = steps.probe_sources(data) if Keyed.of(hardened) else None
        test = draw_mark(hardened, probes, steps.options.beacon) if probes and output else None
        measured = steps.confirm_cost(hardened)
        hardened.ties = steps.solve_ties(measured, hardened)
        tested = hardened if output is None else steps.save_draft(hardened, output.draft, test)
        hardened.ties = tested.ties
        if probes:
            hardened.mark_p_value = steps.check_keyed_answers(tested, probes)
        hardened.before, hardened.after = steps.score_defended(measured)
        if output is not None:
            hardened.commitment = Commitment.of(output.draft) if probes or hardened.ties else None
            steps.notes += output.publish()
    hardened.class_names = steps.inputs.data.class_names or steps.model.class_names
    hardened.notes = tuple(
        dict.fromkeys([*steps.notes, *acceptance.describe_limits(hardened), *steps.warnings])
    )
    return hardened


class _Hardening:
    """The steps of `harden`, in their order. Each keeps what the later ones need."""

    def __init__(
        self, model: ModelSource, data: DataSource, given: Kwargs, progress: ProgressCallback
    ) -> None:
        self.options, self.expected = given[HardenOptions], given[ModelOptions].expect_accuracy
        self.defense, self.watermark = choose_watermark(create_defense(self.options.defense), self.options)
        self.device, self.progress = choose_device(self.options.device), progress
        self.inputs = open_inputs(model, data, given[ModelOptions], None, progress)
        self.model = self.inputs.target
        self.defense = self.defense.suited_to(self.model)
        self.notes = [*self.inputs.data.all_notes, *self.inputs.notes]
        self.warnings = [message for _, message in self.inputs.warnings]

    def check_model(self, is_saved: bool) -> None:
        check_hardenable(self.model)
        acceptance.check_preprocessing(self.inputs)
        check_output_survives(self.model)
        for defense in filter(None, (self.defense, self.watermark)):
            check_fits(self.model, defense)
        if is_saved:
            check_savable(self.model, self.defense)

    def open_images(self) -> None:
        """Part of the pool is kept back, to test the defense."""
        validation = None
        if self.options.validation is not None:
            validation = self.inputs.open_labelled(self.options.validation, self.progress, self.notes)
        self.pool = self.inputs.open_pool(self.options.pool, self.progress, self.notes)
        self.tested_pool: Images | None
        fitted_pool, self.tested_pool = (None, None) if self.pool is None else split_pool(self.pool)
        if self.pool is not None and not self.defense.uses_pool:
            fitted_pool = None
            if not self.watermark and not isinstance(self.defense, Watermark):  # verify would probe with it
                self.notes.append(f"{self.defense.name} learns nothing from --pool.")
        self.data = DefenseData.gather(self.inputs.data, validation, fitted_pool)
        self.notes += self.data.notes

    def score_undefended(self) -> None:
        model, images = self.model, evaluation_images(self.inputs.data.test, None, self.progress)
        self.tapped = with_feature_outputs(model) if self.defense.reads_features or self.watermark else model
        # MeCo's head needs only passes, but new ones for each strength that is tried. A graph could show
        # features that the stored model lacks, so a model with none stays as it is.
        is_slow = isinstance(self.defense, Meco) and self.defense.reads_features and self.device == CPU
        self.asked = quickest_form(self.tapped) if is_slow and self.tapped.taps else self.tapped
        self.remembering = CachedTarget(self.asked.on(self.device))
        self.answers = answer_test_images(self.remembering, images, self.device, self.progress)
        self.test = EvalSet(images, decide(self.answers, model.threshold), model.threshold)
        check_expectation(self.test, self.expected)
        if self.expected is None:
            acceptance.check_skill(self.test, model.classes)
        self.warnings += [check.message for check in check_eval_set(self.test, model.classes)]

    def fit(self) -> HardenedModel:
        defense, options, limit = self.defense, self.options, self.options.max_accuracy_drop
        self.key, report = obtain_key(options.key_file), partial(self.progress, f"Fitting {defense.name}")
        given = self.asked, defense, self.data, limit, self.key, options.seed, options.device
        fitted, calibration = fit_defense(*given, report, self.watermark)
        report(1)
        if not calibration.within_limit:
            raise LimitError(
                f"{defense.label} cannot act within --max-accuracy-drop {limit:g}: at strength "
                f"{calibration.strength:g} it loses {calibration.drop:.2f} points on the validation images. "
                "Nothing was written. Raise the limit, or choose another defense."
            )
        hardened = HardenedModel(self.tapped, defense, fitted.guard)
        hardened.calibration = calibration
        return hardened

    def confirm_cost(self, hardened: HardenedModel) -> Hardened:
        """Return a copy that remembers its answers, so that the model sees each test image only once."""
        measured = Hardened(self.remembering, self.defense, hardened.guard).on(self.device)
        solved, unseen = hardened.calibration, 0 if self.data.held_back else len(self.data.validation)
        hardened.calibration, hardened.cost = acceptance.confirm_cost(
            measured, self.test.images, solved, self.options.max_accuracy_drop, unseen, self.progress
        )
        hardened.guard.strength.fill_(hardened.calibration.strength)
        if hardened.calibration.strength < solved.strength:
            self.notes.append(
                f"The strength was lowered from {solved.strength:.3g}, since the test split did not "
                "vouch for the limit there."
            )
        return measured

    def solve_ties(self, measured: Hardened, hardened: HardenedModel) -> TieBreaks | None:
        images, rng, limit = self.test.images, generator("clean"), self.options.max_accuracy_drop
        outputs = Outputs.joined([measured.answer(batch, rng).outputs() for batch in images.batches()])
        # A random guard's strength was chosen by its drop, which therefore looks too small.
        drop = hardened.cost.points if hardened.guard.noise_size else hardened.calibration.drop
        ties = solve_ties(outputs, images, measured.threshold, self.key, limit, drop)
        return ties and replace(ties, release=hardened.digest())  # until it has a file

    def probe_sources(self, source: DataSource) -> ProbeSources:
        # Without labelled training images, detection takes some test images. verify reads them all.
        data = self.inputs.data
        is_whole = data.train is not None and data.train.labels is not None
        return ProbeSources.gather(data if is_whole else open_data(source, self.model.resizing), self.pool)

    def save_draft(self, hardened: Hardened, path: Path, test: Header | None) -> Hardened:
        """Return the model as it is read back."""
        save_model(hardened, path, test=test)
        return acceptance.check_file(load_model(path), hardened, self.model, self.test.images)

    def check_keyed_answers(self, tested: Hardened, probes: ProbeSources) -> float | None:
        acceptance.check_decoys(tested.on(self.device), self.tested_pool)
        asked = Hardened(tested.original.on(self.device), tested.defense, tested.guard)  # as verify has it
        return acceptance.check_mark(asked, probes, self.progress)

    def score_defended(self, measured: Hardened) -> tuple[TargetResult, TargetResult]:
        def score(label: str, target: Target, start: float, end: float) -> TargetResult:
            report = partial(within(self.progress, start, end), f"Scoring {self.defense.name}")
            alike = self.test, self.answers, True, self.options.device
            return measure_target(label, target, *alike, report, self.tested_pool)

        return score("none", measured.original, 0, 0.5), score(self.defense.name, measured, 0.5, 1)
