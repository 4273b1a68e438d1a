import base64
import copy
import gzip
import io
import json

import numpy as np
import pytest
import torch
from loopback import serving
from PIL import Image
from toy import SHAPE

import cloneward
from cloneward.data.load import open_images
from cloneward.data.resize import ResizeSpec
from cloneward.serving.files import decode

FILES, INFER, PREDICT = "/predictions/model", "/v2/models/model/infer", "/v1/models/model:predict"
NAMES = ("top", "<bottom>", "côté", "côté")
KEYS = ["top", "<bottom>", "côté (2)", "côté (3)"]
RESIZING = ResizeSpec(SHAPE, resize=20, crop=16, interpolation="bicubic")


def encoded(kind="JPEG", mode="RGB", size=(61, 43), **options):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 5, 4), np.uint8)
    Image.fromarray(pixels).resize(size).convert(mode).save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(exif=exif)


JPEG, PNG = encoded(), encoded("PNG", "RGBA")


@pytest.fixture(scope="module")
def client(target):
    named = copy.copy(target)
    named.class_names, named.resizing = NAMES, RESIZING
    with serving(named, max_batch=4, max_megapixels=1) as client:
        yield client


@pytest.fixture
def as_audited(target, tmp_path):
    def answers(*files):
        for number, content in enumerate(files):
            (tmp_path / f"{number}.jpg").write_bytes(content)
        return target(open_images(tmp_path, RESIZING).floats())

    return answers


@pytest.mark.parametrize(
    "content",
    [JPEG, PNG, turned(), encoded(mode="CMYK"), encoded("WEBP"), encoded("GIF", "P", (9, 9))],
    ids=range(6),
)
def test_a_file_is_answered_as_the_audit_would_with_the_likeliest_name_first(client, as_audited, content):
    reply = client.post(
        FILES, content=content, headers={"Content-Type": "application/x-www-form-urlencoded"}
    ).json()
    assert torch.tensor([reply[key] for key in KEYS]).equal(as_audited(content)[0])
    assert list(reply.values()) == sorted(reply.values(), reverse=True)


def test_every_other_form_gives_the_same_answers(client, as_audited):
    expected, texts = as_audited(JPEG, PNG), [base64.b64encode(content).decode() for content in (JPEG, PNG)]
    labels = [KEYS[label] for label in expected.argmax(1)]
    form = client.post(FILES, files=[("data", ("a.jpg", JPEG)), ("data", ("b.png", PNG))], data={"note": "x"})
    assert torch.tensor([[row[key] for key in KEYS] for row in form.json()]).equal(expected)
    assert client.post(FILES, files={"file": JPEG}).json() == client.put(FILES, content=JPEG).json()

    url_safe = [base64.urlsafe_b64encode(content).decode().rstrip("=") for content in (JPEG, PNG)]
    for instances in (
        [{"b64": text} for text in texts],
        [{"image": {"b64": text}} for text in texts],
        url_safe,
    ):
        reply = client.post(PREDICT, json={"instances": instances}).json()
        assert torch.tensor(reply["predictions"]).equal(expected) and reply["labels"] == labels

    tensor = {"name": "images", "datatype": "BYTES", "shape": [2]}
    binary = b"".join(len(content).to_bytes(4, "little") + content for content in (JPEG, PNG))
    head = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": len(binary)}}]}).encode()
    for request in (
        {"json": {"inputs": [tensor | {"data": texts}]}},
        {"content": head + binary, "headers": {"Inference-Header-Content-Length": str(len(head))}},
    ):
        probabilities, label = client.post(INFER, **request).json()["outputs"]
        assert torch.tensor(probabilities["data"]).equal(expected.flatten()) and label["data"] == labels


def as_bytes(**changes):
    return {
        "json": {
            "inputs": [{"name": "images", "datatype": "BYTES", "shape": [1], "data": ["AAAA"]} | changes]
        }
    }


def expanding(unit):
    return {
        "content": gzip.compress(b'{"inputs": [' + unit * (2**20 // len(unit))),
        "headers": {"Content-Encoding": "gzip"},
    }


BAD = {
    "empty": (FILES, {"content": b""}, 400, "such as a JPEG"),
    "cut short": (FILES, {"content": JPEG[:-200]}, 400, "truncated"),
    "many pixels": (FILES, {"content": encoded("PNG", "1", (1001, 1000))}, 413, "1 megapixels"),
    "many files": (FILES, {"files": [("data", JPEG)] * 5}, 413, "4 images"),
    "very many files": (FILES, {"files": [("data", b"")] * 50}, 413, "4 images"),
    "one bad file": (FILES, {"files": [("data", JPEG), ("data", b"text")]}, 400, "File 2"),
    "no boundary": (
        FILES,
        {"content": JPEG, "headers": {"Content-Type": "multipart/form-data"}},
        400,
        "multipart",
    ),
    "not base64": (PREDICT, {"json": {"instances": [{"b64": "é!"}]}}, 400, "base64"),
    "count": (INFER, as_bytes(shape=[2]), 400, "2 image files"),
    "shape": (INFER, as_bytes(shape=[1, 3]), 400, "[N]"),
    "many values": (INFER, expanding(b"[],"), 413, "4 images"),
    "many lists": (INFER, expanding(b"["), 400, "too many lists"),
    "expands too far": (INFER, {**expanding(b" "), "content": gzip.compress(bytes(2**22))}, 413, "bytes"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_file_is_told_what_was_expected(client, case):
    path, request, status, expected = BAD[case]
    reply = client.post(path, **request)
    assert (reply.status_code, expected in reply.json()["error"]) == (status, True), reply.text


def test_a_saved_model_reads_twelve_bit_files_as_its_data_was_read(target, dataset, tmp_path):
    for split, images in dataset.splits.items():
        for number, (image, label) in enumerate(zip(images[:40].floats(), images.labels, strict=False)):
            (folder := tmp_path / "data" / split / str(int(label))).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[0].mul(4095).numpy().astype(np.uint16)).save(
                file := folder / f"{number}.png"
            )
    options = {"defense": "round", "max_accuracy_drop": 100, "input_shape": "1x16x16"}
    cloneward.harden(target.network(), tmp_path / "data", tmp_path / "model.safetensors", **options)
    resizing = cloneward.load(tmp_path / "model.safetensors").resizing
    torch.testing.assert_close(decode(file.read_bytes(), "It", resizing, 1)[0], image, atol=1e-3, rtol=0)
