import numpy as np
import pytest
import torch
from data_forms import COLOUR, GREY, LABELS, NAMES, expected, nchw, pairs, save
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

from cloneward.data.images import Images
from cloneward.data.load import open_data, open_images, scan_data
from cloneward.data.resize import ResizeSpec
from cloneward.errors import InputError
from cloneward_runtime.shape import ImageShape

TRAIN, TEST = (COLOUR[:9], LABELS[:9]), (COLOUR[9:], LABELS[9:])
NAMED = dict(zip(("x_train", "y_train", "x_test", "y_test"), TRAIN + TEST, strict=True))


def assert_split_as_given(data):
    assert (pairs(data.train), pairs(data.test)) == (expected(*TRAIN), expected(*TEST))


@pytest.mark.parametrize(
    "images",
    [
        COLOUR,
        nchw(COLOUR),
        COLOUR / 255,
        COLOUR.astype(np.float16),
        COLOUR.astype(np.int64),
        COLOUR.astype(">u2") * 257,
        (nchw(COLOUR) / 255).requires_grad_(),
        np.concatenate([COLOUR, np.full((12, 6, 8, 1), 255, np.uint8)], -1),
        list(COLOUR),
        COLOUR.tolist(),
        [Image.fromarray(image) for image in COLOUR],
    ],
)
def test_layouts_and_ranges_give_the_same_pixels(images):
    assert torch.equal(open_images(images).pixels, nchw(COLOUR))


def test_floats_that_8_bits_would_spoil_stay_floats():
    images = torch.rand(300, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    images[:290] = (images[:290] * 255).round() / 255
    torch.testing.assert_close(open_images(images).pixels, images, atol=1e-7, rtol=0)


def test_the_range_is_inferred_over_all_splits():
    dark = np.ones((3, 6, 8, 3))
    assert open_data((TRAIN, (dark, LABELS[:3]))).test.pixels.max() == 1


def test_flat_rows_are_folded_in_the_order_that_looks_like_an_image():
    smooth = np.stack([Image.fromarray(image).resize((24, 24)) for image in COLOUR])
    for rows in (smooth.reshape(12, -1), nchw(smooth).flatten(1)):
        assert torch.equal(open_images(rows).pixels, nchw(smooth))
    assert torch.equal(open_images(GREY.reshape(12, -1), ResizeSpec(ImageShape(1, 6, 8))).pixels, nchw(GREY))


@pytest.mark.parametrize(
    "labels",
    [
        LABELS.tolist(),
        torch.tensor(LABELS),
        LABELS[:, None],
        LABELS.astype(np.float32),
        np.eye(3)[LABELS],
        np.eye(3, dtype=bool)[LABELS],
        LABELS.astype(str),
        np.array(NAMES)[LABELS],
        np.array(NAMES, bytes)[LABELS],
        np.array(NAMES, object)[LABELS],
        LABELS * 10**7 + 5,
    ],
)
def test_labels_of_any_spelling(labels):
    assert pairs(open_images((COLOUR, labels))) == expected()


def test_further_images_with_their_own_class_order_are_numbered_like_the_main_data():
    source = {"x": COLOUR, "y": 2 - LABELS, "class_names": NAMES[::-1]}
    assert pairs(open_images(source, class_names=NAMES)) == expected()


def test_minus_and_plus_one_are_two_classes():
    assert open_images((COLOUR[:2], [1, -1])).labels.tolist() == [1, 0]


def test_a_set_sorted_by_class_is_split_across_its_classes():
    data = open_data((COLOUR, np.sort(LABELS)))
    assert data.test.labels.bincount().tolist() == data.train.labels.bincount().tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    "source",
    [
        (TRAIN, TEST),
        NAMED,
        {"train": TRAIN, "test": TEST},
        {"train": list(TRAIN), "test": list(TEST)},
        tuple(TensorDataset(nchw(x) / 255, torch.tensor(y)) for x, y in (TRAIN, TEST)),
        tuple(Images(nchw(x), torch.tensor(y)) for x, y in (TRAIN, TEST)),
        {
            split: [{"image": Image.fromarray(x), "label": y} for x, y in zip(*part, strict=True)]
            for split, part in (("train", TRAIN), ("test", TEST))
        },
    ],
)
def test_split_objects(source):
    assert_split_as_given(open_data(source))


def test_a_torch_dataset_keeps_its_class_names_and_the_callers_random_state():
    class Noisy(torch.utils.data.Dataset):
        classes = NAMES

        def __len__(self):
            return 12

        def __getitem__(self, row):
            return torch.rand(1, 4 + row % 2, 4), LABELS[row]

    before = torch.get_rng_state()
    data = open_data(Noisy())
    assert torch.equal(torch.get_rng_state(), before)
    assert (data.class_names, data.test.shape) == (NAMES, (1, 4, 4))


def test_the_callers_array_is_copied():
    images = nchw(COLOUR)
    open_images(images).pixels.zero_()
    assert torch.equal(images, nchw(COLOUR))


def test_a_dataset_is_only_resized(dataset):
    resized = open_data(dataset, ResizeSpec(ImageShape(3, 8, 8)))
    assert (resized.train.shape, resized.class_names, len(resized.test)) == (
        (3, 8, 8),
        dataset.class_names,
        200,
    )
    assert open_images(dataset) is dataset.train


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_test y_test",
        "X_train Y_train X_test Y_test",
        "train_images train_labels test_images test_labels",
        "trainX trainY testX testY",
        "train_data train_targets val_data val_targets",
    ],
)
def test_npz_keys(tmp_path, keys):
    np.savez(
        tmp_path / "a.npz", **dict(zip(keys.split(), TRAIN + TEST, strict=True)), class_names=NAMES, v=[1]
    )
    data = open_data(tmp_path / "a.npz")
    assert_split_as_given(data)
    assert data.class_names == NAMES


def test_unnamed_arrays_are_read_only_as_a_pair(tmp_path):
    np.savez(tmp_path / "two.npz", *TRAIN)
    assert pairs(open_images(tmp_path / "two.npz")) == expected(*TRAIN)
    np.savez(tmp_path / "four.npz", *TRAIN, *TEST)
    with pytest.raises(InputError, match="have no names"):
        open_data(tmp_path / "four.npz")


def test_a_folder_of_one_npz_of_two_or_of_npy_files(tmp_path):
    save(tmp_path / "one/preview.png", GREY[0])
    np.savez_compressed(tmp_path / "one/a.npz", **NAMED)
    for folder in ("two", "loose"):
        (tmp_path / folder).mkdir()
    np.savez(tmp_path / "two/train.npz", *TRAIN)
    np.savez(tmp_path / "two/test.npz", images=TEST[0], labels=TEST[1])
    for key, array in NAMED.items():
        np.save(tmp_path / "loose" / key, array)
    for folder in ("one", "two", "loose"):
        assert_split_as_given(open_data(tmp_path / folder))
    np.savez(tmp_path / "one/b.npz", **NAMED)
    with pytest.raises(InputError, match=r"several data sets: both a.npz/x_\w+ and b.npz/x_"):
        open_data(tmp_path / "one")


def test_an_npz_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", x=COLOUR, y=LABELS.astype(object))
    with pytest.raises(InputError, match=r"y\.npy in .* holds Python objects"):
        open_data(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ((COLOUR - 128.0) / 64, "already standardised.*--mean"),
        (COLOUR / 60, "already standardised"),
        (COLOUR * np.nan, "NaN"),
        (COLOUR[:0], "no images"),
        ([], "no images"),
        (GREY.reshape(12, -1)[:, :47], "rows of 47 numbers"),
        (np.zeros((2, 5, 5, 5)), "NxHxWxC"),
        (COLOUR[0], "NxHxWxC"),
        (["a.png", "b.png"], "Give numbers"),
        ((COLOUR, LABELS[:5]), "12 images, but labels of shape"),
        ((COLOUR, LABELS + 0.5), "Label 0 .* is 0.5"),
        ((COLOUR, LABELS - 2), "the label -2 in row 0"),
        ((COLOUR, np.ones((12, 3))), "not one-hot"),
        ({"a": COLOUR, "b": LABELS}, r"keys \(a, b\)"),
        (DataLoader(COLOUR), r"\.dataset"),
        (None, "NoneType"),
    ],
)
def test_what_cannot_be_read_names_its_cause(source, message):
    with pytest.raises(InputError, match=message):
        open_data(source)


def test_12_bit_arrays_can_be_stretched_over_the_range():
    scan = scan_data({"test": np.array([[[0, 819], [4095, 0]]], np.uint16)})
    assert scan.test.floats().max() == pytest.approx(4095 / 65535) and "12-bit" in scan.notes[0]
    assert scan.stretched().test.pixels.flatten().tolist() == [0, 51, 255, 0]
