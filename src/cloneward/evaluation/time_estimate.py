"""How long work will take on this machine, from a few timed images."""

import timeit
from collections.abc import Callable, Iterable
from functools import cache, partial

import torch
from torch import Tensor

from cloneward.attacks.trainer import CloneTrainer
from cloneward.defenses.decoy.defense import Decoy
from cloneward.devices import CPU, inference_batch, one_thread
from cloneward.evaluation.metrics.evidence import is_marked
from cloneward.evaluation.metrics.utility import shifted_images
from cloneward.evaluation.plan import AuditPlan
from cloneward.evaluation.runs import RunSpec
from cloneward.models.backbones import BackboneSpec, Embedder
from cloneward.models.zoo import build_network
from cloneward.options.commands import DEFAULT_PROBES
from cloneward.randomness import generator
from cloneward.synthetic.scenes import draw_scenes
from cloneward.transforms.augmentations import augment
from cloneward.verification.probes import candidates_for
from cloneward_runtime.shape import ImageShape

_TRAINING_BATCH, _WORKER_SECONDS = 64, 5
_OVERHEAD = 1.5
"""Making, looking up and fitting a query, as a multiple of the time that drawing a scene takes."""
_STEERED = 0.85
"""The share of its scenes that a thief steers, four in one pass, if it steers any."""


class Estimate:
    """An estimate is a plan's time from the start. An endpoint is not timed, since its queries cost money."""

    def __init__(self, plan: AuditPlan) -> None:
        self._plan, model, device, images = plan, plan.model, plan.device, len(plan.images)
        count = inference_batch(device) if model.shape.is_photo else 32
        answering = 0.0 if model.remote else _timed(model.on(device), model.shape, count, device)
        marked = sum(map(is_marked, plan.targets.values()))
        scored = images + DEFAULT_PROBES * bool(marked)
        self.runs = run_seconds(plan.distinct_runs, model.shape, answering, scored, device)
        self.measuring = answering * shifted_images(plan.images, plan.is_comparison)
        """What honest users get from one target."""
        # The candidates for probes take about as long to make as to answer.
        self._preparing = answering * (images + 2 * marked * candidates_for(DEFAULT_PROBES))

    def total(self, workers: int) -> float:
        plan, seconds, workers = self._plan, self.runs.values(), min(workers, len(self.runs))
        if plan.priors.backbones and plan.device.type != "cpu":
            workers = min(workers, 2)  # threads that feed a GPU mostly wait for the interpreter
        shared = (self._preparing + len(plan.targets) * self.measuring + sum(seconds)) / workers
        starting = _WORKER_SECONDS * (workers > 1 and not all(run.backbones for run in plan.runs.values()))
        return starting + max(shared, 0 if plan.priors.backbones else max(seconds))


def _timed(work: Callable[[Tensor], Tensor], shape: ImageShape, count: int, device: torch.device) -> float:
    images = torch.rand(count, *shape, generator=generator("estimate")).to(device)
    with one_thread():  # the first of the three is spent warming up
        return min(timeit.repeat(lambda: work(images).sum().item(), number=1, repeat=3)) / count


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
        return _timed(passes, shape, 4 if shape.is_photo else 32, device)
    return _timed(step, shape, _TRAINING_BATCH, device)


@cache
def embedding_seconds(backbone: BackboneSpec, shape: ImageShape, device: torch.device) -> float:
    """Time a backbone's features of one image."""
    return _timed(partial(Embedder((backbone,)), device=device), shape, inference_batch(device), CPU)


@cache
def gradient_seconds(backbone: BackboneSpec, shape: ImageShape, device: torch.device) -> float:
    """Time the gradient of a backbone's features at one image."""
    gradient = partial(backbone.gradient, directions=torch.ones(4, sum(backbone.widths), device=device))
    return _timed(gradient, shape, 4, device)


@cache
def drawing_seconds(shape: ImageShape) -> float:
    """Time the making of one query, which a GPU does not speed up."""
    return _timed(lambda images: draw_scenes(len(images), shape, generator("estimate")), shape, 8, CPU)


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
