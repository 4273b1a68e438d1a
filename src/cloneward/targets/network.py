"""One of cloneward's own networks as a Target."""

import copy
import hashlib

import torch
from torch import Tensor, nn

from cloneward.shape import ImageShape
from cloneward.targets.base import Answers, Target


class NetworkTarget(Target):
    description = "takes pixels in 0..1 and gives logits"

    def __init__(self, network: nn.Module, architecture: str, shape: ImageShape, classes: int) -> None:
        self._network = copy.deepcopy(network).eval()
        self.name = self.architecture = architecture
        self.shape, self.classes = shape, classes

    @torch.no_grad()
    def answer(self, images: Tensor, rng: torch.Generator | None = None) -> Answers:
        device = next(self._network.parameters()).device
        return Answers(self._network(images.to(device)).softmax(1).to(images.device))

    def digest(self) -> str:
        digest = hashlib.sha256(f"{self.architecture} {self.shape}".encode())
        for tensor in self._network.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy().tobytes())
        return digest.hexdigest()

    def network(self) -> nn.Module:
        return copy.deepcopy(self._network)

    def on(self, device: torch.device) -> "NetworkTarget":
        moved = copy.copy(self)
        moved._network = self.network().to(device)
        return moved
