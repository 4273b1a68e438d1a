import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_forms import COLOUR, GREY, LABELS, NAMES, expected, image_table, pairs, write_shard

from cloneward.data.load import open_data, open_images
from cloneward.errors import InputError


def test_shards_splits_and_class_names(tmp_path):
    for name, rows in (("train-00000", slice(5)), ("train-00001", slice(5, 9)), ("validation", slice(9, 12))):
        write_shard(tmp_path / f"data/{name}-of-00002.parquet", COLOUR[rows], LABELS[rows])
    write_shard(tmp_path / "data/test-00000-of-00001.parquet", COLOUR[:2], [-1, -1])
    data = open_data(tmp_path)
    assert data.class_names == NAMES
    assert pairs(data.train) == expected(COLOUR[:9], LABELS[:9])
    assert pairs(data.test) == expected(COLOUR[9:], LABELS[9:])


def test_faults_are_named(tmp_path, monkeypatch):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"image": [b"junk"], "label": [0]}), path)
    with pytest.raises(InputError, match=r"row 0 of .*a\.parquet is damaged"):
        open_data(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"Cannot read .*a\.parquet"):
        open_data(path)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"cloneward\[parquet\]"):
        open_data(path)


def test_a_set_that_hugging_face_saved_to_disk(tmp_path):
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    for split, rows in (("train", slice(9)), ("test", slice(9, 12))):
        (tmp_path / split).mkdir()
        (tmp_path / split / "state.json").write_text("{}")
        table = image_table(COLOUR[rows], 2 - LABELS[rows], NAMES[::-1])
        with pa.ipc.new_stream(tmp_path / split / "data-00000-of-00001.arrow", table.schema) as writer:
            writer.write_table(table)
    data = open_data(tmp_path)
    assert (data.class_names, data.notes) == (NAMES[::-1], ())
    assert pairs(data.test) == expected(COLOUR[9:], 2 - LABELS[9:])


def test_pixels_in_lists_or_in_columns(tmp_path):
    square = GREY[:, :, :6]
    columns = {f"pixel{n}": values for n, values in enumerate(square.reshape(12, -1).T)}
    for table, images in (({"image": COLOUR.tolist()}, COLOUR), (columns, square)):
        pq.write_table(pa.table({**table, "label": LABELS}), tmp_path / "a.parquet")
        assert pairs(open_images(tmp_path)) == expected(images)


def test_a_column_of_splits(tmp_path):
    table = image_table(COLOUR, LABELS).append_column("split", [["train"] * 9 + ["test"] * 3])
    pq.write_table(table, tmp_path / "a.parquet")
    assert pairs(open_data(tmp_path).test) == expected(COLOUR[9:], LABELS[9:])
