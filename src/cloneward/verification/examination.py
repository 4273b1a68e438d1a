"""The test of a suspect's answers, which finds "no evidence" only if those follow the model's.

Nothing here reads the key, so whatever is chosen by these measures leaves the p-values as they are.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.data.images import Images
from cloneward.data.resize import ResizeSpec
from cloneward.decisions import balanced_accuracy, decide
from cloneward.errors import IncompleteError, InputError
from cloneward.loading.detect.conventions import scalings
from cloneward.options.model import ModelOptions
from cloneward.progress import ProgressCallback
from cloneward.randomness import generator
from cloneward.targets.base import Target
from cloneward.targets.endpoint.target import EndpointTarget
from cloneward.targets.local import WrappedTarget
from cloneward.verification.probes import Keyed, Probes
from cloneward.verification.record import STRONG, KeyTest
from cloneward.verification.statistics import Replies, expected_classes, key_tests

_MOST_COMPARED = 1000
_IMPLAUSIBLE = 1e-9
_TRIAL_PROBES, _FEWEST_TRIED = 128, 5
_WELL_FED, _CLEAR_GAIN = 0.8, 0.15
"""The likeness at which no other scaling is tried, and by how much another must beat the first."""
_HARDLY, _POORLY = 0.2, 0.5
"""How far a suspect follows the model, from 0 by chance to 1."""
_FLAGS = "--pixel-range, --mean, --std, --bgr, --layout and --output"


def likeness(truth: Tensor, answers: Tensor) -> float:
    """Measure how far two models treat the same pairs of images alike: 1 at best, and 0 if unrelated.

    This is centred kernel alignment, which needs no matching of classes and which a rare class cannot fool.
    """
    kernels = []
    for rows in (truth[:_MOST_COMPARED], answers[:_MOST_COMPARED]):
        # The floor hides how sure a model is, and the noise in its smallest probabilities.
        logs = (rows.double() + 0.1 / rows.shape[1]).log()
        logs = logs - logs.mean(1, keepdim=True)
        logs = logs - logs.mean(0)
        kernels.append(F.normalize((logs @ logs.T).fill_diagonal_(0).flatten(), dim=0))
    return float(kernels[0] @ kernels[1])


def agreement(ours: Tensor, theirs: Tensor) -> tuple[float, float]:
    """Return how often two models decide alike, with each class counting equally, and that by chance."""
    return round(balanced_accuracy(theirs, ours), 9), 1 / len(ours.unique())


def _decisions_of(answers: Tensor, matched: Tensor, threshold: float | None, own: float | None) -> Tensor:
    """A suspect's decisions in the model's numbers, or -1. Its `own` threshold comes before the model's."""
    if own is None and threshold is not None and sorted(matched.tolist()) == [0, 1]:
        return decide(F.normalize(answers[:, matched], p=1), threshold)
    numbers = torch.full((answers.shape[1],), -1)
    kept = ((matched >= 0) & (matched < len(numbers))).nonzero()[:, 0]
    numbers[matched[kept]] = kept
    return numbers[decide(answers, own)]


def stuck(decisions: Tensor, answers: Tensor) -> Tensor:
    """Find the answers that lie in a run of one answer which the model's `decisions` cannot explain."""
    kinds = answers.unique(dim=0, return_inverse=True)[1]
    run_kinds, runs, lengths = kinds.unique_consecutive(return_inverse=True, return_counts=True)
    if len(lengths) == 1:
        return torch.ones(len(answers), dtype=torch.bool)
    longest = lengths.argmax()
    repeats = kinds == run_kinds[longest]
    # With labels or a sure model, long runs of one class are natural. Only images of other classes tell.
    telling = decisions != decisions[repeats].mode().values
    elsewhere = repeats[telling & (runs != longest)]
    usual = (int(elsewhere.sum()) + 1) / (len(elsewhere) + 2)
    surprises = runs[telling & repeats].bincount(minlength=len(lengths))
    return (surprises * math.log(usual) < math.log(_IMPLAUSIBLE))[runs]


@dataclass(frozen=True)
class Asked:
    """A suspect, and what it answered."""

    suspect: Target
    """In the scaling that its answers are for."""
    answers: Tensor
    """To the first so many probes. Trials of an endpoint are paid for with the last ones."""
    rescaled: bool


def ask_suspect(
    suspect: Target, probes: Probes, options: ModelOptions, scale_is_open: bool, progress: ProgressCallback
) -> Asked:
    """Ask about the probes. If its scaling is open, the first few show whether another would be better."""

    def answers_to(target: Target, start: int, stop: int) -> Tensor:
        def advance(done: int) -> None:
            progress("Asking the suspect", (start + done) / len(probes))

        return _answers(target.for_run("verify", start), probes.images[start:stop], rng, advance)

    rng, count = generator("suspect"), len(probes)
    if not scale_is_open or suspect.architecture or not isinstance(suspect, EndpointTarget | WrappedTarget):
        return Asked(suspect, answers_to(suspect, 0, count), False)
    first = answers_to(suspect, 0, min(_TRIAL_PROBES, count // 4))
    own = probes.own_rows()
    own = own[own < len(first)]
    spare = count // 2 - len(first) if suspect.remote else None
    better, sent = _better_scaling(suspect, probes.take(own), first[own], options, spare)
    if better is None:
        rest = answers_to(suspect, len(first), count - sent * suspect.remote)
        return Asked(suspect, torch.cat([first, rest]), False)
    return Asked(better, answers_to(better, 0, count - (sent + len(first)) * suspect.remote), True)


def _better_scaling(
    suspect: EndpointTarget | WrappedTarget,
    trial: Probes,
    answers: Tensor,
    options: ModelOptions,
    spare: int | None,
) -> tuple[Target | None, int]:
    """The suspect in a scaling that follows the model clearly better, if any does, and the images sent."""
    if len(trial) < _FEWEST_TRIED:
        return None, 0
    best, score, sent = None, likeness(trial["truth"], answers), 0
    needed, plain = score + _CLEAR_GAIN, suspect.preprocessing
    usual = scalings(plain, options, trial.images, photos=suspect.shape.is_photo)
    others = (steps for _, steps in usual if steps != plain)
    for steps in islice(others, None if spare is None else spare // len(trial)):
        if score >= _WELL_FED:
            break
        other, sent = suspect.taking(steps), sent + len(trial)
        with suppress(InputError):  # it refuses such pixels
            tried = _answers(other.for_run("scaling"), trial.images, generator("scaling"), lambda done: None)
            if (found := likeness(trial["truth"], tried)) > max(score, needed):
                best, score = other, found
    return best, sent


def _answers(suspect: Target, images: Images, rng: torch.Generator, advance: Callable[[int], None]) -> Tensor:
    """Both models see the whole of each probe, so it is scaled and never cropped."""
    scaling, rows, done = ResizeSpec(suspect.shape), torch.empty(len(images), suspect.classes), 0
    for batch in images.batches():
        rows[done : done + len(batch)] = suspect.answer(scaling.apply(batch).contiguous(), rng).probabilities
        advance(done := done + len(batch))
    return rows


@dataclass(frozen=True)
class Examination:
    """The tests of a suspect's answers, and how far those follow the model's."""

    tests: list[KeyTest]
    replies: Replies
    probes: dict[str, int]
    """How many of each source were used."""
    agreement: float
    notes: list[str]


def examine(
    owned: Target, keyed: Keyed, probes: Probes, suspect: Target, answers: Tensor, clients: Sequence[str]
) -> Examination:
    """Test the answers to the first so many probes. Evidence stands however badly the suspect answered."""
    probes, notes = probes.take(slice(len(answers))), []
    spoilt = stuck(decide(probes["truth"], keyed.model.threshold), answers)
    again = " Add --overwrite to ask it again once it is working." if suspect.remote else ""
    if spoilt.all():
        raise InputError(
            f"{suspect.name} gives every image the same answer, so it could not be tested. "
            f"It may be fed or read wrongly: see {_FLAGS}.{again}"
        )
    if spoilt.any():
        notes.append(
            f"{suspect.name} repeated one answer for {int(spoilt.sum()):,} of {len(answers):,} images, "
            f"starting at image {int(spoilt.nonzero()[0]) + 1:,}. Those answers were left out."
        )
        probes, answers = probes.take(~spoilt), answers[~spoilt]

    # The suspect may have been given the data's names, in an order that nothing vouches for.
    replies = Replies.of(
        probes, answers, expected_classes(owned.class_names, suspect.class_names, owned.classes)
    )
    tests = key_tests(keyed, probes, replies, clients)
    own = probes.own_rows() if len(probes.own_rows()) else slice(None)
    agrees, follows = _following(probes["truth"][own], answers[own], replies, keyed.model, suspect)
    if tests[0].p_value >= STRONG:
        if spoilt.any():
            raise IncompleteError(f"{notes[0]} The rest hold no evidence, so the test is unfinished.{again}")
        # A network of cloneward's own cannot be fed wrongly, however poor it is.
        if follows < _POORLY and not suspect.architecture:
            seen = f"{suspect.name} names the same class as your model for only {agrees:.0%} of your images"
            if follows < _HARDLY:
                raise InputError(
                    f"{seen}, so it could not be tested. It is for another task, or it is fed or read "
                    f"wrongly: see {_FLAGS}. Without those, the usual scalings are tried."
                )
            notes.append(f"{seen}. If it should do better, it is fed or read wrongly: see {_FLAGS}.")
    return Examination(tests, replies, {name: len(rows) for name, rows in probes.by_source()}, agrees, notes)


def _following(
    truth: Tensor, answers: Tensor, replies: Replies, model: Target, suspect: Target
) -> tuple[float, float]:
    """The balanced agreement of the two, and how far the suspect follows the model."""
    theirs = _decisions_of(answers, replies.matched, model.threshold, suspect.threshold)
    agrees, chance = agreement(decide(truth, model.threshold), theirs)
    follows = (agrees - chance) / (1 - chance) if chance < 1 else 1.0
    # A sound detector may be meant for a threshold that nobody has told us.
    return agrees, max(follows, likeness(truth, answers)) if model.classes == 2 else follows
