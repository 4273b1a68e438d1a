"""Whether a suspect follows the signs of the kept tie-breaks, and whose images it learnt them from.

The test is a bet on each sign, placed once the suspect has answered. To a suspect that owes nothing to the
key, each sign is a fair coin, so the wealth is a martingale and reaches 1 / p with a chance of at most p
(Ville's inequality). That holds in any order that does not look at a sign before its own bet is placed.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cloneward.verification.record import SMALLEST_P, STRONG
from cloneward_runtime.ties import Kept, Tie, TieBreaks, winner

Ask = Callable[[Tie], Mapping[str, float]]
"""A model's scores for a tie's image, by the owner's class names. A label alone is a score of 1."""

QUERIES = 200
NAMED_WRONGLY = 0.01
"""The most that an honest account's chance of being named can be, and their share of those named."""
STRONG_TIES = 60
"""How many ties give strong evidence for nine keys of ten, if a clone follows 87% of the signs."""

_FOLLOWS = np.array([0.6, 0.75, 0.87, 0.97])
"""The shares of its signs that a clone may follow. The stake is split between them."""
_GAINS = {1: np.log(2 * _FOLLOWS), -1: np.log(2 - 2 * _FOLLOWS), 0: 0 * _FOLLOWS}
_SHARES_COPIED = 8


class Bet(NamedTuple):
    """A tie that the suspect was asked about."""

    tie: Tie
    served: str
    other: str
    outcome: int
    """1 if it prefers the class that was served, -1 if the other, and 0 if neither."""


@dataclass(frozen=True)
class TieTest:
    """The outcome of the bets, and the accounts and releases that they point to, likeliest first."""

    p_value: float
    bets: list[Bet]
    accounts: list[str]
    """Each was the only sender of images whose signs the suspect follows."""
    releases: list[str]


def answers_needed(ties: TieBreaks) -> int | None:
    """Estimate how many answers a thief must train on to give strong evidence, if any test image tied."""
    if not ties.share:
        return None
    answers = math.ceil(STRONG_TIES / ties.share)
    return round(answers, 2 - len(str(answers)))


def examine_ties(kept: Kept, key: bytes, ask: Ask, queries: int = QUERIES) -> TieTest:
    """Ask a suspect about the kept ties, one at a time, from whichever source now looks most copied."""
    # Where nothing else decides, the largest source goes first.
    waiting = sorted((source[::-1] for source in kept.sources), key=len, reverse=True)
    count, is_whole = len(waiting), sum(map(len, waiting)) <= queries
    gains, promise = np.zeros((count, len(_FOLLOWS))), np.zeros(count)
    bets: list[Bet] = []
    best = 0.0
    while len(bets) < queries and any(waiting):
        # Once the pooled evidence is ample, the queries go to sources that cannot be named yet.
        is_settled = (best > -1.5 * math.log(STRONG)) & (promise > math.log(10 * count / NAMED_WRONGLY))
        order = np.where(is_settled, -promise - 2 * queries, promise)
        source = int(np.where(list(map(bool, waiting)), order, -np.inf).argmax())
        tie = waiting[source].pop()
        served = winner(key, tie.identity, (tie.first, tie.second))
        scores, other = ask(tie), tie.second if served == tie.first else tie.first
        outcome = int(np.sign(scores.get(served, 0) - scores.get(other, 0)))
        bets.append(Bet(tie, served, other, outcome))
        gains[source] += _GAINS[outcome]
        # A clone seldom gives one of its own training images a third class.
        promise[source] += _GAINS[outcome][2] if outcome else -math.log(2)
        best = max(best, _pooled(gains, kept.erased))
    p_value = math.exp(-best)
    # With no choice of what to ask, the exact test is valid too. It is sharper if all sources were copied.
    if is_whole and not kept.erased:
        p_value = 2 * min(p_value, sign_test(bet.outcome for bet in bets))
    accounts = [name for name in _named(bets, lambda tie: tie.client, kept, is_whole) if name]
    releases = _named(bets, lambda tie: tie.release, kept, is_whole)
    return TieTest(min(max(p_value, SMALLEST_P), 1.0), bets, accounts, releases)


def sign_test(outcomes: Iterable[int]) -> float:
    """Return the chance that fair coins give so many outcomes of 1, among those that are not 0."""
    tosses = [outcome for outcome in outcomes if outcome]
    ways = sum(math.comb(len(tosses), misses) for misses in range(tosses.count(-1) + 1))
    return ways / (1 << len(tosses))


def _pooled(gains: np.ndarray, erased: int) -> float:
    """The log of the wealth, if each source was copied with one chance, which may be small or large.

    An erased source counts as one that lost its whole stake, so that erasing cannot improve a p-value.
    """
    copied = np.geomspace(1 - 1e-9, 1 / (len(gains) + erased + 1), _SHARES_COPIED)[:, None]
    each = np.logaddexp(np.log1p(-copied), np.log(copied) + gains[:, None])
    return _log_mean(each.sum(0) + erased * np.log1p(-copied))


def _betting_test(outcomes: Iterable[int]) -> float:
    return math.exp(-_log_mean(np.sum([_GAINS[outcome] for outcome in outcomes], 0)))


def _named(bets: list[Bet], name_of: Callable[[Tie], str], kept: Kept, is_whole: bool) -> list[str]:
    """The procedure of Benjamini and Hochberg, which also holds for bets (Wang and Ramdas, 2022)."""
    outcomes: dict[str, list[int]] = {}
    for bet in bets:
        # An image that two accounts sent, or two releases answered, can count against neither.
        if bet.outcome < 0 or len(set(map(name_of, kept.copies[bet.tie.identity]))) == 1:
            outcomes.setdefault(name_of(bet.tie), []).append(bet.outcome)
    test = sign_test if is_whole else _betting_test
    ranked = sorted((test(own), name) for name, own in outcomes.items())
    level = NAMED_WRONGLY / max(1, len({name_of(source[0]) for source in kept.sources}) + kept.erased)
    passing = [rank for rank, (p_value, _) in enumerate(ranked, 1) if p_value <= rank * level]
    return [name for _, name in ranked[: max(passing, default=0)]]


def _log_mean(logs: np.ndarray) -> float:
    return float(np.logaddexp.reduce(logs, None)) - math.log(logs.size)
