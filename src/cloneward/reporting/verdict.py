"""A result's verdict."""

from cloneward.evaluation.result import Result
from cloneward.evaluation.verdict import Verdict


def verdict(result: Result) -> Verdict:
    """Return the conclusion that a result's report opens with, as `result.verdict` does."""
    return result.verdict
