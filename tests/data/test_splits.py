"""Splits under other names, splits that are not used, and splits that overlap."""

import numpy as np
import pytest
import torch
from data_forms import COLOUR, LABELS, NAMES, class_folders, expected, pairs, save, write_shard

import cloneward
from cloneward.data.load import open_data, open_images
from cloneward.errors import InputError

pytestmark = pytest.mark.slow

ROWS = (slice(6), slice(6, 9), slice(9, 12))


def as_folders(root, names):
    for name, rows in zip(names, ROWS, strict=False):
        class_folders(root / name, COLOUR[rows], LABELS[rows])
    return root


def as_shards(root, names):
    for name, rows in zip(names, ROWS, strict=False):
        write_shard(root / f"{name}-00000-of-00001.parquet", COLOUR[rows], LABELS[rows])
    return root


def as_tables(root, names):
    for name, rows in zip(names, ROWS, strict=False):
        lines = [f"{save(root / f'{n}.png', COLOUR[n]).name},{LABELS[n]}" for n in range(12)[rows]]
        (root / f"{name}.csv").write_text("\n".join(["file,label", *lines]))
    return root


def as_npy(root, names):
    for name, rows in zip(names, ROWS, strict=False):
        (root / name).mkdir(parents=True)
        np.save(root / name / "x.npy", COLOUR[rows])
        np.save(root / name / "y.npy", LABELS[rows])
    return root


def as_mapping(root, names):
    return {name: (COLOUR[rows], LABELS[rows]) for name, rows in zip(names, ROWS, strict=False)}


@pytest.mark.parametrize("form", [as_folders, as_shards, as_tables, as_npy, as_mapping])
@pytest.mark.parametrize(
    ("names", "unused"),
    [
        (("train", "holdout"), None),
        (("train", "validation", "extra"), "extra"),
        (("train", "validation", "unlabeled"), "unlabeled"),
        (("train", "test", "test_corrupted"), "test_corrupted"),
    ],
)
def test_the_second_is_scored_and_the_third_is_named_as_unused(tmp_path, form, names, unused):
    data = open_data(form(tmp_path, names))
    assert [pairs(data.train), pairs(data.test)] == [expected(COLOUR[r], LABELS[r]) for r in ROWS[:2]]
    assert [unused in note for note in data.notes if "not used" in note] == [True] * bool(unused)


@pytest.mark.parametrize("form", [as_folders, as_shards, as_tables, as_npy, as_mapping])
def test_a_part_of_unknown_name_is_scored_only_for_want_of_another(tmp_path, form):
    data = open_data(form(tmp_path / "a", ("train", "clinic")))
    assert pairs(data.test) == expected(COLOUR[6:9], LABELS[6:9])
    assert any("clinic" in note and "became the test split" in note for note in data.notes)
    data = open_data(form(tmp_path / "b", ("train", "val", "clinic")))
    assert pairs(data.test) == expected(COLOUR[6:9], LABELS[6:9])
    assert any("clinic" in note and "not used" in note for note in data.notes)


def test_named_arrays_beyond_the_splits():
    source = {"x_train": COLOUR[:9], "y_train": LABELS[:9], "x_extra": COLOUR}
    data = open_data({**source, "x_holdout": COLOUR[9:], "y_holdout": LABELS[9:]})
    assert pairs(data.test) == expected(COLOUR[9:], LABELS[9:])
    assert "not used: x_extra" in data.notes[0]


def test_folders_that_may_be_splits_or_classes_are_questioned(tmp_path):
    data = open_data(as_folders(tmp_path, ("north", "south")))
    assert data.class_names == ("north", "south")
    assert "north, south were taken as classes, and not their subfolders, bird, cat, dog" in data.notes[0]


def test_splits_inside_class_folders(tmp_path):
    for row, label in enumerate(LABELS):
        save(tmp_path / NAMES[label] / ("train" if row < 9 else "test") / f"{row}.png", COLOUR[row])
    assert pairs(open_data(tmp_path).test) == expected(COLOUR[9:], LABELS[9:])


def test_subsets_are_merged_only_if_their_classes_agree(tmp_path):
    write_shard(tmp_path / "v1/train.parquet", COLOUR[:6], LABELS[:6])
    write_shard(tmp_path / "v2/train.parquet", COLOUR[6:], LABELS[6:])
    assert "merged: v1/train.parquet, v2/train.parquet" in open_data(tmp_path).notes[0]
    write_shard(tmp_path / "v2/train.parquet", COLOUR[6:], LABELS[6:], NAMES[::-1])
    with pytest.raises(InputError, match=r"several data sets: v1/train\.parquet and v2/train\.parquet"):
        open_data(tmp_path)


def test_a_test_split_with_its_own_class_order_is_numbered_like_the_training_split(tmp_path):
    write_shard(tmp_path / "train.parquet", COLOUR[:9], LABELS[:9])
    write_shard(tmp_path / "test.parquet", COLOUR[9:], 2 - LABELS[9:], NAMES[::-1])
    assert pairs(open_data(tmp_path).test) == expected(COLOUR[9:], LABELS[9:])

    class Listed(torch.utils.data.TensorDataset):
        classes = NAMES

    train, test = (Listed(torch.tensor(COLOUR[:2]), torch.tensor([0, 1])) for _ in range(2))
    test.classes = NAMES[1:]
    assert open_data((train, test)).test.labels.tolist() == [1, 2]


def test_test_images_that_are_also_training_images_are_counted():
    data = open_data(((COLOUR[:9], LABELS[:9]), (COLOUR[7:], LABELS[7:])))
    assert (data.overlap, data.notes) == (
        2,
        ("The training split has exact copies of 2 of the 5 test images.",),
    )
    assert open_data((COLOUR, LABELS)).overlap == 0


def test_what_was_read_is_said(tmp_path):
    folder = as_folders(tmp_path / "pets", ("train", "holdout"))
    assert open_data(folder).all_notes == (
        "Read pets as image files: 6 train images, 3 test images from holdout/, "
        "in 3 classes (bird, cat, dog).",
    )
    (folder / "clip.mp4").write_bytes(b"")
    open_images(folder, notes=(notes := []))
    assert "6 train images" in notes[0] and "clip.mp4 is video" in notes[1]


def test_an_audit_reports_what_it_read_and_the_overlap(target, dataset):
    quick = {"attack": "procedural:effort=0.05", "answers": "label", "clone": "lenet5-fifth", "workers": 1}
    result = cloneward.audit(target, (dataset.test, dataset.test), pool=dataset.test[:7], budget=50, **quick)
    assert result.notes[0].startswith("Read arrays: 200 train images, 200 test images")
    assert any(": 7 images" in note for note in result.notes)
    (check,) = (check for check in result.checks if check.id == "train-test-overlap")
    assert "200 of the 200" in check.message


def test_copies_are_found_between_floats_and_bytes():
    train = (COLOUR / 255).astype(np.float32)
    train[-1] *= 0.777
    assert open_data(((train, LABELS), ((COLOUR[:6] / 255).astype(np.float32), LABELS[:6]))).overlap == 6


def test_a_class_named_train_may_have_subfolders(tmp_path):
    for folder, image in zip(["train/steam", "train/diesel", "bus"], COLOUR, strict=False):
        save(tmp_path / folder / "a.png", image)
    assert open_data(tmp_path).class_names == ("bus", "train")


@pytest.mark.parametrize("expected_accuracy", [False, True])
def test_a_result_says_that_its_test_images_may_have_been_seen(target, dataset, expected_accuracy):
    accuracy = float((target(dataset.test.floats()).argmax(1) == dataset.test.labels).float().mean())
    options = {"expect_accuracy": accuracy} if expected_accuracy else {}
    quick = {"attack": "noise:effort=0.05", "answers": "label", "clone": "lenet5-fifth", "workers": 1}
    result = cloneward.audit(target, dataset.test, budget=50, **quick, **options)
    assert result.data.held_out == expected_accuracy
