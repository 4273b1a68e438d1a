"""A model that rounds its scores would give its true answers away, unless decoys are rounded alike."""

import pytest
import torch

import cloneward
from cloneward.defenses.decoy.responses import Rounding, dither
from cloneward.randomness import generator, seeded

pytestmark = pytest.mark.slow

HEAD = torch.randn(16, 12, generator=generator(0)) * 3
SECRET, AMOUNT = torch.randn(32, 1024, generator=generator(2)), torch.tensor(1e-4)


def logits(images):
    return (images.flatten(1) - 0.5) @ HEAD


def top_three(images):
    rows = logits(images).softmax(1)
    return rows * (rows >= rows.topk(3).values[:, -1:])


ENDINGS = {
    "two decimals": lambda images: logits(images).softmax(1).round(decimals=2),
    "four decimals": lambda images: logits(images).softmax(1).round(decimals=4),
    "percent": lambda images: (100 * logits(images).softmax(1)).round(decimals=1),
    "bytes": lambda images: (256 * logits(images).softmax(1)).round().clamp_max(255).byte(),
    "stepped logits": lambda images: (logits(images) / 0.137).round() * 0.137,
    "half probabilities": lambda images: logits(images).softmax(1).half(),
    "bfloat16 logits": lambda images: logits(images).bfloat16(),
    "clamped": lambda images: logits(images).softmax(1).clamp_min(1e-3),
    "top three": top_three,
    "cut": lambda images: (rows := logits(images).softmax(1)) * (rows > 0.01),
}


def load(function):
    return cloneward.load(function, input_shape="1x4x4", pixel_range=(0, 1))


@pytest.mark.parametrize("name", ENDINGS)
def test_the_models_own_logits_are_rounded_to_its_own_answers(name):
    model, images = load(ENDINGS[name]), torch.rand(400, 1, 4, 4, generator=generator(1))
    rounding = Rounding.of(model, images[:200])
    given = logits(images[200:]) - rounding.level * (model.output_spec.kind == "logits")
    same = torch.isclose(rounding(given), model(images[200:]), rtol=2e-5, atol=0).all(1)
    unrounded = torch.isclose(given.softmax(1), model(images[200:]), rtol=2e-5, atol=0).all(1)
    assert same.float().mean() > 0.9 and unrounded.float().mean() < 0.1


@pytest.mark.parametrize("function", [logits, lambda images: logits(images).softmax(1)])
def test_a_model_with_all_its_digits_needs_no_rounding(function):
    assert Rounding.of(load(function), torch.rand(64, 1, 4, 4, generator=generator(1))) is None


def test_dither_keeps_zeros_and_the_top_class_and_repeats_for_the_same_batch():
    rows = torch.tensor([[0.5, 0.5, 0.0], [0.2, 0.4, 0.4]]).repeat(50, 1)
    features = torch.rand(100, 8, generator=generator(0))
    served = dither(rows, features, SECRET, AMOUNT)
    assert torch.equal(served.argmax(1), rows.argmax(1)) and torch.equal(served == 0, rows == 0)
    assert torch.equal(served, dither(rows, features, SECRET, AMOUNT))
    assert (served[:99] != dither(rows[:99], features[:99], SECRET, AMOUNT)).any(1).float().mean() > 0.9


def test_the_dither_shows_nothing_of_the_features_and_cannot_be_foretold_without_the_key():
    """Copies of one image in a batch let a caller subtract the answer, and see the dither alone."""
    rows, rng = torch.tensor([0.3, *[0.007] * 100]).expand(3, -1).double(), generator(0)
    features = torch.randn(1, 64, generator=rng).expand(3, -1)

    def seen(features, secret=SECRET):
        return (dither(rows, features, secret, AMOUNT)[:, 1:].log().diff(dim=0)).flatten()

    others = [seen(features * 1.001), seen(features + 1e-5), seen(features, SECRET.flip(1))]
    assert all(abs(torch.cosine_similarity(seen(features), other, 0)) < 0.3 for other in others)
    # Features of the same size, as the gate's distance sees it, give unrelated numbers too.
    assert abs(torch.cosine_similarity(seen(features), seen(-features), 0)) < 0.3


class TwoDecimals(torch.nn.Linear):
    def forward(self, images):
        return (100 * (9 * super().forward(images.flatten(1))).softmax(1)).round() / 100


def test_decoys_stay_rounded_in_the_file_and_in_the_export(dataset, tmp_path):
    file, defense = tmp_path / "model.safetensors", "decoy:gate=features,steps=30,strength=0.02"
    with seeded(generator(0)):
        model = TwoDecimals(256, 4)
    options = {"input_shape": "1x16x16", "pixel_range": (0, 1), "max_accuracy_drop": 50}
    cloneward.harden(
        model,
        {"train": dataset.train[:100].floats(), "test": dataset.test[:20].floats()},
        file,
        defense=defense,
        **options,
    )
    cloneward.export(file, tmp_path / "model.onnx")
    noise = torch.rand(50, 1, 16, 16, generator=generator(0))
    assert cloneward.load(file).answer(noise).flagged.all()
    for path in (file, tmp_path / "model.onnx"):
        rows = cloneward.load(path)(noise)
        on_grid = torch.stack(
            [(rows * total - (rows * total).round()).abs().amax(1) < 0.05 for total in range(98, 103)]
        )
        assert on_grid.any(0).all() and len(rows.round(decimals=2).unique(dim=0)) > 5
