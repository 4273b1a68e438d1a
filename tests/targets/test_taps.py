"""A model's features come with its answer, in whatever form the model is held, stored or exported."""

import copy
import pickle

import pytest
import torch
from torch import nn

import cloneward
from cloneward.data.images import Images
from cloneward.defenses import DEFENSES, Owner
from cloneward.defenses.hardened import Hardened
from cloneward.hardening.fit import with_feature_outputs
from cloneward.loading.formats.onnx_snapshot import to_onnx
from cloneward.randomness import generator, seeded
from cloneward.storage.model_file import save_model
from cloneward.targets.local import probe_images
from cloneward_runtime.shape import ImageShape

pytestmark = pytest.mark.slow

SHAPE = (3, 12, 12)
OPTIONS = {"input_shape": SHAPE, "pixel_range": (0, 1)}


class Mixed(nn.Module):
    """Maps, then tokens, then tokens with the batch second, and then one vector."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 24, 3)
        self.tokens, self.turned, self.head = nn.Linear(24, 20), nn.Linear(20, 12), nn.Linear(12, 5)

    def layer_inputs(self, images):
        maps = self.first(images).relu()
        tokens = self.second(maps).relu().flatten(2).transpose(1, 2)
        return maps, tokens, self.turned(self.tokens(tokens).transpose(0, 1)).mean(0)

    def forward(self, images):
        return 20 * self.head(self.layer_inputs(images)[2])


class OneOutput(nn.Sequential):
    def forward(self, images):
        return (super().forward(images),)


@pytest.fixture(scope="module")
def module():
    with seeded(generator(0)):
        return Mixed().eval()


@pytest.fixture(scope="module")
def images():
    return probe_images(ImageShape(*SHAPE), 40)


def as_onnx(module, images, folder):
    (folder / "model.onnx").write_bytes(to_onnx(OneOutput(module), {"x": images[:5]}, ["y"], "model"))
    return folder / "model.onnx"


FORMS = {
    "module": lambda module, *_: module,
    "onnx": as_onnx,
    "torchscript": lambda module, images, _: torch.jit.trace(module, images),
    "half": lambda module, *_: copy.deepcopy(module).bfloat16(),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("form", FORMS)
def test_features_are_the_pooled_inputs_of_layers(form, module, images, tmp_path):
    plain = cloneward.load(FORMS[form](module, images, tmp_path), **OPTIONS)
    tapped = with_feature_outputs(plain)
    maps, tokens, vector = module.layer_inputs(images)
    expected = torch.cat([maps.mean((2, 3)), tokens.mean(1), vector], 1).detach()
    save_model(tapped, tmp_path / "model.safetensors")
    close = {"atol": 0.05 if form == "half" else 1e-5, "rtol": 0}
    for model in (tapped, pickle.loads(pickle.dumps(tapped)), cloneward.load(tmp_path / "model.safetensors")):
        torch.testing.assert_close(model.answer(images).features, expected, **close)
        torch.testing.assert_close(model(images), plain(images), **close)
    assert plain.answer(images).features is None
    assert form in ("torchscript", "half") or tapped.digest() == plain.digest()


@pytest.mark.parametrize("form", ["module", "onnx"])
def test_a_gate_on_features_takes_one_pass_and_exports(form, module, images, tmp_path, monkeypatch):
    model = cloneward.load(FORMS[form](module, images, tmp_path), **OPTIONS)
    defense = DEFENSES.create("decoy:gate=features,steps=20,strength=0.3")
    hardened = Hardened.fit(model, defense, Owner(Images(images), generator(0), bytes(16)))
    images = torch.cat([images[:20], torch.rand(20, *SHAPE, generator=generator(0)).round()])
    assert hardened.guard.stand_in is None and 0 < hardened.answer(images).flagged.sum() < len(images)
    save_model(hardened, tmp_path / "hardened.safetensors")
    for source in (hardened, tmp_path / "hardened.safetensors"):
        cloneward.export(source, tmp_path / "hardened.onnx")
        exported = cloneward.load(tmp_path / "hardened.onnx")
        torch.testing.assert_close(exported(images), hardened(images), atol=2e-3, rtol=0)

    backend, passes = type(hardened.original.backend), []
    run = backend.run
    monkeypatch.setattr(backend, "run", lambda *given: passes.append(1) or run(*given))
    hardened(images[:3])
    assert len(passes) == 1


def test_a_function_has_no_features(module):
    model = cloneward.load(lambda images: module(images), **OPTIONS)
    assert with_feature_outputs(model).taps == ()
