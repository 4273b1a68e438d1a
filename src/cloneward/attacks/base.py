"""What an attack is, what it is given and what it gives back."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from torch import nn

from cloneward.data.images import Images
from cloneward.devices import CPU
from cloneward.models.backbones import Embedder
from cloneward.models.scene_bank import SceneBank
from cloneward.models.zoo import DEFAULT_CLONE, build_network
from cloneward.registry import Method
from cloneward.targets.oracle import Oracle
from cloneward_runtime.shape import ImageShape

Knowledge = Literal["no-data", "similar-data", "few-images", "field-images"]


@dataclass(frozen=True)
class Attacker:
    """The attacker holds all that an attack may use besides the oracle."""

    rng: torch.Generator
    clone: str = DEFAULT_CLONE
    images: Images | None = None
    """The thief's pool, known images or field images, by its `knowledge`; in the oracle's shape."""
    device: torch.device = CPU
    embedder: Embedder | None = None
    """Frozen public backbones, if the clone is to be a head on them."""
    robust: bool = False
    """Whether such a head discards the answers that do not fit it."""
    scenes: SceneBank = field(default=SceneBank(0))
    """Thieves who take the same numbers from it share the work on them."""
    may_steer: Callable[[], bool] = lambda: True
    """False while the audit saves the time of steering scenes, since the thief has little but decoys."""

    def new_clone(self, oracle: Oracle) -> nn.Module:
        return build_network(self.clone, oracle.shape, oracle.classes, self.rng).to(self.device)


@dataclass(frozen=True)
class Step:
    """A step says where an attack stands. The last step's clone is its result."""

    clone: nn.Module
    """From images in 0..1 to logits. The harness scores a copy, so its mode does not matter."""
    done: float
    """The fraction of the work behind it, for the time estimate."""
    measures: Mapping[str, float] = field(default_factory=dict)
    """The method's own figures for this round, kept in the result's trace."""


class Attack(Method):
    """An attack is frozen settings and one loop.

    `start` builds a dataclass that holds everything the loop changes. Whenever `run` yields, that
    dataclass, the attacker's generator and the oracle's count can be saved; given them back, `run`
    carries on exactly as it would have. So a loop keeps nothing in local variables across a yield.
    """

    knowledge: ClassVar[Knowledge] = "no-data"
    needs_probabilities: ClassVar[bool] = False
    aimed_at: ClassVar[str | None] = None
    """The defense whose method this attack knows, if any."""
    runs_once: ClassVar[bool] = False
    """Whether an audit that adds it unasked gives it only the first answer mode and treatment."""

    @abstractmethod
    def start(self, oracle: Oracle, attacker: Attacker) -> Any:
        """The state before the first query. It sends none."""

    @abstractmethod
    def run(self, state: Any, oracle: Oracle, attacker: Attacker) -> Iterator[Step]:
        """Spend the budget, and yield after each round: at least once."""

    def takes_backbones(self, named: bool) -> bool:
        """Whether its clone is a head on an audit's backbones, which the user may have `named`."""
        return False

    def usable_images(self, known: Images) -> Images:
        """What a `few-images` attack uses of the real images that it may have."""
        return known

    def memory_needed(self, shape: ImageShape, classes: int, budget: int) -> int:
        """About how many bytes of queries and answers a run holds at most."""
        return 0
