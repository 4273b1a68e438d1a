import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cloneward.data import cache as row_cache
from cloneward.data.cache import RowCache, image_digests, padded, users_cache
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
    return cache.rows(
        name, image_digests(images), lambda new: padded(network, images[new], 4), torch.float32, 4
    )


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


def test_a_bounded_cache_drops_its_oldest_rows(tmp_path):
    cache, computed = RowCache.open(tmp_path / "rows.sqlite", 200_000), []
    for name in [*range(50), 49, 0]:
        cache.values("a", [bytes([name])], lambda _, name=name: computed.append(name) or [bytes(20_000)], 1)
    assert computed == [*range(50), 0] and cache.path.stat().st_size < 260_000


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


def test_a_file_that_is_no_cache_is_set_aside(cache, caplog):
    cache.path.write_bytes(content := b"not a database" * 100)
    assert rows(RowCache.open(cache.path), Network()).equal(IMAGES.mean((2, 3)))
    assert cache.path.with_name("rows.replaced-1.sqlite").read_bytes() == content
    assert "rows.sqlite was damaged" in caplog.text and cache.path.stat().st_mode & 0o077 == 0


def test_only_a_damaged_row_is_computed_again(cache):
    right, network = rows(cache, Network()), Network()
    cache.path.write_bytes(cache.path.read_bytes().replace(right[5].numpy().tobytes(), b"\xff" * 12))
    assert rows(cache, network).equal(right) and rows(cache, network).equal(right)
    assert network.batches == [4]


def test_no_damage_gives_a_wrong_row_or_an_error(cache):
    right, whole, rng = rows(cache, Network()), cache.path.read_bytes(), random.Random(0)
    used = [place for place, byte in enumerate(whole) if byte]
    for place in [*range(16, 100), *rng.sample(used, 150)]:
        cache.path.write_bytes(whole[:place] + bytes([rng.randrange(256)]) + whole[place + 1 :])
        assert rows(cache, Network()).equal(right), place
    for length in (50, 4096, 6000):
        cache.path.write_bytes(whole[:length])
        assert rows(cache, Network()).equal(right), length


def test_a_full_disk_is_not_taken_for_damage(cache, monkeypatch):
    def overflow(rows, most_bytes, database):
        database.execute("PRAGMA max_page_count = 1")
        database.execute("INSERT INTO rows VALUES (1, 0, zeroblob(100000))")

    monkeypatch.setattr(row_cache, "_store", overflow)
    with pytest.raises(IncompleteError, match="Free some space"):
        rows(cache, Network())
    assert list(cache.path.parent.iterdir()) == [cache.path]


def test_the_users_cache_is_left_alone_once_its_disk_is_full(monkeypatch, caplog):
    def overflow(*given):
        raise OSError("No space left on device")

    monkeypatch.setattr(row_cache, "_store", overflow)
    for _ in range(2):
        assert rows(users_cache(), Network()).equal(IMAGES.mean((2, 3)))
    assert caplog.text.count("No space left") == 1
