"""Whether `verify` would find the mark in one of an audit's own clones."""

from dataclasses import replace

import torch
from torch import nn

from cloneward.data.images import Dataset
from cloneward.evaluation.result import MarkFound
from cloneward.options.verify import DEFAULT_PROBES
from cloneward.progress import Progress
from cloneward.targets.base import Target
from cloneward.targets.oracle import top_label
from cloneward.verification.keyed import Keyed
from cloneward.verification.probes import Probes, ProbeSources, choose_probes
from cloneward.verification.statistics import Replies, key_tests


def is_marked(target: Target) -> bool:
    return (keyed := Keyed.of(target)) is not None and keyed.mark is not None


def probes_for(target: Target, data: Dataset, device: torch.device, progress: Progress) -> Probes:
    """With no pool and no training images: an owner would not have the very images that a thief holds."""
    keyed = Keyed.of(target)
    assert keyed is not None
    keyed = replace(keyed, model=keyed.model.on(device))
    return choose_probes(
        keyed, ProbeSources.gather(replace(data, train=None), None), DEFAULT_PROBES, False, progress
    )


@torch.no_grad()
def find_mark(clone: nn.Module, target: Target, probes: Probes) -> MarkFound:
    keyed, device = Keyed.of(target), next(clone.parameters()).device
    assert keyed is not None
    answers = torch.cat([clone(batch.to(device)).cpu() for batch in probes.images.batches()])
    answers = answers.nan_to_num(0, 0, 0).softmax(1)
    shown, labels = (
        key_tests(keyed, probes, Replies.of(probes, rows))[0] for rows in (answers, top_label(answers))
    )
    return MarkFound(p_value=shown.p_value, p_value_of_labels=labels.p_value, queries=len(probes))
