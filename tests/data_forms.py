"""One small image set, and writers that save it in each form."""

import gzip
import io
import json
import struct
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

from cloneward.data.readers.filesystem import File

NAMES = ("bird", "cat", "dog")
LABELS = np.arange(12) % 3
COLOUR = np.random.default_rng(0).integers(0, 256, (12, 6, 8, 3), np.uint8)
GREY = COLOUR[..., 0]


def nchw(images):
    return torch.from_numpy(np.array(images[:, None] if images.ndim == 3 else images.transpose(0, 3, 1, 2)))


def pairs(images):
    """Each image with its label, in no order."""
    return sorted(
        zip((pixels.numpy().tobytes() for pixels in images.pixels), images.labels.tolist(), strict=True)
    )


def expected(images=COLOUR, labels=LABELS):
    return sorted(zip((pixels.numpy().tobytes() for pixels in nchw(images)), map(int, labels), strict=True))


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def class_folders(root, images=COLOUR, labels=LABELS, names=NAMES):
    for row, (image, label) in enumerate(zip(images, labels, strict=True)):
        save(root / names[label] / f"{row:02}.png", image)
    return root


def idx_bytes(array):
    code = {"u1": 0x08, "i1": 0x09, "i2": 0x0B, "i4": 0x0C, "f4": 0x0D, "f8": 0x0E}[array.dtype.str[1:]]
    header = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def idx_files(packed=True):
    """MNIST's four files by name, with the first nine images for training."""
    files = {}
    for split, rows in (("train", slice(9)), ("t10k", slice(9, None))):
        files[f"{split}-images-idx3-ubyte"] = idx_bytes(GREY[rows])
        files[f"{split}-labels-idx1-ubyte"] = idx_bytes(LABELS[rows].astype(np.uint8))
    return {f"{name}.gz": gzip.compress(content) for name, content in files.items()} if packed else files


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def in_memory(name, content):
    return File(PurePosixPath(name), name, len(content), lambda: io.BytesIO(content))


def image_table(images, labels, names=NAMES):
    """As Hugging Face stores an image set."""
    cells = []
    for image in images:
        Image.fromarray(image).save(stream := io.BytesIO(), "PNG")
        cells.append({"bytes": stream.getvalue(), "path": None})
    features = {"img": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": names}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    return pa.table({"img": cells, "label": labels}, metadata=metadata)


def write_shard(path, images, labels, names=NAMES):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(image_table(images, labels, names), path)
