"""MEGA's Lemma 1: for each code, training the generator does not raise the clone's cross entropy.

Its proof assumes that the clone and the target agree on the code's class, and that both grow surer of
it. The attack is the paper's, cut down to 10 rounds. Each figure covers every code and round of a seed.
"""

import torch
from torch import Tensor

import cloneward
from cloneward.attacks import ATTACKS, Attacker
from cloneward.attacks.base import Work
from cloneward.attacks.data_free.mega import MegaRun
from cloneward.attacks.trainer import cross_entropy
from cloneward.randomness import generator
from cloneward.reporting.tables.table import Table, to_markdown
from cloneward.targets.base import Target
from cloneward.targets.oracle import MeteredOracle

ATTACK = "mega:preset=paper,rounds=10,batch_size=64,generator_rate=0.0001"
HEADER = ["Seed", "Codes whose loss rises, %", "Codes that meet the assumptions, %"]
HEADER += ["Of those, the loss rises, %", "Rounds in which the mean falls, %"]


class WatchedRun(MegaRun):
    """This run scores the noise set before and after each training of the generator, outside its budget."""

    target: Target
    rises: list[Tensor]
    assumed: list[Tensor]

    def train_generator(self) -> Work:
        answers, logits = self._scores()
        yield from super().train_generator()
        new_answers, new_logits = self._scores()
        top = answers.argmax(1, keepdim=True)
        surer = (new_answers >= answers) & (new_logits.softmax(1) >= logits.softmax(1))
        self.assumed.append(((logits.argmax(1, keepdim=True) == top) & surer.gather(1, top))[:, 0])
        self.rises.append(cross_entropy(new_logits, new_answers) - cross_entropy(logits, answers))

    def _scores(self) -> tuple[Tensor, Tensor]:
        images = self.images(self.codes)
        return self.target(images), self.student.predict(images)


def shares(target: Target, budget: int, seed: int) -> list[float]:
    """Return the figures in the order of `HEADER`."""
    oracle = MeteredOracle(target, budget, "probabilities", generator(seed, "target"))
    run = WatchedRun(ATTACKS.create(ATTACK), oracle, Attacker(generator(seed), "lenet5"))
    run.target, run.rises, run.assumed = target, [], []
    for _ in run.reports():
        pass
    rises, assumed = torch.stack(run.rises), torch.stack(run.assumed)
    events = (rises > 0, assumed, rises[assumed] > 0, rises.mean(1) < 0)
    return [100 * float(event.float().mean()) for event in events]


if __name__ == "__main__":
    model = cloneward.train("demo", arch="lenet5")
    rows = [[str(seed), *(f"{share:.0f}" for share in shares(model, 20_000, seed))] for seed in range(3)]
    print(to_markdown(Table("", HEADER, rows)))
