"""How long work will take on this machine, from a few timed images."""

import time
from collections.abc import Callable, Iterable
from functools import cache

import torch
from torch import Tensor

from cloneward.devices import inference_batch, one_thread
from cloneward.evaluation.run_spec import RunSpec
from cloneward.models.backbones.features import BackboneSpec
from cloneward.models.training.precision import fastest_dtype
from cloneward.models.zoo import build_network
from cloneward.randomness import generator
from cloneward.shape import ImageShape
from cloneward.targets.base import Target

_OVERHEAD = 0.2


def _seconds_an_image(
    work: Callable[[Tensor], Tensor], shape: ImageShape, count: int, device: torch.device
) -> float:
    images = torch.rand(count, *shape, generator=generator("estimate")).to(device)
    times = []
    with one_thread():
        for _ in range(3):  # the first is spent warming up
            started = time.perf_counter()
            work(images).sum().item()
            times.append(time.perf_counter() - started)
    return min(times) / count


@cache
def training_seconds(arch: str, shape: ImageShape, device: torch.device) -> float:
    """For one image, forward and back."""
    network = build_network(arch, shape, 10, generator("estimate")).to(device)

    def step(images: Tensor) -> Tensor:
        half = fastest_dtype(device) == torch.bfloat16
        with torch.autocast(device.type if half else "cpu", torch.bfloat16, enabled=half):
            loss = network(images).sum()
        loss.backward()
        return loss

    return _seconds_an_image(step, shape, 4 if shape.is_photo else 32, device)


@cache
def embedding_seconds(backbone: BackboneSpec, shape: ImageShape, device: torch.device) -> float:
    network = backbone.network(device)
    return _seconds_an_image(
        lambda images: network(images, backbone.side), shape, inference_batch(device), device
    )


def answering_seconds(target: Target, device: torch.device) -> float:
    """An endpoint is not timed, since its queries cost money."""
    if target.remote:
        return 0.0
    return _seconds_an_image(
        target.on(device), target.shape, inference_batch(device) if target.shape.is_photo else 32, device
    )


def run_seconds(
    runs: Iterable[RunSpec], shape: ImageShape, answering: float, evaluation_images: int, device: torch.device
) -> dict[str, float]:
    """By each run's id, on one worker. Of runs that send the same images, the first pays for them."""
    seconds, paid = {}, set[object]()
    for run in runs:
        if not run.backbones:
            trained = images_trained_on(run.budget) + evaluation_images
            seconds[run.id] = run.budget * answering + trained * training_seconds(run.clone, shape, device)
            continue
        embedding = sum(embedding_seconds(backbone, shape, device) for backbone in run.backbones)
        sent = run.attack.label, run.seed, run.treatment == "average"
        # An image costs a little before it reaches any network, and the head a little for each answer.
        seconds[run.id] = run.budget * embedding * _OVERHEAD
        seconds[run.id] += run.budget * (answering + embedding) * (sent not in paid)
        seconds[run.id] += evaluation_images * embedding * (not paid)
        paid.add(sent)
    return seconds


def images_trained_on(budget: int) -> float:
    """Good to a factor of about two for most attacks."""
    return 800 * budget**0.5 + budget
