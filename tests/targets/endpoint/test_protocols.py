import base64
import io
import json

import numpy as np
import pytest
import torch
from loopback import serving
from mock_endpoint import V2_PATH, images_in, mock_endpoint, v2_images, v2_logits, v2_pages, v2_tensor
from PIL import Image

from cloneward.errors import InputError
from cloneward.randomness import generator
from cloneward.targets.oracle import top_label

V1_PATH = "/v1/models/toy:predict"
NAMES = ["top", "bottom", "left", "right"]


def test_our_own_server_needs_no_flag_and_no_probe(connect, target):
    images = torch.rand(40, 1, 16, 16, generator=generator(0))
    with serving(target, max_batch=20) as client:
        remote = connect(f"{client.base_url}/v2/models/model")
        assert (remote.shape, remote.classes, remote.probe_queries) == (target.shape, 4, 0)
        assert torch.equal(remote(images), torch.cat([target(half) for half in images.split(20)]))
        over_v1 = connect(f"{client.base_url}/v1/models/model", input_shape="16x16", request_batch=20)
        assert torch.allclose(over_v1(images), target(images))


def test_a_request_keeps_to_our_servers_body_limit(connect, target, images):
    with serving(target, max_body_mb=0.005) as client:
        remote = connect(f"{client.base_url}/v2/models/model")
        assert torch.allclose(remote(images), target(images), atol=1e-6)


def test_floats_survive_json_to_the_bit(connect, target):
    images = torch.rand(64, 1, 16, 16, generator=generator(0)) ** 9
    with mock_endpoint(v2_logits(target), v2_pages()) as server:
        remote = connect(f"{server.url}{V2_PATH}/infer", output_kind="logits")
        assert torch.equal(remote(images), target(images))
    (post,) = server.posts
    assert post.body["inputs"][0]["name"] == "x"
    assert torch.equal(v2_images(post.body), images)


def test_with_metadata_the_probe_waits_for_the_first_query(connect, target, images):
    with mock_endpoint(v2_logits(target), v2_pages()) as server:
        remote = connect(server.url + V2_PATH)
        assert not server.posts
        assert torch.equal(remote(images), target(images))
        remote(images)
    assert images_in(server.posts) == remote.probe_queries + 2 * len(images)


@pytest.mark.parametrize("page", [{"inputs": [], "outputs": []}, (404, {}, b""), (403, {}, b""), [1], b"<p>"])
def test_without_metadata_flags_describe_the_input(connect, target, images, page):
    def predict(body):
        return {"outputs": [v2_tensor("y", "FP32", target(v2_images(body).permute(0, 3, 1, 2) / 2 + 0.5))]}

    with mock_endpoint(predict, {V2_PATH: page}) as server:
        remote = connect(
            server.url + V2_PATH, input_shape="16x16", layout="nhwc", pixel_range=(-1, 1), input_name="pixels"
        )
        assert images_in(server.posts) == remote.probe_queries
        assert torch.allclose(remote(images), target(images), atol=1e-5)
    assert server.posts[0].body["inputs"][0]["name"] == "pixels"


def test_an_unknown_shape_is_asked_for(connect):
    with mock_endpoint(None) as server, pytest.raises(InputError, match="--input-shape"):
        connect(server.url + V2_PATH)


def test_eight_bits_and_a_fixed_batch(connect, target, images):
    def predict(body):
        assert (body["inputs"][0]["datatype"], body["inputs"][0]["shape"]) == ("UINT8", [5, 16, 16, 1])
        return {"outputs": [v2_tensor("y", "FP32", target(v2_images(body).permute(0, 3, 1, 2) / 255))]}

    with mock_endpoint(predict, v2_pages(inputs=("UINT8", [5, 16, 16, 1]))) as server:
        assert torch.allclose(connect(server.url + V2_PATH)(images), target(images))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("path", "files"),
    [
        (V2_PATH, lambda body: body["inputs"][0]["data"]),
        (V1_PATH, lambda body: [row["b64"] for row in body["instances"]]),
        ("/invocations", lambda body: body["inputs"]),
    ],
)
def test_png(connect, path, files, channels):
    def predict(body):
        scores = torch.full((len(files(body)), 2), 0.5)
        return {"outputs": [v2_tensor("y", "FP32", scores)]} if path == V2_PATH else scores.tolist()

    pixels = torch.randint(256, (2, channels, 5, 7), generator=generator(0))
    with mock_endpoint(predict) as server:
        connect(server.url + path, input_shape=(channels, 5, 7), input_type="png")(pixels / 255)
    sent = [np.array(Image.open(io.BytesIO(base64.b64decode(file)))) for file in files(server.posts[-1].body)]
    assert np.array_equal(np.stack(sent), pixels.permute(0, 2, 3, 1).squeeze(3))


def tensorflow_pages(takes="DT_FLOAT", gives="DT_FLOAT"):
    def tensor(dtype, *sizes):
        return {"dtype": dtype, "tensor_shape": {"dim": [{"size": str(size)} for size in sizes]}}

    signature = {
        "inputs": {"conv_input": tensor(takes, -1, 16, 16)},
        "outputs": {"dense": tensor(gives, -1, 4)},
    }
    page = {"metadata": {"signature_def": {"signature_def": {"serving_default": signature}}}}
    return {"/v1/models/toy/metadata": page}


@pytest.mark.parametrize("half", [{"takes": "DT_HALF"}, {"gives": "DT_HALF"}, {"takes": "DT_BFLOAT16"}])
def test_tensorflow_serving_cannot_carry_half_precision(connect, half):
    with mock_endpoint(None, tensorflow_pages(**half)) as server, pytest.raises(InputError, match="half"):
        connect(server.url + V1_PATH)


def test_tensorflow_serving_metadata(connect, target, images):
    def predict(body):
        pixels = torch.tensor([row["conv_input"] for row in body["instances"]])
        return {"predictions": target(pixels[:, None]).tolist()}

    with mock_endpoint(predict, tensorflow_pages()) as server:
        remote = connect(server.url + V1_PATH, output_kind="probabilities")
        assert torch.allclose(remote(images), target(images))
    assert len(server.posts) == 1


def top(rows, k):
    """Each image's likeliest classes, as pairs of class and score."""
    scores, labels = rows.topk(k)
    return [list(zip(*pair, strict=True)) for pair in zip(labels.tolist(), scores.tolist(), strict=True)]


FULL = {
    "rows": lambda p: p.tolist(),
    "log-probabilities": lambda p: p.log().tolist(),
    "columns": lambda p: {"label": p.argmax(1).tolist(), "scores": p.tolist()},
    "objects": lambda p: [{"scores": row.tolist(), "name": "x", "label": int(row.argmax())} for row in p],
    "data frame": lambda p: [{str(c): score for c, score in row} for row in top(p, 4)],
    "named table": lambda p: [{NAMES[c]: score for c, score in row} for row in top(p, 4)],
}
LABELS = {
    "numbers": lambda p: p.argmax(1).tolist(),
    "digits": lambda p: [str(c) for c in p.argmax(1).tolist()],
    "names": lambda p: [{"label": NAMES[c]} for c in p.argmax(1)],
}
TOP = {
    "lists": lambda p: [{"classes": [c for c, _ in row], "scores": [s for _, s in row]} for row in top(p, 2)],
    "objects": lambda p: [[{"label": NAMES[c], "score": s} for c, s in row] for row in top(p, 2)],
    "pairs": lambda p: [[[NAMES[c], s] for c, s in row] for row in top(p, 2)],
    "one": lambda p: [{"class": row[0][0], "confidence": row[0][1]} for row in top(p, 1)],
    "ragged": lambda p: [dict(row[: 1 + index % 2]) for index, row in enumerate(top(p, 2))],
}


def answered_as(word, connect, target, images, **options):
    def predict(body):
        return {"predictions": word(target(torch.tensor(body["inputs"])))}

    with mock_endpoint(predict) as server:
        remote = connect(f"{server.url}/invocations", input_shape="16x16", request_batch=8, **options)
        return remote, remote(images)


@pytest.mark.parametrize("form", FULL)
def test_every_score(connect, target, images, form):
    labels = {"endpoint_labels": ",".join(NAMES)} if form == "named table" else {}
    _, answers = answered_as(FULL[form], connect, target, images, **labels)
    assert torch.allclose(answers, target(images), atol=1e-5)


@pytest.mark.parametrize("form", LABELS)
def test_labels_only(connect, target, images, form):
    remote, answers = answered_as(LABELS[form], connect, target, images, endpoint_labels=",".join(NAMES))
    assert not remote.gives_probabilities
    assert torch.equal(answers, top_label(target(images)))


@pytest.mark.parametrize("form", TOP)
def test_top_classes_keep_their_scores(connect, target, images, form):
    unsure = images * 0.2
    _, answers = answered_as(TOP[form], connect, target, unsure, endpoint_labels=",".join(NAMES))
    assert torch.equal(answers.argmax(1), target(unsure).argmax(1))
    assert torch.allclose(answers.sum(1), torch.ones(len(images)))
    if form == "one":
        sure = target(images).amax(1) > 0.5
        _, answers = answered_as(TOP[form], connect, target, images[sure], classes=4)
        assert torch.allclose(answers.amax(1), target(images[sure]).amax(1))


@pytest.mark.parametrize(
    ("word", "fix"),
    [
        (LABELS["numbers"], "--classes"),
        (TOP["lists"], "--classes"),
        (TOP["objects"], "--endpoint-labels"),
        (lambda p: [{"class_a": 0.25, "class_b": 0.75}] * len(p), "--endpoint-labels"),
        (lambda p: (p * torch.nan).tolist(), "NaN"),
        (lambda p: p[1:].tolist(), "classifier"),
        (lambda p: "fine", "--protocol"),
        (lambda p: [[0.5], [[0.5], 1]], "--protocol"),
        (lambda p: [None] * len(p), "classifier"),
    ],
)
def test_an_answer_that_cannot_be_read_names_the_fix(connect, target, images, word, fix):
    with pytest.raises(InputError, match=fix):
        answered_as(word, connect, target, images)


@pytest.mark.parametrize("in_columns", [False, True])
@pytest.mark.parametrize(
    ("names", "listed"),
    [
        (["LABEL_0", "LABEL_1", "LABEL_2", "LABEL_3"], False),
        (["class_a", "scoreboard", "probe", "index card"], True),
        (["score", "label", "class", "cat"], True),
    ],
)
def test_a_class_may_be_named_like_a_field(connect, target, images, names, listed, in_columns):
    def word(p):
        if in_columns:
            return dict(reversed([*zip(names, p.T.tolist(), strict=True)]))
        return [{names[c]: score for c, score in row} for row in top(p, 4)]

    labels = {"endpoint_labels": ",".join(names)} if listed else {}
    assert torch.allclose(answered_as(word, connect, target, images, **labels)[1], target(images), atol=1e-5)


@pytest.mark.parametrize(
    ("word", "zeros"),
    [
        (FULL["rows"], lambda p: p * (torch.arange(len(p)) > 0)[:, None]),
        (TOP["lists"], torch.zeros_like),
        (lambda p: (p - 0.1 * p.amax(1, keepdim=True)).tolist(), torch.zeros_like),
    ],
    ids=["probabilities", "top classes", "logits"],
)
def test_rows_of_zeros_are_no_answer(connect, target, images, word, zeros):
    steps = iter([torch.clone, torch.clone, zeros])  # the probe takes two requests
    with pytest.raises(InputError, match="of 8 images with all zeros"):
        answered_as(lambda p: word(next(steps)(p)), connect, target, images, classes=4)


def test_class_names_in_a_binary_reply(connect, images):
    packed = b"".join(len(name).to_bytes(4, "little") + name.encode() for name in NAMES[::-1])
    size = {"binary_data_size": len(packed)}
    head = json.dumps({"outputs": [{"name": "y", "datatype": "BYTES", "shape": [4], "parameters": size}]})
    reply = (200, {"Inference-Header-Content-Length": len(head)}, head.encode() + packed)
    with mock_endpoint(None, v2_pages(outputs=("BYTES", [-1])), lambda number: reply) as server:
        remote = connect(server.url + V2_PATH, endpoint_labels=",".join(NAMES))
        assert remote(images[:4]).argmax(1).tolist() == [3, 2, 1, 0]
