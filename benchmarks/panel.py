"""The panel: models that are made as owners make theirs, on which every headline figure is measured.

    python benchmarks/panel.py SOURCES [--into FOLDER] [--only NAME ...]

SOURCES holds grocery/, flowers/ and trashnet/, each with train/CLASS/ and test/CLASS/, and also mnist/ and
mnist-12.onnx. The panel goes to FOLDER, $CLONEWARD_PANEL or the user's cache. What is there already is kept.
"""

import argparse
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import timm
import torch
import torch.nn.functional as F
from timm.models._hub import save_for_hf
from torch import Tensor, nn

import cloneward
from cloneward.data.images import Images
from cloneward.data.load import open_data, open_images
from cloneward.data.resize import ResizeSpec
from cloneward.decisions import balanced_accuracy, decide
from cloneward.files import write_atomically
from cloneward.models.training.trainer import has_bfloat16
from cloneward_runtime.shape import ImageShape

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
FOLDER = Path(os.environ.get("CLONEWARD_PANEL", CACHE / "cloneward" / "panel"))
PHOTO = ResizeSpec(ImageShape(3, 224, 224), resize=224, crop=224)
EPOCHS, BATCH, WINDOW = 3, 32, 192
RARE_CLASS, RARE_SHARE = "plastic", 0.05


@dataclass(frozen=True)
class Member:
    """One model of the panel. `customers` are images of its field that are in neither split of `data`."""

    name: str
    model: Path
    data: Path
    customers: Path
    flags: dict[str, float]
    """The keywords that its owner would give. None is about preprocessing."""
    accuracy: float
    balanced_accuracy: float


@dataclass(frozen=True)
class Recipe:
    """A public network, the layers that are tuned besides its head, and their peak learning rate."""

    network: str
    rate: float
    layers: tuple[str, ...] = ("",)


MOBILENET = Recipe("mobilenetv3_large_100.ra_in1k", 5e-4)
VIT = Recipe("vit_tiny_patch16_224.augreg_in21k_ft_in1k", 1e-4)
RESNET = Recipe("resnet18.a1_in1k", 1e-3, ("layer4",))


def member(name: str, panel: Path = FOLDER) -> Member:
    """Read one model's entry from a panel that has been made."""
    entry = panel / name / "member.json"
    if not entry.exists():
        raise SystemExit(f"There is no {name} in {panel}. Make it with benchmarks/panel.py.")
    stored = json.loads(entry.read_text())
    paths = {key: panel / name / stored[key] for key in ("model", "data", "customers")}
    return Member(name, **stored | paths)


def members(panel: Path = FOLDER) -> list[Member]:
    """Read the whole panel."""
    return [member(name, panel) for name in MAKERS]


def logits_of(network: nn.Module, images: Tensor) -> Tensor:
    mean, std = (torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    with torch.autocast("cpu", torch.bfloat16, has_bfloat16(torch.device("cpu"))):
        return network(((images - mean) / std).contiguous(memory_format=torch.channels_last)).float()


def fine_tune(recipe: Recipe, train: Images, outputs: int) -> nn.Module:
    """Tune a public network on random windows and mirror images of the photos."""
    torch.manual_seed(0)
    photos = torch.cat([(batch * 255).round().byte() for batch in train.batches()])
    resizable = {"dynamic_img_size": True} if recipe is VIT else {}
    network = timm.create_model(recipe.network, pretrained=True, num_classes=outputs, **resizable)
    network.to(memory_format=torch.channels_last).requires_grad_(False).eval()
    head, tuned = network.get_classifier(), [network.get_submodule(name) for name in recipe.layers]
    nn.init.zeros_(head.weight)
    body = [weight for layer in tuned for weight in layer.parameters() if weight not in {*head.parameters()}]
    for layer in (*tuned, head):
        layer.requires_grad_().train()

    order = torch.cat([torch.randperm(len(photos)) for _ in range(EPOCHS)]).split(BATCH)[:-1]
    optimiser = torch.optim.AdamW([{"params": body}, {"params": head.parameters()}], fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, [recipe.rate, 5e-3], total_steps=len(order))
    for rows in order:
        down, across = (slice(at, at + WINDOW) for at in torch.randint(photos.shape[2] - WINDOW + 1, (2,)))
        windows, labels = photos[rows][..., down, across] / 255, train.labels[rows]
        mirrored = torch.rand(len(rows), 1, 1, 1) < 0.5
        logits = logits_of(network, torch.where(mirrored, windows.flip(3), windows))
        F.cross_entropy(per_class(logits), labels).backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    return network.eval()


def per_class(logits: Tensor) -> Tensor:
    """A lone logit is that of class 1, against 0 for class 0."""
    return F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


@torch.no_grad()
def answers(network: nn.Module, images: Images) -> Tensor:
    batches = (part for batch in images.batches() for part in batch.split(BATCH))
    return torch.cat([per_class(logits_of(network, batch)).softmax(1) for batch in batches])


def save_onnx(network: nn.Module, path: Path) -> None:
    """Write a bare graph, which names neither its preprocessing nor its base."""
    network.to(memory_format=torch.contiguous_format)
    example = (torch.zeros(2, *PHOTO.shape),)
    torch.onnx.export(network, example, path, input_names=["x"], dynamic_axes={"x": {0: "n"}}, dynamo=False)


def classes_of(split: Path) -> dict[str, list[Path]]:
    return {folder.name: sorted(folder.iterdir()) for folder in sorted(split.iterdir())}


def rare_classes_of(split: Path) -> dict[str, list[Path]]:
    classes = classes_of(split)
    rare = classes.pop(RARE_CLASS)
    others = [photo for photos in classes.values() for photo in photos]
    kept = np.linspace(0, len(rare) - 1, round(len(others) * RARE_SHARE / (1 - RARE_SHARE)), dtype=int)
    return {"other": others, RARE_CLASS: [rare[index] for index in kept]}


def lay_out(source: Path, out: Path, classes: Callable[[Path], dict[str, list[Path]]] = classes_of) -> None:
    """Copy a task's photos. Every third training photo goes to the customers instead."""
    for split in ("train", "test"):
        for name, photos in classes(source / split).items():
            for index, photo in enumerate(photos):
                part = "customers" if split == "train" and index % 3 == 2 else f"data/{split}"
                (out / part / name).mkdir(parents=True, exist_ok=True)
                shutil.copy(photo, out / part / name)


def describe(out: Path, model: str, scores: Tensor, labels: Tensor, suffix: str = "", **flags: float) -> None:
    decisions = decide(scores, flags.get("threshold"))
    entry = {
        "model": model,
        "data": f"data{suffix}",
        "customers": f"customers{suffix}",
        "flags": flags,
        "accuracy": float((decisions == labels).double().mean()),
        "balanced_accuracy": balanced_accuracy(decisions, labels),
    }
    write_atomically(out / "member.json", json.dumps(entry, indent=2))


def make_photo_model(task: str, recipe: Recipe, sources: Path, out: Path) -> None:
    lay_out(sources / task, out)
    data = open_data(out / "data", PHOTO)
    network = fine_tune(recipe, data.train, len(data.class_names))
    model = "model" if recipe is VIT else "model.onnx"
    describe(out, model, answers(network, data.test), data.test.labels)
    if recipe is VIT:
        network.to(memory_format=torch.contiguous_format)
        save_for_hf(network, out / model, {"label_names": list(data.class_names)}, safe_serialization=True)
    else:
        save_onnx(network, out / model)


def make_rare_model(sources: Path, out: Path) -> None:
    lay_out(sources / "trashnet", out, rare_classes_of)
    data, unseen = open_data(out / "data", PHOTO), open_images(out / "customers", PHOTO)
    network = fine_tune(RESNET, data.train, 1)
    scores = answers(network, unseen)
    candidates = [percent / 100 for percent in range(1, 100)]
    threshold = max(candidates, key=lambda at: balanced_accuracy(decide(scores, at), unseen.labels))
    describe(out, "model.onnx", answers(network, data.test), data.test.labels, threshold=threshold)
    save_onnx(network, out / "model.onnx")


def make_mnist_model(metadata: dict[str, str], sources: Path, out: Path) -> None:
    """The Model Zoo trained this one, so it has seen the customers' images too."""
    graph = onnx.load(sources / "mnist-12.onnx")
    onnx.helper.set_model_props(graph, metadata)
    onnx.save(graph, out / "model.onnx")
    data = open_data(sources / "mnist")
    x, y = data.train.pixels.squeeze(1).numpy(), data.train.labels.numpy()
    kept = np.arange(len(x)) % 3 != 2
    test = {"x_test": data.test.pixels.squeeze(1).numpy(), "y_test": data.test.labels.numpy()}
    np.savez(out / "data.npz", x_train=x[kept], y_train=y[kept], **test)
    np.savez(out / "customers.npz", x=x[~kept], y=y[~kept])
    describe(
        out, "model.onnx", cloneward.load(out / "model.onnx")(data.test.pixels), data.test.labels, ".npz"
    )


MAKERS: dict[str, Callable[[Path, Path], None]] = {
    "mnist": partial(make_mnist_model, {}),
    "mnist-255": partial(make_mnist_model, {"pixel_range": "0,255"}),
    "rare": make_rare_model,
    "trashnet": partial(make_photo_model, "trashnet", RESNET),
    "grocery": partial(make_photo_model, "grocery", MOBILENET),
    "flowers": partial(make_photo_model, "flowers", VIT),
}


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as temporary:
        (folder := Path(temporary, path.name)).mkdir()
        yield folder
        folder.rename(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sources", type=Path)
    parser.add_argument("--into", type=Path, default=FOLDER)
    parser.add_argument("--only", nargs="+", choices=MAKERS, default=MAKERS)
    args = parser.parse_args()
    for name in args.only:
        if not (args.into / name).exists():
            with atomic_folder(args.into / name) as out:
                MAKERS[name](args.sources, out)
        print(member(name, args.into), flush=True)


if __name__ == "__main__":
    main()
