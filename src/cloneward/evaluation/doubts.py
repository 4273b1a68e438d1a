"""Why the risk may be higher than a result shows.

A good clone is proof, and a poor one is only as good as the audit. The verdict, the advice, the dry run and
the exit status all read this one list. A doubt that is found while the audit runs is stored as a check, and
docs/report.md explains each by its id.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from cloneward.errors import InputError, counted, listed
from cloneward.evaluation.findings import KNOWLEDGE, REAL_IMAGES, Finding, Reading
from cloneward.evaluation.recommendation import recommend
from cloneward.evaluation.result import UNDEFENDED, Check, Rate, RunResult, TargetResult, effective_images

if TYPE_CHECKING:  # reading a result must not import torch
    from cloneward.evaluation.scores import EvalSet

NEAR_CHANCE = "target-near-chance"
MISREAD = ("class-order", "preprocessing-ambiguous", "multi-label")
"""The doubts under which `harden` refuses a model."""
DIVERGED = "the clone's training diverged"
POOL = "pool"
_MOST, _MOST_GENERATED = {POOL: 0.05}, 0.01
"""The shares of foreign images that a gate may pass without a word."""
_MEMORISED = 0.2
"""The share of its lead over guessing that a model may owe to having been trained on the test images."""
_ENOUGH_IMAGES = 500
_RISE = 0.03
"""A curve is still rising if its fidelity gained this much in about the last 40% of the queries."""
_EXPECTATION_SLACK = 0.02
_CAUSES = (
    "the size (--input-shape), the crop (--resize and --crop, or --squash), "
    "the scaling (--pixel-range, --mean, --std), --layout"
)


class Doubt(NamedTuple):
    """A doubt is one reason why the risk may be higher than a result shows."""

    id: str
    reason: str
    fix: str = ""
    """What to do about it. A doubt with a fix blocks a pass, unless it is `minor`."""
    minor: bool = False
    rerun: tuple[str, ...] | None = None
    """If the fix is to audit again, the options to leave out."""
    defense: str | None = None
    """In a comparison, the one defense that it concerns."""

    @property
    def blocks_a_pass(self) -> bool:
        return bool(self.fix) and not self.minor


_STATE_IT = (
    "State the order of the classes (--class-order) and the preprocessing that your model was trained with "
    "(--resize, --crop, --pixel-range, --mean, --std), and audit it again."
)
_EVAL_MODE = "Put your model in evaluation mode before you export or wrap it, and audit it again."
_REPEAT = "Fix the cause that the checks give, and repeat the same command."
_STRONGER = "Raise --budget, or choose another --attack."
_MORE_IMAGES = "Audit again with more test images, above all of the rarest class."
_OTHER_POOL = "Audit again with a --pool of other images than any defense learnt from."
_FETCH = "Audit again where the missing backbones can be downloaded, or are in the Hugging Face cache."
_FROM_SCRATCH = "The figures are too low: no clone starts from public weights, as a real thief's would."
_STANDARD = "Audit again with the standard attacks and backbones, which is where a real thief starts."
_HOLD_OUT = "Audit again with test images that were held out from training."

_OF_CHECKS = (
    Doubt(NEAR_CHANCE, "Your model scores near chance. If it is misread, no figure here holds.", _STATE_IT),
    Doubt("class-order", "The data's classes seem to be in another order than your model's.", _STATE_IT),
    Doubt("preprocessing-ambiguous", "Your model may be fed wrongly.", _STATE_IT),
    Doubt("answers-depend-on-batch", "Your model's answer to an image depends on its batch.", _EVAL_MODE),
    Doubt("answers-at-random", "Your model answers one image in several ways.", _EVAL_MODE),
    Doubt("multi-label", "Only the top class of a multi-label model was scored.", "State --output-kind."),
    Doubt("output-scale-unknown", "The scale of your model's logits is unknown.", "Dequantise its output."),
    Doubt("answers-not-rechecked", "The endpoint may have changed unnoticed.", "Raise --max-queries."),
    Doubt("backbones-missing", "The figures are too low: public backbones are missing.", _FETCH, rerun=()),
    Doubt("no-pretrained-thief", _FROM_SCRATCH, _STANDARD, rerun=("attack", "backbone", "clone")),
    Doubt("defense-saw-pool", "The figures are too low: the defense learnt the thief's pool.", _OTHER_POOL),
    Doubt("run-failed", "A run failed.", _REPEAT),
    Doubt("measure-failed", "A measure that follows an attack failed.", _REPEAT),
    Doubt("answers-dropped", "A clone had to forget answers that it paid for.", "Lower --budget."),
    Doubt("base-not-found", "Your model's base is unknown, and a thief who has it may do better."),
    Doubt("defense-only-counts", "With mode=count the gate only counts, so nothing is defended."),
    Doubt("attack-collapsed", "An attack collapsed, so its low score shows nothing."),
    Doubt("classes-never-seen", "A thief got no answer that named one of the classes."),
    Doubt("curve-still-rising", "A clone was still improving when the budget ran out."),
    Doubt("train-test-overlap", "Some test images are copies of training images."),
    Doubt("few-evaluation-images", "The test images are few, so the scores are rough."),
    Doubt("classes-not-evaluated", "Some classes have no test image."),
)
OF_CHECKS = {doubt.id: doubt for doubt in _OF_CHECKS}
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


class Limit(NamedTuple):
    """A limit is the score that --fail-above or --fail-gain allows a thief, beside the best that it got."""

    option: str
    finding: Finding
    reached: float
    allowed: float

    @property
    def excess(self) -> float:
        return round(self.reached - self.allowed, 9)


def limits(found: Iterable[Finding]) -> Iterator[Limit]:
    """List the limits that cover these thieves. They are held against the best single clone, not a mean."""
    for finding in found:
        settings, reference = finding.reading.settings, finding.reading.reference
        if finding.ratio is None or finding.knowledge not in (settings.get("fail_for") or KNOWLEDGE):
            continue
        best = max(score for group in finding.groups for score in group.scores)
        if (share := settings.get("fail_above")) is not None:
            # A thief whom the answers mislead would keep the clone that its own images gave.
            alone = max(score for group in finding.groups for score in group.no_query_scores)
            yield Limit("fail_above", finding, max(best, alone), share * reference)
        if (points := settings.get("fail_gain")) is not None:
            yield Limit("fail_gain", finding, best, finding.no_query + points / 100)


def doubts(reading: Reading) -> list[Doubt]:
    """List every doubt about a result, or the plan of a dry run. Those that block a pass come first."""
    result, found = reading.result, list[Doubt]()
    if failed := sum(run.status == "failed" for run in result.runs):
        found.append(Doubt("run-failed", f"{failed} of {counted(len(result.runs), 'run')} failed.", _REPEAT))
    if not result.is_plan:
        found += [*_of_the_model(reading), *_of_the_defenses(reading)]
        if not result.runs:
            found.append(Doubt("no-attack", "No attack ran.", _STRONGER))
    for defense in reading.attacked:
        own = list(dict.fromkeys(_of_the_attacks(reading, defense)))
        if defense != UNDEFENDED and reading.is_comparison:
            own = [d._replace(reason=f"Against {defense}: {d.reason}", defense=defense) for d in own]
        found += own
    # What the figures show takes the place of its check. A check that this version lacks blocks a pass.
    shown = {doubt.id for doubt in found}
    checks = {check.id: check.message for check in result.checks if check.id not in shown}
    found += [OF_CHECKS.get(name, Doubt(name, message, _REPEAT)) for name, message in checks.items()]
    return sorted([*found, *_of_the_thieves(reading)], key=lambda doubt: not doubt.blocks_a_pass)


def leaking_source(target: TargetResult) -> tuple[str, float] | None:
    """Return the source of foreign images that passes a gate most often, and its share, if too often."""
    shares = [(name, rate.share) for name, rate in target.foreign_passed.items()]
    leaks = [(name, share) for name, share in shares if share > _MOST.get(name, _MOST_GENERATED)]
    return max(leaks, key=lambda leak: leak[1], default=None)


def source_name(name: str) -> str:
    """Name a source of foreign images in words."""
    return "the pool's held-back images" if name == POOL else f"generated {name}"


def _of_the_thieves(reading: Reading) -> Iterator[Doubt]:
    photos, tried, given = reading.result.model.takes_photos, reading.tried, reading.typed.options
    for kind in (kind for kind in KNOWLEDGE if kind not in tried):
        # A thief may be left out by the owner's choice, but not for want of images.
        reason = f"The audit leaves out the thief with {reading.knows[kind]}."
        doubt = Doubt("thief-not-tried", reason, minor="attack" in given)
        if kind == "few-images" and not (reading.data.training_images or "known_images" in given):
            fix = "Give data with a training split, or --known-images 0 to do without."
            yield doubt._replace(fix=fix, minor=doubt.minor or "field-images" in tried)
        elif kind != "similar-data":
            yield doubt
        elif kind in reading.lost and "pool" not in given:
            # Otherwise giving the pool to the defense would pass for stopping its thief.
            is_covered = kind in (reading.settings.get("fail_for") or KNOWLEDGE)
            yield doubt._replace(fix=_OTHER_POOL, minor=not is_covered)
        elif photos and "pool" in given:
            fix = "Audit again with the standard attacks, since none of these used your pool."
            yield doubt._replace(fix=fix, rerun=("attack",))
        elif photos:
            fix = (
                "Audit again with --pool and a folder of a few thousand unrelated photos"
                f"{', and without --attack' if 'attack' in given else ''}, since any thief can find those, "
                "and they usually teach a clone more than generated images do."
            )
            yield doubt._replace(fix=fix, minor=doubt.minor or not tried.isdisjoint(REAL_IMAGES))


def _of_the_model(reading: Reading) -> Iterator[Doubt]:
    if reading.lead <= 0:
        yield OF_CHECKS[NEAR_CHANCE]
        return
    if (base := reading.result.base) and not base.name:
        yield OF_CHECKS["base-not-found"]
    if 4 * reading.error(reading.reference) > reading.lead:
        reason = "The test images are too few: sampling error is large beside the model's lead over guessing."
        yield Doubt("few-evaluation-images", reason, _MORE_IMAGES)
    if 4 * reading.data.copied_share > reading.lead:
        reason = f"{reading.data.copied_share:.0%} of the test images are copies of training images."
        yield Doubt("train-test-overlap", reason, _HOLD_OUT)


def _of_the_defenses(reading: Reading) -> Iterator[Doubt]:
    for target in reading.result.targets:
        if leak := leaking_source(target):
            reason = f"The gate of {target.defense} passes {leak[1]:.1%} of {source_name(leak[0])}."
            yield Doubt("gate-leaks", f"{reason} A thief who sends such images may do better.")
    if (advice := recommend(reading)) and (name := advice.defense):
        tried = reading.against(name, real_images=False)
        if not any(group.first.defense_aware or group.first.treatment != "none" for group in tried):
            yield Doubt("no-adaptive-thief", f"No thief in this comparison adapted to {name}.")
        if all(group.spread is None for group in tried):
            yield Doubt("one-seed", f"The choice of {name} rests on one seed. Add --repeats 3 for more.")


def _of_the_attacks(reading: Reading, defense: str) -> Iterator[Doubt]:
    found = [finding for finding in reading.findings if finding.defense == defense]
    for run in reading.result.runs:
        if run.defense == defense and run.reason == DIVERGED:
            yield Doubt("attack-collapsed", f"The training of a clone of {run.attack} diverged.", _STRONGER)
    for finding in found:
        working = [run for group in finding.groups for run in group.runs if run.status == "ok"]
        attacks = f"{'label-only ' if finding.answers == 'label' else ''}attack with {finding.thief}"
        if not working:
            yield Doubt("attack-collapsed", f"No {attacks} worked.", _STRONGER)
        elif all(run.queries < run.budget / 2 for run in working):
            yield Doubt("budget-unspent", f"Each {attacks} left most of its budget unspent.", _STRONGER)
    halfway = reading.guessing + reading.lead / 2
    if any(each.defense == defense and reading.score(each) < halfway for each in reading.result.targets[1:]):
        reason = f"Behind {defense}, the model itself has lost most of its lead over guessing."
        yield Doubt("defense-ruins-model", reason, "Harden it with a lower --max-accuracy-drop.")
    if defense != UNDEFENDED or not reading.is_comparison:
        for limit in (limit for limit in limits(found) if limit.excess <= 0):
            yield from _of_the_limit(limit)


def _of_the_limit(limit: Limit) -> Iterator[Doubt]:
    """What could carry a clone that is under its limit across it."""
    reading, best, allowed = limit.finding.reading, limit.reached, limit.allowed
    if min(best + reading.error(best), 1) > allowed:
        yield Doubt("near-the-limit", "The best clone is within sampling error of the limit.", _MORE_IMAGES)
    # At worst the clone gets no copy right, and whatever it is measured against gets them all.
    if (copied := reading.data.copied_share) and min(best, 1 - copied) >= allowed - copied:
        reason = "Without the test images that are copies of training images, a clone may pass the limit."
        yield Doubt("train-test-overlap", reason, _HOLD_OUT)
    flattered = limit.option == "fail_above" and not reading.data.held_out
    if flattered and best > allowed * (1 - _MEMORISED * reading.lead / reading.reference):
        reason = "The data has no test split, and on images new to your model a clone may pass the limit."
        yield Doubt("no-test-split", reason, "Give a test split, or --expect-accuracy.")
    for run in (run for group in limit.finding.groups for run in group.runs):
        if any(reading.score(point) > allowed for point in run.curve):
            reason = f"A clone of {run.attack} was above the limit on the way, where a thief could stop."
            yield Doubt("clone-got-worse", reason, "Take the limit as crossed, or audit with less --budget.")


def raised(kind: str, **facts: object) -> Check:
    """Return the check with this id, with the facts of the case in its message."""
    return Check(id=kind, message=_MESSAGES[kind].format(**facts))


def check_expectation(eval_set: "EvalSet", expected: float | None) -> None:
    """Stop an audit before its first attack if the model is plainly not being read right."""
    if expected is None:
        return
    if eval_set.images.labels is None:
        raise InputError("--expect-accuracy needs labelled images. Give labels, or leave it out.")
    right = Rate.of(int((eval_set.target_labels == eval_set.classes).sum()), len(eval_set.images))
    if abs(expected - right.share) > _EXPECTATION_SLACK and not right.low <= expected <= right.high:
        symptom = f"The model scores {right.share:.1%} here, not the {expected:.1%} of --expect-accuracy."
        raise InputError(f"{symptom} Check {_CAUSES}, and the order of the classes.")


def check_eval_set(eval_set: "EvalSet", classes: int) -> Iterator[Check]:
    """Check that the model works on the evaluation images, and that those are enough."""
    answers, labels = eval_set.target_labels, eval_set.images.labels
    sizes = eval_set.classes.unique(return_counts=True)[1].tolist()
    causes = f"{_CAUSES}, the decision --threshold" if classes == 2 else _CAUSES
    if labels is not None:
        accuracy = eval_set.agreement(answers, labels)
        chance = 1 / len(sizes) if eval_set.balanced else max(sizes) / len(labels)
        # A model fed wrongly often keeps a little skill, so "near" reaches well above chance itself.
        if accuracy <= chance + min(0.2 * (1 - chance), 0.02 + 2 * chance):
            measure = " with each class counted equally" if eval_set.balanced else ""
            symptom = f"scores {accuracy:.1%}{measure}, where guessing scores {chance:.1%}"
            yield raised("target-near-chance", symptom=symptom, causes=causes)
    elif max(sizes) > 0.95 * len(answers) and len(sizes) < classes:  # a detector does name its rare classes
        yield raised("target-near-chance", symptom="gives nearly every image the same class", causes=causes)
    yield from check_images([] if labels is None else sizes, len(answers), classes)


def check_images(class_sizes: list[int], count: int, classes: int) -> Iterator[Check]:
    """Check that `count` evaluation images are enough. Without labels, they have no class sizes."""
    sizes = [size for size in class_sizes if size]
    if 0 < len(sizes) < classes:
        yield raised("classes-not-evaluated", absent=classes - len(sizes), classes=classes)
    images, more = f"{count:,} test images", f"{_ENOUGH_IMAGES} or more"
    if (worth := effective_images(sizes, count)) < count:
        images += f", {min(sizes):,} of them in the rarest class,"
        more = "more, above all of that class"
    if worth < _ENOUGH_IMAGES:
        yield raised("few-evaluation-images", images=images, error=98 / math.sqrt(worth), more=more)


def check_runs(runs: Sequence[RunResult], names: Sequence[str], balanced: bool = False) -> Iterator[Check]:
    """Check that the runs finished, worked, and got all that the answers of the named classes could teach."""
    fidelity = attrgetter("balanced_fidelity" if balanced else "fidelity")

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
