"""The test on kept ties, with made-up suspects."""

import random
from statistics import fmean

import pytest
from scipy import stats

from cloneward.verification.record import is_strong
from cloneward.verification.ties import NAMED_WRONGLY, STRONG_TIES, examine_ties, sign_test
from cloneward_runtime.ties import Kept, Tie, winner

KEY = b"the key"


def sent(client, count, release="first"):
    return [Tie(0, 0, client, release, f"{client} {release} {at}", "cat", "dog", "") for at in range(count)]


def kept(sources, erased=0, again=None):
    """With `again`, every image was sent once more, with those changes."""
    copies = {tie.identity: [tie, tie._replace(**again or {})] for source in sources for tie in source}
    return Kept(sources, copies, erased, set(), "")


def served(tie, key=KEY):
    return winner(key, tie.identity, ("cat", "dog"))


def innocent(tie):
    return {served(tie, b"the truth"): 1}


def clone(learnt, key=KEY, follows=0.92):
    def ask(tie):
        is_recalled = learnt(tie) and random.Random(key + tie.identity.encode()).random() < 2 * follows - 1
        return {served(tie, key): 1} if is_recalled else innocent(tie)

    return ask


def is_thief(tie):
    return tie.client.startswith("thief")


def keys(count):
    return [b"key %d" % number for number in range(count)]


def test_the_sign_test_is_the_binomial_tail():
    assert sign_test([1] * 30 + [-1] * 7 + [0] * 5) == pytest.approx(stats.binom.sf(29, 37, 0.5))
    assert sign_test([]) == 1


def test_the_stated_number_of_ties_gives_strong_evidence_through_ten_accounts():
    ties = kept([sent(f"thief {number}", STRONG_TIES // 10) for number in range(10)])
    p_values = [examine_ties(ties, key, clone(is_thief, key, 0.87)).p_value for key in keys(50)]
    assert fmean(map(is_strong, p_values)) >= 0.9


def test_200_queries_find_two_thieves_and_their_release_among_many_customers():
    sources = [
        sent(f"honest {number}", 100, release) for number in range(6) for release in ("first", "second")
    ]
    sources += [sent("thief 1", 90), sent("thief 2", 90), sent("thief 1", 90, "second")]
    suspect = clone(lambda tie: is_thief(tie) and tie.release == "first")
    test = examine_ties(kept(sources), KEY, suspect)
    assert len(test.bets) == 200 and is_strong(test.p_value)
    assert (sorted(test.accounts), test.releases) == (["thief 1", "thief 2"], ["first"])


@pytest.mark.parametrize("queries", [30, 60])
def test_an_innocent_models_p_values_are_uniform_or_larger(queries):
    ties = kept([sent(f"honest {number}", 20) for number in range(3)])
    tests = [examine_ties(ties, key, innocent, queries) for key in keys(200)]
    for level in (0.01, 0.05, 0.2):
        assert fmean(test.p_value <= level for test in tests) <= level
    assert fmean(len(test.accounts) for test in tests) <= 3 * NAMED_WRONGLY


@pytest.mark.parametrize(
    ("again", "named"), [({"client": "thief"}, ([], ["first"])), ({"release": "second"}, (["ann"], []))]
)
def test_no_customer_or_release_is_named_for_images_that_another_had_too(again, named):
    test = examine_ties(kept([sent("ann", 40)], again=again), KEY, clone(bool))
    assert is_strong(test.p_value) and (test.accounts, test.releases) == named


def test_erasing_the_accounts_that_disagree_gives_nothing():
    sources = [sent(f"puppet {number}", 1) for number in range(300)]
    agreeing = [source for source in sources if served(source[0]) in innocent(source[0])]
    assert is_strong(examine_ties(kept(agreeing), KEY, innocent).p_value)
    assert examine_ties(kept(agreeing, erased=300 - len(agreeing)), KEY, innocent).p_value > 0.1
    assert is_strong(examine_ties(kept([sent("thief", 60)], erased=5), KEY, clone(is_thief)).p_value)
