"""The defense that a comparison recommends, and what it costs on shifted images."""

from collections.abc import Sequence
from typing import NamedTuple

from cloneward.evaluation.findings import PARTIAL_LEAD, Grade, Reading, score_of, strongest
from cloneward.evaluation.result import UNDEFENDED, TargetResult
from cloneward.evaluation.wording import format_ratio

_LEAST_GAIN = 0.05
"""A defense helps if it takes at least this share of the model's score from the best clone."""


class Recommendation(NamedTuple):
    """A comparison recommends one defense, or None if nothing helps."""

    defense: str | None
    sentence: str
    caveats: tuple[str, ...] = ()


def recommend(reading: Reading) -> Recommendation | None:
    """In a comparison, choose the affordable defense that holds thieves without real images lowest."""
    if not reading.is_comparison:
        return None
    plain, (undefended, *defended) = reading.against(UNDEFENDED, real_images=False), reading.result.targets
    if (unhindered := strongest(plain)) is None or (before := unhindered.ratio) is None:
        reason = "no attack without real images gave a score on the undefended model"
        return Recommendation(None, f"No defense is recommended: {reason}.")

    # A defense must not win because its best thief crashed, unless that attack is broken everywhere.
    broken = {group.first.method for group in plain if not group.finished}
    helping, unproven, caveats = [], [], []
    for target in defended:
        tried = reading.against(target.defense, real_images=False)
        clone = strongest(tried)
        if clone is None or not all(group.finished or group.first.method in broken for group in tried):
            unproven.append(target.defense)
        elif clone.ratio is not None and clone.ratio <= before - _LEAST_GAIN:
            helping.append((clone.ratio, target, clone))
    helping.sort(key=lambda each: (each[0], -reading.score(each[1])))
    affordable = (each for each in helping if each[1].within_limit is not False)
    after, best, clone = next(affordable, (before, undefended, unhindered))

    if best is not undefended and clone.grade is Grade.USABLE:
        caveats.append("That is still a usable clone: this defense hinders cloning and does not stop it.")
    shifts = shifted_scores([undefended, best], reading.data.balanced)
    worst, kind = max(((own - behind, kind) for kind, (own, behind) in shifts.items()), default=(0, ""))
    if worst > 0.02:
        caveats.append(f"On shifted images it costs honest users up to {100 * worst:.1f} points ({kind}).")
    if dearer := [target.defense for ratio, target, _ in helping if ratio < after]:
        caveats.append(f"Stronger, but over the accuracy limit: {', '.join(dearer)}.")
    if unproven:
        caveats.append(f"Not judged, because attacks on them failed or did not run: {', '.join(unproven)}.")
    if best is undefended:
        enough = f"{100 * _LEAST_GAIN:.0f} points from its {format_ratio(before)} of your model's score"
        reason = f"none within the accuracy limit lowers the best clone by {enough}"
        return Recommendation(None, f"No defense is recommended: {reason}.", tuple(caveats))
    lost = reading.reference - reading.score(best)
    cost = f"{100 * lost:.2f} points" if lost >= 5e-5 else "nothing"
    reach = f"of your model's {reading.measure}" if reading.data.labelled else "agreement with your model"
    sentence = (
        f"Use {best.defense}: it takes the best thief without real images from {format_ratio(before)} to "
        f"{format_ratio(after)} {reach}, and costs honest users {cost} on clean images."
    )
    return Recommendation(best.defense, sentence, tuple(caveats))


def shifted_scores(targets: Sequence[TargetResult], balanced: bool) -> dict[str, list[float]]:
    """Return each target's score under each shift that can show a cost.

    Those are the shifts under which the undefended model, which comes first, keeps a fifth of its lead.
    """
    scores = [target.shifted_balanced_accuracy if balanced else target.shifted_accuracy for target in targets]
    classes = sum(recall is not None for recall in targets[0].class_accuracy)
    guessing = 1 / classes if classes else 0.0
    # That guess is the score of even classes, so it is set beside balanced scores where there are any.
    even = targets[0].shifted_balanced_accuracy
    least = guessing + PARTIAL_LEAD * (score_of(targets[0], bool(even)) - guessing)
    telling = [kind for kind, score in (even or scores[0]).items() if score > least]
    return {kind: [each[kind] for each in scores] for kind in telling if all(kind in each for each in scores)}
