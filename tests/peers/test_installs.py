"""Each way of installing, with no package of ours on an index. Those of cloneward skip its dependencies."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

pytestmark = pytest.mark.peer

ROOT = Path(__file__).parents[2]
FIXTURE = ROOT / "tests" / "fixtures" / "runtime-1"
ANSWER = """
import json, sys
from importlib.util import find_spec
from PIL import Image
from cloneward_runtime import Shield

assert not any(map(find_spec, ("torch", "cloneward", "onnx")))
Image.linear_gradient("L").save("photo.png")
Image.linear_gradient("L").save("photo.avif")
with Shield(sys.argv[1], "state", quota=2) as shield:
    shield.predict("photo.avif", client="ann")
    print(json.dumps(shield.predict("photo.png", client="ann")))
"""


def run(*command, folder):
    return subprocess.run(
        [*map(str, command)], cwd=folder, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def installed(folder, *requirements):
    run(sys.executable, "-m", "venv", "--without-pip", "venv", folder=folder)
    python = folder / "venv" / "bin" / "python"
    pip = sys.executable, "-m", "pip", "--python", python
    run(*pip, "install", "-q", "--no-compile", *requirements, folder=folder)
    return python


@pytest.fixture(autouse=True)
def _nothing_from_the_tree(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.mark.parametrize("lowest", [False, True], ids=["newest", "lowest"])
def test_the_runtime_answers_without_torch(tmp_path, lowest):
    bounds = tomllib.loads((ROOT / "runtime" / "pyproject.toml").read_text())["project"]["dependencies"]
    pins = [f"{bound.replace('>=', '==')}.*" for bound in bounds if lowest]
    python = installed(tmp_path, ROOT / "runtime", *pins)
    answer = json.loads(run(python, "-c", ANSWER, FIXTURE.with_suffix(".onnx"), folder=tmp_path))
    assert answer == pytest.approx(json.loads(FIXTURE.with_suffix(".json").read_text())["gradient"], abs=2e-3)
    assert sum(file.lstat().st_size for file in (tmp_path / "venv").rglob("*")) < 300e6


@pytest.mark.parametrize("way", ["wheel", "sdist", "git"])
def test_cloneward_brings_the_runtime_with_it(tmp_path, way):
    source = f"git+{ROOT.as_uri()}"
    if way != "git":
        (tools := tmp_path / "tools").mkdir()
        run(installed(tools, "hatchling"), "-m", "hatchling", "build", "-t", way, "-d", tools, folder=ROOT)
        (source,) = tools.glob("cloneward-*")
    python = installed(tmp_path, "--no-deps", source)
    needs = "import cloneward, importlib.metadata as m; print(m.requires('cloneward'))"
    assert "cloneward-runtime" not in run(python, "-c", needs, folder=tmp_path)
    (package,) = (tmp_path / "venv").glob("lib/*/site-packages/cloneward_runtime")
    assert {"__init__.py", "shield.py", "py.typed"} <= {file.name for file in package.iterdir()}
