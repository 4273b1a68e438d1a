"""Queries a second of DFME's loop, beside a plain PyTorch loop with the same networks and batches.

    python benchmarks/dfme_loop.py [DEVICE]

The weights are random. The plain loop counts no queries, checks no answers, and lets a GPU round its probes.
"""

import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from cloneward.attacks import ATTACKS, Attacker
from cloneward.attacks.generative import build_generator
from cloneward.devices import choose_device
from cloneward.models.zoo import build_network
from cloneward.randomness import generator
from cloneward.reporting.tables.table import Table, to_markdown
from cloneward.targets.local import WrappedTarget
from cloneward.targets.oracle import MeteredOracle
from cloneward_runtime.shape import ImageShape

DEVICE = choose_device(sys.argv[1] if __name__ == "__main__" and sys.argv[1:] else "auto")
ON_CPU = DEVICE.type == "cpu"
BATCH, ROUNDS = (16, 2) if ON_CPU else (256, 50)
QUERIES_A_ROUND = 7 * BATCH
CASES = [("lenet5", "lenet5", ImageShape(1, 28, 28)), ("resnet34-8x", "resnet18-8x", ImageShape(3, 32, 32))]


def ours(target_name: str, clone_name: str, shape: ImageShape) -> Callable[[], object]:
    """Return a call that takes one round."""
    network = build_network(target_name, shape, 10, generator(0))
    target = WrappedTarget.of_network(network, target_name, shape, 10).on(DEVICE)
    oracle = MeteredOracle(target, 10**9, "probabilities", generator(1))
    attack = ATTACKS.create(f"dfme:preset=paper,batch_size={BATCH}")
    return partial(next, attack.start(oracle, Attacker(generator(2), clone_name, device=DEVICE)).algorithm())


def plain(target_name: str, clone_name: str, shape: ImageShape) -> Callable[[], object]:
    """Return a call that takes one round."""
    networks = [build_network(name, shape, 10, generator(0)) for name in (target_name, clone_name)]
    networks.append(build_generator("dfme", shape, generator(0)))
    target, clone, maker = (each.to(DEVICE, memory_format=torch.contiguous_format) for each in networks)
    clone_optimiser = torch.optim.SGD(clone.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    maker_optimiser = torch.optim.Adam(maker.parameters(), 1e-4)
    target.eval()

    def loss(images: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            logits = target(images).log_softmax(1)
        return (clone(images) - logits + logits.mean(1, keepdim=True)).abs().mean(1)

    def take_round() -> None:
        clone.eval()
        points = maker.pre_activation(torch.randn(BATCH, maker.code_size, device=DEVICE))
        with torch.no_grad():
            direction = F.normalize(torch.randn_like(points).flatten(1)).view(points.shape)
            slope = (loss(maker.to_image(points + 1e-3 * direction)) - loss(maker.to_image(points))) / 1e-3
        maker_optimiser.zero_grad()
        points.backward(-slope.view(-1, 1, 1, 1) * direction * shape.size / BATCH)
        maker_optimiser.step()
        clone.train()
        for _ in range(5):
            with torch.no_grad():
                images = maker(torch.randn(BATCH, maker.code_size, device=DEVICE))
            clone_optimiser.zero_grad()
            loss(images).mean().backward()
            clone_optimiser.step()

    return take_round


def queries_a_second(take_round: Callable[[], object]) -> float:
    def seconds(rounds: int) -> float:
        clock = time.process_time if ON_CPU else time.perf_counter
        started = clock()
        for _ in range(rounds):
            take_round()
        if not ON_CPU:
            torch.accelerator.synchronize(DEVICE)
        return clock() - started

    seconds(1)
    return ROUNDS * QUERIES_A_ROUND / seconds(ROUNDS)


if __name__ == "__main__":
    torch.set_num_threads(1)
    rows = []
    for case in CASES:
        speeds = [queries_a_second(loop(*case)) for loop in (ours, plain)]
        rows.append([*case[:2], *(f"{speed:,.0f}" for speed in speeds), f"{speeds[0] / speeds[1]:.2f}"])
    print(to_markdown(Table("", ["Target", "Clone", "Our queries a second", "Plain loop", "Ratio"], rows)))
