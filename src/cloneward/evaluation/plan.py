"""An audit before its first query: the targets, the runs on them, and what those will cost."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

import torch

from cloneward.attacks import ATTACKS, Attack
from cloneward.attacks.distil import Distillation
from cloneward.defenses.hardened import Hardened
from cloneward.devices import choose_device
from cloneward.errors import InputError
from cloneward.evaluation.metrics.accuracy import evaluation_images
from cloneward.evaluation.metrics.evidence import is_marked
from cloneward.evaluation.metrics.transferability import transfer_queries
from cloneward.evaluation.metrics.utility import shifted_images
from cloneward.evaluation.priors import choose_priors, expects_backbones
from cloneward.evaluation.run_attack import TRANSFER_IMAGES
from cloneward.evaluation.runs import (
    AttackerData,
    Backbones,
    RunSpec,
    check_treatments,
    makes_sense,
)
from cloneward.evaluation.seed_groups import REAL_IMAGES
from cloneward.evaluation.time_estimate import answering_seconds, run_seconds
from cloneward.loading.inputs import Inputs
from cloneward.models.backbones import HEAD
from cloneward.models.pretrained import weights_digest
from cloneward.models.zoo import ARCHITECTURES, DEFAULT_CLONE, check_architecture
from cloneward.options.commands import AuditOptions, Treatment, split_price
from cloneward.options.verify import DEFAULT_PROBES
from cloneward.progress import ProgressCallback, silent
from cloneward.randomness import generator
from cloneward.source_digest import source_digest
from cloneward.targets.base import Target
from cloneward.targets.known_answers import KNOWN_IMAGES, rechecks_by
from cloneward.targets.oracle import AnswerMode
from cloneward.verification.probes import candidates_for
from cloneward.verification.ties import answers_needed

_STANDARD_SUITE = ("procedural", "disguide", "knockoff", "augment", "field")
_PHOTO_SUITE = ("mega", "scenes", "collage", "remix", "field")
"""For thieves with backbones. In both suites, those that need images the audit does not have are left out."""
_STANDARD_BUDGET, _PHOTO_BUDGET = 10_000, 1_500
_WORKER_SECONDS = 5
_FREE_TO_CHANGE = ("repeats", "fail_above", "fail_gain", "fail_for", "price", "currency", "label_price")
"""When a folder is resumed. Each run is named by its seed, so repeats can be added."""

_Thief = tuple[Attack, Backbones]


class AuditPlan:
    """A plan lists an audit's targets and the runs on each. Making one sends an endpoint no query."""

    def __init__(
        self,
        inputs: Inputs,
        options: AuditOptions,
        attacker_data: AttackerData,
        progress: ProgressCallback = silent,
    ) -> None:
        model = inputs.target
        budget = options.budget or (_PHOTO_BUDGET if expects_backbones(options, model) else _STANDARD_BUDGET)
        self.inputs, self.options = inputs, options.changed(budget=budget)
        self.attacker_data = replace(attacker_data, sample_size=budget)
        self.device = choose_device(options.device)
        if options.diagnose and model.remote:
            raise InputError("--diagnose needs the undefended model, which an endpoint hides. Leave it out.")
        self.undefended = model.undefended
        self.images = evaluation_images(inputs.data.test, options.evaluation_images, progress)
        self.priors = choose_priors(options, model, progress)
        self.targets: dict[str, Target] = {"none": self.undefended}
        self.runs: dict[str, RunSpec] = {}
        self.notes = [*dict.fromkeys([*inputs.data.all_notes, *inputs.notes])]
        self.bounds: set[str] = set()
        """The ids of runs that the audit added to show what a thief who is told the verdicts would get."""
        self.within_limit: dict[str, bool] = {}

    def add(self, label: str, target: Target, options: AuditOptions | None = None) -> list[RunSpec]:
        """Plan the attacks on one target, with the plan's own options unless others are given."""
        options = options or self.options
        clone, digest = options.clone or DEFAULT_CLONE, target.digest()
        check_architecture(clone)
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
                budget, images = given.budget(attack, seed, options.budget), given.digest(attack, seed)
                run = RunSpec(*how, budget, seed, digest, images, backbones, code)
                planned[run.id] = run
        if not planned:
            raise InputError(
                "No chosen attack can use that --treatment with those --answers and backbones. "
                "Leave one of them out."
            )
        self.targets[label] = target
        self.runs |= planned
        if not options.treatment:
            self.bounds |= {run.id for run in planned.values() if run.treatment == "told"}
        return list(planned.values())

    def rank_bases(self, work: Path, progress: ProgressCallback) -> None:
        """Find the likeliest base from some answers, if nothing else shows it, and plan again with it."""
        if not self.priors.ranking_queries:
            return
        model = self.undefended.keeping_ledger(work).for_run("base")
        self.priors = self.priors.ranked(model, self.device, progress)
        labels, self.runs, self.bounds = dict.fromkeys(run.defense for run in self.runs.values()), {}, set()
        for label in labels:
            self.add(label, self.targets[label])

    def _treated(
        self, target: Target, options: AuditOptions
    ) -> Iterator[tuple[_Thief, AnswerMode, Treatment]]:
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
        plain = [
            (attack, backbones)
            for attack, backbones in stoppable
            if not attack.aimed_at and (backbones or isinstance(attack, Distillation))
        ]
        best = max(
            plain, key=lambda thief: (bool(thief[1]), thief[0].knowledge == "similar-data"), default=None
        )
        for thief, treatment in product(stoppable, defense.invites):
            if thief == best or (thief[0].aimed_at and treatment in ("robust", "told")):
                yield thief, modes[0], treatment

    def _chosen_thieves(self, options: AuditOptions, with_probabilities: bool) -> Iterator[_Thief]:
        """An attack that the user named runs with each prior. Each suite keeps to its own."""
        priors = self.priors
        suite = [(name, priors.backbones) for name in _PHOTO_SUITE if priors.backbones]
        suite += [(name, ()) for name in _STANDARD_SUITE if priors.scratch]
        for choice, backbones in [(named, ()) for named in options.attack] or suite:
            attack = ATTACKS.create(choice)
            if not isinstance(attack, Attack):
                raise InputError(
                    f"{choice!r} is not an attack. Give a name from `cloneward list`, or an Attack."
                )
            problem = self.attacker_data.missing_for(attack)
            if attack.needs_probabilities and not with_probabilities:
                problem = f"{attack.name} needs probabilities and gets labels only. Try procedural."
            if options.attack and problem:
                raise InputError(problem)
            if options.attack:
                yield from product([attack], priors.of(attack))
            elif problem is None:
                yield attack, backbones

    def _aimed_thieves(self, defense: str) -> Iterator[_Thief]:
        for name in ATTACKS.names:
            try:
                attack = ATTACKS.create(name) if ATTACKS[name].aimed_at == defense else None
            except InputError:  # a broken plug-in that nobody asked for must not stop an audit
                continue
            if attack is None or self.attacker_data.missing_for(attack):
                continue
            # Beside thieves with backbones, one who cannot use them would take longest and show nothing.
            yield from ((attack, each) for each in self.priors.of(attack) if each or self.priors.scratch)

    def _usual_treatments(self, target: Target) -> list[Treatment]:
        if not isinstance(target, Hardened):
            return ["none"]
        treatments: list[Treatment] = ["none", "top-label"]
        if target.guard.noise_size:
            treatments.append("average")
        served, true = (
            model.answer_all(self.images[:64], generator("probe")).probabilities
            for model in (target, target.original)
        )
        if torch.any((served == 0) & (true > 1e-12)):
            treatments.append("floor")
        return treatments

    @property
    def is_comparison(self) -> bool:
        return len(self.targets) > 1

    @property
    def planned_queries(self) -> int:
        """The most images that a model will be sent, evaluation included, if it is an endpoint."""
        return self._needed_queries + self.recheck_queries

    @property
    def recheck_queries(self) -> int:
        """Those of known images. None if --max-queries leaves room for everything but them."""
        if not self.undefended.remote:
            return 0
        runs, cap = self.distinct_runs, self.undefended.max_queries
        on_the_way = sum(rechecks_by(run.budget) + rechecks_by(self._transfer_queries) for run in runs)
        # Twice at the start, and once after the test images and after each run.
        queries = KNOWN_IMAGES * (3 + len(runs) + rechecks_by(len(self.images)) + on_the_way)
        return 0 if cap is not None and 0 <= cap - self._needed_queries < queries else queries

    @property
    def _needed_queries(self) -> int:
        attacks = sum(run.budget + self._transfer_queries for run in self.distinct_runs)
        return self.undefended.probe_queries + self.priors.ranking_queries + len(self.images) + attacks

    @property
    def _transfer_queries(self) -> int:
        if not self.options.transfer:
            return 0
        return transfer_queries(min(TRANSFER_IMAGES, len(self.images)), white_box=not self.undefended.remote)

    def planned_seconds(self, workers: int) -> float:
        """From the start, with an endpoint's own time left out."""
        seconds = list(self.seconds_by_run().values())
        scoring = len(self.images) + len(self.targets) * shifted_images(self.images, self.is_comparison)
        # The candidates for probes take about as long to make as to answer.
        scoring += 2 * candidates_for(DEFAULT_PROBES) * sum(map(is_marked, self.targets.values()))
        total = sum(seconds) + scoring * self.answer_seconds
        workers = min(workers, len(seconds))
        if self.priors.backbones and self.device.type != "cpu":
            workers = min(workers, 2)  # threads that feed a GPU mostly wait for the interpreter
        starting = _WORKER_SECONDS * (workers > 1 and not all(run.backbones for run in self.runs.values()))
        return starting + max(total / workers, 0 if self.priors.backbones else max(seconds))

    @cached_property
    def answer_seconds(self) -> float:
        return answering_seconds(self.undefended, self.device)

    def seconds_by_run(self) -> dict[str, float]:
        scored = len(self.images) + DEFAULT_PROBES * any(map(is_marked, self.targets.values()))
        return run_seconds(
            self.distinct_runs, self.undefended.shape, self.answer_seconds, scored, self.device
        )

    def identity(self) -> dict[str, Any]:
        """Whatever must be the same for a folder's earlier work to be resumed."""
        field = None if self.options.field is None else self.attacker_data.unlabelled
        return {
            "cloneward version": version("cloneward"),
            "model": self.inputs.target.digest(),
            "data": self.images.digest(),
            "pool": self.attacker_data.pool_digest,
            "pretrained weights": [weights_digest(clone) for clone in self.pretrained_clones()],
            "device": self.device.type,
            "threshold": self.undefended.threshold,
            **{name: value for name, value in self.settings().items() if name not in _FREE_TO_CHANGE},
            "field": field and field.fingerprint(),
            "backbone": [[spec.name, spec.digest] for spec in self.priors.backbones],
        }

    def pretrained_clones(self) -> list[str]:
        return sorted({run.clone for run in self.runs.values()} - {*ARCHITECTURES, HEAD})

    def settings(self) -> dict[str, Any]:
        unrecorded = {
            "attack",
            "pool",
            "field",
            "baseline",
            "cache",
            "workers",
            "overwrite",
            "dry_run",
            "device",
        }
        price, currency = split_price(self.options.price) if self.options.price else (None, None)
        model = self.inputs.target
        ties = model.ties if isinstance(model, Hardened) else None
        return {
            "attack": list(dict.fromkeys(run.attack.label for run in self.runs.values())),
            **self.options.model_dump(mode="json", exclude=unrecorded),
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
        return [run for run in self.runs.values() if self.equivalent_run(run) is None]

    def equivalent_run(self, run: RunSpec) -> RunSpec | None:
        """Keeping only the top label is, step for step, the label-only run. That is done once."""
        if run.treatment != "top-label":
            return None
        return self.runs.get(replace(run, answers="label", treatment="none").id)
