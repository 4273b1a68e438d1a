"""One prediction request, from images to the endpoint's outputs."""

import base64
import hashlib
import io
from dataclasses import dataclass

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
        address, pixels = self.transport.address, self.preprocessing(images)
        payload: Payload = [_png(image) for image in pixels] if self.as_png else pixels.numpy()
        reply = self.transport.post(
            self.protocol.path, *self.protocol.encode(payload, self.input), len(images)
        )
        try:
            columns = self.protocol.decode(reply)
        except MALFORMED as error:
            raise InputError(
                f"{address} answered with something other than {address.protocol} predictions "
                f"({type(error).__name__}: {address.redacted(first_line(error))}). "
                "Check the URL and --protocol."
            ) from None
        return as_outputs(columns, address.options.class_names, str(address))


def _png(pixels: Tensor) -> str:
    """From 8-bit pixels, channels last."""
    stream = io.BytesIO()
    Image.fromarray(pixels.squeeze(2).numpy()).save(stream, "PNG", compress_level=1)
    return base64.b64encode(stream.getvalue()).decode()
