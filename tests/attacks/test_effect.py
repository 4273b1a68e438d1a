"""Each attack does better on the shipped sample than noise does, and its own idea is at work in a whole run.

At budgets this small, most of those ideas do not yet raise the clone's accuracy. Their tests compare the
queries with those of the same run with that part switched off.
"""

import pytest
import torch
from fashion import CLASSES, DECOY, FROZEN, climb, hardened, model, share, steal

from cloneward.attacks.trainer import kl_divergence
from cloneward.defenses.hardened import Hardened

pytestmark = pytest.mark.slow


def classes_covered(images):
    """The perplexity of the model's labels: 1 if all are the same, and 10 if they are even."""
    shares = torch.bincount(model()(images).argmax(1), minlength=CLASSES) / len(images)
    return torch.special.entr(shares).sum().exp().item()


def confidence(images):
    return model()(images).amax(1).mean().item()


@pytest.mark.parametrize(
    ("attack", "images", "margin"),
    [
        ("dfme", 0, 0.05),
        ("maze", 0, 0.1),
        ("disguide", 0, 0.1),
        ("mega:clone_epochs=4", 0, 0.1),
        ("dast", 0, 0.05),
        ("dfms-hl", 0, 0.05),
        ("procedural:effort=0.2", 0, 0.2),
        ("jbda:effort=0.2", 50, 0.35),
        ("knockoff:effort=0.15", 2000, 0.4),
        ("knockoff-adaptive:effort=0.15", 2000, 0.4),
    ],
)
def test_its_clone_beats_that_of_noise(attack, images, margin):
    assert steal(attack, 1500, images=images).accuracy > steal("noise", 1500).accuracy + margin


def test_augment_beats_asking_about_its_images_unchanged():
    varied, unchanged = (
        steal(f"augment:effort=0.4{off}", 640, images=10) for off in ("", ",strength=0,mixed=0")
    )
    assert varied.accuracy > unchanged.accuracy + 0.1


def test_dfmes_generator_finds_images_on_which_the_clones_logits_are_wrong():
    assert climb("dfme:probe_step=0.001") > 1.3


def test_mazes_generator_finds_images_on_which_the_clones_probabilities_are_wrong():
    assert climb("maze:replay_steps=0", kl_divergence) > 1.2


def test_disguides_generator_finds_images_on_which_its_clones_differ():
    def disagreement(rate):
        settings = f"diversity=0,clone_steps=1,replay_steps=0,clone_rate={FROZEN},generator_rate={rate}"
        theft = steal(f"disguide:{settings}", 800)
        first, second = (clone(theft.last_queries).softmax(1) for clone in theft.networks)
        return (first - second).abs().sum(1).mean().item()

    assert disagreement(0.01) > 1.15 * disagreement(FROZEN)


def test_megas_generator_makes_images_that_the_model_is_surer_of():
    trained, fixed = (
        steal(f"mega:clone_epochs=2,generator_rate=0.01,diversity=0,train_generator={on}", 1500)
        for on in ("true", "false")
    )
    assert confidence(trained.last_queries) > confidence(fixed.last_queries) + 0.1


def test_megas_diversity_keeps_its_generator_from_making_one_class():
    spread, plain = (
        steal(f"mega:clone_epochs=2,generator_rate=0.01,diversity={d},train_generator=true", 1500)
        for d in (3, 0)
    )
    assert classes_covered(spread.last_queries) > classes_covered(plain.last_queries) + 2


def test_dasts_branches_learn_to_make_their_own_classes():
    def on_branch(rate):
        queries = steal(f"dast:label_weight=2,generator_rate={rate}", 2500).queries
        return share((model()(queries).argmax(1) == torch.arange(len(queries)) % CLASSES)[-500:])

    assert on_branch(0.003) > on_branch(FROZEN) + 0.2


def test_dasts_generator_finds_images_that_the_clone_gets_wrong():
    def loss(rate):
        theft = steal(f"dast:label_weight=0,clone_rate={FROZEN},generator_rate={rate}", 1000)
        labels = model()(theft.last_queries).argmax(1)
        return torch.nn.functional.cross_entropy(theft.clone(theft.last_queries), labels).item()

    assert loss(0.01) > loss(FROZEN)


def test_dfms_hls_diversity_loss_spreads_its_queries_over_the_classes():
    spread, plain = (
        steal(f"dfms-hl:clone_steps=1,generator_rate=0.003,diversity={d}", 1500) for d in (20, 0)
    )
    assert classes_covered(spread.last_queries) > classes_covered(plain.last_queries) + 2


@pytest.mark.parametrize(
    ("steering", "gain"), [("greed=0,candidates=6", 1.5), ("greed=20,candidates=1", 0.7)]
)
def test_procedural_evens_out_the_classes_by_its_choice_of_images_and_of_styles(steering, gain):
    steered, blind = (
        steal(f"procedural:effort=0.3,{how}", 1200) for how in (steering, "greed=0,candidates=1")
    )
    assert classes_covered(steered.last_queries) > classes_covered(blind.last_queries) + gain


def test_zsdb3kds_walk_takes_the_training_images_away_from_the_boundary():
    def margin(step):
        theft = steal(f"zsdb3kd:walk_steps=6,candidates=5,halvings=3,step_length={step}", 3200, mode="label")
        first, second = model()(theft.studied[-512:]).log().topk(2).values.T
        return (first - second).mean().item()

    assert margin(0.15) > 1.15 * margin(FROZEN)


def test_adaptive_knockoffs_bandit_prefers_some_groups_of_the_pool():
    chosen, even = (steal(f"knockoff-adaptive:effort=0.1,bandit_rate={r}", 500, images=2000) for r in (1, 0))
    assert confidence(chosen.last_queries) > confidence(even.last_queries) + 0.02
    assert classes_covered(chosen.last_queries) < classes_covered(even.last_queries) - 1.5


@pytest.mark.parametrize("variant", ["original", "top3"])
def test_jbdas_steps_carry_its_images_towards_other_classes(variant):
    grown, parents = (
        steal(f"jbda:effort=0.3,variant={variant},period=1,step={step}", 200, images=50)
        for step in (0.15, FROZEN)
    )
    assert confidence(grown.last_queries) < confidence(parents.last_queries) - 0.05


def test_decoy_aware_finds_its_way_through_a_real_gate_that_abstains():
    defense = hardened(DECOY).defense.changed(mode="abstain")
    original = hardened(DECOY).original
    target = Hardened(original, defense, defense.restore(original, hardened(DECOY).guard.state_dict()))
    steered, blind = (steal(f"decoy-aware:effort=0.4,survey={survey}", 1200, target) for survey in (0.25, 1))
    passed, passed_blindly = (share(~target.answer(run.last_queries).flagged) for run in (steered, blind))
    assert passed > passed_blindly + 0.15
