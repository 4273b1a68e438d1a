"""Errors name keywords in Python, and flags on the command line."""

import pickle
import signal
import sqlite3
import sys
from contextlib import closing

import pytest

import cloneward
from cloneward.api.keywords import with_keywords
from cloneward.cli.main import main
from cloneward_runtime.state import State


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Lower --budget or --evaluation-images.", "Lower `budget` or `evaluation_images`."),
        ("Check the scaling (--pixel-range, --std).", "Check the scaling (`pixel_range`, `std`)."),
        ("Add --trust if you do.", "Add `trust=True` if you do."),
        ("--trust cannot be 3.", "`trust` cannot be 3."),
        ("Use --answers label, or --class-order 1..6.", "Use `answers='label'`, or `class_order='1..6'`."),
        ("Give --resize 32 --crop 28 --squash --bgr", "Give `resize=32` `crop=28` `squash=True` `bgr=True`"),
        ("The model's --arch and the users' --out.", "The model's `arch` and the users' `out`."),
    ],
)
def test_flags_become_keywords(message, expected):
    assert with_keywords(message) == expected


@pytest.mark.parametrize(
    "message",
    [
        "Start one with `ray start --head`, or `cloneward audit --budget 10k`.",
        "Cannot open a--crop, in/--crop or --crop.png.",
        "There is no attack 'noise --budget 5'.",
        "The server said: unknown option --head.",
        "Cannot read my --crop photos/cats --seed 2/a --resize b.png: it is empty.",
    ],
)
def test_other_text_is_left_alone(message):
    assert with_keywords(message, ["my --crop photos"]) == message


@pytest.mark.parametrize("name", ["old --trust model.onnx", "--pixel-range"])
def test_a_file_keeps_its_name(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(cloneward.InputError, match=f"Cannot open the model {name}:"):
        cloneward.load(f"./{name}")


def test_python_is_told_the_keyword():
    with pytest.raises(cloneward.InputError, match=r"^`pixel_range` cannot be") as raised:
        cloneward.load("model.onnx", pixel_range=(1, 1))
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def test_the_command_line_is_told_the_flag(tmp_path, monkeypatch, capsys):
    command = ["export", "model.onnx", "--out", str(tmp_path / "out.onnx"), "--pixel-range", "1", "1"]
    monkeypatch.setattr(sys, "argv", ["cloneward", *command])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with pytest.raises(SystemExit, match="2"):
        main()
    assert capsys.readouterr().err.startswith("Error: --pixel-range cannot be")


def test_a_flag_with_two_numbers_becomes_a_pair():
    assert with_keywords("Give --pixel-range -1 1 or --pixel-range 0 255.") == (
        "Give `pixel_range=(-1, 1)` or `pixel_range=(0, 255)`."
    )


def test_evidence_names_its_keyword(tmp_path):
    State(tmp_path).close()
    with pytest.raises(cloneward.InputError, match="Leave out `erase` to"):
        cloneward.evidence(tmp_path, erase="ann")


def test_evidence_names_the_fault_of_a_damaged_state(tmp_path):
    State(tmp_path).close()
    with closing(sqlite3.connect(next(tmp_path.glob("*.sqlite")))) as database:
        database.execute("DROP TABLE cloneward_evidence")
    with pytest.raises(cloneward.InputError, match=r"Cannot read .*no such table"):
        cloneward.evidence(tmp_path)
