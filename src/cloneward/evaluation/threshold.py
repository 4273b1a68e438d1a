"""The verdict that a pipeline acts on."""

from cloneward.errors import IncompleteError, LimitError
from cloneward.evaluation.findings import is_inconclusive, worst_ratio
from cloneward.evaluation.result import Result
from cloneward.evaluation.seed_groups import is_comparison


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
    ratios = [worst_ratio(part) or 0 for part in judged]
    # Beside a model that scores at chance, any ratio is noise.
    near_chance = any(check.id == "target-near-chance" for check in result.checks)
    if min(ratios) > fail_above and not near_chance:
        raise LimitError(
            f"A clone reaches {min(ratios):.3f} of the model's score, above the {fail_above:g} "
            "of --fail-above."
        )
    if all(is_inconclusive(part) for part, ratio in zip(judged, ratios, strict=True) if ratio <= fail_above):
        raise IncompleteError(
            "The audit is inconclusive, so --fail-above cannot pass. Its checks say what to mend."
        )
