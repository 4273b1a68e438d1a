import shutil
import unicodedata
import zipfile

import numpy as np
import pytest
from data_forms import COLOUR, LABELS, NAMES, class_folders, expected, pairs, save, write_files

from cloneward.data.load import open_data, open_images
from cloneward.errors import InputError


def test_unsplit_folders_are_split_fairly_the_same_way_each_time_and_that_is_said(tmp_path):
    data = open_data(class_folders(tmp_path))
    assert data.class_names == NAMES
    assert sorted(pairs(data.train) + pairs(data.test)) == expected()
    assert data.test.labels.bincount().tolist() == [2, 2, 2]
    assert data.test.digest() == open_data(tmp_path).test.digest()
    assert "6 images for scores and 6 for training" in data.notes[0]


@pytest.mark.parametrize(
    "folders",
    [
        ("train", "val", "test"),
        ("Training", "Validation", "Testing"),
        ("seg_train/seg_train", "seg_valid/seg_valid", "seg_test/seg_test"),
        ("train_and_test/train", "train_and_test/valid", "train_and_test/test/images"),
    ],
)
def test_split_folders(tmp_path, folders):
    rows = (slice(6), slice(6, 9), slice(9, 12))
    for folder, part in zip(folders, rows, strict=True):
        class_folders(tmp_path / folder, COLOUR[part], LABELS[part])
    data = open_data(tmp_path)
    assert [pairs(s) for s in (data.train, data.validation, data.test)] == [
        expected(COLOUR[r], LABELS[r]) for r in rows
    ]
    assert data.notes == ()
    assert pairs(open_images(tmp_path)) == pairs(data.train)


def test_validation_stands_in_for_a_test_split_with_no_labels(tmp_path):
    class_folders(tmp_path / "train", COLOUR[:9], LABELS[:9])
    class_folders(tmp_path / "val", COLOUR[9:], LABELS[9:])
    save(tmp_path / "test/unknown/a.png", COLOUR[0])
    data = open_data(tmp_path)
    assert pairs(data.test) == expected(COLOUR[9:], LABELS[9:])
    assert data.validation is None
    assert "scores use the validation split" in data.notes[-1]


def test_a_lone_test_split_is_scored_whole(tmp_path):
    class_folders(tmp_path / "test")
    data = open_data(tmp_path)
    assert (data.train, pairs(data.test)) == (None, expected())


def test_a_split_that_lacks_a_class_keeps_the_numbering(tmp_path):
    class_folders(tmp_path / "train")
    class_folders(tmp_path / "test", COLOUR[:2], [2, 2])
    assert open_data(tmp_path).test.labels.tolist() == [2, 2]


def test_further_images_are_numbered_like_the_main_data(tmp_path):
    class_folders(tmp_path, COLOUR[:2], [1, 2])
    assert open_images(tmp_path, class_names=NAMES).labels.tolist() == [1, 2]
    with pytest.raises(InputError, match=r"'dog' in .* is not among"):
        open_images(tmp_path, class_names=NAMES[:2])


def test_an_empty_folder_is_a_class(tmp_path):
    class_folders(tmp_path, COLOUR[:2], [0, 2])
    (tmp_path / "cat").mkdir()
    assert open_images(tmp_path).labels.tolist() == [0, 2]


def test_a_class_may_be_called_train(tmp_path):
    assert open_data(class_folders(tmp_path, names=("bus", "car", "train"))).class_names == (
        "bus",
        "car",
        "train",
    )


def test_classes_that_sound_like_splits_are_classes(tmp_path):
    names = ("ant", "bullet_train", "cat", "dog", "test_tube", "yak")
    data = open_data(class_folders(tmp_path, labels=np.arange(12) % 6, names=names))
    assert data.class_names == names
    assert len(data.train) + len(data.test) == 12


def test_splits_stay_splits_among_other_folders_of_images(tmp_path):
    class_folders(tmp_path / "train", COLOUR[:9], LABELS[:9])
    class_folders(tmp_path / "test", COLOUR[9:], LABELS[9:])
    class_folders(tmp_path, names=("figures", "previews", "rejected"))
    assert pairs(open_data(tmp_path).test) == expected(COLOUR[9:], LABELS[9:])


def test_folders_named_0_to_11_do_not_sort_as_text(tmp_path):
    class_folders(tmp_path, labels=range(12), names=[str(number) for number in range(12)])
    assert pairs(open_images(tmp_path)) == expected(labels=range(12))


def test_class_names_in_any_script_stay_text(tmp_path):
    names = ("<b>&café", "кошка", "犬")
    class_folders(tmp_path, names=[unicodedata.normalize("NFD", name) for name in names])
    assert open_data(tmp_path).class_names == names


def test_a_list_of_classes_gives_their_order(tmp_path):
    (class_folders(tmp_path) / "classes.txt").write_text("dog\r\ncat\r\nbird\r\n\r\n", encoding="utf-8-sig")
    assert pairs(open_images(tmp_path)) == expected(labels=2 - LABELS)


def test_stray_files_upper_case_extensions_and_links(tmp_path):
    class_folders(tmp_path)
    (tmp_path / "bird/00.png").rename(tmp_path / "bird/00.PNG")
    for stray in (".DS_Store", "cat/Thumbs.db", "cat/._01.png", "__MACOSX/cat/._01.png", "docs/README.md"):
        (tmp_path / stray).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / stray).write_bytes(b"\0junk")
    save(tmp_path / ".ipynb_checkpoints/a.png", COLOUR[0])
    (tmp_path / "scores.csv").write_text("epoch,loss\n1,0.5\n")
    (tmp_path / "dog/loop").symlink_to(tmp_path)
    assert pairs(open_images(tmp_path)) == expected()
    assert open_data(tmp_path).class_names == NAMES


def test_unlabelled_images(tmp_path):
    for row, image in enumerate(COLOUR):
        save(tmp_path / f"images/{row}.png", image)
    data = open_data(tmp_path)
    assert (data.test.labels, data.class_names, len(data.test) + len(data.train)) == (None, None, 12)


@pytest.mark.parametrize("keep", [0, 10, 60])
def test_a_corrupt_file_is_named(tmp_path, keep):
    broken = class_folders(tmp_path) / "cat/04.png"
    broken.write_bytes(broken.read_bytes()[:keep])
    with pytest.raises(InputError, match=r"cat/04\.png"):
        open_data(tmp_path)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_reads_as_its_folder(tmp_path, kind):
    class_folders(tmp_path / "in/pets", names=("bird", "café", "犬"))
    data = open_data(shutil.make_archive(tmp_path / "pets", kind, tmp_path / "in"))
    assert data.test.digest() == open_data(tmp_path / "in/pets").test.digest()
    assert data.class_names == ("bird", "café", "犬")


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_zip_names_without_the_utf8_flag(tmp_path, encoding):
    name = "café".encode(encoding)
    stand_in = "X" * len(name)  # zipfile sets the flag for any name that is not ASCII
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for folder in (stand_in, "dog"):
            archive.write(save(tmp_path / "a.png", COLOUR[0]), f"{folder}/a.png")
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes().replace(stand_in.encode(), name))
    assert open_data(tmp_path / "a.zip").class_names == ("café", "dog")


@pytest.mark.parametrize("layout", ["tables", "split folders"])
def test_mini_imagenet_is_merged_and_split_anew(tmp_path, layout):
    names = ("n01532829", "n01855672", "n01930112")
    for label, split in enumerate(("train", "val", "test")):
        rows = np.flatnonzero(label == LABELS)
        if layout == "split folders":
            class_folders(tmp_path / split, COLOUR[rows], LABELS[rows], names)
            continue
        files = [save(tmp_path / f"images/{names[label]}{row:08}.png", COLOUR[row]) for row in rows]
        lines = ["filename,label", *(f"{file.name},{names[label]}" for file in files)]
        (tmp_path / f"{split}.csv").write_text("\n".join(lines))
    data = open_data(tmp_path)
    assert data.class_names == names
    assert sorted(pairs(data.train) + pairs(data.test)) == expected()
    assert set(data.train.labels.tolist()) == set(data.test.labels.tolist()) == {0, 1, 2}
    assert any("no class in common" in note for note in data.notes)


@pytest.mark.parametrize(
    ("name", "message"),
    [("", "Found no images"), ("absent", "no file or folder"), ("a.pkl", "pickled"), ("a.zip", "cut short")],
)
def test_what_is_no_data_is_refused(tmp_path, name, message):
    if "." in name:
        (tmp_path / name).write_bytes(b"junk")
    with pytest.raises(InputError, match=message):
        open_data(tmp_path / name)


@pytest.mark.parametrize(("suffix", "form"), [("", "PNG"), (".jpg_large", "PNG"), (".jp2", "JPEG2000")])
def test_images_are_known_by_their_content(tmp_path, suffix, form):
    (class_folders(tmp_path) / "cat/01.png").unlink()
    save(tmp_path / f"cat/01{suffix}", COLOUR[1], format=form)
    assert pairs(open_images(tmp_path)) == expected()


def test_other_files_are_named_as_skipped(tmp_path):
    class_folders(tmp_path)
    for name in ("cat/a.dng", "dog/b.dng"):
        save(tmp_path / name, COLOUR[0], format="TIFF")
    (tmp_path / "LICENSE").write_text("BMW owns these.")
    note = open_data(tmp_path).notes[0]
    assert "Skipped 3 other files: cat/a.dng and 1 like it, LICENSE. cat/a.dng is camera raw." in note


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.mat", "MATLAB.*loadmat"), ("a.tfrecord-00000-of-00001", "TFRecord"), ("a/b.dcm", "DICOM.*PNG")],
)
def test_formats_that_are_not_read_are_named(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        open_data(write_files(tmp_path, {name: b"content"}))
