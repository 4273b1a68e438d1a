import gzip
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from loopback import serving
from prometheus_client.parser import text_string_to_metric_families

from cloneward.defenses import DEFENSES, Guard
from cloneward.defenses.hardened import Hardened
from cloneward.randomness import generator
from cloneward.targets.base import Target

INFER = "/v2/models/model/infer"
PREDICT = "/v1/models/model:predict"
JSON_LENGTH = "Inference-Header-Content-Length"
IMAGES = torch.rand(3, 1, 16, 16, generator=generator(0))
PIXELS = IMAGES.flatten().tolist()
OWNER = {"Authorization": "Bearer mine"}


@pytest.fixture(autouse=True)
def owners_token(monkeypatch):
    monkeypatch.setenv("CLONEWARD_OWNER_TOKEN", "mine")


def v2(images=IMAGES, **changes):
    tensor = {"name": "images", "datatype": "FP32", "shape": [*images.shape], "data": images.tolist()}
    return {"inputs": [tensor | changes]}


def binary(pixels, announced=None, **extra):
    size = {"binary_data_size": announced or len(pixels)}
    tensor = {"name": "images", "datatype": "FP32", "shape": [3, 1, 16, 16], "parameters": size}
    head = json.dumps({"inputs": [tensor], **extra}).encode()
    return {"content": head + pixels, "headers": {JSON_LENGTH: str(len(head))}}


def probabilities(reply):
    output = reply.json()["outputs"][0]
    return torch.tensor(output["data"]).view(output["shape"])


def metric(client, name):
    families = text_string_to_metric_families(client.get("/metrics", headers=OWNER).raise_for_status().text)
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


@pytest.fixture(scope="module")
def client(target):
    with serving(target, max_batch=8, max_body_mb=0.25) as client:
        yield client


def test_health_and_metadata(client):
    for path in ("/v2/health/live", "/v2/health/ready", "/v2/models/model/versions/1/ready"):
        assert client.get(path).status_code == 200
    assert "binary_tensor_data" in client.get("/v2").json()["extensions"]
    assert client.get("/v1/models").json() == {"models": ["model"]}
    metadata = client.get("/v2/models/model").json()
    assert metadata["inputs"] == [{"name": "images", "datatype": "FP32", "shape": [-1, 1, 16, 16]}]
    assert metadata["outputs"] == [{"name": "probabilities", "datatype": "FP32", "shape": [-1, 4]}]
    assert "/v2/models/model/infer" in client.get("/v2/models/other").json()["error"]


@pytest.mark.parametrize("data", [PIXELS, IMAGES.tolist()], ids=["flat", "nested"])
def test_json_answers_are_the_targets_to_the_bit(client, target, data):
    reply = client.post(INFER, json=v2(data=data) | {"id": "é<7>"})
    assert reply.json()["id"] == "é<7>"
    assert torch.equal(probabilities(reply), target(IMAGES))


def test_binary_tensors_go_both_ways(client, target):
    pixels, expected = IMAGES.numpy().tobytes(), target(IMAGES).numpy().tobytes()
    asking = binary(pixels, parameters={"binary_data_output": True})
    for request in (asking, {"content": pixels, "headers": {JSON_LENGTH: "0"}}):
        reply = client.post(INFER, **request)
        assert reply.content[int(reply.headers[JSON_LENGTH]) :] == expected
    overriding = [{"name": "probabilities", "parameters": {"binary_data": False}}]
    reply = client.post(INFER, **binary(pixels, parameters={"binary_data_output": True}, outputs=overriding))
    assert torch.equal(probabilities(reply), target(IMAGES))


def test_a_compressed_body(client, target):
    body = gzip.compress(json.dumps(v2()).encode())
    reply = client.post(INFER, content=body, headers={"Content-Encoding": "gzip"})
    assert torch.equal(probabilities(reply), target(IMAGES))


@pytest.mark.parametrize(
    ("body", "key"),
    [
        ({"instances": IMAGES.tolist()}, "predictions"),
        ({"instances": [{"images": image} for image in IMAGES.tolist()]}, "predictions"),
        ({"inputs": IMAGES.tolist()}, "predictions"),
        ({"inputs": {"images": IMAGES.tolist()}}, "outputs"),
    ],
)
def test_v1(client, target, body, key):
    assert torch.equal(torch.tensor(client.post(PREDICT, json=body).json()[key]), target(IMAGES))


BAD_REQUESTS = {
    "shape": ({"json": v2(shape=[3, 16, 16, 1])}, 400, "[N, 1, 16, 16]"),
    "no images": ({"json": v2(shape=[0, 1, 16, 16], data=[])}, 400, "N from 1"),
    "type": ({"json": v2(datatype="INT64")}, 400, "FP32"),
    "length": ({"json": v2(data=PIXELS[1:])}, 400, "768 values"),
    "ragged": ({"json": v2(data=[PIXELS[:1], PIXELS[1:]])}, 400, "equal length"),
    "text": ({"json": v2(data=["0.5"] * 768)}, 400, "number"),
    "null": ({"json": v2(data=[*PIXELS[1:], None])}, 400, "number"),
    "range": ({"json": v2(IMAGES * 255)}, 400, "0..1"),
    "overflow": ({"json": v2(data=[1e300] * 768)}, 400, "finite"),
    "NaN": ({"content": json.dumps(v2(IMAGES * torch.nan))}, 400, "NaN"),
    "binary NaN": (binary((IMAGES * torch.nan).numpy().tobytes()), 400, "finite"),
    "binary length": (binary(bytes(3071)), 400, "3072 bytes"),
    "binary size": (binary(bytes(3072), announced=12), 400, "3072 bytes"),
    "JSON length": ({"content": b"{}", "headers": {JSON_LENGTH: "-1"}}, 400, JSON_LENGTH),
    "broken JSON": ({"content": b'{"inputs": ['}, 400, "valid JSON"),
    "deep JSON": ({"content": b"[" * 100_000}, 400, "valid JSON"),
    "no inputs": ({"json": {}}, 400, "one tensor"),
    "output": ({"json": v2() | {"outputs": [{"name": "abstained"}]}}, 400, "['probabilities']"),
    "batch": ({"json": v2(torch.zeros(9, 1, 16, 16))}, 413, "8 images"),
    "body": ({"content": bytes(2**21)}, 413, "262,144 bytes"),
    "chunked body": ({"content": [bytes(2**16)] * 8}, 413, "262,144 bytes"),
    "inflating body": (
        {"content": gzip.compress(bytes(2**21)), "headers": {"Content-Encoding": "gzip"}},
        413,
        "262,144 bytes",
    ),
    "not gzip": ({"content": b"{}", "headers": {"Content-Encoding": "gzip"}}, 400, "gzip"),
    "encoding": ({"content": b"{}", "headers": {"Content-Encoding": "br"}}, 415, "gzip"),
}


@pytest.mark.parametrize("case", BAD_REQUESTS)
def test_a_bad_request_is_told_what_was_expected(client, case):
    request, status, expected = BAD_REQUESTS[case]
    reply = client.post(INFER, **request)
    assert reply.status_code == status
    assert expected in reply.json()["error"]
    assert client.post(INFER, json=v2()).status_code == 200


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["name", "b64"]), inner),
    max_leaves=8,
)


@given(ANY_JSON)
def test_no_json_in_any_field_is_a_server_error(client, value):
    bodies = [v2(**{field: value}) for field in ("shape", "datatype", "data", "parameters")]
    bodies += [v2() | {field: value} for field in ("inputs", "outputs", "id", "parameters")]
    for path, body in [*((INFER, body) for body in bodies), (PREDICT, {"instances": value})]:
        assert client.post(path, content=json.dumps(body)).status_code in (200, 400)


def test_the_token_guards_all_but_health(target, monkeypatch):
    monkeypatch.setenv("CLONEWARD_TOKEN", "open-sesame")
    with serving(target) as client:
        assert client.get("/v2/health/ready").status_code == 200
        for headers, status in [
            ({}, 401),
            ({"Authorization": "Bearer open"}, 401),
            ({"Authorization": "Bearer é".encode()}, 401),
            ({"Authorization": "bearer open-sesame"}, 200),
        ]:
            assert client.post(INFER, json=v2(), headers=headers).status_code == status
            assert (
                client.post(PREDICT, json={"inputs": IMAGES.tolist()}, headers=headers).status_code == status
            )
            for path in ("/v2", "/v2/models/model", "/v1/models"):
                assert client.get(path, headers=headers).status_code == status


class RejectsBright(Guard):
    def forward(self, model, images, noise):
        return model(images), images.mean((1, 2, 3)) > 0.9


@pytest.mark.parametrize("abstains", [False, True])
def test_the_verdict_reaches_the_metrics_and_only_an_abstaining_reply(target, abstains):
    guard = RejectsBright()
    guard.abstains = abstains
    mixed = torch.cat([IMAGES, torch.ones(1, 1, 16, 16)])
    with serving(Hardened(target, DEFENSES.create("round"), guard)) as client:
        reply = client.post(INFER, json=v2(mixed))
        verdicts = [output["data"] for output in reply.json()["outputs"][1:]]
        assert verdicts == ([[False, False, False, True]] if abstains else [])
        assert set(reply.json()) == {"model_name", "model_version", "outputs"}
        assert set(reply.headers) - {"server"} == {"date", "content-length", "content-type"}
        row = client.post(PREDICT, json={"instances": mixed.tolist()}).json()["predictions"][3]
        assert row["abstained"] if abstains else len(row) == 4
        assert metric(client, "cloneward_rejected_share") == 0.25
        assert metric(client, "cloneward_rejected_images_total") == 2
        assert metric(client, "cloneward_images_total") == 8
        assert metric(client, "cloneward_requests_total") == 2


class Held(Target):
    """Waits to be released, notes its batch sizes, and fails on a white image."""

    def __init__(self, inner):
        self.inner, self.name, self.shape, self.classes = inner, inner.name, inner.shape, inner.classes
        self.release, self.batches = threading.Event(), []

    def answer(self, images, rng=None):
        self.batches.append(len(images))
        self.release.wait(60)
        if (images.amin((1, 2, 3)) == 1).any():
            raise RuntimeError("/home/owner/model.py")
        return self.inner.answer(images)

    def digest(self):
        return ""


def send_while_held(held, client, pool, batches):
    """Post each batch once the one before it is in the server, and the first is in the model."""
    replies = []
    for images in batches:
        replies.append(pool.submit(client.post, INFER, json=v2(images)))
        while not replies[-1].done() and (
            not held.batches or metric(client, "cloneward_requests_in_flight") < len(replies)
        ):
            time.sleep(0.01)
    return replies


def test_a_full_queue_sheds_load_while_health_still_answers(target):
    held = Held(target)
    with serving(held, max_queue=4) as client, ThreadPoolExecutor(4) as pool:
        replies = send_while_held(held, client, pool, [IMAGES, *IMAGES.split(1)])
        refused = client.post(INFER, json=v2())
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        assert client.get("/v2/health/live").status_code == 200
        held.release.set()
        singles = torch.cat([probabilities(reply.result()) for reply in replies[1:]])
        assert held.batches == [3, 3]
        assert np.allclose(singles, target(IMAGES))
        assert client.post(INFER, json=v2()).status_code == 200


def test_a_failing_image_fails_only_its_own_request(target):
    held = Held(target)
    with serving(held) as client, ThreadPoolExecutor(3) as pool:
        replies = send_while_held(held, client, pool, [IMAGES, torch.ones(1, 1, 16, 16), IMAGES[:1]])
        held.release.set()
        assert [reply.result().status_code for reply in replies] == [200, 500, 200]
        assert "owner" not in replies[1].result().text
