"""Answers that look like the model's, and say nothing about the image.

A decoy is a function of the features and the key. It never reads the model's answer to that image,
since even the sorted scores would let a thief trace the true boundaries.

The key scatters answers that the model gave to other foreign images over the space of features, and a
decoy blends those that lie nearest. So decoys have the true answers' confidence, favour the same classes
and span the same subspace. A hash would not do, as true answers would be the only ones to survive a small
change of the image. Nor would one linear function: a thief would learn it, and keep the answers that
depart from it. A small linear part is there all the same, or the decoys would average out in a clone.

A decoy is then made to look like a true answer in its digits, in how they vary, and in its confidence.
"""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cloneward.defenses.common.features import steadiest_axes, unit
from cloneward.defenses.common.keyed_random import keyed_normal, keyed_uniform
from cloneward.defenses.common.probabilities import TINY, normalised
from cloneward.targets.base import Target
from cloneward.targets.local import WrappedTarget
from cloneward.targets.oracle import centred_logits, top_label

SOURCES = ("pool", "scenes", "families", "noise", "borderline")
"""Kinds of foreign image. The model answers each in its own way, and so do the decoys."""

_CODE, _SHORT_CODE = 128, 32
_SHARPNESS = 4.0
"""Makes a decoy move under a mild shift about as far as a true answer does."""
_LINEAR_PART = 0.3
_FADING, _COARSE_SHARPNESS, _LAYOUTS = 4, 90, 32
_MOST_STORED_SCORES = 2**20
_UNLIMITED = 1e30
UNDERFLOW = 110.0
"""A logit this far below the top one has a probability of exactly 0 in float32."""
_KNOTS, _RANKS = 33, 8
_STEP = 0.01


class DecoyAnswers(nn.Module):
    """It makes a decoy's logits from an image's features, by blending stored answers."""

    def __init__(self, width: int, classes: int, answers: int) -> None:
        super().__init__()
        self.code, sources = min(_CODE, width), len(SOURCES)
        self.short = min(_SHORT_CODE, self.code)
        answers = min(answers, max(_MOST_STORED_SCORES // classes, 1))
        # From scaled features to a code whose first numbers small changes hardly move.
        self.projection = nn.Buffer(torch.zeros(width, self.code))
        # From the code and the gate's score to the log-odds of each source.
        self.source_weights = nn.Buffer(torch.zeros(self.code + 1, sources))
        self.source_biases = nn.Buffer(torch.zeros(sources))
        self.code_centres = nn.Buffer(torch.zeros(sources, self.code))
        self.code_gains = nn.Buffer(torch.zeros(sources, self.code))
        # Where the key put each stored answer, as a direction of the short code.
        self.places = nn.Buffer(torch.zeros(self.short, answers))
        # Each source's centred logits less their mean, side by side. The last rows are the linear part.
        self.stored = nn.Buffer(torch.zeros(answers + self.code, sources * classes))
        self.means = nn.Buffer(torch.zeros(sources, classes))

    def forward(self, scaled: Tensor, scores: Tensor) -> Tensor:
        shares, weights = self._weights(scaled, scores)
        blends = (weights @ self.stored).reshape(-1, *self.means.shape)
        return shares @ self.means + (unit(shares)[:, :, None] * blends).sum(1)

    def _weights(self, scaled: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """How much each image draws on each source, and on each stored row."""
        code = scaled @ self.projection
        shares = torch.addmm(self.source_biases, _with_score(code, scores), self.source_weights).softmax(1)
        code = (code - shares @ self.code_centres) * (shares @ self.code_gains)
        nearness = (unit(code[:, : self.short]) @ self.places).softmax(1)
        # Weights of length 1, and not of sum 1, keep a blend as far from the mean as its parts are.
        return shares, torch.cat([unit(nearness), unit(code)], 1)

    def signed_terms(self, scaled: Tensor, scores: Tensor, residuals: Tensor, scattered: bool) -> Tensor:
        """The agreement of these decoys with `residuals`, in terms whose signs the key chose by fair coins.

        Each row of the linear part is as likely as its negative. If the answers are still `scattered`, and
        not gathered by class, two places are also as likely to have been swapped.
        """
        shares, weights = self._weights(scaled, scores)
        pulls = weights.T @ (unit(shares)[:, :, None] * residuals[:, None]).flatten(1)
        linear = (pulls * self.stored)[-self.code :].view(-1, self.means.shape[1]).sum(1)
        paired = self.places.shape[1] // 2 * 2 * scattered
        swapped = (pulls[:paired:2] - pulls[1:paired:2]) * (self.stored[:paired:2] - self.stored[1:paired:2])
        return torch.cat([linear, swapped.sum(1) / 2])

    def was_made_from(self, key: bytes) -> bool:
        """Fitting scales the places, but never turns their signs."""
        return bool((keyed_normal(key, "places", *self.places.shape) * self.places.cpu() >= 0).all())

    def fit(self, key: bytes, examples: Mapping[str, tuple[Tensor, Tensor, Tensor]], changes: Tensor) -> None:
        """From the scaled features, scores and answers of some sources, and how shifts change features."""
        scaled = torch.cat([features for features, _, _ in examples.values()])
        self.projection.copy_(steadiest_axes(scaled - scaled.mean(0), changes, self.code))
        places = F.normalize(keyed_normal(key, "places", *self.places.shape), dim=0)
        self.places.copy_(_SHARPNESS * self.short**0.5 * places)
        described = {}
        for name, (features, scores, answers) in examples.items():
            source, code = SOURCES.index(name), features @ self.projection
            described[source] = _with_score(code, scores)
            self.code_centres[source] = code.mean(0)
            self.code_gains[source] = 1 / (code.std(0, correction=0) + 0.01)
            self._store(key, source, _logits_of(answers))
        self._tell_sources_apart(described)

    def gather_classes(self, key: bytes, scaled: Tensor, scores: Tensor, labels: Tensor) -> None:
        """Give each class one region of the first few numbers of the code, which a clone learns quickly.

        By luck a layout may get whole classes of these honest images right, so the worst of 32 is kept.
        That gives away five bits at most.
        """
        ranks = torch.arange(self.code, device=scaled.device)
        fading = (-ranks / _FADING).exp()
        self.code_gains.mul_(torch.where(ranks < self.short, fading, 0.1))
        directions = F.normalize(self.places * fading[: self.short, None], dim=0)
        self.places.copy_(_COARSE_SHARPNESS * directions)
        answers = self.stored.view(-1, *self.means.shape)[: directions.shape[1]]
        unsorted = answers.clone()

        def agreement_after(layout: int) -> int:
            weights = keyed_normal(key, f"layout {layout}", self.short, self.means.shape[1]).to(scaled)
            votes = (directions.T * fading[: self.short]) @ weights
            for source, rows in enumerate(unsorted.unbind(1)):
                classes = (rows + self.means[source]).argmax(1)
                places = _with_shares_of(classes, votes).argsort(stable=True)
                answers[places, source] = rows[classes.argsort(stable=True)]
            return int((self(scaled, scores).argmax(1) == labels).sum())

        agreement_after(min(range(_LAYOUTS), key=agreement_after))

    def match_spread(self, scaled: Tensor, scores: Tensor, answers: Tensor) -> None:
        """Neighbours of one class add up to more than a true answer would, so this scales them down."""
        logits = _logits_of(answers)
        self.stored.mul_(logits.var(0).sum().sqrt() / (self(scaled, scores).var(0).sum().sqrt() + 1e-9))

    def _store(self, key: bytes, source: int, logits: Tensor) -> None:
        self.means[source] = logits.mean(0)
        logits, name = logits - logits.mean(0), SOURCES[source]
        order = keyed_uniform(key, f"order {name}", len(logits)).argsort()
        answers = logits[order[torch.arange(self.places.shape[1]) % len(order)]]
        # Random sums of true logits have their covariance, and never leave their subspace.
        weights = keyed_normal(key, f"sums {name}", self.code, len(logits)).to(logits)
        sums = weights @ logits / len(logits) ** 0.5
        rows = torch.cat([(1 - _LINEAR_PART**2) ** 0.5 * answers, _LINEAR_PART * sums])
        self.stored.view(len(rows), len(SOURCES), -1)[:, source] = rows

    def _tell_sources_apart(self, described: Mapping[int, Tensor]) -> None:
        """Linear discriminant analysis. A source with no examples is never chosen."""
        within = torch.cat([rows - rows.mean(0) for rows in described.values()])
        covariance = within.T @ within / len(within)
        covariance.diagonal().add_(0.01)
        self.source_biases.fill_(-1e9)
        for source, rows in described.items():
            self.source_weights[:, source] = weights = torch.linalg.solve(covariance, rows.mean(0))
            self.source_biases[source] = math.log(len(rows)) - rows.mean(0) @ weights / 2


def _logits_of(answers: Tensor) -> Tensor:
    """In a very sure model a zero was not cut off: it underflowed, and lies far below the other scores."""
    if not ((answers > 0) & (answers < TINY)).any():
        return centred_logits(answers)
    logs = answers.log().clamp_min(-UNDERFLOW)
    return logs - logs.mean(1, keepdim=True)


def _with_shares_of(classes: Tensor, votes: Tensor) -> Tensor:
    """The winners of these votes, once each class is biased so that it wins about as often as it occurs."""
    wanted, biases = classes.bincount(minlength=votes.shape[1]) + 1, torch.zeros_like(votes[0])
    for _ in range(30):
        biases += 0.1 * (wanted / ((10 * (votes + biases)).softmax(1).sum(0) + 1)).log()
    return (votes + biases).argmax(1)


def _with_score(code: Tensor, scores: Tensor) -> Tensor:
    """The score of an outlier can be huge, and matters only near the threshold."""
    return torch.cat([code, (1 + (-scores).relu()).log()[:, None]], 1)


def dither(rows: Tensor, features: Tensor, secret: Tensor, amount: Tensor) -> Tensor:
    """Change the last digits of every answer, by numbers that any change of the batch draws anew.

    How floats are summed depends on the batch, and not in the same way for the model as for the decoys.
    This is far larger than either difference. It keeps zeros and the top class.

    A caller who sends copies of an image sees the dither alone. So it comes from `secret` numbers, at
    places that only the last bits of the features choose: their size would show the gate's score.
    """
    table, classes = secret.flatten(), torch.arange(rows.shape[1], device=rows.device)
    bits = _fraction(2**16 * torch.stack([features.mean(1), features[:, ::2].mean(1)], 1)) + 0.618
    places = (_fraction(bits.cumsum(0) + 0.414 * bits.sum(0)) * len(table)).long()
    drawn = table[(places[:, :1] + classes) % len(table)] + table[(places[:, 1:] + 3 * classes) % len(table)]
    return normalised(rows * (1 - amount * _fraction(100 * drawn) * (1 - top_label(rows))))


def _fraction(values: Tensor) -> Tensor:
    return values - values.floor()


class Rounding(nn.Module):
    """From logits to probabilities, by way of an output as coarse as the model's own."""

    def __init__(self, model: Target) -> None:
        super().__init__()
        assert isinstance(model, WrappedTarget)
        self.spec = model.output_spec.changed(quantisation=None)
        self.level = nn.Buffer(torch.zeros(()))  # the mean of a row of logits, or the sum of probabilities
        self.step = nn.Buffer(torch.zeros(()))  # of which all outputs are multiples, or 0
        self.precision = nn.Buffer(torch.zeros(()))  # from 1 to the next float in half precision, or 0
        self.floor = nn.Buffer(torch.zeros(()))  # smaller probabilities are cut to 0
        self.last_kept = nn.Buffer(torch.tensor([model.classes - 1]))  # and so are those of a later rank
        self.limits = nn.Buffer(torch.tensor([-_UNLIMITED, _UNLIMITED]))  # at which outputs are clipped

    @classmethod
    def of(cls, model: Target, images: Tensor) -> "Rounding | None":
        """As the model's outputs for these images show it. None if they have all the digits of float32."""
        if not isinstance(model, WrappedTarget) or model.architecture or not model.gives_probabilities:
            return None
        spec, rounding = model.output_spec, cls(model)
        rows = spec.rows(model.backend.run(model.preprocessing(images))[spec.output]).cpu()
        total = 1.0 if spec.single else max(1.0, float(rows.sum(1).median().round()))
        rounding.level.fill_(rows.mean() if spec.kind == "logits" else total)
        rounding.step.fill_(spec.quantisation.scale if spec.quantisation else _common_step(rows))
        halves = [dtype for dtype in (torch.bfloat16, torch.float16) if rows.to(dtype).float().equal(rows)]
        rounding.precision.fill_(torch.finfo(halves[0]).eps if halves else 0)
        rounding.step.clamp_min_(2**-24 * (halves == [torch.float16]))  # its smallest numbers
        if spec.kind == "probabilities" and not spec.single and not rows.all():
            rounding.floor.fill_(rows[rows > 0].min())
            kept = (rows > 0).sum(1)
            rounding.last_kept.fill_(kept.max() - 1 if kept.median() == kept.max() else model.classes - 1)
        ends = torch.stack(rows.aminmax())
        is_limit = (rows.reshape(-1, 1) == ends).float().mean(0) > 0.02
        if spec.kind != "logits":  # these reach 0 and 1 by themselves
            is_limit &= (ends != 0) & (ends != rounding.level)
        rounding.limits.copy_(ends.where(is_limit, rounding.limits))
        return rounding if rounding.step or rounding.precision or rounding.floor or is_limit.any() else None

    def forward(self, logits: Tensor) -> Tensor:
        if self.spec.kind == "probabilities":
            values = self.level * logits.softmax(1)
            values = values * (values >= values.sort(1, descending=True).values[:, self.last_kept])
        elif self.spec.kind == "log-probabilities":
            values = logits.log_softmax(1)
        else:
            values = logits - logits[:, :1] if self.spec.single else logits + self.level
        values = values[:, 1:] if self.spec.single else values
        values = values.maximum(self.limits[0]).minimum(self.limits[1])
        step = (self.precision * 2 ** values.abs().clamp_min(TINY).log2().floor()).maximum(self.step)
        values = torch.where(step > 0, (values / step.clamp_min(TINY)).round() / (1 / step), values)
        if self.spec.kind == "probabilities":
            values = values * (values >= (0.999 * self.floor).minimum(values.amax(1, keepdim=True)))
        return self.spec.probabilities(values)


def _common_step(rows: Tensor) -> float:
    values = rows.double().unique()
    if len(values) < 3:
        return 0.0
    largest, gap = float(values.abs().max()), float(values.diff().min())
    # The smallest gap is a step or a few, and the largest value gives that step more digits.
    steps = [largest / round(parts * largest / gap) for parts in (1, 2, 3) if gap <= largest]
    steps += [10.0**-decimals for decimals in range(7)]
    common = [step for step in steps if ((values / step - (values / step).round()).abs() < 0.05).all()]
    return max((step for step in common if step > 5e-7 * largest), default=0.0)


def telltale(decoys: Tensor, truths: Tensor) -> tuple[float, str]:
    """Return how well the best rule on one statistic of a reply sorts these two sets, and that statistic.

    This is the Kolmogorov-Smirnov distance: the share of one set that the rule keeps, less that of the other.
    """
    of_truths = _statistics(truths)
    return max((_distance(values, of_truths[name]), name) for name, values in _statistics(decoys).items())


def _statistics(rows: Tensor) -> dict[str, Tensor]:
    logs = _logs(rows.cpu()).sort(1, descending=True).values
    found = {"the lowest score": logs[:, -1]}
    for rank in range(1, min(_RANKS, rows.shape[1])):
        found[f"the score of rank {rank + 1}"] = logs[:, rank]
        found[f"the gap after rank {rank}"] = logs[:, rank - 1] - logs[:, rank]
    return found | {"how often a confidence recurs": (logs[:, 0] - logs[:, 1]).sort().values.diff()}


def _distance(first: Tensor, second: Tensor) -> float:
    cuts = torch.cat([first, second])
    below = [torch.searchsorted(side.sort().values, cuts, right=True) / len(side) for side in (first, second)]
    return float((below[0] - below[1]).abs().max())


def _logs(rows: Tensor) -> Tensor:
    return rows.double().log().clamp_min(-UNDERFLOW)


def _margins(logits: Tensor) -> Tensor:
    best = logits.topk(2).values
    return best[:, :1] - best[:, 1:]


def coarsened(rows: Tensor) -> Tensor:
    """Keep each answer's top class, with its probability to two decimals, and spread the rest evenly."""
    top = ((rows.amax(1, keepdim=True) / _STEP).round() * _STEP).clamp(1 / rows.shape[1] + _STEP, 1)
    return torch.where(top_label(rows) > 0, top, (1 - top) / (rows.shape[1] - 1))


class Confidence(nn.Module):
    """It scales each decoy's logits, so that its top class leads by as much as those of true answers do.

    It is `coarse` for a model whose scores have a pattern that decoys cannot copy: see `coarsened`.
    """

    def __init__(self, coarse: bool = False) -> None:
        super().__init__()
        # Matching quantiles of that lead, in decoys and in true answers.
        self.given = nn.Buffer(torch.linspace(0, 1, _KNOTS))
        self.wanted = nn.Buffer(torch.linspace(0, 1, _KNOTS))
        self.coarse = coarse
        self.register_buffer("step", torch.tensor(_STEP) if coarse else None)  # by which a file tells

    def fit(self, logits: Tensor, truths: Tensor) -> None:
        shares, truths = torch.linspace(0, 1, _KNOTS), coarsened(truths) if self.coarse else truths
        for knots, rows in ((self.given, logits), (self.wanted, _logs(truths))):
            knots[1:] = _margins(rows.cpu()).float().quantile(shares)[1:]

    def forward(self, logits: Tensor) -> Tensor:
        margins = _margins(logits)
        passed = ((margins - self.given[:-1]) / (self.given[1:] - self.given[:-1] + TINY)).clamp(0, 1)
        scaled = logits * ((passed @ (self.wanted[1:] - self.wanted[:-1])[:, None]) / (margins + TINY))
        return top_label(logits) * _margins(scaled) if self.coarse else scaled
