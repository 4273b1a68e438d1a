"""The release's model files name some parts of a guard otherwise than the code does."""

import pytest
import torch

from cloneward.defenses import DEFENSES


@pytest.mark.parametrize(
    ("choice", "now", "released"),
    [
        ("misinformation", "misinformer.", "liar."),
        ("meco", "generator.", "perturber."),
        ("edm:meco=true", "generator.", "perturber."),
        ("edm", "router.", "chooser."),
    ],
)
def test_a_guard_loads_the_released_keys(choice, now, released, target):
    guard = DEFENSES.create(choice).build(target)
    saved = {key.replace(now, released): value + 1 for key, value in guard.state_dict().items()}
    assert saved.keys() != guard.state_dict().keys()
    guard.load_state_dict(saved)
    assert all(map(torch.equal, guard.state_dict().values(), saved.values()))
