"""How each protocol describes a model, asks for a prediction and words the answer."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import httpx
import numpy as np
import orjson
from numpy.typing import NDArray

from cloneward.targets.endpoint.http import Transport
from cloneward.targets.endpoint.json_outputs import UNNAMED, Columns, columns_of

Payload = NDArray[Any] | list[str]
"""A batch as the endpoint takes it: numbers, or one PNG in base64 an image."""

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
"""What reading a reply of the wrong form raises."""

_JSON = {"Content-Type": "application/json"}
_JSON_LENGTH = "Inference-Header-Content-Length"
_V2_TYPES = {
    "FP16": "float16",
    "FP32": "float32",
    "FP64": "float64",
    **{
        name.upper(): name
        for name in ("uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64")
    },
    "BOOL": "bool",
    "BYTES": "text",
}
_TENSORFLOW_TYPES = {
    "DT_HALF": "float16",
    "DT_FLOAT": "float32",
    "DT_DOUBLE": "float64",
    **{f"DT_{name.upper()}": name for name in ("uint8", "int8", "int32", "int64")},
    "DT_STRING": "text",
}


@dataclass(frozen=True)
class Signature:
    """One input or output, as metadata gives it. A size below 1 is left open."""

    name: str
    dtype: str | None
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Metadata:
    inputs: list[Signature] = field(default_factory=list)
    outputs: list[Signature] = field(default_factory=list)
    max_batch: int | None = None
    platform: str = ""


class Protocol(ABC):
    path: str
    """The route that predicts."""

    def describe(self, transport: Transport, optional: bool) -> Metadata:
        """What the server says about the model."""
        return Metadata()

    @abstractmethod
    def encode(self, payload: Payload, given: Signature | None) -> tuple[bytes, dict[str, str]]:
        """A request's body and headers. `given` is the input, if its name is known."""

    def decode(self, reply: httpx.Response) -> Columns:
        document = json.loads(reply.content)  # unlike orjson, it reads the NaN that TensorFlow Serving writes
        if isinstance(document, dict):
            document = document.get("predictions", document.get("outputs", document))
        return columns_of(document)


class V2(Protocol):
    """The Open Inference Protocol of KServe, Triton and MLServer."""

    def __init__(self, path: str) -> None:
        self._model = (
            path.removesuffix("/infer") if "/v2/models/" in path or path.endswith("/infer") else None
        )
        self.path = path if self._model is None else f"{self._model}/infer"
        self._binary = False

    def describe(self, transport: Transport, optional: bool) -> Metadata:
        model: Any = None if self._model is None else transport.get(self._model, optional=optional)
        if model is None:
            return Metadata()
        root, found, _ = self.path.partition("/v2/models/")
        server = transport.get(f"{root}/v2", optional=True) if found else None
        self._binary = isinstance(server, dict) and "binary_tensor_data" in (server.get("extensions") or ())
        inputs, outputs = (
            [
                Signature(tensor["name"], _V2_TYPES.get(tensor["datatype"]), tuple(map(int, tensor["shape"])))
                for tensor in model.get(side) or ()
            ]
            for side in ("inputs", "outputs")
        )
        max_batch = int((model.get("parameters") or {}).get("max_batch", 0))
        return Metadata(inputs, outputs, max_batch if max_batch > 0 else None, str(model.get("platform")))

    def encode(self, payload: Payload, given: Signature | None) -> tuple[bytes, dict[str, str]]:
        tensor: dict[str, Any] = {"name": given.name if given else "input"}
        if isinstance(payload, list):
            shape = [len(payload), 1] if given and len(given.shape) == 2 else [len(payload)]
            tensor |= {"datatype": "BYTES", "shape": shape, "parameters": {"content_type": "base64"}}
            return _dumps({"inputs": [tensor | {"data": payload}]}), _JSON
        datatype = next(name for name, dtype in _V2_TYPES.items() if dtype == payload.dtype.name)
        tensor |= {"datatype": datatype, "shape": payload.shape}
        if not self._binary:
            return _dumps({"inputs": [tensor | {"data": payload.ravel()}]}), _JSON
        tensor["parameters"] = {"binary_data_size": payload.nbytes}
        head = _dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}})
        pixels = payload.astype(payload.dtype.newbyteorder("<"), copy=False).tobytes()
        return head + pixels, {"Content-Type": "application/octet-stream", _JSON_LENGTH: str(len(head))}

    def decode(self, reply: httpx.Response) -> Columns:
        start = int(reply.headers.get(_JSON_LENGTH, len(reply.content)))
        columns = {}
        for tensor in json.loads(reply.content[:start])["outputs"]:
            dtype, size = (
                _V2_TYPES[tensor["datatype"]],
                (tensor.get("parameters") or {}).get("binary_data_size"),
            )
            if size is None:
                values = np.array(tensor["data"], str if dtype == "text" else dtype)
            else:
                values, start = _unpacked(reply.content[start : start + size], dtype), start + size
            columns[tensor["name"]] = values.reshape(tensor["shape"])
        return columns


class V1(Protocol):
    """TensorFlow Serving's REST API, and KServe's first protocol."""

    def __init__(self, path: str) -> None:
        self.path = f"{path}:predict" if re.search("/v1/models/[^:]+$", path) else path

    def describe(self, transport: Transport, optional: bool) -> Metadata:
        if not self.path.endswith(":predict"):
            return Metadata()
        model: Any = transport.get(self.path.removesuffix(":predict") + "/metadata", optional=optional)
        if model is None:
            return Metadata()
        signature = model["metadata"]["signature_def"]["signature_def"]["serving_default"]
        inputs, outputs = (
            [
                Signature(
                    name,
                    _TENSORFLOW_TYPES.get(tensor["dtype"]),
                    tuple(int(axis["size"]) for axis in tensor["tensor_shape"].get("dim", ())),
                )
                for name, tensor in signature[side].items()
            ]
            for side in ("inputs", "outputs")
        )
        # A lone output comes back without its name.
        return Metadata(inputs, [replace(outputs[0], name=UNNAMED)] if len(outputs) == 1 else outputs)

    def encode(self, payload: Payload, given: Signature | None) -> tuple[bytes, dict[str, str]]:
        rows: Any = [{"b64": png} for png in payload] if isinstance(payload, list) else payload
        return _dumps({"instances": [{given.name: row} for row in rows] if given else rows}), _JSON


class MLflow(Protocol):
    def __init__(self, path: str) -> None:
        self.path = path or "/invocations"

    def encode(self, payload: Payload, given: Signature | None) -> tuple[bytes, dict[str, str]]:
        return _dumps({"inputs": {given.name: payload} if given else payload}), _JSON


PROTOCOLS: dict[str, Callable[[str], Protocol]] = {"v2": V2, "v1": V1, "mlflow": MLflow}


def _dumps(document: object) -> bytes:
    """Floats are written with the fewest digits that read back as the same number."""
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)


def _unpacked(binary: bytes, dtype: str) -> NDArray[Any]:
    if dtype != "text":
        return np.frombuffer(binary, np.dtype(dtype).newbyteorder("<")).astype(dtype)
    texts, start = [], 0
    while start < len(binary):
        end = start + 4 + int.from_bytes(binary[start : start + 4], "little")
        texts.append(binary[start + 4 : end].decode(errors="replace"))
        start = end
    return np.array(texts)
