from cloneward.defenses import DEFENSES
from cloneward.experiments.timing import Workload, time_answers, time_training

WORKLOAD = Workload("lenet5-fifth", classes=5, batch=16, batches=3)


def test_answers_are_timed_and_weighed_against_the_bare_model():
    bare, rounded, poisoned = time_answers(WORKLOAD, ["round", "p-poison"])
    weights = sum(tensor.nbytes for tensor in WORKLOAD.model().network().parameters())
    first_maps = 4 * 16 * (4 * 28 * 28)
    assert [cost.defense for cost in (bare, rounded, poisoned)] == ["none", "round", "p-poison"]
    assert bare.ratio == 1 and poisoned.ratio == poisoned.seconds / bare.seconds
    assert weights + first_maps <= bare.memory <= weights + 10 * first_maps
    assert poisoned.memory >= rounded.memory + weights


def test_training_is_timed_against_a_plain_step():
    reports = []
    plain, meco = time_training(WORKLOAD, [DEFENSES.create("meco")], lambda task, done: reports.append(done))
    assert (plain.defense, plain.ratio, meco.defense) == ("none", 1, "meco")
    assert meco.ratio == meco.seconds / plain.seconds
    assert reports == 2 * [0.25, 0.5, 0.75, 1]
