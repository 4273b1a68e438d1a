import pytest
from toy import accuracy, steal

from cloneward.attacks import Attacker
from cloneward.attacks.data_free.disguide import Disguide
from cloneward.randomness import generator
from cloneward.targets.oracle import MeteredOracle


@pytest.mark.parametrize("mode", ["probabilities", "label"])
def test_it_learns_the_toy_problem(mode, target, dataset):
    assert accuracy(steal(Disguide(), target, 1000, mode, clone="compact")[-1].clone, dataset.test) > 0.9


def test_the_generator_finds_disagreement_without_a_query(target):
    attack, oracle = Disguide(diversity=0), MeteredOracle(target, 100, "label", generator(0))
    state = attack.start(oracle, Attacker(generator(0), "lenet5-fifth"))
    for clone in state.clones:
        clone.network = target.network()
    clone.network[-1].weight.data[0] = 0  # they now differ on one class only
    network = state.generator.network
    codes = network.codes(64, generator(1))

    def disagreement():
        first, second = (clone.predict(network(codes)).argmax(1) for clone in state.clones)
        return (first != second).float().mean()

    before = disagreement()
    for _ in range(20):
        state.generator.descend(attack.generator_loss(state, network(codes)), 0)
    assert disagreement() > before + 0.2
    assert oracle.used == 0
