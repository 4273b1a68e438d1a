"""How long work will take on this machine, from a few timed images."""

import time
from collections.abc import Callable, Iterable
from functools import cache, partial

import torch
from torch import Tensor

from cloneward.attacks.common.trainer import CloneTrainer
from cloneward.defenses.decoy.defense import Decoy
from cloneward.devices import CPU, inference_batch, one_thread
from cloneward.evaluation.runs import RunSpec
from cloneward.models.backbones import BackboneSpec, Embedder
from cloneward.models.zoo import build_network
from cloneward.randomness import generator
from cloneward.synthetic.scenes import draw_scenes
from cloneward.targets.base import Target
from cloneward.transforms.augmentations import augment
from cloneward_runtime.shape import ImageShape

_TRAINING_BATCH = 64
_OVERHEAD = 1.5
"""Making, looking up and fitting a query, as a multiple of the time that drawing a scene takes."""
_STEERED = 0.85
"""The share of its scenes that a thief steers, four in one pass, if it steers any."""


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
    """Time one image's share of a training step.

    A CPU's time grows with the images, so a few are enough. A GPU's is mostly the cost of starting each
    operation, so it is given a whole step on a whole batch.
    """
    rng = generator("estimate")
    trainer = CloneTrainer(build_network(arch, shape, 10, rng).to(device))

    def passes(images: Tensor) -> Tensor:
        loss = trainer.forward(images).sum()
        torch.autograd.backward(loss)
        return loss

    def step(images: Tensor) -> Tensor:
        trainer.learn(augment(images, "slight", rng), images.new_full((len(images), 10), 0.1), 0)
        return images  # reading them waits for the device

    if device.type == "cpu":
        return _seconds_an_image(passes, shape, 4 if shape.is_photo else 32, device)
    return _seconds_an_image(step, shape, _TRAINING_BATCH, device)


@cache
def embedding_seconds(backbone: BackboneSpec, shape: ImageShape, device: torch.device) -> float:
    """Time a backbone's features of one image."""
    embed = partial(Embedder((backbone,)), device=device)
    return _seconds_an_image(embed, shape, inference_batch(device), CPU)


@cache
def gradient_seconds(backbone: BackboneSpec, shape: ImageShape, device: torch.device) -> float:
    """Time the gradient of a backbone's features at one image."""
    gradient = partial(backbone.gradient, directions=torch.ones(4, sum(backbone.widths), device=device))
    return _seconds_an_image(gradient, shape, 4, device)


@cache
def drawing_seconds(shape: ImageShape) -> float:
    """Time the making of one query, which a GPU does not speed up."""
    rng = generator("estimate")
    return _seconds_an_image(lambda images: draw_scenes(len(images), shape, rng), shape, 8, CPU)


def answering_seconds(target: Target, device: torch.device) -> float:
    """Time the answer to one image. An endpoint is not timed, since its queries cost money."""
    if target.remote:
        return 0.0
    count = inference_batch(device) if target.shape.is_photo else 32
    return _seconds_an_image(target.on(device), target.shape, count, device)


def run_seconds(
    runs: Iterable[RunSpec], shape: ImageShape, answering: float, evaluation_images: int, device: torch.device
) -> dict[str, float]:
    """Estimate each run's time on one worker. Of runs that send the same images, the first pays for them."""
    seconds, paid = {}, dict[object, float]()

    def unpaid(images: object, count: float) -> float:
        before = paid.get(images, 0)
        paid[images] = max(before, count)
        return paid[images] - before

    for run in runs:
        if not run.backbones:
            trained = images_trained_on(run.budget) + evaluation_images
            seconds[run.id] = run.budget * answering + trained * training_seconds(run.clone, shape, device)
            continue
        attack, budget = run.attack, run.budget
        scenes = budget * getattr(attack, "generated", attack.knowledge == "no-data")
        steers = attack.knowledge == "no-data" or run.answers == "probabilities"
        # Behind a gate, a treated run seldom gets enough true answers to steer by.
        steers &= run.treatment == "none" or not run.defense.startswith(Decoy.name)
        steps = getattr(attack, "steps", 0) * (steers and getattr(attack, "train_generator", True))
        steered = _STEERED * scenes if steps else 0
        # An attack that is aimed at a defense chooses by the answers, which `robust` leaves as they are.
        chosen_by = (run.defense, run.answers, run.treatment == "told") if attack.aimed_at else None
        new = steered + unpaid(("scenes", run.seed), scenes - steered)
        new += unpaid((attack.label, run.seed, chosen_by, run.treatment == "average"), budget - scenes)
        embedding = sum(embedding_seconds(backbone, shape, device) for backbone in run.backbones)
        seconds[run.id] = (
            budget * drawing_seconds(shape) * _OVERHEAD
            + new * (answering + embedding)
            + unpaid("evaluation", evaluation_images) * embedding
            + (steered and steered * steps / 4 * gradient_seconds(run.backbones[0], shape, device))
        )
    return seconds


def images_trained_on(budget: int) -> float:
    """Estimate how many images an attack trains on, to a factor of about two."""
    return 800 * budget**0.5 + budget
