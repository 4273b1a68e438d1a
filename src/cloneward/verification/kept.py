"""Questioning a suspect about the images that a server has kept."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, zip_longest

import torch
import torch.nn.functional as F
from torch import Tensor

from cloneward.data.images import Images
from cloneward.data.resize import ResizeSpec, as_floats
from cloneward.decisions import decide
from cloneward.defenses.hardened import Hardened
from cloneward.errors import InputError
from cloneward.models.backbones import DEFAULT_BACKBONES, BackboneSpec, Embedder
from cloneward.randomness import generator
from cloneward.targets.oracle import centred_logits
from cloneward.transforms.augmentations import random_crop, warp
from cloneward.verification.probes import Keyed, Probes, as_bytes, hardest, read_probes
from cloneward.verification.record import KeyTest
from cloneward.verification.statistics import in_model_order, likeliest_order
from cloneward.verification.ties import TieTest, examine_ties
from cloneward_runtime.state import State
from cloneward_runtime.ties import Kept, Tie, image_of, tilted

NEW_VIEWS, _CLOSE_CALLS, _VIEWS_TRIED, _SAMPLE = 28, 20, 160, 256
_OWN_LEARNT, _CROPS_LEARNT, _ZOOM = 400, 256, 0.6
_MATCHED_EVERY = 10
_WORTH_A_CONTROL, _PICKED = 1e-3, 0.01
_BACKBONE, _SIDE = "hf:facebook/dinov2-small", 32
_TEACHERS_NOISE, _LABELS_NOISE, _TOSSES = 3.0, 0.3, 1000


def releases_in(kept: Kept) -> list[str]:
    """Return the releases that served some evidence, the one that was last in use first."""
    ends = sorted((source[-1] for source in kept.sources), reverse=True)
    return list(dict.fromkeys(tie.release for tie in ends))


@dataclass(frozen=True)
class KeptImages:
    """The evidence under one key, and the release that reads it."""

    state: State
    kept: Kept
    key: bytes
    hardened: Hardened
    names: tuple[str, ...]
    """Its classes, as the server names them."""

    def __len__(self) -> int:
        return sum(map(len, self.kept.sources))

    @cached_property
    def sample(self) -> Images:
        """Some images from every source. They stand in for the owner's data."""
        return self._images(list(islice(filter(None, chain(*zip_longest(*self.kept.sources))), _SAMPLE)))

    def new_views(self, keyed: Keyed) -> Probes:
        """Images that nobody has sent: close calls, which expose a reseller, then each class's clearest."""
        chosen, rng = self.sample[torch.arange(_VIEWS_TRIED) % len(self.sample)], generator("new views")
        images = Images(torch.cat([as_bytes(warp(batch, rng)) for batch in chosen.batches()]))
        views = read_probes(keyed, images, torch.zeros(len(images), dtype=torch.long))
        rows = hardest(self.hardened, views["truth"], views.readings.get("rejected"))[0].tolist()
        decided = decide(views["truth"], self.hardened.threshold).tolist()
        clearest = {decided[row]: row for row in rows}
        order = dict.fromkeys([*rows[:_CLOSE_CALLS], *clearest.values(), *rows[::-1], *range(len(views))])
        return views.take(torch.tensor(list(order)))

    def test(
        self, ask: Callable[[Tensor], Tensor], queries: int, seen: list[tuple[Tensor, Tensor]], order: Tensor
    ) -> TieTest:
        """Bet on the signs. `seen` has the model's and the suspect's answers so far, and gains the rest."""
        matched, asked = order, 0

        def scores(tie: Tie) -> dict[str, float]:
            nonlocal matched, asked
            if tie.first not in self.names or tie.second not in self.names:  # another release's classes
                return {}
            if asked % _MATCHED_EVERY == 0:
                matched = likeliest_order(seen, order)
            image, asked = self._image(tie), asked + 1
            seen.append((self._truth(self._for_model(image)), ask(image)))
            row = tilted(in_model_order(seen[-1][1], matched)[0].numpy(), self.hardened.threshold)
            return dict(zip(self.names, row.tolist(), strict=True))

        return examine_ties(self.kept, self.key, scores, queries)

    def controlled(self, found: TieTest, own: Images, device: torch.device) -> KeyTest:
        """Void the test if the signs make sense, as they do if only true classes were kept."""
        outcomes = [bet.outcome for bet in found.bets if bet.outcome]
        score = sum(outcomes) / math.sqrt(len(outcomes) or 1)
        test = KeyTest(of="tie-breaks", z=score, p_value=found.p_value)
        if found.p_value > _WORTH_A_CONTROL and not found.accounts:
            return test
        numbers = {name: number for number, name in enumerate(self.names)}
        bets = [bet for bet in found.bets if {bet.served, bet.other} <= numbers.keys()]
        # Honest traffic must not hide an account that was filled.
        bets = sorted(bets, key=lambda bet: bet.tie.client not in found.accounts)[:_SAMPLE]
        named = sum(bet.tie.client in found.accounts for bet in bets)
        groups = [torch.arange(count) for count in {named, len(bets)} if count]
        ties, rng = self._images([bet.tie for bet in bets]), generator("control's crops")
        cropped = ties[torch.arange(_CROPS_LEARNT) % len(ties)]
        teachers = [as_bytes(random_crop(batch, rng, _ZOOM)) for batch in cropped.batches()]
        images = Images(torch.cat([ties.pixels, *teachers, own[:_OWN_LEARNT].pixels]))
        answers = torch.cat([self._truth(batch) for batch in images[len(ties) :].batches()])
        pairs = torch.tensor([(numbers[bet.served], numbers[bet.other]) for bet in bets])
        control = min(1, len(groups) * min(chances_of_sense(images, pairs, answers, groups, device)))
        return test.beside_control(control, control < _PICKED)

    def _images(self, ties: list[Tie]) -> Images:
        return Images(torch.cat([as_bytes(self._for_model(self._image(tie))) for tie in ties]))

    def _truth(self, images: Tensor) -> Tensor:
        return self.hardened.original.answer(images, generator("probes")).probabilities

    def _image(self, tie: Tie) -> Tensor:
        return as_floats(torch.from_numpy(image_of(self.state, tie))[None]).float()

    def _for_model(self, image: Tensor) -> Tensor:
        return ResizeSpec(self.hardened.shape).apply(image).contiguous()


@torch.no_grad()
def chances_of_sense(
    images: Images, pairs: Tensor, answers: Tensor, groups: list[Tensor], device: torch.device
) -> list[float]:
    """Return for each group of ties the chance that fair coins make as much sense as its served classes.

    The ties are the first images, each with its served class and its other one. The rest have the undefended
    model's answers. Classes make sense if a student of those expects them, and if like images get like ones.
    """
    count, features = len(pairs), _features(images, device).double()
    distances = torch.cdist(features, features).square()
    kernel, logits = (-distances / distances.mean().clamp_min(1e-12)).exp(), centred_logits(answers).double()
    noisy = kernel[count:, count:] + _TEACHERS_NOISE * torch.eye(len(answers))
    expected = kernel[:count, count:] @ torch.linalg.solve(noisy, logits - logits.mean(0))
    coins = torch.randint(2, (count, _TOSSES), generator=generator("control's coins"))
    coins[:, 0] = 0
    tossed = pairs.gather(1, coins)

    def chance(rows: Tensor) -> float:
        precision = (kernel[rows][:, rows] + _LABELS_NOISE * torch.eye(len(rows))).inverse()
        taught = expected[rows].gather(1, tossed[rows]).sum(0)
        alike = torch.stack([-precision[each[:, None] == each].sum() for each in tossed[rows].T])
        sense = taught / (taught.std() + 1e-9) + alike / (alike.std() + 1e-9)
        return float((sense >= sense[0]).double().mean())

    return list(map(chance, groups))


def _features(images: Images, device: torch.device) -> Tensor:
    """A public network's class token. Small images, or no network, leave the pixels."""
    if images.shape.is_photo:
        with suppress(InputError):
            backbone = BackboneSpec.choose(_BACKBONE, images.shape, DEFAULT_BACKBONES[_BACKBONE])
            return Embedder((backbone,)).all(images, device).split(list(backbone.widths), 1)[-2]
    size = min(_SIDE, images.shape.height), min(_SIDE, images.shape.width)
    return torch.cat([F.adaptive_avg_pool2d(batch, size).flatten(1) for batch in images.batches()])
