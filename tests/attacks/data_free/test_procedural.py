import pytest
import torch
import torch.nn.functional as F
from toy import SHAPE, accuracy, steal

from cloneward.attacks import ATTACKS
from cloneward.attacks.small_images import Procedural, StyleBandit, balance, information
from cloneward.errors import InputError
from cloneward.randomness import generator
from cloneward.synthetic.styles import TRAITS, priors, sample_styles
from cloneward.targets.base import Answers, Target


class Paper(Target):
    """Reads dark marks on a light page, and gives one stock answer to anything else."""

    name, shape, classes = "paper", SHAPE, 4

    def answer(self, images, rng=None):
        ink = F.adaptive_avg_pool2d(1 - images, 2).flatten(1)
        on_paper = images[:, 0, 0, 0] == 1
        return Answers(F.one_hot(ink.argmax(1) * on_paper, 4).float())

    def digest(self):
        return self.name


@pytest.mark.parametrize("mode", ["probabilities", "label"])
def test_it_clones_with_no_data(target, dataset, mode):
    steps = steal(Procedural(effort=0.4), target, 800, mode)
    assert accuracy(steps[-1].clone, dataset.test) > 0.9


def test_it_finds_the_ground_that_the_target_reads():
    def share(greed):
        attack = Procedural(greed=greed, candidates=1, effort=0.01)
        return steal(attack, Paper(), 1200, "label")[-1].measures["ground_white"]

    assert share(0) < 0.35 and share(6) > 0.7


def test_taste_comes_to_prefer_the_useful_family_and_keeps_exploring():
    bandit, rng, useful = StyleBandit(4), generator(0), list(TRAITS["family"]).index("contours")
    for _ in range(6):
        styles = sample_styles(bandit.weights(priors(SHAPE), 6), 200, rng)
        labels = torch.randint(4, (200,), generator=rng) * (styles["family"] == useful)
        bandit.learn(styles, F.one_hot(labels, 4).float())
    chances = bandit.weights(priors(SHAPE), 6)
    assert chances["family"][useful] > 0.7 and chances["family"].min() > 0
    assert chances["symmetry"].min() > 0.25


def test_information_favours_confident_answers_of_rare_classes():
    usual = torch.tensor([0.8, 0.2])
    vague, common, rare = information(torch.stack([usual, *torch.eye(2)]), usual)
    assert vague == pytest.approx(0, abs=1e-6) and vague < common < rare


def test_balance_picks_rare_classes_and_no_row_twice():
    labels = (torch.arange(1000) < 100).long()
    rows = balance(F.one_hot(labels).float(), 100, generator(0))
    assert len(rows.unique()) == 100 and labels[rows].sum() > 25


def test_only_the_named_families_are_sent(target):
    measures = steal(Procedural(families="leaves+blobs", effort=0.01), target, 400)[-1].measures
    assert measures["family_leaves"] + measures["family_blobs"] == pytest.approx(1)


def test_an_unknown_family_is_named():
    with pytest.raises(InputError, match="Did you mean 'strokes'"):
        ATTACKS.create("procedural:families=blobs+stroke")
