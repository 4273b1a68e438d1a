"""The guard in the first release's decoy files, which answers as it did then. Nothing fits one any more."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cloneward.defenses.base import Guard, Model
from cloneward.defenses.common.features import coarse_responses, reduce
from cloneward.defenses.decoy.gate import SHARES, PixelScore, is_below
from cloneward.targets.base import Answers, Target
from cloneward.targets.oracle import top_label

_TABLES = (
    *("filters", "centre", "projection", "directions", "patch_biases", "rows", "columns"),
    *("sensitivities", "classifiers", "bank", "anchors", "usual_contrast"),
)
"""In the order that the model's digest takes them in."""


class FirstDecoyGuard(Guard):
    """A gate on the pixels alone, and decoys from a bank of logits."""

    def __init__(self, defense: Any, model: Target, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.shape, self.mode, self.abstains = model.shape, defense.mode, defense.mode == "abstain"
        self.labels_only = not model.gives_probabilities
        self.gate = PixelScore(model.shape, model.classes)
        self.gate.register_buffer("thresholds", torch.zeros(SHARES + 1))
        self.decoys = nn.Module()
        for name in _TABLES:
            self.decoys.register_buffer(name, state[f"decoys.{name}"])
        self.load_state_dict(state)

    def respond(self, model: Model, images: Tensor, noise: Tensor, clients: Sequence[str] = ()) -> Answers:
        truth, reduced = model(images), reduce(images, self.shape)
        rejected = is_below(self.gate.score(reduced), self.gate.get_buffer("thresholds"), self.strength)
        if self.mode == "count":
            instead = truth
        elif self.mode == "abstain":
            instead = torch.full_like(truth, 1 / truth.shape[1])
        else:
            decoys = _decoys(self.decoys, images, reduced)
            instead = top_label(decoys) if self.labels_only else decoys
        return Answers(torch.where(rejected[:, None], instead, truth), rejected, true_replies=truth)


def _decoys(tables: Any, images: Tensor, reduced: Tensor) -> Tensor:
    """A short code of the image picks a patch, whose classifier blends 16 rows of a bank of logits."""
    fine = ((tables.rows @ images.flatten(1, 2)) * tables.columns).sum(2)
    contrast = (reduced - reduced.mean((1, 2, 3), keepdim=True)).abs().mean((1, 2, 3))[:, None] + 1e-3
    contrast = (contrast / tables.usual_contrast).clamp(0.1, 2.0)
    code = F.normalize((coarse_responses(reduced, tables.filters) - tables.centre) @ tables.projection)
    patch = (code @ tables.directions + tables.patch_biases).argmax(1)
    to_fine, to_contrast = tables.sensitivities[patch].split(1, 1)
    votes = (tables.classifiers[patch] * (code + to_fine * fine)[:, None]).sum(2)
    weights = (3 * votes).softmax(1) + 1.5 * (votes - votes.mean(1, keepdim=True)) / 16
    logits = (weights[:, :, None] * tables.bank[tables.anchors[patch]]).sum(1) * contrast**to_contrast
    return logits.softmax(1)
