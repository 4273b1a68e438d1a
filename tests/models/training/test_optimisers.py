import torch
from torch import nn

from cloneward.models.training.optimisers import Optimisers


def test_every_parameter_group_follows_the_schedule_and_no_other_weight_gets_a_gradient():
    backbone, head, other = (nn.Parameter(torch.zeros(())) for _ in range(3))
    sgd = torch.optim.SGD([{"params": [backbone], "lr": 1.0}, {"params": [head], "lr": 8.0}])
    optimisers = Optimisers(sgd)
    optimisers.step(backbone + head + other, 0.5)
    sgd.load_state_dict(sgd.state_dict())
    optimisers.step(backbone + head + other, 0.25)
    assert (backbone.item(), head.item(), other.grad) == (-0.75, -6, None)
