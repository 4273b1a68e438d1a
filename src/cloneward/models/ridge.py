"""Ridge regression on features that come in groups, each with a penalty of its own."""

from collections.abc import Sequence

import torch
from torch import Tensor

_ROWS_FOR_PENALTIES = 800
_LEAST_VARIANCE = 0.002


def fit_ridge(features: Tensor, targets: Tensor, widths: Sequence[int]) -> tuple[Tensor, float]:
    """Return weights from centred features to centred targets, and the variance that they explain unseen.

    A group that does not explain the targets fades out, so a poor backbone does no harm beside a good one.
    """
    scale, noise, explained = _likeliest_prior(features, targets, widths)
    used, weights = scale > 0, features.new_zeros(features.shape[1], targets.shape[1])
    weights[used] = scale[used, None] * solve_ridge(features[:, used].mul_(scale[used]), targets, noise)
    return weights, explained


def _likeliest_prior(features: Tensor, targets: Tensor, widths: Sequence[int]) -> tuple[Tensor, float, float]:
    """Each feature's scale and the noise by the marginal likelihood (MacKay, 1992), and what they explain."""
    sizes = group_sizes(features, widths)
    rows = slice(None, None, -(-len(features) // _ROWS_FOR_PENALTIES))
    features, targets = features[rows], targets[rows]
    groups = features.split(list(widths), 1)
    grams = (group @ group.T / size for group, size in zip(groups, sizes, strict=True))
    kernels = torch.stack([*grams, torch.eye(len(targets), device=targets.device)]).flatten(1)
    variances = kernels.new_full((len(kernels),), 1 / len(widths))
    variances[-1] = 0.3
    for _ in range(8):
        inverse = torch.cholesky_inverse(torch.linalg.cholesky((variances @ kernels).view(len(targets), -1)))
        duals = inverse @ targets
        explained, expected = kernels @ (duals @ duals.T).flatten(), kernels @ inverse.flatten()
        variances = (variances * (explained / expected).nan_to_num(0, 0, 0)).clamp_min(1e-20)
        variances /= variances[:-1].sum()
        variances[-1].clamp_(0.01, 100)  # some noise keeps the system well conditioned in float32
    shares = variances[:-1].where(variances[:-1] > _LEAST_VARIANCE, 0)
    missed = (duals / inverse.diagonal()[:, None]).square().sum() / targets.square().sum().clamp_min(1e-20)
    return per_feature((shares / sizes).sqrt(), widths), float(variances[-1]), 1 - float(missed)


def group_sizes(features: Tensor, widths: Sequence[int]) -> Tensor:
    """Return the mean squared length of each group of features."""
    squares = torch.stack([group.norm() ** 2 for group in features.split(list(widths), 1)])
    return squares / len(features) + 1e-8


def per_feature(values: Tensor, widths: Sequence[int]) -> Tensor:
    """Repeat each group's value for every feature in the group."""
    return values.repeat_interleave(torch.tensor(widths, device=values.device))


def leave_one_out(features: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """Return what ridge regression with a bias predicts for each row when it is fitted on the others."""
    gram = features @ features.T + 10  # a constant feature, so large that it is hardly penalised
    gram.diagonal().add_(penalty)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
    return targets - inverse @ targets / inverse.diagonal()[:, None]


def solve_ridge(features: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """Solve a ridge regression through its rows or through its columns, whichever are fewer."""
    wide = len(features) < features.shape[1]
    gram = features @ features.T if wide else features.T @ features
    gram.diagonal().add_(penalty)
    factor = torch.linalg.cholesky(gram)
    if wide:
        return features.T @ torch.cholesky_solve(targets, factor)
    return torch.cholesky_solve(features.T @ targets, factor)
