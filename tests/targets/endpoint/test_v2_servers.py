"""Triton and KServe, where their manuals go beyond the protocol."""

import base64
import io
import json

import numpy as np
import pytest
import torch
from mock_endpoint import V2_PATH, images_in, mock_endpoint, v2_images, v2_logits, v2_pages, v2_tensor
from PIL import Image

from cloneward.randomness import generator

TRITON = {"name": "triton", "extensions": ["model_configuration", "binary_tensor_data"]}


def triton(predict, max_batch_size, **tensors):
    config = {"name": "toy", "max_batch_size": max_batch_size}
    return mock_endpoint(predict, {**v2_pages(**tensors), "/v2": TRITON, f"{V2_PATH}/config": config})


def test_tritons_batch_limit_is_read(connect, target, images):
    with triton(v2_logits(target), 5) as server:
        assert torch.allclose(connect(server.url + V2_PATH)(images), target(images), atol=1e-6)
    assert max(images_in([post]) for post in server.posts) == 5


@pytest.mark.parametrize(
    ("dims", "shape", "options"),
    [
        ([3, 8, 8], (3, 8, 8), {}),
        ([8, 8, 3], (3, 8, 8), {}),
        ([1, 3, 8, 8], (3, 8, 8), {}),
        ([1, 8, 8], (1, 8, 8), {}),
        ([8, 8], (1, 8, 8), {}),
        ([64], (1, 8, 8), {}),
        ([3, -1, -1], (3, 8, 8), {"input_shape": "3x8x8"}),
    ],
)
def test_a_model_that_takes_one_image(connect, dims, shape, options):
    def predict(body):
        assert body["inputs"][0]["shape"] == [size if size > 0 else 8 for size in dims]
        mean = v2_images(body).mean()
        return {"outputs": [v2_tensor("y", "FP32", torch.stack([mean, 1 - mean]))]}

    images = torch.rand(3, *shape, generator=generator(0))
    with triton(predict, 0, inputs=("FP32", dims), outputs=("FP32", [2])) as server:
        remote = connect(server.url + V2_PATH, **options)
        assert remote.shape == shape
        assert torch.allclose(remote(images)[:, 0], images.mean((1, 2, 3)))


def framed(data):
    while data:
        end = 4 + int.from_bytes(data[:4], "little")
        yield data[4:end]
        data = data[end:]


@pytest.mark.parametrize(
    ("given", "input_type", "files"),
    [
        (("BYTES", [-1, 1]), None, lambda tensor: framed(tensor["bytes"])),
        (("BYTES", [-1, 1]), "png-base64", lambda tensor: map(base64.b64decode, tensor["data"])),
        (("UINT8", [-1, -1]), "png", lambda tensor: [tensor["bytes"]]),
    ],
)
def test_triton_gets_png_files_as_they_are(connect, target, images, given, input_type, files):
    def predict(body):
        pixels = np.stack([np.array(Image.open(io.BytesIO(file))) for file in files(body["inputs"][0])])
        return {"outputs": [v2_tensor("y", "FP32", target(pixels[:, None]))]}

    with triton(predict, 8, inputs=given) as server:
        remote = connect(server.url + V2_PATH, input_shape="16x16", input_type=input_type)
        assert torch.allclose(remote(images), target(images), atol=1e-6)


@pytest.mark.parametrize("half", [{"inputs": ("FP16", [-1, 1, 16, 16])}, {"outputs": ("FP16", [-1, 4])}])
def test_kserve_gets_half_precision_as_bytes(connect, target, images, half):
    def predict(body):
        if "data" in body["inputs"][0]:
            return 400, {}, {"error": "FP16 cannot go in JSON"}
        return v2_logits(target)(body)

    with mock_endpoint(predict, {**v2_pages(**half), "/v2": {"name": "kserve", "extensions": []}}) as server:
        assert torch.allclose(connect(server.url + V2_PATH)(images), target(images), atol=0.01)
    assert ["data" in post.body["inputs"][0] for post in server.posts] == [True, False, False]


@pytest.mark.parametrize(("datatype", "dtype"), [("FP16", torch.float16), ("BF16", torch.bfloat16)])
def test_half_precision_in_a_binary_reply(connect, images, datatype, dtype):
    scores = torch.tensor([[0.5, 0.25, 0.125, 0.125]])
    tensor = {"name": "y", "datatype": datatype, "shape": [1, 4], "parameters": {"binary_data_size": 8}}
    head = json.dumps({"outputs": [tensor]}).encode()
    content = head + scores.to(dtype).view(torch.int16).numpy().tobytes()
    reply = 200, {"Inference-Header-Content-Length": len(head)}, content
    with triton(lambda body: reply, 1, outputs=(datatype, [-1, 4])) as server:
        assert torch.equal(connect(server.url + V2_PATH)(images[:1]), scores)


def test_a_configuration_that_needs_other_rights_is_done_without(connect, target, images):
    pages = {**v2_pages(), "/v2": TRITON, f"{V2_PATH}/config": (401, {}, {"error": "for admins"})}
    with mock_endpoint(v2_logits(target), pages) as server:
        assert torch.allclose(connect(server.url + V2_PATH)(images), target(images), atol=1e-6)


def test_a_model_that_decodes_base64_itself_needs_no_flag(connect, target, images):
    def predict(body):
        if "bytes" in body["inputs"][0]:
            return 400, {}, {"error": "Incorrect padding"}
        files = map(base64.b64decode, body["inputs"][0]["data"])
        pixels = np.stack([np.array(Image.open(io.BytesIO(file))) for file in files])
        return {"outputs": [v2_tensor("y", "FP32", target(pixels[:, None]))]}

    with triton(predict, 8, inputs=("BYTES", [-1, 1])) as server:
        remote = connect(server.url + V2_PATH, input_shape="16x16")
        assert torch.allclose(remote(images), target(images), atol=0.02)
