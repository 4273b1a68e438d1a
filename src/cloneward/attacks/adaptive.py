"""Thieves who know how the decoy defense works, but have neither its key nor its gate.

They sort its answers, search for images that pass, hide queries in those, or earn credit.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from cloneward.attacks.base import Attacker, Knowledge, StagedAttack, StagedRun, Work
from cloneward.attacks.distil import Asked, Distillation, InOrder, Progress, Source, query
from cloneward.attacks.replay import Replay, rank_in_class
from cloneward.attacks.trainer import CloneTrainer, recover_logits
from cloneward.data.images import Images, batch_size_for
from cloneward.models.zoo import DEFAULT_CLONE, build_network
from cloneward.synthetic.scenes import draw_scenes
from cloneward.synthetic.styles import draw
from cloneward.targets.oracle import Oracle, abstained, centred_logits
from cloneward.transforms.augmentations import augment, random_crop, recolour, smuggle, warp
from cloneward_runtime.shape import ImageShape

_HALVINGS = 4
_CHANCE = 0.3
"""An answer that holds less well than this loses consistency."""
_SHORTEST_ROUND = 100
_BATCH = 64
_MOST_TRUSTED = 20_000
_PARENTS = 96
_LIKENESS = 0.6
"""An answer that is less like the carrier's than this is taken for a decoy."""
_WANTED_PASSING = 0.75


class DecoyAware(StagedAttack):
    """Aimed at decoy: sorts true answers from decoys, and breeds the images that got them.

    Three signs mark a true answer. A network fitted to the other answers, most of them decoys, fails
    to predict it. It holds under the shifts that the gate lets honest images go through. And a clone of
    the answers trusted so far does predict it.
    """

    name = "decoy-aware"
    aimed_at = "decoy"

    survey: float = Field(0.25, gt=0, le=1)
    """The share of the budget that goes to unselected images first, to learn what decoys look like."""
    probes: float = Field(0.3, ge=0, le=0.9)
    """The share of each round that goes to asking again about promising images."""
    trusted: float = Field(0.02, gt=0, le=1)
    """How many answers the clone learns from, as a share of the queries sent."""
    effort: float = Field(1, gt=0, le=1000)
    """Multiplies the number of training steps. The queries stay the same."""

    def memory_needed(self, shape: ImageShape, classes: int, budget: int) -> int:
        # Sorting the candidates makes a few copies of them, one in floats.
        candidates = Replay.bytes_needed(shape, classes, min(budget, _MOST_TRUSTED + _longest_round(shape)))
        return Replay.bytes_needed(shape, classes, budget) + 6 * candidates


class DecoyAwareRun(StagedRun[DecoyAware], of=DecoyAware):
    """A run of decoy-aware sorts each round's answers, and trains three networks on them."""

    def set_up(self) -> None:
        attack, oracle, attacker = self.attack, self.oracle, self.attacker
        build = partial(build_network, DEFAULT_CLONE, oracle.shape, rng=self.rng)
        self.decoy_model = CloneTrainer(build(oracle.classes).to(self.device))
        """Learns the answers that are not trusted, and so the decoys."""
        self.gate_model = CloneTrainer(build(2).to(self.device))
        """Learns which images earn trust, and so the gate."""
        self.student, self.untrusted = CloneTrainer(attacker.new_clone(oracle)), Replay(oracle, self.device)
        nothing = torch.empty(0, *oracle.shape), torch.empty(0, oracle.classes)
        self.trusted = Candidates.new(*(part.to(self.device) for part in nothing))
        """The most trusted first."""
        self.abstains = False
        """Whether the target has reported a rejection. Every other answer is then true."""
        self.clone_steps = attack.effort * min(4 * oracle.budget**0.5, oracle.budget / 15)

    def algorithm(self) -> Work:
        oracle = self.oracle
        usual = max(math.ceil(oracle.budget / 12), _SHORTEST_ROUND)
        while count := min(usual, _longest_round(oracle.shape), oracle.remaining):
            surveying = oracle.spent < self.attack.survey
            probes = 0 if self.abstains else int(self.attack.probes * count)
            images = self._draw(count - probes) if surveying else self._breed(count - probes)
            candidates = Candidates.new(*query(oracle, images))
            self.abstains |= bool(abstained(candidates.answers).any())

            if surveying:  # there is no telling decoys yet, and nearly all answers are
                self._learn_decoys(candidates)
            else:
                expected = self.student.predict(candidates.images)
                candidates.consistency += 0.5 * _logit_correlation(expected, candidates.answers)
            candidates = candidates + self.trusted
            if self.abstains:
                candidates.decoy_residual = (~abstained(candidates.answers)).float()
            else:
                decoys = self.decoy_model.predict(candidates.images)
                candidates.decoy_residual = 1 - _logit_correlation(decoys, candidates.answers)
            requery_consistency(candidates, probes, oracle, self.rng)

            ranking, kept = candidates.ranking(), self._trusted_count(candidates)
            self.trusted, others = candidates[ranking[:kept]], candidates[ranking[kept:]]
            if not surveying and len(others):
                self._learn_decoys(others)
            self._learn_from_trusted(others)
            yield {"trust": self.trusted.trust.mean().item()}

    def _draw(self, count: int) -> Tensor:
        return draw(count, self.oracle.shape, self.rng).to(self.device)

    def _breed(self, count: int) -> Tensor:
        """Half mutated from trusted images and half fresh: of each, those that the gate model likes best."""

        def best(images: Tensor, count: int) -> Tensor:
            return images[self.gate_model.predict(images).diff()[:, 0].topk(count).indices]

        parents = self._sample_trusted(count).images
        mutated = warp(parents, self.rng, degrees=20, zoom=0.15, shift=0.06, shear=0.15, bend=0.06)
        return torch.cat([best(mutated, count // 2), best(self._draw(2 * count), count - count // 2)])

    def _trusted_count(self, candidates: "Candidates") -> int:
        if self.abstains:
            wanted = int(candidates.decoy_residual.sum())
        else:
            wanted = max(math.ceil(self.attack.trusted * self.oracle.used), min(self.oracle.used // 10, 100))
        return Replay.capacity(self.oracle.shape, self.oracle.classes, min(wanted, _MOST_TRUSTED))

    def _sample_trusted(self, count: int) -> "Candidates":
        """A sample that leans to the most trusted, and to classes that have few."""
        labels = self.trusted.answers.argmax(1).cpu()
        weights = torch.linspace(1, 0.1, len(labels)) / torch.bincount(labels)[labels].sqrt()
        return self.trusted[torch.multinomial(weights, count, replacement=True, generator=self.rng)]

    def _learn_decoys(self, decoys: "Candidates") -> None:
        self.untrusted.add(decoys.images, decoys.answers)
        model, steps = self.decoy_model, 1.5 * self.clone_steps
        while model.steps < steps * self.done**0.7 and not self.abstains:
            model.learn(*self.untrusted.sample(_BATCH, self.rng), 0.9 * model.steps / steps)

    def _learn_from_trusted(self, others: "Candidates") -> None:
        half = _BATCH // 2
        sides = torch.eye(2, device=self.device).repeat_interleave(half, 0)
        while self.student.steps < self.clone_steps * self.done**1.5:
            progress, batch = self.student.steps / self.clone_steps, self._sample_trusted(_BATCH)
            self.student.learn(augment(batch.images, "weak", self.rng), batch.answers, progress)
            if self.student.steps % 2 and len(others):
                untrusted = others[torch.randint(len(others), (half,), generator=self.rng)]
                images = torch.cat([untrusted.images, batch.images[:half]])
                self.gate_model.learn(augment(images, "weak", self.rng), sides, progress)


@dataclass
class Candidates:
    """Candidates are queries whose answers may be true, with the evidence for each."""

    pixels: Tensor
    answers: Tensor
    decoy_residual: Tensor
    """From 0, if the answer is just what decoys there are like, to 1."""
    consistency: Tensor
    """1, and more or less for each time that it was borne out or not."""

    @classmethod
    def new(cls, images: Tensor, answers: Tensor) -> "Candidates":
        return cls(images.mul(255).round().byte(), answers, *answers.new_ones(2, len(answers)))

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, rows: Tensor) -> "Candidates":
        return Candidates(*(values[rows] for values in vars(self).values()))

    def __add__(self, other: "Candidates") -> "Candidates":
        return Candidates(*(torch.cat([values, vars(other)[name]]) for name, values in vars(self).items()))

    @property
    def images(self) -> Tensor:
        return self.pixels / 255

    @property
    def trust(self) -> Tensor:
        return self.decoy_residual**2 * self.consistency

    def ranking(self) -> Tensor:
        return self.trust.argsort(descending=True, stable=True)


def _logit_correlation(logits: Tensor, answers: Tensor) -> Tensor:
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
            agreement = _logit_correlation(recover_logits(again), candidates.answers[rows])
            candidates.consistency[rows] += agreement - _CHANCE
        survivors = -(-survivors // 2)


def _longest_round(shape: ImageShape) -> int:
    return max(2**23 // shape.size, _SHORTEST_ROUND)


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

    def choose_parents(self, images: Tensor, answers: Tensor, rng: torch.Generator) -> Tensor:
        """Keep the most promising of each class so far. Return the new images that are among them."""
        rejected = abstained(answers)
        self.abstains |= bool(rejected.any())
        if self.abstains:
            promise = torch.rand(len(answers), generator=rng) + self.sent / _PARENTS
        else:  # a model is surer of images like its own, and those are the ones that pass
            promise = centred_logits(answers).amax(1)
        fresh = (~rejected).nonzero()[:, 0]
        promise = torch.cat([promise[fresh], self.promise])
        labels = torch.cat([answers[fresh].argmax(1), self.labels])
        by_promise = promise.argsort(descending=True, stable=True)
        kept = by_promise[rank_in_class(labels[by_promise]).argsort(stable=True)[:_PARENTS]]
        self.parents = torch.cat([images[fresh].mul(255).round().byte(), self.parents])[kept]
        self.promise, self.labels = promise[kept], labels[kept]
        return fresh[kept[kept < len(fresh)]]


class DecoySearch(_GateAttack[_Search]):
    """Aimed at decoy: searches a pool for images that pass, then varies them and hides others in them."""

    name = "decoy-search"
    knowledge: ClassVar[Knowledge] = "similar-data"

    survey: float = Field(0.4, gt=0, le=1)
    """The share of the budget that goes to the pool's images as they are."""

    def open(self, oracle: Oracle, attacker: Attacker) -> _Search:
        order, none = torch.randperm(len(attacker.own_images), generator=attacker.rng), torch.empty(0)
        return _Search(order, torch.empty(0, *oracle.shape, dtype=torch.uint8), none, none.long())

    def ask(self, state: Progress[_Search], count: int, oracle: Oracle, attacker: Attacker) -> Asked:
        search, pool, rng = state.source, attacker.own_images, attacker.rng
        surveying = not len(search.parents) or (oracle.spent < self.survey and search.sent < len(pool))
        photos = pool.floats(search.order[(search.sent + torch.arange(count)) % len(pool)])
        if not surveying:
            parents = search.parents[torch.randint(len(search.parents), (count,), generator=rng)] / 255
            photos = _varied(parents, photos, oracle, rng)
        elif search.sent >= len(pool):
            photos = _varied(photos, photos.roll(1, 0), oracle, rng)
        search.sent += count
        images, answers = query(oracle, photos.to(attacker.device))
        chosen = search.choose_parents(images.cpu(), answers.cpu(), rng).to(images.device)
        # Nearly all answers to the survey are decoys.
        return (images[chosen], answers[chosen]) if surveying and not search.abstains else (images, answers)


def _varied(parents: Tensor, others: Tensor, oracle: Oracle, rng: torch.Generator) -> Tensor:
    if oracle.shape.is_small_grayscale:
        children = augment(parents, "moderate", rng)
    else:
        children = recolour(random_crop(parents, rng, zoom=0.3), rng, 0.4)
    if half := len(children) // 2:
        children[:half] = smuggle(children[:half], others[:half], 0.3, rng)
    return children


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
        hiding, carriers, rng = state.source, self.usable_images(attacker.own_images), attacker.rng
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
        images = attacker.own_images.floats(order[turns % len(order)])
        if is_varied.any():
            images[is_varied] = augment(images[is_varied], "moderate", rng)
        if (is_bought := is_varied & (positions % self.every == 0)).any():
            generate = draw_scenes if oracle.shape.is_photo else draw
            images[is_bought] = generate(int(is_bought.sum()), oracle.shape, rng)
        return query(oracle, images.to(attacker.device))
