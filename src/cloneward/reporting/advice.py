"""What to do next, given a result."""

import shlex
from typing import NamedTuple

from cloneward.evaluation.findings import groups, is_comparison, recommend
from cloneward.evaluation.result import Result
from cloneward.options.endpoint import is_url
from cloneward.settings import format_count

_HARDENED = "hardened.safetensors"


class Step(NamedTuple):
    text: str
    commands: tuple[str, ...] = ()


def next_steps(result: Result) -> list[Step]:
    model, data = shlex.quote(result.model.name), f"--data {shlex.quote(result.data.name)}"
    if any(check.id == "target-near-chance" for check in result.checks):
        text = (
            "Your model scores near chance, so nothing else here can be trusted yet. Check the order of the "
            "classes, and state the preprocessing that it was trained with."
        )
        flags = "--pixel-range LO HI --mean M --std S"
        return [Step(text, (f"cloneward audit {model} {data} {flags} --out audit-2",))]

    steps = []
    if any(run.status == "failed" for run in result.runs):
        steps.append(Step("Some runs failed. Fix the cause given under Runs, and repeat the same command."))
    # Defenses go on the model's own file, which an endpoint's audit has not seen.
    steps += _defend(result, "MODEL_FILE" if is_url(result.model.name) else model, data)
    budget = format_count(10 * max((run.budget for run in result.runs), default=1000))
    repeats = " --repeats 3" if all(len(group.runs) == 1 for group in groups(result)) else ""
    verb = "compare" if is_comparison(result) else "audit"
    steps.append(
        Step(
            "Set the budget to what one customer could really send before you would notice.",
            (f"cloneward {verb} {model} {data} --budget {budget}{repeats} --out {verb}-{budget}",),
        )
    )
    text = (
        "Queries made from real images look like honest traffic. Against those, rely on accounts, quotas "
        "and prices, and serve no more of the answer than your users need."
    )
    return [*steps, Step(text)]


def _defend(result: Result, model: str, data: str) -> list[Step]:
    def harden(text: str, option: str = "") -> Step:
        audit = f"cloneward audit {_HARDENED} {data} --out audit-hardened"
        return Step(text, (f"cloneward harden {model} {data}{option} --out {_HARDENED}", audit))

    if advice := recommend(result):
        if advice.defense:
            text = f"Harden the model with {advice.defense}, and audit the file that you will ship."
            return [harden(text, _defense_flags(result, advice.defense))]
        wider = 4 * (result.settings.get("max_accuracy_drop") or 0.5)
        command = f"cloneward compare {model} {data} --max-accuracy-drop {wider:g} --out compare-wider"
        return [
            Step("If your users can bear a larger loss of accuracy, compare again with that.", (command,))
        ]
    if len(result.targets) > 1:
        commands = [f"cloneward serve {model}"]
        if result.targets[-1].exportable:
            commands.append(f"cloneward export {model} --out hardened.onnx")
        return [Step("If the cost to honest users is worth it, ship the hardened file.", tuple(commands))]
    return [
        harden("Put a defense in front of the model, and audit it again."),
        Step(
            "Or compare the defenses first, each at the same cost to honest users.",
            (f"cloneward compare {model} {data} --out compare",),
        ),
    ]


def _defense_flags(result: Result, defense: str) -> str:
    """The defense as it was compared: a target's name leaves out settings that tell it from no other."""
    labels = result.settings.get("defense", ())
    label = next((label for label in labels if label.partition(":")[0] == defense), defense)
    drop = result.settings.get("max_accuracy_drop")
    flags = f" --defense {shlex.quote(defense if defense in labels else label)}"
    return flags if drop is None else f"{flags} --max-accuracy-drop {drop:g}"
