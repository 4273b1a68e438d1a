"""Which of a suspect's classes stands for each of the model's, judged without the key."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.targets.scores import centred_logits

_MOST_MATCHED = 5000
_SHARPNESS, _ROUNDS = 30, 50


def expected_classes(names: Sequence[str] | None, theirs: Sequence[str] | None, classes: int) -> Tensor:
    """By name where the suspect uses most of the model's names, and otherwise in order."""
    places = {name: place for place, name in enumerate(theirs or ())}
    by_name = torch.tensor([places.get(name, -1) for name in names or ()])
    return (
        by_name if len(by_name) == classes and (by_name >= 0).sum() > classes / 2 else torch.arange(classes)
    )


def match_classes(truth: Tensor, answers: Tensor, expected: Tensor) -> Tensor:
    """For each column of `truth`, the column of `answers` that follows it best, or -1 if none is left."""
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


def _correlations(ours: Tensor, theirs: Tensor) -> Tensor:
    return F.normalize(ours - ours.mean(0), dim=0).T @ F.normalize(theirs - theirs.mean(0), dim=0)
