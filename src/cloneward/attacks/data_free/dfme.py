"""DFME (Truong, Maini, Walls and Papernot) and MAZE (Kariyappa, Prakash and Qureshi), both of CVPR 2021.

In both, the generator learns from a gradient that is estimated from queries by forward differences.
"""

from collections.abc import Callable

import torch
from pydantic import Field
from torch import Generator, Tensor

from cloneward.attacks.base import Presets, Work
from cloneward.attacks.boundary import coarse_noise, per_row, unit
from cloneward.attacks.generative import LONG_RUN, SMALL_PHOTOS, GenerativeAttack, GenerativeRun
from cloneward.attacks.replay import EVERY_ANSWER, Replay
from cloneward.attacks.trainer import Loss, distillation_loss, kl_divergence
from cloneward.devices import full_precision


def _presets(**published: object) -> Presets:
    """What the two papers share, with the settings of one."""
    optimisers = {"clone_optimiser": "sgd", "clone_rate": 0.1, "generator_rate": 1e-4}
    paper = {"generator": "dfme", **optimisers, "probe_step": 1e-3, **published}
    # DFME's code feeds tanh to a network that expects standardised pixels, so its images stay within
    # one standard deviation of the data's mean.
    cifar, mnist = {"pixel_range": "0.28..0.68"}, {"pixel_range": "-0.18..0.44"}
    return {"paper": paper | cifar, "paper-mnist": paper | mnist, "cpu-cifar": SMALL_PHOTOS | cifar}


class Dfme(GenerativeAttack):
    """DFME: a generator seeks images on which clone and target differ, by finite differences."""

    name = "dfme"
    long_run_optimiser = "muon"
    needs_probabilities = True
    smallest_batch = 8  # queries limit the number of steps, so small budgets need small batches
    presets = _presets(batch_size=256, schedule="drops-10-30-50")

    generator_rate: float = Field(3e-4, gt=0, le=1)
    """The generator's learning rate. It is low because its gradient is a noisy estimate."""
    clone_steps: int = Field(5, ge=1)
    """Clone steps, each on a new batch, for every generator step."""
    directions: int = Field(1, ge=1)
    """Random directions probed around each image in a generator step."""
    probe_step: float = Field(0.5, gt=0)
    """The length of a probe, before the generator's last activation."""


class DfmeRun(GenerativeRun[Dfme], of=Dfme):
    """A run of DFME alternates one step of the generator with a few of the clone."""

    def set_up(self) -> None:
        self.student, self.generator = self.new_student(), self.trainer(self.new_generator())

    def algorithm(self) -> Work:
        # Batch norm that follows the generator's drifting images ends up wrong for real ones.
        freezes = self.attack.clone_optimiser is None and self.oracle.budget > LONG_RUN
        while self.oracle.remaining:
            self.generator_step(distillation_loss)
            done, frozen = self.done, freezes and self.done > 0.1  # after a warm-up
            for images, answers in self.ask_batches(self.generator.network, self.attack.clone_steps):
                self.student.learn(images, answers, done, distillation_loss, training=not frozen)
            yield None

    def generator_step(self, loss: Loss) -> tuple[Tensor, Tensor] | None:
        """Raise `loss`, if the budget pays for the probes. Return the unprobed batch and its answers."""
        attack, oracle, generator = self.attack, self.oracle, self.generator.network
        if oracle.remaining <= self.batch * (attack.directions + 1):
            return None

        def probe(moved: Tensor) -> Tensor:
            probes = generator.to_image(moved)
            return loss(clone(probes), oracle.query(probes))

        points = generator.pre_activation(generator.codes(self.batch, self.rng))
        # In TF32 or bfloat16, the clone's rounding would be larger than what a probe changes.
        with torch.no_grad(), full_precision:
            images, clone = generator.to_image(points), self.student.clone.eval()
            answers = oracle.query(images)
            losses = loss(clone(images), answers)
            slope = estimate_gradient(probe, points, losses, attack.directions, attack.probe_step, self.rng)
        # The gradient of this product at the points is the estimate, and autograd carries it on.
        self.generator.step(-(points * slope).sum((1, 2, 3)), self.done)
        return images, answers


class Maze(Dfme):
    """MAZE: DFME's game on the KL divergence, with more probes and a replay of old answers."""

    name = "maze"
    replay_size = EVERY_ANSWER
    presets = _presets(batch_size=128, generator_optimiser="sgd", keep_all=False)

    directions: int = Field(10, ge=1)
    """Random directions probed around each image in a generator step."""
    replay_steps: int = Field(10, ge=0)
    """Clone steps on old answers for every generator step."""
    keep_all: bool = True
    """Keep every batch the clone trained on for replay, not just the last of each iteration."""


class MazeRun(DfmeRun, of=Maze):
    """A run of MAZE follows each of DFME's iterations with steps on old answers."""

    attack: Maze

    def set_up(self) -> None:
        super().set_up()
        self.replay = Replay(self.oracle, self.device)

    def algorithm(self) -> Work:
        while self.oracle.remaining:
            probed = self.generator_step(kl_divergence)
            batches = [probed] if probed else []
            batches += self.ask_batches(self.generator.network, self.attack.clone_steps - len(batches))
            for batch in batches if self.attack.keep_all else batches[-1:]:
                self.replay.add(*batch)
            batches += [self.replay.sample(self.batch, self.rng) for _ in range(self.attack.replay_steps)]
            for batch in batches:
                self.student.learn(*batch, self.done, kl_divergence)
            yield None


@torch.no_grad()
def estimate_gradient(
    loss: Callable[[Tensor], Tensor], points: Tensor, losses: Tensor, probes: int, step: float, rng: Generator
) -> Tensor:
    """Estimate the gradient of `loss` at each point x, from forward differences in random directions u.

    It is (d / m) sum_j u_j (f(x + step u_j) - f(x)) / step, where f(x) is `losses` and m is `probes`.
    `loss` gives one value a point, and is called once for each of the m directions.
    """
    total = torch.zeros_like(points)
    for _ in range(probes):
        direction = unit(coarse_noise(points, 0, rng))
        total += direction * per_row(loss(points + step * direction) - losses)
    return total * (points[0].numel() / (probes * step))
