"""The gradient bandit of Knockoff Nets, with its three rewards."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.attacks.common.losses import cross_entropy

_MEMORY = 0.9
"""What a running mean keeps from one batch to the next."""


@dataclass
class GradientBandit:
    preferences: Tensor
    visits: Tensor
    recent_answers: Tensor
    """The running mean of the target's answers."""

    @classmethod
    def over(cls, groups: int, classes: int) -> "GradientBandit":
        return cls(torch.zeros(groups), torch.zeros(groups), torch.full((classes,), 1 / classes))

    @property
    def policy(self) -> Tensor:
        return self.preferences.softmax(0)

    def rewards(self, answers: Tensor, logits: Tensor) -> Tensor:
        """The target's certainty, the novelty of its answer and the clone's loss, each standardised."""
        first, second = answers.topk(2).values.T
        novelty = (answers - self.recent_answers).clamp_min(0).sum(1)
        self.recent_answers = answers.mean(0).lerp(self.recent_answers, _MEMORY)
        parts = torch.stack([first - second, novelty, cross_entropy(logits, answers)])
        spread, mean = torch.std_mean(parts, 1, correction=0, keepdim=True)
        return ((parts - mean) / spread.clamp_min(1e-6)).mean(0)

    def update(self, groups: Tensor, rewards: Tensor, rate: float) -> None:
        """H += rate (r - baseline) (1[a] - pi) / N(a) for each pull a. Rewards are centred already."""
        pulls = F.one_hot(groups, len(self.visits)).float()
        self.visits = self.visits + pulls.sum(0)
        self.preferences = self.preferences + rate * (rewards / self.visits[groups]) @ (pulls - self.policy)
