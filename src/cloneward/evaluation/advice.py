"""What to do next, given a result, with commands that repeat what the user typed."""

import math
import os
import shlex
import subprocess
from collections.abc import Iterator
from itertools import count
from pathlib import PurePath
from typing import Any, NamedTuple

from cloneward.evaluation.doubts import MISREAD, NEAR_CHANCE, Doubt, doubts
from cloneward.evaluation.findings import REAL_IMAGES, Finding, Grade, Reading, best_of
from cloneward.evaluation.recommendation import recommend
from cloneward.evaluation.result import UNDEFENDED
from cloneward.evaluation.wording import percent, plain
from cloneward.options.commands import as_tuple, options_of
from cloneward.options.model import ModelOptions, is_url
from cloneward.settings import format_count, parse_count

_MORE_QUERIES = 10
_WITH_EVIDENCE = "with --keep-evidence, by which verify can expose a customer's clone"
_WITH_QUOTAS = "to named clients, whom quotas can limit"
_TAKE_THE_DATA = ("audit", "compare", "harden")
"""The other commands take a hardened file, which holds all that they need."""
_FOR_ONE_CALL = ("overwrite", "dry_run", "fail_above", "fail_gain", "fail_for", "baseline")
_IN_THE_FILE = {*ModelOptions.model_fields} - {"class_order", "resize", "crop", "interpolation", "threshold"}


class Advice(NamedTuple):
    """A piece of advice is one step to take, in one sentence, with the commands for it."""

    text: str
    commands: tuple[str, ...] = ()


class Advisor:
    """An advisor lists what the owner should do. The first step answers the thief who matters most."""

    def __init__(self, reading: Reading) -> None:
        self._reading, self._result, self._typed = reading, reading.result, reading.typed
        self._in_python = None in (self._typed.model, self._typed.data, *self._typed.options.values())
        self._can_harden = bool(reading.data.training_images) and not is_url(reading.result.model.name)
        self.steps = self._in_order([doubt for doubt in doubts(reading) if doubt.fix], reading.worst)
        note = "Run these from the folder in which the audit ran."
        if self._in_python:
            note = "In these Python calls, a bare name stands for the object that you passed to the audit."
        if self._typed.url_shortened:
            note += " The URL's user, password and query are left out, so add any that the server needs."
        self.note = note if any(step.commands for step in self.steps) else ""
        """What the reader must know to run the commands, if there are any."""

    def _in_order(self, fixable: list[Doubt], worst: Finding | None) -> list[Advice]:
        if chance := [doubt for doubt in fixable if doubt.id == NEAR_CHANCE]:  # nothing else can be trusted
            return [Advice(chance[0].fix)]
        urgent = [*self._repairs(fixable, minor=False)]
        last = [*self._repairs(fixable, minor=True), self._more_queries()]
        defenses = [*self._defenses(worst), *self._labels_only(worst)] if worst else []
        # A fuller audit comes before a defense until a thief has won, and always before shipping one.
        if worst is None or worst.grade is Grade.WEAK:
            return urgent + last + defenses
        is_misread = any(doubt.id in MISREAD for doubt in fixable)
        if worst.grade is Grade.USABLE and worst.defense == UNDEFENDED and not is_misread:
            return defenses + urgent + last
        return urgent + defenses + last

    def _repairs(self, fixable: list[Doubt], minor: bool) -> Iterator[Advice]:
        for doubt in {doubt.fix: doubt for doubt in fixable if doubt.minor == minor}.values():
            again = () if doubt.rerun is None else self._again(doubt.id, **dict.fromkeys(doubt.rerun))
            yield Advice(doubt.fix, again)

    def _defenses(self, worst: Finding) -> Iterator[Advice]:
        if worst.needs_no_query:
            text = "Keep your images and their labels private, since no defense in the API stops the thief"
            yield Advice(f"{text} with {worst.thief}.")
        if worst.defense != UNDEFENDED:
            yield from self._ship(worst)
        elif (choice := recommend(self._reading)) and choice.defense is None:
            wider = f"{min(100, 4 * (self._result.settings.get('max_accuracy_drop') or 0.5)):g}"
            text = "if your users can bear it, compare again with a larger accuracy limit"
            yield Advice(f"No defense helped, so {text}.", self._again("wider", max_accuracy_drop=wider))
        else:
            yield from self._harden(worst, choice.defense if choice else None)
        if worst.knowledge in REAL_IMAGES and worst.queries_needed:
            yield Advice(
                f"Set quotas and prices knowing that {worst.queries_needed:,} queries give the thief with "
                f"{worst.thief} most of its gain, and make new accounts hard to get."
            )

    def _harden(self, worst: Finding, compared: str | None) -> Iterator[Advice]:
        """The commands that serve the file are left to its own audit, which knows if it has tie-breaks."""
        defense, settings = compared or "decoy", self._result.settings
        harden = f"harden the model with {defense}"
        if not self._can_harden:
            harden = "give cloneward harden the model's own file and its training images"
        # A watermark and a tie-break are both made of probabilities.
        has_scores = settings.get("gives_probabilities", True)
        steps = f"audit it again, and serve it {_WITH_EVIDENCE if has_scores else _WITH_QUOTAS}"
        text = f"Against a thief with no images like yours, {harden}, {steps}."
        if worst.knowledge in REAL_IMAGES:
            text = f"No defense stops a thief with real images, so {harden} against the others, {steps}."
        if not self._can_harden:
            yield Advice(text)
            return
        given, is_decoy = self._typed.options, defense.startswith("decoy")
        chosen, again = dict[str, Any](), dict[str, Any](baseline=self._typed.out)
        if compared:  # a target's name leaves out settings that tell it from no other
            labels, drop = settings.get("defense", ()), settings.get("max_accuracy_drop")
            alike = (label for label in labels if label.partition(":")[0] == defense)
            label = defense if defense in labels else next(alike, defense)
            chosen = {"defense": label, "max_accuracy_drop": None if drop is None else f"{drop:g}"}
        chosen["watermark"] = True if has_scores and is_decoy else None  # other defenses may hide it
        if "key_file" not in given:
            chosen["key_file"] = self._path("secret", ".key")
        if "defense_pool" in given or not is_decoy:
            chosen["pool"] = given.get("defense_pool")
        elif "pool" in given:  # the gate will learn from it, and would be flattered by it
            pooled = {run.attack for run in self._result.runs if run.knowledge == "similar-data"}
            others = [name for name in as_tuple(given.get("attack")) if name.partition(":")[0] not in pooled]
            again |= {"pool": None, "attack": others or None}
        file = self._path("hardened", ".safetensors")
        calls = self._call("harden", **chosen, out=file)
        yield Advice(text, calls + self._call("audit", file, **again, out=self._path("hardened")))
        if "pool" in again:
            yield Advice(
                "The second audit lacks the thief with your pool, as the defense learns from it. To see that "
                "thief before and after, give harden other images as its --pool, and the audit this pool."
            )
        if not compared:
            text = "Or compare the defenses first, each at the same cost to honest users."
            yield Advice(text, self._call("compare", out=self._path("compare")))

    def _ship(self, worst: Finding) -> Iterator[Advice]:
        target, answers = self._result.targets[-1], self._result.settings.get("answers_for_evidence")
        stoppable = [finding for finding in self._reading.audited if finding.knowledge not in REAL_IMAGES]
        if past := [finding for finding in stoppable if finding.grade is Grade.USABLE]:
            yield Advice(
                f"Do not rely on {target.defense}, since the thief with {best_of(past).thief} gets past it, "
                "but give the plain model to cloneward compare to look for a better defense."
            )
        how = answers and f"{_WITH_EVIDENCE} if it learnt from about {answers:,} answers or more"
        serve = f"serve the hardened file {how or _WITH_QUOTAS}"
        text = f"If what {target.defense} does stop is worth its cost to honest users, {serve}."
        if worst.knowledge in REAL_IMAGES:
            text = f"No defense stops a thief with real images, so {serve}."
        # Evidence names a client, so the server must know its clients.
        clients, state = self._path("clients", ".json"), self._path("state")
        calls = self._call("token", "first-client", clients=clients)
        calls += self._call("serve", clients=clients, state=state, keep_evidence=True if answers else None)
        yield Advice(text, calls)
        if not answers and self._result.settings.get("gives_probabilities"):
            yield Advice(
                "This file breaks no ties, so to keep evidence, harden the plain model again, if need be "
                "with a larger --max-accuracy-drop."
            )
        if target.exportable:
            text = "Or export the hardened file for the runtime, to answer from a server of your own."
            yield Advice(text, self._call("export", runtime=True, out=self._path("hardened", ".onnx")))

    def _labels_only(self, thief: Finding) -> Iterator[Advice]:
        """Only where the same thief was tried both ways, and labels taught clearly less."""
        kinds = {(found.defense, found.knowledge, found.answers): found for found in self._reading.audited}
        labels = kinds.get((thief.defense, thief.knowledge, "label"))
        if labels is None or labels.inconclusive or any(not group.finished for group in labels.groups):
            return
        if thief.needs_no_query or thief.reach - labels.reach <= math.hypot(thief.error, labels.error):
            return
        text = (
            "If your users can do without probabilities, answer with labels only, which at this budget takes "
            f"the thief with {thief.thief} from {percent(thief.reach)} to {percent(labels.reach)}."
        )
        file = self._path("labels", ".safetensors")
        calls = self._call("harden", defense="label-only", pool=None, out=file)
        yield Advice(text, calls if thief.defense == UNDEFENDED and self._can_harden else ())

    def _more_queries(self) -> Advice:
        budget = format_count(_MORE_QUERIES * max((run.budget for run in self._result.runs), default=1000))
        text = f"Set --budget to what one customer could send before you would notice, such as {budget}"
        changes: dict[str, Any] = {"budget": budget}
        if isinstance(cap := parse_count(self._typed.options.get("max_queries")), int):
            changes["max_queries"] = format_count(_MORE_QUERIES * cap)
            text += f", which needs --max-queries {changes['max_queries']}, ten times what you allowed"
        elif not self._result.model.takes_photos and len(self._reading.groups) == len(self._result.runs):
            changes["repeats"] = 3
        return Advice(f"{text}.", self._again(budget.replace(",", ""), **changes))

    def _again(self, label: str, **changes: Any) -> tuple[str, ...]:
        return self._call(
            "compare" if self._reading.is_comparison else "audit", **changes, out=self._path(label)
        )

    def _path(self, label: str, suffix: str = "") -> str:
        """A name beside the audit's folder that nothing had when the audit began."""
        out = PurePath(self._typed.out or "audit")
        out = out / "audit" if out.name in ("", "..") else out
        names = (f"{out.name}-{label}{f'-{number}' if number > 1 else ''}{suffix}" for number in count(1))
        return str(out.with_name(next(name for name in names if name not in self._typed.taken)))

    def _call(self, verb: str, model: str | None = None, /, **changes: Any) -> tuple[str, ...]:
        """The command, if the paths are known. `model` replaces the audited one, and None drops a flag."""
        if (given := self._result.invocation) is None:
            return ()
        fields = options_of(verb) if verb in _TAKE_THE_DATA else {}
        dropped = {*_FOR_ONE_CALL, *changes, *(_IN_THE_FILE if model else ())}
        options: dict[str, Any] = {"data": given.data} if fields else {}
        for name, value in given.options.items():
            # A switch that is off by default has no --no- form.
            if name in fields.keys() - dropped and not (value is False and fields[name].default is False):
                options[name] = value
        options |= {name: value for name, value in changes.items() if value is not None}
        source = model or given.model
        if source and not self._in_python:
            return (command_line([verb, f"./{source}" if source.startswith("-") else source], options),)
        arguments = [f"{name}={name if value is None else repr(value)}" for name, value in options.items()]
        return (f"cloneward.{verb}({'model' if source is None else repr(source)}, {', '.join(arguments)})",)


def command_line(arguments: list[str], keywords: dict[str, Any]) -> str:
    """Write a cloneward command for a shell, from its arguments and options as `Invocation` holds them."""
    words = ["cloneward", *arguments]
    for name, value in keywords.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif name == "pixel_range":
            words += [f"--{flag}", *as_tuple(value)]
        else:
            words += [word for item in as_tuple(value) for word in (f"--{flag}", str(item))]
    return " ".join(map(_quote, words))


def _quote(word: str) -> str:
    if plain(word) == word:
        return subprocess.list2cmdline([word]) if os.name == "nt" else shlex.quote(word)
    # Control characters are never shown as they are, so the shell has to spell them.
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"
