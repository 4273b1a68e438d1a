import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cloneward.attacks import ATTACKS, Attacker
from cloneward.attacks.base import even_parts, restore, snapshot
from cloneward.randomness import generator
from cloneward.targets.oracle import Meter, MeteredOracle


@given(st.integers(0, 500), st.integers(1, 60))
def test_portions_cover_a_range_in_even_parts(total, largest):
    parts = [part.tolist() for part in even_parts(total, largest)]
    assert [row for part in parts for row in part] == list(range(total))
    assert all(largest >= len(part) >= len(parts[-1]) - 1 for part in parts)


@pytest.mark.parametrize(
    "choice",
    [
        "mega:keep_answers=false,rounds=2,clone_epochs=1,clone_optimiser=rmsprop",
        "dfms-hl:restart_clone=true,proxy=pool,clone_optimiser=sgd,replay_steps=0,clone_steps=4",
        "zsdb3kd:candidates=4,probes=4,halvings=2",
        "jbda:variant=top3,effort=0.04",
    ],
)
def test_a_staged_attack_that_is_stopped_at_every_yield_ends_as_one_left_alone(choice, target, dataset):
    attack = ATTACKS.create(choice)

    def begin():
        meter, attacker = Meter(target.classes), Attacker(generator(0), "lenet5-fifth", dataset.train[:10])
        oracle = MeteredOracle(target, 120, "probabilities", generator(1), meter)
        state = attack.start(oracle, attacker)
        return [state, meter, attacker.rng], attack.run(state, oracle, attacker)

    *_, expected = begin()[1]
    parts, steps = begin()
    for _ in range(100):
        if (step := next(steps)).done == 1:
            break
        torch.save(snapshot(parts), saved := io.BytesIO())
        parts, steps = begin()
        restore(parts, torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    *_, last = step, *steps
    assert parts[1].queries == 120
    torch.testing.assert_close(last.clone.state_dict(), expected.clone.state_dict(), atol=0, rtol=0)
