"""The types of api/types.py say what the groups of options take."""

import inspect
from pathlib import Path
from typing import Annotated, Literal, get_args, get_origin

import pytest

import cloneward
from cloneward.api.keywords import Kwargs
from cloneward.options.commands import options_of

FUNCTIONS = [
    "audit",
    "compare",
    "export",
    "harden",
    "load",
    "run",
    "scan",
    "serve",
    "token",
    "train",
    "verify",
]


class StopError(Exception):
    pass


def fields_of(function, monkeypatch, tmp_path):
    """The options of the groups among which the function shares out its keywords."""

    def stop(self, given, *groups):
        raise StopError({name: field for group in groups for name, field in group.model_fields.items()})

    monkeypatch.setattr(Kwargs, "__init__", stop)
    parameters = inspect.signature(function).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    with pytest.raises(StopError) as stopped:
        function(*(tmp_path / f"{p.name}.onnx" for p in required))
    return stopped.value.args[0]


def leaves(annotation):
    """The plain types and the choices inside an annotation."""
    arguments = get_args(annotation)
    if get_origin(annotation) is Literal:
        return set(arguments)
    inner = arguments[:1] if get_origin(annotation) is Annotated else arguments
    return set().union(*map(leaves, inner)) if inner else {annotation}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_keywords_are_the_options(name, monkeypatch, tmp_path):
    function = getattr(cloneward, name)
    (typed,) = get_args(inspect.signature(function).parameters["options"].annotation)
    fields = fields_of(function, monkeypatch, tmp_path)
    assert typed.__optional_keys__ == set(fields) and not typed.__required_keys__
    assert name == "load" or set(fields) == set(options_of(name))
    for keyword, field in fields.items():
        declared, taken = leaves(typed.__annotations__[keyword]), leaves(field.annotation)
        assert type(None) in declared, keyword
        choices = [{leaf for leaf in side if isinstance(leaf, str)} for side in (declared, taken)]
        assert choices[0] == choices[1], keyword
        declared |= {int} if float in declared else set()
        declared |= {Path} if str in declared else set()
        assert taken & {bool, int, float, str, Path} <= declared, keyword


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_docstring_has_every_argument_and_an_example(name):
    function = getattr(cloneward, name)
    arguments, example = function.__doc__.split("Args:")[1].split("Example:")
    assert all(parameter in arguments for parameter in inspect.signature(function).parameters)
    assert f"cloneward.{name}(" in example
