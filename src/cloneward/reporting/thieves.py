"""One thief's clone in words: what it started from, what the API added, and at what cost."""

import math
from collections.abc import Iterable

from cloneward.evaluation.findings import MOST_OF_THE_GAIN, Finding
from cloneward.evaluation.result import Result, RunResult
from cloneward.reporting.tables.table import Table
from cloneward.reporting.text import MISSING, percent


def best_of(found: Iterable[Finding]) -> Finding | None:
    """The one that gets furthest. Of equals, the better clone, and then the thief who has least."""
    scored = [finding for finding in found if finding.ratio is not None]
    return max(scored, key=lambda finding: (finding.reach, finding.score), default=None)


def money(result: Result, queries: int) -> str | None:
    """What so many queries cost at --price, if one was given."""
    price, currency = result.settings.get("price"), result.settings.get("currency")
    if price is None:
        return None
    amount = price * queries / 1000
    if 0 < amount < 0.01:
        figure = f"{amount:.{1 - math.floor(math.log10(amount))}f}".rstrip("0")
    else:
        figure = f"{amount:,.{0 if amount >= 100 else 2}f}"
    if not currency:
        return figure
    return f"{figure} {currency}" if currency[-1].isalpha() else f"{currency}{figure}"


def priced(result: Result, queries: int, noun: str = "queries") -> str:
    cost = money(result, queries)
    if cost is None:
        return f"{queries:,} {noun}"
    return f"{queries:,} {noun} ({cost if result.settings.get('currency') else f'costing {cost}'})"


def starting_point(run: RunResult) -> str:
    """Completes "The clone"."""
    if run.backbones:
        *others, last = run.backbones
        names = f"s {', '.join(others)} and {last}" if others else f" {last}"
        return f"is a head on the public backbone{names}"
    if run.prior == "pretrained":
        return f"was fine-tuned from the public weights {run.clone}"
    return "was trained from scratch"


def gain_text(finding: Finding) -> str:
    gain = round(100 * (finding.gain or 0), 1)
    return f"{gain:.1f} points" if gain > 0 else "nothing"


def is_slight(finding: Finding) -> bool:
    """Whether the API adds something, but no more than the test images can be off by."""
    return 0 < round(finding.gain or 0, 3) <= finding.error


def what_the_api_adds(finding: Finding) -> str:
    alone = "guessing" if finding.guesses else "the same images with no query"
    doubt = f", within the sampling error of {100 * finding.error:.1f}" if is_slight(finding) else ""
    scores = f"It scores {percent(finding.score)}, against {percent(finding.no_query)} for {alone}"
    if finding.inconclusive:
        return f"{scores}, so what the API adds is not known."
    return f"{scores}, so the API adds {gain_text(finding)}{doubt}."


def what_it_takes(result: Result, finding: Finding) -> str:
    """Empty if there is no gain to speak of."""
    needed = finding.queries_needed
    if needed is None or finding.inconclusive:
        return ""
    return f"{priced(result, needed)} are enough for {MOST_OF_THE_GAIN:.0%} of that gain."


def thieves_table(result: Result, found: Iterable[Finding]) -> Table:
    """Narrow enough for a terminal."""
    rows = []
    for finding in found:
        needed = None if finding.inconclusive else finding.queries_needed
        adds = f"{100 * max(finding.gain or 0, 0):.1f}"
        rows.append(
            [
                finding.thief + (", labels" if finding.answers == "label" else ""),
                percent(finding.score),
                percent(finding.no_query),
                "unknown" if finding.inconclusive else adds,
                f"{needed:,}" if needed else MISSING,
                (money(result, needed) if needed else None) or MISSING,
            ]
        )
    header = ["Thief has", "Clone", "No query", "API adds", "Queries", "Cost"]
    note = f"The API adds points. The queries give {MOST_OF_THE_GAIN:.0%} of any gain beyond sampling error."
    return Table("", header, rows, note).without_blank_columns()


def figures(result: Result, finding: Finding) -> dict[str, str]:
    """For the page, which leaves out an empty value."""
    if finding.group is None:
        return {}
    adds = gain_text(finding) + (", within error" if is_slight(finding) else "")
    needed = None if finding.inconclusive else finding.queries_needed
    return {
        "Clone": percent(finding.score),
        "With no query": percent(finding.no_query) + (", guessing" if finding.guesses else ""),
        "The API adds": "not known" if finding.inconclusive else adds,
        "Spent": priced(result, finding.group.queries),
        f"For {MOST_OF_THE_GAIN:.0%} of the gain": priced(result, needed) if needed else "",
    }
