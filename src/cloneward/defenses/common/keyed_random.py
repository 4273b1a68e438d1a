"""Random numbers that only the holder of a key can draw."""

import hashlib
import math

import numpy as np
import torch
from torch import Tensor


def keyed_uniform(key: bytes, purpose: str, *size: int) -> Tensor:
    """Draw numbers in 0..1 from the whole key, of which a torch generator would keep only 32 bits."""
    stream = hashlib.shake_256(purpose.encode() + b"\0" + key).digest(2 * math.prod(size))
    return torch.from_numpy((np.frombuffer(stream, ">u2") + 0.5) / 2**16).float().view(size)


def keyed_normal(key: bytes, purpose: str, *size: int) -> Tensor:
    """Draw standard normal numbers from the key, with 16 bits each."""
    return torch.special.ndtri(keyed_uniform(key, purpose, *size))


def exact_keyed_normal(key: bytes, purpose: str, *size: int) -> Tensor:
    """Draw standard normal numbers from the key in float64, for a p-value far out in the tail."""
    stream = hashlib.shake_256(purpose.encode() + b"\0" + key).digest(8 * math.prod(size))
    bits = np.frombuffer(stream, "<u8") >> np.uint64(12)
    return torch.special.ndtri(torch.from_numpy((bits + 0.5) / 2**52)).view(size)
