"""The tests that `harden` makes of each promise, on the owner's own model, before it writes a file."""

from dataclasses import dataclass, replace

import torch

from cloneward.data.images import Images
from cloneward.defenses.decoy.examples import generated
from cloneward.defenses.decoy.responses import telltale
from cloneward.defenses.hardened import Hardened
from cloneward.defenses.watermark import KEPT_SCORES, without_mark
from cloneward.devices import full_precision
from cloneward.errors import InputError, LimitError
from cloneward.evaluation.doubts import check_eval_set
from cloneward.evaluation.scores import EvalSet
from cloneward.hardening.calibration import Calibration, weaken
from cloneward.hardening.cost import CostMeter
from cloneward.loading.inputs import Inputs
from cloneward.options.commands import DEFAULT_PROBES
from cloneward.progress import ProgressCallback
from cloneward.randomness import generator
from cloneward.synthetic.styles import draw
from cloneward.targets.base import Target
from cloneward.verification.probes import Keyed, ProbeSources, choose_probes
from cloneward.verification.record import STRONG
from cloneward.verification.statistics import Replies, key_tests

_UNWRITTEN = "Nothing was written."
_MISREAD = ("preprocessing-ambiguous", "class-order")
_COMPARED, _SAME = 32, 0.1
_FOREIGN, _TELLING = 96, 0.55
_FEW_PROBES = 100
_TRIAL_CLIENTS = ("first", "second", "third", "fourth")


@dataclass(frozen=True)
class StatedCost:
    """The most that honest users lose on new images like the owner's, at 90% confidence."""

    points: float
    images: int
    """How many images vouch for that, or 0 if the defense cannot change a decision."""
    split: str
    rare_class: int | None = None
    rare_points: float = 0
    """The same for the recall of the rare class that loses most, which the overall figure could hide."""
    rare_images: int = 0


def check_preprocessing(inputs: Inputs) -> None:
    """Refuse to harden a model whose preprocessing or order of classes is a doubtful guess."""
    for name, message in inputs.warnings:
        if name in _MISREAD:
            raise InputError(f"{message} {_UNWRITTEN}")


def check_skill(eval_set: EvalSet, classes: int) -> None:
    """Refuse a model that guesses: every cost would be measured against answers that nobody gets."""
    for check in check_eval_set(eval_set, classes):
        if check.id == "target-near-chance" and eval_set.images.labels is not None:
            fix = "If the model is really that weak, say so with --expect-accuracy."
            raise InputError(f"{check.message} {fix} {_UNWRITTEN}")


def confirm_cost(
    hardened: Hardened,
    test: Images,
    calibration: Calibration,
    max_drop: float,
    unseen: int,
    progress: ProgressCallback,
) -> tuple[Calibration, StatedCost]:
    """Measure the cost on the test split, weaken a guard that passes the limit there, and state its cost.

    `unseen` is the number of validation images, or 0 if the model may have seen them. Their bound is stated
    unless the test split speaks against it.
    """
    flips, guard = hardened.watermark.flips if hardened.watermark else 0, without_mark(hardened.guard)
    unmarked = Hardened(hardened.original, hardened.defense, guard)  # the strength must not depend on a key
    strength = weaken(unmarked, test, max_drop - 100 * flips, unseen > 0, progress)
    meter, clients = CostMeter(hardened, test, progress), (None, *_TRIAL_CLIENTS) if flips else (None,)
    cost = max((meter(strength, client) for client in clients), key=lambda cost: cost.drop)
    rare = cost.of_worst_rare_class()
    if max(cost.least, rare.least / len(cost.classes.unique()) if rare else 0) > max_drop:
        raise LimitError(
            f"{hardened.defense.label} cannot act within --max-accuracy-drop {max_drop:g}: it loses "
            f"{cost.drop:.2f} points on the test split, and {cost.balanced_drop:.2f} if all classes count "
            f"alike. {_UNWRITTEN} Raise the limit, or choose another defense."
        )
    keeps_decisions = not hardened.threshold or hardened.defense is hardened.watermark
    if hardened.defense.keeps_top_class and keeps_decisions and not flips:
        return calibration, StatedCost(0, 0, "")
    of_the_rare = (int(rare.classes[0]), rare.bound, len(rare)) if rare else ()
    # The draw that ended a search may have been a lucky one, so it vouches only for the limit.
    least = max_drop if guard.noise_size and strength < calibration.strength else -100
    stated = StatedCost(max(cost.bound, least), len(cost), "test", *of_the_rare)
    # A veto is placed by the validation images, so they cannot vouch for it.
    can_vouch = unseen and not flips and not (hardened.decoy and hardened.decoy.gate.vetoes)
    if can_vouch and strength == calibration.strength and cost.drop <= calibration.bound:
        stated = StatedCost(calibration.bound, unseen, "validation", *of_the_rare)
    return replace(calibration, strength=strength), stated


def check_file(stored: Target, fitted: Hardened, model: Target, test: Images) -> Hardened:
    """Return the model that was read back from a file, unless it answers otherwise than in memory."""
    assert isinstance(stored, Hardened)
    images = test[:_COMPARED].floats()
    for name, ours, theirs in (("model", stored.original, model), ("defense", stored, fitted)):
        distances = (ours(images, generator("file")) - theirs(images, generator("file"))).abs().sum(1)
        # Half precision moves every answer a little, and may take one image across a gate.
        if distances.median() > _SAME:
            cause = f"The {name} answers differently once it is saved, by {distances.median():.2g} in l1."
            raise InputError(f"{cause} {_UNWRITTEN} Give the model as ONNX, in evaluation mode.")
    return stored


@torch.no_grad()
def check_decoys(hardened: Hardened, pool: Images | None) -> None:
    """Refuse decoys that a rule on the scores can tell from true answers, on new foreign images."""
    keyed = Keyed.of(hardened)
    if keyed is None or keyed.decoy is None or not hardened.gives_probabilities:
        return
    rng, guard = generator("acceptance"), keyed.decoy
    drawn = [draw(_FOREIGN, hardened.shape, rng), generated(_FOREIGN // 3, hardened.shape, rng)]
    replies = []
    for batch in (*Images(torch.cat(drawn)).batches(), *(pool[:_FOREIGN].batches() if pool else ())):
        images = batch.to(guard.strength.device)
        truth = keyed.model.answer(images)
        with full_precision:
            replies.append(torch.stack(guard.both_replies(truth.probabilities, *guard.read(images, truth))))
    distance, statistic = telltale(*torch.cat(replies, 1))
    if distance > _TELLING:
        raise LimitError(
            f"A thief could tell this model's decoys from its true answers by {statistic}, and discard them. "
            f"{_UNWRITTEN} Choose --defense decoy:mode=abstain, or harden the model without its last step."
        )


def check_mark(hardened: Hardened, sources: ProbeSources, progress: ProgressCallback) -> float | None:
    """Return the p-value that `verify` gives the model's own answers. Refuse a mark that it misses."""
    keyed = Keyed.of(hardened)
    if keyed is None or keyed.mark is None:
        return None
    labels_only = bool((hardened(sources.own[:_COMPARED].floats()).amax(1) == 1).all())
    for count in (_FEW_PROBES, DEFAULT_PROBES):
        probes = choose_probes(keyed, sources, count, labels_only, progress)
        replies = Replies.of(probes, hardened.answer_all(probes.images, generator("mark")).probabilities)
        p_value = next(test.p_value for test in key_tests(keyed, probes, replies) if test.of == "watermark")
        if p_value < STRONG:
            return p_value
    fix = "Raise --watermark-l1 or --watermark-flips" if keyed.mark.band is None else "State --threshold"
    raise LimitError(
        f"verify would not find the watermark even in an exact copy of this file (p = {p_value:.1g}). The "
        f"model has too little room to carry it, or {hardened.defense.name} hides it. {_UNWRITTEN} {fix}, or "
        "leave the mark out."
    )


def describe_limits(hardened: Hardened) -> list[str]:
    """Say what fitting did to the answers beyond what was asked, and where the stated cost holds."""
    notes, keyed, mark = [], Keyed.of(hardened), hardened.mark
    if keyed and keyed.decoy and keyed.decoy.is_coarse:
        notes.append(
            "The model's scores have a pattern that decoys cannot copy. So every answer gives only its top "
            "class and that class's probability to two decimals, and spreads the rest evenly."
        )
    if mark and mark.band is not None:
        notes.append(
            f"The mark keeps every decision at any threshold from {KEPT_SCORES[0]} to {KEPT_SCORES[1]}. "
            "State your callers' own with --threshold if it lies outside, or to get a stronger mark."
        )
    if hardened.threshold:
        notes.append(f"Decisions and their cost are counted at a threshold of {hardened.threshold:g}.")
    elif hardened.classes == 2 and not (hardened.defense is hardened.watermark and mark and mark.band):
        notes.append("The cost is counted at a threshold of 0.5. If your callers' differs, give --threshold.")
    if getattr(hardened.defense, "mode", None) == "count":
        notes.append("In mode=count every image gets its true answer, so the gate defends nothing.")
    return notes
