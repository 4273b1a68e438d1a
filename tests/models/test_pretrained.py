import json
import shutil
from pathlib import Path

import pytest
import torch
from library_models import save_folder, timm_model, vit
from safetensors.torch import save_file
from toy import CLASSES, SHAPE

from cloneward.errors import InputError
from cloneward.models.zoo import build_network, stored_name
from cloneward.randomness import generator
from cloneward.storage.model_file import restore_model, save_model
from cloneward.storage.weights import read_safetensors
from cloneward.targets.local import WrappedTarget
from cloneward_runtime.shape import ImageShape

pytestmark = pytest.mark.slow

COLOUR = ImageShape(3, 64, 64)


def plain(network):
    return {name: tensor.contiguous() for name, tensor in network.state_dict().items()}


@pytest.fixture(scope="module")
def resnet():
    return build_network("resnet18", COLOUR, 5, generator("published")).eval()


@pytest.fixture(scope="module")
def timm_folder(resnet, tmp_path_factory):
    folder = tmp_path_factory.mktemp("timm")
    save_file(plain(resnet), folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps({"pretrained_cfg": {"mean": [0.5] * 3, "std": [0.25] * 3}})
    )
    return folder


def test_layers_have_torchvisions_names(resnet):
    assert {"conv1.weight", "layer2.0.downsample.1.running_var", "layer4.1.bn2.bias", "fc.bias"} < set(
        plain(resnet)
    )


@torch.no_grad()
def test_a_resnet_keeps_its_body_and_normalisation_and_gets_a_new_head(resnet, timm_folder):
    clone = build_network(str(timm_folder), ImageShape(1, 64, 64), 5, generator(0)).eval()
    assert clone.pretrained
    grey = torch.rand(2, 1, 64, 64, generator=generator(1))
    wanted = resnet((grey.repeat(1, 3, 1, 1) - 0.5) / 0.25)
    assert not torch.allclose(clone(grey), wanted, atol=1e-3)
    clone.network.fc = resnet.fc
    torch.testing.assert_close(clone(grey), wanted)


def test_a_saved_clone_opens_without_its_source(resnet, tmp_path, dataset):
    source = tmp_path / "resnet18.pth"
    torch.save({f"module.{name}": tensor for name, tensor in plain(resnet).items()}, source)
    clone = build_network(str(source), SHAPE, CLASSES, generator(0))
    target = WrappedTarget.of_network(clone, stored_name(str(source)), SHAPE, CLASSES)
    save_model(target, path := tmp_path / "clone.safetensors")
    source.unlink()
    images = dataset.test.floats(slice(2))
    assert target.architecture == "torchvision:resnet18"
    torch.testing.assert_close(restore_model(*read_safetensors(path), path)(images), target(images))


def test_a_file_of_our_own_carries_over_to_other_channels_and_classes(target, dataset, tmp_path):
    save_model(target, name := str(tmp_path / "own.safetensors"))
    images = dataset.test.floats(slice(4))
    colour = build_network(name, SHAPE._replace(channels=3), CLASSES, generator(1))
    torch.testing.assert_close(colour(images.repeat(1, 3, 1, 1)).softmax(1), target(images))
    wider = build_network(name, SHAPE, 9, generator(1))
    assert (wider(images).shape, wider.pretrained, stored_name(name)) == ((4, 9), True, "lenet5-fifth")
    assert torch.equal(wider[0].weight, target.network()[0].weight)


def test_a_timm_resnet_fits_the_zoos_and_knows_its_base():
    name = "hf:timm/resnet18.a1_in1k"
    clone = WrappedTarget.of_network(
        build_network(name, COLOUR, 3, generator(0)), stored_name(name), COLOUR, 3
    )
    own = build_network("resnet18-adapted", COLOUR, 3, generator(0))
    own.load_state_dict(clone.network().state_dict())
    assert (clone.architecture, clone.base) == ("timm:resnet18", name)
    assert WrappedTarget.of_network(own, "timm:resnet18", COLOUR, 3).digest() == clone.digest()


@pytest.mark.parametrize(("make", "stored"), [(timm_model, "timm:test_resnet"), (vit, "transformers:vit")])
def test_any_architecture_keeps_its_body_and_opens_without_its_source(make, stored, tmp_path, dataset):
    source = make()
    folder = save_folder(source, tmp_path / "source")
    clone = build_network(str(folder), SHAPE, CLASSES + 3, generator(0))
    target = WrappedTarget.of_network(clone, stored_name(str(folder)), SHAPE, CLASSES + 3)
    assert (target.architecture, clone.pretrained) == (stored, True)
    assert torch.equal(next(clone.parameters()), next(source.parameters()))
    save_model(target, path := tmp_path / "clone.safetensors")
    shutil.rmtree(folder)
    images, restored = dataset.test.floats(slice(2)), restore_model(*read_safetensors(path), path)
    torch.testing.assert_close(restored(images), target(images))
    assert restored.digest() == target.digest()
    assert build_network(str(path), SHAPE, 2, generator(1))(images).shape == (2, 2)


@pytest.mark.parametrize(("make", "stored"), [(timm_model, "timm:test_resnet"), (vit, "transformers:vit")])
def test_a_lone_file_is_the_network_that_the_config_beside_it_names(make, stored, resnet, tmp_path):
    source = make()
    folder = save_folder(source, tmp_path)
    file = (folder / "model.safetensors").rename(folder / "tuned.safetensors")
    for name in (str(file), str(folder)):
        assert stored_name(name) == stored
        clone = build_network(name, SHAPE, CLASSES, generator(0))
        assert torch.equal(next(clone.parameters()), next(source.parameters()))
    save_file(plain(resnet), folder / "stranger.safetensors")
    assert stored_name(str(folder / "stranger.safetensors")) == "torchvision:resnet18"
    save_file({"blocks.0.weight": torch.ones(1)}, file)
    with pytest.raises(InputError, match=f"does not fit {stored}"):
        stored_name(str(file))


class Toucher:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_unusable_weights_are_refused_early(resnet, tmp_path):
    save_file({"blocks.0.weight": torch.ones(1)}, tmp_path / "vit.safetensors")
    save_file(plain(resnet) | {"layer1.0.se.fc1.weight": torch.ones(1)}, tmp_path / "se.safetensors")
    torch.save(Toucher(tmp_path / "ran"), tmp_path / "code.pt")
    for name, message in {
        "vit.safetensors": "no network that cloneward has",
        "se.safetensors": "variant of ResNet",
        "code.pt": "not a plain state dict",
        "absent.pth": "no file",
        "": "holds 3 files of weights",
    }.items():
        with pytest.raises(InputError, match=message):
            stored_name(str(tmp_path / name))
    assert not (tmp_path / "ran").exists()
