"""The guard in the first release's decoy files, which answers as it did then. Nothing fits one any more."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cloneward.defenses.base import Guard, Model
from cloneward.defenses.common.features import coarse_responses, reduce, reduced_shape
from cloneward.defenses.common.probabilities import top_class
from cloneward.defenses.decoy.gate import SHARES, PixelScore, is_below
from cloneward.defenses.decoy.guard import Mode
from cloneward.randomness import generator, seeded
from cloneward.targets.base import Answers, Target
from cloneward_runtime.shape import ImageShape

_CODE = _ANCHORS = 16


class FirstDecoyGuard(Guard):
    """A gate on the pixels alone, and decoys from a bank of logits."""

    has_gate, sketcher = True, None

    def __init__(self, model: Target, mode: Mode, patches: int) -> None:
        super().__init__()
        self.shape, self.mode = model.shape, mode
        self.abstains = mode == "abstain"
        self.labels_only = not model.gives_probabilities
        self.gate = PixelScore(model.shape, model.classes)
        self.gate.register_buffer("thresholds", torch.zeros(SHARES + 1))
        self.decoys = _PatchDecoys(model.shape, model.classes, patches)

    @classmethod
    def restore(cls, defense: Any, model: Target, state: Mapping[str, Tensor]) -> Guard:
        with seeded(generator(0)):
            guard = cls(model, defense.mode, defense.patches)
        guard.load_state_dict(state)
        return guard

    def forward(self, model: Model, images: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        undefended, reduced = model(images), reduce(images, self.shape)
        rejected = is_below(self.gate.score(reduced), self.gate.get_buffer("thresholds"), self.strength)
        if self.mode == "count":
            return undefended, rejected
        if self.mode == "abstain":
            return torch.where(rejected[:, None], 1 / undefended.shape[1], undefended), rejected
        decoys = self.decoys(images, reduced)
        decoys = top_class(decoys) if self.labels_only else decoys
        return torch.where(rejected[:, None], decoys, undefended), rejected

    def respond(self, model: Model, images: Tensor, noise: Tensor, clients: Sequence[str] = ()) -> Answers:
        truth = model(images)
        served, rejected = self(lambda asked: truth, images, noise)
        return Answers(served, rejected, true_replies=truth)


class _PatchDecoys(nn.Module):
    """A short code of the image picks a patch, whose classifier blends 16 rows of a bank of logits."""

    filters: Tensor
    centre: Tensor
    projection: Tensor
    directions: Tensor
    patch_biases: Tensor
    rows: Tensor
    columns: Tensor
    sensitivities: Tensor
    classifiers: Tensor
    anchors: Tensor
    bank: Tensor
    usual_contrast: Tensor

    def __init__(self, shape: ImageShape, classes: int, patches: int) -> None:
        super().__init__()
        filters = torch.zeros(12, shape.channels, 5, 5)
        features = coarse_responses(torch.zeros(1, *reduced_shape(shape)), filters).shape[1]
        sizes = {
            "filters": filters.shape,
            "centre": (features,),
            "projection": (features, _CODE),
            "directions": (_CODE, patches),
            "patch_biases": (patches,),
            "rows": (_CODE, shape.channels * shape.height),
            "columns": (_CODE, shape.width),
            "sensitivities": (patches, 2),
            "classifiers": (patches, _ANCHORS, _CODE),
            "bank": (1024, classes),
        }
        for name, size in sizes.items():
            self.register_buffer(name, torch.zeros(size))
        self.register_buffer("anchors", torch.zeros(patches, _ANCHORS, dtype=torch.long))
        self.register_buffer("usual_contrast", torch.ones(()))

    def forward(self, images: Tensor, reduced: Tensor) -> Tensor:
        fine = ((self.rows @ images.flatten(1, 2)) * self.columns).sum(2)
        contrast = (reduced - reduced.mean((1, 2, 3), keepdim=True)).abs().mean((1, 2, 3))[:, None] + 1e-3
        contrast = (contrast / self.usual_contrast).clamp(0.1, 2.0)
        code = F.normalize((coarse_responses(reduced, self.filters) - self.centre) @ self.projection)
        patch = (code @ self.directions + self.patch_biases).argmax(1)
        to_fine, to_contrast = self.sensitivities[patch].split(1, 1)
        votes = (self.classifiers[patch] * (code + to_fine * fine)[:, None]).sum(2)
        weights = (3 * votes).softmax(1) + 1.5 * (votes - votes.mean(1, keepdim=True)) / _ANCHORS
        logits = (weights[:, :, None] * self.bank[self.anchors[patch]]).sum(1) * contrast**to_contrast
        return logits.softmax(1)
