"""From answers to a reply's bytes, in each protocol."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import orjson
from fastapi import Response
from numpy.typing import NDArray

from cloneward.options.serving import ServeOptions
from cloneward.serving.requests import JSON_LENGTH_HEADER, Parsed, Protocol
from cloneward_runtime.engine import Answered
from cloneward_runtime.exported import Manifest

VERSION = "1"
_DATATYPES = {"probabilities": "FP32", "abstained": "BOOL", "label": "BYTES"}


class Replies:
    """The replies of one model, and the metadata that describes them."""

    def __init__(self, manifest: Manifest, options: ServeOptions) -> None:
        self._name, self._manifest, threshold = options.name, manifest, manifest.threshold
        self.outputs = {"probabilities": [-1, len(manifest.class_names)]}
        """The shape of each output that every request gets. One with image files also gets `label`."""
        # Only a guard that abstains may show its verdict: to a thief it marks the answers to drop.
        if manifest.abstains:
            self.outputs["abstained"] = [-1]
        limits = {"max_batch": options.max_batch, "max_body_bytes": int(options.max_body_mb * 2**20)}
        self.metadata = {
            "name": options.name,
            "versions": [VERSION],
            "platform": "cloneward",
            "inputs": [{"name": "images", "datatype": "FP32", "shape": [-1, *manifest.shape]}],
            "outputs": [_tensor(name, shape) for name, shape in self.outputs.items()],
            "parameters": limits if threshold is None else {**limits, "threshold": threshold},
            "class_names": manifest.class_names,
        }

    def reply(self, protocol: Protocol, request: Parsed, answered: Answered) -> Response:
        probabilities, manifest = answered.probabilities, self._manifest
        if protocol == "files":  # several images get a list
            rows = manifest.by_name(probabilities)
            return json_reply(rows[0] if len(rows) == 1 else rows)
        outputs: dict[str, NDArray[Any]] = {"probabilities": probabilities}
        if manifest.abstains:
            outputs["abstained"] = answered.withheld
        if isinstance(request.images, list):
            names = np.array([manifest.class_names[at] for at in manifest.decided(probabilities)], object)
            outputs["label"] = np.where(outputs.get("abstained", False), "", names)
        return _v1(outputs, request) if protocol == "v1" else self._v2(outputs, request)

    def _v2(self, outputs: Mapping[str, NDArray[Any]], request: Parsed) -> Response:
        tensors, attachments = [], []
        for name, in_binary in request.outputs.items():
            values = outputs[name]
            if in_binary:
                attachments.append(_as_binary(values))
                content: dict[str, Any] = {"parameters": {"binary_data_size": len(attachments[-1])}}
            else:
                content = {"data": values.tolist() if values.dtype == object else values.ravel()}
            tensors.append(_tensor(name, values.shape) | content)
        document = {"model_name": self._name, "model_version": VERSION, "outputs": tensors}
        reply = json_reply(document if request.id is None else {**document, "id": request.id})
        if not attachments:
            return reply
        headers = {JSON_LENGTH_HEADER: str(len(reply.body))}
        return Response(b"".join([reply.body, *attachments]), 200, headers, "application/octet-stream")


def json_reply(document: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Reply with JSON, which may hold numpy arrays."""
    body = orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(body, status, headers, "application/json")


def _v1(outputs: dict[str, NDArray[Any]], request: Parsed) -> Response:
    """Rows get `predictions`. Columns get `outputs` from TensorFlow Serving and `predictions` from KServe."""
    labels = outputs.pop("label", None)
    document: dict[str, Any] = {"predictions": outputs["probabilities"]}
    if request.in_columns:
        document["outputs"] = outputs if len(outputs) > 1 else outputs["probabilities"]
    if len(outputs) > 1:
        rows = zip(*outputs.values(), strict=True)
        document["predictions"] = [dict(zip(outputs, row, strict=True)) for row in rows]
    if labels is not None:
        document["labels"] = labels.tolist()
    return json_reply(document)


def _tensor(name: str, shape: Sequence[int]) -> dict[str, Any]:
    return {"name": name, "datatype": _DATATYPES[name], "shape": shape}


def _as_binary(values: NDArray[Any]) -> bytes:
    if values.dtype == object:
        return b"".join(len(text).to_bytes(4, "little") + text for text in map(str.encode, values))
    return values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes()
