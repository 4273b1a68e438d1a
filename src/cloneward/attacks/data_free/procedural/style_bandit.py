"""Learning, from the answers alone, which styles of generated image a target responds to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from cloneward.synthetic.styles import TRAITS, Styles

_EXPLORATION = 0.1
_PRIOR_TRIES = 30
"""An option starts as if it had been tried this often and found average."""


def information(answers: Tensor, usual: Tensor) -> Tensor:
    """Each answer's KL divergence from the usual one: high if it is confident and its class is rare.

    Its mean is the mutual information between images and answers, which real data nearly maximises.
    """
    return torch.xlogy(answers, answers).sum(1) - answers @ usual.log()


@dataclass
class StyleBandit:
    """One bandit for each trait. Every answer rewards all the options that went into its image."""

    gains: list[Tensor]
    tries: list[Tensor]
    answered: Tensor
    """The sum of all answers, on top of a little of each class."""

    @classmethod
    def initial(cls, classes: int) -> Self:
        gains, tries = ([torch.zeros(len(options)) for options in TRAITS.values()] for _ in range(2))
        return cls(gains, tries, torch.ones(classes))

    def weights(self, priors: Mapping[str, Tensor], inverse_temperature: float) -> dict[str, Tensor]:
        """Each option's chance. It never falls below a tenth of its prior one."""
        weights = {}
        for trait, gains, tries in zip(TRAITS, self.gains, self.tries, strict=True):
            prior = priors[trait] / priors[trait].sum()
            scores = prior.log() + inverse_temperature * gains / (tries + _PRIOR_TRIES)
            weights[trait] = scores.softmax(0).lerp(prior, _EXPLORATION)
        return weights

    def learn(self, styles: Styles, answers: Tensor) -> None:
        self.answered += answers.sum(0)
        rewards = information(answers, self.answered / self.answered.sum())
        advantages = (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-3)
        for trait, gains, tries in zip(TRAITS, self.gains, self.tries, strict=True):
            gains.index_add_(0, styles[trait], advantages)
            tries += torch.bincount(styles[trait], minlength=len(tries))
