"""The standard attacks on small images: noise, generated styles, and a few real images made into many."""

import math
from functools import partial
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cloneward.attacks.base import Attacker
from cloneward.attacks.distil import Asked, Distillation, InOrder, Progress, batches, query
from cloneward.attacks.trainer import CloneTrainer
from cloneward.data.images import Images
from cloneward.errors import InputError
from cloneward.randomness import seeded
from cloneward.synthetic.styles import TRAITS, Styles, draw, naming_families, priors, render, sample_styles
from cloneward.targets.oracle import Oracle
from cloneward.transforms.augmentations import augment
from cloneward.transforms.random_fields import field, uniform_per_image

_EXPLORATION = 0.1
_STEPS_BEFORE_CHOOSING = 30
_PRIOR_TRIES = 30
"""An option starts as if it had been tried this often and found average."""
_STEPS_WITHOUT_QUERIES = (150, 1000)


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

    def weights(self, priors: dict[str, Tensor], inverse_temperature: float) -> dict[str, Tensor]:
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

    def measures(self, state: Progress[StyleBandit]) -> dict[str, float]:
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


class Augment(InOrder):
    """A few real images, warped and mixed into many queries."""

    name = "augment"
    knowledge = "few-images"
    usual_effort = 0.7

    strength: float = Field(1, ge=0, le=5)
    """Multiplies the size of every warp."""
    mixed: float = Field(0.6, ge=0, le=1)
    """The share of queries in which part of one image gives way to another."""
    generated: float = Field(0.3, ge=0, le=1)
    """The share of those other images that are generated, not real."""

    def vary(self, images: Tensor, attacker: Attacker) -> Tensor:
        changed = augment(images, "moderate", attacker.rng, self.strength)
        return self.mix(changed, attacker.own_images, attacker.rng)

    def mix(self, images: Tensor, known: Images, rng: torch.Generator) -> Tensor:
        """Blend in a second image through a smooth random mask, anything from a fade to a cut."""
        count = len(images)
        generated = round(self.generated * count)
        others = known.floats(torch.randint(len(known), (count,), generator=rng))
        others = augment(others, "moderate", rng, self.strength)
        others[torch.randperm(count, generator=rng)[:generated]] = draw(generated, known.shape, rng)
        between = partial(uniform_per_image, count=count, rng=rng)
        waves = field(count, known.shape._replace(channels=1), between(1, 4), rng)
        mask = (between(-0.2, 0.5) + waves * between(0, 1.5)).clamp_(0, 1)
        return images.lerp(others, mask * (between(0, 1) < self.mixed))

    def without_queries(self, oracle: Oracle, attacker: Attacker) -> nn.Module:
        """The clone that the labelled images alone teach. It sends no query."""
        known, rng = attacker.own_images, attacker.rng
        if known.labels is None:
            raise InputError("Unlabelled images teach nothing without queries. Give images with labels.")
        student = CloneTrainer(attacker.new_clone(oracle))
        fewest, most = _STEPS_WITHOUT_QUERIES
        steps = math.ceil(self.effort * min(max(len(known) / 2, fewest), most))
        # An image of a class that the target lacks has nothing to teach.
        usable = known.labels < oracle.classes
        with seeded(rng):
            for rows in batches(usable.float(), steps if usable.any() else 0, self.batch_size, rng):
                images = augment(known.floats(rows).to(attacker.device), "moderate", rng, self.strength)
                labels = F.one_hot(known.labels[rows], oracle.classes).float().to(attacker.device)
                student.learn(images, labels, student.steps / steps)
        return student.clone
