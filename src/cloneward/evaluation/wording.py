"""Names and figures as a reader sees them."""

import re
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev

MISSING = "\N{EN DASH}"
SEES = {"probabilities": "probabilities", "label": "labels only"}
HOLDINGS = {
    "no-data": "no data",
    "similar-data": "unrelated images",
    "few-images": "a few real images",
    "field-images": "images of your field",
}
"""What each kind of thief has."""

# Controls, direction overrides, and what UTF-8 or XML cannot hold. Joiners stay: scripts need them.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def plain(text: str) -> str:
    """Make text one line that cannot move a terminal's cursor or reorder the text around it."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], re.sub(r"[\t\r\n]+", " ", text))


def in_words(items: Sequence[str], joint: str = "and") -> str:
    """Write a list as a sentence has it: "a, b and c"."""
    *others, last = items
    return f"{', '.join(others)} {joint} {last}" if others else last


def percent(share: float | None, digits: int = 1) -> str:
    """Write a share in percent, or a dash if there is none."""
    return MISSING if share is None else f"{share:.{digits}%}"


def format_ratio(ratio: float | None) -> str:
    """Write a ratio in whole percent, except where that would turn a near miss into 100%."""
    return percent(min(ratio, 0.999)) if ratio and 0.995 <= ratio < 1 else percent(ratio, 0)


def p_value_text(p_value: float) -> str:
    """Write a p-value, as a power of ten if it is small."""
    return f"{p_value:.2g}" if p_value >= 1e-3 else f"{p_value:.0e}".replace("e-0", "e-")


def spread_of(values: list[float]) -> float | None:
    """Return the standard deviation, if there are several values."""
    return stdev(values) if len(values) > 1 else None


def mean_percent(shares: Iterable[float | None]) -> str:
    """Write the mean of the shares that exist and, if there are several, their standard deviation."""
    known = [share for share in shares if share is not None]
    spread = f" ± {100 * stdev(known):.1f}" if len(known) > 1 else ""
    return percent(fmean(known)) + spread if known else MISSING


def duration(seconds: float) -> str:
    """Write a rough length of time."""
    for unit, size in (("days", 86_400), ("hours", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 1):.0f} s"
