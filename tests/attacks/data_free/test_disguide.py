import pytest
import torch
from fashion import FROZEN, RecordingOracle, share
from toy import accuracy, steal

from cloneward.attacks import Attacker
from cloneward.attacks.data_free.disguide import Disguide
from cloneward.randomness import generator


@pytest.mark.parametrize("mode", ["probabilities", "label"])
def test_it_learns_the_toy_problem(mode, target, dataset):
    assert accuracy(steal(Disguide(), target, 1000, mode, clone="compact")[-1].clone, dataset.test) > 0.9


def test_the_generator_finds_disagreement_without_a_query(target):
    first, second = target.network(), target.network()
    second[-1].weight.data[0] = 0  # they now differ on one class only
    clones = iter([first, second])

    class WithTrainedClones(Attacker):
        def new_clone(self, oracle):
            return next(clones)

    def disagreement(images):
        return share(first(images).argmax(1) != second(images).argmax(1))

    attack = Disguide(diversity=0, batch_size=32, clone_steps=1, replay_steps=0, clone_rate=FROZEN)
    oracle, attacker = (
        RecordingOracle(target, 40 * 32, "label", generator(0)),
        WithTrainedClones(generator(0)),
    )
    studied = []
    first.register_forward_pre_hook(lambda clone, inputs: studied.extend(inputs if clone.training else ()))
    list(attack.run(attack.start(oracle, attacker), oracle, attacker))
    sent = torch.cat(oracle.sent)
    assert torch.equal(sent, torch.cat(studied))  # every query went to the clones, and none to the generator
    assert disagreement(sent[-128:]) > disagreement(sent[:64]) + 0.2
