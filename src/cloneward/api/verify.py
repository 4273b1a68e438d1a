"""`cloneward.verify`."""

import os
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Unpack

import torch
from torch import Tensor

from cloneward.api.audit import open_output
from cloneward.api.kwargs import Kwargs
from cloneward.api.messages import names_keywords
from cloneward.api.types import DataSource, VerifyKwargs
from cloneward.data.images import Images
from cloneward.data.load import open_data, open_images
from cloneward.data.resize import ResizeSpec
from cloneward.errors import InputError
from cloneward.files import file_digest
from cloneward.hardening.keys import read_key
from cloneward.loading.detect.class_mapping import TooFewClassesError
from cloneward.loading.inputs import open_inputs
from cloneward.loading.load import ModelSource, load_model
from cloneward.options.endpoint import EndpointOptions, is_url
from cloneward.options.model import ModelOptions
from cloneward.options.verify import FEWEST_PROBES, VerifyOptions
from cloneward.progress import Progress, silent
from cloneward.randomness import generator
from cloneward.reporting.output import write_verification
from cloneward.serving.clients import read_clients
from cloneward.serving.state import served_clients
from cloneward.targets.base import Target
from cloneward.targets.endpoint.ledger import images_sent
from cloneward.verification.classes import expected_classes
from cloneward.verification.commitment import Commitment
from cloneward.verification.keyed import Keyed
from cloneward.verification.probes import ProbeSources, choose_probes
from cloneward.verification.record import SOME, Verification
from cloneward.verification.statistics import Replies, key_tests

_PRODUCTS = ("verification.json", "report.html", "work")
_TESTS_KEPT = 10


@names_keywords
def verify(
    hardened: ModelSource,
    suspect: ModelSource,
    data: DataSource,
    out: str | Path | None = None,
    *,
    progress: Progress = silent,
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
    owned, keyed, commitment = _open_hardened(hardened, settings)
    clients = _clients(settings, keyed)
    resizing, notes = owned.resizing or ResizeSpec(owned.shape), list[str]()
    own = open_data(data, resizing, progress)
    pool = None if settings.pool is None else open_images(settings.pool, resizing, progress, white=own.white)
    sources = ProbeSources.gather(own, pool)
    try:
        inputs = open_inputs(suspect, data, given[ModelOptions], endpoint, progress)
    except TooFewClassesError:  # a thief may drop a class, and the test needs no labels
        unlabelled = {split: images.with_labels(None) for split, images in own.splits.items()}
        stripped = replace(own.with_splits(unlabelled), class_names=None)
        inputs = open_inputs(suspect, stripped, given[ModelOptions], endpoint, progress)
    rival = inputs.target
    notes += [*inputs.notes, *(message for name, message in inputs.warnings if name != "class-order")]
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
        probes = choose_probes(keyed, sources, count, not rival.gives_probabilities, progress)
        asked = rival.keeping_ledger(folder.work).for_run("verify")
        before, answers = images_sent(folder.work), _ask(asked, probes.images, progress)
        if rival.remote and (replayed := count - (images_sent(folder.work) - before)) > 0:
            notes.append(
                f"The endpoint gave {replayed:,} of these answers to an earlier run into this folder, and "
                "may have changed since. Give --overwrite to ask it again."
            )
        # The suspect may have been given the data's names, in an order that nothing vouches for.
        expected = expected_classes(owned.class_names, rival.class_names, owned.classes)
        replies = Replies.of(probes, answers, expected)
        tests = key_tests(keyed, probes, replies, clients)
        real = dict(probes.by_source()).get("own", slice(None))
        agrees = replies.matched[probes["truth"][real].argmax(1)] == answers[real].argmax(1)
        verification = Verification(
            p_value=tests[0].p_value,
            queries=count + rival.probe_queries,
            client=next((test.client for test in tests if test.client and test.p_value < SOME), None),
            tests=tests[:_TESTS_KEPT],
            tests_made=len(tests),
            commitment=commitment and commitment.sha256,
            commitment_checked=settings.commitment is not None,
            key_checked=settings.key_file is not None,
            probes_committed=commitment is not None and commitment.names(sources),
            probes={source: len(rows) for source, rows in probes.by_source()},
            model=owned.name,
            suspect=rival.name,
            suspect_sha256=_file_digest(suspect),
            suspect_preprocessing=rival.description,
            answers="label" if replies.labels_only else "probabilities",
            classes=replies.matched.tolist(),
            agreement=float(agrees.float().mean()),
            data=own.name,
            notes=notes,
            cloneward=version("cloneward"),
            created=datetime.now(UTC).isoformat(timespec="seconds"),
        )
        if out is not None:
            write_verification(verification, folder.path)
        return verification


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
    is_file = isinstance(source, str | os.PathLike)
    commitment = Commitment.of(Path(source).expanduser()) if is_file else getattr(source, "commitment", None)  # type: ignore[arg-type]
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


def _file_digest(source: ModelSource) -> str | None:
    path = Path(source).expanduser() if isinstance(source, str | Path) and not is_url(source) else None
    return file_digest(path) if path and path.is_file() else None


def _clients(settings: VerifyOptions, keyed: Keyed) -> list[str]:
    names = [client.name for client in read_clients(settings.clients)] if settings.clients else []
    names += served_clients(settings.state) if settings.state else []
    if names and keyed.mark is None:
        raise InputError(
            "Only a watermark can name a client, and this model has none. Leave the clients out."
        )
    return sorted(set(names))


def _ask(suspect: Target, images: Images, progress: Progress) -> Tensor:
    """Both models see the whole of each probe, so it is scaled and never cropped."""
    scaling, rng, rows = ResizeSpec(suspect.shape), generator("suspect"), []
    for batch in images.batches():
        rows.append(suspect.answer(scaling.apply(batch).contiguous(), rng).probabilities)
        progress("Asking the suspect", sum(map(len, rows)) / len(images))
    return torch.cat(rows)
