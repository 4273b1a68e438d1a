"""Tie-breaks from `harden` to a state, through `Shield`."""

import io
import multiprocessing
import os
import signal
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image
from tie_traffic import photos, send
from toy import toy_images

import cloneward
from cloneward.cli.hardening import hardening_summary
from cloneward.data.images import Images
from cloneward.randomness import generator
from cloneward_runtime import Shield
from cloneward_runtime.state import State

pytestmark = pytest.mark.slow


def blends(count, seed):
    """Two toy images in one, so that the model is often unsure."""
    first, second = toy_images(count, seed), toy_images(count + 1, seed + 1)[1:]
    share, drawn = torch.rand(2, count, generator=generator(seed))
    pixels = torch.lerp(first.pixels.float(), second.pixels.float(), share.view(-1, 1, 1, 1))
    return Images(pixels.byte(), torch.where(drawn < share, second.labels, first.labels))


def png(pixels):
    Image.fromarray(pixels[0].numpy()).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


PHOTOS = [png(pixels) for pixels in blends(300, 5).pixels]


@pytest.fixture(scope="module")
def hardened(target, dataset, tmp_path_factory):
    folder, unsure = tmp_path_factory.mktemp("ties"), replace(dataset, test=blends(400, 3))
    hardened = cloneward.harden(target, unsure, folder / "model.safetensors", defense="label-only")
    cloneward.export(folder / "model.safetensors", folder / "model.onnx", runtime=True)
    return hardened, folder


def test_harden_stores_the_ties_and_says_what_they_give(hardened):
    model, folder = hardened
    assert model.ties == cloneward.load(folder / "model.safetensors").ties
    assert model.ties.release == str(model.commitment) and 0 < model.ties.drop <= 0.5
    said = " ".join(hardening_summary(model))
    assert "images like your test split then gives strong evidence" in said


def test_a_shield_breaks_ties_only_when_asked_and_a_kill_loses_none(hardened, tmp_path):
    def labels(shield):
        return [next(iter(shield.predict(photo, "ann"))) for photo in PHOTOS]

    def answer_and_die():
        labels(Shield(file, tmp_path / "killed", keep_evidence=True, threads=1))
        os.kill(os.getpid(), signal.SIGKILL)

    file = hardened[1] / "model.onnx"
    with Shield(file, tmp_path / "off") as off, Shield(file, tmp_path / "on", keep_evidence=True) as on:
        assert 0 < sum(map(str.__ne__, labels(off), labels(on))) < 30
    assert not cloneward.evidence(tmp_path / "off").clients
    (child := multiprocessing.get_context("fork").Process(target=answer_and_die)).start()
    child.join(60)
    assert child.exitcode == -signal.SIGKILL
    assert (
        cloneward.evidence(tmp_path / "killed").clients == cloneward.evidence(tmp_path / "on").clients != {}
    )


def test_a_stored_file_breaks_its_ties_as_it_did(tmp_path):
    """An owner's evidence rests on every release giving an image the same sign."""
    ties = cloneward.load(Path(__file__).parents[1] / "fixtures" / "ties-6.safetensors").ties
    with closing(State(tmp_path)) as state:
        assert (
            "".join(name[0] for name in send(state, photos(24), ties=replace(ties, width=1)))
            == "dccdcdcccddcdcdddccdcddd"
        )
