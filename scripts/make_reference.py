"""Write docs/reference.md from the code: python scripts/make_reference.py"""

import inspect
import re
import textwrap
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer

import cloneward
from cloneward.attacks import ATTACKS
from cloneward.attacks.distil import Distillation
from cloneward.attacks.generative import GenerativeAttack
from cloneward.cli.commands import app
from cloneward.defenses import DEFENSES
from cloneward.options import commands as groups

PAGE = Path(__file__).parents[1] / "docs/reference.md"
COMMANDS = typer.main.get_command(app).commands

# A group lists only what it does not inherit.
TITLES = {
    groups.AuditOptions: "Attack options",
    groups.CompareOptions: "Comparison options",
    groups.HardenOptions: "Hardening options",
    groups.CalibrationOptions: "Calibration options",
    groups.VerifyOptions: "Verification options",
    groups.TrainOptions: "Training options",
    groups.ServeOptions: "Server options",
    groups.TokenOptions: "Token options",
    groups.ScanOptions: "Scan options",
    groups.RunOptions: "Experiment options",
    groups.ModelOptions: "Model options",
    groups.EndpointOptions: "Endpoint options",
    groups.WorkOptions: "Seed and device",
}
TAKEN = groups.GROUPS | {"load": (groups.ModelOptions, groups.EndpointOptions)}

# The settings that several attacks inherit are listed once. An attack lists one again if it changes it.
SHARED = {Distillation: "Training settings", GenerativeAttack: "Generator settings"}

INTRODUCTION = """\
# Reference

`python scripts/make_reference.py` writes this page from the code, so change the code and not the page.

It lists the [commands](#commands), the [Python functions](#python-functions), the [options](#options) that
they share, and the settings of the [attacks](#attacks) and [defenses](#defenses)."""


def prose(text):
    """On one line, with flags set as code."""
    line = " ".join((text or "").split())
    return re.sub(
        r"`[^`]*`|(?<!\S)(--[a-z-]+)", lambda found: f"`{found[1]}`" if found[1] else found[0], line
    )


def table(header, rows):
    first, *lines = (
        "| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, *rows)
    )
    return "\n".join([first, "|---" * len(header) + "|", *lines])


def groups_of(name):
    return [group for group in TITLES if any(issubclass(taken, group) for taken in TAKEN.get(name, ()))]


def link(title):
    return f"[{title.lower()}](#{title.lower().replace(' ', '-')})"


def links(name):
    listed = ", ".join(link(TITLES[group]) for group in groups_of(name))
    return [f"Options: {listed}."] if listed else []


def usage(parameter):
    if not parameter.opts[0].startswith("-"):
        return f"`{parameter.metavar}`"
    flags = " / ".join(parameter.opts + parameter.secondary_opts)
    return f"`{flags} {parameter.metavar}`" if parameter.metavar else f"`{flags}`"


def commands():
    yield from ("## Commands", prose(app.registered_callback.callback.__doc__.split("\n\n")[1]))
    yield "Every command takes `--debug`, which shows the traceback of an error."
    for name, command in COMMANDS.items():
        shared = {option for group in groups_of(name) for option in group.model_fields} | {"debug"}
        rows = [[usage(p), prose(p.help)] for p in command.params if p.name not in shared]
        yield from (f"### cloneward {name}", prose(command.help), table(["Argument", "Meaning"], rows))
        yield from links(name)


def functions():
    yield "## Python functions"
    yield (
        "Each function takes its command's options as keywords, which editors complete and mypy checks. "
        "`None` stands for an option's default."
    )
    for name in cloneward.__all__:
        if inspect.isfunction(function := getattr(cloneward, name)):
            yield from describe_function(name, function)
    errors = [getattr(cloneward, name) for name in cloneward.__all__ if name.endswith("Error")]
    yield "### Errors"
    yield table(["Error", "Meaning"], [[f"`{error.__name__}`", prose(error.__doc__)] for error in errors])


def describe_function(name, function):
    signature = inspect.signature(function)
    if options := signature.parameters.get("options"):
        (typed,) = get_args(options.annotation)
        documented = {option for group in groups_of(name) for option in group.model_fields}
        assert documented == set(typed.__annotations__), f"GROUPS does not have the options of {name}"
    words = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        default = (
            "..."
            if callable(parameter.default) and parameter.default is not parameter.empty
            else parameter.default
        )
        word = f"**{parameter.name}" if parameter is options else parameter.name
        words.append(word if default is parameter.empty else f"{parameter.name}={default}")
    returned = getattr(signature.return_annotation, "__name__", None)
    summary, *sections = inspect.getdoc(function).split("\n\n")
    yield from (
        f"### cloneward.{name}",
        f"`{name}({', '.join(words)}) -> {returned}`",
        summary,
    )
    for section in sections:
        title, _, body = section.partition(":\n")
        if not body:
            yield section
            continue
        if title == "Example":
            yield f"```python\n{textwrap.dedent(body)}\n```"
            continue
        rows = [line.strip().split(": ", 1) for line in body.splitlines() if "**options" not in line]
        header = ["Argument", "Meaning"] if title == "Args" else [title, "When"]
        yield table(header, [[f"`{word}`", meaning] for word, meaning in rows])
    yield from links(name)


def options():
    yield "## Options"
    yield (
        "In Python, a flag such as `--max-accuracy-drop` is the keyword `max_accuracy_drop`. "
        "A switch is `True` or `False`, and a repeatable flag takes a list."
    )
    for group, title in TITLES.items():
        users = [name for name in TAKEN if group in groups_of(name)]
        flags = {parameter.name: parameter for parameter in COMMANDS[users[0]].params}
        own = inspect.get_annotations(group)
        assert all(flags[name].opts[0] == f"--{name.replace('_', '-')}" for name in own)
        rows = [[usage(flags[name]), prose(flags[name].help)] for name in own]
        yield from (f"### {title}", f"For {', '.join(f'`{user}`' for user in users)}.")
        yield table(["Flag", "Meaning"], rows)


def meaning(field):
    """Describe a setting, and name its choices if its description does not."""
    kinds = (field.annotation, *get_args(field.annotation))
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    if all(str(choice) in field.description for choice in choices):
        return prose(field.description)
    return f"{prose(field.description)} One of {', '.join(f'`{choice}`' for choice in choices)}."


def settings_of(fields):
    return [
        [
            f"`{name}`",
            "unset" if field.default in (None, "") else f"`{field.default}`",
            meaning(field),
        ]
        for name, field in fields.items()
    ]


def methods(title, registry):
    yield f"## {title}"
    yield 'Write `NAME:setting=value,other=value`, or in Python also `{"name": NAME, "setting": value}`.'
    header = ["Setting", "Default", "Meaning"]
    # A plug-in that happens to be installed is left out.
    ours = {
        name: registry[name] for name in registry.names if registry[name].__module__.startswith("cloneward.")
    }
    for base, heading in SHARED.items():
        if users := [f"`{name}`" for name, method in ours.items() if issubclass(method, base)]:
            yield from (
                f"### {heading}",
                f"For {', '.join(users)}.",
                table(header, settings_of(base.model_fields)),
            )
    for name, method in ours.items():
        yield from (f"### {name}", prose(method.summary()))
        rows = settings_of(method.model_fields)
        for base in SHARED:
            if issubclass(method, base):
                rows = [row for row in rows if row not in settings_of(base.model_fields)]
                yield f"It takes the {link(SHARED[base])}."
        if rows:
            yield table(header, rows)
        for preset, values in method.presets.items():
            yield f"`preset={preset}` sets {', '.join(f'`{key}={value}`' for key, value in values.items())}."


def reference():
    parts = [
        *commands(),
        *functions(),
        *options(),
        *methods("Attacks", ATTACKS),
        *methods("Defenses", DEFENSES),
    ]
    return "\n\n".join([INTRODUCTION, *parts]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
