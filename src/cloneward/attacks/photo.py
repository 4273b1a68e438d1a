"""The standard attacks on a photo model: with no data, a pool, a few real images, or many unlabelled."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from cloneward.attacks.base import Attacker, Knowledge
from cloneward.attacks.distil import Asked, Distillation, InOrder, Progress, query
from cloneward.attacks.head import STEPS, steered_scenes
from cloneward.data.images import Images, batch_size_for
from cloneward.targets.oracle import Oracle
from cloneward.transforms.augmentations import random_crop, recolour, splice


class Scenes(Distillation[None]):
    """Generated scenes with the fine texture of photographs. It needs no data."""

    name = "scenes"
    for_backbones = True

    def ask(self, state: Progress[None], count: int, oracle: Oracle, attacker: Attacker) -> Asked:
        scenes = attacker.scenes.take(range(oracle.used, oracle.used + count), oracle.shape)
        return query(oracle, scenes.to(attacker.device))


@dataclass
class PhotoOrder:
    """A collage sends its photos in this order, and has sent this many of them and of the scenes."""

    rows: Tensor
    sent: int = 0
    scenes: int = 0


class Collage(Distillation[PhotoOrder]):
    """Unrelated photos among generated scenes, then crops and mixtures once the photos run out."""

    name = "collage"
    knowledge: ClassVar[Knowledge] = "similar-data"
    for_backbones = True
    photos_first: ClassVar[bool] = False
    """Whether generated scenes wait until every photo has been sent."""

    generated: float = Field(0.5, ge=0, le=1)
    """The share of queries that are generated scenes."""
    mixed: float = Field(0.5, ge=0, le=1)
    """The share of crops in which part of one photo gives way to another."""
    steps: int = Field(STEPS, ge=0, le=100)
    """The steps of MEGA's generator on each later scene, for a thief with backbones and probabilities."""

    def open(self, oracle: Oracle, attacker: Attacker) -> PhotoOrder:
        return PhotoOrder(torch.randperm(len(attacker.own_images), generator=attacker.rng))

    def ask(self, state: Progress[PhotoOrder], count: int, oracle: Oracle, attacker: Attacker) -> Asked:
        photos, order, rng = attacker.own_images, state.source, attacker.rng
        unsent = order.rows[order.sent :]
        generated = round(self.generated * (max(0, count - len(unsent)) if self.photos_first else count))
        whole = unsent[: count - generated]
        order.sent += len(whole)
        parts = [photos.floats(whole)] if len(whole) else []
        # A few at a time stay in the processor's cache.
        edits, few = count - generated - len(whole), batch_size_for(oracle.shape)
        parts += [self.edited(photos, min(few, edits - made), rng) for made in range(0, edits, few)]
        numbers, order.scenes = range(order.scenes, order.scenes + generated), order.scenes + generated
        steps = self.steps if oracle.mode == "probabilities" else 0
        scenes = steered_scenes(numbers, state.student, oracle, attacker, steps)
        return query(oracle, torch.cat([scenes, *(part.to(attacker.device) for part in parts)]))

    def edited(self, photos: Images, count: int, rng: torch.Generator) -> Tensor:
        mixed = int((torch.rand(count, generator=rng) < self.mixed).sum())
        chosen = photos.floats(torch.randint(len(photos), (count + mixed,), generator=rng))
        crops, others = recolour(random_crop(chosen, rng, zoom=0.6), rng, 0.5).split([count, mixed])
        if mixed:
            crops[:mixed] = splice(crops[:mixed], others, rng)
        return crops


class Remix(Collage):
    """A few real photos, then crops and mixtures of them among generated scenes."""

    name = "remix"
    knowledge = "few-images"
    photos_first = True

    generated: float = Field(0.3, ge=0, le=1)
    """The share of the later queries that are generated scenes."""
    steps: int = Field(0, ge=0, le=100)
    """The steps of MEGA's generator on each later scene, for a thief with backbones and probabilities."""


class FieldImages(InOrder):
    """Unlabelled images of your field, each sent once and unchanged, as a customer would."""

    name = "field"
    knowledge = "field-images"
    for_backbones = True
