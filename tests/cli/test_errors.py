"""Whatever goes wrong is one line, and --debug adds the traceback."""

import io
import logging
import os
import signal
import subprocess
import sys

import pytest
import torch

import cloneward
from cloneward.attacks import Attack
from cloneward.cli.main import main
from cloneward.cli.terminal import show
from cloneward.data.resize import ResizeSpec
from cloneward.errors import logger
from cloneward.execution.jobs import call

TRAIN = ["train", "demo", "--out", "model.safetensors"]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *handler: None)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(logger, "handlers", [])

    def run(*arguments, doing=None):
        if doing:
            monkeypatch.setitem(vars(cloneward), "train", lambda *given, **options: doing())
        monkeypatch.setattr(sys, "argv", ["cloneward", *arguments])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, capsys.readouterr().err

    yield run
    logger.setLevel(logging.NOTSET)


@pytest.mark.parametrize(("given", "used"), [({}, "PASSIVE"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "ACTIVE")])
def test_idle_threads_sleep_unless_the_user_has_chosen(command, monkeypatch, given, used):
    monkeypatch.setattr(os, "environ", dict(given))
    command("--version")
    assert os.environ["OMP_WAIT_POLICY"] == used


@pytest.mark.parametrize("arguments", [[], ["--debug"]])
def test_no_command_shows_the_help(command, arguments):
    status, error = command(*arguments)
    assert status == 2 and error.startswith("Usage: cloneward") and "audit" in error


def divide(report=None):
    return 1 / 0


def press_ctrl_c():
    raise KeyboardInterrupt


PLACE = f"division by zero (test_errors.py, line {divide.__code__.co_firstlineno + 1})"


def test_an_unforeseen_error_is_one_line_with_its_place(command):
    assert command(*TRAIN, doing=divide) == (
        3,
        f"Error: ZeroDivisionError: {PLACE}. Add --debug to see the traceback.\n",
    )


@pytest.mark.parametrize("arguments", [["--debug", *TRAIN], [*TRAIN, "--debug"]])
def test_debug_shows_the_traceback(command, arguments):
    status, error = command(*arguments, doing=divide)
    assert status == 3 and "Traceback" in error and "return 1 / 0" in error


def test_debug_shows_the_traceback_of_a_job(command):
    assert "return 1 / 0" in command(*TRAIN, "--debug", doing=lambda: call(divide, {}, print))[1]


def test_a_plug_ins_failed_run_names_its_line(target, dataset, caplog):
    class Dividing(Attack):
        name = "dividing"

        def start(self, oracle, attacker):
            divide()

        def run(self, state, oracle, attacker):
            yield

    with caplog.at_level(logging.DEBUG, "cloneward"):
        result = cloneward.audit(target, dataset, attack=Dividing(), budget=100, answers="label", workers=1)
    assert result.runs[0].reason == f"ZeroDivisionError: {PLACE}" and "return 1 / 0" in caplog.text


@pytest.mark.parametrize(
    "code",
    ["\nimport missing_library", "def make():\n    1 / 0", "def make(images):\n    return images.missing"],
)
def test_a_models_own_code_is_named_by_its_line(command, code, tmp_path):
    (tmp_path / "broken_model.py").write_text(code)
    status, error = command("export", "broken_model.py:make", "--out", "m.onnx", "--input-shape", "1x8x8")
    sys.modules.pop("broken_model", None)
    assert status == 2 and "(broken_model.py, line 2)" in error and len(error.splitlines()) == 1


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**50), lambda: bytearray(2**52)])
def test_running_out_of_memory_is_said(command, allocate):
    status, error = command(*TRAIN, doing=allocate)
    assert status == 3 and error.startswith("Error: Out of memory.") and len(error.splitlines()) == 1


@pytest.mark.parametrize("flag", ["--resize", "--crop"])
def test_a_huge_size_is_refused_at_once(command, flag):
    status, error = command(*TRAIN, flag, "12000")
    assert status == 2 and f"{flag} cannot be 12,000" in error


def test_a_batch_is_enlarged_a_part_at_a_time(dataset, monkeypatch):
    spec, pixels = ResizeSpec(None, 64, 8), dataset.test.pixels[:5]
    whole = spec.apply(pixels)
    monkeypatch.setattr("cloneward_runtime.resize._VALUES_AT_ONCE", 2 * 64**2)
    parts = spec.apply(pixels)
    assert torch.equal(parts, whole) and parts.untyped_storage().nbytes() == parts.numel()


@pytest.mark.parametrize(
    "text",
    ["a = " + "[" * 2000 + "]" * 2000, "a = " + "{a = " * 2000 + "1" + "}" * 2000, "a = " + "1" * 5000],
)
def test_toml_that_overwhelms_the_parser_is_named(command, text, tmp_path):
    (tmp_path / "grid.toml").write_text(text)
    status, error = command("run", "grid.toml", "--out", "out")
    assert status == 2 and "grid.toml" in error and len(error.splitlines()) == 1


def test_ctrl_c_says_how_to_resume(command):
    assert command(*TRAIN, doing=press_ctrl_c) == (
        130,
        "Interrupted. Run the same command again to resume.\n",
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_imports_shows_no_traceback(number, tmp_path):
    # A stand-in for the first library that is imported, which would even swallow the interruption.
    code = f"import signal\ntry:\n    signal.raise_signal({int(number)})\nexcept BaseException:\n    pass"
    (tmp_path / "typer.py").write_text(code)
    ended = subprocess.run(
        [sys.executable, "-m", "cloneward", "list"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert (ended.returncode, ended.stderr) == (130, "Interrupted.\n")


def test_a_pipe_with_a_narrow_code_page_gets_every_line(monkeypatch):
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr("sys.stdout", pipe)
    show("café 猫")
    assert pipe.buffer.getvalue().decode("cp1252").strip() == "café \\u732b"
