"""Public data sets by name, downloaded once into the cache and checked against their SHA-256."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from cloneward.errors import InputError
from cloneward.progress import ProgressCallback

FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


class Download(NamedTuple):
    """Where a public data set's files are published, and the SHA-256 of each."""

    mirrors: tuple[str, ...]
    checksums: Mapping[str, str]
    class_names: tuple[str, ...] | None = None


DOWNLOADS = {
    "mnist": Download(
        (
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
        ),
        {
            "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        },
    ),
    "fashion-mnist": Download(
        (
            "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        ),
        {
            "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        },
        FASHION_CLASSES,
    ),
    "cifar10": Download(
        ("https://www.cs.toronto.edu/~kriz/",),
        {"cifar-10-binary.tar.gz": "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"},
    ),
    "cifar100": Download(
        ("https://www.cs.toronto.edu/~kriz/",),
        {"cifar-100-binary.tar.gz": "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"},
    ),
}


def cache_folder() -> Path:
    """Return the folder in which downloads are kept."""
    import pooch

    return Path(os.environ.get("CLONEWARD_DATA") or pooch.os_cache("cloneward")).expanduser()


def results_folder() -> Path:
    """Return the folder for what a command has worked out, and the next need not."""
    return Path(os.environ.get("CLONEWARD_CACHE") or cache_folder()).expanduser()


def download_named(text: str) -> str | None:
    """Return the key of `DOWNLOADS` that a spelling such as `CIFAR-10` or `FashionMNIST` means."""
    spellings = {name.replace("-", ""): name for name in DOWNLOADS}
    spellings |= dict.fromkeys(("fashion", "fmnist"), "fashion-mnist")
    return spellings.get(re.sub(r"[-_ ]", "", text.lower()))


def fetch(name: str, progress: ProgressCallback) -> list[Path]:
    """Return the files of a public data set, downloading those that the cache lacks."""
    import httpx
    import pooch

    def receive(url: str, path: str, _: object) -> None:
        """pooch's own downloader reports its progress only to tqdm."""
        task = f"Downloading {Path(url).name}"
        with httpx.stream("GET", url, follow_redirects=True, timeout=20) as got, Path(path).open("wb") as out:
            total = int(got.raise_for_status().headers.get("content-length", 0))
            for chunk in got.iter_bytes(2**16):
                out.write(chunk)
                progress(task, got.num_bytes_downloaded / total if total else 0.0)
        progress(task, 1.0)

    pooch.get_logger().setLevel("WARNING")  # it prints each download, and `progress` tells of those
    download, folder = DOWNLOADS[name], cache_folder() / name
    for file, checksum in download.checksums.items():
        for mirror in download.mirrors:
            try:
                pooch.retrieve(mirror + file, f"sha256:{checksum}", file, folder, downloader=receive)
                break
            except httpx.RequestError:
                reason = "the connection failed, so this machine may be offline"
            except httpx.HTTPStatusError as error:
                reason = f"the server answered {error.response.status_code}"
            except (OSError, ValueError) as error:
                reason = getattr(error, "strerror", None) or "what arrived has the wrong checksum"
        else:
            raise InputError(
                f"Cannot download {download.mirrors[0]}{file}: {reason}. Try again, put the file "
                f"in {folder} (CLONEWARD_DATA moves that), or give the path of a copy of {name}."
            )
    return [folder / file for file in download.checksums]
