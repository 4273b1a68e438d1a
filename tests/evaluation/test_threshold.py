"""--fail-above must never pass because the audit was weak."""

import pytest
from results import head_run, made_up_result, made_up_run, photo_result

from cloneward.errors import IncompleteError, LimitError
from cloneward.evaluation.result import DIVERGED, Check, Invocation, Point, TargetResult
from cloneward.evaluation.threshold import enforce_limit

DECOY = TargetResult(defense="decoy", accuracy=0.9)
POOR = made_up_run(score=0.55)


def with_data(result, **changes):
    return result.model_copy(update={"data": result.data.model_copy(update=changes)})


def given(result, **options):
    return result.model_copy(update={"invocation": Invocation(options=options)})


def checked(name):
    return made_up_result([POOR], checks=[Check(id=name, message="")])


NO_TRAINING_SPLIT = with_data(made_up_result([POOR]), training_images=0)
PEAKED = made_up_run(score=0.55, curve=[Point(queries=5000, accuracy=0.85, fidelity=0.9)])


@pytest.mark.parametrize(
    "result",
    [
        made_up_result([POOR]),
        checked("curve-still-rising"),
        made_up_result([made_up_run(score=0.66)]),
        with_data(made_up_result([POOR]), copied_share=0.02, held_out=False),
        given(NO_TRAINING_SPLIT, known_images=0),
        given(NO_TRAINING_SPLIT, attack=["procedural"]),
        photo_result([head_run("collage", 0.5)]),
        made_up_result([POOR, made_up_run("noise", 0.5, status="inconclusive")]),
        made_up_result([made_up_run(), made_up_run(score=0.5, defense="decoy")], DECOY),
    ],
)
def test_a_sound_audit_passes(result):
    enforce_limit(result, 0.8)


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        (made_up_result([]), "no attack ran"),
        (made_up_result([POOR, made_up_run("noise", None)]), "noise failed"),
        (made_up_result([POOR, made_up_run("mega", 0, status="inconclusive", reason=DIVERGED)]), "diverged"),
        (made_up_result([made_up_run(score=0.5, status="inconclusive")]), "no attack with no data worked"),
        (made_up_result([made_up_run(score=0.55, queries=300)]), "budget unspent"),
        (made_up_result([PEAKED]), "above the limit on the way"),
        (made_up_result([made_up_run(score=0.71)]), "within sampling error"),
        (with_data(made_up_result([made_up_run(score=0.2)]), evaluation_images=10), "too few"),
        (made_up_result([made_up_run(score=0.45)], accuracy=0.48), "near chance"),
        (checked("class-order"), "class-order"),
        (checked("preprocessing-ambiguous"), "preprocessing-ambiguous"),
        (checked("answers-at-random"), "answers-at-random"),
        (checked("answers-dropped"), "answers-dropped"),
        (checked("measure-failed"), "measure-failed"),
        (with_data(made_up_result([POOR]), copied_share=0.3), "copies of training images"),
        (with_data(made_up_result([POOR]), copied_share=1), "copies of training images"),
        (with_data(made_up_result([made_up_run(score=0.66)]), held_out=False), "no test split"),
        (NO_TRAINING_SPLIT, "--known-images 0"),
        (photo_result([head_run(score=0.5)]), "--pool"),
        (photo_result([made_up_run("knockoff", 0.5)]), "public weights"),
        (
            made_up_result([made_up_run(score=0.5, defense="d")], TargetResult(defense="d", accuracy=0.55)),
            "the model itself has lost",
        ),
        (
            made_up_result(
                [made_up_run(score=0.5, status="inconclusive"), made_up_run(score=0.5, defense="decoy")],
                DECOY,
            ),
            "even on the undefended model",
        ),
    ],
)
def test_a_weak_audit_does_not_pass_and_says_why(result, reason):
    with pytest.raises(IncompleteError, match=f"inconclusive.*{reason}"):
        enforce_limit(result, 0.8)


def test_a_thief_whom_the_answers_mislead_keeps_its_clone_from_before():
    run = made_up_run("augment", 0.5, defense="decoy", no_query_accuracy=0.81)
    with pytest.raises(LimitError, match=r"0\.900"):
        enforce_limit(made_up_result([run], DECOY), 0.8)
