"""Tiny models of the real libraries, with random weights."""

import numpy as np
import torch
from PIL import Image

from cloneward.randomness import generator, seeded

NAMES = ("pear", "apple", "fig")


def vit(**settings):
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    settings = {"id2label": dict(enumerate(NAMES)), "initializer_range": 0.3, **sizes, **settings}
    with seeded(generator("vit")):
        return ViTForImageClassification(ViTConfig(image_size=16, patch_size=8, **settings)).eval()


def timm_model(name="test_resnet", **settings):
    import timm

    with seeded(generator("timm")):
        return timm.create_model(name, **{"num_classes": len(NAMES), **settings}).eval()


def torchvision_model():
    from torchvision.models import squeezenet1_1

    with seeded(generator("torchvision")):
        return squeezenet1_1(num_classes=len(NAMES)).eval()


def save_folder(model, folder):
    """As its library does."""
    if hasattr(model, "save_pretrained"):
        from transformers import ViTImageProcessor

        model.save_pretrained(folder)
        ViTImageProcessor(size=16, image_mean=[0.4] * 3, image_std=[0.2] * 3).save_pretrained(folder)
    else:
        from timm.models._hub import save_for_hf

        save_for_hf(model, folder, model_config={"label_names": list(NAMES)}, safe_serialization=True)
    return folder


def photo(width=57, height=40):
    coarse = torch.rand(6, 6, 3, generator=generator("photo")).mul(255).byte().numpy()
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def as_batch(picture):
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None]
