"""`cloneward list`."""

from cloneward.attacks import ATTACKS
from cloneward.cli.terminal import show
from cloneward.defenses import DEFENSES
from cloneward.errors import InputError
from cloneward.models.zoo import ARCHITECTURES
from cloneward.settings import suggest


def list_all() -> None:
    width = max(map(len, [*ATTACKS.names, *DEFENSES.names]))
    for title, registry in (("Attacks", ATTACKS), ("Defenses", DEFENSES)):
        show(title)
        for name in registry.names:
            try:
                summary = registry[name].summary()
            except InputError as error:
                summary = str(error)
            show(f"  {name:{width}}  {summary}")
        show("")
    show(
        "Architectures",
        f"  {', '.join(ARCHITECTURES)}",
        "",
        "`cloneward list NAME` shows a method's settings.",
    )


def list_settings(name: str) -> None:
    known = [*ATTACKS.names, *DEFENSES.names]
    if name not in known:
        raise InputError(f"There is no attack or defense {name!r}. {suggest(name, known)}")
    method = ATTACKS[name] if name in ATTACKS.names else DEFENSES[name]
    show(f"{name}: {method.summary()}", "")
    for setting, field in method.model_fields.items():
        show(f"  {setting} = {'unset' if field.default is None else field.default}")
        show(f"      {' '.join((field.description or '').split())}")
    for preset, values in method.presets.items():
        show("", f"  preset={preset} sets {', '.join(f'{key}={value}' for key, value in values.items())}")
    show("", f"Write {name}:setting=value,other=value." if method.model_fields else "It has no settings.")
