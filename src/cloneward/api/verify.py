"""`cloneward.verify`."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, Unpack

from cloneward.api.admin import reading_state
from cloneward.api.audit import record_invocation
from cloneward.api.keywords import Kwargs, entry_point
from cloneward.api.types import DataSource, VerifyKwargs
from cloneward.data.images import Dataset
from cloneward.data.load import open_data, open_images
from cloneward.data.resize import WHITE_16_BIT, ResizeSpec
from cloneward.devices import choose_device
from cloneward.errors import InputError, counted
from cloneward.evaluation.advice import command_line
from cloneward.exporting.export import manifest_of
from cloneward.files import file_digest, folder_digest
from cloneward.hardening.keys import read_key
from cloneward.loading.detect.class_order import TooFewClassesError
from cloneward.loading.inputs import open_inputs
from cloneward.loading.load import ModelSource
from cloneward.options.commands import FEWEST_PROBES, VerifyOptions
from cloneward.options.model import EndpointOptions, ModelOptions
from cloneward.progress import ProgressCallback, silent
from cloneward.reporting.page import write_report
from cloneward.reporting.verification import render_verification
from cloneward.serving.clients import read_clients
from cloneward.storage.output_folder import open_output_dir
from cloneward.targets.base import Target
from cloneward.targets.endpoint.ledger import images_sent
from cloneward.verification.commitment import Release, find_releases, local_path
from cloneward.verification.interview import Interview
from cloneward.verification.probes import ProbeSources
from cloneward.verification.procedure import Case, examine
from cloneward.verification.record import Verification
from cloneward.verification.ties import KeptImages, releases_in
from cloneward_runtime.state import State
from cloneward_runtime.ties import read_evidence

_PRODUCTS = ("verification.json", "report.html", "work")
_DOUBTFUL_SCALING = ("preprocessing-ambiguous", "class-order")


@entry_point
def verify(
    hardened: ModelSource | Sequence[ModelSource],
    suspect: ModelSource,
    data: DataSource | None = None,
    out: str | Path | None = None,
    *,
    progress: ProgressCallback = silent,
    **options: Unpack[VerifyKwargs],
) -> Verification:
    """Test whether `suspect` was trained on the answers of your hardened model.

    Args:
        hardened: The file that `harden` wrote or the model that it returned, a list of releases, or a folder.
        suspect: Any model that `audit` takes. The model and endpoint options describe it.
        data: Your own images, as `harden` was given them. A `state` with kept evidence needs none.
        out: The folder for verification.json and the report.
        progress: As for `audit`.
        **options: The verification, model and endpoint options of docs/reference.md.

    Example:
        p_value = cloneward.verify("hardened.safetensors", "rival.onnx", "photos/", "evidence/").p_value
    """
    given, notes = Kwargs(options, VerifyOptions, ModelOptions, EndpointOptions), list[str]()
    settings, endpoint = given[VerifyOptions], given[EndpointOptions]
    with ExitStack() as stack:
        state = stack.enter_context(reading_state(settings.state)) if settings.state else None
        key = read_key(settings.key_file) if settings.key_file else None
        releases = find_releases(hardened, settings.commitment, key)
        case, own = _open_case(releases, data, state, given, progress)
        if case.kept and case.kept.kept.other_releases:
            others = counted(len(case.kept.kept.other_releases), "release")
            notes.append(f"The state's evidence from {others} under another key was not tested.")
        # Left to itself, detection might read dim 16-bit data at another depth than the probes have.
        source = data if data is not None and own.white == WHITE_16_BIT else own
        rival, scaling, about = _open_suspect(suspect, source, own, given, progress)
        count = min(settings.budget, endpoint.max_queries or settings.budget) - rival.probe_queries
        if count < FEWEST_PROBES // 4:
            raise InputError(f"The test has {max(count, 0)} queries left. Raise --budget or --max-queries.")

        images, pool = case.sources.digests
        identity = {"model": case.hardened.digest(), "suspect": rival.digest(), "queries": count}
        identity |= {"data": None if data is None else images, "pool": pool}
        inputs = [hardened, suspect, data, *options.values()]
        folder = stack.enter_context(open_output_dir(out, identity, settings.overwrite, _PRODUCTS, inputs))
        ready, before = rival.on(case.device).keeping_ledger(folder.work), images_sent(folder.work)
        interview = Interview(ready, count, case.hardened.threshold, scaling, progress, about)
        findings = examine(case, interview)
        if rival.remote and (replayed := interview.sent - (images_sent(folder.work) - before)) > 0:
            notes.append(
                f"The endpoint gave {replayed:,} of these answers to an earlier run into this folder, and "
                "may have changed since. Give --overwrite to ask it again."
            )
        digest, kind = interview.transcript.hexdigest(), "answers"
        if path := local_path(suspect):
            digest, kind = (folder_digest(path), "folder") if path.is_dir() else (file_digest(path), "file")
        verification = Verification(
            **findings,
            suspect=interview.suspect.name,
            suspect_sha256=digest,
            suspect_sha256_of=kind,
            answers_sha256=interview.transcript.hexdigest(),
            suspect_preprocessing=interview.suspect.description,
            queries=interview.sent + rival.probe_queries,
            commitment_checked=bool(settings.commitment),
            key_checked=settings.key_file is not None,
            seal_checked=settings.seal is not None,
            data=own.name,
            command=_command(case, count + rival.probe_queries, given),
            notes=interview.notes + notes,
            cloneward=version("cloneward"),
            created=datetime.now(UTC).isoformat(timespec="seconds"),
        )
        verification = folder.keep_earlier("verification.json", verification)
        write_report(folder.path / "verification.json", verification, render_verification)
        return verification


def _open_case(
    releases: list[Release], data: Any, state: State | None, given: Kwargs, progress: ProgressCallback
) -> tuple[Case, Dataset]:
    settings, evidence = given[VerifyOptions], None
    for key in dict.fromkeys(release.tie_key for release in releases):
        if state and key and (found := read_evidence(state, key, settings.seal)).sources:
            evidence = state, found, key
            break
    served, device = releases_in(evidence[1]) if evidence else [], choose_device(settings.device)
    releases.sort(key=lambda each: [*served, each.record.commitment].index(each.record.commitment))
    owned, keyed = releases[0].open(device)
    kept = KeptImages(*evidence, owned, manifest_of(owned).class_names) if evidence else None
    if not kept and (settings.seal or data is None or not any(release.is_keyed for release in releases)):
        lack = f"{state.name} has no kept evidence under the key of {owned.name}. " if state else ""
        raise InputError(
            f"{lack}Give the --state of a server that ran with --keep-evidence, or, for a watermark or "
            "decoys, the --data that harden had."
        )
    clients = [client.name for client in read_clients(settings.clients)] if settings.clients else []
    if clients and keyed.mark is None:
        raise InputError("Only a watermark can name a client, and this model has none. Leave out --clients.")
    clients += state.clients() if state and keyed.mark else []

    resizing = owned.resizing or ResizeSpec(owned.shape)
    if kept and data is None:
        own = Dataset("the kept images", None, kept.sample, class_names=kept.names)
    else:
        own = open_data(data, resizing, progress)
    pool = None if settings.pool is None else open_images(settings.pool, resizing, progress, white=own.white)
    sources = ProbeSources.gather(own, pool)
    return Case(releases, owned, keyed, sources, data is not None, kept, sorted(set(clients)), device), own


def _command(case: Case, budget: int, given: Kwargs) -> str:
    """An endpoint's options are left out, since they may hold secrets."""
    files = [str(each.record.name) if local_path(each.source) else "HARDENED" for each in case.releases]
    flags = {"out": "DIR", "budget": budget, "data": "DATA" if case.has_data else None}
    flags |= {name: name.upper() for name in ("clients", "pool", "state") if name in given.stated}
    commitments = [each.record.commitment for each in case.releases if each.record.commitment]
    hashes = {"seal": case.kept.kept.seal if case.kept else None, "commitment": commitments}
    model = record_invocation(None, None, None, given[ModelOptions].model_dump(exclude_defaults=True))
    return command_line(["verify", *files, "SUSPECT"], flags | hashes | model.options)


def _open_suspect(
    suspect: ModelSource, source: DataSource, own: Dataset, given: Kwargs, progress: ProgressCallback
) -> tuple[Target, ModelOptions | None, list[str]]:
    """The suspect, its options if they leave its scaling of pixels open, and notes on how it is read."""
    options, endpoint = given[ModelOptions], given[EndpointOptions]
    try:
        inputs = open_inputs(suspect, source, options, endpoint, progress)
    except TooFewClassesError:  # a thief may drop a class, and the test needs no labels
        unlabelled = {split: images.with_labels(None) for split, images in own.splits.items()}
        stripped = replace(own.with_splits(unlabelled), class_names=None)
        inputs = open_inputs(suspect, stripped, options, endpoint, progress)
    rival, doubts = inputs.target, dict(inputs.warnings)
    is_doubted = not options.states_scale and not doubts.keys().isdisjoint(_DOUBTFUL_SCALING)
    is_open = rival.assumed if rival.remote else is_doubted
    doubts.pop("class-order", None)  # the test matches the classes itself
    notes = [f"About the suspect: {note}" for note in (*inputs.notes, *doubts.values())]
    return rival, options if is_open else None, notes
