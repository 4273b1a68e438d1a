"""Finding the answers that one linear head explains, among others that it cannot."""

import torch
import torch.nn.functional as F
from torch import Tensor

_AXES, _ROWS_FOR_AXES = 384, 1000
_SHRINKING = 0.7
_SMALLEST_SHARE = 0.03
_GOOD_FIT = 0.85


def fitting_rows(features: Tensor, targets: Tensor) -> Tensor:
    """Trimmed least squares: fit, keep fewer of the best-fitting rows, and again, until those fit well.

    A row is judged by a fit that leaves it out, and a discarded row may come back.
    """
    rows, centred = torch.arange(len(features), device=features.device), features - features.mean(0)
    if len(rows) < 20:
        return rows
    sample = centred[:: -(-len(rows) // _ROWS_FOR_AXES)]
    variances, directions = (part[..., -_AXES:] for part in torch.linalg.eigh(sample @ sample.T))
    reduced = centred @ (
        sample.T @ (directions / (variances.clamp_min(0) + 1e-6 * variances[-1] + 1e-12).sqrt())
    )
    reduced = F.pad(reduced / (reduced.square().sum(1).mean().sqrt() + 1e-12), (0, 1), value=3)
    targets = targets - targets.mean(0)
    best_fit, best_rows = -1.0, rows
    while len(rows) >= max(_SMALLEST_SHARE * len(features), 10):
        fits = F.cosine_similarity(_unseen_predictions(reduced, targets, rows), targets)
        if (fit := float(fits[rows].quantile(0.1))) > best_fit:
            best_fit, best_rows = fit, rows
        if fit > _GOOD_FIT:
            break
        rows = fits.topk(int(_SHRINKING * len(rows))).indices
    return best_rows


def _unseen_predictions(features: Tensor, targets: Tensor, rows: Tensor) -> Tensor:
    """Ridge regression on `rows`. Each of those is predicted from the others."""
    known = features[rows]
    inverse = torch.linalg.inv(known.T @ known + 0.3 * torch.eye(known.shape[1], device=known.device))
    predicted = features @ (inverse @ (known.T @ targets[rows]))
    leverage = (known @ inverse * known).sum(1, keepdim=True)
    predicted[rows] = (predicted[rows] - leverage * targets[rows]) / (1 - leverage)
    return predicted
