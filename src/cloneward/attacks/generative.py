"""What the attacks that train a generator share: its networks, its settings, and how a run uses it."""

import math
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import Annotated, ClassVar, Literal, TypeVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cloneward.attacks.base import StagedAttack, StagedRun
from cloneward.attacks.trainer import CloneTrainer, OptimiserName, ScheduleName, named_recipe
from cloneward.data.images import batch_size_for
from cloneward.models.training.trainer import Network, Trainer
from cloneward.randomness import seeded
from cloneward.settings import requiring
from cloneward_runtime.shape import ImageShape

GeneratorName = Literal["light", "layers", "dfme", "mega"]
Activation = Callable[[Tensor], Tensor]
_REGIONS, _WAVES = 4, 20
LONG_RUN = 20_000
_RANGE_RULE = "write it as LOW..HIGH, such as 0.28..0.68. It must rise, overlap 0..1 and stay within -1..2"
SMALL_PHOTOS = {"generator": "layers", "batch_size": 64, "clone_optimiser": "muon", "clone_rate": 6e-3}
"""With these settings, a CPU makes a useful clone of a CIFAR-10 model in minutes."""


class ImageGenerator(nn.Module):
    """A generator turns a code into a grid of features, then unbounded pre-activations, then an image."""

    def __init__(
        self, shape: ImageShape, code_size: int, grid: ImageShape, body: list[nn.Module], last: Activation
    ) -> None:
        super().__init__()
        self.shape, self.code_size, self.grid, self.activation = shape, code_size, grid, last
        self.pixel_range: tuple[float, ...] = (0.0, 1.0)
        self.project = nn.Linear(code_size, grid.size)
        self.body = nn.Sequential(*body)

    def codes(self, count: int, rng: torch.Generator) -> Tensor:
        codes = torch.randn(count, self.code_size, generator=rng)
        return codes.to(self.project.weight.device, non_blocking=True)

    def pre_activation(self, codes: Tensor) -> Tensor:
        maps, height, width = self.grid
        return self.body(self.project(codes).view(-1, height, width, maps).permute(0, 3, 1, 2))

    def to_image(self, values: Tensor) -> Tensor:
        """Any values give a valid image, so finite differences are taken before the activation."""
        if values.shape[2:] != self.shape[1:]:
            values = F.interpolate(values, self.shape[1:], mode="bilinear")
        low, high = self.pixel_range
        return (low + (high - low) * self.activation(values)).clamp(0, 1)

    def forward(self, codes: Tensor) -> Tensor:
        return self.to_image(self.pre_activation(codes))

    @torch.no_grad()
    def sample(self, count: int, rng: torch.Generator) -> Tensor:
        # Batch norm needs company, even for the last query of a budget.
        return self(self.codes(max(count, 2), rng))[:count]

    @torch.no_grad()
    def fix_statistics(self, codes: Tensor) -> None:
        """Freeze batch norm as it is on `codes`, so that an image no longer depends on its batch."""
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 1.0
        self.train().pre_activation(codes)
        self.eval()


def build_generator(name: GeneratorName, shape: ImageShape, rng: torch.Generator) -> ImageGenerator:
    """Build the named generator for images of this shape, with weights drawn from `rng`."""
    with seeded(rng):
        generator = {"light": _light, "layers": _layers, "dfme": _dfme, "mega": _mega}[name](shape)
    return generator.to(memory_format=torch.channels_last)


def build_discriminator(name: GeneratorName, shape: ImageShape, rng: torch.Generator) -> nn.Module:
    """Build a DCGAN's network from images to the logit of being real, narrow for our own generators."""
    widths = [shape.channels, *((64, 128, 256) if name in ("dfme", "mega") else (8, 16))]
    layers: list[nn.Module] = []
    with seeded(rng):
        for inputs, outputs in pairwise(widths):
            layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.LeakyReLU(0.2, inplace=True)]
        cells = math.prod(math.ceil(side / 2 ** (len(widths) - 1)) for side in shape[1:])
        network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(widths[-1] * cells, 1))
    return network.to(memory_format=torch.channels_last)


def _tanh(values: Tensor) -> Tensor:
    """tanh, moved from -1..1 to 0..1."""
    return torch.sigmoid(2 * values)


def _quartered(shape: ImageShape, maps: int, longest: float = math.inf) -> ImageShape:
    return ImageShape(maps, *(math.ceil(min(side, longest) / 4) for side in shape[1:]))


def _block(convolution: nn.Conv2d | nn.ConvTranspose2d, slope: float = 0.2) -> list[nn.Module]:
    return [convolution, nn.BatchNorm2d(convolution.out_channels), nn.LeakyReLU(slope, inplace=True)]


class _CoarseThenFine(nn.Module):
    """Doubles the resolution: a smooth enlargement, plus detail that starts at zero and is learnt."""

    def __init__(self, maps: int, channels: int) -> None:
        super().__init__()
        self.channels = channels
        self.convolution = nn.Conv2d(maps, 5 * channels, 3, padding=1, bias=False)
        nn.init.zeros_(self.convolution.weight[channels:])

    def forward(self, features: Tensor) -> Tensor:
        coarse, fine = self.convolution(features).split([self.channels, 4 * self.channels], 1)
        return F.interpolate(coarse, scale_factor=2, mode="bilinear") + F.pixel_shuffle(fine, 2)


def _light(shape: ImageShape) -> ImageGenerator:
    """Ours. It convolves at a quarter of the resolution and ends at half, so it costs less than a clone."""
    features = _block(nn.Conv2d(16, 32, 3, padding=1, bias=False))
    body = [*features, _CoarseThenFine(32, shape.channels), nn.BatchNorm2d(shape.channels, affine=False)]
    return ImageGenerator(shape, 64, _quartered(shape, 16, longest=64), body, nn.Hardtanh(0, 1))


class _Layers(nn.Module):
    """Paints shaded regions over each other. Each shading and each outline is a sum of cosine waves."""

    def __init__(self, channels: int, side: int) -> None:
        super().__init__()
        self.channels = channels
        places = math.pi * (torch.arange(side) + 0.5) / side
        self.waves = nn.Buffer(torch.outer(places, torch.arange(_WAVES)).cos())
        self.slopes = nn.Buffer(torch.tensor([0.65] * _REGIONS + [0.8] * (_REGIONS - 1)).view(-1, 1, 1))

    def forward(self, grid: Tensor) -> Tensor:
        # The first map holds the styles of the others, which are the shadings and then the outlines.
        amplitudes = grid[:, 1:]
        styles = grid[:, 0, : 4 + self.channels, : amplitudes.shape[1], None, None]
        stretch, slope, gain, grey = styles[:, :4].unbind(1)
        # As in photos, amplitude falls with frequency. Each map has a slope and a stretch of its own.
        squares, stretch = torch.arange(_WAVES, device=grid.device).square(), (1.3 * stretch - 0.2).exp()
        frequencies = 5 + squares[:, None] * stretch + squares / stretch
        envelope = (frequencies.log() * (0.3 * slope - self.slopes)).exp()
        envelope = envelope * envelope.square().sum((2, 3), keepdim=True).rsqrt()
        maps = self.waves @ (amplitudes * envelope) @ self.waves.T
        shadings = (1.6 * (0.6 * gain).exp() * maps + 0.9 * grey)[:, :_REGIONS, None]
        image, *paints = (shadings + 0.55 * styles[:, 4:, :_REGIONS].transpose(1, 2)).unbind(1)
        for paint, outline in zip(paints, maps[:, _REGIONS:].split(1, 1), strict=True):
            image = image.lerp(paint, (30 * outline - 4).sigmoid())
        return image


def _layers(shape: ImageShape) -> ImageGenerator:
    """Ours. It starts with the edges, spectrum and colours of photos, which the others take long to learn."""
    body = [_Layers(shape.channels, min(max(shape[1:]), 64)), nn.BatchNorm2d(shape.channels, affine=False)]
    return ImageGenerator(shape, 128, ImageShape(2 * _REGIONS, _WAVES, _WAVES), body, _tanh)


def _dfme(shape: ImageShape, code_size: int = 256, activation: Activation = _tanh) -> ImageGenerator:
    """As published with DFME. MAZE and DisGUIDE use it too."""
    body = [
        nn.BatchNorm2d(128),
        nn.Upsample(scale_factor=2),
        *_block(nn.Conv2d(128, 128, 3, padding=1)),
        nn.Upsample(scale_factor=2),
        *_block(nn.Conv2d(128, 64, 3, padding=1)),
        nn.Conv2d(64, shape.channels, 3, padding=1),
        nn.BatchNorm2d(shape.channels, affine=False),
    ]
    return ImageGenerator(shape, code_size, _quartered(shape, 128), body, activation)


def _mega(shape: ImageShape) -> ImageGenerator:
    """MEGA's authors have a small network for 28x28, and use DFME's with a ReLU above that."""
    if max(shape.height, shape.width) > 28:
        return _dfme(shape, 128, nn.Hardtanh(0, 1))
    body = [
        *_block(nn.ConvTranspose2d(5, 10, 5), 0.01),
        *_block(nn.ConvTranspose2d(10, 10, 5, stride=4), 0.01),
        nn.Conv2d(10, shape.channels, 6),
        nn.BatchNorm2d(shape.channels),
    ]
    return ImageGenerator(shape, 128, ImageShape(5, 4, 4), body, nn.Hardtanh(0, 1))


def _leaves_contrast(pixel_range: str) -> bool:
    with suppress(ValueError):
        low, high = map(float, pixel_range.split(".."))
        return low >= -1 and max(low, 0) < min(high, 1) and high <= 2
    return False


class GenerativeAttack(StagedAttack):
    """A generative attack has these settings for its generator, its batches and its optimisers."""

    smallest_batch: ClassVar[int] = 32
    long_run_optimiser: ClassVar[OptimiserName] = "adam"

    generator: GeneratorName = "light"
    """`light` and, for small photos, `layers` are made for a CPU; `dfme` and `mega` are those papers' own."""
    pixel_range: Annotated[str, requiring(_leaves_contrast, _RANGE_RULE)] = "0..1"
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


G = TypeVar("G", bound=GenerativeAttack)


class GenerativeRun(StagedRun[G]):
    """A generative run makes its clone, its generator and their trainers as its attack's settings say."""

    @property
    def batch(self) -> int:
        scaled = max(self.attack.smallest_batch, 8 * round(self.oracle.budget**0.4 / 20))
        return self.attack.batch_size or min(scaled, batch_size_for(self.oracle.shape))

    def new_student(self) -> CloneTrainer:
        attack, clone = self.attack, self.attacker.new_clone(self.oracle)
        optimiser = attack.long_run_optimiser if self.oracle.budget > LONG_RUN else "adam"
        rate = attack.clone_rate
        if getattr(clone, "pretrained", False):  # long steps would wipe out what it knows
            optimiser, rate = "adam", rate / 3
        return CloneTrainer(clone, named_recipe(attack.clone_optimiser or optimiser, rate, attack.schedule))

    def new_generator(self) -> ImageGenerator:
        generator = build_generator(self.attack.generator, self.oracle.shape, self.rng)
        generator.pixel_range = tuple(map(float, self.attack.pixel_range.split("..")))
        return generator

    def trainer(self, network: Network) -> Trainer[Network]:
        """Return a trainer with the generator's settings."""
        attack = self.attack
        recipe = named_recipe(attack.generator_optimiser, attack.generator_rate, attack.schedule)
        return Trainer(network.to(self.device), recipe)

    def ask_batches(self, generator: ImageGenerator, count: int) -> list[tuple[Tensor, Tensor]]:
        """Return up to `count` new batches with their answers. They are sent as one, so a GPU waits once."""
        size, total = self.batch, min(count * self.batch, self.oracle.remaining)
        batches = [generator.sample(min(size, total - sent), self.rng) for sent in range(0, total, size)]
        answers = self.oracle.query(torch.cat(batches)).split(size) if batches else ()
        return list(zip(batches, answers, strict=True))
