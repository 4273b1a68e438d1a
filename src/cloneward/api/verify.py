"""`cloneward.verify`."""

import os
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Unpack

from cloneward.api.audit import open_output
from cloneward.api.keywords import Kwargs, entry_point
from cloneward.api.types import DataSource, VerifyKwargs
from cloneward.data.images import Dataset
from cloneward.data.load import open_data, open_images
from cloneward.data.resize import WHITE_16_BIT, ResizeSpec
from cloneward.devices import choose_device
from cloneward.errors import InputError
from cloneward.files import file_digest
from cloneward.hardening.keys import read_key
from cloneward.loading.detect.class_order import TooFewClassesError
from cloneward.loading.inputs import open_inputs
from cloneward.loading.load import ModelSource, load_model
from cloneward.options.model import EndpointOptions, ModelOptions, is_url
from cloneward.options.verify import FEWEST_PROBES, VerifyOptions
from cloneward.progress import ProgressCallback, silent
from cloneward.reporting.output import write_verification
from cloneward.serving.clients import read_clients
from cloneward.targets.base import Target
from cloneward.targets.endpoint.ledger import images_sent
from cloneward.verification.commitment import Commitment
from cloneward.verification.examination import ask_suspect, examine
from cloneward.verification.probes import Keyed, ProbeSources, choose_probes
from cloneward.verification.record import STRONG, Verification
from cloneward_runtime.state import State

_PRODUCTS = ("verification.json", "report.html", "work")
_TESTS_KEPT = 10


@entry_point
def verify(
    hardened: ModelSource,
    suspect: ModelSource,
    data: DataSource,
    out: str | Path | None = None,
    *,
    progress: ProgressCallback = silent,
    **options: Unpack[VerifyKwargs],
) -> Verification:
    """Test whether `suspect` was trained on the answers of your hardened model.

    Args:
        hardened: The file that `harden` wrote, or the model that it returned.
        suspect: Any model that `audit` takes. The model and endpoint options describe it.
        data: Your own images, as `harden` was given them.
        out: The folder for verification.json and the report.
        progress: As for `audit`.
        **options: The verification, model and endpoint options of docs/reference.md.

    Example:
        p_value = cloneward.verify("hardened.safetensors", "rival.onnx", "photos/", "evidence/").p_value
    """
    given = Kwargs(options, VerifyOptions, ModelOptions, EndpointOptions)
    settings, endpoint = given[VerifyOptions], given[EndpointOptions]
    device = choose_device(settings.device)
    owned, keyed, commitment = _open_hardened(hardened, settings)
    clients = _clients(settings, keyed)
    resizing = owned.resizing or ResizeSpec(owned.shape)
    own = open_data(data, resizing, progress)
    pool = None if settings.pool is None else open_images(settings.pool, resizing, progress, white=own.white)
    sources = ProbeSources.gather(own, pool)
    rival, scale_is_open, notes = _open_suspect(suspect, data, own, given, progress)
    count = min(settings.budget, endpoint.max_queries or settings.budget) - rival.probe_queries
    if count < FEWEST_PROBES // 4:
        raise InputError(
            f"That leaves {max(count, 0)} queries for the test. Raise --budget or --max-queries."
        )

    identity = {"model": owned.digest(), "suspect": rival.digest(), "queries": count}
    identity |= {"data": sources.own.digest(), "pool": sources.pool and sources.pool.digest()}
    with open_output(
        out, identity, settings.overwrite, [hardened, suspect, data, *options.values()], _PRODUCTS
    ) as folder:
        probes = choose_probes(keyed.on(device), sources, count, not rival.gives_probabilities, progress)
        ready, before = rival.on(device).keeping_ledger(folder.work), images_sent(folder.work)
        asked = ask_suspect(ready, probes, given[ModelOptions], scale_is_open, progress)
        if asked.rescaled:
            notes = [f"The suspect follows your model best if it {asked.suspect.description}."]
        if rival.remote and (replayed := count - (images_sent(folder.work) - before)) > 0:
            notes.append(
                f"The endpoint gave {replayed:,} of these answers to an earlier run into this folder, and "
                "may have changed since. Give --overwrite to ask it again."
            )
        examined = examine(owned, keyed, probes, rival, asked.answers, clients)
        tests = examined.tests
        verification = Verification(
            p_value=tests[0].p_value,
            queries=count + rival.probe_queries,
            client=next((test.client for test in tests if test.client and test.p_value < STRONG), None),
            tests=tests[:_TESTS_KEPT],
            tests_made=len(tests),
            commitment=commitment and commitment.sha256,
            commitment_checked=settings.commitment is not None,
            key_checked=settings.key_file is not None,
            probes_committed=commitment is not None and commitment.terms.data == sources.own.digest(),
            probes=examined.probes,
            model=owned.name,
            suspect=rival.name,
            suspect_sha256=file_digest(path) if (path := _file_of(suspect)) else None,
            suspect_preprocessing=asked.suspect.description,
            answers="label" if examined.replies.labels_only else "probabilities",
            classes=examined.replies.matched.tolist(),
            agreement=examined.agreement,
            agreement_is_balanced=True,
            data=own.name,
            notes=notes + examined.notes,
            cloneward=version("cloneward"),
            created=datetime.now(UTC).isoformat(timespec="seconds"),
        )
        if out is not None:
            verification = folder.keep_earlier("verification.json", verification)
            write_verification(verification, folder.path)
        return verification


def _open_suspect(
    suspect: ModelSource, data: DataSource, own: Dataset, given: Kwargs, progress: ProgressCallback
) -> tuple[Target, bool, list[str]]:
    """The suspect, whether its scaling of pixels is still open, and notes on how it is read."""
    options, endpoint = given[ModelOptions], given[EndpointOptions]
    # Left to itself, detection might read dim 16-bit data at another depth than the probes have.
    source = data if own.white == WHITE_16_BIT else own
    try:
        inputs = open_inputs(suspect, source, options, endpoint, progress)
    except TooFewClassesError:  # a thief may drop a class, and the test needs no labels
        unlabelled = {split: images.with_labels(None) for split, images in own.splits.items()}
        stripped = replace(own.with_splits(unlabelled), class_names=None)
        inputs = open_inputs(suspect, stripped, options, endpoint, progress)
    rival, doubts = inputs.target, dict(inputs.warnings)
    if rival.remote:
        is_open = rival.assumed
    else:
        is_open = not options.states_scale and bool(
            doubts.keys() & {"preprocessing-ambiguous", "class-order"}
        )
    doubts.pop("class-order", None)  # the test matches the classes itself
    return rival, is_open, [f"About the suspect: {note}" for note in (*inputs.notes, *doubts.values())]


def _open_hardened(source: ModelSource, settings: VerifyOptions) -> tuple[Target, Keyed, Commitment | None]:
    if is_url(source):
        raise InputError(
            "The first model is an endpoint. Give your hardened file first, and then the suspect."
        )
    owned = load_model(source)
    if (keyed := Keyed.of(owned)) is None:
        raise InputError(
            f"{owned.name} has no watermark, nor decoys that can be tested. Give the file that harden wrote "
            "with --watermark, and then the suspect. Its ONNX export will not do."
        )
    path = _file_of(source)
    commitment = Commitment.of(path) if path else getattr(source, "commitment", None)
    if settings.commitment not in (None, commitment and commitment.sha256):
        raise InputError(
            f"{owned.name} is not the file that this commitment was made for. Its own is "
            f"{commitment or 'missing, as it was never written'}. Give the file that you served, unchanged."
        )
    if settings.key_file is not None and not keyed.was_made_from(read_key(settings.key_file)):
        raise InputError(
            f"{owned.name} was not made from the key in {settings.key_file}. Give the key that harden had."
        )
    return owned, keyed, commitment


def _file_of(source: ModelSource) -> Path | None:
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) and not is_url(source) else None
    return path if path and path.is_file() else None


def _clients(settings: VerifyOptions, keyed: Keyed) -> list[str]:
    names = [client.name for client in read_clients(settings.clients)] if settings.clients else []
    names += State(settings.state, read_only=True).clients() if settings.state else []
    if names and keyed.mark is None:
        raise InputError(
            "Only a watermark can name a client, and this model has none. Leave the clients out."
        )
    return sorted(set(names))
