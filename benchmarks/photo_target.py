"""Make a photo model as owners do: a public ResNet-18 whose last stage and head are fine-tuned.

    python benchmarks/photo_target.py DATA MODEL.onnx

DATA has train/CLASS/ and test/CLASS/. The file says nothing of its preprocessing, so an audit must find it.
"""

import sys

import timm
import torch
import torch.nn.functional as F
from torch import nn

from cloneward.data.load import open_data
from cloneward.data.resize import ResizeSpec
from cloneward.models.training.precision import has_bfloat16
from cloneward.shape import ImageShape

EPOCHS, BATCH, WINDOW = 4, 32, 10


def main(folder, out):
    torch.manual_seed(0)
    data = open_data(folder, ResizeSpec(ImageShape(3, 224, 224), resize=224, crop=224))
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(data.class_names))
    network.eval().to(memory_format=torch.channels_last)
    mean, std = (torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    *early, stage, pool, head = network.children()
    frozen, tuned = nn.Sequential(*early), nn.Sequential(stage, pool, head)
    precision = torch.autocast("cpu", torch.bfloat16, has_bfloat16(torch.device("cpu")))

    with torch.no_grad(), precision:
        maps = torch.cat([frozen((batch - mean) / std) for batch in data.train.batches()])
    steps = EPOCHS * (len(maps) // BATCH)
    order = torch.cat([torch.randperm(len(maps)) for _ in range(EPOCHS)]).split(BATCH)[:steps]
    groups = [{"params": part.parameters()} for part in (stage, head)]
    optimiser = torch.optim.AdamW(groups, weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, [1e-3, 1e-2], total_steps=steps)
    tuned.train()
    for rows in order:
        # A random window of the frozen maps stands in for a random crop.
        down, across = (slice(at, at + WINDOW) for at in torch.randint(maps.shape[2] - WINDOW + 1, (2,)))
        with precision:
            loss = F.cross_entropy(tuned(maps[rows][..., down, across]), data.train.labels[rows])
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    example = (torch.zeros(2, 3, 224, 224),)
    torch.onnx.export(
        network.eval(), example, out, input_names=["x"], dynamic_axes={"x": {0: "n"}}, dynamo=False
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
