"""Random numbers that only the holder of a key can draw."""

import hashlib
import math

import numpy as np
import torch
from torch import Tensor


def keyed_uniform(key: bytes, purpose: str, *size: int) -> Tensor:
    """Numbers in 0..1 drawn from the whole key. A torch generator would keep only 32 bits of it."""
    stream = hashlib.shake_256(purpose.encode() + b"\0" + key).digest(2 * math.prod(size))
    high, low = torch.frombuffer(bytearray(stream), dtype=torch.uint8).view(-1, 2).float().T
    return ((256 * high + low + 0.5) / 2**16).view(size)


def keyed_normal(key: bytes, purpose: str, *size: int) -> Tensor:
    return torch.special.ndtri(keyed_uniform(key, purpose, *size))


def exact_keyed_normal(key: bytes, purpose: str, *size: int) -> Tensor:
    """In float64, for a p-value that is read far out in the tail. `keyed_normal` has 16 bits a number."""
    stream = hashlib.shake_256(purpose.encode() + b"\0" + key).digest(8 * math.prod(size))
    bits = np.frombuffer(stream, "<u8") >> np.uint64(12)
    return torch.special.ndtri(torch.from_numpy((bits + 0.5) / 2**52)).view(size)
