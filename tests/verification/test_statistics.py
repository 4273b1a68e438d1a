import copy
from functools import cache
from types import SimpleNamespace

import fashion
import pytest
import torch
from scipy import stats

from cloneward.data.images import Images
from cloneward.defenses.common.keyed_random import exact_keyed_normal
from cloneward.defenses.decoy.responses import DecoyAnswers
from cloneward.defenses.hardened import Hardened
from cloneward.defenses.watermark import mark_key
from cloneward.randomness import generator
from cloneward.targets.oracle import top_label
from cloneward.verification.probes import Keyed, ProbeSources, choose_probes
from cloneward.verification.statistics import (
    Replies,
    expected_classes,
    key_tests,
    mark_direction,
    match_classes,
    normal_tail,
)

pytestmark = pytest.mark.slow


def keyed(defense="watermark"):
    return Keyed.of(fashion.hardened(defense))


@cache
def probes(defense="watermark", count=600, labels_only=False):
    return choose_probes(keyed(defense), ProbeSources.gather(fashion.sample(), None), count, labels_only)


def clone_of(target):
    clone = fashion.steal("knockoff", 1500, target, images=1500).clone
    return lambda images: clone(images).softmax(1)


@cache
def under_another_key():
    guard = copy.deepcopy(keyed().mark)
    guard.key.copy_(torch.tensor(list(mark_key(b"another key"))))
    guard.weights.copy_(guard.weights_of(None))
    return Hardened(keyed().model, fashion.hardened("watermark").defense, guard)


def p_value(answers, asked):
    return key_tests(keyed(), asked, Replies.of(asked, answers))[0].p_value


def test_a_clone_is_found_by_its_probabilities_by_its_labels_and_with_few_queries():
    clone, for_labels, few = (
        clone_of(fashion.hardened("watermark")),
        probes(labels_only=True),
        probes(count=100),
    )
    assert p_value(clone(probes().images.floats()), probes()) < 1e-9
    assert p_value(top_label(clone(for_labels.images.floats())), for_labels) < 1e-2
    assert p_value(clone(few.images.floats()), few) < 1e-4


def test_a_suspect_that_is_wild_on_one_source_of_probes_is_found_on_the_others():
    served = fashion.hardened("watermark").answer(probes().images.floats()).probabilities
    _, rows = next(probes().by_source())
    served[rows] = (10 * torch.randn(len(rows), 10, generator=generator(0))).softmax(1)
    assert p_value(served, probes()) < 1e-20


INNOCENTS = {
    "the unmarked model": fashion.model,
    "a clone of it": lambda: clone_of(fashion.model()),
    "one trained on the same data": lambda: (
        lambda images: (images.flatten(1) @ least_squares()).mul(9).softmax(1)
    ),
    "a clone under another key": lambda: clone_of(under_another_key()),
    "one that always says the same": lambda: lambda images: torch.full((len(images), 10), 0.1),
}


def least_squares():
    train = fashion.sample().train
    return train.floats().flatten(1).pinverse(1e-3) @ torch.eye(10)[train.labels]


def test_innocent_models_get_uniform_p_values_over_a_thousand_keys():
    keys = torch.stack([exact_keyed_normal(mark_key(b"%d" % key), "shared", 64, 10) for key in range(1000)])
    for name, innocent in INNOCENTS.items():
        answers = innocent()(probes().images.floats())
        for shown in (answers, top_label(answers)):
            scores = (keys * mark_direction(probes(), Replies.of(probes(), shown))).sum((1, 2))
            p_values = [normal_tail(score) for score in scores.tolist()]
            assert stats.kstest(p_values, "uniform").pvalue > 1e-4, name


def test_neither_the_probes_nor_the_direction_depend_on_the_key():
    fitted = [
        Keyed.of(Hardened.fit(fashion.model(), fashion.hardened("watermark").defense, owner))
        for owner in (
            fashion.Owner(fashion.sample().train[:200], generator(0), key) for key in (b"one", b"two")
        )
    ]
    first, second = (
        choose_probes(each, ProbeSources.gather(fashion.sample(), None), 50, False) for each in fitted
    )
    assert not fitted[0].mark.weights.equal(fitted[1].mark.weights)
    assert first.images.digest() == second.images.digest() and first["code"].equal(second["code"])


def test_the_client_whose_answers_were_used_is_named_among_many():
    names, images = [f"client {number}" for number in range(500)], probes().images.floats()
    served = fashion.hardened("watermark").answer_clients(images, ["client 7"] * len(images)).probabilities
    best, *others = key_tests(keyed(), probes(), Replies.of(probes(), served), names)
    assert best.client == "client 7" and best.p_value == pytest.approx(
        501 * normal_tail(best.z), rel=1e-6, abs=0
    )
    assert others[0].p_value > 1e-3


def test_classes_are_matched_in_any_order_and_with_some_missing_or_added():
    rng, truth = generator(0), probes()["truth"]
    order = torch.randperm(10, generator=rng)
    noisy = (truth.log() + torch.randn(truth.shape, generator=rng)).softmax(1)
    for answers in (noisy, top_label(noisy)):
        assert match_classes(truth, answers[:, order], torch.arange(10)).equal(order.argsort())
    wider = torch.cat([0.01 * torch.rand(len(truth), 2, generator=rng), noisy], 1)
    assert match_classes(truth, wider, torch.arange(10)).equal(torch.arange(2, 12))
    assert match_classes(truth, noisy[:, 1:], torch.arange(10)).equal(torch.arange(-1, 9))
    model, suspect = (SimpleNamespace(class_names=list(names), classes=3) for names in ("abc", "cax"))
    assert expected_classes(model, suspect).tolist() == [1, -1, 0]


def test_the_signed_terms_of_decoys_find_their_own_key_and_are_fair_coins_for_any_other():
    rng = generator(0)
    scaled, scores = torch.randn(300, 40, generator=rng), torch.zeros(300)
    examples = {"noise": (scaled, scores, torch.randn(300, 5, generator=rng).softmax(1))}

    def decoys(key):
        answers = DecoyAnswers(40, 5, 64)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            answers.fit(b"%d" % key, examples, 0.1 * scaled)
        return answers

    def score(key, residuals):
        terms = decoys(key).signed_terms(scaled, scores, residuals - residuals.mean(0), True)
        return float(terms.sum() / terms.norm())

    stolen = decoys(0)(scaled, scores)
    others = torch.tensor([score(key, stolen) for key in range(1, 201)])
    assert score(0, stolen) > 5 and abs(others.mean()) < 0.25 and 0.8 < others.std() < 1.2
    assert decoys(0).was_made_from(b"0") and not decoys(0).was_made_from(b"1")


def test_probes_are_as_many_as_asked_for_even_from_two_images_and_use_a_pool():
    pool = Images(torch.rand(30, *fashion.SHAPE, generator=generator(0)))
    data = fashion.sample().with_splits({"train": None, "test": fashion.sample().test[:2]})
    chosen = choose_probes(keyed(), ProbeSources.gather(data, pool), 200, False)
    assert len(chosen) == 200 and {name for name, _ in chosen.by_source()} >= {"edited", "pool", "generated"}
