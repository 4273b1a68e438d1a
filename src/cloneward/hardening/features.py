"""Bringing a model into a form whose features a defense can read."""

from cloneward.errors import InputError
from cloneward.targets.backends.torch import ModuleBackend
from cloneward.targets.base import Target
from cloneward.targets.wrapped import WrappedTarget, with_features


def readable(model: Target) -> Target:
    """With taps, if any form of it has layers in sight.

    A torch module in half precision is widened, as its export will be: decoys copy the rounding of the
    true answers, which must therefore stay the same. TorchScript and exported programs take no hooks,
    so they become the ONNX graph that their hardened file would hold anyway.
    """
    if not isinstance(model, WrappedTarget) or not isinstance(model.backend, ModuleBackend):
        return with_features(model)
    wide = model.widened()
    tapped = with_features(wide)
    if not tapped.taps:
        from cloneward.loading.formats.onnx_snapshot import snapshot_model

        try:
            tapped = with_features(snapshot_model(wide, model.backend))
        except InputError:
            return wide.described_as(model)
    assert isinstance(tapped, WrappedTarget)
    return (tapped if tapped.taps else wide).described_as(model)
