"""Turn groups of settings into a command's flags, so that each is defined once."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from cloneward.api.keywords import parts_of
from cloneward.settings import Settings

Command = Callable[..., None]
Debug = Annotated[bool, typer.Option("--debug", help="Show the traceback of an error.")]

_METAVARS = {
    "alarm_webhook": "URL",
    "arch": "NAME",
    "attack": "NAME",
    "backbone": "NAME",
    "baseline": "DIR",
    "cache": "DIR",
    "client_header": "NAME",
    "clients": "FILE",
    "clone": "ARCH",
    "commitment": "HASH",
    "defense": "NAME",
    "fail_above": "RATIO",
    "fail_gain": "POINTS",
    "field": "DATA",
    "key_file": "FILE",
    "label_price": "AMOUNT",
    "max_accuracy_drop": "POINTS",
    "pixel_range": "LO HI",
    "price": "AMOUNT",
    "pool": "DATA",
    "seal": "HASH",
    "state": "DIR|URL",
    "validation": "DATA",
}


def command(app: typer.Typer, *groups: type[Settings]) -> Callable[[Command], Command]:
    """Add a function to `app` as a command, with --debug and one flag for each field of its `**options`.

    Values arrive as text, or None if the flag is absent, and the settings validate them.
    """

    def decorate(function: Command) -> Command:
        @wraps(function)
        def run(debug: bool, **arguments: Any) -> None:
            function(**arguments)  # `main` reads --debug, since it shows the errors

        signature = inspect.signature(function)
        parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        parameters += [_parameter(*named) for group in groups for named in group.model_fields.items()]
        parameters.append(
            inspect.Parameter("debug", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Debug)
        )
        run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        app.command(function.__name__.rstrip("_"))(run)
        return function

    return decorate


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    flag, inner = f"--{name.replace('_', '-')}", parts_of(field.annotation)
    choices = [part for part in inner if isinstance(part, str)]
    metavar = _METAVARS.get(name) or "|".join(choices) or ("N" if int in inner or float in inner else "TEXT")
    kind: Any = str
    if bool in inner:
        kind, metavar = bool, ""
        flag = flag if field.default is False else f"{flag}/--no-{flag[2:]}"
    elif tuple[float, float] in inner:
        kind = tuple[str, str]
    elif field.default == ():
        kind = list[str]
    has_default = kind is str and field.default is not None and not field.is_required()
    option = typer.Option(
        flag,
        help=" ".join((field.description or "").split())
        + (f" Default: {field.default}." if has_default else ""),
        metavar=metavar or None,
        show_default=False,
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )
