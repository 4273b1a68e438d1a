import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import cloneward
from cloneward.errors import InputError
from cloneward.models.training.supervised import Checkpoint
from cloneward.models.zoo import ARCHITECTURES, build_network, stored_name
from cloneward.randomness import generator, seeded
from cloneward_runtime.shape import ImageShape

pytestmark = pytest.mark.slow

COLOUR = ImageShape(3, 32, 32)
RELEASED = json.loads((Path(__file__).parents[1] / "fixtures" / "networks-0.1.0.json").read_text())


def parameters(name, shape, classes):
    with torch.device("meta"):
        return sum(
            weights.numel() for weights in ARCHITECTURES[name](ImageShape(*shape), classes).parameters()
        )


@pytest.mark.parametrize(
    ("name", "ten", "hundred"),
    [
        ("resnet18-8x", 11_173_962, 11_220_132),
        ("resnet34-8x", 21_282_122, 21_328_292),
        ("mobilenetv2", 2_236_682, 2_351_972),
        ("densenet121", 6_956_426, 7_048_676),
        ("googlenet", 5_490_986, 5_583_236),
    ],
)
def test_the_published_sizes_for_10_and_100_classes(name, ten, hundred):
    assert [parameters(name, (3, 32, 32), classes) for classes in (10, 100)] == [ten, hundred]


@pytest.mark.parametrize(
    ("name", "colour", "grey"),
    [("lenet5", 62_006, 61_706), ("lenet5-half", 15_888, 15_738), ("lenet5-fifth", 11_764, 11_564)],
)
def test_the_published_sizes_of_the_lenets(name, colour, grey):
    assert [parameters(name, shape, 10) for shape in ((3, 32, 32), (1, 28, 28))] == [colour, grey]


@pytest.mark.parametrize(
    ("name", "count"), [("resnet18", 11_689_512), ("resnet34", 21_797_672), ("resnet50", 25_557_032)]
)
def test_the_sizes_of_the_imagenet_resnets(name, count):
    assert parameters(name, (3, 224, 224), 1000) == count


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if "34" not in name and "50-" not in name])
@pytest.mark.parametrize("shape", [(1, 1, 2), (3, 3, 225)])
def test_any_shape_gives_logits_that_depend_on_the_image(name, shape):
    network = build_network(name, ImageShape(*shape), 7, generator(0)).requires_grad_(False)
    logits = network(torch.rand(2, *shape, generator=generator(1)))
    assert logits.shape == (2, 7)
    assert logits.isfinite().all()
    assert not torch.equal(logits[0], logits[1])


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean 'resnet18-8x'"):
        stored_name("resnet18_8x")


@pytest.mark.parametrize("name", RELEASED)
@torch.no_grad()
def test_a_seed_gives_the_network_that_it_gave_in_the_first_release(name):
    network = build_network(name, COLOUR, 3, generator(0))
    with seeded(generator(1)):
        logits = network(torch.rand(4, 3, 32, 32))
    assert logits[0].tolist() == pytest.approx(RELEASED[name]["logits"], abs=2e-3)


def with_released_keys(name):
    """A network whose tensors all differ, and its state as the first release named it."""
    network = build_network(name, COLOUR, 3, generator(0))
    for number, tensor in enumerate(network.state_dict().values()):
        tensor.add_(number / 1e6 if tensor.is_floating_point() else number)
    state = network.state_dict()
    layers = dict.fromkeys(key.rpartition(".")[0] for key in state if "." in key)
    released = dict(zip(layers, RELEASED[name]["layers"].split(), strict=True))
    parts = {key: key.rpartition(".") for key in state}
    return network, {
        released.get(layer, "") + dot + own: state[key] for key, (layer, dot, own) in parts.items()
    }


@pytest.mark.parametrize("name", ["resnet18-adapted", "densenet121", "mobilenetv2", "googlenet"])
def test_weights_under_the_keys_of_the_first_release_open(name, tmp_path):
    network, old = with_released_keys(name)
    header = {"format": 1, "kind": "network", "architecture": name, "shape": COLOUR, "classes": 3}
    old_head, head = (list(state)[-1].removesuffix(".bias") for state in (old, network.state_dict()))
    header["taps"] = [(old_head, network.get_submodule(head).in_features, False)]
    tensors = {key: tensor.contiguous() for key, tensor in old.items()}
    save_file(tensors, path := tmp_path / "old.safetensors", {"cloneward": json.dumps(header)})
    bare = cloneward.load({"state_dict": old}, arch=name, input_shape="3x32x32").backend.user_module()
    target = cloneward.load(path)
    assert [tap.name for tap in target.taps] == [head]
    for opened in (target.network(), build_network(str(path), COLOUR, 3, generator(1)), bare):
        torch.testing.assert_close(opened.state_dict(), network.state_dict(), rtol=0, atol=0)


def test_a_training_checkpoint_with_the_keys_of_the_first_release_resumes(tmp_path):
    saved, old = with_released_keys("mobilenetv2")
    network = build_network("mobilenetv2", COLOUR, 3, generator(1))
    optimiser = torch.optim.SGD(network.parameters())
    state = {"format": 1, "identity": {}, "steps": 7, "network": old, "optimiser": optimiser.state_dict()}
    torch.save(state, path := tmp_path / "checkpoint")
    assert Checkpoint(path, {}, network, [optimiser]).resume() == 7
    torch.testing.assert_close(network.state_dict(), saved.state_dict(), rtol=0, atol=0)
