"""What to do next, given a result, with commands that repeat what the user typed."""

from __future__ import annotations

import math
import os
import shlex
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import PurePath
from typing import TYPE_CHECKING, NamedTuple

from cloneward.evaluation.doubts import MISREAD, NEAR_CHANCE, Doubt, doubts
from cloneward.evaluation.findings import Finding, audited, best_of, by_thief, foremost
from cloneward.evaluation.recommendation import recommend
from cloneward.evaluation.seed_groups import REAL_IMAGES, UNDEFENDED, Grade, groups, is_comparison
from cloneward.evaluation.wording import percent, plain
from cloneward.options.commands import AuditOptions
from cloneward.options.harden import CompareOptions, HardenOptions
from cloneward.options.model import EndpointOptions, ModelOptions, is_url
from cloneward.settings import Settings, format_count, parse_count

if TYPE_CHECKING:
    from cloneward.evaluation.result import Invocation, OptionValue, Result

    _Options = Mapping[str, OptionValue | None]

_MORE_QUERIES = 10
_GROUPS: dict[str, tuple[type[Settings], ...]] = {
    "audit": (AuditOptions, ModelOptions, EndpointOptions),
    "compare": (CompareOptions, AuditOptions, ModelOptions),
    "harden": (HardenOptions, ModelOptions),
}
_FOR_ONE_CALL = ("overwrite", "dry_run", "fail_above", "fail_gain", "fail_for", "baseline")
_FOR_THE_DATA = ("class_order", "resize", "crop", "interpolation", "threshold")


class Advice(NamedTuple):
    """A piece of advice is one step to take, in one sentence, with the commands for it."""

    text: str
    commands: tuple[str, ...] = ()


def next_steps(result: Result) -> list[Advice]:
    """List what the owner should do. The first step answers the thief who matters most."""
    fixable = [doubt for doubt in doubts(result) if doubt.fix]
    for doubt in fixable:
        if doubt.id == NEAR_CHANCE:  # nothing else can be trusted yet
            return [Advice(doubt.fix)]
    urgent = _repairs(result, [doubt for doubt in fixable if doubt.blocks_a_pass])
    minor = _repairs(result, [doubt for doubt in fixable if not doubt.blocks_a_pass])
    worst = foremost(by_thief(audited(result)))
    if worst is None:
        return [*urgent, *minor, _more_queries(result)]
    defenses = [*_defenses(result, worst), *_labels_only(result, worst)]
    is_misread = any(doubt.id in MISREAD for doubt in fixable)
    # A fuller audit comes before a defense until a thief has won, and always before shipping one.
    if worst.grade is Grade.USABLE and worst.defense == UNDEFENDED and not is_misread:
        return [*defenses, *urgent, *minor, _more_queries(result)]
    if worst.grade is not Grade.WEAK:
        return [*urgent, *defenses, *minor, _more_queries(result)]
    return [*urgent, *minor, _more_queries(result), *defenses]


def commands_note(result: Result) -> str:
    """Say what the reader must know to run the advised commands, if there are any."""
    if result.invocation is None or not any(step.commands for step in next_steps(result)):
        return ""
    note = "Run these from the folder in which the audit ran."
    if _in_python(result.invocation):
        note = "In these Python calls, a bare name stands for the object that you passed to the audit."
    if result.invocation.url_shortened:
        note += " The URL's user, password and query are left out, so add any that the server needs."
    return note


def _repairs(result: Result, fixable: Sequence[Doubt]) -> list[Advice]:
    return [
        Advice(doubt.fix, () if doubt.rerun is None else _again(result, doubt.id, **doubt.rerun))
        for doubt in {doubt.fix: doubt for doubt in fixable}.values()
    ]


def _defenses(result: Result, worst: Finding) -> Iterator[Advice]:
    if worst.needs_no_query:
        yield Advice(
            f"Keep your images and their labels private, since no defense in the API stops the thief with "
            f"{worst.thief}."
        )
    if worst.defense != UNDEFENDED:
        yield from _ship(result, worst)
    elif (choice := recommend(result)) and choice.defense is None:
        wider = f"{min(100, 4 * (result.settings.get('max_accuracy_drop') or 0.5)):g}"
        text = "No defense helped, so if your users can bear it, compare again with a larger accuracy limit."
        yield Advice(text, _again(result, "wider", max_accuracy_drop=wider))
    else:
        yield from _harden(result, worst, choice.defense if choice else None)
    if worst.knowledge in REAL_IMAGES and worst.queries_needed:
        yield Advice(
            f"Set quotas and prices knowing that {worst.queries_needed:,} queries give the thief with "
            f"{worst.thief} most of its gain, and make new accounts hard to get."
        )


def _can_harden(result: Result) -> bool:
    return bool(result.data.training_images) and not is_url(result.model.name)


def _harden(result: Result, worst: Finding, compared: str | None) -> Iterator[Advice]:
    """The commands that serve the file are left to its own audit, which knows if it has tie-breaks."""
    defense = compared or "decoy"
    harden = f"harden the model with {defense}"
    if not _can_harden(result):
        harden = "give cloneward harden the model's own file and its training images"
    # A watermark and a tie-break are both made of probabilities.
    has_scores = result.settings.get("gives_probabilities", True)
    steps = f"audit it again, and serve it {_serving(has_scores)}"
    if worst.knowledge in REAL_IMAGES:
        text = f"No defense stops a thief with real images, so {harden} against the others, {steps}."
    else:
        text = f"Against a thief with no images like yours, {harden}, {steps}."
    if not _can_harden(result):
        yield Advice(text)
        return
    given = result.invocation.options if result.invocation else {}
    file, is_decoy = _path(result, "hardened", ".safetensors"), defense.startswith("decoy")
    chosen = _as_compared(result, compared) if compared else {}
    chosen["watermark"] = True if has_scores and is_decoy else None  # other defenses may hide it
    if "key_file" not in given:
        chosen["key_file"] = _path(result, "secret", ".key")
    again: dict[str, OptionValue | None] = {"baseline": result.invocation.out if result.invocation else None}
    if "defense_pool" in given or not is_decoy:
        chosen["pool"] = given.get("defense_pool")
    elif "pool" in given:
        again |= _without_pool(result, given.get("attack"))
    calls = _call(result, "harden", file, model=None, **chosen)
    yield Advice(text, calls + _call(result, "audit", _path(result, "hardened"), model=file, **again))
    if "pool" in again:
        yield Advice(
            "The second audit lacks the thief with your pool, since the defense learns from it. To see "
            "that thief before and after, give harden other images as its --pool, and the audit this pool."
        )
    if not compared:
        text = "Or compare the defenses first, each at the same cost to honest users."
        yield Advice(text, _call(result, "compare", _path(result, "compare")))


def _without_pool(result: Result, attacks: OptionValue | None) -> dict[str, OptionValue | None]:
    """The changes to an audit whose pool a gate has learnt from, and would be flattered by."""
    pooled = {run.attack for run in result.runs if run.knowledge == "similar-data"}
    named = attacks if isinstance(attacks, list) else [attacks] if isinstance(attacks, str) else []
    return {"pool": None, "attack": [name for name in named if name.partition(":")[0] not in pooled] or None}


def _ship(result: Result, worst: Finding) -> Iterator[Advice]:
    target = result.targets[-1]
    stoppable = best_of(finding for finding in audited(result) if finding.knowledge not in REAL_IMAGES)
    if stoppable and stoppable.grade is Grade.USABLE:
        yield Advice(
            f"Do not rely on {target.defense}, since the thief with {stoppable.thief} gets past it, but give "
            "the plain model to cloneward compare to look for a better defense."
        )
    answers = result.settings.get("answers_for_evidence")
    serve = f"serve the hardened file {_serving(bool(answers))}"
    serve += f" if it learnt from about {answers:,} answers or more" if answers else ""
    if worst.knowledge in REAL_IMAGES:
        text = f"No defense stops a thief with real images, so {serve}."
    else:
        text = f"If what {target.defense} does stop is worth its cost to honest users, {serve}."
    # Evidence names a client, so the server must know its clients.
    clients, state = _path(result, "clients", ".json"), _path(result, "state")
    calls = _call(result, "token", model="first-client", clients=clients)
    calls += _call(result, "serve", clients=clients, state=state, keep_evidence=True if answers else None)
    yield Advice(text, calls)
    if not answers and result.settings.get("gives_probabilities"):
        yield Advice(
            "This file breaks no ties, so to keep evidence, harden the plain model again, if need be with a "
            "larger --max-accuracy-drop."
        )
    if target.exportable:
        text = "Or export the hardened file for the runtime, to answer from a server of your own."
        yield Advice(text, _call(result, "export", _path(result, "hardened", ".onnx"), runtime=True))


def _serving(keeps_evidence: bool) -> str:
    if keeps_evidence:
        return "with --keep-evidence, by which verify can expose a customer's clone"
    return "to named clients, whom quotas can limit"


def _labels_only(result: Result, thief: Finding) -> Iterator[Advice]:
    """Only where the same thief was tried both ways, and labels taught clearly less."""
    if thief.answers != "probabilities" or thief.needs_no_query:
        return
    labels = best_of(f for f in audited(result) if f.knowledge == thief.knowledge and f.answers == "label")
    if labels is None or labels.inconclusive or any(not group.finished for group in labels.groups):
        return
    if thief.reach - labels.reach <= math.hypot(thief.error, labels.error):
        return
    text = (
        f"If your users can do without probabilities, answer with labels only, which at this budget takes "
        f"the thief with {thief.thief} from {percent(thief.reach)} to {percent(labels.reach)}."
    )
    calls = _call(result, "harden", _path(result, "labels", ".safetensors"), defense="label-only", pool=None)
    yield Advice(text, calls if thief.defense == UNDEFENDED and _can_harden(result) else ())


def _as_compared(result: Result, defense: str) -> dict[str, OptionValue | None]:
    """A target's name leaves out settings that tell it from no other."""
    labels = result.settings.get("defense", ())
    label = next((label for label in labels if label.partition(":")[0] == defense), defense)
    drop = result.settings.get("max_accuracy_drop")
    return {
        "defense": defense if defense in labels else label,
        "max_accuracy_drop": None if drop is None else f"{drop:g}",
    }


def _more_queries(result: Result) -> Advice:
    budget = format_count(_MORE_QUERIES * max((run.budget for run in result.runs), default=1000))
    text = f"Set --budget to what one customer could send before you would notice, such as {budget}"
    changes: dict[str, OptionValue | None] = {"budget": budget}
    cap = parse_count(result.invocation.options.get("max_queries")) if result.invocation else None
    if isinstance(cap, int):
        changes["max_queries"] = format_count(_MORE_QUERIES * cap)
        text += f", which needs --max-queries {changes['max_queries']}, ten times what you allowed"
    elif not result.model.takes_photos and all(len(group.runs) == 1 for group in groups(result)):
        changes["repeats"] = 3
    return Advice(f"{text}.", _again(result, budget.replace(",", ""), **changes))


def _again(result: Result, label: str, **changes: OptionValue | None) -> tuple[str, ...]:
    verb = "compare" if is_comparison(result) else "audit"
    return _call(result, verb, _path(result, label), model=None, **changes)


def _path(result: Result, label: str, suffix: str = "") -> str:
    """A name beside the audit's folder that nothing had when the audit began."""
    given = result.invocation
    out, taken = PurePath((given and given.out) or "audit"), given.taken if given else []
    out = out / "audit" if out.name in ("", "..") else out
    stems = (f"{out.name}-{label}" + (f"-{number}" if number > 1 else "") for number in count(1))
    return str(out.with_name(next(s + suffix for s in stems if s + suffix not in taken)))


def _call(
    result: Result,
    verb: str,
    out: str | None = None,
    *,
    model: str | None = None,
    **changes: OptionValue | None,
) -> tuple[str, ...]:
    """The command, if the paths are known. `model` replaces the audited one, and None drops a flag."""
    if (given := result.invocation) is None:
        return ()
    flags = _GROUPS.get(verb, ())  # the other verbs take a hardened file, which holds all that they need
    fields = {name: field for group in flags for name, field in group.model_fields.items()}
    options = {
        name: value
        for name, value in given.options.items()
        if name in fields and name not in (*_FOR_ONE_CALL, *changes)
        # A switch that is off by default has no --no- form.
        if not (value is False and fields[name].default is False)
        if not (model and name in ModelOptions.model_fields and name not in _FOR_THE_DATA)
    }
    options |= {name: value for name, value in {**changes, "out": out}.items() if value is not None}
    keywords = {"data": given.data, **options} if flags else options
    write = _python if _in_python(given) else _shell
    return (write(verb, model or given.model, keywords),)


def _in_python(given: Invocation) -> bool:
    return None in (given.model, given.data, *given.options.values())


def _python(verb: str, model: str | None, keywords: _Options) -> str:
    arguments = ["model" if model is None else repr(model)]
    arguments += [f"{name}={name if value is None else repr(value)}" for name, value in keywords.items()]
    return f"cloneward.{verb}({', '.join(arguments)})"


def _shell(verb: str, model: str | None, keywords: _Options) -> str:
    words = ["cloneward", verb, f"./{model}" if str(model).startswith("-") else str(model)]
    for name, value in keywords.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif not isinstance(value, list):
            words += [f"--{flag}", str(value)]
        elif name == "pixel_range":
            words += [f"--{flag}", *value]
        else:
            words += [word for item in value for word in (f"--{flag}", item)]
    return " ".join(map(_quote, words))


def _quote(word: str) -> str:
    if plain(word) == word:
        return subprocess.list2cmdline([word]) if os.name == "nt" else shlex.quote(word)
    # Control characters are never shown as they are, so the shell has to spell them.
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"
