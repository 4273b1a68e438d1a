"""A photo task that needs no photos, and backbones that need no download."""

import torch
from torch import nn

from cloneward.data.images import Dataset, Images
from cloneward.randomness import generator, seeded
from cloneward.synthetic.scenes import draw_scenes
from cloneward.targets.local import WrappedTarget
from cloneward_runtime.shape import ImageShape

SHAPE = ImageShape(3, 72, 72)


def save_backbone(folder, kind="resnet", seed=0):
    import transformers as hf

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    with seeded(generator(seed)):
        if kind == "resnet":
            config = hf.ResNetConfig(
                embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic"
            )
            hf.ResNetModel(config).save_pretrained(folder)
        else:
            hf.ViTModel(hf.ViTConfig(image_size=32, patch_size=8, **sizes)).save_pretrained(folder)
    return str(folder)


def colour_model():
    """Names the strongest of red, green and blue."""
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3, bias=False))
    network[2].weight.data = 20 * torch.eye(3)
    return WrappedTarget.of_network(network, "colours", SHAPE, 3)


def tinted(count, seed):
    labels = torch.arange(count) % 3
    images = 0.6 * draw_scenes(count, SHAPE._replace(channels=1), generator(seed)).repeat(1, 3, 1, 1)
    images[torch.arange(count), labels] += 0.35
    return Images((255 * images).byte(), labels)


def colour_data():
    return Dataset("colours", tinted(30, 0), tinted(60, 1), class_names=("red", "green", "blue"))
