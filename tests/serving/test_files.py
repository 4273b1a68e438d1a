import base64
import copy
import gzip
import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from urllib.parse import urlencode

import numpy as np
import pytest
import torch
from loopback import serving
from PIL import Image
from toy import SHAPE

import cloneward
from cloneward.data.load import open_images
from cloneward.data.resize import ResizeSpec, decode_images
from cloneward.serving import app
from cloneward_runtime.decode import decode_photo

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
    # torch scales the data, and Pillow a caller's file. A few pixels differ by one level.
    assert torch.tensor([reply[key] for key in KEYS]).allclose(as_audited(content)[0], atol=2e-4)
    assert list(reply.values()) == sorted(reply.values(), reverse=True)


def test_a_loaded_model_answers_paths_and_pillow_images_as_the_server_does(client, target, tmp_path):
    model, paths = copy.copy(target), [tmp_path / "turned.jpg", tmp_path / "b.png"]
    model.resizing = RESIZING
    for path, content in zip(paths, (turned(), PNG), strict=True):
        path.write_bytes(content)
    rows = client.post(FILES, files=[("data", path.read_bytes()) for path in paths]).json()
    served = torch.tensor([[row[key] for key in KEYS] for row in rows])
    with Image.open(paths[0]) as photo:
        assert model(paths).equal(served) and model([photo, str(paths[1])]).equal(served)
        assert model(photo).equal(model(paths[0])) and model(photo).shape == (1, 4)
    refused = {
        "Cannot read .*missing.jpg": tmp_path / "missing.jpg",
        "no pixels": Image.new("RGB", (0, 0)),
        "transparent background": Image.open(io.BytesIO(stroke(0, np.uint8([255] * 4))["content"])),
    }
    for message, source in refused.items():
        with pytest.raises(cloneward.InputError, match=message):
            model(source)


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


def test_torchserves_requests_give_the_same_answers(client, as_audited):
    text, expected = base64.b64encode(JPEG).decode(), client.post(FILES, content=JPEG).json()
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    for request in (
        {"json": {"data": text, "target": 0}},
        {"json": {"body": {"b64": text}}},
        {"json": {"instances": [{"data": text}]}},
        {"data": {"note": "x", "data": text}},
        {"content": f"data={text}", "headers": form},
        {"content": urlencode({"data": JPEG}), "headers": form},
        {"content": base64.encodebytes(JPEG), "headers": form},
        {"files": {"note": (None, "x"), "data": (None, text)}},
    ):
        assert client.post(FILES, **request).json() == expected, request
    for version in ("1", "1.0"):
        assert client.put(f"{FILES}/{version}", content=JPEG).json() == expected
    assert "only version is 1" in client.put(f"{FILES}/2.0", content=JPEG).json()["error"]
    label = next(iter(expected))
    assert client.post(PREDICT, json={"instances": [{"data": text, "target": 0}]}).json()["labels"] == [label]
    assert client.post(INFER, **as_bytes(shape=[-1], data=[text])).json()["outputs"][1]["data"] == [label]
    pixels = decode_images([Image.open(io.BytesIO(JPEG))], SHAPE, RESIZING)[0].div(255).tolist()
    reply = client.post(INFER, **as_bytes(datatype="FP32", shape=[*SHAPE], data=pixels)).json()
    assert torch.tensor(reply["outputs"][0]["data"]).equal(as_audited(JPEG)[0])
    assert (
        client.post(FILES, json=pixels).json() == client.post(FILES, json={"data": pixels}).json() == expected
    )


@pytest.mark.parametrize(("threshold", "label"), [(None, "normal"), (0.2, "defect"), (0.4, "normal")])
def test_labels_are_decided_at_the_models_threshold(threshold, label):
    scores = lambda images: torch.tensor([[0.7, 0.3]]).repeat(len(images), 1)  # noqa: E731
    model = cloneward.load(scores, input_shape="1x16x16", threshold=threshold)
    model.class_names = ("normal", "defect")
    with serving(model) as client:
        assert next(iter(client.post(FILES, content=JPEG).json())) == label
        assert client.post(PREDICT, json={"instances": [base64.b64encode(JPEG).decode()]}).json()[
            "labels"
        ] == [label]
        assert client.get("/v2/models/model").json()["parameters"].get("threshold") == threshold


def test_waiting_requests_hold_only_a_few_batches_of_pixels_and_no_more_of_an_image_than_its_crop(
    target, monkeypatch
):
    wide, held, release = copy.copy(target), [], threading.Event()
    wide.resizing = RESIZING
    wide.answer = lambda images, rng: release.wait(60) and target.answer(images)
    monkeypatch.setenv("CLONEWARD_OWNER_TOKEN", "mine")
    monkeypatch.setattr(app, "_FEW_VALUES", 0)
    monkeypatch.setattr(
        app, "decode_photo", lambda *given, **named: held.append(decode_photo(*given, **named)) or held[-1]
    )
    files = [("data", encoded("PNG", "L", (128, 1)))] * 4
    with serving(wide) as client, ThreadPoolExecutor(5) as pool:
        replies = [pool.submit(client.post, FILES, files=files) for _ in range(5)]
        while "in_flight 5.0" not in client.get("/metrics", headers={"Authorization": "Bearer mine"}).text:
            assert not wait(replies, 0.01).done
        wait(replies, 0.3)
        waiting = sum((pixels if pixels.base is None else pixels.base).nbytes for pixels in held)
        release.set()
        assert [reply.result().status_code for reply in replies] == [200] * 5
    assert waiting <= 4 * SHAPE.size


def stroke(background, ink):
    pixels = np.full((16, 16, *np.shape(ink)), background, np.asarray(ink).dtype)
    pixels[2:14, 6:10] = ink
    Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG")
    return {"content": stream.getvalue()}


def as_bytes(**changes):
    return {
        "json": {
            "inputs": [{"name": "images", "datatype": "BYTES", "shape": [1], "data": ["AAAA"]} | changes]
        }
    }


def cut_element():
    head = json.dumps(as_bytes(parameters={"binary_data_size": 4 + len(JPEG)})["json"]).encode()
    content = head + (len(JPEG) + 1).to_bytes(4, "little") + JPEG
    return {"content": content, "headers": {"Inference-Header-Content-Length": str(len(head))}}


def expanding(unit):
    return {
        "content": gzip.compress(b'{"inputs": [' + unit * (2**20 // len(unit))),
        "headers": {"Content-Encoding": "gzip"},
    }


BAD = {
    "empty": (FILES, {"content": b""}, 400, "not one of PNG, JPEG"),
    "transparent": (FILES, stroke(0, np.uint8([255, 255, 255, 255])), 400, "transparent background"),
    "12 bits in 16": (FILES, stroke(0, np.uint16(4095)), 400, "16-bit"),
    "0..255": (FILES, {"json": {"data": np.full(SHAPE, 255).tolist()}}, 400, "0..1, not 255"),
    "another field": (FILES, {"data": {"photo": "AAAA"}}, 400, "field 'data'"),
    "other keys": (PREDICT, {"json": {"instances": [{"photo": "AAAA", "id": 1}]}}, 400, "key 'data'"),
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
    "count": (INFER, as_bytes(shape=[2]), 400, "for 1 files, not [2]"),
    "shape": (INFER, as_bytes(shape=[1, 3]), 400, "[N]"),
    "cut element": (INFER, cut_element(), 400, "follow its length"),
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
        for number, (image, label) in enumerate(zip(images[:200].floats(), images.labels, strict=False)):
            (folder := tmp_path / "data" / split / str(int(label))).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[0].mul(4095).numpy().astype(np.uint16)).save(
                file := folder / f"{number}.png"
            )
    options = {"defense": "round", "max_accuracy_drop": 100, "input_shape": "1x16x16", "pixel_range": (0, 1)}
    cloneward.harden(target.network(), tmp_path / "data", tmp_path / "model.safetensors", **options)
    resizing = cloneward.load(tmp_path / "model.safetensors").resizing
    torch.testing.assert_close(decode_images([file], SHAPE, resizing)[0], image, atol=1e-3, rtol=0)
