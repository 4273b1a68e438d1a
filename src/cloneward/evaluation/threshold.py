"""The verdict that a pipeline acts on. A good clone is proof, and a poor one only as good as the audit."""

from collections.abc import Iterator

from cloneward.errors import IncompleteError, LimitError
from cloneward.evaluation.findings import (
    UNDERSTATING,
    findings,
    is_blurred,
    is_near_chance,
    lacks_pretrained_thief,
    worst_ratio,
)
from cloneward.evaluation.result import DIVERGED, Result
from cloneward.evaluation.seed_groups import (
    UNDEFENDED,
    guessing_score,
    is_comparison,
    sampling_error,
    score_of,
)

_MEMORISED = 0.2
"""The share of its lead over guessing that a model may owe to having been trained on the test images."""


def enforce_limit(result: Result, fail_above: float | None) -> None:
    """In a comparison the limit is held against the affordable defense that does best."""
    if fail_above is None:
        return
    judged = [result]
    if is_comparison(result):
        judged = [
            result.model_copy(update={"runs": [run for run in result.runs if run.defense == target.defense]})
            for target in result.targets[1:]
            if target.within_limit is not False
        ]
    if not judged:
        raise LimitError("No defense keeps within --max-accuracy-drop, so none can pass --fail-above.")
    if is_near_chance(result):  # any ratio is then noise, a high one too
        raise _inconclusive(["the model scores near chance"])
    ratios = [worst_ratio(part) or 0 for part in judged]
    if min(ratios) > fail_above:
        raise LimitError(
            f"A clone reaches {min(ratios):.3f} of the model's score, above the {fail_above:g} "
            "of --fail-above."
        )
    doubts = [
        [*_about_the_audit(result), *_about_the_runs(part), *_about_the_scores(part, fail_above)]
        for part, ratio in zip(judged, ratios, strict=True)
        if ratio <= fail_above
    ]
    if all(doubts):
        raise _inconclusive(min(doubts, key=len))


def _inconclusive(reasons: list[str]) -> IncompleteError:
    return IncompleteError(
        f"The audit is inconclusive, so --fail-above cannot pass: {'; '.join(dict.fromkeys(reasons))}."
    )


def _about_the_audit(result: Result) -> Iterator[str]:
    yield from (f"see the check {check.id}" for check in result.checks if check.id in UNDERSTATING)
    if lacks_pretrained_thief(result):
        yield "no clone started from public weights"
    if is_comparison(result):
        for finding in findings(result):
            if finding.defense == UNDEFENDED and finding.inconclusive:
                yield f"the attacks with {finding.thief} do not work even on the undefended model"
    # A thief may be left out by the owner's choice, but not for want of images.
    chosen = result.invocation.options if result.invocation else {}
    if "attack" not in chosen and all(run.knowledge != "few-images" for run in result.runs):
        if not result.data.training_images and "known_images" not in chosen:
            yield "no thief had real images (give data with a training split, or --known-images 0)"
        if result.model.takes_photos and all(run.knowledge == "no-data" for run in result.runs):
            yield "no thief had unrelated photos, which anyone can find (give --pool, or name an --attack)"


def _about_the_runs(result: Result) -> Iterator[str]:
    if not result.runs:
        yield "no attack ran"
    for run in result.runs:
        if run.status == "failed" or run.reason == DIVERGED:
            yield f"a run of {run.attack} {'failed' if run.status == 'failed' else 'diverged'}"
    for finding in findings(result):
        working = [run for group in finding.groups for run in group.runs if run.status == "ok"]
        if not working:
            yield f"no attack with {finding.thief} worked (raise --budget, or choose another --attack)"
        elif all(run.queries < run.budget / 2 for run in working):
            yield f"the attacks with {finding.thief} stopped with most of their budget unspent"


def _about_the_scores(result: Result, fail_above: float) -> Iterator[str]:
    reference, guessing = score_of(result.targets[0]) or 0.0, guessing_score(result)
    images, best = result.data.evaluation_images, (worst_ratio(result) or 0) * reference
    if is_blurred(result):
        yield f"{images:,} test images are too few to tell the model from guessing (give more)"
    elif min(best + sampling_error(best, images), 1) > fail_above * reference:
        yield f"on {images:,} test images the best clone is within sampling error of the limit (give more)"
    # At worst the model gets every copy right, and the clone none.
    if (copied := result.data.copied_share) and min(best, 1 - copied) >= fail_above * (reference - copied):
        yield "the verdict may rest on test images that are copies of training images (hold them out)"
    if not result.data.held_out and best > fail_above * (reference - _MEMORISED * (reference - guessing)):
        yield (
            "the data has no test split, and the limit may be passed on images that the model has not seen "
            "(give a test split, or --expect-accuracy)"
        )
    for run in result.runs:
        if any((score_of(point) or 0) > fail_above * reference for point in run.curve):
            yield f"a clone of {run.attack} was above the limit on the way, where a thief could stop"
    for target in result.targets[1:]:
        attacked = any(run.defense == target.defense for run in result.runs)
        if attacked and (score_of(target) or 0) < (reference + guessing) / 2:
            yield f"behind {target.defense} the model itself has lost most of its lead over guessing"
