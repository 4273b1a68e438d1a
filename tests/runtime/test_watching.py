"""The monitor's rules, on made-up traffic in which each image's verdict and sketch are chosen."""

import numpy as np
import pytest

from cloneward_runtime.monitor import Monitor
from cloneward_runtime.outputs import Outputs
from cloneward_runtime.watch import Alarm, Watch

REFERENCES = np.random.default_rng(0).integers(-30, 30, (200, 64), np.int8)
MONITOR = Monitor("old", 0.01, True, REFERENCES, np.arange(200) % 2)
HARDENED_AGAIN = Monitor("new", 0.01, True, -REFERENCES, np.arange(200) % 2)


def traffic(scenes, rejected=False, *, change=0.0, gaps=3.0, light=1.0, pieces=False):
    """An image of each numbered scene, with noise of that size. Its pieces have unrelated pixels."""
    scenes = np.asarray(scenes)
    rows = np.stack([np.random.default_rng([1, scene]).normal(size=128) for scene in scenes])
    rows += change * np.random.default_rng(len(scenes)).normal(size=rows.shape)
    if pieces:
        rows[:, :64] = np.random.default_rng(2).normal(size=(len(scenes), 64))
    pixels = (light * (0.5 + 0.1 * rows[:, :64])).astype(np.float32).reshape(-1, 1, 8, 8)
    first = np.broadcast_to(1 / (1 + np.exp(-np.asarray(gaps, float))), len(scenes))
    return pixels, Outputs.of(
        np.stack([first, 1 - first], 1).astype(np.float32),
        rejected=np.broadcast_to(rejected, len(scenes)),
        sketches=(16 * rows[:, 64:]).astype(np.int8),
    )


def watched(*parts, earns=True):
    """The client's record, and which images of the last part got true answers."""
    watch = Watch("old")
    return watch, [MONITOR.observe(watch, None, *part, earns=earns) for part in parts][-1]


CUSTOMER = traffic(range(1000, 1300))
NUMBERS = np.arange(600)
TILES = traffic(NUMBERS // 16, NUMBERS % 4 == 3, change=0.4, pieces=True)
HONEST = {
    "a tenth rejected": [traffic(NUMBERS, NUMBERS % 10 == 9)],
    "runs of ten, from the first image on": [traffic(NUMBERS, NUMBERS % 100 < 10)],
    "a long film of a rejected scene": [traffic([0] * 300, True, change=0.3)],
    "retries of a few rejected images": [traffic(NUMBERS % 10, True)],
    "a long dark batch": [CUSTOMER, traffic(range(200), True, light=0.3)],
    "a night of black frames": [CUSTOMER, traffic([0] * 600, True, change=0.1, light=0.1, pieces=True)],
    "tiles, of which a quarter are rejected": [TILES],
    "sixteen cameras": [traffic(NUMBERS % 16, change=0.3)],
    "fifty still cameras": [traffic(NUMBERS % 50, change=0.01)],
    "thirty cameras in turn": [traffic(NUMBERS % 30, change=0.3)],
    "the same, with frames lost": [traffic(np.delete(NUMBERS, np.s_[::25]) % 30, change=0.3)],
    "the same, with frames late": [
        traffic(np.argsort(NUMBERS + np.random.default_rng(0).uniform(0, 3, 600)) % 30, change=0.3)
    ],
    "sixty cameras in turn, two frames each": [traffic(NUMBERS // 2 % 60, change=0.3)],
    "bursts of forty cameras in no order": [
        traffic(np.random.default_rng(0).integers(40, size=300).repeat(2), change=0.15)
    ],
    "five views of each batch of 64": [traffic(NUMBERS // 320 * 64 + NUMBERS % 64, change=0.5)],
    "a second pass, edited": [traffic(NUMBERS[:300] % 150, change=0.3)],
    "a film of a scene on a boundary": [
        traffic([0] * 600, change=0.1, gaps=np.random.default_rng(0).normal(0, 0.01, 600))
    ],
}


@pytest.mark.parametrize("kind", HONEST)
def test_an_honest_client_is_not_accused(kind):
    assert watched(*HONEST[kind])[0].alarm is None


def test_a_retry_is_no_burst():
    pixels, outputs = traffic(NUMBERS % 100, change=0.5)
    twice = Outputs.of(outputs.undefended.repeat(2, 0), sketches=outputs.sketches.repeat(2, 0))
    assert "variations" in watched((pixels.repeat(2, 0), twice))[0].alarm.evidence


@pytest.mark.parametrize(
    ("sent", "within", "words"),
    [
        (traffic(NUMBERS, True), 12, "unlike the owner's"),
        (traffic(NUMBERS, NUMBERS % 2 > 0), 30, "unlike the owner's"),
        (traffic([0] * 600, True, change=0.4, pieces=True), 30, "unlike the owner's"),
        (traffic(np.where(NUMBERS % 10, 0, NUMBERS), NUMBERS % 10 == 0), 260, "unlike the owner's"),
        (traffic(NUMBERS % 100, change=0.5), 300, "variations"),
        (traffic(NUMBERS % 100, change=0.15), 300, "variations"),
        (traffic(np.r_[NUMBERS[:50] % 25, NUMBERS % 100], change=0.5), 350, "variations"),
        (traffic(np.random.default_rng(0).integers(50, size=600), change=0.5), 300, "variations"),
        (traffic(NUMBERS // 12, change=0.05, gaps=0.5 ** (NUMBERS % 12)), 40, "boundary"),
        # The second probability is 0 until the last two steps.
        (traffic(NUMBERS // 12, change=0.05, gaps=np.resize([99] * 10 + [30, 10], 600)), 150, "boundary"),
    ],
)
def test_a_thief_is_noticed(sent, within, words):
    alarm = watched(sent)[0].alarm
    assert alarm.after <= within and words in alarm.evidence


def test_a_thief_who_dims_its_foreign_images_is_noticed_in_the_end():
    alarm = watched(CUSTOMER, traffic(range(300), True, light=0.3))[0].alarm
    assert "dimmer" in alarm.evidence


def test_the_evidence_is_of_the_images_that_raised_the_alarm():
    alarm = watched(traffic(range(1000, 3000), np.arange(2000) % 50 == 0), traffic(range(30), True))[0].alarm
    assert alarm.evidence.startswith("24 of its last 24 new") and alarm.images == tuple(range(2001, 2025))


def test_two_distinct_images_buy_one_true_answer():
    watch, is_true = watched(traffic(range(100, 106)), traffic(range(5), True))
    assert is_true.tolist() == [True, True, True, False, False] and (watch.rejected, watch.bought) == (5, 3)


@pytest.mark.parametrize("change", [0, 0.05])
def test_copies_earn_nothing_and_those_of_a_bought_image_cost_nothing(change):
    assert watched(traffic([7] * 100, change=change))[0].credit == 0
    watch, is_true = watched(traffic(range(100, 104)), traffic([0] * 20, True, change=change))
    assert is_true.all() and watch.credit == 1


@pytest.mark.parametrize("count", [100, 230, 300])
def test_a_customer_who_goes_round_the_same_images_keeps_its_credit(count):
    scenes = np.arange(3000) % count
    assert watched(traffic(scenes, scenes % 20 == 19))[1].all()


def test_credit_covers_tiles():
    assert watched(TILES)[1].all()


def test_small_steps_do_not_carry_a_true_answer_to_another_image():
    pixels, outputs = traffic([0, 1])
    shares = np.linspace(0, 1, 50, dtype=np.float32)
    blends = [np.tensordot(np.stack([1 - shares, shares], 1), ends, 1) for ends in (pixels, outputs.sketches)]
    walk = Outputs.of(outputs.replies[[0] * 50], rejected=shares > 0, sketches=blends[1].astype(np.int8))
    is_true = watched((blends[0], walk))[1]
    assert is_true[1] and not is_true[25:].any()


def test_no_credit_goes_to_a_mostly_foreign_an_accused_or_an_unnamed_client():
    assert watched(traffic(range(28), NUMBERS[:28] % 2 == 0))[0].bought == 0
    watch, is_true = watched(CUSTOMER, traffic(range(40), True))
    assert is_true.sum() == 24 and watch.credit == 0
    watch.clear()
    assert watch.credit == 110 and watch.alarm is None
    assert not watched(CUSTOMER, traffic([0], True), earns=False)[1].any()


def test_the_pooled_alarm_notices_small_accounts_among_honest_newcomers():
    shared, thief = Watch("old"), traffic(range(5), True)
    for account in range(300):  # every fourth newcomer first tries an unrelated photo
        MONITOR.observe(Watch("old"), shared, *traffic(range(2), [account % 4 == 0, False]))
    assert shared.alarm is None
    for _ in range(40):
        MONITOR.observe(watch := Watch("old"), shared, *thief)
        for _ in range(3):
            MONITOR.observe(Watch("old"), shared, *traffic(range(2)))
    assert "accuses no single client" in shared.alarm.evidence and watch.alarm is None


def test_newcomers_who_only_start_badly_raise_no_pooled_alarm():
    shared, newcomer = Watch("old"), traffic(range(8), NUMBERS[:8] < 2)
    for _ in range(100):
        MONITOR.observe(Watch("old"), shared, *newcomer)
    assert shared.alarm is None


def test_one_image_at_a_time_through_bytes_is_as_one_batch():
    pixels, outputs = traffic(NUMBERS % 230, NUMBERS % 7 == 0, change=0.1)
    whole, is_true = watched((pixels, outputs))
    stored, sizes = Watch("old").to_bytes(), set()
    for row in range(len(pixels)):
        watch, rows = Watch.from_bytes(stored, "old"), slice(row, row + 1)
        assert MONITOR.observe(watch, None, pixels[rows], outputs.rows(rows)) == is_true[row]
        stored = watch.to_bytes()
        sizes |= {len(stored)} if row > 200 else set()
    assert watch == whole and len(sizes) == 1 and len(stored) < 20_000


def served(stored, monitor, sent):
    monitor.observe(watch := Watch.from_bytes(stored, monitor.gate), None, *sent)
    return watch.to_bytes()


def test_retries_during_a_rolling_upgrade_count_once_for_each_file():
    stored = Watch("old").to_bytes()
    for turn in range(100):
        stored = served(stored, (MONITOR, HARDENED_AGAIN)[turn % 2], traffic([0], True))
    assert not any(Watch.from_bytes(stored, gate).alarm for gate in ("old", "new"))


def test_an_alarm_stays_with_its_gate_and_credit_with_its_client():
    stored = served(watched(CUSTOMER, traffic(range(30), True))[0].to_bytes(), HARDENED_AGAIN, traffic([99]))
    old, new = (Watch.from_bytes(stored, gate) for gate in ("old", "new"))
    assert old.alarm and new.alarm is None and new.credit == 120 and new.exposure >= old.exposure > 0
    assert Watch.from_bytes(served(stored, HARDENED_AGAIN, traffic(range(1000))), "new").other is None


def test_the_first_releases_alarm_stays_with_its_file():
    stored = Watch("axes", 9, alarm=Alarm(7, "words")).to_bytes()
    assert Watch.from_bytes(stored, "axes and more").alarm == Alarm(7, "words")
    assert Watch.from_bytes(stored, "other axes").alarm is None


def test_a_damaged_record_is_refused():
    stored = watched(CUSTOMER)[0].to_bytes()
    for damaged in (b"x", stored[:-1], stored[:99] + b"?" + stored[100:]):
        with pytest.raises(ValueError, match="checksum"):
            Watch.from_bytes(damaged, "old")
