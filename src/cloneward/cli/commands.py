"""Each command calls its Python function and prints the result. Slow imports wait, so --help is quick."""

from collections.abc import Callable, Iterable
from functools import partial, wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo
from typer import Argument, Option

import cloneward
from cloneward.api.keywords import parts_of
from cloneward.cli.terminal import show, with_progress
from cloneward.errors import ClonewardError, IncompleteError, InputError, counted
from cloneward.evaluation.wording import percent
from cloneward.files import locked, write_atomically
from cloneward.options.commands import options_of
from cloneward.reporting.summary import plan_summary, summary
from cloneward.reporting.tables.table import to_lines
from cloneward.settings import suggest

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

_MODEL = "A file or folder, hf:ORG/NAME, package.module:factory, or a URL."
_DATA = "A file, a folder, or mnist, fashion-mnist, cifar10, cifar100 or demo."
_OWN_DATA = "The data that harden had. Kept evidence needs none."
Model = Annotated[str, Argument(metavar="MODEL", help=_MODEL)]
Data = Annotated[str, Option("--data", metavar="DATA", help=_DATA)]
OwnData = Annotated[str | None, Option("--data", metavar="DATA", help=_OWN_DATA)]
HardenedFile = Annotated[str, Argument(metavar="HARDENED", help="The file that harden wrote.")]
Files = Annotated[list[str], Argument(metavar="HARDENED...", help="Hardened files, or their folder.")]
Suspect = Annotated[str, Argument(metavar="SUSPECT", help="Any model. The model flags describe it.")]
MethodName = Annotated[str | None, Argument(metavar="[NAME]", help="Show this method's settings.")]
Experiment = Annotated[Path, Argument(metavar="EXPERIMENT.toml", help="The grid to run.")]
Client = Annotated[str, Argument(metavar="NAME", help="The client's name.")]
Clients = Annotated[Path, Option(metavar="FILE", help="The server's file of clients.")]
State = Annotated[str, Argument(metavar="STATE", help="The folder or URL that was serve's --state.")]
Erase = Annotated[str | None, Option(metavar="CLIENT", help="Erase this client's images.")]
Logs = Annotated[Path, Option(metavar="DIR", help="A folder of image files for each client.")]
OutFolder = Annotated[Path, Option(metavar="DIR", help="Where the report and the results go.")]
OutFile = Annotated[Path, Option(metavar="FILE", help="The file to write.")]
Verdict = Annotated[bool, Option("--verdict", help="Add the gate's verdict as an output.")]
Runtime = Annotated[bool, Option("--runtime", help="Write all that the runtime's Shield needs.")]
Version = Annotated[bool, Option("--version", help="Show the version.")]
Debug = Annotated[bool, Option("--debug", help="Show the traceback of an error.")]


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Add a function to `app` as a command, with --debug and one flag for each of its `**options`."""

    @wraps(function)
    def run(debug: bool, **arguments: Any) -> None:
        function(**arguments)  # `main` reads --debug, since it shows the errors

    name = function.__name__.rstrip("_")
    parameters = [p for p in signature(function).parameters.values() if p.kind is not p.VAR_KEYWORD]
    flags = {option: _flag(option, field) for option, field in options_of(name).items()} | {"debug": Debug}
    for option, flag in flags.items():
        parameters.append(Parameter(option, Parameter.KEYWORD_ONLY, default=None, annotation=flag))
    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(name)(run)
    return function


def _flag(name: str, field: FieldInfo) -> Any:
    """An option as typer takes it. Its value stays text, which the option's own class validates."""
    flag, parts = name.replace("_", "-"), parts_of(field.annotation)
    meaning = " ".join((field.description or "").split())
    if bool in parts:
        forms = f"--{flag}" if field.default is False else f"--{flag}/--no-{flag}"
        return Annotated[bool | None, Option(forms, help=meaning)]
    if tuple[float, float] in parts:
        return Annotated[tuple[str, str] | None, Option(metavar="LO HI", help=meaning)]
    if field.default not in (None, (), ""):
        meaning += f" Default: {field.default}."
    choices = "|".join(part for part in parts if isinstance(part, str))
    metavar = choices or ("N" if int in parts or float in parts else name.rpartition("_")[2].upper())
    kind: Any = list[str] if field.default == () else str
    return Annotated[kind | None, Option(f"--{flag}", metavar=metavar, help=meaning)]


@app.callback(invoke_without_command=True)
def _introduce(context: typer.Context, version: Version = False, debug: Debug = False) -> None:
    """Measure how cheaply an image classifier can be cloned through its API, and make it harder.

    Exit status: 0 done, 1 a limit was crossed, 2 bad input, 3 could not finish or inconclusive.
    """
    if version:
        typer.echo(f"cloneward {cloneward.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help(), err=True)
        raise typer.Exit(2)


@command
def demo(out: OutFolder = Path("cloneward-demo"), **options: Any) -> None:
    """Train a small model, audit it, harden it and audit it again. It needs no download."""
    # The demo replaces its own files each time, so it must never be pointed at real work.
    marker = out / ".demo"
    if out.exists() and not marker.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} holds files that the demo did not write. Choose another --out.")
    write_atomically(marker, "`cloneward demo` replaces what is in this folder.\n")
    model, hardened = out / "model.safetensors", out / "hardened.safetensors"
    attacks = {"attack": ["procedural", "augment"], "answers": "probabilities", "overwrite": True}
    with locked(out / ".demo.lock", out):
        show("1. Train a small model on a sample of Fashion-MNIST (Xiao, Rasul and Vollgraf).", "")
        train("demo", model, arch="lenet5", **options)
        show("", "2. Audit it.", "")
        audit(str(model), "demo", out, **attacks, **options)
        show("", "3. Harden it.", "")
        harden(str(model), "demo", hardened, **options)
        show("", "4. Audit it again, now with a thief who knows the defense.", "")
        audit(str(hardened), "demo", out / "hardened", baseline=out, **attacks, **options)
        show(f"Before the defense: {out / 'report.html'}")


@command
def audit(model: Model, data: Data, out: OutFolder, **options: Any) -> None:
    """Clone a model through its answers, and report how many queries that takes."""
    _audit(partial(cloneward.audit, model, data), out, options)


@command
def harden(model: Model, data: Data, out: OutFile, **options: Any) -> None:
    """Put a defense in front of a model, as strong as honest users can afford."""
    from cloneward.cli.hardening import hardening_summary

    hardened = with_progress(cloneward.harden, model, data, out, **options)
    secret = " It is made from the secret key, so keep it private." if hardened.keyed or hardened.ties else ""
    show(*hardening_summary(hardened), "", f"Wrote {out}.{secret}")
    if hardened.commitment:
        show(
            f"Commitment: {hardened.commitment}",
            "Publish that hash where it gets a date, before you serve the model. Keep the file and the data "
            "unchanged: `cloneward verify` needs both.",
        )


@command
def compare(model: Model, data: Data, out: OutFolder, **options: Any) -> None:
    """Fit several defenses at the same cost, and audit each against its best attacker."""
    _audit(partial(cloneward.compare, model, data), out, options)


def _audit(function: Callable[..., "cloneward.Result"], out: Path, options: dict[str, Any]) -> None:
    options["announce"] = lambda plan: show(*plan_summary(plan), "")
    options["interim"] = lambda early: show(f"Early verdict: {early.verdict.headline}", "")
    try:
        result = with_progress(function, out, **options)
    except ClonewardError as error:
        if error.result is not None:
            _show_report(summary(error.result), out)
        raise
    if options.get("dry_run"):
        show(f"Preprocessing: {result.model.preprocessing}", *(f"Note: {note}" for note in result.notes))
    else:
        failed = sum(run.status == "failed" or bool(run.unmeasured) for run in result.runs)
        _show_report(summary(result), out, failed)


@command
def export(
    model: Model, out: OutFile, verdict: Verdict = False, runtime: Runtime = False, **options: Any
) -> None:
    """Write a plain or hardened model as one ONNX file."""
    exported = cloneward.export(model, out, verdict=verdict, runtime=runtime, **options)
    show(*exported.notes, f"Wrote {out}. Its answers are within {exported.difference:.1g} of the original's.")
    if exported.holds_key:
        show("Whoever has the file can undo the defense, so keep it as private as the secret key.")


@command
def serve(model: Model, **options: Any) -> None:
    """Answer HTTP requests with a plain or hardened model."""
    cloneward.serve(model, on_ready=lambda url: show(f"Serving {url}. Stop with Ctrl-C."), **options)


@command
def token(name: Client, clients: Clients, **options: Any) -> None:
    """Give a client of the server a new token and print it once, or change a known client's limits."""
    if secret := cloneward.token(name, clients, **options):
        typer.echo(secret)
    elif options["revoke"]:
        typer.echo(f"{name!r} has no token now.")
    else:  # a script may take whatever is printed for a token
        typer.echo(f"Changed the limits of {name!r}, and left its token as it was.", err=True)


@command
def evidence(state: State, erase: Erase = None) -> None:
    """List the images that --keep-evidence has kept, print their seal, or erase a client's."""
    typer.echo(cloneward.evidence(state, erase))


@command
def scan(hardened: HardenedFile, data: Logs, out: OutFolder, **options: Any) -> None:
    """Look for thieves in logged requests, as the server's monitor would."""
    from cloneward.reporting.scan import scan_summary

    _show_report(scan_summary(with_progress(cloneward.scan, hardened, data, out, **options)), out)


@command
def verify(hardened: Files, suspect: Suspect, out: OutFolder, data: OwnData = None, **options: Any) -> None:
    """Test whether another model was trained on the answers of your hardened one."""
    from cloneward.reporting.verification import verification_summary

    found = with_progress(cloneward.verify, hardened, suspect, data, out, **options)
    _show_report(verification_summary(found), out)


@command
def train(data: Annotated[str, Argument(metavar="DATA", help=_DATA)], out: OutFile, **options: Any) -> None:
    """Train a classifier to audit."""
    trained = with_progress(cloneward.train, data, out, **options)
    show(*(f"Note: {note}" for note in trained.notes))
    show(f"Wrote {out}: {trained.architecture}, with a test accuracy of {percent(trained.accuracy, 2)}.")


@command
def run(experiment: Experiment, out: OutFolder, **options: Any) -> None:
    """Run a grid of attacks and defenses, and write its tables and plots."""
    outcome = with_progress(cloneward.run, experiment, out, announce=lambda plan: show(*plan, ""), **options)
    if not options["dry_run"]:
        _show_report(to_lines(*outcome.tables), out, outcome.failed)


@command
def list_(name: MethodName = None) -> None:
    """List the attacks, defenses and architectures."""
    from cloneward.attacks import ATTACKS
    from cloneward.defenses import DEFENSES
    from cloneward.models.zoo import ARCHITECTURES

    known = [*ATTACKS.names, *DEFENSES.names]
    if name is None:
        for title, registry in (("Attacks", ATTACKS), ("Defenses", DEFENSES)):
            show(title)
            for each in registry.names:
                try:
                    purpose = registry[each].summary()
                except InputError as error:  # a broken plug-in hides no other method
                    purpose = str(error)
                show(f"  {each:{max(map(len, known))}}  {purpose}")
            show("")
        show("Architectures", f"  {', '.join(ARCHITECTURES)}", "")
        show("`cloneward list NAME` shows a method's settings.")
        return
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


def _show_report(lines: Iterable[str], out: Path, failed: int = 0) -> None:
    show(*lines, "", f"Report: {out / 'report.html'}")
    if failed:
        raise IncompleteError(f"{counted(failed, 'run')} failed. The same command retries only those.")
