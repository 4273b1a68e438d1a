import io
import json
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_forms import COLOUR, LABELS, expected, pairs
from PIL import Image

from cloneward.data.load import open_data
from cloneward.errors import InputError

NAMES = ("dog", "cat", "bird")


def write_shard(path, images, labels):
    cells = []
    for image in images:
        Image.fromarray(image).save(stream := io.BytesIO(), "PNG")
        cells.append({"bytes": stream.getvalue(), "path": None})
    features = {"img": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": NAMES}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"img": cells, "label": labels}, metadata=metadata), path)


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
