"""What a guard costs honest users on some images, and an exact bound on what it can cost on new ones."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from cloneward.data.images import Images
from cloneward.decisions import class_weights, decide
from cloneward.defenses.base import WholeModel, largest
from cloneward.defenses.hardened import Hardened
from cloneward.devices import full_precision
from cloneward.progress import ProgressCallback, silent
from cloneward.randomness import generator
from cloneward.targets.base import Answers

CONFIDENCE = 0.9
_SPENT_ON_CHANGES = 0.01
_HALVINGS, _DEVIATIONS = 24, 8
_RARE = 0.5
"""A class is rare if it has less than this part of an even share of the images."""


def rare_classes(labels: Tensor, classes: int = 0) -> list[int]:
    """Return the classes whose losses the overall drop could hide, and any that these labels lack."""
    sizes = labels.bincount(minlength=classes)
    return (sizes < _RARE * len(labels) / sizes.count_nonzero()).nonzero()[:, 0].tolist()


def most_lost(lost: int, gained: int | None, images: int, risk: float = 1 - CONFIDENCE) -> float:
    """Return the most that the true share of images lost, less the share gained, can plausibly be.

    If no image can be gained, `gained` is None, and this is the bound of Clopper and Pearson (1934).
    Otherwise the law of the difference also depends on how many answers change at all. That share is
    bounded first, and the worst case within it is taken (Berger and Boos, 1994).
    """
    changed = 0.0
    if gained is not None:
        changed, risk = most_lost(lost + gained, None, images, _SPENT_ON_CHANGES), risk - _SPENT_ON_CHANGES
    seen = lost - (gained or 0)

    def is_plausible(loss: float) -> bool:
        shares = np.unique(np.linspace(abs(loss), max(abs(loss), changed), 3))
        return max(_chance_of_at_most(seen, images, loss, share) for share in shares) > risk

    return min(1, largest(is_plausible, seen / images, 1, _HALVINGS) + 2 ** (1 - _HALVINGS))


def _chance_of_at_most(seen: int, images: int, loss: float, changed: float) -> float:
    """Each image adds -1, 0 or 1 to the difference, whose law is that of one image convolved with itself."""
    one_image = [(changed - loss) / 2, 1 - changed, (changed + loss) / 2]
    # The transform wraps round, which does no harm in a window of many standard deviations about the mean.
    reach = int(_DEVIATIONS * (images * changed) ** 0.5) + _DEVIATIONS
    lowest = round(images * (1 + loss)) - reach
    law = np.fft.irfft(np.fft.rfft(one_image, 2 * reach) ** images, 2 * reach)
    return float(np.roll(law, -lowest)[: max(0, images + seen + 1 - lowest)].sum())


@dataclass(frozen=True)
class Cost:
    """Each image's outcome. Losses are points of accuracy or, without labels, of agreement."""

    lost: Tensor
    """1 where a right decision became wrong, -1 where a wrong one became right, and 0 elsewhere."""
    classes: Tensor
    can_gain: bool

    def __len__(self) -> int:
        return len(self.lost)

    @property
    def drop(self) -> float:
        return 100 * int(self.lost.sum()) / len(self)

    @property
    def balanced_drop(self) -> float:
        """The drop when every class has an equal say."""
        return 100 * float(class_weights(self.classes) @ self.lost.double())

    @property
    def bound(self) -> float:
        """The most that is lost on new images of the same kind, at 90% confidence."""
        lost, gained = int((self.lost > 0).sum()), int((self.lost < 0).sum())
        return 100 * most_lost(lost, gained if self.can_gain else None, len(self))

    @property
    def least(self) -> float:
        """The least that is lost on new images, at the same confidence."""
        return -replace(self, lost=-self.lost, can_gain=True).bound

    @property
    def best_bound(self) -> float:
        """The bound if nothing were lost. So few images can vouch for no smaller one."""
        return replace(self, lost=torch.zeros_like(self.lost)).bound

    def of_worst_rare_class(self) -> "Cost | None":
        """Return the outcomes of the rare class that loses most."""
        rare = [self.classes == each for each in rare_classes(self.classes) if each in self.classes]
        costs = (Cost(self.lost[rows], self.classes[rows], self.can_gain) for rows in rare)
        return max(costs, key=lambda cost: (cost.drop, -len(cost)), default=None)

    def with_rejections(self, rejected: Tensor, classes: Tensor) -> "Cost":
        """Return this cost with more images, each of which is lost if a gate rejected it."""
        return Cost(
            torch.cat([self.lost, rejected.long()]), torch.cat([self.classes, classes]), self.can_gain
        )


class CostMeter:
    """Measures one guard on the same images and the same noise at any strength. The model sees them once."""

    def __init__(self, hardened: Hardened, images: Images, progress: ProgressCallback = silent) -> None:
        self.hardened, self._images, self._progress = hardened, images, progress
        self._device = hardened.guard.strength.device
        self._truths = [hardened.original.answer(batch.to(self._device)) for batch in images.batches()]
        decided = decide(torch.cat([truth.probabilities for truth in self._truths]).cpu(), hardened.threshold)
        self._classes = decided if images.labels is None else images.labels
        self._undefended, self._decided, self._has_gate = decided, dict[str, Tensor](), False

    def __call__(self, strength: float, client: str | None = None, draw: str = "calibration") -> Cost:
        """Leave the guard at this strength, and return its cost to a caller with that client's mark."""
        noise = self._prepare(strength, draw).split([len(truth.probabilities) for truth in self._truths])
        decided = []
        for batch in zip(self._images.batches(), noise, self._truths, strict=True):
            decided.append(self._decide(*batch, client))
            self._progress("Measuring the cost", len(decided) / len(noise))
        self._decided[draw] = torch.cat(decided)
        return self._cost(self._decided[draw])

    def estimate(self, strength: float, draw: str) -> Cost:
        """Ask again only about the images that the last whole trial changed. Less noise spares the rest."""
        noise, decided = self._prepare(strength, draw), self._decided.get(draw, self._undefended).clone()
        for row in (decided != self._undefended).nonzero():
            decided[row] = self._decide(self._images.floats(row), noise[row])
        return self._cost(decided)

    def _prepare(self, strength: float, draw: str) -> Tensor:
        self.hardened.guard.strength.fill_(strength)
        return torch.rand(len(self._images), self.hardened.guard.noise_size, generator=generator(draw))

    def _cost(self, decided: Tensor) -> Cost:
        lost = (self._undefended == self._classes).long() - (decided == self._classes).long()
        can_gain = self._images.labels is not None and not self._has_gate
        return Cost(lost if can_gain else lost.clamp_min(0), self._classes, can_gain)

    @torch.no_grad()
    def _decide(
        self, images: Tensor, noise: Tensor, truth: Answers | None = None, client: str | None = None
    ) -> Tensor:
        images, noise, answer = images.to(self._device), noise.to(self._device), self.hardened.original.answer
        model = WholeModel(lambda asked: truth if truth and asked is images else answer(asked))
        with full_precision:
            served = self.hardened.guard.respond(
                model, images, noise, [client] * len(images) if client else ()
            )
        decided = decide(served.probabilities, self.hardened.threshold)
        # A rejected image counts as lost whatever is served for it, so a gate that only counts
        # gets the threshold that it would have in force.
        self._has_gate = served.flagged is not None
        return (decided if served.flagged is None else decided.where(~served.flagged, -1)).cpu()
