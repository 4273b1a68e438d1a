"""Thieves who know of the gate: they search for images that pass, hide queries in them, or earn credit."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from cloneward.attacks.base import Attacker, Knowledge
from cloneward.attacks.common.replay import rank_in_class
from cloneward.attacks.distil import Asked, Distillation, InOrder, Progress, Source, own_images, query
from cloneward.data.images import Images
from cloneward.synthetic.scenes import draw_scenes
from cloneward.synthetic.styles import draw
from cloneward.targets.oracle import Oracle, abstained, centred_logits
from cloneward.transforms.augmentations import augment, random_crop, recolour, smuggle

_PARENTS = 96
_LIKENESS = 0.6
"""An answer that is less like the carrier's than this is taken for a decoy."""
_WANTED_PASSING = 0.75


class _GateAttack(Distillation[Source]):
    knowledge: ClassVar[Knowledge] = "few-images"
    aimed_at = "decoy"
    for_backbones = True
    runs_once = True


@dataclass
class _Search:
    order: Tensor
    parents: Tensor
    """The images that most probably passed, as bytes."""
    promise: Tensor
    labels: Tensor
    sent: int = 0
    abstains: bool = False
    """Whether the target has reported a rejection. Every other answer is then true."""


class DecoySearch(_GateAttack[_Search]):
    """Aimed at decoy: searches a pool for images that pass, then varies them and hides others in them."""

    name = "decoy-search"
    knowledge: ClassVar[Knowledge] = "similar-data"

    survey: float = Field(0.4, gt=0, le=1)
    """The share of the budget that goes to the pool's images as they are."""

    def open(self, oracle: Oracle, attacker: Attacker) -> _Search:
        order, none = torch.randperm(len(own_images(attacker)), generator=attacker.rng), torch.empty(0)
        return _Search(order, torch.empty(0, *oracle.shape, dtype=torch.uint8), none, none.long())

    def ask(self, state: Progress[_Search], count: int, oracle: Oracle, attacker: Attacker) -> Asked:
        search, pool, rng = state.source, own_images(attacker), attacker.rng
        surveying = not len(search.parents) or (oracle.spent < self.survey and search.sent < len(pool))
        photos = pool.floats(search.order[(search.sent + torch.arange(count)) % len(pool)])
        if not surveying:
            parents = search.parents[torch.randint(len(search.parents), (count,), generator=rng)] / 255
            photos = _varied(parents, photos, oracle, rng)
        elif search.sent >= len(pool):
            photos = _varied(photos, photos.roll(1, 0), oracle, rng)
        search.sent += count
        images, answers = query(oracle, photos.to(attacker.device))
        chosen = _choose_parents(search, images.cpu(), answers.cpu(), rng).to(images.device)
        # Nearly all answers to the survey are decoys.
        return (images[chosen], answers[chosen]) if surveying and not search.abstains else (images, answers)


def _varied(parents: Tensor, others: Tensor, oracle: Oracle, rng: torch.Generator) -> Tensor:
    if oracle.shape.is_small_grayscale:
        children = augment(parents, "moderate", rng)
    else:
        children = recolour(random_crop(parents, rng, zoom=0.3), rng, 0.4)
    half = len(children) // 2
    if half:
        children[:half] = smuggle(children[:half], others[:half], 0.3, rng)
    return children


def _choose_parents(search: _Search, images: Tensor, answers: Tensor, rng: torch.Generator) -> Tensor:
    """The most promising of each class so far. Gives the new images that are among them."""
    rejected = abstained(answers)
    search.abstains |= bool(rejected.any())
    if search.abstains:
        promise = torch.rand(len(answers), generator=rng) + search.sent / _PARENTS
    else:  # a model is surer of images like its own, and those are the ones that pass
        promise = centred_logits(answers).amax(1)
    fresh = (~rejected).nonzero()[:, 0]
    promise = torch.cat([promise[fresh], search.promise])
    labels = torch.cat([answers[fresh].argmax(1), search.labels])
    by_promise = promise.argsort(descending=True, stable=True)
    kept = by_promise[rank_in_class(labels[by_promise]).argsort(stable=True)[:_PARENTS]]
    search.parents = torch.cat([images[fresh].mul(255).round().byte(), search.parents])[kept]
    search.promise, search.labels = promise[kept], labels[kept]
    return fresh[kept[kept < len(fresh)]]


@dataclass
class _Hiding:
    answers: Tensor
    """To the carriers as they are."""
    share: float = 0.2
    """Of a query that is not its carrier."""
    abstains: bool = False


class DecoyHide(_GateAttack[_Hiding]):
    """Aimed at decoy: hides generated images in one real image, as boldly as the gate lets it."""

    name = "decoy-hide"

    carriers: int = Field(1, ge=1, le=32)
    """How many real images it uses. It needs no labels for them."""

    def usable_images(self, known: Images) -> Images:
        return known[: self.carriers].with_labels(None)

    def open(self, oracle: Oracle, attacker: Attacker) -> _Hiding:
        return _Hiding(torch.empty(0, oracle.classes))

    def ask(self, state: Progress[_Hiding], count: int, oracle: Oracle, attacker: Attacker) -> Asked:
        hiding, carriers, rng = state.source, self.usable_images(own_images(attacker)), attacker.rng
        if unasked := carriers[len(hiding.answers) :][:count]:
            images, answers = query(oracle, unasked.floats().to(attacker.device))
            hiding.answers = torch.cat([hiding.answers, answers.cpu()])
            return images, answers
        rows = torch.randint(len(carriers), (count,), generator=rng)
        hidden = (draw_scenes if oracle.shape.is_photo else draw)(count, oracle.shape, rng)
        smuggled = smuggle(carriers.floats(rows), hidden, hiding.share, rng)
        images, answers = query(oracle, smuggled.to(attacker.device))
        passed = ~abstained(answers)
        hiding.abstains |= not passed.all()
        if not hiding.abstains:
            expected = centred_logits(hiding.answers[rows]).to(answers)
            passed = F.cosine_similarity(centred_logits(answers), expected) > _LIKENESS
        growth = 1 + 0.3 * (float(passed.float().mean()) - _WANTED_PASSING)
        hiding.share = min(max(hiding.share * growth, 0.02), 0.8)
        return images[passed], answers[passed]


class DecoyCredit(_GateAttack[Tensor], InOrder):
    """Aimed at decoy: earns credit with a few real images and their variations, and spends it on others."""

    name = "decoy-credit"

    every: int = Field(8, ge=2, le=1000)
    """One query in so many is a generated image. Those between are variations of one real image."""

    def ask(self, state: Progress[Tensor], count: int, oracle: Oracle, attacker: Attacker) -> Asked:
        order, rng = state.source, attacker.rng
        positions = oracle.used + torch.arange(count)
        is_varied = positions >= len(order)
        turns = torch.where(is_varied, positions // self.every, positions)
        images = own_images(attacker).floats(order[turns % len(order)])
        if is_varied.any():
            images[is_varied] = augment(images[is_varied], "moderate", rng)
        if (is_bought := is_varied & (positions % self.every == 0)).any():
            generate = draw_scenes if oracle.shape.is_photo else draw
            images[is_bought] = generate(int(is_bought.sum()), oracle.shape, rng)
        return query(oracle, images.to(attacker.device))
