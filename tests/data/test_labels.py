"""Labels that are missing, misspelt or out of range."""

import numpy as np
import pytest
from data_forms import COLOUR, LABELS, NAMES, class_folders, expected, pairs, save

from cloneward.data.load import open_data, open_images
from cloneward.errors import InputError


def labelled_by_table(folder, labels):
    for row, image in enumerate(COLOUR):
        save(folder / f"{row}.png", image)
    lines = (f"{row}.png,{label}" for row, label in enumerate(labels))
    (folder / "t.csv").write_text("\n".join(["file,label", *lines]))
    return folder


@pytest.mark.parametrize("labels", [LABELS, LABELS.astype(float), np.array(NAMES)[LABELS]])
def test_minus_one_leaves_an_image_out(labels):
    labels = labels.copy()
    labels[[2, 7]] = -1
    data, kept = open_data({"test": (COLOUR, labels)}), np.delete(np.arange(12), [2, 7])
    assert pairs(data.test) == expected(COLOUR[kept], LABELS[kept])
    assert "left out 2 images of the test split" in data.notes[0]
    assert len(open_images((COLOUR, labels), prefer="validation")) == 10


def test_a_pool_keeps_its_unlabelled_images():
    pool = open_images((COLOUR, LABELS - 1))
    assert (len(pool), pool.labels) == (12, None)


@pytest.mark.parametrize(
    ("classes", "stray", "cause"),
    [
        ("012", "#REF!", "spreadsheet"),
        (NAMES, "#VALUE!", "spreadsheet"),
        ("012", "O", "not a number"),
        ("012", "1.5", "not a number"),
        ("012", "99999", "jump from 2"),
        ("012", "1234567", "jump from 2"),
        ("012", "255", "jump from 2"),
        ("012", "-100", "from 0"),
        (NAMES, "Cat", "only in spelling"),
    ],
)
def test_a_stray_label_is_refused_with_its_line(tmp_path, classes, stray, cause):
    labels = [classes[label] for label in LABELS]
    labels[4] = stray
    with pytest.raises(InputError, match=cause) as refusal:
        open_data(labelled_by_table(tmp_path, labels))
    assert f"'{stray}' in line 6 of" in str(refusal.value)


def test_a_stray_label_in_an_array_is_refused_with_its_row():
    with pytest.raises(InputError, match="99999 in row 11 of the test split"):
        open_data(((COLOUR, LABELS), (COLOUR, [*LABELS[:11], 99999])))


@pytest.mark.parametrize(
    ("labels", "classes", "note"),
    [
        (["0", "1", "blank"] * 4, 3, "'blank' in row 2"),
        ([0, 1, 281] * 4, 282, "jump from 1 to 281 in row 2"),
        (["cat", "dog"] * 5 + ["cat", "dgo"], 3, "'dgo' in row 11"),
        (["cat", "dog", "unlabeled"] * 4, 3, "'unlabeled' in row 2"),
        (["A", "a", "b"] * 4, 3, None),
    ],
)
def test_a_label_that_may_be_meant_is_a_class(labels, classes, note):
    data = open_data({"test": (COLOUR, labels)})
    assert data.test.labels.max() + 1 == classes
    assert note in data.notes[0] if note else not data.notes


def test_class_folders_that_differ_between_splits(tmp_path):
    class_folders(tmp_path / "train", COLOUR[:9], LABELS[:9])
    class_folders(tmp_path / "test", COLOUR[9:], LABELS[9:], ("bird", "Cat", "dog"))
    with pytest.raises(InputError, match=r"test/Cat/.* and 'cat' in .*train/cat/.* only in spelling"):
        open_data(tmp_path)
    (tmp_path / "test/Cat").rename(tmp_path / "test/kitten")
    assert any("No training image" in note and "test/kitten" in note for note in open_data(tmp_path).notes)


def test_a_list_of_classes_vouches_for_odd_labels():
    names = ("Cat", "cat")
    assert open_data({"x": COLOUR, "y": ["Cat"] + ["cat"] * 11, "class_names": names}).class_names == names


def test_a_pool_may_have_any_labels():
    pixels = np.zeros((31, 4, 4), np.uint8)
    assert len(open_images((pixels, ["2021", "2022", "2023"] * 10 + ["misc"]))) == 31


def test_a_minus_sign_makes_another_class():
    data = open_data({"test": (np.zeros((22, 4, 4), np.uint8), ["A", "B"] * 10 + ["A-"] * 2)})
    assert data.class_names == ("A", "A-", "B")
