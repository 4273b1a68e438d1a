"""Solve for the width of a tie, on images that the model has not seen.

Counting the errors among a few dozen ties would give mostly noise. So the model's probabilities are
calibrated on all the images, and a tie costs half of what its two classes' chances then differ by. A rare
class has too few images even for that, so its decisions are never ties.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.data.images import Images
from cloneward.decisions import class_weights, decide
from cloneward.hardening.cost import rare_classes
from cloneward_runtime.outputs import Outputs
from cloneward_runtime.ties import NEAR, TieBreaks, cosines, fingerprint_of, tie_key, tilted

_SPENT = 0.8
"""Of the points that the defense leaves. The rest is kept in hand, since the cost is an estimate."""
_MOST_TIED, _WIDEST = 0.08, 3.0
"""The largest share of ties, since keeping one takes time, and the largest gap once it is calibrated."""
_DEVIATIONS = 1.28
"""For 90% confidence, as the defense's own cost has."""
_COMPARED, _SAME, _TOLD_APART = 200, 0.999, 0.95


def solve_ties(
    outputs: Outputs, images: Images, threshold: float | None, key: bytes, max_drop: float, spent: float
) -> TieBreaks | None:
    """Spend on tie-breaks what is left after a defense `spent` some points in validation, if any can tie."""
    undefended, served = torch.from_numpy(outputs.undefended), torch.from_numpy(outputs.replies)
    decided = decide(undefended, threshold)
    labels = decided if images.labels is None else images.labels
    lost = (decided == labels).double() - (decide(served, threshold) == labels).double()
    test_drop = 100 * max(float(lost.mean()), float(class_weights(labels) @ lost), 0)
    left = max_drop - (test_drop + max(spent, 0)) / 2
    if left <= 0 or (undefended.count_nonzero(1) == 1).all():
        return None

    spared = rare_classes(labels, undefended.shape[1])
    rows, gaps, drops = _closest(undefended, images.labels, threshold, spared)
    # A width that few test images fall within may take in many more new ones.
    seen = torch.arange(1, len(drops))
    margins = ((seen + 1 + _DEVIATIONS * (seen + 1).sqrt()) / seen).clamp_min(1 / _SPENT)
    count = int(((margins * drops[:-1] <= left) * seen).max()) if len(seen) else 0
    width, drop = float(gaps[count]), float(drops[count - 1])
    if not count:  # too few images to show a tie
        drop = min(_SPENT * left, float(drops[0]) / 2)
        width *= drop / float(drops[0]) if drop else 0.5
    batches = images[rows[: max(count, _COMPARED)]].batches()
    prints = np.stack([fingerprint_of(image) for batch in batches for image in batch.numpy()])
    alike = np.tril(cosines(prints, prints), -1)
    # Where many distinct images look alike, as before a fixed camera, a copy must be more alike still.
    nearest = alike.max(1, where=alike < _SAME, initial=0)
    near = max(NEAR, (1 + float(np.quantile(nearest, _TOLD_APART))) / 2)
    share = float((alike[:count].max(1) <= near).sum()) / len(images)
    return TieBreaks(tie_key(key), width, share, drop, threshold, near, spared=spared)


def _closest(
    answers: Tensor, labels: Tensor | None, threshold: float | None, spared: list[int]
) -> tuple[Tensor, ...]:
    """Rank the images by their gaps. For those that may tie and the next, give the gap and the cost so far.

    That is in points of accuracy or of balanced accuracy, whichever is more. Without labels, of agreement.
    """
    top = torch.from_numpy(tilted(answers.numpy(), threshold)).double().log().topk(2)
    is_spared = torch.isin(top.indices[:, 0], torch.tensor(spared))
    gaps, rows = (top.values[:, 0] - top.values[:, 1]).masked_fill(is_spared, torch.inf).sort(stable=True)
    if labels is None:
        labels, chances, scale = top.indices[:, 0], F.one_hot(top.indices[:, 0], answers.shape[1]), 1.0
    else:
        chances, scale = _calibrated(answers, labels)
    count = min(int(_MOST_TIED * len(rows)), int((scale * gaps < _WIDEST).sum())) + 1
    pairs, gaps = top.indices[rows[:count]], gaps[:count].clamp_max(_WIDEST / scale)
    weights = torch.zeros(answers.shape[1]).double().index_put((labels,), class_weights(labels))
    halves = chances[rows[:count]].gather(1, pairs) * torch.tensor([0.5, -0.5]).double()
    plain, balanced = halves.sum(1) / len(rows), (halves * weights[pairs]).sum(1)
    # With a threshold or uneven classes, one tie gains or loses much. Together they lose as their gaps grow.
    trends = [(each @ gaps) / (gaps @ gaps + 1e-12) * gaps for each in (plain, balanced)]
    losses = torch.stack(trends if threshold and not spared else [plain, *trends])
    return rows, gaps, 100 * losses.cumsum(1).amax(0).clamp_min(0).cummax(0).values


@torch.enable_grad()
def _calibrated(answers: Tensor, labels: Tensor) -> tuple[Tensor, float]:
    """Temperature scaling (Guo et al., 2017), with Platt's offset for two classes. Also gives the scale."""
    logits, classes = answers.double().clamp_min(1e-38).log(), answers.shape[1]
    offsets = torch.arange(classes) * (classes == 2)
    fitted = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.LBFGS([fitted], line_search_fn="strong_wolfe")

    def scaled() -> Tensor:
        return fitted[0].exp() * logits + fitted[1] * offsets

    def loss() -> Tensor:
        optimiser.zero_grad()
        # The penalty keeps the scale finite for a model that makes no error.
        total = F.cross_entropy(scaled(), labels, reduction="sum") + fitted.square().sum() / 8
        total.backward()
        return total

    optimiser.step(loss)
    return scaled().detach().softmax(1), float(fitted[0].detach().exp())
