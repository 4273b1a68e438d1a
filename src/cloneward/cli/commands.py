"""Each command calls its Python function and prints the result. Slow imports wait, so --help is quick."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

import cloneward
from cloneward.cli.flags import Debug, command
from cloneward.cli.terminal import show, with_progress
from cloneward.errors import ClonewardError, IncompleteError, InputError, counted
from cloneward.evaluation.result import Result
from cloneward.evaluation.wording import percent
from cloneward.files import locked, write_atomically
from cloneward.options.commands import AuditOptions, RunOptions, TrainOptions, WorkOptions
from cloneward.options.harden import CompareOptions, HardenOptions
from cloneward.options.model import EndpointOptions, ModelOptions
from cloneward.options.serving import ScanOptions, ServeOptions, TokenOptions
from cloneward.options.verify import VerifyOptions
from cloneward.registry import Method
from cloneward.reporting.tables.table import to_text
from cloneward.settings import suggest

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)

_DATA_HELP = "A file, a folder, or mnist, fashion-mnist, cifar10, cifar100 or demo."
Model = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="A file or folder, hf:ORG/NAME, package.module:factory, or a URL."),
]
HardenedFile = Annotated[str, typer.Argument(metavar="HARDENED", help="The file that harden wrote.")]
Suspect = Annotated[
    str,
    typer.Argument(metavar="SUSPECT", help="Any model that audit takes. The model flags describe this one."),
]
Data = Annotated[str, typer.Option("--data", metavar="DATA", help=_DATA_HELP)]
OutFolder = Annotated[Path, typer.Option("--out", metavar="DIR", help="Where the report and the results go.")]
OutFile = Annotated[Path, typer.Option("--out", metavar="FILE", help="The file to write.")]


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"cloneward {cloneward.__version__}")
        raise typer.Exit


@app.callback()
def _introduce(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
    debug: Debug = False,
) -> None:
    """Measure how cheaply an image classifier can be cloned through its API, and make it harder.

    Exit status: 0 done, 1 a limit was crossed, 2 bad input, 3 could not finish or inconclusive.
    """


@command(app, WorkOptions)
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


@command(app, AuditOptions, ModelOptions, EndpointOptions)
def audit(model: Model, data: Data, out: OutFolder, **options: Any) -> None:
    """Clone a model through its answers, and report how many queries that takes."""
    _audit(cloneward.audit, model, data, out, options)


@command(app, HardenOptions, ModelOptions)
def harden(model: Model, data: Data, out: OutFile, **options: Any) -> None:
    """Put a defense in front of a model, as strong as honest users can afford."""
    from cloneward.reporting.hardening import hardening_summary

    hardened = with_progress(cloneward.harden, model, data, out, **options)
    photos = not hardened.shape.is_small_grayscale
    scores = hardened.before, hardened.after, hardened.class_names
    promises = hardened.cost, hardened.mark_p_value, hardened.ties
    show(*hardening_summary(*scores, hardened.notes, photos, *promises))
    secret = " It is made from the secret key, so keep it private." if hardened.keyed or hardened.ties else ""
    show("", f"Wrote {out}.{secret}")
    if hardened.commitment:
        show(
            f"Commitment: {hardened.commitment}",
            "Publish that hash where it gets a date, before you serve the model. Keep the file and the data "
            "unchanged: `cloneward verify` needs both.",
        )


@command(app, CompareOptions, AuditOptions, ModelOptions)
def compare(model: Model, data: Data, out: OutFolder, **options: Any) -> None:
    """Fit several defenses at the same cost, and audit each against its best attacker."""
    _audit(cloneward.compare, model, data, out, options)


def _audit(
    function: Callable[..., Result], model: str, data: str, out: Path, options: dict[str, Any]
) -> None:
    from cloneward.reporting.summary import plan_summary, summary

    shown = {
        "announce": lambda plan: show(*plan_summary(plan), ""),
        "interim": lambda early: show(f"Early verdict: {early.verdict.headline}", ""),
    }
    try:
        result = with_progress(function, model, data, out, **shown, **options)
    except ClonewardError as error:
        if error.result is not None:
            _show_report(summary(error.result), out)
        raise
    if options.get("dry_run"):
        show(f"Preprocessing: {result.model.preprocessing}", *(f"Note: {note}" for note in result.notes))
    else:
        _show_report(
            summary(result), out, sum(run.status == "failed" or bool(run.unmeasured) for run in result.runs)
        )


@command(app, ModelOptions)
def export(
    model: Model,
    out: OutFile,
    verdict: Annotated[bool, typer.Option("--verdict", help="Add the gate's verdict as an output.")] = False,
    runtime: Annotated[
        bool, typer.Option("--runtime", help="Write all that the runtime's Shield needs.")
    ] = False,
    **options: Any,
) -> None:
    """Write a plain or hardened model as one ONNX file."""
    exported = cloneward.export(model, out, verdict=verdict, runtime=runtime, **options)
    show(*exported.notes, f"Wrote {out}. Its answers are within {exported.difference:.1g} of the original's.")
    if exported.holds_key:
        show("Whoever has the file can undo the defense, so keep it as private as the secret key.")


@command(app, ServeOptions, ModelOptions)
def serve(model: Model, **options: Any) -> None:
    """Answer HTTP requests with a plain or hardened model."""
    cloneward.serve(model, on_ready=lambda url: show(f"Serving {url}. Stop with Ctrl-C."), **options)


@command(app, TokenOptions)
def token(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The client's name.")],
    clients: Annotated[Path, typer.Option("--clients", metavar="FILE", help="The server's file of clients.")],
    **options: Any,
) -> None:
    """Give a client of the server a new token and print it once, or change a known client's limits."""
    if secret := cloneward.token(name, clients, **options):
        typer.echo(secret)
    elif options["revoke"]:
        typer.echo(f"{name!r} has no token now.")
    else:  # a script may take whatever is printed for a token
        typer.echo(f"Changed the limits of {name!r}, and left its token as it was.", err=True)


@command(app)
def evidence(
    state: Annotated[
        str, typer.Argument(metavar="STATE", help="The folder or URL that was serve's --state.")
    ],
    erase: Annotated[str | None, typer.Option(metavar="CLIENT", help="Erase this client's images.")] = None,
) -> None:
    """List the images that --keep-evidence has kept, print their seal, or erase a client's."""
    typer.echo(cloneward.evidence(state, erase))


@command(app, ScanOptions)
def scan(
    hardened: HardenedFile,
    data: Annotated[
        Path, typer.Option("--data", metavar="DIR", help="A folder of image files for each client.")
    ],
    out: OutFolder,
    **options: Any,
) -> None:
    """Look for thieves in logged requests, as the server's monitor would."""
    from cloneward.reporting.scan import scan_summary

    _show_report(scan_summary(with_progress(cloneward.scan, hardened, data, out, **options)), out)


@command(app, VerifyOptions, ModelOptions, EndpointOptions)
def verify(
    hardened: Annotated[
        list[str],
        typer.Argument(
            metavar="HARDENED...", help="The file that harden wrote, several releases, or a folder of them."
        ),
    ],
    suspect: Suspect,
    out: OutFolder,
    data: Annotated[
        str | None,
        typer.Option(
            "--data", metavar="DATA", help="The data that harden had. Kept evidence in --state needs none."
        ),
    ] = None,
    **options: Any,
) -> None:
    """Test whether another model was trained on the answers of your hardened one."""
    from cloneward.reporting.verification import verification_summary

    releases = hardened[0] if len(hardened) == 1 else hardened
    found = with_progress(cloneward.verify, releases, suspect, data, out, **options)
    _show_report(verification_summary(found), out)


@command(app, TrainOptions)
def train(
    data: Annotated[str, typer.Argument(metavar="DATA", help=_DATA_HELP)], out: OutFile, **options: Any
) -> None:
    """Train a classifier to audit."""
    trained = with_progress(cloneward.train, data, out, **options)
    show(*(f"Note: {note}" for note in trained.notes))
    show(f"Wrote {out}: {trained.architecture}, with a test accuracy of {percent(trained.accuracy, 2)}.")


@command(app, RunOptions)
def run(
    experiment: Annotated[Path, typer.Argument(metavar="EXPERIMENT.toml", help="The grid to run.")],
    out: OutFolder,
    **options: Any,
) -> None:
    """Run a grid of attacks and defenses, and write its tables and plots."""
    outcome = with_progress(cloneward.run, experiment, out, announce=lambda plan: show(*plan, ""), **options)
    if not options.get("dry_run"):
        _show_report(
            "\n\n".join(to_text(table).rstrip() for table in outcome.tables).splitlines(), out, outcome.failed
        )


@command(app)
def list_(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Show this method's settings.")] = None,
) -> None:
    """List the attacks, defenses and architectures."""
    from cloneward.attacks import ATTACKS
    from cloneward.defenses import DEFENSES
    from cloneward.models.zoo import ARCHITECTURES

    known = [*ATTACKS.names, *DEFENSES.names]
    if name in known:
        _show_settings(name, ATTACKS[name] if name in ATTACKS.names else DEFENSES[name])
        return
    if name is not None:
        raise InputError(f"There is no attack or defense {name!r}. {suggest(name, known)}")
    for title, registry in (("Attacks", ATTACKS), ("Defenses", DEFENSES)):
        show(title)
        for method in registry.names:
            try:
                summary = registry[method].summary()
            except InputError as error:
                summary = str(error)
            show(f"  {method:{max(map(len, known))}}  {summary}")
        show("")
    show("Architectures", f"  {', '.join(ARCHITECTURES)}", "")
    show("`cloneward list NAME` shows a method's settings.")


def _show_settings(name: str, method: type[Method]) -> None:
    show(f"{name}: {method.summary()}", "")
    for setting, field in method.model_fields.items():
        show(f"  {setting} = {'unset' if field.default is None else field.default}")
        show(f"      {' '.join((field.description or '').split())}")
    for preset, values in method.presets.items():
        show("", f"  preset={preset} sets {', '.join(f'{key}={value}' for key, value in values.items())}")
    show("", f"Write {name}:setting=value,other=value." if method.model_fields else "It has no settings.")


def _show_report(summary: Iterable[str], out: Path, failed: int = 0) -> None:
    show(*summary, "", f"Report: {out / 'report.html'}")
    if failed:
        raise IncompleteError(
            f"{counted(failed, 'run')} failed. The same command tries again, and keeps the rest."
        )
