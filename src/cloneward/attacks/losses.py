"""Losses between a clone's logits and the target's answers, one value an image."""

import torch
import torch.nn.functional as F
from torch import Tensor

_SMALLEST = torch.finfo(torch.float32).tiny


def recover_logits(probabilities: Tensor) -> Tensor:
    """The target's logits less their mean (DFME). An exact zero counts as the smallest float."""
    logs = probabilities.clamp_min(_SMALLEST).log()
    return logs - logs.mean(1, keepdim=True)


def logit_distance(logits: Tensor, probabilities: Tensor) -> Tensor:
    return (logits - recover_logits(probabilities)).abs().mean(1)


def cross_entropy(logits: Tensor, probabilities: Tensor) -> Tensor:
    return -(probabilities * F.log_softmax(logits, 1)).sum(1)


def kl_divergence(logits: Tensor, probabilities: Tensor) -> Tensor:
    return cross_entropy(logits, probabilities) + torch.xlogy(probabilities, probabilities).sum(1)
