"""How an attacker who knows the decoy method tells true answers from decoys.

Three signs mark a true answer. A network fitted to the other answers, most of them decoys, fails
to predict it. It holds under the shifts that the gate lets benign images go through. And a clone of
the answers trusted so far does predict it.
"""

from dataclasses import dataclass, fields

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.attacks.common.losses import recover_logits
from cloneward.attacks.distil import query
from cloneward.data.images import batch_size_for
from cloneward.targets.oracle import Oracle
from cloneward.transforms.augmentations import augment

_HALVINGS = 4
_CHANCE = 0.3
"""An answer that holds less well than this loses consistency."""


@dataclass
class Candidates:
    """Queries whose answers may be true, and the evidence for each."""

    pixels: Tensor
    answers: Tensor
    decoy_residual: Tensor
    """From 0, if the answer is just what decoys there are like, to 1."""
    consistency: Tensor
    """1, and more or less for each time that it was borne out or not."""

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, rows: Tensor) -> "Candidates":
        return Candidates(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __add__(self, other: "Candidates") -> "Candidates":
        names = [field.name for field in fields(self)]
        return Candidates(*(torch.cat([getattr(self, name), getattr(other, name)]) for name in names))

    @property
    def images(self) -> Tensor:
        return self.pixels / 255

    @property
    def trust(self) -> Tensor:
        return self.decoy_residual**2 * self.consistency

    def ranking(self) -> Tensor:
        return self.trust.argsort(descending=True, stable=True)


def logit_correlation(logits: Tensor, answers: Tensor) -> Tensor:
    """The correlation between each row of logits and its answer's, or 0 if it is negative."""
    return F.cosine_similarity(logits - logits.mean(1, keepdim=True), recover_logits(answers)).clamp(0, 1)


def requery_consistency(candidates: Candidates, queries: int, oracle: Oracle, rng: torch.Generator) -> None:
    """Spend exactly `queries` on augmented copies, and credit each candidate with how well its answer held.

    It is successive halving: each pass asks again about the better half of the one before.
    """
    end = oracle.used + queries
    survivors = max(1, round(queries / (2 - 2 ** (1 - _HALVINGS))))
    while oracle.used < end:
        best = candidates.ranking()[: min(survivors, end - oracle.used)]
        for rows in best.split(batch_size_for(oracle.shape)):
            _, again = query(oracle, augment(candidates[rows].images, "weak", rng))
            agreement = logit_correlation(recover_logits(again), candidates.answers[rows])
            candidates.consistency[rows] += agreement - _CHANCE
        survivors = -(-survivors // 2)
