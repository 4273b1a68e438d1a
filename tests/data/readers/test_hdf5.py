import sys

import h5py
import pytest
from data_forms import COLOUR, LABELS, NAMES, class_folders, expected, pairs

from cloneward.data.load import open_data
from cloneward.errors import InputError

ARRAYS = (COLOUR[:9], LABELS[:9], COLOUR[9:], LABELS[9:])


def write(path, arrays):
    with h5py.File(path, "a") as file:
        file.update(arrays)
    return path


@pytest.mark.parametrize(
    "places",
    [
        "a.h5:train/data a.h5:train/target a.h5:test/data a.h5:test/target",
        "a.hdf5:pets/X_train a.hdf5:pets/y_train a.hdf5:pets/X_test a.hdf5:pets/y_test",
        "train.h5:images train.h5:labels test.h5:images test.h5:labels",
        "p_train_x.h5:x p_train_y.h5:y p_test_x.h5:x p_test_y.h5:y",
    ],
)
def test_layouts(tmp_path, places):
    for place, array in zip(places.split(), ARRAYS, strict=True):
        name, key = place.split(":")
        write(tmp_path / name, {key: array})
    data = open_data(tmp_path)
    assert (pairs(data.train), pairs(data.test)) == (expected(*ARRAYS[:2]), expected(*ARRAYS[2:]))


def test_class_names_and_unused_arrays(tmp_path):
    write(tmp_path / "train.h5", {"x": COLOUR[:9], "y": LABELS[:9], "class_names": NAMES, "ages": LABELS})
    write(tmp_path / "test.h5", {"x": COLOUR[9:], "y": LABELS[9:], "class_names": NAMES})
    write(tmp_path / "test_blurred.h5", {"x": COLOUR, "y": LABELS})
    data = open_data(tmp_path)
    assert (data.class_names, len(data.test)) == (NAMES, 3)
    assert "test_blurred" in data.notes[0] and "ages" in data.notes[0]


def test_a_model_beside_class_folders_is_not_the_data(tmp_path):
    write(class_folders(tmp_path) / "model.h5", {"x": COLOUR.repeat(20, 0)})
    data = open_data(tmp_path)
    assert data.class_names == NAMES and "model.h5" in data.notes[0]


def test_faults_are_named(tmp_path, monkeypatch):
    path = write(tmp_path / "a.h5", {"weights": COLOUR, "bias": LABELS})
    with pytest.raises(InputError, match=r"keys \(bias, weights"):
        open_data(path)
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (10**7, 28, 28), "u1", chunks=True)
    with pytest.raises(InputError, match="200 times its size"):
        open_data(path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InputError, match=r"Cannot read .*a\.h5 as HDF5"):
        open_data(path)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(InputError, match=r"cloneward\[hdf5\]"):
        open_data(path)
