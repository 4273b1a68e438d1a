"""Every form of output gives the answers of the clean one, or a message with the flag that settles it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from handmade import NAMES, Problem, assert_close, node, score
from onnx import TensorProto

from cloneward.data.images import Dataset, Images
from cloneward.errors import InputError

SOFTMAX = node("Softmax", "logits", "soft")
ARGMAX = node("ArgMax", "logits", "label", axis=1, keepdims=0)


@pytest.mark.parametrize(
    ("operator", "kind"),
    [("Identity", "logits"), ("Softmax", "probabilities"), ("LogSoftmax", "log-probabilities")],
)
@pytest.mark.parametrize("name", ["probabilities", "raw_logits"])
def test_the_kind_is_told_from_values_not_names(operator, kind, name, problem, path, load):
    target = load(problem.onnx(path, tail=[node(operator, "logits", name)], outputs=[name]))
    assert_close(target(problem.batch), problem.expected())
    assert f"gives {kind} for 6 classes" in target.description


@pytest.mark.parametrize(
    "finish",
    [
        lambda logits: logits[:, :, None, None],
        lambda logits: logits.softmax(1) * 100,
        lambda logits: (logits.softmax(1) * 255).round().byte(),
        lambda logits: logits.softmax(1).half(),
        lambda logits: logits.softmax(1).tolist(),
        lambda logits: logits.softmax(1).log(),
        lambda logits: {"loss": None, "logits": logits},
        lambda logits: (logits.repeat(1, 5), logits),
        lambda logits: [logits.softmax(1), logits[:, 0] > 0],
    ],
)
def test_what_python_code_returns(finish, problem, opened):
    module = problem.module()
    target = opened(lambda images: finish(module(images)), pixel_range=(0, 1)).target
    assert_close(target(problem.batch), problem.expected(), 5e-3)


@pytest.mark.parametrize(
    "finish", [torch.sigmoid, F.logsigmoid, lambda logit: logit, lambda logit: logit[:, 0]]
)
def test_one_score_stands_for_two_classes(finish, opened):
    problem = Problem(classes=2)
    module = problem.module()
    kind = "log-probabilities" if finish is F.logsigmoid else None
    inputs = opened(lambda images: finish(module(images).diff()), problem.data, output_kind=kind)
    assert_close(inputs.target(problem.batch), problem.expected())


def test_faint_logits_are_not_taken_for_probabilities(opened):
    problem = Problem(classes=2)
    direction = (problem.templates[1] - problem.templates[0]).flatten()
    inputs = opened(lambda images: images.flatten(1) @ direction / 50 + 0.5, problem.data)
    assert inputs.target.preprocessing.pixel_range == (0, 255)
    assert inputs.target.output_spec.kind == "logits"
    assert score(inputs) == 1


@pytest.mark.parametrize("kind", [TensorProto.INT64, TensorProto.FLOAT])
def test_labels_only(kind, problem, path, opened, load):
    problem.onnx(path, tail=[ARGMAX, node("Cast", "label", "out", to=kind)], outputs=["out"])
    target = opened(path).target
    assert not target.gives_probabilities
    assert target(problem.batch).equal(F.one_hot(problem.expected().argmax(1), 6).float())
    assert load(path, classes=9).classes == 9
    with pytest.raises(InputError, match="--classes"):
        load(path)
    with pytest.raises(InputError, match="--classes"):
        load(path, classes=3)(problem.batch)


@pytest.mark.parametrize(
    "outputs",
    [
        ["label", "soft"],
        ["rows", "logits"],
        ["rows", "soft"],
        ["logits", "soft"],
        ["rows", "label", "logits"],
    ],
)
def test_the_answer_is_found_among_several_outputs(outputs, problem, path, opened):
    problem.onnx(path, lambda x: x * 2 - 1, tail=[SOFTMAX, ARGMAX], outputs=outputs)
    assert_close(opened(path).target(problem.batch), problem.expected())


def test_two_heads_need_a_choice(problem, path, load):
    problem.onnx(path, tail=[node("Neg", "logits", "aux")], outputs=["aux", "logits"])
    with pytest.raises(InputError, match=r"'aux'.*'logits'.*--output"):
        load(path)
    for choice in ("logits", 1):
        assert_close(load(path, output=choice)(problem.batch), problem.expected())
    with pytest.raises(InputError, match="Did you mean 'logits'"):
        load(path, output="logit")


def zipmap(problem, path, **labels):
    tail = [SOFTMAX, node("ZipMap", "soft", "map", domain="ai.onnx.ml", **labels)]
    return problem.onnx(path, lambda x: x.flatten(1), tail=tail, outputs=["map"])


def test_zipmap_names_put_the_data_in_the_models_order(problem, path, opened):
    def reversed_labels(images):
        return Images(images.pixels, 5 - images.labels)

    data = problem.data
    data = Dataset("reversed", reversed_labels(data.train), reversed_labels(data.test), None, NAMES[::-1])
    inputs = opened(zipmap(problem, path, classlabels_strings=NAMES), data)
    assert_close(inputs.target(problem.batch), problem.expected())
    assert (score(inputs), inputs.data.class_names, inputs.warnings) == (1, NAMES, ())


def test_zipmap_numbers_need_not_start_at_zero(problem, path, opened):
    images = Images(problem.data.test.pixels, problem.data.test.labels + 1)
    assert (
        score(opened(zipmap(problem, path, classlabels_int64s=range(1, 7)), Dataset("", images, images))) == 1
    )


@pytest.mark.parametrize(
    "finish",
    [
        lambda logits: logits * 1e4,
        lambda logits: F.one_hot(logits.argmax(1), 6),
        lambda logits: F.one_hot(logits.argmax(1), 6).float().log(),
        lambda logits: torch.where(logits == logits.amax(1, keepdim=True), torch.inf, logits),
    ],
)
def test_extreme_answers_are_exact_one_hots(finish, problem, opened):
    module = problem.module()
    inputs = opened(lambda images: finish(module(images)))
    assert inputs.target(problem.batch).equal(F.one_hot(problem.expected().argmax(1), 6).float())


@pytest.mark.parametrize("row", [[0.0] * 6, [1 / 6] * 6, [7.0] * 6])
def test_a_constant_answer_loads_and_claims_no_detection(row, problem, opened):
    inputs = opened(lambda images: np.tile(row, (len(images), 1)))
    assert_close(inputs.target(problem.batch), torch.full((13, 6), 1 / 6))
    assert "assumed" in inputs.target.description
    assert list(dict(inputs.warnings)) == ["preprocessing-ambiguous"]


def test_nan_names_the_model(problem, path, load):
    with pytest.raises(InputError, match=r"model.onnx answered NaN"):
        load(problem.onnx(path, tail=[node("Sqrt", "logits", "out")], outputs=["out"]))

    def standardising(images):
        return problem.module()(images / images.amax((1, 2, 3), keepdim=True))

    target = load(standardising, input_shape="3x6x8")
    with pytest.raises(InputError, match="standardising answered NaN"):
        target(torch.zeros(2, 3, 6, 8))


def test_the_reading_is_decided_once(load):
    target = load(lambda images: images.flatten(1)[:, :2] * 9 - 1, input_shape="1x2x2")
    looks_like_probabilities = torch.tensor([1.25, 1.75, 0, 0]).view(1, 1, 2, 2) / 9
    assert_close(target(looks_like_probabilities), torch.tensor([[0.25, 0.75]]).softmax(1))


def test_a_stated_kind_is_held_to(problem, path, load):
    with pytest.raises(InputError, match="--output-kind logits"):
        load(problem.onnx(path), output_kind="probabilities")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda images: images.view(-1, 3, 6, 8), "not answer like a classifier"),
        (lambda images: ["cat"] * len(images), "not answer like a classifier"),
        (lambda images: torch.zeros(len(images), 100_001), "100,001 classes"),
    ],
)
def test_what_is_no_classifier(model, message, load):
    with pytest.raises(InputError, match=message):
        load(model, input_shape="3x6x8", layout="nchw")
