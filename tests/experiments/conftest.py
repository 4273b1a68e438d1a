import numpy as np
import pytest


@pytest.fixture(scope="session")
def data_dir(dataset, tmp_path_factory):
    """A little of the toy data under each name that an experiment uses."""
    folder = tmp_path_factory.mktemp("data")
    splits = {"train": dataset.train[:200], "test": dataset.test[:40]}
    arrays = {f"x_{name}": part.pixels for name, part in splits.items()}
    arrays |= {f"y_{name}": part.labels for name, part in splits.items()}
    for name in ("toy", "mnist", "fashion-mnist", "notmnist", "cifar10", "cifar100", "grocery"):
        np.savez(folder / f"{name}.npz", **arrays)
    return folder
