"""What a run shows besides its clone's scores.

Would the monitor have noticed it? Would `verify` find the mark in its clone? Do adversarial examples made on
the clone fool the target? How does a defense disturb the clone's gradients?
"""

import copy
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor
from torch.nn import Module

from cloneward.attacks.boundary import bisect, coarse_noise, signs, unit
from cloneward.attacks.data_free.zsdb3kd import Zsdb3kd
from cloneward.attacks.trainer import kl_divergence
from cloneward.data.images import Dataset, Images, batch_size_for
from cloneward.decisions import decide
from cloneward.defenses.hardened import Hardened
from cloneward.evaluation.result import Detection, MarkFound, Transfer
from cloneward.evaluation.runs import RunSpec
from cloneward.evaluation.scores import Fields, frozen_copy, logits_of, share, without_noise
from cloneward.monitoring.prada import Prada
from cloneward.options.commands import DEFAULT_PROBES
from cloneward.progress import ProgressCallback
from cloneward.randomness import generator
from cloneward.targets.base import Answers, Target
from cloneward.targets.oracle import MeteredOracle, top_label
from cloneward.verification.probes import Keyed, Probes, ProbeSources, choose_probes
from cloneward.verification.statistics import Replies, key_tests
from cloneward_runtime.monitor import Monitor
from cloneward_runtime.shape import ImageShape
from cloneward_runtime.watch import Watch

_AT_ONCE = 32
_ENOUGH = 10_000
"""Once an attack has been noticed, so many queries show how fast it uses up accounts."""
_TRANSFER_IMAGES = 300
METHODS = {"fgsm": (1, 1), "bim": (20, 1 / 8), "pgd": (20, 1 / 8)}
"""Each one's steps, and their size as a share of epsilon. PGD starts from a random point."""
SAMPLES = 256
_DRAWS = 16


class WatchedClient:
    """One run is answered as the server would answer one client, with the credit that it earns.

    An alarm ends that credit. From then on this only counts the accounts that the run would use
    up, and an image that raises an alarm is the first of another.
    """

    def __init__(self, monitor: Monitor) -> None:
        self._monitor, self._watch, self._prada = monitor, Watch(monitor.gate), Prada()
        self._found: dict[str, Any] = {"noticed_after": None, "evidence": None, "bought": 0}
        self._watched = self._alarms = 0

    def serve(self, images: Tensor, answers: Answers) -> Answers:
        """Return the answers as they are served, in which only those that stay false are flagged."""
        pixels, outputs = images.cpu().numpy(), answers.outputs()
        withheld, start = outputs.rejected.copy(), 0
        while start < len(pixels) and not (self._alarms and self._watched >= _ENOUGH):
            rows, before = slice(start, start + _AT_ONCE), self._watch.images
            is_true = self._monitor.observe(self._watch, None, pixels[rows], outputs.rows(rows))
            if not self._alarms:
                withheld[rows], self._found["bought"] = ~is_true, self._watch.bought
            count = len(is_true)
            if alarm := self._watch.alarm:
                if not self._alarms:
                    self._found |= {"noticed_after": alarm.after, "evidence": alarm.evidence}
                count = alarm.after - before - 1
                self._watch, self._alarms = Watch(self._monitor.gate), self._alarms + 1
            start, self._watched = start + count, self._watched + count
        served, flagged = (torch.from_numpy(each) for each in (outputs.chosen(~withheld), withheld))
        self._prada.observe(images, served.argmax(1))
        return Answers(served, flagged).to(images.device)

    def result(self, queries: int) -> Detection:
        accounts, prada = 1 + self._alarms * queries // max(self._watched, 1), self._prada
        by_prada = {"prada_after": prada.alarm_after, "prada_watched": prada.queries}
        return Detection(**self._found | by_prada, accounts=accounts)

    def state_dict(self) -> dict[str, Any]:
        watch = torch.frombuffer(bytearray(self._watch.to_bytes()), dtype=torch.uint8)
        counts = [self._watched, self._alarms]
        return {"found": self._found, "counts": counts, "watch": watch, "prada": dict(vars(self._prada))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._watch = Watch.from_bytes(state["watch"].numpy().tobytes(), self._monitor.gate)
        self._found, self._prada = state["found"], Prada(**state["prada"])
        self._watched, self._alarms = state["counts"]


def is_marked(target: Target) -> bool:
    """Tell whether a target's answers carry a watermark."""
    return isinstance(target, Hardened) and target.mark is not None


def probes_for(target: Target, data: Dataset, device: torch.device, progress: ProgressCallback) -> Probes:
    """Choose probes from no pool and no training images, as an owner would lack those that a thief holds."""
    keyed, sources = Keyed.of(target), ProbeSources.gather(replace(data, train=None), None)
    assert keyed is not None
    keyed = replace(keyed, model=keyed.model.on(device))
    return choose_probes(keyed, sources, DEFAULT_PROBES, False, progress)


def find_mark(clone: Module, target: Target, probes: Probes) -> MarkFound:
    """Test a clone for the target's watermark, as `verify` would."""
    keyed = Keyed.of(target)
    assert keyed is not None
    answers = logits_of(clone, probes.images).nan_to_num(0, 0, 0).softmax(1)
    replies = (Replies.of(probes, rows) for rows in (answers, top_label(answers)))
    shown, labels = (key_tests(keyed, probes, each)[0].p_value for each in replies)
    return MarkFound(p_value=shown, p_value_of_labels=labels, queries=len(probes))


def craft(
    method: str, model: Module, images: Tensor, labels: Tensor, epsilon: float, rng: Generator, targeted: bool
) -> Tensor:
    """Move each image away from its label or, if `targeted`, towards it, by at most epsilon a pixel."""
    device = next(model.parameters(), images).device
    offsets = torch.zeros_like(images)
    if method == "pgd":
        offsets.uniform_(-epsilon, epsilon, generator=rng)
    steps, size = METHODS[method]
    step = (-1 if targeted else 1) * size * epsilon
    examples = []
    for rows in torch.arange(len(images)).split(batch_size_for(ImageShape(*images.shape[1:]))):
        clean, wanted = images[rows].to(device), labels[rows].to(device)
        low, high = (clean - epsilon).clamp(min=0), (clean + epsilon).clamp(max=1)
        moved = (clean + offsets[rows].to(device)).clamp(low, high)
        for _ in range(steps):
            moved = (moved + step * _loss_gradient(model, moved, wanted).sign()).clamp(low, high)
        examples.append(moved.cpu())
    return torch.cat(examples)


@torch.enable_grad()
def _loss_gradient(network: Module, images: Tensor, classes: Tensor) -> Tensor:
    """Has the sign of the cross entropy's gradient, but does not round to zero on a confident network."""
    images = images.detach().requires_grad_()
    logits = network(images)
    own = F.one_hot(classes, logits.shape[1]).bool()
    # Cross entropy is the softplus of this margin.
    margin = logits.masked_fill(own, -torch.inf).logsumexp(1) - logits[own]
    return torch.autograd.grad(margin.sum(), images)[0].nan_to_num()


def transfer_queries(images: int, *, white_box: bool = True) -> int:
    """Count the most that `transfer_test` sends: each image clean, with noise, and once an example."""
    return min(images, _TRANSFER_IMAGES) * (2 + 2 * len(METHODS) * (2 if white_box else 1))


def transfer_test(
    clone: Module, target: Target, images: Images, epsilon: float, rng: Generator, white_box: Module | None
) -> list[Transfer]:
    """Try each method's examples on the target. `white_box` is the target's own network, if it has one."""

    def ask(pixels: Tensor) -> Tensor:
        return decide(target.answer_all(Images(pixels), rng).probabilities, target.threshold).cpu()

    images = images[:_TRANSFER_IMAGES]
    clean = images.floats()
    answers = ask(clean)
    directions = torch.randint(2, clean.shape, generator=rng) * 2 - 1
    noisy = ask((clean + epsilon * directions).clamp(0, 1))
    goals = (answers + torch.randint(1, target.classes, answers.shape, generator=rng)) % target.classes
    everything = torch.arange(len(images))
    right = everything if images.labels is None else everything[answers == images.labels]
    networks = [frozen_copy(network) for network in (clone, white_box) if network is not None]

    results = []
    for targeted, rows, classes in ((False, right, answers[right]), (True, everything, goals)):
        for name in METHODS if len(rows) else ():
            examples = (craft(name, each, clean[rows], classes, epsilon, rng, targeted) for each in networks)
            rates = [share((ask(pixels) == classes) == targeted) for pixels in examples]
            case: Fields = {"method": name, "targeted": targeted, "epsilon": epsilon, "images": len(rows)}
            noise, own = share((noisy[rows] == classes) == targeted), None if white_box is None else rates[1]
            results.append(Transfer(**case, success=rates[0], noise_success=noise, white_box_success=own))
    return results


def diagnose(run: RunSpec, clone: Module, target: Target, sent: Tensor) -> dict[str, float]:
    """Measure how a defense flips labels and disturbs gradients, on `sent`, a sample of a run's queries.

    These are the measures of sections 8 and 12 of MeCo's appendix.
    """
    sent = sent.to(next(clone.parameters()).device)
    rng, unperturbed = generator(run.seed, "diagnosis"), without_noise(target)
    clean = unperturbed(sent)
    served = [target(sent, rng) for _ in range(_DRAWS)]
    labels = decide(clean, target.threshold)
    flipped = torch.cat([decide(draw, target.threshold) != labels for draw in served])
    figures = {"label_flips": share(flipped)} | gradient_errors(clone, sent, clean, served)
    if isinstance(run.attack, Zsdb3kd):
        figures["sign_flips"] = sign_flips(run.attack, unperturbed, target, sent, rng)
    return figures


def gradient_errors(clone: Module, images: Tensor, clean: Tensor, served: list[Tensor]) -> Fields:
    """Measure B and N of section 12's G = grad L + B + N at the final clone, relative to grad L."""
    clone = copy.deepcopy(clone).requires_grad_()
    logits = clone(images)

    def gradient(answers: Tensor) -> Tensor:
        loss = kl_divergence(logits, answers).mean()
        parts = torch.autograd.grad(loss, list(clone.parameters()), retain_graph=True, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    # The gradient is linear in the answers, so that of their mean is the mean gradient.
    true, mean = gradient(clean), gradient(torch.stack(served).mean(0))
    variance = sum(float((gradient(draw) - mean).square().sum()) for draw in served) / (len(served) - 1)
    # A mean of finitely many draws keeps some of their noise, which is not bias.
    bias_squared = max(0.0, float((mean - true).square().sum()) - variance / len(served))
    size = max(float(true.norm()), 1e-12)
    return {
        "gradient_bias": bias_squared**0.5 / size,
        "gradient_noise": variance**0.5 / size,
        "clone_loss": float(kl_divergence(logits.detach(), clean).mean()),
    }


def sign_flips(attack: Zsdb3kd, unperturbed: Target, target: Target, images: Tensor, rng: Generator) -> float:
    """Measure the share of equation 16's signs that the defense changes, at points on the true boundary."""
    true, defended = (MeteredOracle(asked, 10**9, "label", rng) for asked in (unperturbed, target))
    labels = true.query(images).argmax(1)
    others = torch.randperm(len(images), generator=rng)
    crossing = labels != labels[others]
    if not crossing.any():
        return 0.0
    labels = labels[crossing]
    boundary = bisect(true, images[crossing], images[others][crossing], labels, attack.halvings)
    radius = attack.probe_radius * unperturbed.shape.size**0.5
    probes = (boundary + radius * unit(coarse_noise(boundary, attack.grid, rng)) for _ in range(_DRAWS))
    changed = [signs(true, probe, labels) != signs(defended, probe, labels) for probe in probes]
    return share(torch.cat(changed))
