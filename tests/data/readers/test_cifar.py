import pickle
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from data_forms import NAMES, in_memory, write_files
from hypothesis import given
from hypothesis import strategies as st

from cloneward.data.load import open_data
from cloneward.data.readers.named_arrays import read_cifar_files
from cloneward.data.readers.parts import Source
from cloneward.errors import InputError

ROWS = np.random.default_rng(0).integers(0, 256, (6, 3072), np.uint8)
LABELS = [0, 1, 2, 2, 1, 0]


def python2_batch(rows, labels, key=b"labels"):
    """The opcodes that Python 2 wrote into the published files."""

    def text(value):
        return b"U" + bytes([len(value)]) + value

    array = (
        b"cnumpy.core.multiarray\n_reconstruct\nq\x03cnumpy\nndarray\nq\x04K\x00\x85U\x01b\x87Rq\x05(K\x01"
    )
    array += (
        struct.pack("<cHcH", b"M", len(rows), b"M", 3072) + b"\x86cnumpy\ndtype\nq\x06U\x02u1K\x00K\x01\x87R"
    )
    array += b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T" + struct.pack("<I", rows.size)
    listed = b"]q\x09(" + b"".join(b"K" + bytes([label]) for label in labels) + b"e"
    fields = text(b"data") + b"q\x02" + array + rows.tobytes() + b"tb" + text(key) + b"q\x08" + listed
    return b"\x80\x02}q\x01(" + fields + text(b"batch_label") + text(b"batch 1 of 5") + b"u."


def binary_batch(rows, *labels):
    return np.column_stack([*np.array(labels, np.uint8), rows]).tobytes()


VERSIONS = {
    "cifar-10-batches-py": {
        "data_batch_1": python2_batch(ROWS[:2], LABELS[:2]),
        "data_batch_2": python2_batch(ROWS[2:4], LABELS[2:4]),
        "test_batch": python2_batch(ROWS[4:], LABELS[4:]),
        "batches.meta": pickle.dumps({"num_cases_per_batch": 2, "label_names": NAMES, "num_vis": 3072}, 2),
        "readme.html": b"",
    },
    "cifar-100-python": {
        "train": python2_batch(ROWS[:4], LABELS[:4], b"fine_labels"),
        "test": python2_batch(ROWS[4:], LABELS[4:], b"fine_labels"),
        "meta": pickle.dumps({"fine_label_names": NAMES, "coarse_label_names": ["animal"]}, 2),
    },
    "cifar-10-batches-bin": {
        "data_batch_1.bin": binary_batch(ROWS[:4], LABELS[:4]),
        "test_batch.bin": binary_batch(ROWS[4:], LABELS[4:]),
        "batches.meta.txt": b"bird\ncat\ndog\n\n",
    },
    "cifar-100-binary": {
        "train.bin": binary_batch(ROWS[:4], [9] * 4, LABELS[:4]),
        "test.bin": binary_batch(ROWS[4:], [9] * 2, LABELS[4:]),
        "fine_label_names.txt": b"bird\ncat\ndog\n",
        "coarse_label_names.txt": b"animal\n",
    },
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*align")
def test_these_batches_are_real_pickles():
    batch = pickle.loads(python2_batch(ROWS, LABELS), encoding="bytes")
    assert np.array_equal(batch[b"data"], ROWS)
    assert batch[b"labels"] == LABELS


@pytest.mark.parametrize("version", VERSIONS)
def test_each_version_as_an_archive_and_unpacked(tmp_path, version):
    folder = write_files(tmp_path / version, VERSIONS[version])
    for source in (folder, shutil.make_archive(tmp_path / "cifar", "gztar", tmp_path, version)):
        data = open_data(source)
        assert (data.class_names, data.test.shape) == (NAMES, (3, 32, 32))
        for split, rows in ((data.train, slice(4)), (data.test, slice(4, 6))):
            assert np.array_equal(split.pixels.flatten(1), ROWS[rows])
            assert split.labels.tolist() == LABELS[rows]


@given(st.lists(st.integers(0, 999), min_size=1, max_size=6), st.integers(2, 5), st.permutations(range(4)))
def test_batches_saved_again_by_any_protocol_in_any_order(labels, protocol, order):
    rows = ROWS[: len(labels)].copy()
    fields = [(b"data", rows), (b"fine_labels", labels), (b"coarse_labels", [7]), (b"filenames", [b"a.png"])]
    content = pickle.dumps(dict(fields[place] for place in order), protocol)
    (split,) = read_cifar_files([in_memory("train", content)], Source("it"))
    assert np.array_equal(split.images.reshape(rows.shape), rows)
    assert list(split.labels) == labels


@given(st.sampled_from(["test_batch", "test_batch.bin"]), st.integers(1, 3000), st.binary(max_size=30))
def test_a_damaged_batch_is_named(name, cut, junk):
    whole = (VERSIONS["cifar-10-batches-py"] | VERSIONS["cifar-10-batches-bin"])[name]
    for content in (whole[:-cut], junk):
        with pytest.raises(InputError, match=name):
            list(read_cifar_files([in_memory(name, content)], Source("it")))


def test_code_in_a_pickle_never_runs(tmp_path):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "test_batch").write_bytes(pickle.dumps({"extra": Toucher(), "data": ROWS, "labels": LABELS}))
    assert open_data(tmp_path).test.labels.tolist() == LABELS
    assert not (tmp_path / "ran").exists()
