import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from data_forms import GREY, LABELS, expected, idx_files, pairs, write_files

from cloneward.data.downloads import DOWNLOADS, FASHION_CLASSES, Download, download_named
from cloneward.data.load import DEMO_SAMPLE, open_data
from cloneward.errors import InputError

FILES = idx_files()


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def go_offline(tmp_path, monkeypatch):
    """Serves a small `mnist` on loopback, behind a mirror that lacks it, until it is called."""
    server = HTTPServer(("127.0.0.1", 0), partial(Quiet, directory=write_files(tmp_path / "host", FILES)))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/"
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in FILES.items()}
    monkeypatch.setitem(DOWNLOADS, "mnist", Download((url + "gone/", url), checksums))
    monkeypatch.setenv("CLONEWARD_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)

    def stop():
        server.shutdown()
        server.server_close()

    yield stop
    stop()


def test_downloaded_once_and_quietly(go_offline, tmp_path, capfd):
    reports = []
    data = open_data("MNIST", progress=lambda *report: reports.append(report))
    assert (data.name, pairs(data.test)) == ("mnist", expected(GREY[9:], LABELS[9:]))
    assert {path.name for path in (tmp_path / "cache/mnist").iterdir()} == set(FILES)
    assert reports[-1] == ("Downloading t10k-labels-idx1-ubyte.gz", 1.0)
    assert capfd.readouterr() == ("", "")
    go_offline()
    assert open_data("mnist").test.digest() == data.test.digest()


def test_a_wrong_checksum_is_refused_and_not_kept(go_offline, tmp_path):
    (tmp_path / "host/train-images-idx3-ubyte.gz").write_bytes(b"a login page")
    with pytest.raises(InputError, match="wrong checksum"):
        open_data("mnist")
    assert not list((tmp_path / "cache/mnist").iterdir())


def test_a_damaged_copy_in_the_cache_is_replaced(go_offline, tmp_path):
    write_files(tmp_path / "cache/mnist", dict.fromkeys(FILES, b"half"))
    assert len(open_data("mnist").train) == 9


def test_offline_says_where_the_file_goes(go_offline):
    go_offline()
    with pytest.raises(InputError, match=r"may be offline.*put the file in .*cache/mnist"):
        open_data("mnist")


def test_spellings():
    spellings = ["FashionMNIST", "fashion_mnist", "CIFAR-10", "cifar_100", "cifar"]
    assert list(map(download_named, spellings)) == [
        "fashion-mnist",
        "fashion-mnist",
        "cifar10",
        "cifar100",
        None,
    ]


def test_the_demo_sample_ships_with_its_licence():
    data = open_data("demo")
    assert (data.class_names, data.test.shape) == (FASHION_CLASSES, (1, 28, 28))
    assert data.train.labels.bincount().tolist() == [500] * 10
    assert data.test.labels.bincount().tolist() == [200] * 10
    assert "Zalando" in DEMO_SAMPLE.with_name("LICENSE").read_text()
