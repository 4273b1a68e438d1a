"""An endpoint as a Target, which never pays twice for one query of one run."""

import copy
import hashlib
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from cloneward.errors import InputError
from cloneward.options.model import ModelOptions
from cloneward.targets.backend import in_batches_of
from cloneward.targets.base import Answers, Target
from cloneward.targets.endpoint.ledger import Ledger
from cloneward.targets.endpoint.protocols import Endpoint
from cloneward.targets.known_answers import KnownAnswers, rechecks_by
from cloneward.targets.local import probe_images
from cloneward.targets.outputs import Outputs, OutputSpec, TopKOutput, choose_output_spec, choose_top_k
from cloneward.targets.preprocessing import Preprocessing

PROBE_IMAGES = 11


@dataclass(eq=False, repr=False)
class EndpointTarget(Target):
    """An endpoint is sent images in the form and the number that it takes. The ledger keeps its answers."""

    endpoint: Endpoint
    options: ModelOptions
    preprocessing: Preprocessing
    as_png: bool
    batch: int
    """The most images in one request."""
    fixed_batch: bool
    """Whether a request must hold exactly that many."""
    batch_axis: bool
    """If not, a request is one image alone."""
    output_spec: OutputSpec | None = None
    """With none, a probe comes before the first query."""
    position: int = 0
    """The images that its run has sent, those of a request that failed included."""
    _run: str = ""
    _known: KnownAnswers | None = None

    def __post_init__(self) -> None:
        self.name, self.shape = self.endpoint.name, self.preprocessing.shape
        self.remote, self.max_queries = True, self.endpoint.options.max_queries

    @property
    def multi_label(self) -> bool:
        return self._probed_output_spec().multi_label

    def answer(self, images: Tensor, rng: torch.Generator | None = None) -> Answers:
        if not len(images):
            return Answers(images.new_zeros(0, self.classes))
        self._probed_output_spec()
        rows = []
        for batch in images.detach().float().cpu().split(self.batch):
            start, self.position = self.position, self.position + len(batch)
            rows.append(self._ask(batch, self._run, start, self.classes)[1])
            if self._known and self._run and rechecks_by(self.position) > rechecks_by(start):
                # Kept in the ledger, so a restart that replays spoilt answers meets the same change.
                self._known.verify(self.for_run(f"{self._run}-recheck-{self.position}"))
        return Answers(torch.cat(rows).to(images.device))

    def probe(self, classes: int | None) -> OutputSpec:
        """Learn how the answers are to be read, from the answers to a few fixed images."""
        return self._ask(probe_images(self.shape, PROBE_IMAGES), "probe", 0, classes)[0]

    def digest(self) -> str:
        told = f"{self._digest_of(b'')} {self.classes} {self.options.output} {self.options.output_kind}"
        return hashlib.sha256(told.encode()).hexdigest()

    def keeping_ledger(self, folder: Path) -> Self:
        """A copy whose limits hold across processes, and whose runs keep their answers in `folder`."""
        kept = self.changed(endpoint=copy.copy(self.endpoint))
        kept.endpoint.ledger = Ledger(folder)
        with self.endpoint.traffic() as so_far:
            sent, last_request = so_far.sent, so_far.last_request
        with kept.endpoint.traffic() as shared:
            shared.sent, shared.last_request = shared.sent + sent, max(shared.last_request, last_request)
        kept._probed_output_spec()  # here, or each worker would probe
        return kept

    def taking(self, preprocessing: Preprocessing) -> Self:
        """The same endpoint, sent its images in another scaling."""
        description = f"takes {preprocessing.describe()} and gives {self._probed_output_spec().describe()}"
        return self.changed(preprocessing=preprocessing, description=description)

    def rechecking(self, known: KnownAnswers) -> Self:
        """A copy whose runs ask the known images again along the way."""
        return self.changed(_known=known)

    def for_run(self, run: str, position: int = 0) -> Self:
        return self.changed(_run=run, position=position)

    def _probed_output_spec(self) -> OutputSpec:
        if self.output_spec is None:
            if (found := self.probe(self.classes)).classes != self.classes:
                raise InputError(
                    f"{self.name} answers with {found.classes} classes, not {self.classes}. Give --classes."
                )
            self.output_spec = found
        return self.output_spec

    def _digest_of(self, pixels: bytes | memoryview) -> str:
        """Of where images go and in what form, and of these pixels."""
        labels, form = self.endpoint.options.endpoint_labels, self.preprocessing.model_dump_json()
        digest = hashlib.sha256(repr((self.name, self.as_png, labels, form)).encode())
        digest.update(pixels)
        return digest.hexdigest()

    def _ask(self, images: Tensor, run: str, position: int, classes: int | None) -> tuple[OutputSpec, Tensor]:
        """Ask the ledger or else the endpoint. An answer that cannot be read is not kept."""
        ledger = self.endpoint.ledger if run else None
        entry = run, position, self._digest_of(images.contiguous().numpy().data)
        kept = ledger and ledger.lookup(entry)
        outputs = kept or self._predict(images)
        seen = outputs, len(images), self.options, self.name, classes
        output_spec = self.output_spec or choose_top_k(*seen) or choose_output_spec(*seen)
        probabilities = _read(output_spec, outputs, len(images), self.name)
        if ledger and not kept:
            ledger.record(entry, outputs)
        return output_spec, probabilities

    def _predict(self, images: Tensor) -> Outputs:
        """In as many requests as it takes. An output whose width varies is cut to the narrowest."""
        size = self.batch if self.fixed_batch else None
        parts = [in_batches_of(size, self._request, part) for part in images.split(self.batch)]
        if len(parts) == 1:
            return parts[0]
        joined = {}
        for name in parts[0]:
            if all(name in part and part[name].ndim for part in parts):
                rows = [part[name][..., None].flatten(1) for part in parts]
                joined[name] = torch.cat([row[:, : min(row.shape[1] for row in rows)] for row in rows])
        return joined

    def _request(self, images: Tensor) -> Outputs:
        pixels, given = self.preprocessing(images).numpy(), self.endpoint.input
        if self.as_png:
            files = [_png(image) for image in pixels]
            if not (given and given.dtype == "uint8"):
                return self.endpoint.predict(files, len(images))
            pixels = np.frombuffer(files[0], np.uint8)[None]  # a file's bytes, for a decoder such as DALI
        return self.endpoint.predict(pixels if self.batch_axis else pixels[0], len(images))


def _png(pixels: NDArray[np.uint8]) -> bytes:
    """From 8-bit pixels, channels last."""
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.save(stream := io.BytesIO(), "PNG", compress_level=1)
    return stream.getvalue()


def _read(output_spec: OutputSpec, outputs: Outputs, count: int, endpoint: str) -> Tensor:
    """A server that has lost its model may go on answering, with zeros."""
    probabilities = output_spec.read(outputs, count, endpoint)
    if output_spec.kind == "labels" or output_spec.single:
        return probabilities
    empty = (outputs[output_spec.output].reshape(count, -1) == 0).all(1)
    if output_spec.kind == "probabilities" and not output_spec.quantisation:
        lost = bool(empty.any())
    else:  # logits can be 0 for a black image, and 8 bits can round a flat answer away
        lost = count > 1 and bool(empty.all()) and not isinstance(output_spec, TopKOutput)
    if lost:
        cause = f"{endpoint} answered {int(empty.sum())} of {count} images with all zeros"
        raise InputError(f"{cause}, which name no class. Check the server. The same command resumes.")
    return probabilities
