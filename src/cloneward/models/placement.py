"""Move a network to a device, around the gaps in torch's support for Apple's GPUs (MPS)."""

from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Network = TypeVar("Network", bound=nn.Module)


def has_gaps(device: torch.device) -> bool:
    return device.type not in ("cpu", "cuda")


def fastest_layout(device: torch.device) -> torch.memory_format:
    """On MPS, batch norm and pooling crash or give wrong gradients on channels-last maps."""
    return torch.contiguous_format if has_gaps(device) else torch.channels_last


def place(network: Network, device: torch.device) -> Network:
    """As `network.to(device)`. The hooks that it may add do nothing once the network is back on the CPU."""
    if has_gaps(device):
        network.to(memory_format=torch.contiguous_format)
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.BatchNorm2d):
                layer.register_forward_pre_hook(_channels_first)
            elif isinstance(layer, nn.AdaptiveAvgPool2d):
                layer.register_forward_pre_hook(_pool_unevenly)
    return network.to(device)


def _channels_first(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
    if not inputs or not has_gaps(inputs[0].device):
        return None
    # `contiguous()` would leave one-channel images marked as channels-last.
    return inputs[0].to(memory_format=torch.contiguous_format), *inputs[1:]


def _pool_unevenly(layer: nn.AdaptiveAvgPool2d, inputs: tuple[Tensor, ...]) -> Tensor | None:
    """MPS pools only sizes that divide. Other maps are pooled here, by a matrix for each side."""
    if not inputs or not has_gaps(inputs[0].device):
        return None
    maps, wanted = inputs[0], layer.output_size
    sizes = wanted if isinstance(wanted, tuple | list) else (wanted, wanted)
    sides = [(side, size or side) for side, size in zip(maps.shape[-2:], sizes, strict=True)]
    if not any(side % size for side, size in sides):
        return None
    down, across = (F.adaptive_avg_pool1d(torch.eye(side), size).to(maps) for side, size in sides)
    return down.T @ maps @ across
