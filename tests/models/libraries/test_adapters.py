import json

import pytest
import torch
from library_models import save_folder, vit
from safetensors.torch import save_file

import cloneward
from cloneward.errors import InputError
from cloneward.randomness import generator


def noise(*shape):
    return torch.randn(shape, generator=generator(str(shape))) / 4


def save_adapter(folder, tensors, **settings):
    save_file(
        {f"base_model.model.{key}": value for key, value in tensors.items()},
        folder / "adapter_model.safetensors",
    )
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": 6} | settings))


@pytest.mark.parametrize(("stabilised", "gain"), [(False, 6 / 4), (True, 6 / 2)])
@torch.no_grad()
def test_an_adapter_answers_as_its_side_branches_and_its_own_head_do(stabilised, gain, tmp_path):
    model = vit()
    save_folder(model, tmp_path)
    tensors = {"classifier.weight": noise(3, 8)}
    model.classifier.weight.copy_(tensors["classifier.weight"])
    for name, layer in model.vit.named_modules(prefix="vit"):
        if isinstance(layer, torch.nn.Linear):
            down, up = noise(4, 8), noise(8, 4)
            layer.register_forward_hook(lambda _, x, y, a=down, b=up: y + gain * x[0] @ a.T @ b.T)
        elif isinstance(layer, torch.nn.Conv2d):
            down, up = noise(4, 3, 8, 8), noise(8, 4, 1, 1)
            layer.register_forward_hook(
                lambda _, x, y, a=down, b=up: y + gain * torch.conv2d(torch.conv2d(x[0], a, stride=8), b)
            )
        else:
            continue
        tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
    save_adapter(tmp_path, tensors, use_rslora=stabilised)
    target, images = cloneward.load(tmp_path), torch.rand(4, 3, 16, 16, generator=generator(0))
    torch.testing.assert_close(target(images), model((images - 0.4) / 0.2).logits.softmax(1))
    assert "adapter" in target.notes[0]


PAIR = {"classifier.lora_A.weight": noise(2, 8), "classifier.lora_B.weight": noise(3, 2)}


@pytest.mark.parametrize(
    ("tensors", "settings", "cause"),
    [
        (PAIR, {"use_dora": True}, "use_dora"),
        (PAIR, {"init_lora_weights": "pissa"}, "pissa"),
        (PAIR, {"peft_type": "IA3"}, "IA3"),
        (PAIR | {"classifier.lora_B.weight": noise(5, 2)}, {}, "does not fit"),
        (PAIR | {"classifier.lora_B.weight": noise(3, 4)}, {}, "shapes"),
        ({"classifier.lora_A.weight": noise(2, 8)}, {}, "does not fit"),
        ({"classifier.weight": noise(5, 8)}, {}, "no place"),
        (PAIR | {"classifier.lora_B.bias": noise(3)}, {}, "no place"),
    ],
)
def test_what_cannot_be_merged_is_refused(tensors, settings, cause, tmp_path):
    save_adapter(save_folder(vit(), tmp_path), tensors, **settings)
    with pytest.raises(InputError, match=f"{cause}.*merge_and_unload"):
        cloneward.load(tmp_path)


def test_an_adapter_alone(tmp_path):
    save_adapter(tmp_path, PAIR)
    with pytest.raises(InputError, match="adapter, without the weights"):
        cloneward.load(tmp_path)


def test_a_trainers_folder_names_the_checkpoint_to_give(tmp_path):
    for step in (90, 500, 1000):
        (tmp_path / f"checkpoint-{step}").mkdir()
    with pytest.raises(InputError, match=r"its last is .*checkpoint-1000"):
        cloneward.load(tmp_path)
    state = {"best_model_checkpoint": "out/checkpoint-500"}
    (tmp_path / "checkpoint-1000" / "trainer_state.json").write_text(json.dumps(state))
    with pytest.raises(InputError, match=r"its best is .*checkpoint-500"):
        cloneward.load(tmp_path)
