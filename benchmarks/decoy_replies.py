"""Can a classifier tell decoys from true answers to equally foreign images?

    python benchmarks/decoy_replies.py POOL HARDENED [HARDENED ...]

A file's name in POOL starts with its kind, as in kind_image_0001.jpg. The true answers come from the same
hardened model with its gate held open. Each image is asked alone and in a batch, of a server and of an
export. The classifier is scored on kinds of photo that it did not train on.
"""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import onnxruntime
import torch
import torch.nn.functional as F
from torch import nn

import cloneward
from cloneward.data.load import open_images
from cloneward.errors import ClonewardError
from cloneward.loading.formats.model_file import save_model
from cloneward.reporting.tables.table import Table, to_markdown

IMAGES, BATCH, FOLDS = 1000, 8, 4


@contextmanager
def served(file):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "cloneward", "serve", file, "--port", str(port), "--name", "model"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                try:
                    endpoint = cloneward.load(f"http://127.0.0.1:{port}/v2/models/model", retries=0)
                    break
                except ClonewardError:
                    time.sleep(1)
            yield endpoint
        finally:
            server.terminate()


@contextmanager
def exported(file):
    """For a model that takes floats and gives logits."""
    cloneward.export(file, path := file.with_suffix(".onnx"))
    options, prepare = onnxruntime.SessionOptions(), cloneward.load(file).original.preprocessing
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    name = session.get_inputs()[0].name
    yield (
        lambda images: torch.from_numpy(session.run(None, {name: prepare(images).numpy()})[0]).double().exp()
    )


def describe(model, images):
    """Three views of each reply, of which each adds to the one before."""
    alone = torch.cat([model(image[None] / 255) for image in images]).double()
    batched = torch.cat([model(batch / 255) for batch in images.split(BATCH)]).double()
    logs, changes = alone.log(), (alone.log() - batched.log()).abs()
    bits = [(changes > 0).double().mean(1), (changes.mean(1) + 1e-9).log(), (changes.amax(1) + 1e-9).log()]
    bits = torch.stack([*bits, (changes.amin(1) + 1e-9).log(), (alone.sum(1) - 1).abs() * 1e7], 1)
    centred = logs - logs.mean(1, keepdim=True)
    shape = torch.cat([bits, centred.sort(1).values, logs.amax(1, keepdim=True)], 1)
    return bits.float(), shape.float(), torch.cat([shape, centred], 1).float()


def auc(decoys, truths, kinds):
    rows, is_decoy = torch.cat([decoys, truths]), torch.arange(2 * len(decoys)) < len(decoys)
    rows, folds, areas = (rows - rows.mean(0)) / (rows.std(0) + 1e-9), kinds.repeat(2) % FOLDS, []
    for fold in range(FOLDS):
        torch.manual_seed(fold)
        network = nn.Sequential(nn.Linear(rows.shape[1], 64), nn.ReLU(), nn.Linear(64, 1), nn.Flatten(0))
        optimiser, known = torch.optim.AdamW(network.parameters(), 3e-3, weight_decay=1), folds != fold
        for _ in range(200):
            optimiser.zero_grad()
            F.binary_cross_entropy_with_logits(network(rows[known]), is_decoy[known].float()).backward()
            optimiser.step()
        scores = network(rows).detach()
        areas.append((scores[is_decoy & ~known, None] > scores[~is_decoy & ~known]).float().mean())
    return f"{sum(areas) / FOLDS:.2f}"


def main(pool, *files):
    names = [file.name.partition("_image")[0] for file in sorted(Path(pool).iterdir())]
    kinds, rows = torch.tensor([sorted(set(names)).index(name) for name in names]).repeat(2)[:IMAGES], []
    for file in files:
        hardened = cloneward.load(file)
        photos = open_images(pool, hardened.resizing).pixels
        images = torch.cat([photos, photos.flip(3)])[:IMAGES]
        with TemporaryDirectory() as folder:
            twins = [Path(folder, f"{name}.safetensors") for name in ("shut", "open")]
            for twin, threshold in zip(twins, (1e9, -1e9), strict=True):
                hardened.guard.gate.thresholds.fill_(threshold)
                save_model(hardened, twin)
            for way in (served, exported):
                views = []
                for twin in twins:
                    with way(twin) as model:
                        views.append(describe(model, images))
                rows.append(
                    [Path(file).stem, way.__name__, *(auc(*pair, kinds) for pair in zip(*views, strict=True))]
                )
    header = [
        "Model",
        "Replies",
        "Their bits alone and in a batch",
        "And the sorted scores",
        "And the classes",
    ]
    print(to_markdown(Table("", header, rows)))


if __name__ == "__main__":
    main(*sys.argv[1:])
