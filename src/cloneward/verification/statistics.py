"""How far a suspect's answers lean the way that the key pushed them, and the chance of that by luck.

Each statistic is computed from the probes and the suspect without the part of the key that it tests. Its
law over fresh keys is then known, whatever the suspect is, as long as it is independent of the key.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.defenses.decoy.guard import DecoyGuard
from cloneward.models.ridge import solve_ridge
from cloneward.randomness import generator
from cloneward.targets.base import Target
from cloneward.targets.oracle import centred_logits, top_label
from cloneward.verification.probes import Keyed, Probes
from cloneward.verification.record import SMALLEST_P, KeyTest

_MOST_MATCHED = 5000
_SHARPNESS, _ROUNDS = 30, 50
_STRAY = 0.02
_NAMES_A_KEY = 2**14
"""How many clients' names an owner could try in the time of one slow draw."""
_SIGNS_OVER_NORMAL = 3.18
"""The tail of a sum with random signs is at most this times the normal (Bentkus and Dzindzalieva, 2015)."""
_MOST_LEARNT, _PENALTY, _SURENESS = 1000, 0.01, 10
_SUSPICIOUS, _DAMNING = 3.3, 4.5
"""A control's scores that luck gives to one key in a thousand, and in a hundred thousand."""
Scores = dict[tuple[str, str | None], float]


def expected_classes(model: Target, suspect: Target) -> Tensor:
    """Guess a suspect's classes by name where it uses most of the model's, and otherwise in order."""
    places = {name: place for place, name in enumerate(suspect.class_names or ())}
    by_name = torch.tensor([places.get(name, -1) for name in model.class_names or ()])
    is_usable = len(by_name) == model.classes and (by_name >= 0).sum() > model.classes / 2
    return by_name if is_usable else torch.arange(model.classes)


def match_classes(truth: Tensor, answers: Tensor, expected: Tensor) -> Tensor:
    """Find, for each column of `truth`, the column of `answers` that follows it best, or -1."""
    expected = expected.where(expected < answers.shape[1], -1)
    if max(truth.shape[1], answers.shape[1]) > _MOST_MATCHED:
        return expected
    fit = (_correlations(truth, answers) + _correlations(centred_logits(truth), centred_logits(answers))) / 2
    # Classes that look alike stay as expected, unless the answers say otherwise by more than their noise.
    fit[expected >= 0, expected[expected >= 0]] += 0.02 + 1 / len(truth) ** 0.5
    plan = _SHARPNESS * fit
    for _ in range(_ROUNDS):  # Sinkhorn's scaling, after which a greedy choice is seldom wrong
        plan = plan.log_softmax(0).log_softmax(1)
    matched = torch.full((len(plan),), -1)
    while plan.isfinite().any():
        best = plan.argmax(1)
        mutual = (plan.argmax(0)[best] == torch.arange(len(plan))) & plan.amax(1).isfinite()
        matched[mutual] = best[mutual]
        plan[mutual], plan[:, best[mutual]] = -torch.inf, -torch.inf
    return matched


def likeliest_order(seen: Sequence[tuple[Tensor, Tensor]], expected: Tensor) -> Tensor:
    """Match the classes from few answers: they stay as expected, unless another order is much likelier."""
    truth, answers = map(torch.cat, zip(*seen, strict=True))
    expected = expected.where(expected < answers.shape[1], -1)
    matched, named = match_classes(truth, answers, expected), top_label(answers)
    before = ((in_model_order(named, expected) * truth).sum(1) + _STRAY).log()
    after = ((in_model_order(named, matched) * truth).sum(1) + _STRAY).log()
    moved = len(answers.argmax(1)[before != after].unique())
    return matched if (after - before).sum() > moved * (1 + math.log(len(expected))) else expected


def in_model_order(answers: Tensor, matched: Tensor) -> Tensor:
    """Return a suspect's scores for the model's classes, with 0 for any that it lacks."""
    return F.pad(answers, (0, 1))[:, matched.where(matched < answers.shape[1], -1)]


def are_labels(answers: Tensor) -> bool:
    """Tell whether answers show only a class."""
    return bool((answers.amax(1) == 1).all())


def _correlations(ours: Tensor, theirs: Tensor) -> Tensor:
    return F.normalize(ours - ours.mean(0), dim=0).T @ F.normalize(theirs - theirs.mean(0), dim=0)


@dataclass(frozen=True)
class Replies:
    """A suspect's answers to the probes, in the model's order of classes."""

    rows: Tensor
    """A column for each class that both have."""
    classes: Tensor
    """The model's number for each column."""
    matched: Tensor
    """The suspect's number for each of the model's classes, or -1."""
    labels_only: bool

    @classmethod
    def of(cls, probes: Probes, answers: Tensor, expected: Tensor | None = None) -> "Replies":
        truth = probes["truth"]
        expected = torch.arange(truth.shape[1]) if expected is None else expected
        # A thief who was given decoys has not learnt the true answers to those images.
        passed = ~probes.readings.get("rejected", torch.zeros(len(truth), dtype=torch.bool))
        matched = match_classes(truth[passed], answers[passed], expected) if passed.any() else expected
        classes = ((matched >= 0) & (matched < answers.shape[1])).nonzero()[:, 0]
        return cls(answers[:, matched[classes]], classes, matched, are_labels(answers))

    def residuals(self, probes: Probes, explained_by: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """For each source, its rows and what these probabilities leave unexplained of their replies."""
        for _, rows in probes.by_source():
            replies = self.rows[rows] if self.labels_only else centred_logits(self.rows[rows])
            replies = _centred(replies.double())
            known = [centred_logits(answers[rows][:, self.classes]).double() for answers in explained_by]
            if self.labels_only:  # about the chance that a good clone names each class
                known = [(2 * logits / (logits.std() + 1e-9)).softmax(1) for logits in known]
            basis = torch.stack([_centred(columns).flatten() for columns in known], 1)
            yield rows, replies - (basis @ (basis.pinverse(1e-6) @ replies.flatten())).view_as(replies)


def mark_direction(probes: Probes, replies: Replies, decoy: DecoyGuard | None = None) -> Tensor:
    """Return the W of length 1 that the replies point to. Its product with a fresh W is standard normal.

    Decoys may be used here, since they come from other streams of the key than any W does.
    """
    known = [probes["truth"]]
    if decoy is not None:
        decoys = decoy.decoys(probes["scaled"], probes["scores"]).softmax(1)
        known.append(torch.where(probes["rejected"][:, None], decoys, probes["truth"]))
    codes = probes["code"].double()
    direction = codes.new_zeros(codes.shape[1], probes["truth"].shape[1])
    # The suspect's own errors differ from source to source and the mark does not, so each has an equal say.
    for rows, residuals in replies.residuals(probes, known):
        direction[:, replies.classes] += _leaning(codes[rows] - codes[rows].mean(0), residuals)
    if not direction.any():  # the replies point nowhere, and any fixed direction keeps the law
        direction = torch.randn(direction.shape, generator=generator("no direction")).double()
    return direction / direction.norm()


def _leaning(codes: Tensor, residuals: Tensor) -> Tensor:
    """How the residuals follow the codes, with length 1 unless they do not at all."""
    # Halfway to least squares, which would give rare directions of the code too much say.
    variances, axes = torch.linalg.eigh(codes.T @ codes)
    leaning = axes * (variances + 0.1 * variances.mean() + 1e-9).rsqrt() @ axes.T @ codes.T @ residuals
    # Otherwise the few classes that a poor clone favours would drown the rest.
    sizes = leaning.square().sum(0)
    leaning /= (sizes + 0.1 * sizes.mean()).sqrt().clamp_min(1e-30)
    return leaning / leaning.norm().clamp_min(1e-30)


def decoy_score(probes: Probes, replies: Replies, decoy: DecoyGuard) -> float:
    """Return a sum whose terms a fresh key would give fair and independent signs, over its deviation."""
    residuals = torch.zeros(probes["truth"].shape)
    for rows, unexplained in replies.residuals(probes, [probes["truth"]]):
        # A source counts for more where the suspect follows the model more closely.
        spread = (unexplained.square().mean() + 1e-6).sqrt()
        residuals[rows[:, None], replies.classes] = (unexplained / spread).float()
    rejected = probes["rejected"]
    terms = decoy.decoys.signed_terms(
        probes["scaled"][rejected], probes["scores"][rejected], residuals[rejected], not decoy.gathers_classes
    )
    return float(terms.sum() / terms.norm().clamp_min(1e-30))


@torch.no_grad()
def key_scores(keyed: Keyed, probes: Probes, replies: Replies, clients: Sequence[str]) -> Scores:
    """Score each keyed part and each client's own mark."""
    scores: Scores = {}
    if keyed.mark is not None:
        direction = mark_direction(probes, replies, keyed.decoy)
        for client in (None, *clients):
            scores["watermark", client] = float((direction * keyed.mark.weights_of(client)).sum())
    if keyed.decoy is not None:
        scores["decoys", None] = decoy_score(probes, replies, keyed.decoy)
    return scores


def key_tests(keyed: Keyed, probes: Probes, replies: Replies, clients: Sequence[str] = ()) -> list[KeyTest]:
    """Test each keyed part and each client's own mark, and return the smallest p-value first."""
    scores, tests = key_scores(keyed, probes, replies, clients), []
    kinds = len({(part, client is None) for part, client in scores})
    for (part, client), score in scores.items():
        tail = min(1, normal_tail(score) * (_SIGNS_OVER_NORMAL if part == "decoys" else 1))
        tries = kinds * (1 if client is None else max(len(clients), _NAMES_A_KEY))
        if keyed.mark is None or keyed.mark.seed is None:  # test 1 counts only the names that it is given
            tries = len(scores)
        # Šidák's correction: the chance that the best of so many independent tests does as well.
        p_value = max(-math.expm1(tries * math.log1p(-tail)), SMALLEST_P) if tail < 1 else 1.0
        tests.append(KeyTest(of=part, client=client, z=score, p_value=p_value))
    return sorted(tests, key=lambda test: (test.p_value, -test.z))


@torch.no_grad()
def controlled(tests: list[KeyTest], keyed: Keyed, probes: Probes, labels_only: bool) -> Iterator[KeyTest]:
    """Put two models that never saw a served answer through the tests, and void each that one of them passes.

    Models that owe nothing to the key still depart from the owner's in like ways, so a file or probes that
    were bent towards some of them accuse these too. One is a student of the unmarked model. The other learns
    only the classes of the owner's own images.
    """
    student = _fitted(probes["scaled"], centred_logits(probes["truth"]), torch.arange(len(probes)))
    from_labels = _fitted(probes["scaled"], _SURENESS * top_label(probes["truth"]), probes.own_rows())
    clients = [test.client for test in tests if test.client is not None]
    shown = [top_label(rows) if labels_only else rows for rows in (student, from_labels)]
    scores = [key_scores(keyed, probes, Replies.of(probes, rows), clients) for rows in shown]
    for test in tests:
        best = max(each[test.of, test.client] for each in scores)
        is_void = best > min(max(test.z / 2, _SUSPICIOUS), _DAMNING)
        yield test.beside_control(min(1, len(scores) * normal_tail(best)), is_void)


def _fitted(features: Tensor, logits: Tensor, rows: Tensor) -> Tensor:
    """The answers of a linear head that learnt these rows, with a penalty too strong to memorise them."""
    rows = rows[:_MOST_LEARNT]
    features, mean = features - features[rows].mean(0), logits[rows].mean(0)
    penalty = _PENALTY * float(features[rows].square().sum()) + 1e-6
    return (features @ solve_ridge(features[rows], logits[rows] - mean, penalty) + mean).softmax(1)


def normal_tail(score: float) -> float:
    """Return the chance that a standard normal number exceeds this score."""
    return math.erfc(score / math.sqrt(2)) / 2


def _centred(rows: Tensor) -> Tensor:
    rows = rows - rows.mean(1, keepdim=True)
    return rows - rows.mean(0)
