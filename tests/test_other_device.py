"""Everything runs on a second device, emulated by tensors that hold CPU data and are as strict as a GPU's.

A backend cannot be unregistered, so this file runs itself in a process of its own.
"""

import subprocess
import sys
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from cloneward.attacks import ATTACKS
from cloneward.data.images import Images
from cloneward.defenses import DEFENSES
from cloneward.evaluation.metrics.accuracy import EvalSet
from cloneward.evaluation.run_attack import ExtraMetrics, run_attack
from cloneward.evaluation.run_spec import RunSpec
from cloneward.hardening.fit import DefenseData, fit_defense
from cloneward.models.zoo import build_network
from cloneward.randomness import generator
from cloneward.shape import ImageShape
from cloneward.targets.network import NetworkTarget

CLONE = "lenet5-fifth"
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
        goes_home = kwargs.pop("device", None) == torch.device("cpu")
        plain, kwargs = tree_map_only(cls, lambda x: x.held, (args, kwargs))
        result = op(*plain, **kwargs)
        if op._schema.is_mutable and torch.is_tensor(result):
            return args[0]
        return result if goes_home else tree_map_only(torch.Tensor, cls, result)


def install():
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("other")
    torch.other.get_amp_supported_dtype = lambda: [torch.bfloat16]
    torch.autograd.set_multithreading_enabled(False)
    for name in ("empty.memory_format", "empty_strided", "arange", "arange.start", "eye"):
        op = getattr(getattr(aten, name.partition(".")[0]), name.partition(".")[2] or "default")
        torch.library.impl(f"aten::{name}", "PrivateUse1")(
            lambda *args, op=op, device=None, **kwargs: Elsewhere(op(*args, **kwargs))
        )
    torch.library.impl("aten::_copy_from", "PrivateUse1")(lambda source, to, *_: to.held.copy_(source))
    torch.library.impl("aten::_efficientzerotensor", "PrivateUse1")(
        lambda size, dtype=None, **_: Elsewhere(torch.zeros(size, dtype=dtype))
    )
    for module in ("evaluation.run_attack", "hardening.fit"):
        patch(f"cloneward.{module}.choose_device", torch.device).start()


def try_everything():
    patch("cloneward.attacks.few_shot.augment._STEPS_WITHOUT_QUERIES", (1, 1)).start()
    patch("cloneward.defenses.gated.decoy.pixel_training._ROUND", 2).start()
    shape = ImageShape(3, 34, 9)
    pixels = torch.randint(256, (8, *shape), generator=generator(0), dtype=torch.uint8)
    images = Images(pixels, torch.arange(8) % 4)
    eval_set, data = EvalSet(images, images.labels), DefenseData(images, images)
    target = NetworkTarget(build_network(CLONE, shape, 4, generator(0)), CLONE, shape, 4)
    for name in ATTACKS.names:
        attack = ATTACKS.create(f"{name}:effort=0.1" if "effort" in ATTACKS[name].model_fields else name)
        run = RunSpec(attack, "none", "probabilities", "none", CLONE, 20, 0, "toy")
        extras = ExtraMetrics(0.1, diagnose=True) if name == "noise" else ExtraMetrics()
        result, clone = run_attack(run, target, eval_set, images, extras, "other:0", None, float)
        assert result.status != "failed", f"{name}: {result.reason}"
        assert all(weights.is_cpu for weights in clone.parameters())
    for name in DEFENSES.names:
        defense = DEFENSES.create(f"{name}:steps=1" if "steps" in DEFENSES[name].model_fields else name)
        hardened, _ = fit_defense(target, defense, data, 1, b"key", 0, "other:0", float)
        moved = hardened.on(torch.device("other:0"))
        expected, got = (model(images.floats(), generator(0)) for model in (hardened, moved))
        assert torch.allclose(got, expected, atol=1e-3), name


def test_every_attack_and_defense_runs_on_another_device():
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    install()
    try_everything()
