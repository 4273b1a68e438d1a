"""An audit before its first query: the targets, the runs on them, and what those will cost."""

import timeit
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cloneward.attacks import ATTACKS, Attack
from cloneward.attacks.distil import Distillation
from cloneward.attacks.trainer import CloneTrainer
from cloneward.data.images import Images
from cloneward.defenses.decoy.defense import Decoy
from cloneward.defenses.hardened import Hardened
from cloneward.devices import CPU, choose_device, inference_batch, one_thread
from cloneward.errors import InputError
from cloneward.evaluation.findings import REAL_IMAGES
from cloneward.evaluation.measures import is_marked, transfer_queries
from cloneward.evaluation.priors import Priors
from cloneward.evaluation.runs import AttackerData, Backbones, RunSpec, check_treatments, makes_sense
from cloneward.evaluation.scores import evaluation_images, shift_sample
from cloneward.loading.inputs import Inputs
from cloneward.models.backbones import HEAD, BackboneSpec, Embedder
from cloneward.models.zoo import ARCHITECTURES, DEFAULT_CLONE, build_network, stored_name, weights_digest
from cloneward.options.commands import DEFAULT_PROBES, AuditOptions, Treatment, split_price
from cloneward.progress import ProgressCallback, silent
from cloneward.randomness import generator
from cloneward.source_digest import source_digest
from cloneward.synthetic.scenes import draw_scenes
from cloneward.targets.base import Target
from cloneward.targets.known_answers import KNOWN_IMAGES, rechecks_by
from cloneward.targets.oracle import AnswerMode
from cloneward.transforms.augmentations import augment
from cloneward.transforms.corruptions import CORRUPTIONS
from cloneward.verification.probes import candidates_for
from cloneward.verification.ties import answers_needed
from cloneward_runtime.shape import ImageShape

_STANDARD_SUITE = ("procedural", "disguide", "knockoff", "augment", "field")
_PHOTO_SUITE = ("mega", "scenes", "collage", "remix", "field")
"""For thieves with backbones. In both suites, those that need images the audit does not have are left out."""
_STANDARD_BUDGET, _PHOTO_BUDGET = 10_000, 1_500
_FREE_TO_CHANGE = ("repeats", "fail_above", "fail_gain", "fail_for", "price", "currency", "label_price")
"""When a folder is resumed. Each run is named by its seed, so repeats can be added."""
_UNRECORDED = {"attack", "pool", "field", "baseline", "cache", "workers", "overwrite", "dry_run", "device"}

_Thief = tuple[Attack, Backbones]
_Way = tuple[_Thief, AnswerMode, Treatment]
_TRAINING_BATCH, _WORKER_SECONDS = 64, 5
_OVERHEAD = 1.5
"""Making, looking up and fitting a query, as a multiple of the time that drawing a scene takes."""
_STEERED = 0.85
"""The share of its scenes that a thief steers, four in one pass, if it steers any."""


class AuditPlan:
    """A plan lists an audit's targets and the runs on each. Making one sends an endpoint no query."""

    def __init__(
        self,
        inputs: Inputs,
        options: AuditOptions,
        pool: Images | None,
        field: Images | None,
        progress: ProgressCallback = silent,
    ) -> None:
        self.inputs, self.model, self.device = inputs, inputs.target.undefended, choose_device(options.device)
        if options.diagnose and self.model.remote:
            raise InputError("--diagnose needs the undefended model, which an endpoint hides. Leave it out.")
        self.priors = Priors(options, self.model)
        budget = options.budget or (_PHOTO_BUDGET if self.priors.expected else _STANDARD_BUDGET)
        self.options = options.changed(budget=budget)
        self.attacker_data = AttackerData(inputs.data, options.known_images, pool, field, budget)
        self.images = evaluation_images(inputs.data.test, options.evaluation_images, progress)
        if self.priors.expected:
            self.priors.fetch(progress)
        self.targets: dict[str, Target] = {"none": self.model}
        self.runs: dict[str, RunSpec] = {}
        self.notes = [*dict.fromkeys([*inputs.data.all_notes, *inputs.notes])]
        self.recorded: dict[str, Any] = {}
        """The settings of a comparison or a grid, for the result to record beside the plan's own."""

    def add(self, label: str, target: Target, options: AuditOptions | None = None) -> list[RunSpec]:
        """Plan the attacks on one target, with the plan's own options unless others are given."""
        options = options or self.options
        clone, digest = options.clone or DEFAULT_CLONE, target.digest()
        stored_name(clone)  # refuses a wrong name before any work
        assert options.budget is not None
        planned, given = {}, self.attacker_data
        for (attack, backbones), mode, treatment in self._treated(target, options):
            if not makes_sense(attack, mode, treatment) or (treatment == "robust" and not backbones):
                continue
            methods = (attack, target.defense) if isinstance(target, Hardened) else (attack,)
            # An endpoint's paid answers are kept by the run's id, which an edit must not change.
            code = () if target.remote else tuple(map(source_digest, methods))
            how = attack, label, mode, treatment, HEAD if backbones else clone
            for seed in range(options.seed, options.seed + options.repeats):
                images, budget = given.images(attack, seed), options.budget
                if images and attack.knowledge == "field-images":  # a customer stops when they run out
                    budget = min(budget, len(images))
                is_pool = images is given.pool  # whose digest is computed only once
                images_digest = given.pool_digest if is_pool else images.fingerprint() if images else None
                run = RunSpec(*how, budget, seed, digest, images_digest, backbones, code)
                planned[run.id] = run
        if not planned:
            raise InputError("No attack suits that --treatment with those --answers and backbones. Drop one.")
        self.targets[label] = target
        self.runs |= planned
        return list(planned.values())

    def rank_bases(self, work: Path, progress: ProgressCallback) -> None:
        """Find the likeliest base from some answers, if nothing else shows it, and plan again with it."""
        if self.priors.ranking_queries:
            self.priors.rank(self.model.keeping_ledger(work).for_run("base"), self.device, progress)
            labels, self.runs = dict.fromkeys(run.defense for run in self.runs.values()), {}
            for label in labels:
                self.add(label, self.targets[label])

    def _treated(self, target: Target, options: AuditOptions) -> Iterator[_Way]:
        """Each thief with each answer mode and treatment that it gets."""
        modes: list[AnswerMode] = ["probabilities", "label"] if target.gives_probabilities else ["label"]
        if options.answers is not None and options.answers not in modes:
            raise InputError(f"{target.name} gives labels only. Use --answers label, or leave it out.")
        modes = [options.answers] if options.answers else modes
        defense = target.defense if isinstance(target, Hardened) else None
        thieves = list(self._chosen_thieves(options, "probabilities" in modes))
        aimed = list(self._aimed_thieves(defense.name)) if defense and options.defense_aware else []
        check_treatments(options.treatment, defense)
        usual = options.treatment or self._usual_treatments(target)
        named = {attack.name for attack, _ in thieves}
        for attack, backbones in thieves + aimed:
            count = 1 if attack.runs_once and attack.name not in named else None
            yield from product([(attack, backbones)], modes[:count], options.treatment or usual[:count])
        if options.treatment or not options.defense_aware or defense is None:
            return
        # The treatments that a defense invites go to the likeliest winner, and to attacks aimed at it.
        stoppable = [thief for thief in thieves + aimed if thief[0].knowledge not in REAL_IMAGES]
        unaimed = [thief for thief in stoppable if not thief[0].aimed_at]
        plain = [(attack, prior) for attack, prior in unaimed if prior or isinstance(attack, Distillation)]
        best = max(plain, key=lambda each: (bool(each[1]), each[0].knowledge == "similar-data"), default=None)
        for thief, treatment in product(stoppable, defense.invites):
            if thief == best or (thief[0].aimed_at and treatment in ("robust", "told")):
                yield thief, modes[0], treatment

    def _chosen_thieves(self, options: AuditOptions, with_probabilities: bool) -> Iterator[_Thief]:
        """An attack that the user named runs with each prior. Each suite keeps to its own."""
        priors = self.priors
        suite = [(name, [priors.backbones]) for name in _PHOTO_SUITE if priors.backbones]
        suite += [(name, [()]) for name in _STANDARD_SUITE if priors.scratch]
        for choice, own in [(named, []) for named in options.attack] or suite:
            if not isinstance(attack := ATTACKS.create(choice), Attack):
                raise InputError(f"{choice!r} is not an attack. Give an Attack, or see `cloneward list`.")
            problem = self.attacker_data.missing_for(attack)
            if attack.needs_probabilities and not with_probabilities:
                problem = f"{attack.name} needs probabilities and gets labels only. Try procedural."
            if not problem:
                yield from product([attack], own or priors.of(attack))
            elif options.attack:
                raise InputError(problem)

    def _aimed_thieves(self, defense: str) -> Iterator[_Thief]:
        priors, missing_for = self.priors, self.attacker_data.missing_for
        for name in ATTACKS.names:
            with suppress(InputError):  # a broken plug-in that nobody asked for must not stop an audit
                if ATTACKS[name].aimed_at == defense and not missing_for(attack := ATTACKS.create(name)):
                    # Beside thieves with backbones, one without would take longest and show nothing.
                    yield from ((attack, each) for each in priors.of(attack) if each or priors.scratch)

    def _usual_treatments(self, target: Target) -> list[Treatment]:
        if not isinstance(target, Hardened):
            return ["none"]
        images, both = self.images[:64], (target, target.original)
        served, true = (model.answer_all(images, generator("probe")).probabilities for model in both)
        has_zeros = ((served == 0) & (true > 1e-12)).any()
        suited: dict[Treatment, object] = {"average": target.guard.noise_size, "floor": has_zeros}
        return ["none", "top-label", *(treatment for treatment in suited if suited[treatment])]

    @property
    def is_comparison(self) -> bool:
        return len(self.targets) > 1

    def count_queries(self) -> tuple[int, int]:
        """The most images that a model will be sent, and how many of them recheck an endpoint's answers."""
        model, budgets, images = self.model, [run.budget for run in self.distinct_runs], len(self.images)
        transfer = transfer_queries(images, white_box=not model.remote) if self.options.transfer else 0
        stretches = [images, *budgets, *[transfer] * len(budgets)]
        needed = model.probe_queries + self.priors.ranking_queries + sum(stretches)
        # Twice at the start, once after the test images and after each run, and on the way.
        rechecks = KNOWN_IMAGES * (3 + len(budgets) + sum(map(rechecks_by, stretches)))
        is_cramped = needed <= (model.max_queries or 0) < needed + rechecks  # room for everything but them
        return (needed + rechecks, rechecks) if model.remote and not is_cramped else (needed, 0)

    @cached_property
    def _answering(self) -> float:
        """The time of one image. An endpoint is not timed, since its queries cost money."""
        model, count = self.model, inference_batch(self.device) if self.model.shape.is_photo else 32
        return 0.0 if model.remote else _timed(model.on(self.device), model.shape, count, self.device)

    def seconds(self) -> tuple[dict[str, float], float]:
        """The time on one worker of each run, and of measuring what honest users get from one target."""
        scored = len(self.images) + DEFAULT_PROBES * any(map(is_marked, self.targets.values()))
        runs = run_seconds(self.distinct_runs, self.model.shape, self._answering, scored, self.device)
        shifts = 0 if self.images.labels is None else len(CORRUPTIONS)
        return runs, self._answering * shifts * shift_sample(self.images, self.is_comparison)

    def total_seconds(self, workers: int) -> float:
        """The whole audit's time, from the start."""
        (runs, measuring), marked = self.seconds(), sum(map(is_marked, self.targets.values()))
        # The candidates for probes take about as long to make as to answer.
        preparing = self._answering * (len(self.images) + 2 * marked * candidates_for(DEFAULT_PROBES))
        workers = min(workers, len(runs))
        if self.priors.backbones and self.device.type != "cpu":
            workers = min(workers, 2)  # threads that feed a GPU mostly wait for the interpreter
        shared = (preparing + len(self.targets) * measuring + sum(runs.values())) / workers
        starting = _WORKER_SECONDS * (workers > 1 and not all(run.backbones for run in self.runs.values()))
        return starting + max(shared, 0 if self.priors.backbones else max(runs.values()))

    def identity(self) -> dict[str, Any]:
        """Whatever must be the same for a folder's earlier work to be resumed."""
        field = None if self.options.field is None else self.attacker_data.field
        return {
            "cloneward version": version("cloneward"),
            "model": self.inputs.target.digest(),
            "data": self.images.digest(),
            "pool": self.attacker_data.pool_digest,
            "pretrained weights": [weights_digest(clone) for clone in self.pretrained_clones()],
            "device": self.device.type,
            "threshold": self.model.threshold,
            **{name: value for name, value in self.settings().items() if name not in _FREE_TO_CHANGE},
            "field": field and field.fingerprint(),
            "backbone": [[spec.name, spec.digest] for spec in self.priors.backbones],
        }

    def pretrained_clones(self) -> list[str]:
        return sorted({run.clone for run in self.runs.values()} - {*ARCHITECTURES, HEAD})

    def settings(self) -> dict[str, Any]:
        price, currency = split_price(self.options.price) if self.options.price else (None, None)
        model = self.inputs.target
        ties = model.ties if isinstance(model, Hardened) else None
        return {
            "attack": list(dict.fromkeys(run.attack.label for run in self.runs.values())),
            **self.options.model_dump(mode="json", exclude=_UNRECORDED),
            "known_images": self.attacker_data.known,
            "field": self.options.field is not None,
            "backbone": [spec.name for spec in self.priors.backbones],
            "ranking_queries": self.priors.ranking_queries,
            "gives_probabilities": model.gives_probabilities,
            "answers_for_evidence": ties and answers_needed(ties),
            "price": price,
            "currency": currency,
        }

    @property
    def distinct_runs(self) -> list[RunSpec]:
        return [run for run in self.runs.values() if self.done_as(run) is run]

    def done_as(self, run: RunSpec) -> RunSpec:
        """Keeping only the top label is, step for step, the label-only run. That is done once."""
        if run.treatment != "top-label":
            return run
        return self.runs.get(replace(run, answers="label", treatment="none").id, run)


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
