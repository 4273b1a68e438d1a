"""Work in progress, as files of tensors and numbers that load without running code."""

import pickle
from pathlib import Path
from typing import Any

import torch

from cloneward.files import atomic_writer

FORMAT = 1


def write_state(path: Path, state: dict[str, Any]) -> None:
    with atomic_writer(path, private=True) as stream:
        try:
            torch.save({"format": FORMAT, **state}, stream)
        except RuntimeError as error:  # torch's word for a write that failed
            raise OSError("the disk may be full") from error


def read_state(path: Path) -> dict[str, Any] | None:
    """None if the file is missing or damaged, which costs only time: seeded work ends the same."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, KeyError, IndexError, pickle.UnpicklingError):
        return None
    return saved if isinstance(saved, dict) and saved.get("format") == FORMAT else None
