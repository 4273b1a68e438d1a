"""Each refusal comes from a header, before the content is touched: these files have none to speak of."""

import gzip
import io
import struct
import tarfile
import zipfile
import zlib

import numpy as np
import pytest
from data_forms import COLOUR, class_folders

from cloneward import limits
from cloneward.data.load import open_data
from cloneward.data.resize import ResizeSpec
from cloneward.errors import InputError
from cloneward.limits import Memory
from cloneward_runtime.shape import ImageShape


def png_header(height, width):
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0), b"IDAT")
    framed = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize("size", [(1, 40_000), (13_000, 13_000), (30_000, 30_000)])
def test_image_size(tmp_path, size):
    (tmp_path / "huge.png").write_bytes(png_header(*size))
    with pytest.raises(InputError, match=r"huge\.png .*150,000,000"):
        open_data(tmp_path)


def test_model_input_size():
    with pytest.raises(InputError, match="1 to 4,096"):
        ResizeSpec(ImageShape(3, 5000, 5000))


def test_class_count():
    count = limits.MAX_CLASSES + 1
    with pytest.raises(InputError, match="100,001 classes, and the limit is 100,000"):
        open_data((np.zeros((count, 1, 1), np.uint8), np.arange(count)))


def test_expansion_of_tar_and_gzip(tmp_path):
    entry = tarfile.TarInfo("a.png")
    entry.size = 2**32
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(entry.tobuf()))
    (tmp_path / "a-idx3-ubyte.gz").write_bytes(gzip.compress(struct.pack(">4I", 0x803, 10**7, 28, 28)))
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="200 times its size"):
            open_data(path)


@pytest.mark.parametrize("name", ["a.zip", "a.npz"])
def test_expansion_of_zip(tmp_path, name):
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        archive.writestr("x.npy", b"")
        archive.getinfo("x.npy").file_size = 2**30
    with pytest.raises(InputError, match="200 times its size"):
        open_data(tmp_path / name)


def test_an_array_that_claims_more_than_it_holds(tmp_path):
    header = {"descr": "u1", "fortran_order": False, "shape": (10**9, 28, 28)}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
    (tmp_path / "x.npy").write_bytes(stream.getvalue())
    with pytest.raises(InputError, match="cut short"):
        open_data(tmp_path)


def test_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "machine_memory", lambda: Memory(10**8, 10**8))
    for source in (class_folders(tmp_path), COLOUR):
        with pytest.raises(InputError, match=r"12 images of 3x4000x4000 would take 576\.0 MB"):
            open_data(source, ResizeSpec(ImageShape(3, 4000, 4000)))
