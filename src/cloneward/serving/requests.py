"""From a request's bytes to its images, as pixels or as files. A refusal says what was expected."""

import base64
import binascii
import io
import math
import re
import struct
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, Literal

import numpy as np
import orjson
from multipart import MultipartError, MultipartParser, parse_options_header
from numpy.typing import NDArray

from cloneward_runtime.errors import RequestError
from cloneward_runtime.shape import ImageShape

Protocol = Literal["files", "v1", "v2"]
"""TorchServe's, that of `:predict`, and the Open Inference Protocol."""
Sent = NDArray[np.float32] | list[bytes]

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"

_ROUNDING = 1e-3  # how far outside 0..1 a pixel may lie
_ENVELOPE = 1000
"""Commas, brackets or quotes that a request may have besides those of its images."""
_SHORT_JSON = 2**15
"""Whatever so few bytes hold is parsed quickly."""
_LONGEST_NUMBER = 64
"""Bytes in JSON, with room for indentation."""
_FIELDS = ("data", "body")
"""Where TorchServe looks for an image."""
_OTHER_FIELDS = 16
_FROM_URL_SAFE = str.maketrans("-_", "+/", "\r\n")
_BASE64 = re.compile(rb"(data:[\w/+.-]*;base64,)?[\w+/-]{16}[\w+/\r\n-]*+={0,2}\s*")
_FORM_FIELD = re.compile(rb"(?:^|&)(?:data|body)=([^&]*)")


def check_body_size(size: int, limit: int) -> None:
    """Refuse a body of more than `limit` bytes."""
    if size > limit:
        raise RequestError(f"Expected a body of at most {limit:,} bytes. Send fewer images at once.", 413)


@dataclass(frozen=True)
class Parsed:
    """A request's images, and what it says about its reply."""

    images: Sent
    in_columns: bool = False
    id: str | None = None
    outputs: Mapping[str, bool] = field(default_factory=dict)
    """The outputs that a V2 request asks for, and whether it wants each in binary."""


@dataclass(frozen=True)
class Reader:
    """The parser of requests for one model, in each protocol."""

    shape: ImageShape
    outputs: Collection[str]
    max_batch: int
    max_body: int

    def parse(self, protocol: Protocol, body: bytes, headers: Mapping[str, str]) -> Parsed:
        body = self._decompressed(body, headers.get("content-encoding", "identity").lower())
        if protocol == "files":
            return Parsed(self._torchserve(body, headers.get("content-type", "")))
        return self._v1(body) if protocol == "v1" else self._v2(body, headers.get(JSON_LENGTH_HEADER))

    def _decompressed(self, body: bytes, encoding: str) -> bytes:
        if encoding == "identity":
            return body
        if encoding not in ("gzip", "deflate"):
            raise RequestError(
                f"Expected Content-Encoding gzip, deflate or none, not {_quoted(encoding)}.", 415
            )
        # The model's largest request as numbers, or image files, which hardly compress.
        limit = min(self.max_body, self.max_batch * self.shape.size * _LONGEST_NUMBER + 4 * len(body) + 2**20)
        try:
            plain = zlib.decompressobj(wbits=32 + zlib.MAX_WBITS).decompress(body, limit + 1)
        except zlib.error:
            raise RequestError(f"Expected a body in {encoding}, as Content-Encoding says.") from None
        check_body_size(len(plain), limit)
        return plain

    def _torchserve(self, body: bytes, content_type: str) -> Sent:
        """JSON, which no image file begins like, or a form, or else the file itself, whatever its type."""
        if re.match(rb"\s*[{\[]", body):
            match self._json(body, len(body)):
                case {"instances": rows} | rows:
                    return self._from_rows(rows)
        kind, options = parse_options_header(content_type)
        if kind == "multipart/form-data":
            return self._from_multipart(body, options.get("boundary", ""))
        if kind == "application/x-www-form-urlencoded" and body.isascii():  # curl says so of any body
            if fields := list(islice(_FORM_FIELD.finditer(body), self.max_batch + 1)):
                self._check_count(len(fields))
                return [_from_form(each[1]) for each in fields]
            if re.match(rb"\w+=[^=\s]", body):
                raise RequestError("Expected the form to have the image file in its field 'data'.")
        return [_file_or_base64(body)]

    def _from_multipart(self, body: bytes, boundary: str) -> list[bytes]:
        if boundary:
            self._check_count(body.count(f"--{boundary}".encode()) - _OTHER_FIELDS)
        limits: dict[str, Any] = dict.fromkeys(("spool_limit", "memory_limit", "part_limit"), len(body) + 1)
        try:  # Latin-1 reads any file's name
            parts = list(MultipartParser(io.BytesIO(body), boundary, charset="latin-1", **limits))
        except (MultipartError, ValueError, LookupError):
            raise RequestError("Expected a whole multipart form, as Content-Type says.") from None
        named = [part for part in parts if part.name in _FIELDS]
        if not (files := [part for part in parts if part.filename is not None] or named or parts):
            raise RequestError("Expected an image file in the form.")
        self._check_count(len(files))
        return [_file_or_base64(part.raw) for part in files]

    def _v1(self, body: bytes) -> Parsed:
        document = self._json(body, len(body))
        if not isinstance(document, dict) or ("instances" in document) == ("inputs" in document):
            raise RequestError(
                f"Expected a JSON object with either 'instances' or 'inputs': {self._expected}."
            )
        return Parsed(
            self._from_rows(document.get("instances", document.get("inputs"))), "inputs" in document
        )

    def _v2(self, body: bytes, json_length: str | None) -> Parsed:
        end = str(len(body)) if json_length is None else json_length
        if not (end.isdecimal() and len(end) < 20 and int(end) <= len(body)):
            raise RequestError(f"Expected {JSON_LENGTH_HEADER} from 0 to {len(body)}, not {_quoted(end)}.")
        binary = memoryview(body)[int(end) :]
        if binary and not int(end):  # the extension's raw form: pixels and nothing else
            shape = [max(1, len(binary) // (4 * self.shape.size)), *self.shape]
            return Parsed(self._from_binary(shape, binary), outputs=dict.fromkeys(self.outputs, True))
        document = self._json(body, int(end))
        match document.get("inputs") if isinstance(document, dict) else None:
            case [dict(tensor)]:
                images = self._from_tensor(tensor, binary)
                if not isinstance(document.get("id") or "", str):
                    raise RequestError(f"Expected 'id' to be a string, not {_quoted(document['id'])}.")
                offered = [*self.outputs, "label"] if isinstance(images, list) else list(self.outputs)
                return Parsed(images, id=document.get("id"), outputs=_wanted_outputs(document, offered))
        raise RequestError(f"Expected a JSON object whose 'inputs' list one tensor: {self._expected}.")

    def _json(self, body: bytes, end: int) -> Any:
        if end > _SHORT_JSON:
            self._check_structure(np.frombuffer(body, np.uint8, end))
        try:
            return orjson.loads(memoryview(body)[:end])
        except orjson.JSONDecodeError as error:
            raise RequestError(
                f"Expected valid JSON, with finite numbers and no NaN: {error.msg} at character {error.pos}."
            ) from None

    def _check_structure(self, text: NDArray[np.uint8]) -> None:
        """Counting is quick. Parsing millions of lists or strings would stop every other request."""
        # Several times quicker than bytes.count.
        commas, brackets, quotes, braces = (int(np.count_nonzero(text == sign)) for sign in b',["{')
        self._check_count(math.ceil((commas - _ENVELOPE) / self.shape.size))
        lists = (commas // self.shape.size + 1) * (1 + self.shape.channels * (1 + self.shape.height))
        others = 8 * self.max_batch + _ENVELOPE
        if brackets > lists + others or quotes + braces > others:
            raise RequestError(
                f"Expected valid JSON for {self._expected}, or for image files. This has too many lists, "
                "objects or strings where numbers belong."
            )

    def _from_rows(self, data: object) -> Sent:
        data = _image_in(data)
        rows = [data] if isinstance(data, str) else data
        if isinstance(rows, list) and rows and isinstance(rows[0], dict):
            rows = [_image_in(row) for row in rows]
        if isinstance(rows, list) and rows and isinstance(rows[0], str):
            self._check_count(len(rows))
            return [_from_base64(text) for text in rows]
        shape, values = _flatten(rows)
        return self._as_images(self._checked(shape), values)

    def _from_tensor(self, tensor: dict[str, Any], binary: memoryview) -> Sent:
        if (datatype := tensor.get("datatype")) not in ("FP32", "BYTES"):
            raise RequestError(f"Expected datatype FP32, or BYTES for image files, not {_quoted(datatype)}.")
        announced = _parameters(tensor).get("binary_data_size")
        if announced is None and not binary:
            if datatype == "BYTES":
                return self._from_texts(tensor.get("shape"), tensor.get("data"))
            return self._as_images(self._checked(tensor.get("shape")), _flatten(tensor.get("data"))[1])
        if announced != len(binary):
            raise RequestError(
                f"Expected binary_data_size to be the {len(binary)} bytes after the JSON, "
                f"not {_quoted(announced)}."
            )
        if datatype == "BYTES":
            return _length_prefixed(binary, self._file_count(tensor.get("shape")))
        return self._from_binary(tensor.get("shape"), binary)

    def _file_count(self, shape: object) -> int:
        match shape:
            case [count] | [count, 1] if type(count) is int and count > 0:
                self._check_count(count)
                return count
        raise RequestError(f"Expected BYTES of shape [N] with N from 1, not shape {_quoted(shape)}.")

    def _from_texts(self, shape: object, data: object) -> list[bytes]:
        # TorchServe's requests leave the number open.
        count = self._file_count([len(data)] if shape in (-1, [-1]) and isinstance(data, list) else shape)
        if not isinstance(data, list) or len(data) != count:
            raise RequestError(f"Expected 'data' to list {count} image files in base64.")
        return [_from_base64(row[0] if isinstance(row, list) and len(row) == 1 else row) for row in data]

    def _from_binary(self, shape: object, binary: memoryview) -> NDArray[np.float32]:
        count = self._checked(shape)
        if len(binary) != (needed := 4 * count * self.shape.size):
            raise RequestError(f"Expected {needed} bytes of FP32 for shape {shape}, not {len(binary)}.")
        return self._as_images(count, np.frombuffer(binary, "<f4"))

    def _checked(self, shape: object) -> int:
        """The number of images in a batch of this shape. TorchServe sends one, with no axis for it."""
        if shape == list(self.shape):
            return 1
        match shape:
            case [count, *image] if type(count) is int and count > 0 and image == list(self.shape):
                self._check_count(count)
                return count
        raise RequestError(f"Expected {self._expected} with N from 1, not shape {_quoted(shape)}.")

    def _as_images(self, count: int, values: NDArray[np.floating[Any]]) -> NDArray[np.float32]:
        if len(values) != (needed := count * self.shape.size):
            raise RequestError(f"Expected {needed} values for {count} of {self.shape}, not {len(values)}.")
        low, high = values.min(), values.max()
        # Audits and gates cover 0..1 only, so nothing outside is answered. NaN fails this test too.
        if not (low >= -_ROUNDING and high <= 1 + _ROUNDING):
            raise RequestError(f"Expected finite pixels in 0..1, not {low:.4g}..{high:.4g}.")
        images = values.astype(np.float32).reshape(count, *self.shape)
        return images.clip(0, 1) if low < 0 or high > 1 else images

    def _check_count(self, count: int) -> None:
        if count > self.max_batch:
            raise RequestError(f"Expected at most {self.max_batch} images at once.", 413)

    @property
    def _expected(self) -> str:
        return f"FP32 pixels in 0..1 of shape [N, {', '.join(map(str, self.shape))}]"


def _wanted_outputs(request: dict[str, Any], offered: list[str]) -> dict[str, bool]:
    binary = _parameters(request).get("binary_data_output", False)
    listed = request.get("outputs") or [{"name": name} for name in offered]
    if not isinstance(listed, list) or not all(
        isinstance(output, dict) and output.get("name") in offered for output in listed
    ):
        raise RequestError(f"Expected 'outputs' to list objects whose name is one of {offered}.")
    if any(_parameters(output).get("classification") for output in listed):
        raise RequestError("Expected no 'classification' parameter: that extension is not offered.")
    return {output["name"]: bool(_parameters(output).get("binary_data", binary)) for output in listed}


def _parameters(holder: dict[str, Any]) -> dict[str, Any]:
    found = holder.get("parameters") or {}
    if not isinstance(found, dict):
        raise RequestError("Expected 'parameters' to be an object.")
    return found


def _flatten(data: object) -> tuple[list[int], NDArray[np.float64]]:
    """The shape and the values of nested lists. `struct` is quicker than numpy, and refuses text and null."""
    if not isinstance(data, list):
        raise RequestError(f"Expected the pixels as a list of numbers, not {_quoted(data)}.")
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


def _image_in(value: object) -> object:
    """What an object holds under its only key, such as a name or b64, or else under TorchServe's."""
    while isinstance(value, dict):
        keys = list(value) if len(value) == 1 else [key for key in _FIELDS if key in value]
        if not keys:
            raise RequestError("Expected the image under an object's only key, or under its key 'data'.")
        value = value[keys[0]]
    return value


def _file_or_base64(content: bytes) -> bytes:
    return _from_base64(content.decode().strip()) if _BASE64.fullmatch(content) else content


def _from_form(value: bytes) -> bytes:
    """A plus stands for a space, except in base64, which callers often leave unescaped."""
    # Quoted-printable has the same escapes. urllib would make an object of each, a gigabyte for a photo.
    escaped = value.replace(b"=", b"=3D").replace(b"%", b"=")
    if _BASE64.fullmatch(text := binascii.a2b_qp(escaped)):
        return _file_or_base64(text)
    return binascii.a2b_qp(escaped.replace(b"+", b"=20"))


def _from_base64(text: object) -> bytes:
    """In either alphabet, with or without padding or the start of a data URL."""
    if not isinstance(text, str):
        raise RequestError(f"Expected an image file in base64, not {_quoted(text)}.")
    digits = text.rpartition(",")[2].translate(_FROM_URL_SAFE)
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except (binascii.Error, ValueError):
        raise RequestError("Expected an image file in base64, but the text is not base64.") from None


def _length_prefixed(binary: memoryview, count: int) -> list[bytes]:
    """The elements of a binary BYTES tensor."""
    files, start = [], 0
    for _ in range(count):
        end = start + 4 + int.from_bytes(binary[start : start + 4], "little")
        files.append(bytes(binary[start + 4 : end]))
        start = end
    if start != len(binary):
        raise RequestError(f"Expected {count} BYTES elements, each after its length in four bytes.")
    return files


def _quoted(value: object) -> str:
    """A caller's value, short enough to send back."""
    if isinstance(value, dict) or (isinstance(value, list) and not all(type(v) is int for v in value[:12])):
        return f"a {type(value).__name__}"
    return repr(value[:12] if isinstance(value, list) else value)[:80]
