"""The derivative of a network's logits along all ones in weight space, by forward-mode autodiff."""

import threading
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.forward_ad import dual_level, make_dual, unpack_dual
from torch.overrides import TorchFunctionMode

from cloneward.models.placement import has_gaps

# Torch has one forward-mode level a process, and the surrogate's weights are swapped while it is open.
_FORWARD_MODE = threading.Lock()


def _convolution(maps: Tensor, kernel: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    """Two convolutions where forward mode takes three, since a kernel of ones only sums each window."""
    (maps, tangent), groups = unpack_dual(maps), geometry[-1]
    kernel, bias = unpack_dual(kernel).primal, None if bias is None else unpack_dual(bias).primal
    output = F.conv2d(maps, kernel, bias, *geometry)
    change = torch.zeros_like(output) if tangent is None else F.conv2d(tangent, kernel, None, *geometry)
    ones = kernel.new_ones(groups, 1, *kernel.shape[2:])
    sums = F.conv2d(maps.unflatten(1, (groups, -1)).sum(2), ones, None, *geometry)
    change.unflatten(1, (groups, -1)).add_(sums[:, :, None] + (bias is not None))
    return make_dual(output, change)


def _batch_norm(
    maps: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    **_: Any,
) -> Tensor:
    """In evaluation mode the layer is affine, which forward mode's general formula makes no use of."""
    maps, tangent = unpack_dual(maps)
    weight, bias, ones = unpack_dual(weight).primal, unpack_dual(bias).primal, torch.ones_like(running_mean)
    change = F.batch_norm(maps, running_mean, running_var, ones, ones, eps=eps)
    if tangent is not None:
        change.addcmul_(tangent, (weight * (running_var + eps).rsqrt())[:, None, None])
    return make_dual(F.batch_norm(maps, running_mean, running_var, weight, bias, eps=eps), change)


class _Shortcuts(TorchFunctionMode):
    """Leaves every other operator, and any unusual use of these, to torch's own formulas."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.conv2d and len(args) == 7:
            return _convolution(*args)
        if (
            func is F.batch_norm
            and args[0].ndim == 4
            and kwargs.get("weight") is not None
            and not kwargs["training"]
        ):
            return _batch_norm(*args, **kwargs)
        # MPS has kernels of its own for these two, which lack a forward mode.
        if func is F.linear and has_gaps(args[0].device):
            features, weight, bias = args
            return features @ weight.T + (0 if bias is None else bias)
        if func is F.max_pool2d and has_gaps(args[0].device):
            return F.max_pool2d_with_indices(*args, **kwargs)[0]
        return func(*args, **kwargs)


def logit_jvp(surrogate: nn.Module, images: Tensor) -> Tensor:
    """The derivative of the logits as every weight grows at the same rate."""
    with _FORWARD_MODE, torch.inference_mode(False), torch.no_grad(), dual_level():
        weights = {
            name: make_dual(value, torch.ones_like(value)) for name, value in surrogate.named_parameters()
        }
        with _Shortcuts():
            logits = torch.func.functional_call(surrogate, weights, images)
        return unpack_dual(logits).tangent
