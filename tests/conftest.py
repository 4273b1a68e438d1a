"""A toy problem that every attack and defense can be tried on in a second or two."""

import os

import pytest
import torch
from hypothesis import settings
from toy import toy_dataset, train_toy_target

os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def dataset():
    return toy_dataset()


@pytest.fixture(scope="session")
def target(dataset):
    return train_toy_target(dataset)
