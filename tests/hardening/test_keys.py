import codecs
from concurrent.futures import ThreadPoolExecutor

import pytest

from cloneward.hardening.keys import obtain_key


@pytest.mark.parametrize("key", ["0123456789abcdef" * 4, "ein Schlüssel für später", "длинныйсекретныйключ"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("end", ["", "\r\n"])
def test_a_key_saved_again_with_a_mark_is_the_same_key(key, encoding, end, tmp_path):
    (tmp_path / "key").write_bytes(f"\ufeff{key}{end}".encode(encoding))
    assert obtain_key(tmp_path / "key") == key.encode()


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_needs_no_mark(encoding, tmp_path):
    (tmp_path / "key").write_bytes("0123456789abcdef\n".encode(encoding))
    assert obtain_key(tmp_path / "key") == b"0123456789abcdef"


@pytest.mark.parametrize(
    "key",
    [
        b"two lines of text\r\nmake one key",
        "ein Schlüssel für später".encode("cp1252"),
        bytes(range(200, 232)),
        codecs.BOM_UTF16_LE + bytes(range(80, 110)),
        codecs.BOM_UTF8 + bytes(range(200, 230)),
    ],
)
def test_any_other_key_is_its_bytes(key, tmp_path):
    (tmp_path / "key").write_bytes(key + b"\n" * (len(key) % 2))
    assert obtain_key(tmp_path / "key") == key


def test_commands_that_start_together_get_one_key(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        assert len(set(pool.map(obtain_key, [tmp_path / "key"] * 2))) == 1
