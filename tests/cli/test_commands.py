import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
import tomllib

import numpy as np
import psutil
import pytest

from cloneward.cli.main import main
from cloneward.serving.app import Service
from cloneward.storage.model_file import save_model

pytestmark = pytest.mark.slow

AUDIT = ["audit", "model.safetensors", "--data", "toy.npz", "--out", "out"]
QUICK = [
    "--attack",
    "procedural:effort=0.2",
    "--budget",
    "0.5k",
    "--answers",
    "probabilities",
    "--workers",
    "1",
]


@pytest.fixture
def command(target, dataset, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *handler: None)
    save_model(target, tmp_path / "model.safetensors")
    splits = {"train": dataset.train, "test": dataset.test}
    arrays = {f"x_{name}": part.pixels for name, part in splits.items()}
    np.savez("toy.npz", **arrays, **{f"y_{name}": part.labels for name, part in splits.items()})

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["cloneward", *arguments])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run


def test_help_loads_no_torch():
    script = (
        "import sys; from cloneward.cli.commands import app; app(['audit', '--help'], standalone_mode=False)"
    )
    shown = subprocess.check_output(
        [sys.executable, "-c", f"{script}; assert 'torch' not in sys.modules"], text=True
    )
    assert "--pixel-range LO HI" in shown


def test_token_loads_no_torch(tmp_path):
    script = "import sys, cloneward; cloneward.token('ann', sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, tmp_path / "clients.json"], check=True)
    assert "ann" in (tmp_path / "clients.json").read_text()


def test_audit_summarises_and_its_status_follows_the_limit(command):
    status, out, _ = command(*AUDIT, *QUICK)
    assert status == 0 and "no data matters most: 500 queries buy a clone" in out and "report.html" in out
    status, out, error = command(*AUDIT, *QUICK, "--fail-above", "0.5")
    assert status == 1 and "report.html" in out and "--fail-above" in error


def test_the_advised_commands_run_as_pasted(command, tmp_path, monkeypatch):
    folder = tmp_path / "-it's $a; b"
    folder.mkdir()
    model, data = (f"./{folder.name}/{name}" for name in ("model.safetensors", "toy.npz"))
    for moved in (model, data):
        shutil.move(moved.rpartition("/")[2], moved)
    np.savez("p*l.npz", x=np.random.default_rng(0).integers(0, 256, (100, 16, 16), np.uint8))
    attacks = ["--attack", "knockoff:effort=0.1", "--attack", "field:effort=0.5", "--no-defense-aware"]
    options = [*attacks, *QUICK[2:], "--pool", "p*l.npz", "--out", f"{folder.name}/o"]
    monkeypatch.setattr("cloneward.serving.server.serve", lambda target, given, _: Service(target, given))

    def follow(*words):
        """Run a command, and return the commands that any verdict in its output advises."""
        status, out, error = command(*words)
        assert status == 0, error
        verdict = out.partition("Verdict: ")[2].partition("\n\n")[0]
        return [shlex.split(line)[1:] for line in verdict.splitlines()[3:]]

    harden, audit = follow("audit", model, "--data", data, *options)
    follow(*harden)
    assert not follow(*audit)  # it asks for a pool that the gate has not learnt from
    np.savez("other.npz", x=np.random.default_rng(1).integers(0, 256, (100, 16, 16), np.uint8))
    token, serve = follow(*audit, *attacks[:2], "--pool", "other.npz", "--overwrite")
    follow(*token)
    follow(*serve)
    assert (folder / "o-hardened/summary.md").read_text().count("| other images |") == 1
    assert (folder / "o-secret.key").exists() and (folder / "o-hardened-state").is_dir()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*AUDIT, "--budget", "lots"], "--budget cannot be 'lots'"),
        ([*AUDIT, "--answers", "logits"], "'probabilities' or 'label'"),
        ([*AUDIT, "--fail-above", "80"], "--fail-above cannot be"),
        ([*AUDIT[:-1], "toy.npz"], "Choose another --out"),
        (["audit", "missing.onnx", *AUDIT[2:]], "missing.onnx"),
        (["export", "model.safetensors", "--out", "model.txt"], ".onnx"),
        (["export", "model.safetensors", "--out", "model.onnx", "--crop", "8"], "--crop acts on data"),
        (["run", "toy.npz", "--out", "out"], "not valid TOML"),
        (["demo", "--out", "."], "the demo did not write"),
        (["list", "megga"], "Did you mean 'mega'"),
    ],
)
def test_bad_input_is_one_line_and_status_2(command, arguments, message):
    status, _, error = command(*arguments)
    assert status == 2 and message in error and len(error.splitlines()) == 1


def test_train_then_harden(command):
    status, out, _ = command(
        "train", "toy.npz", "--arch", "lenet5-half", "--out", "new.safetensors", "--epochs", "5"
    )
    assert status == 0 and "100.00%" in out
    status, out, _ = command("harden", "new.safetensors", "--data", "toy.npz", "--out", "hard.safetensors")
    assert status == 0 and "95% interval" in out and "secret key" in out


def test_list_shows_methods_and_their_settings(command):
    assert all(name in command("list")[1] for name in ("knockoff-adaptive", "reverse-sigmoid", "googlenet"))
    assert "preset=paper" in command("list", "dfme")[1]


def test_after_kill_9_no_worker_stays_and_the_same_command_finishes(command, tmp_path):
    arguments = [
        *AUDIT,
        "--attack",
        "noise",
        "--budget",
        "200",
        "--repeats",
        "3",
        "--clone",
        "lenet5-fifth",
        "--workers",
        "2",
    ]
    process = psutil.Popen([sys.executable, "-m", "cloneward", *arguments], stdout=subprocess.DEVNULL)
    while not (finished := list(tmp_path.glob("out/work/noise*.json"))):
        assert process.poll() is None
        time.sleep(0.02)
    workers = process.children()
    process.kill()
    process.wait()
    deadline = time.monotonic() + 30
    while any(psutil.pid_exists(w.pid) and w.is_running() and w.status() != "zombie" for w in workers):
        assert time.monotonic() < deadline
        time.sleep(0.1)

    written = finished[0].stat().st_mtime_ns
    assert command(*arguments[:-1], "1")[0] == 0
    assert len(json.loads((tmp_path / "out/result.json").read_text())["runs"]) == 6
    assert finished[0].stat().st_mtime_ns == written


def test_the_guides_plugin_is_found_and_works(command, tmp_path, pytestconfig):
    example = pytestconfig.rootpath / "examples" / "plugin"
    guide = (pytestconfig.rootpath / "docs" / "extending.md").read_text()
    assert (example / "cloneward_stripes.py").read_text() in guide

    # What installing the example would leave behind.
    groups = tomllib.loads((example / "pyproject.toml").read_text())["project"]["entry-points"]
    installed = tmp_path / "cloneward_stripes-1.0.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: cloneward-stripes\nVersion: 1.0\n")
    lines = [
        f"[{group}]\n{name} = {path}" for group, points in groups.items() for name, path in points.items()
    ]
    (installed / "entry_points.txt").write_text("\n".join(lines))
    arguments = ["compare", *AUDIT[1:], "--attack", "stripes", "--defense", "temperature", *QUICK[2:]]
    path = os.pathsep.join([str(example), str(tmp_path), *sys.path])
    subprocess.run(
        [sys.executable, "-m", "cloneward", *arguments], env=os.environ | {"PYTHONPATH": path}, check=True
    )

    result = json.loads((tmp_path / "out/result.json").read_text())
    assert result["runs"][0]["attack"] == "stripes" and result["runs"][0]["accuracy"] > 0.8
    assert result["targets"][1]["defense"] == "temperature" and result["targets"][1]["l1"] > 0.01
