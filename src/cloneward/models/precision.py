"""When to train in bfloat16. A rule decides, not a timing, so that a seed always gives the same weights."""

import torch
from torch import nn

from cloneward.options.training import Precision

# Below this, converting numbers costs about as much as the cheaper arithmetic saves.
_LARGE_NETWORK = 1_000_000


def mixed_precision(network: nn.Module, precision: Precision = "auto") -> torch.autocast:
    """A context for the network's forward pass, which can be entered again and again."""
    device = next(network.parameters()).device
    large = sum(weights.numel() for weights in network.parameters()) >= _LARGE_NETWORK
    enabled = precision == "bfloat16" or (precision == "auto" and large and _has_bfloat16(device))
    return torch.autocast(device.type if enabled else "cpu", torch.bfloat16, enabled=enabled)


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
