"""An audit before its first query: the targets, the runs on them, and what those will cost."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

from cloneward.attacks import ATTACKS, Attack
from cloneward.attacks.distil import Distillation
from cloneward.data.images import Images
from cloneward.defenses.hardened import Hardened
from cloneward.devices import choose_device
from cloneward.errors import InputError
from cloneward.evaluation.findings import REAL_IMAGES
from cloneward.evaluation.metrics.accuracy import evaluation_images
from cloneward.evaluation.metrics.transferability import transfer_queries
from cloneward.evaluation.priors import Priors
from cloneward.evaluation.runs import AttackerData, Backbones, RunSpec, check_treatments, makes_sense
from cloneward.loading.inputs import Inputs
from cloneward.models.backbones import HEAD
from cloneward.models.zoo import ARCHITECTURES, DEFAULT_CLONE, stored_name, weights_digest
from cloneward.options.commands import AuditOptions, Treatment, split_price
from cloneward.progress import ProgressCallback, silent
from cloneward.randomness import generator
from cloneward.source_digest import source_digest
from cloneward.targets.base import Target
from cloneward.targets.known_answers import KNOWN_IMAGES, rechecks_by
from cloneward.targets.oracle import AnswerMode
from cloneward.verification.ties import answers_needed

_STANDARD_SUITE = ("procedural", "disguide", "knockoff", "augment", "field")
_PHOTO_SUITE = ("mega", "scenes", "collage", "remix", "field")
"""For thieves with backbones. In both suites, those that need images the audit does not have are left out."""
_STANDARD_BUDGET, _PHOTO_BUDGET = 10_000, 1_500
_FREE_TO_CHANGE = ("repeats", "fail_above", "fail_gain", "fail_for", "price", "currency", "label_price")
"""When a folder is resumed. Each run is named by its seed, so repeats can be added."""
_UNRECORDED = {"attack", "pool", "field", "baseline", "cache", "workers", "overwrite", "dry_run", "device"}

_Thief = tuple[Attack, Backbones]
_Way = tuple[_Thief, AnswerMode, Treatment]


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
                run = RunSpec(*how, budget, seed, digest, given.digest(images), backbones, code)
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
