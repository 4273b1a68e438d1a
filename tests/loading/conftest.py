import sys

import pytest
from handmade import Problem

from cloneward.loading.inputs import open_inputs
from cloneward.loading.load import load_model
from cloneward.options.model import ModelOptions


@pytest.fixture(scope="session")
def problem():
    return Problem()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def load():
    return lambda model, **options: load_model(model, ModelOptions.parse(options))


@pytest.fixture
def opened(problem):
    return lambda model, data=problem.data, **options: open_inputs(model, data, ModelOptions.parse(options))


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working directory with the user's own code in it."""
    (tmp_path / "their_code.py").write_text(
        "from handmade import Problem\n"
        "from torch import nn\n"
        "class Net(nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.layer = nn.Linear(144, 6)\n"
        "    def forward(self, images):\n"
        "        return self.layer(images.flatten(1))\n"
        "def trained():\n"
        "    net = Net()\n"
        "    net.layer = Problem().linear()\n"
        "    return net\n"
        "instance = trained()\n"
        "def predict(images):\n"
        "    return instance(images)\n"
        "def broken():\n"
        "    raise OSError('no weights here')\n"
        "def nothing():\n"
        "    pass\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("their_code", None)
