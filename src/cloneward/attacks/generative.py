"""The settings of every attack that trains a generator beside its clone."""

from typing import ClassVar

from pydantic import Field
from torch import Tensor, nn

from cloneward.attacks.base import Attack, Attacker
from cloneward.attacks.generators import GeneratorName, ImageGenerator, build_generator
from cloneward.attacks.learner import Learner, Optimiser, Schedule
from cloneward.data.images import batch_size_for
from cloneward.models.placement import place
from cloneward.targets.oracle import Oracle


class GenerativeAttack(Attack):
    smallest_batch: ClassVar[int] = 32

    generator: GeneratorName = "light"
    """`light` is made for a CPU; `dfme` and `mega` are those papers' own."""
    batch_size: int | None = Field(None, ge=2, le=4096)
    """Images in a step. By default it grows with the budget, up to 256."""
    clone_optimiser: Optimiser = "adam"
    """What trains the clone."""
    clone_rate: float = Field(3e-3, gt=0, le=1)
    """The clone's learning rate. A pretrained clone takes a third of it."""
    generator_optimiser: Optimiser = "adam"
    """What trains the generator."""
    generator_rate: float = Field(1e-3, gt=0, le=1)
    """The generator's learning rate."""
    schedule: Schedule = "cosine"
    """How both rates fall. `drops` multiply them by 0.3 at those percentages of the run."""

    def batch(self, oracle: Oracle) -> int:
        scaled = max(self.smallest_batch, 8 * round(oracle.budget**0.4 / 20))
        return self.batch_size or min(scaled, batch_size_for(oracle.shape))

    def new_clone(self, oracle: Oracle, attacker: Attacker) -> Learner[nn.Module]:
        clone = attacker.new_clone(oracle)
        rate = self.clone_rate / 3 if getattr(clone, "pretrained", False) else self.clone_rate
        return Learner(clone, self.clone_optimiser, rate, self.schedule)

    def new_generator(self, oracle: Oracle, attacker: Attacker) -> Learner[ImageGenerator]:
        generator = place(build_generator(self.generator, oracle.shape, attacker.rng), attacker.device)
        return Learner(generator, self.generator_optimiser, self.generator_rate, self.schedule)

    def ask_fresh(
        self, generator: ImageGenerator, oracle: Oracle, attacker: Attacker
    ) -> tuple[Tensor, Tensor]:
        """A batch of new images with their answers, or as much of one as the budget still holds."""
        images = generator.sample(min(self.batch(oracle), oracle.remaining), attacker.rng)
        return images, oracle.query(images)
