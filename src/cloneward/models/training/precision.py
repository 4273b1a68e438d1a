"""When to train in bfloat16. A rule decides, not a timing, so that a seed always gives the same weights."""

import torch
from torch import Tensor, nn

from cloneward.options.training import Precision

# MobileNetV2 and the networks below it train no faster in bfloat16 on a CPU.
_LARGE_NETWORK = 4_000_000


def is_large(network: nn.Module) -> bool:
    return sum(weights.numel() for weights in network.parameters()) >= _LARGE_NETWORK


def mixed_precision(network: nn.Module, precision: Precision = "auto") -> torch.autocast:
    """A context for the network's forward pass, which can be entered again and again."""
    device = next(network.parameters()).device
    enabled = precision == "bfloat16" or (precision == "auto" and is_large(network) and has_bfloat16(device))
    return torch.autocast(device.type if enabled else "cpu", torch.bfloat16, enabled=enabled)


def fastest_forward(network: nn.Module, images: Tensor) -> Tensor:
    """The network's output in float32, computed in bfloat16 where that is faster."""
    if not has_bfloat16(images.device):
        return network(images)
    with torch.autocast(images.device.type, torch.bfloat16):
        return network(images).float()


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has instructions for it. Emulated, it is far slower than float32."""
    return torch.bfloat16 if has_bfloat16(device) else torch.float32
