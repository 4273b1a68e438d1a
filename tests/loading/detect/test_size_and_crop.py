"""Size and crop are found on photos that hold the handmade problem's images among clutter."""

import pytest
import torch
import torch.nn.functional as F
from data_forms import save
from handmade import NAMES, Problem, score
from torch import nn

from cloneward.data.images import Dataset, Images
from cloneward.data.resize import ResizeSpec
from cloneward.randomness import generator
from cloneward.targets.local import WrappedTarget

pytestmark = pytest.mark.slow

PROBLEM = Problem((3, 8, 8))
MEAN, STD = (torch.tensor(v).view(3, 1, 1) for v in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
SCALINGS = {
    "--mean 0.485": lambda x: (x - MEAN) / STD,
    "--pixel-range 0 1": lambda x: x,
    "--pixel-range -1 1": lambda x: x * 2 - 1,
    "--pixel-range 0 255 --bgr": lambda x: x.flip(1) * 255,
}
IMAGENET = SCALINGS["--mean 0.485"]
# The size of the subject, the clutter beside and above it, and the resize and crop that undo those.
SCENES = {
    "crop": ((96, 96), (40, 0), (96, 96)),
    "squash": ((96, 176), (0, 0), (None, None)),
    "margin": ((96, 96), (40, 7), (109, 96)),
}


class Network(nn.Module):
    """It runs at any size, and is right at 96 pixels alone."""

    def __init__(self, prepare=IMAGENET):
        super().__init__()
        self.head = PROBLEM.module(prepare)

    def forward(self, images):
        cells = F.avg_pool2d(F.pad(images, (0, 96, 0, 96))[:, :, :96, :96], 12)
        return self.head(cells)


def staged(images, scene):
    size, (beside, above), _ = SCENES[scene]
    subject = F.interpolate(images.pixels, size)
    shape = len(images), 3, size[0] + 2 * above, size[1] + 2 * beside
    photos = 255 * torch.randint(2, (len(images), 3, 1, 1), generator=generator(1)).byte().expand(shape)
    photos[:, :, above : above + size[0], beside : beside + size[1]] = subject
    return Images(photos, images.labels)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for scene in SCENES:
        for split, images in (("train", PROBLEM.data.train[:96]), ("test", PROBLEM.data.test[:12])):
            for row, pixels in enumerate(staged(images, scene).pixels):
                name = NAMES[images.labels[row]]
                save(root / scene / split / name / f"{row}.bmp", pixels.permute(1, 2, 0).numpy())
    return root


@pytest.mark.parametrize("scene", SCENES)
def test_the_crop_is_found(scene, photos, opened):
    inputs = opened(Network(), photos / scene, input_shape="3x96x96")
    assert (inputs.resizing.resize, inputs.resizing.crop) == SCENES[scene][2]
    assert (score(inputs), inputs.warnings) == (1, ())
    assert (inputs.target.resizing, inputs.target.class_names) == (inputs.resizing, NAMES)
    assert "bilinear, also detected" in inputs.target.description


@pytest.mark.parametrize("flags", SCALINGS)
def test_the_scaling_is_found_with_it(flags, photos, opened):
    inputs = opened(Network(SCALINGS[flags]), photos / "crop", input_shape="3x96x96")
    assert (inputs.resizing.crop, score(inputs)) == (96, 1)
    assert inputs.target.preprocessing.flags == flags or "--mean" in flags
    assert ("ImageNet" in inputs.target.description) == ("--mean" in flags)


@pytest.mark.parametrize("form", ["files", "arrays"])
def test_the_size_is_found(form, photos, opened):
    arrays = Dataset("wide", staged(PROBLEM.data.train[:96], "crop"), staged(PROBLEM.data.test[:12], "crop"))
    inputs = opened(Network(), photos / "crop" if form == "files" else arrays)
    assert (inputs.target.shape, inputs.resizing.crop, score(inputs)) == ((3, 96, 96), 96, 1)


def test_a_model_that_runs_at_one_size_only_gets_it(photos, opened):
    inputs = opened(nn.Sequential(nn.AvgPool2d(12), PROBLEM.module(IMAGENET)), photos / "crop")
    assert (inputs.target.shape, score(inputs)) == ((3, 96, 96), 1)


def test_a_tie_goes_to_the_central_crop_at_224(photos, opened):
    class Blind(nn.Module):
        def forward(self, images):  # it tells the three brightnesses apart, wherever it looks
            centre = images[:, :, images.shape[2] // 2, images.shape[3] // 2].mean(1, keepdim=True)
            return -100 * (centre - torch.tensor([0.25, 0.5, 0.75])) ** 2

    folder = photos / "flat"
    for row in range(36):
        level = (64, 128, 191)[row % 3]
        save(folder / f"{row % 3}/{row}.bmp", torch.full((160, 200, 3), level).byte().numpy())
    assert opened(Blind(), folder).resizing == ResizeSpec((3, 224, 224), 224, 224, crop_offset="floor")


def test_few_images_are_asked_about_and_threads_change_nothing(photos, opened, monkeypatch, tmp_path):
    asked, answer = [], WrappedTarget.answer
    monkeypatch.setattr(WrappedTarget, "answer", lambda self, x: asked.append(len(x)) or answer(self, x))
    alone = opened(Network(), photos / "crop", input_shape="3x96x96").target
    count = sum(asked)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)
    monkeypatch.setenv("CLONEWARD_CACHE", str(tmp_path))
    together = opened(Network(), photos / "crop", input_shape="3x96x96").target
    assert (together.digest(), together.description, sum(asked)) == (
        alone.digest(),
        alone.description,
        2 * count,
    )
    assert count < 300


def test_classes_in_another_order_do_not_mislead(photos, opened):
    inputs = opened(Network(), photos / "crop", input_shape="3x96x96", class_order=NAMES[1:] + NAMES[:1])
    assert "ImageNet" in inputs.target.description and inputs.resizing.crop == 96
    assert [check for check, _ in inputs.warnings] == ["class-order"]
    assert inputs.target.class_names is None


def test_flags_leave_nothing_to_find(photos, opened):
    scale = {"mean": MEAN, "std": STD, "input_shape": "3x96x96"}
    squashed = opened(Network(), photos / "crop", squash=True, interpolation="bicubic", **scale)
    assert squashed.resizing == ResizeSpec((3, 96, 96), interpolation="bicubic")
    assert "scaled whole to 96x96, bicubic, as given" in squashed.target.description


def test_a_model_that_nothing_suits_has_size_and_crop_named_as_causes(photos, opened):
    inputs = opened(Network(lambda x: x * 900 + 5000), photos / "crop", input_shape="3x96x96")
    message = dict(inputs.warnings)["preprocessing-ambiguous"]
    assert all(flag in message for flag in ("--input-shape", "--crop", "--mean"))


def test_a_settled_model_brings_its_fit_and_is_not_changed_by_flags(photos, opened):
    target = opened(Network(), photos / "margin", input_shape="3x96x96").target
    again = opened(target, photos / "margin")
    assert (again.resizing, score(again)) == (target.resizing, 1)
    assert opened(target, photos / "margin", squash=True).target.resizing.crop is None
    assert target.resizing.crop == 96
    target.resizing = None
    assert "--resize 96 --crop 96" in opened(target, photos / "margin").notes[0]
