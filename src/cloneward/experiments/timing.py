"""What a defense costs in time and memory: the measurements of MeCo's Tables 13 to 15.

Weights are random and guards unfitted, which changes no operation count.
"""

import statistics
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from cloneward.data.images import Images
from cloneward.defenses import DEFENSES, Defense, Owner
from cloneward.defenses.common.training import minimise
from cloneward.defenses.hardened import Hardened
from cloneward.defenses.meco import Meco
from cloneward.devices import choose_device, one_thread
from cloneward.experiments.records import Observation
from cloneward.experiments.spec import TimingSpec
from cloneward.models.zoo import build_network
from cloneward.progress import ProgressCallback
from cloneward.randomness import generator, seeded
from cloneward.targets.base import Target
from cloneward.targets.local import WrappedTarget, with_features
from cloneward_runtime.shape import ImageShape

SHAPE = ImageShape(3, 32, 32)


def observe_timing(spec: TimingSpec, device: str, progress: ProgressCallback) -> Iterator[Observation]:
    """Time the defenses afresh and in this process, so that nothing else of ours is running."""
    images = torch.rand(spec.batch, *SHAPE, generator=generator("timing")).to(choose_device(device))
    for classes in spec.classes:
        network = build_network(spec.arch, SHAPE, classes, generator("timing"))
        model = WrappedTarget.of_network(network, spec.arch, SHAPE, classes)
        with one_thread():
            if spec.measure == "answers":
                stem, (seconds, memory) = "answer", _time_answers(spec, model, network, images, progress)
            else:
                stem, seconds, memory = "training", _time_training(spec, model, network, images, progress), {}
        for label, taken in seconds.items():
            place = {"target": spec.arch, "classes": str(classes), "defense": label}
            yield Observation(place, f"{stem}_seconds", taken * spec.batches)
            yield Observation(place, f"{stem}_ratio", taken / seconds["none"])
            if memory:
                yield Observation(place, "answer_memory", memory[label])


def _time_answers(
    spec: TimingSpec, model: Target, network: nn.Module, images: Tensor, progress: ProgressCallback
) -> tuple[dict[str, float], dict[str, int]]:
    """The median seconds for a batch, and the bytes of all weights plus the most that one answer takes."""
    device = images.device
    targets, memory = {"none": model.on(device)}, {"none": _weight_bytes(network)}
    for defense in map(DEFENSES.create, spec.defense):
        original = with_features(model) if defense.reads_features else model
        with seeded(generator("timing")):
            guard = defense.build(original).to(device)
        targets[defense.label] = Hardened(original.on(device), defense, guard)
        memory[defense.label] = memory["none"] + _weight_bytes(guard)
    for label, target in targets.items():  # this is also each target's warm-up
        with _Allocations() as allocations:
            target(images)
        memory[label] += allocations.peak
    # The targets take turns, so that a change in the machine's load touches all alike.
    times: dict[str, list[float]] = {label: [] for label in targets}
    for done in range(spec.batches):
        for label, target in targets.items():
            started = _now(device)
            target(images)
            times[label].append(_now(device) - started)
        progress(f"Timing answers, {model.classes} classes", (done + 1) / spec.batches)
    return {label: statistics.median(taken) for label, taken in times.items()}, memory


def _time_training(
    spec: TimingSpec, model: Target, network: nn.Module, images: Tensor, progress: ProgressCallback
) -> dict[str, float]:
    """The median seconds for a step of plain training, and of each MeCo. An epoch has as many of either."""
    defenses, device, rng = map(DEFENSES.create, spec.defense), images.device, generator("timing")
    classes = torch.randint(model.classes, (spec.batch,), generator=rng)
    labels = F.one_hot(classes, model.classes).float().to(device)

    def step_seconds(module: nn.Module, loss: Callable[[], Tensor], label: str) -> float:
        ends: list[float] = []

        def note(task: str, done: float) -> None:
            ends.append(_now(device))
            progress(task, done)

        owner = Owner(Images(images[:0].cpu()), rng, b"", device, note)
        minimise({module.to(device): 1e-4}, loss, spec.batches + 1, f"Timing {label}", owner)
        return statistics.median(after - before for before, after in pairwise(ends))

    def meco_seconds(defense: Defense) -> float:
        assert isinstance(defense, Meco)
        guard = defense.build(model)
        return step_seconds(guard, lambda: defense.objective(guard, images, labels, rng)[0], defense.label)

    seconds = {"none": step_seconds(network, lambda: F.cross_entropy(network(images), labels), "training")}
    return seconds | {defense.label: meco_seconds(defense) for defense in defenses}


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def _weight_bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in module.state_dict().values())


class _Allocations(TorchDispatchMode):
    """Follows each tensor that an operator makes until it is freed, in the same way on any device."""

    live = peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = {id(storage) for storage in _storages(args)}
        for storage in _storages(result if isinstance(result, tuple | list) else [result]):
            if id(storage) not in given:  # neither a view nor done in place
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


def _storages(values: Iterable[object]) -> list[torch.UntypedStorage]:
    return [value.untyped_storage() for value in values if isinstance(value, Tensor)]
