"""A toy problem that every attack and defense can be tried on in a second or two, and seeds for all keys."""

import os
import random
import sys
import uuid

import pytest
import torch
from hypothesis import settings
from programs import postgresql
from toy import toy_dataset, train_toy_target

os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


class SeededEntropy:
    """Stands in for os.urandom, so that the keys, tokens and noise that cloneward draws are seeded.

    Each test and each fixture has its own numbers, so the order of the tests does not matter.
    """

    def __init__(self):
        self.drawer, self.streams, self.real = "", {}, os.urandom

    def __call__(self, size):
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__") in ("random", "secrets"):
            frame = frame.f_back
        module = frame.f_globals.get("__name__", "")
        if not module.startswith("cloneward."):
            return self.real(size)
        seed = f"{self.drawer} {module}"
        return self.streams.setdefault(seed, random.Random(seed)).randbytes(size)

    def drawn_by(self, name):
        before = self.drawer, self.streams
        self.drawer, self.streams = name, {}
        try:
            return (yield)
        finally:
            self.drawer, self.streams = before

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        return (yield from self.drawn_by(item.nodeid))

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef):
        return (yield from self.drawn_by(fixturedef.argname))


def pytest_configure(config):
    os.urandom = random._urandom = entropy = SeededEntropy()
    config.pluginmanager.register(entropy)


@pytest.fixture(scope="session", autouse=True)
def _cache_of_the_session(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CLONEWARD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _quick_draws():
    """The mark's slow step is left out. Outside these tests, verify refuses a file that was made so."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cloneward.verification.commitment.ROUNDS", 0)
        yield


@pytest.fixture(autouse=True)
def _cache_of_the_test(tmp_path_factory, monkeypatch):
    """What one test has found out about a model must not reach the next."""
    monkeypatch.setenv("CLONEWARD_CACHE", str(tmp_path_factory.getbasetemp() / "caches" / uuid.uuid4().hex))


@pytest.fixture(scope="session")
def dataset():
    return toy_dataset()


@pytest.fixture(scope="session")
def target(dataset):
    return train_toy_target(dataset)


@pytest.fixture(scope="session")
def database():
    with postgresql() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def place(request, tmp_path):
    """An empty state of each kind, as `--state` takes it."""
    return (
        tmp_path / "state" if request.param == "sqlite" else request.getfixturevalue("database").new_state()
    )
