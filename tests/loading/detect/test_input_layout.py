"""Every form of input gives the answers of the clean one."""

import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from handmade import Problem, assert_close, channels_last, node, save_graph, score
from onnx import TensorProto, helper
from onnxruntime import InferenceSession
from PIL import Image
from torch import nn

from cloneward.data.images import Dataset, Images
from cloneward.errors import InputError
from cloneward.loading.detect.probing import input_forms
from cloneward.options.model import ModelOptions
from cloneward.targets.backend import InputSpec
from cloneward.targets.onnx import Session
from cloneward_runtime.shape import ImageShape

FORMS = {
    "channels first": ((3, 6, 8), lambda x: x),
    "channels last": ((3, 6, 8), channels_last),
    "flat": ((3, 6, 8), lambda x: x.flatten(1)),
    "flat, channels last": ((3, 6, 8), lambda x: channels_last(x).flatten(1)),
    "grey, channels last": ((1, 6, 8), channels_last),
    "no channel axis": ((1, 6, 8), lambda x: x[:, 0]),
    "grey and flat": ((1, 6, 8), lambda x: x.flatten(1)),
    "3x3x3, channels last": ((3, 3, 3), channels_last),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_arrangement_needs_no_flag(form, path, opened):
    shape, prepare = FORMS[form]
    problem = Problem(shape)
    inputs = opened(problem.onnx(path, prepare), problem.data)
    assert inputs.target.shape == shape
    assert_close(inputs.target(problem.batch), problem.expected())
    assert not inputs.warnings


@pytest.mark.parametrize(("dtype", "white"), [("float16", 1), ("float64", 1), ("uint8", 255), ("int32", 255)])
def test_input_types(dtype, white, problem, path, load):
    target = load(problem.onnx(path, lambda x: x * white, dtype=dtype))
    assert_close(target(problem.batch), problem.expected())


@pytest.mark.parametrize("dims", [(3, "h", "w"), ("c", "h", "w"), ("n",)])
def test_open_sizes_come_from_the_data_or_a_flag(dims, problem, path, opened, load):
    problem.onnx(path, dims=dims)
    with pytest.raises(InputError, match="--input-shape"):
        load(path)
    assert_close(load(path, input_shape="3x6x8")(problem.batch), problem.expected())
    assert score(opened(path)) == 1


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("last", [True, False])
def test_a_fixed_axis_among_open_ones_holds_the_channels(channels, last):
    spec = InputSpec((None, None, channels) if last else (channels, None, None))
    (form,) = input_forms(spec, ModelOptions(), "model", ImageShape(3, 28, 30))
    assert (form.shape, form.layout) == ((channels, 28, 30), "nhwc" if last else "nchw")


def test_open_sides_with_channels_last_need_no_flag(problem, path, opened):
    inputs = opened(problem.onnx(path, channels_last, dims=("h", "w", 3)))
    assert_close(inputs.target(problem.batch), problem.expected())


def test_a_flat_square_input_needs_no_data(path, load):
    assert load(Problem((1, 5, 5)).onnx(path, lambda x: x.flatten(1))).shape == (1, 5, 5)


@pytest.mark.parametrize("flags", [{"layout": "nhwc"}, {"input_shape": "3x8x8"}])
def test_a_flag_that_contradicts_the_graph_is_refused(flags, problem, path, load):
    with pytest.raises(InputError, match=r"takes Nx3x6x8.*contradict"):
        load(problem.onnx(path), **flags)


@pytest.fixture
def sent(monkeypatch):
    """The size of each batch that reaches onnxruntime."""
    sizes, run = [], Session.run
    monkeypatch.setattr(
        Session, "run", lambda self, feeds: sizes.append(len(feeds["pixels"])) or run(self, feeds)
    )
    return sizes


@pytest.mark.parametrize("batch", [1, 4])
def test_a_fixed_batch_is_freed(batch, problem, path, load, sent):
    target = load(problem.onnx(path, batch=batch))
    assert_close(target(problem.batch), problem.expected())
    assert sent[-1] == 13


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("count", [0, 1, 4, 13])
def test_a_graph_that_needs_its_batch_size_is_padded_and_trimmed(batch, count, problem, path, load, sent):
    tail = (
        [node("Add", "logits zeros", "out")] if batch == 4 else [node("ReduceMax", "logits", "out", axes=[0])]
    )
    constants = {"zeros": np.zeros((4, 6), np.float32)}
    target = load(problem.onnx(path, batch=batch, tail=tail, outputs=["out"], constants=constants))
    sent.clear()
    assert_close(target(problem.batch[:count]), problem.expected()[:count])
    assert sent == [batch] * -(-count // batch)


def test_a_graph_that_would_mix_rows_keeps_its_batch(problem, path, load):
    tail = [node("ReduceMean", "logits", "all", axes=[0]), node("Add", "logits all", "out")]
    target = load(problem.onnx(path, batch=1, tail=tail, outputs=["out"]))
    assert_close(target(problem.batch), (2 * problem.module()(problem.batch)).softmax(1))


def test_side_weights_open_from_another_folder_and_travel(problem, tmp_path, monkeypatch, load):
    (tmp_path / "models").mkdir()
    problem.onnx(tmp_path / "models/m.onnx", save_as_external_data=True, location="m.data")
    monkeypatch.chdir(tmp_path)
    target = load("models/m.onnx")
    (tmp_path / "models/m.data").unlink()
    assert_close(pickle.loads(pickle.dumps(target))(problem.batch), problem.expected())
    with pytest.raises(InputError, match="side file"):
        load("models/m.onnx")


def test_small_images_stay_small_and_are_scaled_up_for_the_model(problem, path, opened):
    def enlarge(images):
        return F.interpolate(images, (48, 48), mode="bilinear")

    inputs = opened(problem.onnx(path, enlarge))
    assert inputs.target.shape == inputs.data.test.shape == inputs.resizing.shape == (3, 6, 8)
    assert_close(inputs.target(problem.batch), problem.module(enlarge)(enlarge(problem.batch)).softmax(1))
    assert "scaled up from 3x6x8" in inputs.target.description


def test_large_images_are_resized_and_cropped(path, opened):
    problem = Problem((3, 6, 6))
    test = problem.data.test
    doubled = Images(test.pixels.repeat_interleave(2, 2).repeat_interleave(2, 3), test.labels)
    framed = Images(F.pad(doubled.pixels, (2, 2, 2, 2)), test.labels)
    problem.onnx(path)
    assert score(opened(path, Dataset("large", doubled, doubled))) == 1
    inputs = opened(path, Dataset("framed", framed, framed), resize=8, crop=6)
    assert score(inputs) == 1
    assert framed.resized(inputs.resizing).pixels.equal(inputs.data.test.pixels)


def test_the_digest_follows_weights_and_preprocessing(problem, path, load):
    first = load(problem.onnx(path)).digest()
    assert load(path).digest() == first != load(path, bgr=True).digest()
    assert load(problem.onnx(path, lambda x: x * 2)).digest() != first


def test_threads_follow_torch(problem, path, load, monkeypatch):
    target, run, used = load(problem.onnx(path)), InferenceSession.run, []

    def noting(session, *given):
        used.append(session.get_session_options().intra_op_num_threads)
        return run(session, *given)

    monkeypatch.setattr(InferenceSession, "run", noting)
    for threads in (1, 2):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        target(problem.batch)
    assert used == [1, 2]


def test_two_inputs_are_named(path, load):
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", 4]) for name in ("left", "right")]
    with pytest.raises(InputError, match=r"left.*right"):
        load(save_graph(path, [node("Add", "left right", "sum")], inputs, ["sum"], {}))


def test_an_unknown_operator_is_reported_once(problem, path, load, capfd):
    with pytest.raises(InputError, match=r"onnxruntime cannot open model.onnx"):
        load(problem.onnx(path, tail=[node("Invented", "logits", "out")], outputs=["out"]))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("sides", "model_side", "kept"),
    [((8, 8), 32, 8), ((40, 40), 32, 32), ((40, 50, 8), 32, 32), ((300, 400, 8), 256, 256)],
)
def test_pictures_are_held_no_larger_than_they_or_the_model_need(sides, model_side, kept, tmp_path, opened):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        for index, side in enumerate(sides * 2):
            Image.new("L", (side, side), 99).save(tmp_path / name / f"{index}.png")
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    inputs = opened(model, tmp_path, input_shape=(3, model_side, model_side))
    assert inputs.target.shape == inputs.data.test.shape == (3, kept, kept)
