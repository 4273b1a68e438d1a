"""Whether a suspect follows the signs of the kept tie-breaks, and whose images it learnt them from.

The test is a bet on each sign, placed once the suspect has answered. To a suspect that owes nothing to the
key, each sign is a fair coin, so the wealth is a martingale and reaches 1 / p with a chance of at most p
(Ville's inequality). That holds in any order that does not look at a sign before its own bet is placed.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, zip_longest
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.data.images import Images
from cloneward.decisions import decide
from cloneward.defenses.hardened import Hardened
from cloneward.errors import InputError
from cloneward.models.backbones import DEFAULT_BACKBONES, BackboneSpec, Embedder
from cloneward.randomness import generator
from cloneward.targets.oracle import centred_logits
from cloneward.transforms.augmentations import random_crop, warp
from cloneward.verification.probes import Keyed, Probes, as_bytes, for_model, hardest
from cloneward.verification.record import SMALLEST_P, STRONG, KeyTest
from cloneward.verification.statistics import in_model_order, likeliest_order
from cloneward_runtime.state import State
from cloneward_runtime.ties import Kept, Tie, TieBreaks, image_of, tilted, winner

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
NEW_VIEWS, _CLOSE_CALLS, _VIEWS_TRIED, _SAMPLE = 28, 20, 160, 256
_OWN_LEARNT, _CROPS_LEARNT, _ZOOM = 400, 256, 0.6
_MATCHED_EVERY = 10
_WORTH_A_CONTROL, _PICKED = 1e-3, 0.01
_BACKBONE, _SIDE = "hf:facebook/dinov2-small", 32
_TEACHERS_NOISE, _LABELS_NOISE, _TOSSES = 3.0, 0.3, 1000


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


def _named(bets: list[Bet], name_of: Callable[[Tie], str], kept: Kept, is_whole: bool) -> list[str]:
    """The procedure of Benjamini and Hochberg, which also holds for bets (Wang and Ramdas, 2022)."""
    outcomes: dict[str, list[int]] = {}
    for bet in bets:
        # An image that two accounts sent, or two releases answered, can count against neither.
        if bet.outcome < 0 or len(set(map(name_of, kept.copies[bet.tie.identity]))) == 1:
            outcomes.setdefault(name_of(bet.tie), []).append(bet.outcome)

    def test(own: list[int]) -> float:
        return sign_test(own) if is_whole else math.exp(-_log_mean(np.sum([_GAINS[n] for n in own], 0)))

    ranked = sorted((test(own), name) for name, own in outcomes.items())
    level = NAMED_WRONGLY / max(1, len({name_of(source[0]) for source in kept.sources}) + kept.erased)
    passing = [rank for rank, (p_value, _) in enumerate(ranked, 1) if p_value <= rank * level]
    return [name for _, name in ranked[: max(passing, default=0)]]


def _log_mean(logs: np.ndarray) -> float:
    return float(np.logaddexp.reduce(logs, None)) - math.log(logs.size)


def releases_in(kept: Kept) -> list[str]:
    """Return the releases that served some evidence, the one that was last in use first."""
    ends = sorted((source[-1] for source in kept.sources), reverse=True)
    return list(dict.fromkeys(tie.release for tie in ends))


@dataclass(frozen=True)
class KeptImages:
    """The evidence under one key, and the release that reads it."""

    state: State
    kept: Kept
    key: bytes
    hardened: Hardened
    names: tuple[str, ...]
    """Its classes, as the server names them."""

    def __len__(self) -> int:
        return sum(map(len, self.kept.sources))

    @cached_property
    def sample(self) -> Images:
        """Some images from every source. They stand in for the owner's data."""
        return self._images(list(islice(filter(None, chain(*zip_longest(*self.kept.sources))), _SAMPLE)))

    def new_views(self, keyed: Keyed) -> Probes:
        """Images that nobody has sent: close calls, which expose a reseller, then each class's clearest."""
        chosen, rng = self.sample[torch.arange(_VIEWS_TRIED) % len(self.sample)], generator("new views")
        images = Images(torch.cat([as_bytes(warp(batch, rng)) for batch in chosen.batches()]))
        views = keyed.probes(images, torch.zeros(len(images), dtype=torch.long))
        rows = hardest(self.hardened, views["truth"], views.readings.get("rejected"))[0].tolist()
        decided = decide(views["truth"], self.hardened.threshold).tolist()
        clearest = {decided[row]: row for row in rows}
        order = dict.fromkeys([*rows[:_CLOSE_CALLS], *clearest.values(), *rows[::-1], *range(len(views))])
        return views.take(torch.tensor(list(order)))

    def test(
        self, ask: Callable[[Tensor], Tensor], queries: int, seen: list[tuple[Tensor, Tensor]], order: Tensor
    ) -> TieTest:
        """Bet on the signs. `seen` has the model's and the suspect's answers so far, and gains the rest."""
        matched, asked = order, 0

        def scores(tie: Tie) -> dict[str, float]:
            nonlocal matched, asked
            if tie.first not in self.names or tie.second not in self.names:  # another release's classes
                return {}
            if asked % _MATCHED_EVERY == 0:
                matched = likeliest_order(seen, order)
            image, asked = self._image(tie), asked + 1
            seen.append((self._truth(for_model(image, self.hardened)), ask(image)))
            row = tilted(in_model_order(seen[-1][1], matched)[0].numpy(), self.hardened.threshold)
            return dict(zip(self.names, row.tolist(), strict=True))

        return examine_ties(self.kept, self.key, scores, queries)

    def controlled(self, found: TieTest, own: Images, device: torch.device) -> KeyTest:
        """Void the test if the signs make sense, as they do if only true classes were kept."""
        outcomes = [bet.outcome for bet in found.bets if bet.outcome]
        score = sum(outcomes) / math.sqrt(len(outcomes) or 1)
        test = KeyTest(of="tie-breaks", z=score, p_value=found.p_value)
        if found.p_value > _WORTH_A_CONTROL and not found.accounts:
            return test
        numbers = {name: number for number, name in enumerate(self.names)}
        bets = [bet for bet in found.bets if {bet.served, bet.other} <= numbers.keys()]
        # Honest traffic must not hide an account that was filled.
        bets = sorted(bets, key=lambda bet: bet.tie.client not in found.accounts)[:_SAMPLE]
        named = sum(bet.tie.client in found.accounts for bet in bets)
        groups = [torch.arange(count) for count in {named, len(bets)} if count]
        ties, rng = self._images([bet.tie for bet in bets]), generator("control's crops")
        cropped = ties[torch.arange(_CROPS_LEARNT) % len(ties)]
        teachers = [as_bytes(random_crop(batch, rng, _ZOOM)) for batch in cropped.batches()]
        images = Images(torch.cat([ties.pixels, *teachers, own[:_OWN_LEARNT].pixels]))
        answers = torch.cat([self._truth(batch) for batch in images[len(ties) :].batches()])
        pairs = torch.tensor([(numbers[bet.served], numbers[bet.other]) for bet in bets])
        control = min(1, len(groups) * min(chances_of_sense(images, pairs, answers, groups, device)))
        return test.beside_control(control, control < _PICKED)

    def _images(self, ties: list[Tie]) -> Images:
        return Images(torch.cat([as_bytes(for_model(self._image(tie), self.hardened)) for tie in ties]))

    def _truth(self, images: Tensor) -> Tensor:
        return self.hardened.original.answer(images, generator("probes")).probabilities

    def _image(self, tie: Tie) -> Tensor:
        return Images(torch.from_numpy(image_of(self.state, tie))[None]).floats().float()


@torch.no_grad()
def chances_of_sense(
    images: Images, pairs: Tensor, answers: Tensor, groups: list[Tensor], device: torch.device
) -> list[float]:
    """Return for each group of ties the chance that fair coins make as much sense as its served classes.

    The ties are the first images, each with its served class and its other one. The rest have the undefended
    model's answers. Classes make sense if a student of those expects them, and if like images get like ones.
    """
    count, features = len(pairs), _features(images, device).double()
    distances = torch.cdist(features, features).square()
    kernel, logits = (-distances / distances.mean().clamp_min(1e-12)).exp(), centred_logits(answers).double()
    noisy = kernel[count:, count:] + _TEACHERS_NOISE * torch.eye(len(answers))
    expected = kernel[:count, count:] @ torch.linalg.solve(noisy, logits - logits.mean(0))
    coins = torch.randint(2, (count, _TOSSES), generator=generator("control's coins"))
    coins[:, 0] = 0
    tossed = pairs.gather(1, coins)

    def chance(rows: Tensor) -> float:
        precision = (kernel[rows][:, rows] + _LABELS_NOISE * torch.eye(len(rows))).inverse()
        taught = expected[rows].gather(1, tossed[rows]).sum(0)
        alike = torch.stack([-precision[each[:, None] == each].sum() for each in tossed[rows].T])
        sense = taught / (taught.std() + 1e-9) + alike / (alike.std() + 1e-9)
        return float((sense >= sense[0]).double().mean())

    return list(map(chance, groups))


def _features(images: Images, device: torch.device) -> Tensor:
    """A public network's class token. Small images, or no network, leave the pixels."""
    if images.shape.is_photo:
        with suppress(InputError):
            backbone = BackboneSpec.choose(_BACKBONE, images.shape, DEFAULT_BACKBONES[_BACKBONE])
            return Embedder((backbone,)).all(images, device).split(list(backbone.widths), 1)[-2]
    size = min(_SIDE, images.shape.height), min(_SIDE, images.shape.width)
    return torch.cat([F.adaptive_avg_pool2d(batch, size).flatten(1) for batch in images.batches()])
