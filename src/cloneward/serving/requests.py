"""From a request's bytes to a batch of images. Every refusal says what was expected."""

import struct
import zlib
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from cloneward.shape import ImageShape

INPUT_NAME = "images"
JSON_LENGTH_HEADER = "Inference-Header-Content-Length"

_ROUNDING = 1e-3  # how far outside 0..1 a pixel may lie


class RequestError(Exception):
    """A request that gets an error status."""

    def __init__(self, message: str, status: int = 400, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers


def quoted(value: object) -> str:
    """A caller's value, short enough to send back."""
    if isinstance(value, dict) or (isinstance(value, list) and not all(type(v) is int for v in value[:12])):
        return f"a {type(value).__name__}"
    return repr(value[:12] if isinstance(value, list) else value)[:80]


def too_large(limit: int) -> RequestError:
    return RequestError(f"Expected a body of at most {limit:,} bytes. Send fewer images at once.", 413)


def decompress(body: bytes, encoding: str, limit: int) -> bytes:
    if encoding == "identity":
        return body
    if encoding not in ("gzip", "deflate"):
        raise RequestError(f"Expected Content-Encoding gzip, deflate or none, not {quoted(encoding)}.", 415)
    try:
        plain = zlib.decompressobj(wbits=32 + zlib.MAX_WBITS).decompress(body, limit + 1)
    except zlib.error:
        raise RequestError(f"Expected a body in {encoding}, as Content-Encoding says.") from None
    if len(plain) > limit:
        raise too_large(limit)
    return plain


def parse_object(text: bytes | memoryview) -> dict[str, Any]:
    try:
        document = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise RequestError(
            f"Expected valid JSON, with finite numbers and no NaN: {error.msg} at character {error.pos}."
        ) from None
    if not isinstance(document, dict):
        raise RequestError("Expected a JSON object.")
    return document


def parameters(holder: dict[str, Any]) -> dict[str, Any]:
    found = holder.get("parameters") or {}
    if not isinstance(found, dict):
        raise RequestError("Expected 'parameters' to be an object.")
    return found


def flatten(data: object) -> tuple[list[int], NDArray[np.float64]]:
    """The shape and the values of nested lists. `struct` is quicker than numpy, and refuses text and null."""
    if not isinstance(data, list):
        raise RequestError(f"Expected the pixels as a list of numbers, not {quoted(data)}.")
    shape = [len(data)]
    while data and isinstance(data[0], list):
        shape.append(len(data[0]))
        if set(map(type, data)) != {list} or set(map(len, data)) != {shape[-1]}:
            raise RequestError("Expected nested lists of equal length.")
        data = list(chain.from_iterable(data))
    try:
        return shape, np.frombuffer(struct.Struct(f"{len(data)}d").pack(*data), np.float64)
    except struct.error:
        raise RequestError("Expected every pixel to be a number.") from None


@dataclass(frozen=True)
class Reader:
    """Reads requests for one model."""

    shape: ImageShape
    max_batch: int

    def v2(self, body: bytes, json_length: str | None) -> tuple[dict[str, Any], NDArray[np.float32]]:
        """The JSON part of an Open Inference request, and its images."""
        split = len(body) if json_length is None else self._json_length(json_length, len(body))
        text, binary = memoryview(body)[:split], memoryview(body)[split:]
        if binary and not text:  # the extension's raw form: pixels and nothing else
            count = max(1, len(binary) // (4 * self.shape.size))
            return {"parameters": {"binary_data_output": True}}, self._from_binary(
                [count, *self.shape], binary
            )
        document = parse_object(text)
        match document.pop("inputs", None):  # as Python floats, pixels are too large to keep while waiting
            case [dict(tensor)]:
                return document, self._from_tensor(tensor, binary)
        raise RequestError(f"Expected 'inputs' to list one tensor: {self._expected}.")

    def v1(self, body: bytes) -> tuple[bool, NDArray[np.float32]]:
        """Whether a `:predict` request is in columns rather than rows, and its images."""
        document = parse_object(body)
        if ("instances" in document) == ("inputs" in document):
            raise RequestError(f"Expected either 'instances' or 'inputs': {self._expected}.")
        data = document.get("instances", document.get("inputs"))
        if isinstance(data, list) and data and isinstance(data[0], dict):
            data = [self._only_value(row) for row in data]
        shape, values = flatten(self._only_value(data))
        return "inputs" in document, self._as_images(self._checked(shape), values)

    @property
    def _expected(self) -> str:
        return f"FP32 pixels in 0..1 of shape [N, {', '.join(map(str, self.shape))}]"

    def _json_length(self, header: str, size: int) -> int:
        if not (header.isdecimal() and len(header) < 20 and int(header) <= size):
            raise RequestError(f"Expected {JSON_LENGTH_HEADER} from 0 to {size}, not {quoted(header)}.")
        return int(header)

    def _only_value(self, named: object) -> object:
        return next(iter(named.values())) if isinstance(named, dict) and len(named) == 1 else named

    def _from_tensor(self, tensor: dict[str, Any], binary: memoryview) -> NDArray[np.float32]:
        if tensor.get("datatype") != "FP32":
            raise RequestError(f"Expected datatype FP32, not {quoted(tensor.get('datatype'))}.")
        announced = parameters(tensor).get("binary_data_size")
        if announced is None and not binary:
            return self._as_images(self._checked(tensor.get("shape")), flatten(tensor.get("data"))[1])
        if announced != len(binary):
            raise RequestError(
                f"Expected binary_data_size to be the {len(binary)} bytes after the JSON, "
                f"not {quoted(announced)}."
            )
        return self._from_binary(tensor.get("shape"), binary)

    def _from_binary(self, shape: object, binary: memoryview) -> NDArray[np.float32]:
        count = self._checked(shape)
        if len(binary) != (needed := 4 * count * self.shape.size):
            raise RequestError(f"Expected {needed} bytes of FP32 for shape {shape}, not {len(binary)}.")
        return self._as_images(count, np.frombuffer(binary, "<f4"))

    def _checked(self, shape: object) -> int:
        """The number of images in a batch of this shape."""
        match shape:
            case [count, *image] if type(count) is int and count > 0 and image == list(self.shape):
                if count > self.max_batch:
                    raise RequestError(f"Expected at most {self.max_batch} images at once, not {count}.", 413)
                return count
        raise RequestError(f"Expected {self._expected} with N from 1, not shape {quoted(shape)}.")

    def _as_images(self, count: int, values: NDArray[np.floating[Any]]) -> NDArray[np.float32]:
        if len(values) != (needed := count * self.shape.size):
            raise RequestError(f"Expected {needed} values for {count} of {self.shape}, not {len(values)}.")
        low, high = values.min(), values.max()
        # Audits and gates cover 0..1 only, so nothing outside is answered. NaN fails this test too.
        if not (low >= -_ROUNDING and high <= 1 + _ROUNDING):
            raise RequestError(f"Expected finite pixels in 0..1, not {low:.4g}..{high:.4g}.")
        images = values.astype(np.float32).reshape(count, *self.shape)
        return images.clip(0, 1) if low < 0 or high > 1 else images
