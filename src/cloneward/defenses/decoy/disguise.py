"""Making a decoy look like a true answer: in its digits, in how they vary, and in its confidence."""

import torch
from torch import Tensor, nn

from cloneward.defenses.common.probabilities import TINY, normalised
from cloneward.targets.base import Target
from cloneward.targets.local import WrappedTarget
from cloneward.targets.oracle import top_label

DITHER, COARSE_DITHER = 1e-4, 4e-4
"""The most by which a served probability is changed, as a share of itself. Decoys whose classes were
gathered magnify the last bits of the features more, and need the second."""
_UNLIMITED = 1e30
UNDERFLOW = 110.0
"""A logit this far below the top one has a probability of exactly 0 in float32."""
_KNOTS, _RANKS = 33, 8
_STEP = 0.01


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
    for step in sorted(steps, reverse=True):
        if step > 5e-7 * largest and ((values / step - (values / step).round()).abs() < 0.05).all():
            return step
    return 0.0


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
    others = rows.shape[1] - 1
    top = ((rows.amax(1, keepdim=True) / _STEP).round() * _STEP).clamp(1 / rows.shape[1] + _STEP, 1)
    return torch.where(top_label(rows) > 0, top, (1 - top) / others)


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
