"""Cut the demo's sample from Fashion-MNIST: the first images of each class, in their published order.

Usage: python scripts/make_demo_sample.py [FOLDER]
The default folder is where Debian's dataset-fashion-mnist package puts the IDX files.
"""

import sys

import numpy as np

from cloneward.data.downloads import FASHION_CLASSES
from cloneward.data.images import Images
from cloneward.data.load import DEMO_SAMPLE, open_data

PER_CLASS = {"train": 500, "test": 200}


def first_of_each_class(images: Images, count: int) -> tuple[np.ndarray, np.ndarray]:
    labels = np.asarray(images.labels)
    rows = np.sort(np.concatenate([np.flatnonzero(labels == label)[:count] for label in np.unique(labels)]))
    return images.pixels.numpy()[rows, 0], labels[rows].astype(np.uint8)


def main(folder: str = "/usr/share/datasets/fashion-mnist") -> None:
    data = open_data(folder)
    arrays = {"class_names": np.array(FASHION_CLASSES)}
    for split, count in PER_CLASS.items():
        arrays[f"x_{split}"], arrays[f"y_{split}"] = first_of_each_class(getattr(data, split), count)
    np.savez_compressed(DEMO_SAMPLE, **arrays)
    print(f"Wrote {DEMO_SAMPLE}: {DEMO_SAMPLE.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:2])
