"""Large sets of image files are decoded on demand, and give what decoding them at once gives."""

import pickle
import shutil
import threading

import numpy as np
import pytest
import torch
from data_forms import NAMES, class_folders, nchw, save
from PIL import Image

from cloneward.data.images import Images
from cloneward.data.load import open_data, open_images
from cloneward.data.resize import ResizeSpec
from cloneward.errors import InputError
from cloneward.randomness import generator
from cloneward_runtime import decode as image_files
from cloneward_runtime.shape import ImageShape

PHOTOS = np.random.default_rng(0).integers(0, 256, (30, 40, 50, 3), np.uint8)
LABELS = np.arange(30) // 10
SPEC = ResizeSpec(ImageShape(3, 32, 32), 36, 32)
PLAIN = Images(SPEC.apply(nchw(PHOTOS)), torch.from_numpy(LABELS))


@pytest.fixture(autouse=True)
def nothing_is_small(monkeypatch):
    limits = {"images._SMALL_BYTES": 0, "images._FEW": 0, "images._AT_ONCE": 7}
    for name, value in (limits | {"load._TRIED": 1, "images._MEASURED": 2}).items():
        monkeypatch.setattr(f"cloneward.data.{name}", value)


@pytest.fixture
def folder(tmp_path):
    return class_folders(tmp_path / "photos", PHOTOS, LABELS)


@pytest.fixture
def decoders(monkeypatch):
    """The thread that decoded each file."""
    threads, decode = [], image_files.pillow_pixels
    monkeypatch.setattr(
        image_files, "pillow_pixels", lambda image: threads.append(threading.get_ident()) or decode(image)
    )
    return threads


def test_only_the_rows_that_are_asked_for_are_decoded(folder, decoders):
    images = open_images(folder, SPEC)
    decoders.clear()
    some, _ = images[2:].with_labels(images.labels[2:] + 1).split(9, generator(0))
    assert (len(some), some.shape, decoders) == (9, SPEC.shape, [])
    rows = torch.tensor([7, 3, 7, -1])
    assert images.floats(rows).equal(PLAIN.floats(rows))
    assert len(decoders) == 3
    assert images.nbytes < PLAIN.nbytes / 2
    assert images.pixels is images.pixels and images.nbytes >= PLAIN.nbytes


@pytest.mark.parametrize("threads", [1, 3])
def test_loading_uses_torchs_threads_and_gives_the_plain_pixels(folder, decoders, monkeypatch, threads):
    images, reports = open_images(folder, SPEC), []
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    decoders.clear()
    loaded = images.loaded(lambda task, done: reports.append(done))
    assert loaded.pixels.equal(PLAIN.pixels) and loaded.labels.equal(PLAIN.labels)
    assert (set(decoders) == {threading.get_ident()}) == (threads == 1)
    assert (reports[-1], loaded.lazy) == (1, False)


def as_parquet(folder):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    files = sorted(folder.rglob("*.png"))
    table = pyarrow.table({"image": [file.read_bytes() for file in files], "label": LABELS})
    parquet.write_table(table, path := folder.with_suffix(".parquet"))
    return path


FORMS = {
    "folder": (lambda folder: folder, False),
    "zip": (lambda folder: shutil.make_archive(folder, "zip", folder), False),
    "tar": (lambda folder: shutil.make_archive(folder, "tar", folder), False),
    "tar.gz": (lambda folder: shutil.make_archive(folder, "gztar", folder), True),
    "parquet": (as_parquet, True),
    "Pillow": (lambda _: [(Image.fromarray(x), y) for x, y in zip(PHOTOS, LABELS, strict=True)], True),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_lazy_and_pickles_no_more_than_its_rows(folder, form, monkeypatch):
    make, carries_content = FORMS[form]
    images = open_images(make(folder), SPEC)
    assert images.lazy and images.digest() == PLAIN.digest()
    parcel = pickle.dumps(images[4:9])
    assert len(parcel) < (6 if carries_content else 0.6) * PHOTOS[0].nbytes
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert pickle.loads(parcel).floats().equal(PLAIN.floats(slice(4, 9)))


def test_a_relative_path_survives_a_change_of_directory(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    images = open_images("photos", SPEC)
    monkeypatch.chdir(folder)
    assert images.digest() == PLAIN.digest()


def test_loaded_data_needs_no_files(folder):
    data = open_data(folder, SPEC)
    parcel, digest = pickle.dumps(data.loaded()), data.train.digest()
    shutil.rmtree(folder)
    assert pickle.loads(parcel).train.digest() == digest
    with pytest.raises(InputError, match=r"Cannot read .*\.png"):
        data.train.floats()


def test_the_digest_of_mixed_depths_is_that_of_the_loaded_images(tmp_path, monkeypatch):
    monkeypatch.setattr("cloneward.data.images._DIGEST_BYTES", 1)
    save(tmp_path / "a.png", PHOTOS[0, ..., 0])
    save(tmp_path / "b.png", PHOTOS[1, ..., 0].astype(np.uint16) * 256 + 7)
    images = open_images(tmp_path)
    assert images.digest() == images.loaded().digest()


def test_a_fingerprint_follows_the_files_and_the_resizing_and_decodes_nothing(folder, decoders):
    images, other_spec = open_images(folder, SPEC), open_images(folder, ResizeSpec(SPEC.shape))
    moved = open_images(shutil.copytree(folder, folder.with_name("copy")), SPEC)
    decoders.clear()
    before = images.fingerprint()
    assert before == moved.fingerprint() != other_spec.fingerprint()
    assert not decoders
    save(folder / NAMES[1] / "15.png", PHOTOS[0])
    assert open_images(folder, SPEC).fingerprint() != before
    assert PLAIN.fingerprint() == PLAIN.digest()


@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>"])
def test_a_file_that_is_no_image_is_named_at_once(folder, content):
    (folder / "cat/17.png").write_bytes(content)
    with pytest.raises(InputError, match=r"cat/17\.png is damaged"):
        open_images(folder, SPEC)


def test_a_file_that_is_cut_short_is_named_when_it_is_used(folder, monkeypatch):
    broken = folder / "cat/17.png"
    broken.write_bytes(broken.read_bytes()[:3000])
    images = open_images(folder, SPEC)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with pytest.raises(InputError, match=r"cat/17\.png"):
        images.loaded()


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("side", [24, 64])
def test_each_interpolation_agrees_with_pillow(interpolation, side):
    method = Image.Resampling[interpolation.upper()]
    wanted = nchw(np.asarray(Image.fromarray(PHOTOS[0]).resize((side * 5 // 4, side), method))[None])
    got = ResizeSpec(resize=side, interpolation=interpolation).apply(nchw(PHOTOS[:1]))
    assert (got.int() - wanted.int()).abs().max() <= 2


def test_a_crop_between_two_pixels_starts_where_it_is_told_to():
    pixels = nchw(PHOTOS[:1, :11, :18])
    assert ResizeSpec(crop=11).apply(pixels).equal(pixels[..., 4:15])
    assert ResizeSpec(crop=11, crop_offset="floor").apply(pixels).equal(pixels[..., 3:14])


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("dog\ncat\nbird\n", NAMES[::-1]),
        ("0 dog\n1 cat\n2 bird", NAMES[::-1]),
        ("bird/00.png bird\ncat/10.png cat", NAMES),
        ("dog\nhorse", NAMES),
    ],
)
def test_labels_txt_orders_the_classes_if_it_lists_them(folder, text, names):
    (folder / "labels.txt").write_text(text)
    data = open_data(folder)
    assert data.class_names == names
    assert any("labels.txt" in note for note in data.notes) == (names == NAMES)


def test_splitting_and_counting_copies_decode_nothing(folder, decoders):
    assert open_data(folder, SPEC).overlap == 0
    assert len(decoders) == 1  # the sample that is tried
    for split, rows in (("train", slice(20)), ("test", slice(17, 30))):
        for row in range(30)[rows]:  # all of one size, so that only their content tells them apart
            save(folder / "split" / split / f"{row}.bmp", PHOTOS[row])
    assert open_data(folder / "split", SPEC).overlap == 3
    assert len(decoders) == 2
    pictures = [Image.fromarray(photo) for photo in PHOTOS]
    assert open_data({"train": pictures[:20], "test": pictures[17:]}, SPEC).overlap == 3
