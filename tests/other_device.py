"""A second device, simulated by tensors that hold CPU data and are as strict as a GPU's.

It cannot be unregistered, so it is installed only in a process of its own.
"""

from collections import Counter

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from cloneward import devices

CONVOLUTIONS = Counter()
"""Those that have run on it, by the precision that a GPU would have used."""
aten = torch.ops.aten
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = held.shape, held.stride(), held.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device="other:0")
        tensor.held = held
        return tensor

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        twin._is_param = isinstance(self, torch.nn.Parameter)
        return twin

    def __reduce_ex__(self, protocol):
        return self.held.__reduce_ex__(protocol)

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        kwargs, name = dict(kwargs or {}), op.overloadpacket
        # A GPU takes indices and single numbers from the CPU, copies either way, and mixes nothing else.
        operands = tree_leaves((args[0], args[2:]) if name in INDEXING else (args, kwargs))
        strays = [x for x in operands if torch.is_tensor(x) and not isinstance(x, cls)]
        if name is not aten.copy_ and any(x.ndim or (x is args[0] and op._schema.is_mutable) for x in strays):
            raise RuntimeError(f"{op} mixes devices")
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"{op} got a CPU generator")
        if "convolution" in name.__name__:
            CONVOLUTIONS[torch.backends.cudnn.conv.fp32_precision] += 1
        goes_home = kwargs.pop("device", None) == torch.device("cpu")
        plain, kwargs = tree_map_only(cls, lambda x: x.held, (args, kwargs))
        result = op(*plain, **kwargs)
        if op._schema.is_mutable and torch.is_tensor(result):
            return args[0]
        return result if goes_home else tree_map_only(torch.Tensor, cls, result)


def install():
    """Make `--device auto` choose it. Call this before the modules that choose a device are imported."""
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("other")
    torch.other.get_amp_supported_dtype = lambda: [torch.bfloat16]
    torch.autograd.set_multithreading_enabled(False)
    for name in ("empty.memory_format", "empty_strided", "arange", "arange.start", "eye", "triu_indices"):
        op = getattr(getattr(aten, name.partition(".")[0]), name.partition(".")[2] or "default")
        torch.library.impl(f"aten::{name}", "PrivateUse1")(
            lambda *args, op=op, device=None, **kwargs: Elsewhere(op(*args, **kwargs))
        )
    torch.library.impl("aten::_copy_from", "PrivateUse1")(lambda source, to, *_: to.held.copy_(source))
    torch.library.impl("aten::_efficientzerotensor", "PrivateUse1")(
        lambda size, dtype=None, **_: Elsewhere(torch.zeros(size, dtype=dtype))
    )
    devices.choose_device = lambda name="auto": torch.device("cpu" if name == "cpu" else "other:0")
