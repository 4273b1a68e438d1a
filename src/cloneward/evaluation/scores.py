"""How a clone, or a model as honest users get it, scores on the test images, clean and shifted."""

import copy
import statistics
import timeit
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from cloneward.data.images import Images, batch_size_for
from cloneward.decisions import balanced_accuracy, decide
from cloneward.defenses.hardened import Hardened
from cloneward.defenses.watermark import without_mark
from cloneward.devices import choose_device, one_thread
from cloneward.evaluation.doubts import POOL
from cloneward.evaluation.result import Rate, TargetResult, is_uneven
from cloneward.models.backbones import Embedder, HeadClone
from cloneward.progress import ProgressCallback, silent
from cloneward.randomness import generator
from cloneward.synthetic.unseen import UNSEEN_FAMILIES
from cloneward.targets.base import Answers, Target
from cloneward.targets.local import side_by_side
from cloneward.transforms.corruptions import CORRUPTIONS, UNSEEN_CORRUPTIONS

Fields = dict[str, Any]
"""Part of a result, by its names there."""
_EVALUATION_PIXELS = 2**27
_FEATURES = WeakKeyDictionary[Images, dict[Embedder, Tensor]]()


@dataclass(frozen=True, eq=False)
class EvalSet:
    """An evaluation set holds test images, of which every prefix is a fair sample, and the model's labels."""

    images: Images
    target_labels: Tensor
    threshold: float | None = None
    """The threshold at which those labels were decided, if the owner states one."""

    @property
    def classes(self) -> Tensor:
        """Each image's label or, on unlabelled data, the class that the model gives it."""
        return self.target_labels if self.images.labels is None else self.images.labels

    @property
    def balanced(self) -> bool:
        """Whether the classes are so uneven that the balanced scores are the ones to go by."""
        return is_uneven(self.classes.bincount().tolist())

    def decisions(self, clone: nn.Module) -> tuple[Tensor, float | None]:
        """The class that a clone gives each image, or -1 if it diverged, and any threshold that decided.

        A clone can rank the images as the model does and never cross the model's threshold, since its scores
        are on another scale. A thief would move the threshold. So a detector's clone gets that of three at
        which it agrees best with the model: the model's own, a half, and the one that flags as many images.
        """
        logits = logits_of(clone, self.images)
        is_detector = logits.shape[1] == 2 and (self.threshold is not None or self.balanced)
        if not (is_detector and logits.isfinite().all()):
            return logits.argmax(1).where(logits.isfinite().all(1), -1), None
        scores = logits.double().softmax(1)
        as_many = scores[:, 1].topk(min(int(self.target_labels.sum()) + 1, len(scores))).values[-2:].mean()
        tried = (self.threshold or 0.5, 0.5, float(as_many.clamp(1e-300, 1 - 1e-16)))
        threshold = max(tried, key=lambda each: balanced_accuracy(decide(scores, each), self.target_labels))
        return decide(scores, threshold), threshold

    def agreement(self, predicted: Tensor, labels: Tensor) -> float:
        """The plain or the balanced share of equal classes, whichever is the one to go by."""
        return balanced_accuracy(predicted, labels) if self.balanced else share(predicted == labels)

    def scores(self, predicted: Tensor) -> Fields:
        labels = self.images.labels
        return {
            "accuracy": None if labels is None else share(predicted == labels),
            "fidelity": share(predicted == self.target_labels),
            "balanced_accuracy": None if labels is None else balanced_accuracy(predicted, labels),
            "balanced_fidelity": balanced_accuracy(predicted, self.target_labels),
        }


def share(hits: Tensor) -> float:
    """Return the share of values that are true."""
    return int(hits.sum()) / len(hits)


def by_class(predicted: Tensor, labels: Tensor | None, classes: int) -> list[float | None]:
    """Return each class's recall, or None for a class that has no image."""
    if labels is None:
        return []
    hits = labels[predicted == labels].bincount(minlength=classes).tolist()
    sizes = labels.bincount(minlength=classes).tolist()
    return [hit / size if size else None for hit, size in zip(hits, sizes, strict=True)]


def calibration_of(probabilities: Tensor, labels: Tensor | None, bins: int = 15) -> Fields:
    """Measure the mean confidence and, with labels, the calibration error (Guo et al., 2017) and log loss."""
    confidence, predicted = probabilities.double().max(1)
    figures = {"confidence": float(confidence.mean())}
    if labels is not None:
        binned = (confidence * bins).long().clamp_max(bins - 1)
        gaps = binned.bincount(confidence - (predicted == labels).double())
        figures["calibration_error"] = float(gaps.abs().sum() / len(labels))
        figures["log_loss"] = float(-probabilities.gather(1, labels[:, None]).clamp_min(1e-12).log().mean())
    return figures


def frozen_copy(network: nn.Module) -> nn.Module:
    """Copy a network to score it, so that test images cannot touch its weights or statistics."""
    copied = copy.deepcopy(network).requires_grad_(False)
    for module in copied.modules():
        module.training = False  # a module from torch.export refuses eval()
    return copied


@torch.no_grad()
def logits_of(clone: nn.Module, images: Images) -> Tensor:
    """Return a clone's logits. Every head is scored on the same features, which no attack is given."""
    device = next(clone.parameters()).device
    if not isinstance(clone, HeadClone):
        return torch.cat([clone(batch).cpu() for batch in images.batches(device)])
    features = _FEATURES.setdefault(images, {})
    if clone.embedder not in features:
        features[clone.embedder] = clone.embedder.all(images, device)
    return torch.cat([clone.classify(rows).cpu() for rows in features[clone.embedder].split(256)])


def evaluation_images(test: Images, limit: int | None = None, progress: ProgressCallback = silent) -> Images:
    """Sample the test split, alike for every seed, so that repeats differ in the attack alone.

    Each class keeps its share, except that a rare one gets at least a twentieth of an even share.
    """
    count = limit or max(1000, min(10_000, _EVALUATION_PIXELS // test.shape.size))
    rng = generator("evaluation")
    if test.labels is None or count >= len(test):
        return test.sample(count, rng).loaded(progress)
    # Row numbers stand in for the pixels, which need not be copied to be shuffled.
    rows = Images(torch.arange(len(test)), test.labels).sample(len(test), rng).pixels
    labels, classes = test.labels[rows], test.labels.unique()
    reserved = torch.zeros(len(test), dtype=torch.bool)
    for label in classes if count >= len(classes) else ():
        reserved[(labels == label).nonzero()[: max(1, count // (20 * len(classes))), 0]] = True
    if not reserved[count:].any():
        return test[rows[:count]].loaded(progress)
    return test[torch.cat([rows[reserved], rows[~reserved]])[:count]].sample(count, rng).loaded(progress)


def foreign_passed(target: Hardened, pool: Images | None = None) -> dict[str, Rate]:
    """Measure how many foreign images pass a target's gate, by their source."""
    size = min(batch_size_for(target.shape), 128)
    starts = range(0, 104 if target.shape.is_photo else 256, size)
    sources = {POOL: pool.batches()} if pool else {}
    learnt = target.decoy.learnt_kinds if target.decoy else None
    for place, (name, family) in enumerate(UNSEEN_FAMILIES.items()):
        rng = generator("foreign", name)
        label = f"{name} (learnt)" if learnt is not None and learnt[place] else name
        sources[label] = map(family, [size] * len(starts), repeat(target.shape), repeat(rng))
    flags = ((name, _answer_batches(target, batches, "foreign").flagged) for name, batches in sources.items())
    return {name: Rate.of(int((~each).sum()), len(each)) for name, each in flags if each is not None}


def _answer_batches(target: Target, batches: Iterable[Tensor], purpose: str) -> Answers:
    """Each batch has noise of its own, so their order does not matter."""

    def answer(own: Target, numbered: tuple[int, Tensor]) -> tuple[Tensor, Tensor | None]:
        answers = own.answer(numbered[1], generator(purpose, numbered[0]))
        return answers.probabilities, answers.flagged

    rows, flags = zip(*side_by_side(target, answer, enumerate(batches)), strict=True)
    return Answers(torch.cat(rows), None if flags[0] is None else torch.cat(flags))


def _served_labels(target: Target, answers: Answers) -> Tensor:
    """Return the top classes, with -1 for an abstention, which is never the right answer."""
    labels = decide(answers.probabilities, target.threshold)
    if isinstance(target, Hardened) and target.guard.abstains and answers.flagged is not None:
        return labels.where(~answers.flagged, -1)
    return labels


def answer_test_images(
    target: Target, images: Images, device: torch.device, progress: ProgressCallback
) -> Tensor:
    """Answer the test images, each batch on one thread, so that the number of cores changes no bit."""

    def answer(own: Target, batch: Tensor) -> Tensor:
        with one_thread():
            return own.answer(batch).probabilities.cpu()

    parts = []
    for part in side_by_side(target, answer, images.batches(device)):
        parts.append(part)
        progress("Scoring your model", sum(map(len, parts)) / len(images))
    return torch.cat(parts)


def measure_target(
    label: str,
    target: Target,
    eval_set: EvalSet,
    undefended: Tensor,
    thorough: bool,
    device: str,
    report: Callable[[float], None] = lambda done: None,
    pool: Images | None = None,
) -> TargetResult:
    """Measure what honest users get from a target. Weighing a defense needs `thorough`.

    `undefended` is the model's answers without a defense. `pool` is images that no gate was fitted on.
    """
    target = target.for_thread().on(choose_device(device))
    answers, fields = Answers(undefended), Fields()
    if isinstance(target, Hardened):
        answers = target.answer_all(eval_set.images, generator("clean"))
        fields = _of_the_defense(target, eval_set, answers, pool)
    predicted, labels = _served_labels(target, answers), eval_set.images.labels
    sample, shifted, balanced = eval_set.images[: shift_sample(eval_set.images, thorough)], {}, {}
    if sample.labels is not None and not target.remote:
        for name, shift in CORRUPTIONS.items():
            # Every target gets the same shifted images, so differences between them are paired.
            batches = map(shift, sample.batches(), repeat(generator("shift", name)))
            served = _served_labels(target, _answer_batches(target, batches, f"shifted {name}"))
            shifted[name] = share(served == sample.labels)
            balanced[name] = balanced_accuracy(served, sample.labels)
            report(len(shifted) / len(CORRUPTIONS))
    return TargetResult(
        defense=label,
        **eval_set.scores(predicted),
        l1=_mean_l1(answers.probabilities, undefended),
        **calibration_of(answers.probabilities, labels),
        class_accuracy=by_class(predicted, labels, target.classes),
        shifted_accuracy=shifted,
        shifted_balanced_accuracy=balanced,
        unseen_shifts=[name for name in shifted if name in UNSEEN_CORRUPTIONS],
        **fields,
    )


def _of_the_defense(target: Hardened, eval_set: EvalSet, answers: Answers, pool: Images | None) -> Fields:
    fields: Fields = {
        "exportable": target.defense.exportable,
        "settings": target.defense.model_dump(mode="json"),
        "watermark": target.watermark.model_dump() if target.watermark else {},
        "gate": target.decoy.describe() if target.decoy else "",
        "strength": float(target.guard.strength),
    }
    if target.defense.name == "meco":
        quiet = without_noise(target).answer_all(eval_set.images, generator("clean"))
        noisy = target.changed(guard=without_mark(target.guard))
        served = noisy.answer_all(eval_set.images, generator("clean")) if target.watermark else answers
        fields["perturbation_l1"] = _mean_l1(served.probabilities, quiet.probabilities)
    if answers.flagged is not None:
        counts = eval_set.classes[answers.flagged].bincount(minlength=target.classes).tolist()
        sizes = eval_set.classes.bincount(minlength=target.classes).tolist()
        fields["rejected"] = Rate.of(sum(counts), sum(sizes))
        fields["class_rejected"] = list(map(Rate.of, counts, sizes))
        fields["foreign_passed"] = foreign_passed(target, pool)
    return fields


def without_noise(target: Target) -> Target:
    """Return the T(x) of MeCo's paper: the undefended model, or MeCo's network without its noise."""
    if not isinstance(target, Hardened):
        return target
    if target.defense.name != "meco":
        return target.original
    quiet = copy.deepcopy(without_mark(target.guard))
    quiet.strength.zero_()
    return Hardened(target.original, target.defense, quiet)


def _mean_l1(answers: Tensor, others: Tensor) -> float:
    return float((answers - others).abs().sum(1).mean())


def shift_sample(images: Images, thorough: bool) -> int:
    """Count the images to try under each shift. With no defense to weigh, the report does not use them."""
    usual = 4000 if thorough else 1000  # and fewer of large ones
    fewest = 200 if not images.shape.is_photo else 100 if thorough else 32
    return min(len(images), usual, max(fewest, usual * 3 * 32 * 32 // images.shape.size))


def latency(target: Target, images: Images, device: torch.device) -> Fields:
    """Time the answer to one batch, and return that as fields of a `TargetResult`."""
    batch, target = images.floats(slice(min(64, batch_size_for(images.shape)))), target.on(device)
    with one_thread():
        warming_up = timeit.timeit(partial(target, batch), number=1)
        seconds = timeit.repeat(partial(target, batch), number=1, repeat=max(3, min(25, int(1 / warming_up))))
    return {"latency_ms": 1000 * statistics.median(seconds), "latency_batch": len(batch)}
