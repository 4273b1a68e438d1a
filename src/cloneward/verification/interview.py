"""Asking a suspect within a budget, and seeing that its answers are fit to be tested.

Nothing here reads the key, so whatever is chosen by these measures leaves the p-values as they are.
"""

import hashlib
import math
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.data.images import Images
from cloneward.decisions import balanced_accuracy, decide
from cloneward.errors import IncompleteError, InputError
from cloneward.loading.detect.candidates import scalings
from cloneward.options.model import ModelOptions
from cloneward.progress import ProgressCallback
from cloneward.randomness import generator
from cloneward.targets.base import Target
from cloneward.targets.endpoint.target import EndpointTarget
from cloneward.targets.local import WrappedTarget
from cloneward.verification.probes import Probes, as_bytes, for_model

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


@dataclass
class Interview:
    """It asks one suspect, counts the images, and notes what a reader should know of the answers."""

    suspect: Target
    """In the scaling that its answers are for."""
    budget: int
    threshold: float | None
    """The owner's."""
    open_scaling: ModelOptions | None
    """The suspect's options, as long as they leave its scaling of pixels open."""
    progress: ProgressCallback
    notes: list[str]
    sent: int = 0
    transcript: "hashlib._Hash" = field(default_factory=hashlib.sha256)
    """Of every image that was sent, and its answer."""
    outage: str = ""

    @property
    def left(self) -> int:
        return self.budget - self.sent

    def ask(self, probes: Probes, count: int, run: str) -> tuple[Probes, Tensor]:
        """Ask about the first `count` probes. Trials of an endpoint are paid for with the last ones."""
        first = self._settle_scaling(probes, run)
        first = first if self.suspect.remote else first[:count]
        rest = probes.images[len(first) : min(count, self.left)]
        answers = torch.cat([first, self._answers(self.suspect.for_run(run, len(first)), rest)])
        self.sent += len(answers)
        return probes.take(slice(len(answers))), answers

    def ask_about(self, image: Tensor) -> Tensor:
        """Ask about one image, which an endpoint's ledger then knows wherever it comes in a run."""
        self.sent += 1
        return self._answers(self.suspect.for_run("kept"), Images(image))

    def _settle_scaling(self, probes: Probes, run: str) -> Tensor:
        """Let the first few probes show whether another scaling is better. Return any answers that stand."""
        suspect, options, self.open_scaling = self.suspect, self.open_scaling, None
        nothing = torch.empty(0, suspect.classes)
        if not options or suspect.architecture or not isinstance(suspect, EndpointTarget | WrappedTarget):
            return nothing
        first = self._answers(suspect.for_run(run), probes.images[: min(_TRIAL_PROBES, self.budget // 4)])
        own = probes.own_rows()
        trial = probes.take(own := own[own < len(first)])
        if len(trial) < _FEWEST_TRIED:
            return first
        score = likeness(trial["truth"], first[own])
        needed, plain = score + _CLEAR_GAIN, suspect.preprocessing
        usual = scalings(plain, options, trial.images, photos=suspect.shape.is_photo)
        affordable = (self.budget // 2 - len(first)) // len(trial) if suspect.remote else None
        for steps in islice((steps for _, steps in usual if steps != plain), affordable):
            if score >= _WELL_FED:
                break
            other = suspect.taking(steps)
            self.sent += len(trial) * suspect.remote
            with suppress(InputError):  # it refuses such pixels
                found = likeness(trial["truth"], self._answers(other.for_run("scaling"), trial.images))
                if found > max(score, needed):
                    self.suspect, score = other, found
        if self.suspect is suspect:
            return first
        self.sent += len(first) * suspect.remote
        self.notes[:] = [f"The suspect follows your model best if it {self.suspect.description}."]
        return nothing

    def _answers(self, suspect: Target, images: Images) -> Tensor:
        rows, done, rng = torch.empty(len(images), suspect.classes), 0, generator("suspect")
        for batch in images.batches():
            answers = suspect.answer(for_model(batch, suspect), rng).probabilities
            rows[done : (done := done + len(batch))] = answers
            self.transcript.update(as_bytes(batch).numpy().tobytes() + answers.numpy().tobytes())
            self.progress("Asking the suspect", (self.sent + done) / self.budget)
        return rows

    def usable(self, truth: Tensor, answers: Tensor) -> Tensor:
        """Which answers were not given during an outage."""
        spoilt, name = stuck(decide(truth, self.threshold), answers), self.suspect.name
        if spoilt.all():
            cause = f"{name} gives every image the same answer, so it could not be tested"
            raise InputError(f"{cause}. It may be fed or read wrongly: see {_FLAGS}.{self._ask_again()}")
        if spoilt.any():
            count, start = int(spoilt.sum()), int(spoilt.nonzero()[0]) + 1
            seen = f"{name} repeated one answer for {count:,} of {len(answers):,} images"
            self.outage = f"{seen}, starting at image {start:,}. Those answers tell nothing."
            self.notes.append(self.outage)
        return ~spoilt

    def judge(self, truth: Tensor, answers: Tensor, classes: Tensor, is_found: bool, are_ties: bool) -> float:
        """Return the balanced agreement. Evidence stands however badly the suspect answered, but "no
        evidence" is said only of a suspect that follows the model."""
        suspect, ours = self.suspect, decide(truth, self.threshold)
        if suspect.threshold is None and self.threshold is not None and sorted(classes.tolist()) == [0, 1]:
            theirs = decide(F.normalize(answers[:, classes], p=1), self.threshold)
        else:  # in the model's numbers, or -1
            is_named = classes == decide(answers, suspect.threshold)[:, None]
            theirs = is_named.long().argmax(1).where(is_named.any(1), -1)
        if are_ties:  # either of the two likeliest classes will do
            ours = torch.where((truth.topk(2).indices == theirs[:, None]).any(1), theirs, ours)
        agrees, chance = round(balanced_accuracy(theirs, ours), 9), (1 + are_ties) / len(ours.unique())
        follows = (agrees - chance) / (1 - chance) if chance < 1 else 1.0
        if truth.shape[1] == 2:  # a sound detector may be meant for a threshold that nobody has told us
            follows = max(follows, likeness(truth, answers))
        if self.outage and not is_found:
            cause = f"{self.outage} The rest hold no evidence, so the test is unfinished"
            raise IncompleteError(f"{cause}.{self._ask_again()}")
        # A network of cloneward's own cannot be fed wrongly, however poor it is.
        if not is_found and follows < _POORLY and not suspect.architecture:
            seen = f"{suspect.name} agrees with your model on only {agrees:.0%} of your images"
            if follows < _HARDLY:
                raise InputError(
                    f"{seen}, so it could not be tested. It is for another task, or it is fed or read "
                    f"wrongly: see {_FLAGS}. Without those, the usual scalings are tried."
                )
            self.notes.append(f"{seen}. If it should do better, it is fed or read wrongly: see {_FLAGS}.")
        return agrees

    def _ask_again(self) -> str:
        return " Add --overwrite to ask it again once it is working." if self.suspect.remote else ""
