import contextlib
import gzip

import numpy as np
import pytest
from data_forms import GREY, LABELS, expected, idx_bytes, idx_files, in_memory, pairs, write_files
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from cloneward.data.load import open_data
from cloneward.data.readers.named_arrays import read_idx
from cloneward.errors import InputError

ARRAYS = arrays(st.sampled_from(["u1", "i1", "i2", "i4", "f4", "f8"]), array_shapes(max_dims=4, max_side=3))


@pytest.mark.parametrize(
    "files",
    [
        idx_files(),
        idx_files(packed=False),
        {f"MNIST/raw/{name}": content for name, content in (idx_files() | idx_files(packed=False)).items()},
        {name.replace("-idx", ".idx"): content for name, content in idx_files(packed=False).items()},
        {f"{name}.gz": content for name, content in idx_files(packed=False).items()},
    ],
    ids=["packed", "plain", "torchvision", "dotted", "unpacked by a browser"],
)
def test_folders(tmp_path, files):
    data = open_data(write_files(tmp_path, files))
    assert (pairs(data.train), pairs(data.test)) == (
        expected(GREY[:9], LABELS[:9]),
        expected(GREY[9:], LABELS[9:]),
    )


def test_one_file_finds_its_labels(tmp_path):
    data = open_data(write_files(tmp_path, idx_files()) / "t10k-images-idx3-ubyte.gz")
    assert pairs(data.test) == expected(GREY[9:], LABELS[9:])


def test_two_sets_are_not_mixed(tmp_path):
    for name in ("digits", "fashion"):
        write_files(tmp_path / name, idx_files())
    with pytest.raises(InputError, match="several data sets"):
        open_data(tmp_path)


@given(ARRAYS, st.booleans())
def test_round_trip(array, packed):
    content = gzip.compress(idx_bytes(array)) if packed else idx_bytes(array)
    read = read_idx(in_memory("a", content))
    assert read.shape == array.shape
    assert np.array_equal(read, array, equal_nan=True)


@given(ARRAYS, st.booleans(), st.data())
def test_a_file_cut_anywhere_is_named(array, packed, data):
    content = gzip.compress(idx_bytes(array)) if packed else idx_bytes(array)
    with pytest.raises(InputError, match="cut-file"):
        read_idx(in_memory("cut-file", content[: data.draw(st.integers(0, len(content) - 1))]))


@given(st.integers(1, 4), st.binary(max_size=40))
def test_any_header_is_refused_or_accounts_for_every_byte(axes, rest):
    with contextlib.suppress(InputError):
        assert read_idx(in_memory("a", bytes([0, 0, 8, axes]) + rest)).size == len(rest) - 4 * axes
