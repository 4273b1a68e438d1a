"""One of cloneward's own networks as a Target."""

import copy
import hashlib

import torch
from torch import Tensor, nn

from cloneward.models.input_adapter import Adapted
from cloneward.shape import ImageShape
from cloneward.targets.base import Answers, Target
from cloneward.targets.outputs import nan_error


class NetworkTarget(Target):
    description = "takes pixels in 0..1 and gives logits"

    def __init__(self, network: nn.Module, architecture: str, shape: ImageShape, classes: int) -> None:
        self._network = copy.deepcopy(network).eval()
        self.name = self.architecture = architecture
        self.shape, self.classes = shape, classes
        self.base = network.base if isinstance(network, Adapted) else None

    @torch.no_grad()
    def answer(self, images: Tensor, rng: torch.Generator | None = None) -> Answers:
        device = next(self._network.parameters()).device
        probabilities = self._network(images.to(device)).softmax(1).to(images.device)
        if probabilities.isnan().any():
            raise nan_error(self.name)
        return Answers(probabilities)

    def digest(self) -> str:
        return weights_digest(f"{self.architecture} {self.shape}", self._network)

    def network(self) -> nn.Module:
        return copy.deepcopy(self._network)

    def on(self, device: torch.device) -> "NetworkTarget":
        moved = copy.copy(self)
        moved._network = self.network().to(device)
        return moved


def weights_digest(title: str, module: nn.Module) -> str:
    digest = hashlib.sha256(title.encode())
    for value in module.state_dict().values():
        if isinstance(value, Tensor):
            tensor = value.dequantize() if value.is_quantized else value
            digest.update(tensor.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()
