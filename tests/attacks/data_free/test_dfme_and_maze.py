import pytest
import torch
import torch.nn.functional as F
from fashion import RecordingOracle
from toy import accuracy, steal

from cloneward.attacks import ATTACKS, Attacker
from cloneward.attacks.data_free.dfme import Dfme, Maze, estimate_gradient
from cloneward.attacks.trainer import distillation_loss, kl_divergence
from cloneward.randomness import generator
from cloneward.targets.oracle import MeteredOracle

pytestmark = pytest.mark.slow


def begin(attack, target, budget):
    oracle = RecordingOracle(target, budget, "probabilities", generator(0))
    attacker = Attacker(generator(0), "lenet5-fifth")
    return attack.start(oracle, attacker), oracle, attacker


def test_the_estimate_has_the_direction_and_length_of_the_true_gradient():
    rng = generator(0)
    points = torch.randn(4, 2, 3, 3, generator=rng, requires_grad=True)

    def loss(points):
        return points.sin().flatten(1).logsumexp(1)

    truth = torch.autograd.grad(loss(points).sum(), points)[0].flatten(1)
    estimate = estimate_gradient(loss, points, loss(points), 1000, 1e-2, rng).flatten(1)
    assert F.cosine_similarity(estimate, truth).min() > 0.97
    torch.testing.assert_close(estimate.norm(dim=1), truth.norm(dim=1), rtol=0.15, atol=0)


@pytest.mark.parametrize(
    ("attack", "loss"), [(Dfme(), distillation_loss), (Maze(directions=2), kl_divergence)]
)
def test_probes_alone_lead_the_generator_to_where_the_clone_is_wrong(attack, loss, target):
    attack = attack.changed(batch_size=32)
    state, oracle, _ = begin(attack, target, 10**6)
    state.student.clone = target.network()
    state.student.clone[-1].weight.data[0] = 0  # a perfect clone, but for one class

    def gap():
        images = state.generator.network.sample(256, generator(1))
        return loss(state.student.logits(images), target(images)).mean()

    before = gap()
    for _ in range(30):
        state.generator_step(loss)
    assert oracle.used == 30 * 32 * (attack.directions + 1)
    assert gap() > 1.25 * before


def test_the_probes_stay_exact_when_the_clone_trains_in_bfloat16(target, monkeypatch):
    def after_a_step(has_bfloat16):
        monkeypatch.setattr("cloneward.models.training.trainer.has_bfloat16", lambda device: has_bfloat16)
        state, *_ = begin(Dfme(clone_optimiser="muon", probe_step=1e-3, batch_size=8), target, 100)
        convolutions = []
        state.student.clone.register_forward_hook(
            lambda *_: convolutions.append(torch.backends.cudnn.conv.fp32_precision)
        )
        images, _ = state.generator_step(distillation_loss)
        assert convolutions == ["ieee", "ieee"]  # not TF32
        return state.generator.network.project.weight, state.student.logits(images)

    (weights, logits), (mixed_weights, mixed_logits) = after_a_step(False), after_a_step(True)
    assert mixed_weights.equal(weights) and not mixed_logits.equal(logits)


def test_a_round_of_dfme_makes_three_calls_and_the_last_takes_what_is_left(target):
    attack = ATTACKS.create("dfme:preset=cpu-cifar,batch_size=4")
    state, oracle, attacker = begin(attack, target, 28 + 8 + 9)
    list(attack.run(state, oracle, attacker))
    assert [len(images) for images in oracle.sent] == [4, 4, 20, 4, 4, 9]


@pytest.mark.parametrize(("keep_all", "batches_kept"), [(True, 5), (False, 1)])
def test_an_iteration_of_maze_costs_fifteen_batches_and_feeds_the_replay(keep_all, batches_kept, target):
    attack = Maze(batch_size=4, keep_all=keep_all)
    state, oracle, attacker = begin(attack, target, 2 * 15 * 4)
    list(attack.run(state, oracle, attacker))
    assert len(state.replay) == 2 * 4 * batches_kept


@pytest.mark.parametrize("attack", [Dfme(), Maze()])
def test_they_learn_the_toy_problem(attack, target, dataset):
    assert accuracy(steal(attack, target, 3000, clone="compact")[-1].clone, dataset.test) > 0.9


@pytest.mark.parametrize(("attack", "frozen"), [(Dfme(), True), (Dfme(clone_optimiser="adam"), False)])
def test_a_long_run_freezes_the_clones_batch_norm(attack, frozen, target):
    oracle = MeteredOracle(target, 21_000, "probabilities", generator(0))
    attack, attacker = attack.changed(batch_size=256), Attacker(generator(0))
    steps = attack.run(attack.start(oracle, attacker), oracle, attacker)
    early, late = (
        torch.cat(
            [buffer.flatten() for buffer in next(step for step in steps if step.done > share).clone.buffers()]
        )
        for share in (0.1, 0.25)
    )
    assert torch.equal(early, late) == frozen
