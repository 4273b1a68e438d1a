"""Checkpoints as training frameworks save them, and model files of other frameworks."""

import argparse
import pickle
import re

import numpy as np
import pytest
import torch
from torch import nn

from cloneward.errors import InputError
from cloneward.loading.formats.torch_files import choose_weights, entries
from cloneward.models.libraries.network_spec import misfits


def network(value, *more):
    module = nn.Sequential(nn.Flatten(), nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 2), *more)
    nn.utils.vector_to_parameters(torch.full((99,), float(value)), module.parameters())
    return module


def under(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


RIGHT, WRONG = network(1).state_dict(), network(2).state_dict()
STEP = torch.tensor(7)
CHECKPOINTS = {
    "Lightning, with a weighted loss": (
        {"state_dict": under("model.", RIGHT) | {"criterion.weight": torch.ones(2)}},
        r"'state_dict.model'.*Left out.*'criterion.weight'",
    ),
    "a loss and a head for training beside the layers": (
        RIGHT | {"ce.weight": torch.ones(2), "aux_head.weight": torch.ones(2, 3), "1.total_ops": STEP},
        "Left out.*'ce.weight', 'aux_head.weight'",
    ),
    "AveragedModel": (torch.optim.swa_utils.AveragedModel(network(1)).state_dict(), "n_averaged"),
    "one compiled and one sharded part": (
        {
            k.replace("1.", "1._orig_mod.").replace("3.", "3._fsdp_wrapped_module."): v
            for k, v in RIGHT.items()
        },
        "^$",
    ),
    "nested, under DDP": ({"run": {"net": under("module._orig_mod.", RIGHT)}, "step": STEP}, "'run.net'"),
    "timm": (
        {"state_dict": WRONG, "state_dict_ema": under("module.", RIGHT)},
        "'state_dict_ema', not its 'sta",
    ),
    "torchvision": (
        {"model": WRONG, "model_ema": under("module.", RIGHT) | {"n_averaged": STEP}},
        "'model_ema'",
    ),
    "ema_pytorch": (
        {"ema": under("online_model.", WRONG) | under("ema_model.", RIGHT)},
        "'ema.ema_model', not",
    ),
    "an average of the parameters alone": (
        {"model": WRONG, "ema": {"shadow": dict(network(1).named_parameters())}},
        "'ema.shadow', not",
    ),
    "mmengine, which swaps them": (
        {"state_dict": RIGHT, "ema_state_dict": under("module.", WRONG) | {"steps": STEP}},
        "'state_dict', not",
    ),
    "OpenMMLab's backbone and head": (
        {"state_dict": {("head." if k[0] == "3" else "backbone.") + k: v for k, v in RIGHT.items()}},
        "'state_dict.backbone'.$",
    ),
    "an average that has not begun": (
        {"model": RIGHT, "swa": under("module.", WRONG) | {"n_averaged": STEP * 0}},
        "'model', not its 'swa'",
    ),
    "ema_pytorch before its first step": (
        {"model": RIGHT, "ema": under("ema_model.", WRONG) | {"initted": torch.tensor(False)}},
        "'model', not",
    ),
    "an optimiser's averages": (
        {"state_dict": RIGHT, "optimizer": {"exp_avg": WRONG}, "avg_grads": WRONG},
        "'state_dict', not",
    ),
    "Lightning's WeightAveraging": (
        {"current_model_state": under("cnn.", WRONG), "state_dict": under("cnn.", RIGHT)},
        "'state_dict.cnn', not",
    ),
    "distillation": (under("teacher.", WRONG) | under("student.", RIGHT), "'student', not its 'teacher'"),
}


@pytest.mark.parametrize("case", CHECKPOINTS)
def test_the_deployed_weights_are_taken_and_named(case):
    saved, said = CHECKPOINTS[case]
    weights, notes = choose_weights(list(entries(saved)), RIGHT, None, "it")
    torch.testing.assert_close(weights, dict(RIGHT))
    assert re.search(said, " ".join(notes))


def test_equal_claims_need_a_choice():
    found = list(entries({"fold0": WRONG, "fold1": RIGHT}))
    with pytest.raises(InputError, match=r"'fold0', 'fold1'.*--weights"):
        choose_weights(found, RIGHT, None, "it")
    with pytest.raises(InputError, match="Did you mean 'fold"):
        choose_weights(found, RIGHT, "fold2", "it")
    torch.testing.assert_close(choose_weights(found, RIGHT, "fold1", "it")[0], dict(RIGHT))


@pytest.mark.parametrize("more", [nn.Linear(2, 2), nn.LayerNorm(2)])
def test_a_deeper_network_is_not_cut_down_to_fit(more):
    found = list(entries({"model": network(1, more).state_dict()}))
    assert "4.bias has no place" in misfits(RIGHT, choose_weights(found, RIGHT, None, "it")[0])


def test_a_script_s_checkpoint_needs_no_trust(dataset, target, tmp_path, opened, load):
    weights, path = target.network().state_dict(), tmp_path / "last.pth.tar"
    blank = {key: value * 0 for key, value in weights.items()}
    extras = {"args": argparse.Namespace(lr=0.1), "best": np.float64(0.9)}
    torch.save({"state_dict": blank, "state_dict_ema": weights, **extras}, path)
    images, options = dataset.test.floats(slice(8)), {"arch": "lenet5-fifth", "pixel_range": (0, 1)}
    inputs = opened(path, dataset, **options)
    assert inputs.target(images).allclose(target(images))
    assert "'state_dict_ema'" in inputs.notes[0]
    assert load(path, weights="state_dict", input_shape="1x16x16", **options)(images).eq(0.25).all()


def test_the_faint_logits_of_a_known_architecture_stay_logits(target, load):
    weights = {key: value * 0 for key, value in target.network().state_dict().items()}
    *_, bias = weights.values()
    bias += torch.tensor([0.1, 0.2, 0.3, 0.9])
    loaded = load(weights, arch="lenet5-fifth", input_shape="1x16x16")
    assert loaded(torch.zeros(1, 1, 16, 16))[0].allclose(bias.softmax(0))


def test_whole_modules_in_a_checkpoint(load):
    target = load({"model": network(2), "ema": network(1), "loss": nn.MSELoss()}, input_shape="1x2x2")
    assert target.backend.weights()["1.bias"].eq(1).all()
    assert "'ema', not its 'model'" in target.notes[0]
    with pytest.raises(InputError, match="--weights is for a checkpoint"):
        load(network(1), weights="ema")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.bin", b"\x1c\0\0\0TFL3", "TensorFlow Lite.*tf2onnx"),
        ("model.onnx", b"\x89HDF\r\n", "Keras model in HDF5"),
        ("model.keras", b"PK\x03\x04", "Keras"),
        ("model.mlmodel", b"\x08\x04", "Core ML"),
        ("frozen.pb", b"\x0a\x33", "TensorFlow graph"),
        ("model.xml", b'<?xml version="1.0"?>\n<net name="m">', "OpenVINO"),
        ("model.pkl", b"\x80\x04\x95" + pickle.dumps("sklearn.svm._classes"), "scikit-learn.*skl2onnx"),
        ("folder/saved_model.pb", b"\x08\x01", "SavedModel.*--saved-model"),
        ("folder/__0_0.distcp", b"PK", "sharded torch checkpoint"),
    ],
)
def test_other_formats_are_named(name, content, message, tmp_path, load):
    (tmp_path / "folder").mkdir()
    (tmp_path / name).write_bytes(content)
    for path in {name, name.partition("/")[0]}:
        with pytest.raises(InputError, match=message):
            load(tmp_path / path)


def test_a_torch_file_is_read_whatever_its_name(target, tmp_path, load):
    torch.save(target.network().state_dict(), tmp_path / "model.h5")
    assert load(tmp_path / "model.h5", arch="lenet5-fifth", input_shape="1x16x16").classes == 4
