"""What to do next, given a result, with commands that repeat what the user typed."""

import math
import os
import shlex
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import PurePath
from typing import NamedTuple

from cloneward.evaluation.doubts import NEAR_CHANCE, doubts
from cloneward.evaluation.findings import Finding, audited, best_of, priced
from cloneward.evaluation.recommendation import recommend
from cloneward.evaluation.result import Invocation, OptionValue, Result
from cloneward.evaluation.seed_groups import REAL_IMAGES, UNDEFENDED, Grade, groups, is_comparison
from cloneward.evaluation.wording import percent, plain
from cloneward.options.commands import AuditOptions
from cloneward.options.harden import CompareOptions, HardenOptions
from cloneward.options.model import EndpointOptions, ModelOptions, is_url
from cloneward.settings import Settings, format_count, parse_count

_MORE_QUERIES = 10
_GROUPS: dict[str, tuple[type[Settings], ...]] = {
    "audit": (AuditOptions, ModelOptions, EndpointOptions),
    "compare": (CompareOptions, AuditOptions, ModelOptions),
    "harden": (HardenOptions, ModelOptions),
    # These two are advised for a hardened file alone, which holds all that they need.
    "export": (),
    "serve": (),
}
_FOR_ONE_CALL = ("overwrite", "dry_run", "fail_above")
_FOR_THE_DATA = ("class_order", "resize", "crop", "interpolation", "threshold")

_Options = Mapping[str, OptionValue | None]


class Advice(NamedTuple):
    """A piece of advice is one step to take, with the commands for it."""

    text: str
    commands: tuple[str, ...] = ()


def next_steps(result: Result) -> list[Advice]:
    """List what the owner should do. The first step answers the thief who got furthest."""
    fixable = [doubt for doubt in doubts(result) if doubt.fix]
    for doubt in fixable:
        if doubt.id == NEAR_CHANCE:  # nothing else can be trusted yet
            return [Advice(f"{doubt.reason} {doubt.fix}")]
    repairs = [
        Advice(doubt.fix, () if doubt.rerun is None else _again(result, doubt.id, **doubt.rerun))
        for doubt in {doubt.fix: doubt for doubt in fixable}.values()
    ]
    found = audited(result)
    defenses = _defenses(result, found)
    # A fuller audit comes before a defense until a thief has won, and always before shipping one.
    if any(finding.grade is Grade.USABLE and finding.defense == UNDEFENDED for finding in found):
        return [*defenses, *repairs, _more_queries(result)]
    if any(finding.grade is not Grade.WEAK for finding in found):
        return [*repairs, *defenses, _more_queries(result)]
    return [*repairs, _more_queries(result), *defenses]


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


def _defenses(result: Result, found: Sequence[Finding]) -> list[Advice]:
    real = best_of(finding for finding in found if finding.knowledge in REAL_IMAGES)
    other = best_of(finding for finding in found if finding.knowledge not in REAL_IMAGES)
    limits, gates = _against_real_images(result, real), list(_without_real_images(result, other))
    # A gate must not come first while a thief whom it cannot stop has a good clone, or the best.
    if real and (real.grade is Grade.USABLE or other is None or real.reach >= other.reach):
        if labels := list(_labels_only(result, found, real)):
            return [limits, *labels, *gates]
        return [limits, *gates, *_labels_only(result, found, other)]
    return [*gates, *_labels_only(result, found, other), limits]


def _against_real_images(result: Result, thief: Finding | None) -> Advice:
    if thief is None or thief.group is None:
        return Advice(
            "Assume that a thief with real images gets past any gate, since those queries look like an "
            "honest user's. Against that thief, rely on accounts, quotas and prices."
        )
    if thief.needs_no_query:
        return Advice(
            f"No defense in the API stops the thief with {thief.thief}, who scores {percent(thief.no_query)} "
            "with no query. Keep your images and their labels private, and do not count on the model staying "
            "yours alone if others can collect such images."
        )
    text = (
        f"Limit the thief with {thief.thief} by accounts, quotas and prices. No gate can tell those queries "
        "from an honest user's."
    )
    if thief.queries_needed:
        text += (
            f" The API adds {thief.gain_text}, and {priced(result, thief.queries_needed)} are enough for "
            "most of that, so a quota must be well below that count, and new accounts hard to get."
        )
    if not result.targets[-1].watermark:
        text += " Harden with --watermark, so that cloneward verify can look for such a clone afterwards."
    return Advice(text)


def _labels_only(result: Result, found: Sequence[Finding], thief: Finding | None) -> Iterator[Advice]:
    """Only where the same thief was tried both ways, and labels taught clearly less."""
    if thief is None or thief.answers != "probabilities" or thief.needs_no_query:
        return
    labels = best_of(f for f in found if f.knowledge == thief.knowledge and f.answers == "label")
    if labels is None or labels.inconclusive or any(not group.finished for group in labels.groups):
        return
    if thief.reach - labels.reach <= math.hypot(thief.error, labels.error):
        return
    text = (
        f"Answer with labels only, if your users can do without probabilities. That takes the thief with "
        f"{thief.thief} from {percent(thief.reach)} to {percent(labels.reach)} at this budget, and more "
        "queries may make up for it."
    )
    plain_file = thief.defense == UNDEFENDED and not is_url(result.model.name)
    out = _path(result, "labels", ".safetensors")
    yield Advice(text, _call(result, "harden", out, defense="label-only") if plain_file else ())


def _without_real_images(result: Result, thief: Finding | None) -> Iterator[Advice]:
    if advice := recommend(result):
        if advice.defense:
            text = (
                f"Against thieves with no images like yours, harden the model with {advice.defense}, and "
                "audit the file that you will ship."
            )
            yield Advice(text, _harden(result, **_as_compared(result, advice.defense)))
        else:
            wider = f"{min(100, 4 * (result.settings.get('max_accuracy_drop') or 0.5)):g}"
            text = "If your users can bear a larger loss, compare again with a larger --max-accuracy-drop."
            yield Advice(text, _again(result, "wider", max_accuracy_drop=wider))
    elif len(result.targets) > 1:
        yield from _ship(result, thief)
    elif thief and thief.grade is not Grade.WEAK:
        gate = (
            f"A gate such as decoy can only stop a thief with no images like yours, such as the one with "
            f"{thief.thief}."
        )
        if is_url(result.model.name):
            yield Advice(f"{gate} It goes inside the API, so give the model's own file to cloneward harden.")
            return
        text = f"{gate} Harden the model, and audit it again to see whether it does."
        if result.model.takes_photos:
            text += " The gate gets much tighter if harden has a pool too, of other photos than the audit's."
        yield Advice(text, _harden(result, defense="decoy"))
        text = "Or compare the defenses first, each at the same cost to honest users."
        yield Advice(text, _call(result, "compare", _path(result, "compare")))


def _ship(result: Result, thief: Finding | None) -> Iterator[Advice]:
    target = result.targets[-1]
    if thief and thief.grade is Grade.USABLE:
        yield Advice(
            f"Do not rely on {target.defense}. {thief.sentence} Give the plain model to cloneward compare to "
            "look for a better defense, and use accounts, quotas and prices meanwhile."
        )
    calls = _call(result, "serve")
    if target.exportable:
        calls += _call(result, "export", _path(result, "hardened", ".onnx"))
    text = f"If what {target.defense} does stop is worth its cost to honest users, ship the hardened file."
    yield Advice(text, calls)


def _harden(result: Result, **changes: OptionValue | None) -> tuple[str, ...]:
    file = _path(result, "hardened", ".safetensors")
    audit = _call(result, "audit", _path(result, "hardened"), hardened=file)
    # The thief's pool must stay unknown to the defense, or the second audit would flatter it.
    defense_pool = result.invocation.options.get("defense_pool") if result.invocation else None
    return _call(result, "harden", file, hardened=None, pool=defense_pool, **changes) + audit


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
    text = f"Set --budget to what one customer could send before you would notice, such as {budget}."
    changes: dict[str, OptionValue | None] = {"budget": budget}
    cap = parse_count(result.invocation.options.get("max_queries")) if result.invocation else None
    if isinstance(cap, int):
        changes["max_queries"] = format_count(_MORE_QUERIES * cap)
        text += f" That needs --max-queries {changes['max_queries']}, ten times what you allowed."
    elif not result.model.takes_photos and all(len(group.runs) == 1 for group in groups(result)):
        changes["repeats"] = 3
    return Advice(text, _again(result, budget.replace(",", ""), **changes))


def _again(result: Result, label: str, **changes: OptionValue | None) -> tuple[str, ...]:
    verb = "compare" if is_comparison(result) else "audit"
    return _call(result, verb, _path(result, label), hardened=None, **changes)


def _path(result: Result, label: str, suffix: str = "") -> str:
    """A name beside the audit's folder that nothing had when the audit began."""
    invocation = result.invocation or Invocation()
    out = PurePath(invocation.out or "audit")
    out = out / "audit" if out.name in ("", "..") else out
    stems = (f"{out.name}-{label}" + (f"-{number}" if number > 1 else "") for number in count(1))
    return str(out.with_name(next(s + suffix for s in stems if s + suffix not in invocation.taken)))


def _call(
    result: Result,
    verb: str,
    out: str | None = None,
    *,
    hardened: str | None = None,
    **changes: OptionValue | None,
) -> tuple[str, ...]:
    """The command, if the paths are known. `hardened` replaces the model, and None drops a flag."""
    if (given := result.invocation) is None:
        return ()
    fields = {name: field for group in _GROUPS[verb] for name, field in group.model_fields.items()}
    options = {
        name: value
        for name, value in given.options.items()
        if name in fields and name not in (*_FOR_ONE_CALL, *changes)
        # A switch that is off by default has no --no- form.
        if not (value is False and fields[name].default is False)
        if not (hardened and name in ModelOptions.model_fields and name not in _FOR_THE_DATA)
    }
    options |= {name: value for name, value in {**changes, "out": out}.items() if value is not None}
    keywords = {"data": given.data, **options} if _GROUPS[verb] else options
    write = _python if _in_python(given) else _shell
    return (write(verb, hardened or given.model, keywords),)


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
