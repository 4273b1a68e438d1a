import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cloneward.data import row_cache
from cloneward.data.row_cache import RowCache
from cloneward.errors import IncompleteError
from cloneward.randomness import generator

IMAGES = torch.rand(22, 3, 5, 5, generator=generator(0))


class Network:
    def __init__(self, seconds=0):
        self.batches, self.seconds = [], seconds

    def __call__(self, images):
        self.batches.append(len(images))
        time.sleep(self.seconds)
        return images.mean((2, 3))


def rows(cache, network, images=IMAGES, name="a"):
    return cache.rows(name, images, network, torch.float32, 4)


@pytest.fixture
def cache(tmp_path):
    return RowCache.open(tmp_path / "rows.sqlite")


def test_rows_are_the_same_with_and_without_a_file(cache):
    for where in (RowCache(), cache, cache):
        assert rows(where, Network()).equal(IMAGES.mean((2, 3)))


def test_an_image_is_computed_once_for_each_network(cache):
    network = Network()
    rows(cache, network, IMAGES[:8])
    again = IMAGES[[9, 3, 9, 0, 9]]
    assert rows(cache, network, again).equal(again.mean((2, 3)))
    assert network.batches == [4, 4, 4]
    rows(cache, network, IMAGES[:8], name="b")
    assert len(network.batches) == 5


def test_two_askers_share_the_work(cache):
    networks = [Network(0.05), Network(0.05)]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda network: rows(cache, network), networks)
    assert first.equal(second)
    assert all(network.batches for network in networks)
    assert sum(len(network.batches) for network in networks) == 6


def test_takes_over_from_an_asker_who_died(cache, monkeypatch):
    with pytest.raises(ZeroDivisionError):
        rows(cache, lambda images: 1 / 0)
    monkeypatch.setattr(row_cache, "_CLAIM_SECONDS", 0.05)
    assert rows(cache, Network()).equal(IMAGES.mean((2, 3)))


def test_a_file_that_is_no_cache_is_named_and_left_alone(cache):
    cache.path.write_bytes(content := b"not a database" * 100)
    with pytest.raises(IncompleteError, match=r"rows\.sqlite"):
        RowCache.open(cache.path)
    assert cache.path.read_bytes() == content
