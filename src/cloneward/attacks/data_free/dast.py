"""DaST (Zhou, Wu, Liu, Liu and Zhu, CVPR 2020)."""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cloneward.attacks.base import Work, published
from cloneward.attacks.generative import GenerativeAttack, GenerativeRun, ImageGenerator
from cloneward.attacks.trainer import OptimiserName


class Dast(GenerativeAttack):
    """DaST: a generator with a branch for each class seeks images that the clone gets wrong."""

    name = "dast"
    long_run_optimiser = "muon"
    presets = published(
        generator="dfme",
        batch_size=500,
        clone_optimiser="adam-gan",
        clone_rate=1e-4,
        generator_rate=1e-4,
        schedule="constant",
    )

    generator_optimiser: OptimiserName = "adam-gan"
    """What trains the generator."""
    generator_rate: float = Field(2e-4, gt=0, le=1)
    """The generator's learning rate."""
    label_weight: float = Field(0.2, ge=0)
    """The paper's alpha at the start: how strongly a branch is held to its own class."""
    probability_weight: float = Field(0.1, ge=0)
    """The paper's beta: the weight of the squared error between probabilities. Labels do without it."""


class DastRun(GenerativeRun[Dast], of=Dast):
    """A run of DaST trains the clone and then the generator on each batch that it sends."""

    def set_up(self) -> None:
        self.student, trunk = self.new_student(), self.new_generator()
        self.generator = self.trainer(_BranchedGenerator(trunk, self.oracle.classes, self.rng))
        self.label_weight = torch.tensor(self.attack.label_weight, device=self.device)

    def algorithm(self) -> Work:
        oracle, generator = self.oracle, self.generator.network
        while count := min(self.batch, oracle.remaining):
            branches = (torch.arange(self.batch, device=self.device) + oracle.used) % oracle.classes
            images = generator(generator.trunk.codes(self.batch, self.rng), branches)[:count]
            answers = oracle.query(images.detach())
            self.student.learn(images.detach(), answers, self.done, self.imitation_loss)

            logits = self.student.logits(images)
            agreement = (-self.imitation_loss(logits, answers).mean()).exp()
            label_loss = F.cross_entropy(logits, branches[:count])
            self.generator.step(agreement + self.label_weight * label_loss, self.done)
            self.label_weight = label_loss.detach().where(label_loss <= 0.1, self.label_weight)
            yield None

    def imitation_loss(self, logits: Tensor, answers: Tensor) -> Tensor:
        """Return the cross entropy on the top label, plus the squared error where the answer says more."""
        squared_error = (logits.softmax(1) - answers).square().mean(1) * (answers.amax(1) < 1)
        label_loss = F.cross_entropy(logits, answers.argmax(1), reduction="none")
        return label_loss + self.attack.probability_weight * squared_error


class _BranchedGenerator(nn.Module):
    """A branch for each class, which scales and shifts the code, in front of one shared trunk."""

    def __init__(self, trunk: ImageGenerator, classes: int, rng: torch.Generator) -> None:
        super().__init__()
        self.trunk = trunk
        self.scale = nn.Parameter(torch.ones(classes, trunk.code_size))
        self.shift = nn.Parameter(torch.randn(classes, trunk.code_size, generator=rng))

    def forward(self, codes: Tensor, branches: Tensor) -> Tensor:
        return self.trunk(codes * self.scale[branches] + self.shift[branches])
