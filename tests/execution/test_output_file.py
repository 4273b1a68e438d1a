"""`train`, `harden` and `export` lose no model that they did not make."""

from dataclasses import replace

import pytest

import cloneward
from cloneward.storage.output_file import open_output_file

TINY = {"arch": "lenet5-fifth", "epochs": 1}


@pytest.fixture
def data(dataset):
    return replace(dataset, train=dataset.train[:100], test=dataset.test[:20])


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_only_the_same_command_replaces_a_model(data, tmp_path):
    out = tmp_path / "model.safetensors"
    cloneward.train(data, out, **TINY)
    assert not any("replaced" in note for note in cloneward.train(data, out, **TINY).notes)
    assert names(tmp_path) == [out.name]

    changes = [{"data": data, "seed": 1}, {"data": replace(data, train=data.train[1:]), "seed": 1}]
    for number, change in enumerate(changes, 1):
        before, aside = out.read_bytes(), tmp_path / f"model.replaced-{number}.safetensors"
        assert str(aside) in cloneward.train(out=out, **TINY, **change).notes[-1]
        assert aside.read_bytes() == before != out.read_bytes()


def test_a_hardened_model_is_set_aside_by_another_command(target, data, tmp_path):
    out = tmp_path / "hard.safetensors"
    for _ in range(2):
        cloneward.harden(target, data, out, defense="label-only", key_file=tmp_path / "key")
    assert names(tmp_path) == [out.name, "key"]
    assert any("replaced-1" in note for note in cloneward.harden(target, data, out, defense="top-k").notes)
    cloneward.train(data, out, **TINY)
    aside = tmp_path / "hard.replaced-2.safetensors"
    assert cloneward.load(aside).defense.name == "top-k" and aside.stat().st_mode & 0o077 == 0


def test_an_export_keeps_the_file_that_was_there(target, tmp_path):
    out = tmp_path / "original.onnx"
    out.write_bytes(b"the only copy")
    assert "original.replaced-1.onnx" in cloneward.export(target, out).notes[-1]
    cloneward.export(target, out)
    assert names(tmp_path) == [out.name, "original.replaced-1.onnx"]
    assert (tmp_path / "original.replaced-1.onnx").read_bytes() == b"the only copy"


def test_a_command_that_fails_moves_nothing(tmp_path):
    (tmp_path / "out.onnx").write_bytes(b"mine")
    with pytest.raises(cloneward.InputError):
        cloneward.export("missing.safetensors", tmp_path / "out.onnx")
    assert names(tmp_path) == ["out.onnx"]


def test_two_commands_cannot_share_a_file(target, data, tmp_path):
    out = tmp_path / "model.safetensors"
    with open_output_file(out, ".safetensors", []):
        with pytest.raises(cloneward.InputError, match="in use"):
            cloneward.train(data, out, **TINY)
        with pytest.raises(cloneward.InputError, match="in use"):
            cloneward.harden(target, data, out)


def test_an_input_is_not_replaced_under_another_name(data, tmp_path):
    (tmp_path / "link.safetensors").symlink_to("model.safetensors")
    with pytest.raises(cloneward.InputError, match="is an input"):
        cloneward.harden(tmp_path / "link.safetensors", data, tmp_path / "model.safetensors")


def test_a_trained_model_keeps_its_class_names(data, tmp_path):
    cloneward.train(data, tmp_path / "model.safetensors", **TINY)
    assert cloneward.load(tmp_path / "model.safetensors").class_names == ("top", "bottom", "left", "right")
