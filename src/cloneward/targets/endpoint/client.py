"""One prediction request, from images to the endpoint's outputs."""

import hashlib
import io
from dataclasses import dataclass

import httpx
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cloneward.errors import InputError, first_line
from cloneward.targets.backends.base import Outputs, in_batches_of
from cloneward.targets.endpoint.http import Transport
from cloneward.targets.endpoint.json_outputs import as_outputs
from cloneward.targets.endpoint.protocols import MALFORMED, Payload, Protocol, Signature
from cloneward.targets.preprocessing import Preprocessing


@dataclass(frozen=True)
class Client:
    transport: Transport
    protocol: Protocol
    input: Signature | None
    preprocessing: Preprocessing
    as_png: bool
    batch: int
    """The most images in one request."""
    fixed_batch: bool
    """Whether a request must hold exactly that many."""
    batch_axis: bool = True
    """If not, a request is one image alone."""

    def predict(self, images: Tensor) -> Outputs:
        return in_batches_of(self.batch if self.fixed_batch else None, self._request, images)

    def predict_all(self, images: Tensor) -> Outputs:
        """In as many requests as it takes. An output whose width varies is cut to the narrowest."""
        parts = [self.predict(part) for part in images.split(self.batch)]
        if len(parts) == 1:
            return parts[0]
        joined = {}
        for name in parts[0]:
            if all(name in part and part[name].ndim for part in parts):
                rows = [part[name][..., None].flatten(1) for part in parts]
                joined[name] = torch.cat([row[:, : min(row.shape[1] for row in rows)] for row in rows])
        return joined

    def digest(self, images: Tensor | None = None) -> str:
        """Of where images go and in what form, and of these images if any are given."""
        address = self.transport.address
        route = (
            str(address),
            self.as_png,
            address.options.endpoint_labels,
            self.preprocessing.model_dump_json(),
        )
        digest = hashlib.sha256(repr(route).encode())
        if images is not None:
            digest.update(images.contiguous().numpy().data)
        return digest.hexdigest()

    def _request(self, images: Tensor) -> Outputs:
        address, payload = self.transport.address, self._payload(images)
        try:
            reply = self._post(payload, len(images))
        except InputError as refusal:
            if not self.protocol.adapts_to(str(refusal).removeprefix(str(address))):
                raise
            reply = self._post(payload, len(images))
        try:
            columns = self.protocol.decode(reply, address.options.class_names)
        except MALFORMED as error:
            raise InputError(
                f"{address} answered with something other than {address.protocol} predictions "
                f"({type(error).__name__}: {address.redacted(first_line(error))}). "
                "Check the URL and --protocol."
            ) from None
        return as_outputs(columns, address.options.class_names, str(address))

    def _payload(self, images: Tensor) -> Payload:
        pixels = self.preprocessing(images)
        if not self.as_png:
            return pixels.numpy() if self.batch_axis else pixels[0].numpy()
        if (
            self.input and self.input.dtype == "uint8"
        ):  # a file's bytes as numbers, for a decoder such as DALI
            file = np.frombuffer(_png(pixels[0]), np.uint8)
            return file[None] if self.batch_axis else file
        return [_png(image) for image in pixels]

    def _post(self, payload: Payload, images: int) -> httpx.Response:
        return self.transport.post(self.protocol.path, *self.protocol.encode(payload, self.input), images)


def _png(pixels: Tensor) -> bytes:
    """From 8-bit pixels, channels last."""
    stream = io.BytesIO()
    Image.fromarray(pixels.squeeze(2).numpy()).save(stream, "PNG", compress_level=1)
    return stream.getvalue()
