"""How often cloneward gives the same top class as a model's own library, each reading the photos itself.

    python benchmarks/library_parity.py photos/ --count 300

It exits with 1 if a model agrees on less than 99% of them.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from PIL import Image, ImageOps

import cloneward
from cloneward.data.load import open_images
from cloneward.errors import ClonewardError
from cloneward.models.libraries import quiet
from cloneward.models.libraries.repository import locate

MODELS = ("hf:microsoft/resnet-50", "hf:google/vit-base-patch16-224")
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp")


@torch.no_grad()
def by_library(name: str, files: list[Path]) -> torch.Tensor:
    with quiet("transformers"):
        from transformers import AutoImageProcessor, AutoModelForImageClassification

        processor = AutoImageProcessor.from_pretrained(locate(name))
        model = AutoModelForImageClassification.from_pretrained(locate(name)).eval()
    answers = []
    for start in range(0, len(files), 10):
        photos = [
            ImageOps.exif_transpose(Image.open(file)).convert("RGB") for file in files[start : start + 10]
        ]
        answers.append(model(**processor(photos, return_tensors="pt")).logits.softmax(1))
    return torch.cat(answers)


def by_cloneward(name: str, files: list[Path]) -> torch.Tensor:
    target = cloneward.load(name)
    with tempfile.TemporaryDirectory() as folder:
        for place, file in enumerate(files):  # numbered, so that both read them in the same order
            shutil.copy(file, Path(folder, f"{place:06}{file.suffix}"))
        return target.answer_all(open_images(folder, target.resizing)).probabilities


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path, help="a folder, which is searched to any depth")
    parser.add_argument("--count", type=int, default=300, help="photos to take, evenly spaced")
    parser.add_argument("--model", action="append", help="a model of transformers; may be repeated")
    arguments = parser.parse_args()
    files = sorted(file for file in arguments.photos.rglob("*") if file.suffix.lower() in SUFFIXES)
    if not 0 < arguments.count <= len(files):
        parser.error(
            f"--count must be from 1 to the number of photos, and {arguments.photos} has {len(files)}"
        )
    files = [files[place * len(files) // arguments.count] for place in range(arguments.count)]
    print("| Model | Same top class | Largest difference in a probability |\n|---|--:|--:|")
    lowest = 1.0
    for name in arguments.model or MODELS:
        ours, theirs = by_cloneward(name, files), by_library(name, files)
        same = int((ours.argmax(1) == theirs.argmax(1)).sum())
        print(f"| `{name}` | {same} of {len(files)} | {(ours - theirs).abs().max():.2g} |", flush=True)
        lowest = min(lowest, same / len(files))
    return int(lowest < 0.99)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ClonewardError as error:
        sys.exit(str(error))
