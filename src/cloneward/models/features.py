"""Where a network's features are read: the inputs of a few of its layers, each averaged over the image."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

FEATURES = "cloneward/features"
"""The output in which a backend with taps gives them."""

_DEPTHS, _MOST_DEPTHS = 5, 20
_WIDTHS = range(8, 4097)
_FEWEST_FEATURES, _ENOUGH_FEATURES = 32, 512


class FeatureLayer(NamedTuple):
    """A feature layer's input, averaged over the image, gives some of a network's features."""

    name: str
    """Of a torch layer, whose input is read, or of a value in an ONNX graph."""
    width: int
    is_map: bool
    """Whether the channels come before the positions, as a convolution takes them. If not, they are last."""


LayerInputs = Mapping[FeatureLayer, Tensor]
"""Pooled, one row an image, in the order in which the layers run."""


def choose_taps(together: LayerInputs, reversed_order: LayerInputs) -> tuple[FeatureLayer, ...]:
    """Choose layers evenly in the later half, where features say what an image shows and not how.

    The same images were read in both orders. A layer whose rows do not follow them is laid out otherwise.
    """
    sized = [tap for tap in together if tap.width in _WIDTHS and tap in reversed_order]
    usable = [tap for tap in sized if _follows(together[tap], reversed_order[tap].flip(0))]
    later = usable[min(len(usable) // 2, max(len(usable) - _DEPTHS, 0)) :]
    places = torch.linspace(0, len(later) - 1, min(_DEPTHS, len(later))).round().long()
    taps = tuple(later[place] for place in places)
    if sum(tap.width for tap in taps) < _ENOUGH_FEATURES:  # a narrow network says little at any one depth
        taps = tuple(usable[-_MOST_DEPTHS:])
    return taps if sum(tap.width for tap in taps) >= _FEWEST_FEATURES else ()


def _follows(rows: Tensor, again: Tensor) -> bool:
    return bool((rows - again).norm() < 0.05 * (rows - rows.mean(0)).norm())


def pool(values: Tensor, tap: FeatureLayer) -> Tensor:
    """Average a layer's input over its positions, which leaves one float32 row an image."""
    if tap.is_map:
        return values.flatten(2).mean(2, dtype=torch.float32)
    if values.ndim == 2:
        return values.float()
    # onnxruntime takes a product ten times as fast as a mean over the middle axis.
    tokens = values.flatten(1, -2).float()
    return (tokens.new_ones(1, tokens.shape[1]) @ tokens)[:, 0] / tokens.shape[1]


@torch.no_grad()
def layer_inputs(network: nn.Module, batch: Tensor) -> dict[FeatureLayer, Tensor]:
    """Return the input of every convolution and linear layer, not pooled. A shared input counts once."""
    layers = [name for name, part in network.named_modules() if isinstance(part, nn.Conv2d | nn.Linear)]
    found: dict[FeatureLayer, Tensor] = {}
    for name, values in _run_watching(network, batch, layers)[1].items():
        if len(values) == len(batch) and not any(values is earlier for earlier in found.values()):
            is_map = isinstance(network.get_submodule(name), nn.Conv2d)
            found[FeatureLayer(name, values.shape[1 if is_map else -1], is_map)] = values
    return found


def run_tapped(network: nn.Module, batch: Tensor, taps: Sequence[FeatureLayer]) -> tuple[Any, Tensor | None]:
    """Return the network's output and, from the same pass, the pooled inputs of these layers end to end."""
    output, inputs = _run_watching(network, batch, [tap.name for tap in taps])
    return output, torch.cat([pool(inputs[tap.name], tap) for tap in taps], 1) if taps else None


def _run_watching(network: nn.Module, batch: Tensor, names: Sequence[str]) -> tuple[Any, dict[str, Tensor]]:
    """Hooks last for one pass, so the network can still be copied, saved, and shared between threads."""
    watched: dict[nn.Module, str] = {network.get_submodule(name): name for name in names}
    inputs: dict[str, Tensor] = {}
    thread = get_ident()

    def note(layer: nn.Module, given: tuple[Tensor, ...]) -> None:
        if given and get_ident() == thread:
            inputs.setdefault(watched[layer], given[0])

    with ExitStack() as hooks:
        for layer in watched:
            hooks.enter_context(layer.register_forward_pre_hook(note))
        return network(batch), inputs
