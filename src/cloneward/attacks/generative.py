"""What the attacks that train a generator beside their clone share: settings, and how a run begins."""

from typing import ClassVar, TypeVar

import torch
from pydantic import Field, field_validator
from torch import Tensor

from cloneward.attacks.base import Attacker
from cloneward.attacks.common.generators import GeneratorName, ImageGenerator, build_generator
from cloneward.attacks.common.resume import StagedAttack, StagedRun
from cloneward.attacks.common.trainer import CloneTrainer, OptimiserName, ScheduleName, named_recipe
from cloneward.data.images import batch_size_for
from cloneward.models.training.trainer import Network, Trainer
from cloneward.targets.oracle import Oracle

LONG_RUN = 20_000
SMALL_PHOTOS = {"generator": "layers", "batch_size": 64, "clone_optimiser": "muon", "clone_rate": 6e-3}
"""With these settings, a CPU makes a useful clone of a CIFAR-10 model in minutes."""


class GenerativeAttack(StagedAttack):
    """A generative attack has these settings for its generator, its batches and its optimisers."""

    smallest_batch: ClassVar[int] = 32
    long_run_optimiser: ClassVar[OptimiserName] = "adam"

    generator: GeneratorName = "light"
    """`light` and, for small photos, `layers` are made for a CPU; `dfme` and `mega` are those papers' own."""
    pixel_range: str = "0..1"
    """The generator's darkest and brightest value, as `LOW..HIGH`. What lies outside 0..1 is clipped."""
    batch_size: int | None = Field(None, ge=2, le=4096)
    """Images in a step. By default it grows with the budget, up to 256."""
    clone_optimiser: OptimiserName | None = None
    """What trains the clone: by default Adam, or Muon where it does better in runs of over 20k queries."""
    clone_rate: float = Field(3e-3, gt=0, le=1)
    """The clone's learning rate. A pretrained clone takes a third of it."""
    generator_optimiser: OptimiserName = "adam"
    """What trains the generator."""
    generator_rate: float = Field(1e-3, gt=0, le=1)
    """The generator's learning rate."""
    schedule: ScheduleName = "cosine"
    """How both rates fall. `drops` multiply them by 0.3 at those percentages of the run."""

    @field_validator("pixel_range")
    @classmethod
    def _leaves_some_contrast(cls, pixel_range: str) -> str:
        low, high = _bounds(pixel_range)
        if not (low >= -1 and max(low, 0) < min(high, 1) and high <= 2):
            raise ValueError("it must rise, overlap 0..1 and stay within -1..2")
        return pixel_range

    def batch(self, oracle: Oracle) -> int:
        scaled = max(self.smallest_batch, 8 * round(oracle.budget**0.4 / 20))
        return self.batch_size or min(scaled, batch_size_for(oracle.shape))


G = TypeVar("G", bound=GenerativeAttack)


class GenerativeRun(StagedRun[G]):
    """A generative run makes its clone, its generator and their trainers as its attack's settings say."""

    def __init__(self, attack: G, oracle: Oracle, attacker: Attacker) -> None:
        super().__init__(attack, oracle, attacker)
        self.batch = attack.batch(oracle)

    def new_student(self) -> CloneTrainer:
        attack, clone = self.attack, self.attacker.new_clone(self.oracle)
        optimiser = attack.long_run_optimiser if self.oracle.budget > LONG_RUN else "adam"
        rate = attack.clone_rate
        if getattr(clone, "pretrained", False):  # long steps would wipe out what it knows
            optimiser, rate = "adam", rate / 3
        return CloneTrainer(clone, named_recipe(attack.clone_optimiser or optimiser, rate, attack.schedule))

    def new_generator(self) -> ImageGenerator:
        pixel_range = _bounds(self.attack.pixel_range)
        return build_generator(self.attack.generator, self.oracle.shape, self.rng, pixel_range)

    def trainer(self, network: Network) -> Trainer[Network]:
        """Return a trainer with the generator's settings."""
        recipe = named_recipe(
            self.attack.generator_optimiser, self.attack.generator_rate, self.attack.schedule
        )
        return Trainer(network.to(self.device), recipe)

    def ask_fresh(self, generator: ImageGenerator) -> tuple[Tensor, Tensor]:
        """Return a batch of new images with their answers, or as much of one as the budget still holds."""
        images = generator.sample(min(self.batch, self.oracle.remaining), self.rng)
        return images, self.oracle.query(images)

    def ask_batches(self, generator: ImageGenerator, count: int) -> list[tuple[Tensor, Tensor]]:
        """Return up to `count` new batches with their answers. They are sent as one, so a GPU waits once."""
        total = min(count * self.batch, self.oracle.remaining)
        batches = [
            generator.sample(min(self.batch, total - at), self.rng) for at in range(0, total, self.batch)
        ]
        answers = self.oracle.query(torch.cat(batches)).split(self.batch) if batches else ()
        return list(zip(batches, answers, strict=True))


def _bounds(pixel_range: str) -> tuple[float, float]:
    low, _, high = pixel_range.partition("..")
    try:
        return float(low), float(high)
    except ValueError:
        raise ValueError("write it as LOW..HIGH, such as 0.28..0.68") from None
