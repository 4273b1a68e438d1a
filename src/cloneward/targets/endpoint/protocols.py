"""How each protocol describes a model, asks for a prediction and words the answer."""

import base64
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import httpx
import numpy as np
import orjson
import torch
from numpy.typing import NDArray

from cloneward.errors import ClonewardError, InputError, first_line
from cloneward.options.model import EndpointOptions
from cloneward.targets.endpoint.http import Connection, path_of, shown
from cloneward.targets.outputs import NO_CLASS, Outputs

Columns = dict[str, NDArray[Any]]
Payload = NDArray[Any] | list[bytes]
"""A batch as the endpoint takes it: numbers, or one PNG file an image."""
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
"""What reading a reply of the wrong form raises."""
JSON_LENGTH = "Inference-Header-Content-Length"

_UNNAMED = "0"
_FIELD = re.compile(
    r"(pred|predicted|top|max)?[_ ]?(label|class|index|prediction|score|prob|probability|confidence)(e?s)?"
    r"[_ ]?(id|idx|index|no|num|number|value|score|prob|probability|level|pct|percent|max|top)?",
    re.IGNORECASE,
)
"""The whole name of a field of a prediction. A class's name may well begin as one does."""
_NUMBERED = re.compile(r"(?:LABEL_)?(\d{1,6})")
"""A class's number, bare or as transformers names it."""
_JSON = {"Content-Type": "application/json"}
_WHOLE = {f"{kind}{bits}".upper(): f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_V2_TYPES = _WHOLE | {f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)}
_V2_TYPES |= {"BF16": "bfloat16", "BOOL": "bool", "BYTES": "text"}
_TENSORFLOW_TYPES = _WHOLE | {"FLOAT": "float32", "DOUBLE": "float64", "STRING": "text"}


class Signature(NamedTuple):
    """A signature describes one input or output, as metadata gives it. A size below 1 is left open."""

    name: str
    dtype: str | None
    shape: tuple[int, ...]


class Endpoint(Connection, ABC):
    """An endpoint writes requests and reads replies in one protocol, and knows what its server has said."""

    inputs: Sequence[Signature] = ()
    outputs: Sequence[Signature] = ()
    input: Signature | None = None
    """The one that takes the images, if its name is known."""
    is_cloneward = False
    max_batch = max_body = 0
    """The most images and bytes in a request, where the server states a number above 0."""
    binary = False
    """Whether tensors are sent as bytes, and not as JSON."""

    @abstractmethod
    def introduce(self, optional: bool) -> None:
        """Complete the path to the route that predicts, and learn what the server says about the model."""

    def predict(self, payload: Payload, images: int) -> Outputs:
        reply = self._post(payload, images)
        try:
            columns = self._decode(reply)
        except MALFORMED as error:
            raise InputError(
                f"{self.name} answered with something other than {type(self).__name__} predictions "
                f"({type(error).__name__}: {self.redacted(first_line(error))}). Check the URL and --protocol."
            ) from None
        return _as_outputs(columns, self.options.class_names, self.name)

    def _post(self, payload: Payload, images: int) -> httpx.Response:
        return self.post(self.path, *self._encode(payload), images)

    @abstractmethod
    def _encode(self, payload: Payload) -> tuple[bytes, dict[str, str]]:
        """A request's body and headers."""

    def _decode(self, reply: httpx.Response) -> Columns:
        document = json.loads(reply.content)  # unlike orjson, it reads the NaN that TensorFlow Serving writes
        if isinstance(document, dict):
            document = document.get("predictions", document.get("outputs", document))
        return _columns_of(document, self.options.class_names)


class V2(Endpoint):
    """This is the Open Inference Protocol of KServe, Triton and MLServer."""

    _base64 = _answered = False

    def introduce(self, optional: bool) -> None:
        self._base64, page = self.options.input_type == "png-base64", self.path.removesuffix("/infer")
        root, found, _ = self.path.partition("/v2/models/")
        self.path = f"{page}/infer" if found else self.path
        if page == self.path or (model := self.get(page, optional=optional)) is None:
            return
        server = self.get(f"{root}/v2", optional=True) if found else None
        server = server if isinstance(server, dict) else {}
        extensions, limits = server.get("extensions") or (), model.get("parameters") or {}
        self.binary = "binary_tensor_data" in extensions
        self.is_cloneward = model.get("platform") == "cloneward"
        self.inputs, self.outputs = (list(self._signatures(model, side)) for side in ("inputs", "outputs"))
        self.max_batch, self.max_body = int(limits.get("max_batch", 0)), int(limits.get("max_body_bytes", 0))
        # A gateway may hide what the server is.
        if found and ("model_configuration" in extensions or server.get("name", "triton") == "triton"):
            with suppress(ClonewardError):  # the route may be broken, or need other rights
                match self.get(f"{page}/config", optional=True):
                    case {"max_batch_size": int(size)} if size > 0:
                        self.max_batch = size

    def _signatures(self, model: dict[str, Any], side: str) -> Iterator[Signature]:
        for each in model.get(side) or ():
            yield Signature(each["name"], _V2_TYPES.get(each["datatype"]), tuple(map(int, each["shape"])))

    def _post(self, payload: Payload, images: int) -> httpx.Response:
        """The server's reason for a refusal may show a better way to ask."""
        try:
            return super()._post(payload, images)
        except InputError as refusal:
            if isinstance(payload, list) and self.binary and not (self._answered or self._base64):
                self._base64 = True  # the model may decode that itself
            elif not self.binary and re.search("FP16|binary", str(refusal).removeprefix(self.name)):
                self.binary = True  # KServe takes binary tensors, and says so only when it refuses FP16
            else:
                raise
        return super()._post(payload, images)

    def _encode(self, payload: Payload) -> tuple[bytes, dict[str, str]]:
        tensor: dict[str, Any] = {"name": self.input.name if self.input else "input"}
        if isinstance(payload, list):
            shape = [len(payload), 1] if self.input and len(self.input.shape) == 2 else [len(payload)]
            tensor |= {"datatype": "BYTES", "shape": shape}
            if self._base64 or not self.binary:
                tensor |= {"parameters": {"content_type": "base64"}, "data": _as_text(payload)}
                return to_json({"inputs": [tensor]}), _JSON
            data = framed(payload)
        else:
            datatype = next(name for name, dtype in _V2_TYPES.items() if dtype == payload.dtype.name)
            tensor |= {"datatype": datatype, "shape": payload.shape}
            if not self.binary:
                return to_json({"inputs": [tensor | {"data": payload.ravel()}]}), _JSON
            data = payload.astype(payload.dtype.newbyteorder("<"), copy=False).tobytes()
        tensor["parameters"] = {"binary_data_size": len(data)}
        head = to_json({"inputs": [tensor], "parameters": {"binary_data_output": True}})
        return head + data, {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(head))}

    def _decode(self, reply: httpx.Response) -> Columns:
        self._answered, columns = True, {}
        start = int(reply.headers.get(JSON_LENGTH, len(reply.content)))
        for tensor in json.loads(reply.content[:start])["outputs"]:
            dtype = _V2_TYPES[tensor["datatype"]]
            size = (tensor.get("parameters") or {}).get("binary_data_size")
            if size is None:
                values = np.array(tensor["data"], {"text": "str", "bfloat16": "float32"}.get(dtype, dtype))
            else:
                values, start = _unpacked(reply.content[start : start + size], dtype), start + size
            columns[tensor["name"]] = values.reshape(tensor["shape"])
        return columns


class V1(Endpoint):
    """This is TensorFlow Serving's REST API, which is also KServe's first protocol."""

    def introduce(self, optional: bool) -> None:
        page = self.path.removesuffix(":predict")
        self.path = f"{page}:predict" if re.search("/v1/models/[^:]+$", page) else self.path
        if page == self.path or (model := self.get(f"{page}/metadata", optional=optional)) is None:
            return
        signature = model["metadata"]["signature_def"]["signature_def"]["serving_default"]
        self.inputs, outputs = (list(self._signatures(signature[side])) for side in ("inputs", "outputs"))
        # A lone output comes back without its name.
        self.outputs = [outputs[0]._replace(name=_UNNAMED)] if len(outputs) == 1 else outputs

    def _signatures(self, tensors: dict[str, Any]) -> Iterator[Signature]:
        for name, tensor in tensors.items():
            if tensor["dtype"] in ("DT_HALF", "DT_BFLOAT16"):
                raise InputError(
                    f"{self.name} has {name!r} in half precision, which TensorFlow Serving's JSON has no "
                    "type for. Export a signature that takes and gives float32, and casts inside the model."
                )
            shape = tuple(int(axis["size"]) for axis in tensor["tensor_shape"].get("dim", ()))
            yield Signature(name, _TENSORFLOW_TYPES.get(tensor["dtype"].removeprefix("DT_")), shape)

    def _encode(self, payload: Payload) -> tuple[bytes, dict[str, str]]:
        rows: Any = payload
        if isinstance(payload, list):
            is_bare = self.input == ("data", None, ())  # TorchServe has no metadata, and takes bare base64
            rows = [text if is_bare else {"b64": text} for text in _as_text(payload)]
        return to_json({"instances": [{self.input.name: row} for row in rows] if self.input else rows}), _JSON


class MLflow(Endpoint):
    """This is the protocol of MLflow's scoring server."""

    def introduce(self, optional: bool) -> None:
        self.path = self.path or "/invocations"

    def _encode(self, payload: Payload) -> tuple[bytes, dict[str, str]]:
        rows = _as_text(payload) if isinstance(payload, list) else payload
        return to_json({"inputs": {self.input.name: rows} if self.input else rows}), _JSON


class TorchServe(Endpoint):
    """TorchServe takes one image a request, and replies with whatever the model's handler makes of it."""

    def introduce(self, optional: bool) -> None:
        self.inputs, self.max_batch = [Signature(self.options.input_name or "data", "text", ())], 1

    def _encode(self, payload: Payload) -> tuple[bytes, dict[str, str]]:
        if isinstance(payload, list):
            return payload[0], {"Content-Type": "image/png"}
        return to_json(payload[0]), _JSON

    def _decode(self, reply: httpx.Response) -> Columns:
        try:
            answer = json.loads(reply.content)
        except ValueError:
            answer = reply.text.strip()  # a handler's text comes with no quotes
            if "html" in reply.headers.get("Content-Type", ""):
                raise
        if isinstance(answer, list) and all(isinstance(entry, dict) and len(entry) == 1 for entry in answer):
            answer = {name: score for entry in answer for name, score in entry.items()}
        return _columns_of([answer], self.options.class_names)


_PATHS: dict[type[Endpoint], str] = {
    MLflow: r"/invocations$",
    V1: r":predict$|/v1/models/[^/]+",
    V2: r"/v2/models/[^/]+|/infer$",
    TorchServe: r"/predictions/[^/]+(/[^/]+)?$",
}


def open_endpoint(text: str, options: EndpointOptions) -> Endpoint:
    """Return the endpoint at a URL, in the protocol that the options name or else that its path shows."""
    is_sound = False
    with suppress(httpx.InvalidURL, UnicodeError):  # its message may quote a password
        url = httpx.URL(text.strip())
        is_sound = url.scheme in ("http", "https") and bool(url.host) and (url.port or 0) < 2**16
    if not is_sound:
        raise InputError("The model's URL cannot be read. Write it as http://HOST:PORT/v2/models/NAME.")
    for kind, pattern in _PATHS.items():
        is_shown = options.protocol == "auto" and re.search(pattern, path_of(url))
        if is_shown or options.protocol == kind.__name__.lower():
            return kind(url, options)
    raise InputError(
        f"{shown(url)} does not show its protocol. End it in /v2/models/NAME, /v1/models/NAME:predict, "
        "/predictions/NAME or /invocations, or give the full URL of the prediction route with --protocol."
    )


def _columns_of(predictions: Any, class_names: Sequence[str]) -> Columns:
    if isinstance(predictions, dict):
        columns = {name: column for name, column in predictions.items() if isinstance(column, list)}
        if len(columns) < 2 or not all(name in class_names or _NUMBERED.fullmatch(name) for name in columns):
            return {name: _array(column) for name, column in columns.items()}
        # A column for each class.
        predictions = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if not isinstance(predictions, list):
        raise TypeError("the predictions are not a list")
    rows = [_fields(row, class_names) for row in predictions]
    names = [name for name in next(filter(None, rows), {}) if all(name in row for row in rows if row)]
    return {name: _array([row.get(name, []) for row in rows]) for name in names}


def _fields(row: Any, class_names: Sequence[str]) -> dict[str, Any]:
    """One image's prediction, by field."""
    match row:
        case []:
            return {}
        case [dict(first), *_]:  # [{"label": "cat", "score": 0.9}, ...]
            return {name: [entry[name] for entry in row] for name in first}
        case [[str() | int(), float() | int()], *_]:  # [["cat", 0.9], ...]
            return {"labels": [label for label, _ in row], "scores": [float(score) for _, score in row]}
        case dict() if _is_score_table(row, class_names):  # {"cat": 0.9, ...}
            return {"labels": list(row), "scores": [float(score) for score in row.values()]}
        case dict():
            fields: dict[str, Any] = {}
            for name, value in row.items():
                inner = _fields(value, class_names)
                fields |= {name if key == _UNNAMED else f"{name}.{key}": part for key, part in inner.items()}
            return fields
    return {_UNNAMED: row}


def _is_score_table(row: dict[str, Any], class_names: Sequence[str]) -> bool:
    numeric = all(type(value) in (int, float) for value in row.values())
    return numeric and not any(_FIELD.fullmatch(name) and name not in class_names for name in row)


def _array(column: list[Any]) -> NDArray[Any]:
    if column and all(isinstance(row, list) for row in column) and (longest := max(column, key=len)):
        filler = str(NO_CLASS) if isinstance(longest[0], str) else NO_CLASS
        column = [row + [filler] * (len(longest) - len(row)) for row in column]
    return np.array(column)


def _as_outputs(columns: Columns, class_names: Sequence[str], endpoint: str) -> Outputs:
    """Turn a reply's columns into tensors, with class names as their numbers."""
    positions = {str(NO_CLASS): NO_CLASS} | {name: position for position, name in enumerate(class_names)}
    arrays, unknown = {}, {}
    for name, column in columns.items():
        if column.dtype.kind in "iuf":
            arrays[name] = column.astype(np.float32 if column.dtype.kind == "f" else np.int64)
        elif column.dtype.kind == "U":
            texts = column.ravel().tolist()
            numbered = {text: int(found[1]) for text in texts if (found := _NUMBERED.fullmatch(text))}
            numbers = list(map((numbered | positions).get, texts))
            if None in numbers:
                unknown[texts[numbers.index(None)]] = column.size
            else:
                arrays[name] = np.array(numbers, np.int64).reshape(column.shape)
    # Other text is harmless beside class numbers, or beside more scores than there are names.
    for text, size in unknown.items():
        if not any(array.dtype.kind == "i" or array.size > size for array in arrays.values()):
            fix = "List all its names in the order of the data's classes, with --endpoint-labels."
            raise InputError(f"{endpoint} answered with the class name {text[:60]!r}. {fix}")
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def to_json(document: object) -> bytes:
    """Write JSON with numpy's arrays. A float gets the fewest digits that read back as the same number."""
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)


def framed(elements: Iterable[bytes]) -> bytes:
    """Write a binary tensor of BYTES, in which each element follows its length."""
    return b"".join(len(element).to_bytes(4, "little") + element for element in elements)


def unframed(binary: memoryview) -> Iterator[bytes]:
    """Yield the elements of a binary tensor of BYTES. It raises ValueError if the last is cut short."""
    while binary:
        if (end := 4 + int.from_bytes(binary[:4], "little")) > len(binary):
            raise ValueError("an element of BYTES is cut short")
        yield bytes(binary[4:end])
        binary = binary[end:]


def _as_text(files: list[bytes]) -> list[str]:
    return [base64.b64encode(file).decode() for file in files]


def _unpacked(binary: bytes, dtype: str) -> NDArray[Any]:
    if dtype == "bfloat16":  # the upper half of a float32
        return (np.frombuffer(binary, "<u2").astype(np.uint32) << 16).view(np.float32)
    if dtype == "text":
        return np.array([text.decode(errors="replace") for text in unframed(memoryview(binary))])
    return np.frombuffer(binary, np.dtype(dtype).newbyteorder("<")).astype(dtype)
