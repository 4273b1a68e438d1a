"""Breaking ties, and keeping their images."""

import io
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from tie_traffic import NAMES, TIED, TIES, photos, send

import cloneward
from cloneward_runtime.errors import InputError
from cloneward_runtime.outputs import Outputs
from cloneward_runtime.state import State
from cloneward_runtime.ties import Evidence, erase, image_of, read_evidence, seal_of, usage


@pytest.fixture
def state(place):
    with closing(State(place)) as opened:
        yield opened


@pytest.fixture
def local(tmp_path):
    with closing(State(tmp_path / "local")) as opened:
        yield opened


def kept_ties(state, seal=None):
    return [tie for source in read_evidence(state, TIES.key, seal).sources for tie in source]


def compressed(image):
    Image.fromarray(image.transpose(1, 2, 0)).save(file := io.BytesIO(), "JPEG", quality=60)
    return np.asarray(Image.open(file)).transpose(2, 0, 1)


def test_the_sign_is_fair_and_comes_from_the_key_and_the_image_alone(state, local):
    pixels = photos(100)
    served = send(state, pixels)
    assert 35 < served.count("cat") < 65
    retrained = replace(TIES, release="second")
    assert (
        send(local, pixels[::-1] / np.float32(255), "bob", retrained, TIED, NAMES[1::-1] + NAMES[2:])
        == served[::-1]
    )
    rekeyed = send(state, pixels, ties=replace(TIES, key=b"another"))
    assert 35 < sum(map(str.__eq__, served, rekeyed)) < 65


def test_near_copies_get_one_sign_and_count_once(state):
    pixels = photos(60)
    served = send(state, pixels)
    brighter = (pixels * 1.1).clip(0, 255).astype(np.uint8)
    assert send(state, np.stack([compressed(image) for image in pixels])) == served
    assert send(state, brighter, "bob") == served
    assert [images for images, _ in usage(state).values()] == [60, 60]
    ties = kept_ties(state)
    assert [tie.client for tie in ties] == ["ann"] * 60
    assert list(map(len, read_evidence(state, TIES.key).copies.values())) == [2] * 60
    assert np.array_equal(image_of(state, ties[7]), pixels[7])


def test_images_before_a_fixed_camera_count_apart_and_a_blank_one_once(local):
    pixels = (0.9 * photos(1) + 0.1 * photos(40, seed=1)).astype(np.uint8)
    served = send(local, pixels, ties=replace(TIES, near=0.999))
    assert 10 < served.count("cat") < 30
    assert len(set(send(local, np.zeros_like(pixels)))) == 1
    assert len(kept_ties(local)) == 41


def test_only_a_true_answer_to_a_tie_changes_and_it_keeps_its_scores(local):
    rows = np.float32([TIED, TIED, TIED, [0.7, 0.25, 0.05]] * 10)
    rejected, bought = np.array([0, 1, 1, 0] * 10, bool), np.array([0, 1, 0, 0] * 10, bool)
    evidence, outputs = Evidence(local, TIES, NAMES), Outputs.of(rows, rejected=rejected)
    with local.transaction():
        replies = evidence.break_ties("ann", photos(40), outputs, bought)
    assert (replies != rows).any(1).reshape(10, 4).any(0).tolist() == [True, True, False, False]
    assert np.array_equal(np.sort(replies), np.sort(rows))
    assert usage(local)["ann"][0] == 20


def test_at_a_threshold_a_score_is_mirrored_there(local):
    rows = np.float32([[0.89, 0.11], [0.91, 0.09], [0.5, 0.5]] * 12)
    evidence = Evidence(local, replace(TIES, threshold=0.1), NAMES[:2])
    with local.transaction():
        replies = evidence.break_ties("ann", photos(36), Outputs.of(rows), np.zeros(36, bool))
    assert np.allclose(replies.sum(1), 1) and np.abs(replies - rows).max() < 0.025
    assert ((replies > 0.1) != (rows > 0.1)).any(1).reshape(12, 3).any(0).tolist() == [True, True, False]


def test_the_oldest_images_go_at_the_limits_of_size_and_age(state, monkeypatch):
    send(state, photos(20), "ann", mb=0.2)
    send(state, photos(20, seed=1), "bob", mb=0.2)
    assert 0.19 < sum(size for _, size in usage(state).values()) / 2**20 <= 0.2
    assert usage(state)["ann"][0] < usage(state)["bob"][0] == 20
    assert len(kept_ties(state)) > 20

    evidence, later = Evidence(state, TIES, NAMES, days=1), time.time() + 86_401
    monkeypatch.setattr(time, "time", lambda: later)
    with state.transaction():  # even an answer that is no tie
        evidence.break_ties("ann", photos(1), Outputs.of(np.float32([[1, 0, 0]])), np.zeros(1, bool))
    assert not usage(state)


def test_erasing_a_client_leaves_the_rest_and_the_seal(state, place):
    pixels = photos(6)
    send(state, pixels[:4], "ann")
    send(state, pixels[4:], "bob")
    seal = seal_of(state)
    left = cloneward.evidence(place, erase="ann")
    assert (left.erased, list(left.clients), left.seal) == (4, ["bob"], seal)
    assert seal in str(left)
    assert read_evidence(state, TIES.key, seal).erased == 1
    with pytest.raises(InputError, match="no image of 'ann'"):
        cloneward.evidence(place, erase="ann")


def test_an_owner_who_blanks_some_rows_under_a_seal_loses_that_clients_other_rows_too(local):
    send(local, photos(6), "ann")
    send(local, photos(2, seed=1), "bob")
    seal, blanked = seal_of(local), "UPDATE cloneward_evidence SET client = NULL, sha256 = NULL"
    local.execute(f"{blanked} WHERE position = ?", [kept_ties(local)[2].position])
    assert [tie.client for tie in kept_ties(local, seal)] == ["bob"] * 2


def test_what_a_client_sends_after_it_was_erased_counts(state):
    send(state, photos(3))
    erase(state, "ann")
    send(state, photos(4, seed=1))
    kept = read_evidence(state, TIES.key)
    assert (list(map(len, kept.sources)), kept.erased) == ([4], 1)


def test_an_erased_image_leaves_the_files(local, tmp_path):
    def is_on_disk():
        return any(pixels[0, 0, 5].tobytes() in file.read_bytes() for file in (tmp_path / "local").iterdir())

    send(local, pixels := photos(1).copy())
    assert is_on_disk()
    assert erase(local, "ann") == 1
    assert not is_on_disk()


def test_a_seal_covers_only_what_came_before_it(local):
    send(local, photos(3))
    seal = seal_of(local)
    send(local, photos(3, seed=1))
    assert (len(kept_ties(local, seal)), len(kept_ties(local))) == (3, 6)
    with pytest.raises(InputError, match="does not have this seal"):
        kept_ties(local, "0" * 64)


@pytest.mark.parametrize(
    "edit",
    [
        "DELETE FROM cloneward_evidence",
        "UPDATE cloneward_evidence SET identity = 'other'",
        "UPDATE cloneward_evidence SET second = 'eel'",
        "UPDATE cloneward_evidence SET client = 'bob'",
        "UPDATE cloneward_evidence SET key = 'other'",
        "UPDATE cloneward_evidence SET image = fingerprint",
        "UPDATE cloneward_evidence SET client = NULL",
    ],
)
def test_edited_evidence_is_refused(local, edit):
    send(local, photos(5))
    local.execute(f"{edit} WHERE position = ?", [kept_ties(local)[2].position])
    with pytest.raises(InputError, match="edited or damaged"):
        [image_of(local, tie) for tie in kept_ties(local)]
