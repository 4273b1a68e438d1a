"""The usual ways in which a model numbers its classes differently from the data."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from handmade import score
from PIL import Image

from cloneward.data.images import Dataset, Images
from cloneward.loading.detect.class_order import fits_far_better, order_warning
from cloneward.progress import silent


def by_brightness(places, classes):
    """Answers `places[i]` for an image whose pixels are all i."""
    places = torch.tensor(places)
    return lambda x: 9.0 * F.one_hot(places[(x[:, 0, 0, 0] * 255).long().clamp(0, len(places) - 1)], classes)


def grey(labels, first=0):
    images = Images(labels.byte().view(-1, 1, 1, 1).repeat(1, 1, 4, 4), labels + first)
    return Dataset("grey", images, images)


@pytest.mark.parametrize(("count", "first", "offset"), [(10, 0, 1), (200, 0, 1), (10, 1, -1)])
def test_an_offset_is_found_even_with_few_images_a_class(count, first, offset, opened):
    model = by_brightness([label + first + offset for label in range(count)], count + 1)
    inputs = opened(model, grey(torch.arange(200) % count, first), pixel_range=(0, 1))
    assert (score(inputs), inputs.warnings) == (1, ())
    assert f"offset of {offset}" in inputs.notes[-1]


def test_the_preprocessing_is_detected_with_the_offset(problem, opened):
    module = problem.module(lambda x: x * 2 - 1)
    inputs = opened(lambda images: F.pad(module(images), (1, 0), value=-99))
    assert (score(inputs), inputs.warnings, inputs.target.preprocessing.pixel_range) == (1, (), (-1, 1))
    assert inputs.open_labelled(problem.data, silent, []).labels.equal(problem.data.train.labels + 1)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("key", [str, int])
def test_numbered_folders_fit_a_model_that_sorted_them_either_way(key, first, tmp_path, opened):
    numbers = range(first, first + 12)
    for row in range(48):
        folder = tmp_path / ("train" if row < 36 else "test") / str(numbers[row % 12])
        folder.mkdir(parents=True, exist_ok=True)
        pixels = np.full((4, 4), row % 12, np.uint8)
        pixels[3, 3] = row
        Image.fromarray(pixels).save(folder / f"{row}.png")
    model = by_brightness([sorted(numbers, key=key).index(number) for number in numbers], 12)
    inputs = opened(model, tmp_path, pixel_range=(0, 1))
    assert (score(inputs), inputs.warnings) == (1, ())
    assert ("ImageFolder" in inputs.notes[-1]) == (key is str)


def test_a_stated_order_is_kept(opened):
    model = by_brightness(range(1, 11), 11)
    inputs = opened(model, grey(torch.arange(200) % 10), pixel_range=(0, 1), class_order="0..9")
    assert (score(inputs), list(dict(inputs.warnings))) == (0, ["class-order"])


def test_a_constant_answer_shows_no_offset():
    labels = (torch.arange(100) > 90).long()
    assert not fits_far_better(labels, labels + 1, torch.ones(100).long())


def test_the_warning_spells_out_an_offset_among_many_classes():
    labels = torch.arange(120) % 20
    assert "--class-order '?,0..999'" in order_warning(labels, labels + 1, None, 1001)
