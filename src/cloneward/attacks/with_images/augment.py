"""A few real images, warped and mixed into many queries."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cloneward.attacks.base import Attacker
from cloneward.attacks.distil import InOrder, batches
from cloneward.attacks.trainer import CloneTrainer
from cloneward.data.images import Images
from cloneward.errors import InputError
from cloneward.randomness import seeded
from cloneward.synthetic.styles import draw
from cloneward.targets.oracle import Oracle
from cloneward.transforms.augmentations import augment
from cloneward.transforms.random_fields import field, uniform_per_image

_STEPS_WITHOUT_QUERIES = (150, 1000)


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
