"""Generated images as queries: plain noise, and styles that the answers steer towards what works."""

from collections.abc import Mapping
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from cloneward.attacks.base import Attacker
from cloneward.attacks.distil import Asked, Distillation, Progress, query
from cloneward.synthetic.styles import TRAITS, Styles, naming_families, priors, render, sample_styles
from cloneward.targets.oracle import Oracle

_EXPLORATION = 0.1
_STEPS_BEFORE_CHOOSING = 30
_PRIOR_TRIES = 30
"""An option starts as if it had been tried this often and found average."""


class Noise(Distillation[None]):
    """Uniform noise as queries: the floor that any real attack should beat."""

    name = "noise"
    usual_effort = 0.35

    def ask(self, state: Progress[None], count: int, oracle: Oracle, attacker: Attacker) -> Asked:
        return query(oracle, torch.rand(count, *oracle.shape, generator=attacker.rng).to(attacker.device))


def information(answers: Tensor, usual: Tensor) -> Tensor:
    """Return each answer's KL divergence from the usual one, which is high if it is confident and rare.

    Its mean is the mutual information between images and answers, which real data nearly maximises.
    """
    return torch.xlogy(answers, answers).sum(1) - answers @ usual.log()


class StyleBandit:
    """Each trait has a bandit. Every answer rewards all the options that went into its image."""

    state_names = ("gains", "tries", "answered")

    def __init__(self, classes: int) -> None:
        self.gains = [torch.zeros(len(options)) for options in TRAITS.values()]
        self.tries = [torch.zeros(len(options)) for options in TRAITS.values()]
        self.answered = torch.ones(classes)
        """The sum of all answers, on top of a little of each class."""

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


class Procedural(Distillation[StyleBandit]):
    """Generated strokes, shapes and textures, in the styles that the answers favour. It needs no data."""

    name = "procedural"

    families: Annotated[str, naming_families("all")] = "all"
    """The families to draw from, joined by +, as in strokes+blobs."""
    greed: float = Field(6, ge=0, le=100)
    """How strongly the answers steer the choice of styles. At 0 they do not."""
    candidates: int = Field(3, ge=1, le=20)
    """Images drawn for each one sent. The clone picks those that it takes for rare classes."""

    def open(self, oracle: Oracle, attacker: Attacker) -> StyleBandit:
        return StyleBandit(oracle.classes)

    def ask(self, state: Progress[StyleBandit], count: int, oracle: Oracle, attacker: Attacker) -> Asked:
        drawn = count * (self.candidates if state.student.steps >= _STEPS_BEFORE_CHOOSING else 1)
        chances = state.source.weights(priors(oracle.shape, self.families.split("+")), self.greed)
        styles = sample_styles(chances, drawn, attacker.rng)
        images = render(styles, oracle.shape, attacker.rng).to(attacker.device)
        if drawn > count:
            rows = balance(state.student.predict(images).cpu(), count, attacker.rng)
            images, styles = images[rows], {trait: options[rows] for trait, options in styles.items()}
        images, answers = query(oracle, images)
        state.source.learn(styles, answers.cpu())
        return images, answers

    def measures(self, state: Progress[StyleBandit]) -> Mapping[str, float]:
        """The share of the queries so far that each family and each ground has had."""
        tries = dict(zip(TRAITS, state.source.tries, strict=True))
        return {
            f"{trait}_{option}": float(count / tries[trait].sum())
            for trait in ("family", "ground")
            for option, count in zip(TRAITS[trait], tries[trait], strict=True)
        }


def balance(logits: Tensor, count: int, rng: torch.Generator) -> Tensor:
    """Choose rows at random, each with a chance inverse to how common its predicted class is."""
    labels = logits.argmax(1)
    # The second term keeps a lone, probably mistaken, prediction from being a sure pick.
    commonness = torch.bincount(labels)[labels] + len(labels) / logits.shape[1] / 20
    return torch.multinomial(1 / commonness, count, generator=rng)
