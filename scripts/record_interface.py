"""Print what a version of cloneward offers its users, for tests/test_release.py to hold later versions to.

PYTHONPATH=RELEASE/src python scripts/record_interface.py > tests/fixtures/interface-VERSION.json
"""

import ast
import inspect
import json
from importlib import import_module

import typer

import cloneward
from cloneward.attacks import ATTACKS
from cloneward.cli.main import app
from cloneward.defenses import DEFENSES

DOCUMENTED = (
    "cloneward",
    "cloneward.attacks",
    "cloneward.attacks.boundary",
    "cloneward.attacks.distil",
    "cloneward.defenses",
    "cloneward.defenses.base",
    "cloneward.evaluation.findings",
    "cloneward.evaluation.result",
    "cloneward.reporting.page",
    "cloneward.targets.base",
    "cloneward.targets.oracle",
)


def public_names(module):
    """Its `__all__`, or else what it defines."""
    defined = []
    for node in ast.parse(inspect.getsource(module)).body:
        defined += [getattr(node, "name", "_"), *(name.id for name in getattr(node, "targets", ()))]
    return getattr(module, "__all__", [name for name in defined if not name.startswith("_")])


def parts(thing):
    """A function's parameters, or a class's own attributes."""
    if inspect.isfunction(thing):
        return [p.name for p in inspect.signature(thing).parameters.values() if p.kind is not p.VAR_KEYWORD]
    names = [*inspect.get_annotations(thing), *vars(thing)] if inspect.isclass(thing) else []
    return sorted({name for name in names if not name.startswith(("_", "model_"))})


def interface():
    commands = typer.main.get_command(app).commands
    return {
        "names": {
            f"{module.__name__}:{name}": parts(getattr(module, name))
            for module in map(import_module, DOCUMENTED)
            for name in public_names(module)
        },
        "flags": {
            name: [flag for p in command.params for flag in p.opts + p.secondary_opts if flag[0] == "-"]
            for name, command in commands.items()
        },
        "keywords": {
            name: [p.name for p in command.params]
            for name, command in commands.items()
            if name in cloneward.__all__
        },
        "attacks": {name: list(ATTACKS[name].model_fields) for name in ATTACKS.names},
        "defenses": {name: list(DEFENSES[name].model_fields) for name in DEFENSES.names},
    }


if __name__ == "__main__":
    lines = {kind: {name: " ".join(words) for name, words in of.items()} for kind, of in interface().items()}
    print(json.dumps(lines, indent=1))
