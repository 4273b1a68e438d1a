"""Read by mypy and never run. A wrong call that passed would leave its `type: ignore` unused, which fails."""

from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

import cloneward
from cloneward.attacks import ATTACKS

module, images, labels = torch.nn.Linear(4, 2), np.zeros((8, 1, 2, 2)), np.zeros(8)

result: cloneward.Result = cloneward.audit("model.onnx", "photos", "out", budget="10k", attack="mega")
cloneward.audit(Path("model.onnx"), Path("photos"), budget=1e4, attack=["mega", "noise"], pool=None)
cloneward.audit(module, (images, labels), attack=ATTACKS.create("mega"), treatment=["floor"], price=1.5)
cloneward.audit(lambda batch: batch, {"test": images}, attack={"name": "mega", "rounds": 5}, seed=None)
cloneward.compare(cloneward.train("demo", epochs=1), images, defense=("decoy", "randp"), cache=Path("c"))
cloneward.harden(module.state_dict(), TensorDataset(torch.zeros(1)), arch="lenet5", defense="decoy")
cloneward.load("model.onnx", pixel_range=(0, 255), mean=np.ones(3), std=0.5, input_shape="3x32x32", output=0)
cloneward.export(cloneward.load("model.onnx", mean=torch.ones(3)), "out.onnx", verdict=True)
cloneward.serve("model.onnx", port=0, max_batch="1k", class_order=["dog", "cat"])
cloneward.run("grid.toml", "out", scale="cpu", data_dir="data")

cloneward.audit("model.onnx", "photos", budgte=100)  # type: ignore[call-arg]
cloneward.audit("model.onnx", "photos", answers="labels")  # type: ignore[arg-type]
cloneward.audit(3, "photos")  # type: ignore[arg-type]
cloneward.audit("model.onnx", 3)  # type: ignore[arg-type]
cloneward.compare("model.onnx", "photos", max_queries=5)  # type: ignore[call-arg]
cloneward.train("demo", epochs="many")  # type: ignore[arg-type]
