"""Why the risk may be higher than a result shows.

A good clone is proof, and a poor one is only as good as the audit. The verdict, the advice, the dry run and
the exit status all read this one list.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from cloneward.errors import counted
from cloneward.evaluation.findings import KNOWLEDGE, REAL_IMAGES, Finding, Reading
from cloneward.evaluation.recommendation import recommend
from cloneward.evaluation.result import UNDEFENDED, TargetResult

NEAR_CHANCE = "target-near-chance"
MISREAD = ("class-order", "preprocessing-ambiguous", "multi-label")
"""The doubts under which `harden` refuses a model."""
DIVERGED = "the clone's training diverged"
POOL = "pool"
_MOST, _MOST_GENERATED = {POOL: 0.05}, 0.01
"""The shares of foreign images that a gate may pass without a word."""
_MEMORISED = 0.2
"""The share of its lead over guessing that a model may owe to having been trained on the test images."""


class Doubt(NamedTuple):
    """A doubt is one reason why the risk may be higher than a result shows."""

    id: str
    reason: str
    fix: str = ""
    """What to do about it. A doubt with a fix blocks a pass, unless it is `minor`."""
    minor: bool = False
    rerun: Mapping[str, None] | None = None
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
    Doubt(
        "backbones-missing",
        "The figures are too low: the audit lacks public backbones that a thief would use.",
        "Audit again where the missing backbones can be downloaded, or are in the Hugging Face cache.",
        rerun={},
    ),
    Doubt(
        "no-pretrained-thief",
        "The figures are too low: no clone starts from public weights, as a real thief's would.",
        "Audit again with the standard attacks and backbones, which is where a real thief starts.",
        rerun=dict.fromkeys(("attack", "backbone", "clone")),
    ),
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
    for finding in (finding for finding in found if finding.ratio is not None):
        settings, reference = finding.reading.settings, finding.reading.reference
        if finding.knowledge not in (settings.get("fail_for") or KNOWLEDGE):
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
            yield doubt._replace(fix=fix, rerun={"attack": None})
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
