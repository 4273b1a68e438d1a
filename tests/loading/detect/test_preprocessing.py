from dataclasses import replace

import pytest
import torch
from handmade import NAMES, Problem, assert_close, channels_last, score
from hypothesis import given
from hypothesis import strategies as st
from mock_endpoint import mock_endpoint

from cloneward.data.images import Dataset, Images
from cloneward.errors import InputError
from cloneward.loading.detect.class_order import better_order
from cloneward.progress import silent
from cloneward.randomness import generator


def standardised(mean, std):
    return lambda x: (x - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)


IMAGENET = standardised([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
CONVENTIONS = {
    "0..1": (3, lambda x: x, "in 0..1 ("),
    "0..255": (3, lambda x: x * 255, "in 0..255 ("),
    "-1..1": (3, lambda x: x * 2 - 1, "in -1..1 ("),
    "BGR": (3, lambda x: x.flip(1), "in 0..1, blue first"),
    "ImageNet": (3, IMAGENET, "ImageNet statistics"),
    "ImageNet, channels last": (3, lambda x: channels_last(IMAGENET(x)), "ImageNet statistics"),
    "CIFAR": (3, standardised([0.4914, 0.4822, 0.4465], [0.247, 0.2435, 0.2616]), "statistics"),
    "Caffe": (3, lambda x: standardised([103.939, 116.779, 123.68], [1.0])(x.flip(1) * 255), "Caffe"),
    "MNIST": (1, standardised([0.1307], [0.3081]), "the MNIST statistics"),
}


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_the_usual_conventions_are_found_and_stated(convention, path, opened):
    channels, prepare, words = CONVENTIONS[convention]
    problem = Problem((channels, 6, 8))
    inputs = opened(problem.onnx(path, prepare), problem.data)
    assert_close(inputs.target(problem.batch), problem.expected(), 0.01)
    assert words in inputs.target.description
    assert inputs.target.description in inputs.notes[0]
    assert len(inputs.data.test) == 120


def test_the_datas_own_statistics_are_tried(opened):
    problem = Problem((1, 6, 8))
    problem.templates = problem.templates * 0.3 + 0.65
    data = Dataset("pale", problem.images(240, 1), problem.images(120, 2))
    pixels = data.train.floats()
    inputs = opened(problem.module(standardised([pixels.mean()], [pixels.std()])), data)
    assert "own statistics" in inputs.target.description
    assert score(inputs) > 0.95


def test_flags_override_detection(problem, path, opened):
    problem.onnx(path, IMAGENET)
    assert score(opened(path, pixel_range="0 1")) < 0.5
    for mean, std in [("0.485,0.456,0.406", "0.229,0.224,0.225"), ("123.7,116.3,103.5", "58.4,57.1,57.4")]:
        target = opened(path, mean=mean, std=std).target
        assert_close(target(problem.batch), problem.expected())
        assert "detected" not in target.description


def test_three_means_do_not_fit_a_grey_model(path, load):
    with pytest.raises(InputError, match="one value each"):
        load(Problem((1, 6, 8)).onnx(path), mean="0.5,0.5,0.5")


def test_a_tie_goes_to_the_plainest_though_another_is_more_confident(dataset, target, opened):
    inputs = opened(target.network(), dataset)
    assert inputs.target.preprocessing.flags == "--pixel-range 0 1"


def scale_free(problem, sharpness):
    """A model of two classes that any positive scale suits."""
    direction = (problem.templates[1] - problem.templates[0]).flatten()
    return lambda images: images.flatten(1) @ torch.stack([-direction, direction], 1) * sharpness


@pytest.mark.parametrize(("sharpness", "white"), [(2, 1), (20, 1), (0.02, 255)])
def test_scales_that_give_the_same_classes_are_no_doubt(sharpness, white, opened):
    problem = Problem((1, 6, 8), classes=2)
    inputs = opened(scale_free(problem, sharpness), problem.data)
    assert (inputs.target.preprocessing.flags, inputs.warnings) == (f"--pixel-range 0 {white}", ())


def by_level(centre, sharpness=60.0, bias=0.0):
    """One logit, which is high where the mean pixel is near `centre`."""
    return lambda x: 3 + bias - sharpness * (x.mean((1, 2, 3))[:, None] / centre - 1).abs()


def rare_data(count=1000):
    labels = (torch.arange(count) % 33 == 32).long()
    rng = generator(0)
    usual = 0.1 + 0.42 * torch.rand(count, generator=rng)
    levels = torch.where(labels == 1, 0.5 + 0.01 * torch.rand(count, generator=rng), usual)
    images = Images(levels.view(-1, 1, 1, 1).repeat(1, 1, 4, 4), labels)
    return Dataset("rare", images, images)


@pytest.mark.parametrize(("bias", "threshold"), [(0, None), (-5, None), (-5, 0.01), (0, 0.9)])
def test_a_scale_that_never_finds_the_rare_class_loses_though_it_is_more_accurate(bias, threshold, opened):
    inputs = opened(by_level(127.5, bias=bias), rare_data(), threshold=threshold)
    assert (inputs.target.preprocessing.flags, inputs.warnings) == ("--pixel-range 0 255", ())
    assert inputs.target.threshold == threshold


def test_images_of_one_class_decide_nothing(problem, path, opened):
    train = problem.data.train
    data = replace(problem.data, train=train[train.labels == 0])
    assert "preprocessing-ambiguous" in dict(opened(problem.onnx(path, IMAGENET), data).warnings)


def fallible(problem, wrong):
    """A model that errs on each image whose first pixel is among those that `wrong` gives for its scale."""
    module = problem.module()

    def model(images):
        scale = 255 if images.max() > 200 else 1
        if images.min() < 0 or images.max() > scale:
            return torch.zeros(len(images), 6)
        errs = torch.isin((images[:, 0, 0, 0] * 255 / scale).round() % 10, torch.tensor(wrong[scale]))
        return 4.0 * torch.eye(6)[(module(images / scale).argmax(1) + 2 * errs) % 6]

    return model


def test_candidates_that_do_as_well_with_other_answers_are_a_doubt_that_names_their_flags(opened):
    problem = Problem((1, 6, 8))
    model = fallible(problem, {1: [0.0, 1.0], 255: [2.0, 3.0]})
    inputs = opened(model, problem.data)
    message = dict(inputs.warnings)["preprocessing-ambiguous"]
    assert all(words in message for words in ("240 labelled", "--pixel-range 0 1", "--pixel-range 0 255"))
    assert inputs.target.assumed and "detected" not in inputs.target.description
    assert not opened(model, problem.data, pixel_range=(0, 255)).warnings


def test_the_validation_images_decide_what_the_training_images_cannot(opened):
    problem = Problem((1, 6, 8))
    model = fallible(problem, {1: [0.0, 1.0], 255: [2.0]})
    few = replace(problem.data, train=problem.images(36, 1))
    assert "preprocessing-ambiguous" in dict(opened(model, few).warnings)
    inputs = opened(model, replace(few, validation=problem.images(1500, 3)))
    assert (inputs.target.preprocessing.flags, inputs.warnings) == ("--pixel-range 0 255", ())


@pytest.mark.parametrize("white", [4095, 65535])
@pytest.mark.parametrize("stated", [True, False])
def test_the_bit_depth_is_found_with_the_scaling(white, stated, opened):
    problem = Problem((1, 6, 8))
    data = tuple(
        ((x.floats()[:, 0] * 4095).numpy().astype("uint16"), x.labels) for x in problem.data.splits.values()
    )
    model = problem.module(lambda x: x * 4095 / white)
    inputs = opened(model, data, **({"pixel_range": (0, 1)} if stated else {}))
    assert (inputs.data.white, inputs.target.resizing.white, score(inputs)) == (white, white, 1)


def test_dark_pixels_lose_to_the_smaller_depth_though_they_give_the_same_classes(opened):
    problem = Problem((1, 6, 8), classes=2)
    data = [
        ((x.floats()[:40, 0] * 4095).numpy().astype("uint16"), x.labels[:40])
        for x in problem.data.splits.values()
    ]
    assert opened(scale_free(problem, 20), tuple(data), pixel_range=(0, 1)).data.white == 4095


def test_a_stronger_scaling_wins_if_the_model_is_far_too_unsure_on_the_plain_one(opened):
    problem = Problem((1, 6, 8), classes=2)
    train = problem.images(1000, 1)
    noisy = train.with_labels(train.labels ^ (torch.arange(1000) % 49 == 0))
    inputs = opened(scale_free(problem, 1), replace(problem.data, train=noisy))
    assert not inputs.target.preprocessing.keeps_values and not inputs.warnings
    assert 0.75 < inputs.target(problem.batch).amax(1).mean() < 0.99


def test_an_odd_pixel_order_claims_no_detection(problem, path, opened):
    shuffle = torch.randperm(144, generator=generator(3))
    inputs = opened(problem.onnx(path, lambda x: (x.flatten(1) * 900 + 5000)[:, shuffle]))
    assert inputs.target.preprocessing.flags == "--pixel-range 0 1"
    assert "none of the" in inputs.target.description


def test_a_scale_that_breaks_the_model_is_passed_over(problem, opened):
    module = problem.module(IMAGENET)
    assert score(opened(lambda images: module(images) * (10 - images.amax()).sqrt())) == 1


def test_test_images_do_not_sway_the_choice(problem, path, opened):
    wrong = Images(255 - problem.data.test.pixels, problem.data.test.labels)
    problem.onnx(path, IMAGENET)
    assert opened(path, replace(problem.data, test=wrong)).target.digest() == opened(path).target.digest()


def test_without_a_training_split_the_images_used_are_not_scored(problem, opened):
    module, seen = problem.module(), []
    data = replace(problem.data, train=None)
    inputs = opened(lambda images: seen.extend(images) or module(images), data)
    seen = {image.numpy().tobytes() for image in seen}
    assert len(inputs.data.test) == 96
    assert sum(image.numpy().tobytes() in seen for image in data.test.floats()) == 24
    assert not any(image.numpy().tobytes() in seen for image in inputs.data.test.floats())
    assert "not scored" in inputs.notes[0]
    assert len(opened(module, data, pixel_range=(0, 1), layout="nchw").data.test) == 120


def test_unlabelled_images_get_a_warning_unless_flags_settle_it(problem, path, opened):
    data = Dataset("unlabelled", None, Images(problem.data.test.pixels))
    assert [check for check, _ in opened(problem.onnx(path), data).warnings] == ["preprocessing-ambiguous"]
    assert not opened(path, data, pixel_range=(0, 1)).warnings


def test_a_model_loaded_without_data_is_checked_once_there_is_some(problem, path, load, opened):
    target = load(problem.onnx(path, IMAGENET))
    assert "assumed" in target.description
    assert load(target) is target
    assert score(opened(target)) == 1
    assert score(opened(load(path, pixel_range=(0, 1)))) < 0.5


def test_an_endpoint_takes_its_shape_and_classes_from_the_data_and_is_only_probed(problem, opened):
    sent = []

    def labels(body):
        sent.extend(body["instances"])
        return {"predictions": problem.expected(torch.tensor(body["instances"])).argmax(1).tolist()}

    with mock_endpoint(labels) as server:
        target = opened(f"{server.url}/v1/models/m:predict").target
    assert (target.shape, target.classes) == ((3, 6, 8), 6)
    assert len(sent) <= target.probe_queries


def relabelled(data, order, names):
    train, test = (
        Images(split.pixels, torch.tensor(order)[split.labels]) for split in (data.train, data.test)
    )
    return Dataset("relabelled", train, test, None, names)


@pytest.mark.parametrize("order", [[1, 0, 2, 3, 4, 5], [3, 4, 5, 2, 0, 1]])
@pytest.mark.parametrize("named", [True, False])
def test_a_wrong_class_order_is_reported_with_its_fix(order, named, problem, path, opened):
    names = tuple(NAMES[order.index(label)] for label in range(6)) if named else None
    data = relabelled(problem.data, order, names)
    inputs = opened(problem.onnx(path, IMAGENET), data)
    fix = ",".join(NAMES if named else map(str, order))
    assert "ImageNet" in inputs.target.description
    assert f"--class-order {fix}," in dict(inputs.warnings)["class-order"]

    fixed = opened(path, data, class_order=fix)
    assert (score(fixed), fixed.warnings) == (1, ())
    assert fixed.open_labelled(data, silent, []).labels.equal(problem.data.train.labels)


def test_a_missing_class_that_shifts_only_the_last_is_reported(problem, path, opened):
    train, test = (split[split.labels != 4] for split in (problem.data.train, problem.data.test))
    names = (*NAMES[:4], NAMES[5])
    data = relabelled(Dataset("lacking", train, test), [0, 1, 2, 3, 4, 4], names)
    inputs, fix = opened(problem.onnx(path), data), ",".join((*NAMES[:4], "?", NAMES[5]))
    assert fix in dict(inputs.warnings)["class-order"]
    assert "names 5 of the model's 6 classes" in inputs.notes[-1]

    fixed = opened(path, data, class_order=fix)
    assert (score(fixed), fixed.warnings, len(fixed.notes)) == (1, (), 1)


def test_our_own_models_get_the_class_order_check(dataset, target, opened):
    assert not opened(target, dataset).warnings
    assert "class-order" in dict(opened(target, relabelled(dataset, [1, 2, 3, 0], None)).warnings)


@given(st.integers(2, 200), st.floats(0, 1), st.integers(0, 1000))
def test_random_mistakes_are_no_wrong_order(classes, accuracy, seed):
    rng = generator(seed)
    labels = torch.arange(128) % min(classes, 21)
    guesses = torch.randint(classes, (128,), generator=rng)
    assert not better_order(labels, torch.where(torch.rand(128, generator=rng) < accuracy, labels, guesses))


def test_two_classes_merged_are_no_wrong_order():
    labels = torch.arange(120) % 6
    assert not better_order(labels, labels.clamp(min=1))


def test_labels_beyond_the_models_classes(problem, path, opened):
    data = relabelled(problem.data, range(1, 7), None)
    with pytest.raises(InputError, match=r"labels up to 6.*6 classes.*--class-order 1\.\.6"):
        opened(problem.onnx(path), data)
    assert score(opened(path, data, class_order="1..6")) == 1
    with pytest.raises(InputError, match="lacks the data's class '6'"):
        opened(path, data, class_order="1..5")
    with pytest.raises(InputError, match="lists 7 classes"):
        opened(path, data, class_order="0..6")
