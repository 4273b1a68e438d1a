"""DFMS-HL (Sanyal, Addepalli and Babu, CVPR 2022), with its proxy images of grey shapes."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Generator, Tensor

from cloneward.attacks.base import Knowledge, Work, published
from cloneward.attacks.generative import SMALL_PHOTOS, GenerativeAttack, GenerativeRun, build_discriminator
from cloneward.attacks.replay import Replay
from cloneward.attacks.trainer import OptimiserName, class_balance_loss, distillation_loss
from cloneward.data.images import Images, batch_size_for
from cloneward.randomness import draw_seed, generator
from cloneward_runtime.shape import ImageShape


class DfmsHl(GenerativeAttack):
    """DFMS-HL: a GAN on unrelated images, steered by the clone to cover every class."""

    name = "dfms-hl"
    presets = published(
        generator="dfme",
        batch_size=64,
        clone_optimiser="sgd",
        clone_rate=0.01,
        generator_rate=2e-4,
        shapes=50,
        shape_size=0.1,
        contrast=1,
        gan_epochs=200,
        clone_epochs=200,
        restart_clone=True,
        diversity=500,
        replay_steps=0,
        clone_steps=1,
    ) | {"cpu-cifar": SMALL_PHOTOS}

    proxy: Literal["shapes", "pool"] = "shapes"
    """What the GAN imitates: shapes that it draws itself, or the images of `--pool`."""
    shapes: int = Field(24, ge=1, le=1000)
    """Shapes in a drawn image."""
    shape_size: float = Field(0.3, gt=0, le=2)
    """The largest shape, as a fraction of the image's side."""
    contrast: float = Field(4, gt=0)
    """Above 1, pushes the drawn greys towards black and white."""
    gan_epochs: float = Field(1, ge=0)
    """Passes over the proxy images that train the GAN before any query; half as many tune it later."""
    clone_epochs: float = Field(2, gt=0)
    """Passes over the answers in each of the clone's two first trainings."""
    restart_clone: bool = False
    """Throw the first clone away once it has tuned the generator."""
    diversity: float = Field(20, ge=0)
    """The weight of class balance in the generator's loss, in the last stage."""
    clone_steps: int = Field(4, ge=1)
    """New batches for every step of the GAN, in the last stage."""
    replay_steps: int = Field(1, ge=0)
    """Clone steps on old answers for every new batch, in the last stage."""
    generator_optimiser: OptimiserName = "adam-gan"
    """What trains the generator and the discriminator."""

    @property
    def knowledge(self) -> Knowledge:  # type: ignore[override]
        return "similar-data" if self.proxy == "pool" else "no-data"

    def memory_needed(self, shape: ImageShape, classes: int, budget: int) -> int:
        return Replay.bytes_needed(shape, classes, budget) + _proxy_size(shape, budget) * shape.size


class DfmsRun(GenerativeRun[DfmsHl], of=DfmsHl):
    """A run of DFMS-HL trains the GAN and the clone twice each, and then alternates between them."""

    def set_up(self) -> None:
        attack, oracle = self.attack, self.oracle
        self.shares = {"train": 0.06, "ask": 0.01, "clone": 0.05, "tune": 0.04, "alternate": 0.78}
        self.discriminator = self.trainer(build_discriminator(attack.generator, oracle.shape, self.rng))
        self.student, self.generator = self.new_student(), self.trainer(self.new_generator())
        self.replay, self.size = Replay(oracle, self.device), _proxy_size(oracle.shape, oracle.budget)
        self.shapes_seed = draw_seed(self.rng)
        """Drawing the shapes again is cheaper than saving them."""

    def algorithm(self) -> Work:
        attack, proxy = self.attack, self._proxy()
        gan_steps = math.ceil(attack.gan_epochs * self.size / self.batch)
        for _ in self.steps("train", gan_steps):
            self._gan_step(proxy, diversity=0.0)
            yield None
        yield from self._first_clone(proxy)
        for _ in self.steps("tune", gan_steps // 2):
            self._gan_step(proxy, diversity=10.0)
            yield None
        if attack.restart_clone and self.once():
            self.student = self.new_student()
        yield from self._first_clone(proxy)

        left = self.oracle.budget - 2 * (self.size // 2)
        for step in self.steps("alternate", math.ceil(left / self.batch)):
            (fresh,) = self.ask_batches(self.generator.network, 1)
            self.replay.add(*fresh)
            old = [self.replay.sample(self.batch, self.rng) for _ in range(attack.replay_steps)]
            for batch in (fresh, *old):
                self.student.learn(*batch, self.oracle.spent, distillation_loss)
            if step % attack.clone_steps == 0:
                self._gan_step(proxy, attack.diversity)
            yield None

    def _first_clone(self, proxy: Images) -> Work:
        """Have proxy and generated images labelled, half and half, and train the clone on the answers."""
        total = self.size // 2
        for rows in self.batches("ask", total, self.batch):
            generated = self.generator.network.sample(len(rows) - len(rows) // 2, self.rng)
            images = torch.cat([generated, self._sample(proxy, len(rows) // 2)])
            self.replay.add(images, self.oracle.query(images))
            yield None
        for _ in self.steps("clone", math.ceil(self.attack.clone_epochs * total / self.batch)):
            batch = self.replay.sample(self.batch, self.rng)
            self.student.learn(*batch, self.oracle.spent, distillation_loss)
            yield None

    def _gan_step(self, proxy: Images, diversity: float) -> None:
        generator, discriminator = self.generator.network, self.discriminator.network
        generated = generator(generator.codes(self.batch, self.rng))
        loss = F.softplus(-discriminator(generated)).mean()  # -log D(G(z))
        if diversity:
            loss = loss + diversity * class_balance_loss(self.student.logits(generated).softmax(1))
        self.generator.step(loss, self.oracle.spent)
        real, fake = discriminator(torch.cat([self._sample(proxy, self.batch), generated.detach()])).chunk(2)
        self.discriminator.step(F.softplus(-real) + F.softplus(fake), self.oracle.spent)

    def _proxy(self) -> Images:
        attack, shape, rng = self.attack, self.oracle.shape, generator(self.shapes_seed)
        if attack.proxy == "pool":
            return self.attacker.own_images
        pixels = torch.empty(self.size, *shape, dtype=torch.uint8)
        for part in pixels.split(batch_size_for(shape)):
            drawn = draw_shapes(len(part), shape, rng, attack.shapes, attack.shape_size, attack.contrast)
            part.copy_(drawn.mul(255).round())
        return Images(pixels)

    def _sample(self, proxy: Images, count: int) -> Tensor:
        rows = torch.randint(len(proxy), (count,), generator=self.rng)
        return proxy.floats(rows).to(self.device, non_blocking=True)


def _proxy_size(shape: ImageShape, budget: int) -> int:
    """How many shape images are drawn, and how many queries the two first clones get between them."""
    return max(1, min(budget // 10, 50_000, 2**28 // shape.size))


def draw_shapes(
    count: int, shape: ImageShape, rng: Generator, shapes: int = 50, size: float = 0.1, contrast: float = 1
) -> Tensor:
    """Draw images of grey shapes, each of which spans between half of `size` and `size` of the side.

    Greys are uniform, then stretched by `contrast` and clipped. The defaults are the paper's.
    """

    def stretch(grey: Tensor) -> Tensor:
        return ((grey - 0.5) * contrast + 0.5).clamp(0, 1)

    height, width = (min(side, 64) for side in shape[1:])
    rows, columns = ((torch.arange(side) + 0.5) / side for side in (height, width))
    images = stretch(torch.rand(count, 1, 1, 1, generator=rng)).repeat(1, 1, height, width)
    for index in range(shapes):
        y, x, tall, wide, grey = torch.rand(5, count, 1, 1, 1, generator=rng)
        down = (rows[:, None] - y) / (size * (1 + tall) / 4)
        across = (columns - x) / (size * (1 + wide) / 4)
        # Each measure is 1 on the outline. An edge one pixel soft stands for the paper's blur.
        if index % 3 == 0:
            reach = torch.maximum(down.abs(), across.abs())
        elif index % 3 == 1:
            reach = (down.square() + across.square()).sqrt_()
        else:
            reach = torch.maximum(down, 2 * across.abs() - down)
        pixels_a_radius = 3 / 8 * size * max(height, width)
        images.lerp_(stretch(grey), reach.sub_(1).mul_(-pixels_a_radius).add_(0.5).clamp_(0, 1))
    if (height, width) != shape[1:]:
        images = F.interpolate(images, shape[1:], mode="bilinear")
    return images.repeat(1, shape.channels, 1, 1)
