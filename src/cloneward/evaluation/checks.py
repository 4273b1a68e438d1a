"""Reasons to distrust a result that the audit finds as it runs. docs/report.md explains each by its id."""

import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from cloneward.errors import InputError, listed
from cloneward.evaluation.metrics.accuracy import EvalSet, commonest_share
from cloneward.evaluation.result import Check, Point, Rate, RunResult, effective_images, is_uneven

_ENOUGH_IMAGES = 500
_RISE = 0.03
"""A curve is still rising if its fidelity gained this much in about the last 40% of the queries."""
_EXPECTATION_SLACK = 0.02
_CAUSES = (
    "the size (--input-shape), the crop (--resize and --crop, or --squash), "
    "the scaling (--pixel-range, --mean, --std), --layout"
)
_MESSAGES = {
    "target-near-chance": "The model {symptom}, which makes any clone look harmless. It is probably being "
    "fed or read wrongly. Check {causes}, and the order of the classes.",
    "classes-not-evaluated": "The evaluation images lack {absent} of the model's {classes} classes, so the "
    "scores say nothing about those. Give a test set that has them all.",
    "few-evaluation-images": "With {images} a score can be off by {error:.0f} points. Give {more}.",
    "train-test-overlap": "The training split has copies of {copies:,} of the {images:,} test images. The "
    "model, and a thief with real images, may have learnt them by heart, so scores can be too high. Give "
    "test images that were held out.",
    "answers-not-rechecked": "--max-queries left no room to ask known images again, so a change of the "
    "endpoint's answers would have gone unnoticed. Raise it to the total that --dry-run shows without it.",
    "no-pretrained-thief": "Every clone is trained from scratch. A thief of a photo model starts from public "
    "weights and needs far fewer queries, so the figures are too low. Leave out --attack, --clone and "
    "--backbone none, or name a --backbone.",
    "backbones-missing": "The audit ran without the public backbone {name}, which a thief would have, so its "
    "figures are too low. {error}",
    "base-not-found": "The model names {name} as its base, and Hugging Face offers no such model. If its "
    "base is public, the figures are too low: give it with --backbone.",
    "defense-only-counts": "{label} counts the images that it would reject, and gives them true answers. It "
    "stops no thief. Harden the model again without that mode.",
    "defense-saw-pool": "{label} was fitted on images of this --pool, so it rejects them more surely than a "
    "real thief's, and the figures are too low. Audit with other images than it learnt from.",
    "run-failed": "Runs of {attacks} failed, so the risk may be higher. The first said: {run.reason}",
    "attack-collapsed": "Runs of {attacks} collapsed: {run.reason}. Their low scores are inconclusive, and "
    "no evidence that the model is hard to clone.",
    "measure-failed": "The clones of {attacks} and their scores are kept, but {run.unmeasured}",
    "answers-dropped": "Runs of {attacks} ran out of room for answers, and dropped the oldest: up to "
    "{run.dropped_answers:,} of {run.queries:,}. A thief who keeps them all may do better.",
    "classes-never-seen": "No answer to {run.attack} named {unseen}. A thief who finds such images would do "
    "better. Raise --budget, or give a --pool.",
    "curve-still-rising": "The clone of {attacks} was still improving when the budget ran out. A thief with "
    "more queries would do better. Raise --budget to see how much.",
}


def raised(kind: str, **facts: object) -> Check:
    """Return the check with this id, with the facts of the case in its message."""
    return Check(id=kind, message=_MESSAGES[kind].format(**facts))


def check_expectation(eval_set: EvalSet, expected: float | None) -> None:
    """Stop an audit before its first attack if the model is plainly not being read right."""
    if expected is None:
        return
    if eval_set.images.labels is None:
        raise InputError("--expect-accuracy needs labelled images. Give labels, or leave it out.")
    right = Rate.of(int((eval_set.target_labels == eval_set.classes).sum()), len(eval_set.images))
    if abs(expected - right.share) > _EXPECTATION_SLACK and not right.low <= expected <= right.high:
        raise InputError(
            f"The model scores {right.share:.1%} here, not the {expected:.1%} of --expect-accuracy. "
            f"Check {_CAUSES}, and the order of the classes."
        )


def check_eval_set(eval_set: EvalSet, classes: int) -> Iterator[Check]:
    """Check that the model works on the evaluation images, and that those are enough."""
    answers, labels, named = eval_set.target_labels, eval_set.images.labels, len(eval_set.classes.unique())
    causes = f"{_CAUSES}, the decision --threshold" if classes == 2 else _CAUSES
    if labels is not None:
        accuracy = eval_set.agreement(answers, labels)
        chance = 1 / named if eval_set.balanced else commonest_share(labels)
        # A model fed wrongly often keeps a little skill, so "near" reaches well above chance itself.
        if accuracy <= chance + min(0.2 * (1 - chance), 0.02 + 2 * chance):
            measure = " with each class counted equally" if eval_set.balanced else ""
            symptom = f"scores {accuracy:.1%}{measure}, where guessing scores {chance:.1%}"
            yield raised("target-near-chance", symptom=symptom, causes=causes)
    elif commonest_share(answers) > 0.95 and named < classes:  # a detector does name its rare classes
        yield raised("target-near-chance", symptom="gives nearly every image the same class", causes=causes)
    yield from check_images(labels, len(answers), classes)


def check_images(labels: Tensor | None, count: int, classes: int) -> Iterator[Check]:
    """Check that `count` evaluation images with these labels are enough."""
    sizes = [] if labels is None else labels.unique(return_counts=True)[1].tolist()
    if 0 < len(sizes) < classes:
        yield raised("classes-not-evaluated", absent=classes - len(sizes), classes=classes)
    images, worth, more = f"{count:,} test images", count, f"{_ENOUGH_IMAGES} or more"
    if is_uneven(sizes):
        images += f", {min(sizes):,} of them in the rarest class,"
        worth, more = effective_images(sizes), "more, above all of that class"
    if worth < _ENOUGH_IMAGES:
        yield raised("few-evaluation-images", images=images, error=98 / math.sqrt(worth), more=more)


def check_runs(runs: Sequence[RunResult], names: Sequence[str], balanced: bool = False) -> Iterator[Check]:
    """Check that the runs finished, worked, and got all that the answers of the named classes could teach."""

    def fidelity(scored: RunResult | Point) -> float:
        return (scored.balanced_fidelity if balanced else scored.fidelity) or 0.0

    def is_rising(run: RunResult) -> bool:
        earlier = [point for point in run.curve if point.queries <= 0.6 * run.queries]
        return bool(earlier) and fidelity(run.curve[-1]) - fidelity(earlier[-1]) > _RISE

    # A weaker attack's shortcomings change no finding.
    ranked = sorted((run for run in runs if run.status == "ok"), key=fidelity)
    strongest = {(run.defense, run.knowledge, run.answers): run for run in ranked}.values()
    forgetful = sorted(runs, key=lambda run: -run.dropped_answers)
    affected = {
        "run-failed": [run for run in runs if run.status == "failed"],
        "attack-collapsed": [run for run in runs if run.status == "inconclusive"],
        "measure-failed": [run for run in runs if run.unmeasured],
        "answers-dropped": [run for run in forgetful if run.dropped_answers],
        "classes-never-seen": [run for run in strongest if 0 in run.answered_classes],
        "curve-still-rising": [run for run in strongest if is_rising(run)],
    }
    for kind, found in affected.items():
        if found:
            attacks = ", ".join(dict.fromkeys(run.attack for run in found))
            unseen = listed(names[at] for at, count in enumerate(found[0].answered_classes) if not count)
            yield raised(kind, attacks=attacks, run=found[0], unseen=unseen)
