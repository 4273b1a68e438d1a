"""Each protocol's requests and replies. A refusal says what was expected."""

import asyncio
import base64
import binascii
import io
import math
import re
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice
from typing import Any, Literal

import numpy as np
from fastapi import Request, Response
from multipart import MultipartParser, parse_options_header
from numpy.typing import NDArray
from orjson import JSONDecodeError, loads

from cloneward.options.serving import ServeOptions
from cloneward.targets.endpoint.protocols import JSON_LENGTH, framed, to_json, unframed
from cloneward_runtime.engine import Answered
from cloneward_runtime.errors import RequestError
from cloneward_runtime.exported import Manifest

Protocol = Literal["files", "v1", "v2"]
"""TorchServe's, that of `:predict`, and the Open Inference Protocol."""
Sent = NDArray[np.float32] | list[bytes]
"""A request's images, as pixels or as files."""
Reply = Callable[[Answered], Response]
Take = Callable[[int], None]

VERSION = "1"
SILENT_SECONDS = 10
_DATATYPES = {"probabilities": "FP32", "abstained": "BOOL", "label": "BYTES"}
_ROUNDING = 1e-3  # how far outside 0..1 a pixel may lie
_ENVELOPE = 1000  # commas, brackets or quotes that a request may have besides those of its images
_SHORT_JSON = 2**15  # whatever so few bytes hold is parsed quickly
_LONGEST_NUMBER = 64  # bytes in JSON, with room for indentation
_FIELDS, _OTHER_FIELDS = ("data", "body"), 16  # where TorchServe looks for an image
_FROM_URL_SAFE = str.maketrans("-_", "+/", "\r\n")
_BASE64 = re.compile(rb"(data:[\w/+.-]*;base64,)?[\w+/-]{16}[\w+/\r\n-]*+={0,2}\s*")
_FORM_FIELD = re.compile(rb"(?:^|&)(?:data|body)=([^&]*)")


class Protocols:
    """It reads one model's requests, writes their replies, and holds the metadata that describes both."""

    def __init__(self, manifest: Manifest, options: ServeOptions) -> None:
        self._manifest, self._shape, self._name = manifest, manifest.shape, options.name
        threshold = manifest.threshold
        self._max_batch, self.max_body = options.max_batch, int(options.max_body_mb * 2**20)
        self._expected = f"FP32 pixels in 0..1 of shape [N, {', '.join(map(str, self._shape))}]"
        self._outputs = {"probabilities": [-1, len(manifest.class_names)]}
        """The shape of each output that every request gets. One with image files also gets `label`."""
        # Only a guard that abstains may show its verdict: to a thief it marks the answers to drop.
        if manifest.abstains:
            self._outputs["abstained"] = [-1]
        stated = {"max_batch": self._max_batch, "max_body_bytes": self.max_body, "threshold": threshold}
        self.metadata = {
            "name": options.name,
            "versions": [VERSION],
            "platform": "cloneward",
            "inputs": [{"name": "images", "datatype": "FP32", "shape": [-1, *manifest.shape]}],
            "outputs": [_tensor(name, shape) for name, shape in self._outputs.items()],
            "parameters": {name: value for name, value in stated.items() if value is not None},
            "class_names": manifest.class_names,
        }

    def parse(self, protocol: Protocol, body: bytes, headers: Mapping[str, str]) -> tuple[Sent, Reply]:
        """Find a request's images, and the function that will write its reply."""
        if (encoding := headers.get("content-encoding", "identity").lower()) != "identity":
            body = self._decompressed(body, encoding)
        if protocol == "files":
            return self._torchserve(body, headers.get("content-type", "")), self._torchserve_reply
        json_length = headers.get(JSON_LENGTH, str(len(body)))
        return self._v1(body) if protocol == "v1" else self._v2(body, json_length)

    def _decompressed(self, body: bytes, coding: str) -> bytes:
        if coding not in ("gzip", "deflate"):
            raise RequestError(f"Expected a body in gzip, deflate or neither, not {_quoted(coding)}.", 415)
        # The model's largest request as numbers, or image files, which hardly compress.
        largest = self._max_batch * self._shape.size * _LONGEST_NUMBER + 4 * len(body) + 2**20
        limit = min(self.max_body, largest)
        with _expecting(f"a body in {coding}, as Content-Encoding says"):
            plain = zlib.decompressobj(wbits=32 + zlib.MAX_WBITS).decompress(body, limit + 1)
        _check_size(len(plain), limit)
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
            if fields := self._batch(_FORM_FIELD.finditer(body)):
                return [_from_form(each[1]) for each in fields]
            if re.match(rb"\w+=[^=\s]", body):
                raise RequestError("Expected the form to have the image file in its field 'data'.")
        return [_file_or_base64(body)]

    def _from_multipart(self, body: bytes, boundary: str) -> list[bytes]:
        if boundary:
            self._check_count(body.count(f"--{boundary}".encode()) - _OTHER_FIELDS)
        limits: dict[str, Any] = dict.fromkeys(("spool_limit", "memory_limit", "part_limit"), len(body) + 1)
        with _expecting("a whole multipart form, as Content-Type says"):  # Latin-1 reads any file's name
            parts = list(MultipartParser(io.BytesIO(body), boundary, charset="latin-1", **limits))
        named = [part for part in parts if part.name in _FIELDS]
        if not (files := [part for part in parts if part.filename is not None] or named or parts):
            raise RequestError("Expected an image file in the form.")
        return [_file_or_base64(part.raw) for part in self._batch(files)]

    def _torchserve_reply(self, answered: Answered) -> Response:
        rows = self._manifest.by_name(answered.probabilities)
        return json_reply(rows[0] if len(rows) == 1 else rows)

    def _v1(self, body: bytes) -> tuple[Sent, Reply]:
        document = self._json(body, len(body))
        if not isinstance(document, dict) or ("instances" in document) == ("inputs" in document):
            raise RequestError(f"Expected an object with either 'instances' or 'inputs': {self._expected}.")
        sent = self._from_rows(document.get("instances", document.get("inputs")))
        return sent, partial(self._v1_reply, "inputs" in document, isinstance(sent, list))

    def _v1_reply(self, in_columns: bool, has_labels: bool, answered: Answered) -> Response:
        """Columns get `outputs` from TensorFlow Serving, and `predictions` from KServe, as rows do."""
        rows: Any = answered.probabilities
        columns = rows
        if self._manifest.abstains:
            columns = {"probabilities": rows, "abstained": answered.withheld}
            rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        document = {"predictions": rows, "outputs": columns} if in_columns else {"predictions": rows}
        return json_reply(document | {"labels": self._labels(answered)} if has_labels else document)

    def _v2(self, body: bytes, end: str) -> tuple[Sent, Reply]:
        if not (end.isdecimal() and len(end) < 20 and int(end) <= len(body)):
            raise RequestError(f"Expected {JSON_LENGTH} from 0 to {len(body)}, not {_quoted(end)}.")
        binary = memoryview(body)[int(end) :]
        if binary and not int(end):  # the extension's raw form: pixels and nothing else
            pixels = self._pixels([max(1, len(binary) // (4 * self._shape.size)), *self._shape], binary)
            return pixels, partial(self._v2_reply, dict.fromkeys(self._outputs, True), None)
        match document := self._json(body, int(end)):
            case {"inputs": [dict(tensor)]}:
                sent = self._from_tensor(tensor, binary)
            case _:
                raise RequestError(f"Expected an object whose 'inputs' list one tensor: {self._expected}.")
        if not isinstance(document.get("id") or "", str):
            raise RequestError(f"Expected 'id' to be a string, not {_quoted(document['id'])}.")
        offered = [*self._outputs, "label"] if isinstance(sent, list) else list(self._outputs)
        wanted, in_binary = {}, _parameters(document).get("binary_data_output")
        listed = document.get("outputs") or [{"name": name} for name in offered]
        for output in listed if isinstance(listed, list) else [None]:
            if not isinstance(output, dict) or output.get("name") not in offered:
                raise RequestError(f"Expected 'outputs' to list objects whose name is one of {offered}.")
            if _parameters(output).get("classification"):
                raise RequestError("Expected no 'classification' parameter: that extension is not offered.")
            wanted[output["name"]] = bool(_parameters(output).get("binary_data", in_binary))
        return sent, partial(self._v2_reply, wanted, document.get("id"))

    def _from_tensor(self, tensor: dict[str, Any], binary: memoryview) -> Sent:
        datatype, shape, data = map(tensor.get, ("datatype", "shape", "data"))
        if datatype not in ("FP32", "BYTES"):
            raise RequestError(f"Expected datatype FP32, or BYTES for image files, not {_quoted(datatype)}.")
        if (_parameters(tensor).get("binary_data_size") or 0) != len(binary):
            raise RequestError(f"Expected binary_data_size to be the {len(binary)} bytes after the JSON.")
        if datatype == "FP32":
            return self._pixels(shape, binary or _packed(_flattened(data)[1]))
        with _expecting("each element of BYTES to follow its length in four bytes"):
            files = self._batch(unframed(binary) if binary else map(_from_base64, _flattened(data)[1]))
        if not files or shape not in ([len(files)], [len(files), 1], [-1], -1):  # TorchServe's leave N open
            raise RequestError(f"Expected BYTES of shape [N] for {len(files)} files, not {_quoted(shape)}.")
        return files

    def _v2_reply(self, wanted: dict[str, bool], request_id: str | None, answered: Answered) -> Response:
        """`wanted` says of each output whether it goes in binary."""
        tensors, attachments = [], []
        for name, in_binary in wanted.items():
            if name == "label":
                data: Any = self._labels(answered)
                shape, binary = [len(data)], framed(map(str.encode, data))
            else:
                values = answered.withheld if name == "abstained" else answered.probabilities.astype("<f4")
                data, shape, binary = values.ravel(), list(values.shape), values.tobytes()
            content = {"parameters": {"binary_data_size": len(binary)}} if in_binary else {"data": data}
            tensors.append(_tensor(name, shape) | content)
            attachments += [binary] if in_binary else []
        document = {"model_name": self._name, "model_version": VERSION, "outputs": tensors}
        reply = json_reply(document if request_id is None else {**document, "id": request_id})
        if not attachments:
            return reply
        headers = {JSON_LENGTH: str(len(reply.body))}
        return Response(b"".join([reply.body, *attachments]), 200, headers, "application/octet-stream")

    def _labels(self, answered: Answered) -> list[str]:
        manifest = self._manifest
        rows = zip(manifest.decided(answered.probabilities), answered.withheld, strict=True)
        return ["" if manifest.abstains and withheld else manifest.class_names[at] for at, withheld in rows]

    def _json(self, body: bytes, end: int) -> Any:
        """Counting is quick. Parsing millions of lists or strings would stop every other request."""
        if end > _SHORT_JSON:
            text, shape = np.frombuffer(body, np.uint8, end), self._shape  # much quicker than bytes.count
            commas, brackets, quotes, braces = (int(np.count_nonzero(text == sign)) for sign in b',["{')
            self._check_count(math.ceil((commas - _ENVELOPE) / shape.size))
            lists = (commas // shape.size + 1) * (1 + shape.channels * (1 + shape.height))
            others = 8 * self._max_batch + _ENVELOPE
            if brackets > lists + others or quotes + braces > others:
                fault = "This has too many lists, objects or strings where numbers belong."
                raise RequestError(f"Expected valid JSON for {self._expected}, or for image files. {fault}")
        try:
            return loads(memoryview(body)[:end])
        except JSONDecodeError as error:
            fault = f"{error.msg} at character {error.pos}"
            raise RequestError(f"Expected valid JSON, with finite numbers and no NaN: {fault}.") from None

    def _from_rows(self, rows: object) -> Sent:
        rows = _image_in(rows)
        if isinstance(rows, list) and rows and isinstance(rows[0], dict):
            rows = [_image_in(row) for row in rows]
        shape, values = _flattened([rows] if isinstance(rows, str) else rows)
        if len(shape) == 1 and values and isinstance(values[0], str):
            return [_from_base64(text) for text in self._batch(values)]
        return self._pixels(shape, _packed(values))

    def _pixels(self, shape: object, fp32: bytes | memoryview) -> NDArray[np.float32]:
        one = list(self._shape)
        match [1, *one] if shape == one else shape:  # TorchServe sends one image, with no axis for the batch
            case [count, *image] if type(count) is int and count > 0 and image == one:
                self._check_count(count)
            case _:
                raise RequestError(f"Expected {self._expected} with N from 1, not shape {_quoted(shape)}.")
        if len(fp32) != 4 * (needed := count * self._shape.size):
            raise RequestError(f"Expected {needed} values, or {4 * needed} bytes, not {len(fp32) / 4:.12g}.")
        images = np.frombuffer(fp32, "<f4").astype(np.float32).reshape(count, *one)
        low, high = images.min(), images.max()
        # Audits and gates cover 0..1 only, so nothing outside is answered. NaN fails this test too.
        if not (low >= -_ROUNDING and high <= 1 + _ROUNDING):
            raise RequestError(f"Expected finite pixels in 0..1, not {low:.4g}..{high:.4g}.")
        return images.clip(0, 1) if low < 0 or high > 1 else images

    def _batch(self, images: Iterable[Any]) -> list[Any]:
        taken = list(islice(images, self._max_batch + 1))
        self._check_count(len(taken))
        return taken

    def _check_count(self, count: int) -> None:
        if count > self._max_batch:
            raise RequestError(f"Expected at most {self._max_batch} images at once.", 413)


async def read_body(request: Request, limit: int, seconds: float, take: Take = lambda size: None) -> bytes:
    """Read a body within limits of size and time. Each part is first taken from any share of memory."""
    _check_size(int(request.headers.get("content-length", 0)), limit)
    body, now = bytearray(), asyncio.get_running_loop().time
    end = now() + seconds
    with suppress(TimeoutError):
        async with asyncio.timeout(min(SILENT_SECONDS, seconds)) as patience:
            while (message := await request.receive())["type"] == "http.request":
                chunk = message.get("body", b"")
                _check_size(len(body) + len(chunk), limit)
                take(len(chunk))
                body += chunk
                if not message.get("more_body"):
                    return bytes(body)
                patience.reschedule(min(now() + SILENT_SECONDS, end))
    late = f"Expected the whole body within {seconds} seconds, with no pause of {SILENT_SECONDS}."
    raise RequestError(late, 408, {"Connection": "close"})


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise RequestError(f"Expected a body of at most {limit:,} bytes. Send fewer images at once.", 413)


def json_reply(document: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Reply with JSON, which may hold numpy arrays."""
    return Response(to_json(document), status, headers, "application/json")


@contextmanager
def _expecting(what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, OverflowError, struct.error, zlib.error):
        raise RequestError(f"Expected {what}.") from None


def _tensor(name: str, shape: list[int]) -> dict[str, Any]:
    return {"name": name, "datatype": _DATATYPES[name], "shape": shape}


def _parameters(holder: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(found := holder.get("parameters") or {}, dict):
        raise RequestError("Expected 'parameters' to be an object.")
    return found


def _flattened(data: object) -> tuple[list[int], list[Any]]:
    """The shape and the values of nested lists."""
    if not isinstance(data, list):
        raise RequestError(f"Expected a list of numbers, or of image files in base64, not {_quoted(data)}.")
    shape = [len(data)]
    while data and isinstance(data[0], list):
        shape.append(len(data[0]))
        if set(map(type, data)) != {list} or set(map(len, data)) != {shape[-1]}:
            raise RequestError("Expected nested lists of equal length.")
        data = list(chain.from_iterable(data))
    return shape, data


def _packed(numbers: list[Any]) -> bytes:
    """`struct` is quicker than numpy, and refuses text and null."""
    with _expecting("every pixel to be a finite number"):
        return struct.Struct(f"<{len(numbers)}f").pack(*numbers)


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
    with _expecting("an image file in base64, but the text is not base64"):
        return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)


def _quoted(value: object) -> str:
    """A caller's value, short enough to send back."""
    if isinstance(value, dict) or (isinstance(value, list) and not all(type(v) is int for v in value[:12])):
        return f"a {type(value).__name__}"
    return repr(value[:12] if isinstance(value, list) else value)[:80]
