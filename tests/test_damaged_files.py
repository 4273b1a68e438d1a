"""A damaged model file or checkpoint is never taken for a good one."""

from contextlib import suppress
from pathlib import Path

import pytest
import torch

import cloneward
from cloneward.models.training.supervised import Checkpoint
from cloneward.storage.weights import read_safetensors, read_state, write_state, write_weights

FIXTURES = Path(__file__).parent / "fixtures"


def damaged(path, step):
    """The file with one bit turned over, at one place after another."""
    content = path.read_bytes()
    for place in range(0, len(content), step):
        path.write_bytes(content[:place] + bytes([content[place] ^ 16]) + content[place + 1 :])
        yield place


def test_a_model_file_is_whole_or_refused(tmp_path):
    path, header = tmp_path / "model.safetensors", {"format": 1, "strength": 0.25, "names": ["é", "b"]}
    tensors = {
        "a": torch.rand(2, 3),
        "b": torch.tensor(True),
        "c": torch.ones(2).bfloat16(),
        "d": torch.ones(0),
    }
    write_weights(path, header, tensors)
    assert read_safetensors(path)[0] == header
    for _ in damaged(path, 1):
        with suppress(cloneward.InputError):
            found, read = read_safetensors(path)
            assert found is None or header.items() <= found.items()
            torch.testing.assert_close(read, tensors, atol=0, rtol=0)


def test_a_stored_checksum_still_holds_and_shows_damage(tmp_path):
    stored, path = FIXTURES / "hardened-1-checksum.safetensors", tmp_path / "hardened.safetensors"
    assert cloneward.load(stored).digest() == cloneward.load(FIXTURES / "hardened-1.safetensors").digest()
    path.write_bytes(stored.read_bytes()[:-64] + bytes(64))
    with pytest.raises(cloneward.InputError, match=r"hardened.safetensors is damaged.*checksum"):
        cloneward.load(path)


def test_work_in_progress_is_whole_or_done_again(tmp_path):
    weights = torch.rand(16)
    write_state(tmp_path / "state", {"weights": weights, "queries": 300})
    for place in damaged(tmp_path / "state", 3):
        if saved := read_state(tmp_path / "state"):
            assert saved["queries"] == 300 and torch.equal(saved["weights"], weights), place


def test_a_damaged_training_checkpoint_is_refused(tmp_path):
    network, path = torch.nn.Linear(100, 100), tmp_path / "checkpoint"
    checkpoint = Checkpoint(path, {}, network, [torch.optim.SGD(network.parameters())])
    checkpoint.save(5)
    assert checkpoint.resume() == 5
    path.write_bytes(path.read_bytes()[:20_000] + bytes(4096) + path.read_bytes()[24_096:])
    with pytest.raises(cloneward.InputError, match="is damaged"):
        checkpoint.resume()
