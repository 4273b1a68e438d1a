"""The hardened files that one verification covers: each is checked before the suspect is asked anything."""

import copy
import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from cloneward.defenses.hardened import Hardened
from cloneward.defenses.watermark import without_mark
from cloneward.errors import InputError
from cloneward.loading.load import ModelSource, load_model
from cloneward.options.commands import as_tuple
from cloneward.options.model import is_url
from cloneward.storage.weights import read_safetensors
from cloneward.verification.commitment import Commitment
from cloneward.verification.probes import Keyed, ProbeSources
from cloneward_runtime.ties import tie_key


@dataclass(frozen=True)
class Release:
    """One hardened model. It is opened anew for each use, since a year's releases would fill the memory."""

    source: ModelSource
    name: str
    commitment: Commitment | None
    is_keyed: bool
    """Whether it has a mark or decoys, and not only tie-breaks."""
    tie_key: bytes | None = field(repr=False)
    traces: frozenset[bytes] = field(repr=False)
    """Things that the owner's key alone decides. Releases under one key have some in common."""

    @classmethod
    def checked(cls, source: ModelSource, published: Sequence[str], key: bytes | None) -> "Release":
        hardened, path = load_model(source), local_path(source)
        keyed = Keyed.of(hardened)
        if not isinstance(hardened, Hardened) or not (keyed or hardened.ties):
            raise InputError(
                f"{hardened.name} has no watermark, nor decoys that can be tested. Give the file that harden "
                "wrote with --watermark, and then the suspect. Its ONNX export will not do."
            )
        commitment = Commitment.of(path) if path else getattr(source, "commitment", None)
        if commitment and not path:
            commitment.check(hardened)
        if published and str(commitment) not in published:
            raise InputError(
                f"{hardened.name} is not the file that this commitment was made for. Its own is "
                f"{commitment or 'missing, as it was never written'}. Give the file that you served, "
                "unchanged."
            )
        signing = hardened.ties.key if hardened.ties else None
        if key is not None and not (keyed.was_made_from(key) if keyed else signing == tie_key(key)):
            raise InputError(
                f"{hardened.name} was not made from the key in --key-file. Give the key that harden had."
            )
        traces = [signing] if signing else []
        if keyed and keyed.mark:
            traces.append(keyed.mark.key.cpu().numpy().tobytes())
        if keyed and keyed.decoy:
            traces.append((keyed.decoy.decoys.places > 0).cpu().numpy().tobytes())
        return cls(source, hardened.name, commitment, bool(keyed), signing, frozenset(traces))

    @property
    def is_drawn(self) -> bool:
        """Whether its mark was drawn from its content, so that the owner could not pick it."""
        return bool(self.commitment and self.commitment.pledge)

    def open(self, device: torch.device) -> tuple[Hardened, Keyed]:
        """The model as it answers, and its parts as the commitment has fixed them for the test."""
        hardened = tested = load_model(self.source)
        assert isinstance(hardened, Hardened)
        if self.commitment and self.is_drawn:
            tested = hardened.changed(guard=copy.deepcopy(hardened.guard))
            without_mark(tested.guard).strength.fill_(self.commitment.terms.strength)
        keyed = Keyed.of(tested) or Keyed(hardened.original, None, None)
        return hardened.on(device), keyed.on(device)

    def names(self, sources: ProbeSources) -> bool:
        """Whether these are the images that it commits to. The pool may be left out."""
        if self.commitment is None:
            return False
        terms, (data, pool) = self.commitment.terms, sources.digests
        return data == terms.data and pool in (None, terms.pool)


def find_releases(
    given: ModelSource | Sequence[ModelSource], published: Sequence[str], key: bytes | None
) -> list[Release]:
    """Check the models and folders that were given, and add what `harden` set aside under the same key."""
    sources = {
        path.resolve() if (path := local_path(source)) else id(source): source
        for each in as_tuple(given)
        for source in _sources_in(each)
    }
    if not (releases := [Release.checked(source, published, key) for source in sources.values()]):
        raise InputError("There is no hardened model to verify with. Give the file that harden wrote.")
    if len(releases) == 1 and not published and (path := local_path(releases[0].source)):
        for file in _hardened_files(path.parent, f"{glob.escape(path.stem)}.replaced-*"):
            if (earlier := Release.checked(file, (), None)).traces & releases[0].traces:
                releases.append(earlier)
    return releases


def local_path(source: ModelSource) -> Path | None:
    """Return the file or the folder that a model's name stands for, if there is one."""
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) and not is_url(source) else None
    return path if path and os.path.exists(path) else None  # noqa: PTH110 - Path.exists raises on long names


def _sources_in(source: ModelSource) -> Sequence[ModelSource]:
    if is_url(source):
        raise InputError(
            "The first model is an endpoint. Give your hardened file first, and then the suspect."
        )
    return _hardened_files(path, "*") if (path := local_path(source)) and path.is_dir() else [source]


def _hardened_files(folder: Path, stem: str) -> list[Path]:
    """Those that commit to a test, and the last name first, since releases are often named by date."""
    files = sorted(folder.glob(f"{stem}.safetensors"), reverse=True)
    return [file for file in files if (read_safetensors(file)[0] or {}).keys() & {"test", "ties"}]
