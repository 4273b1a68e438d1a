"""What honest users get from a model, on clean and on shifted images, and what its gate lets through."""

import statistics
import timeit
from collections.abc import Callable, Iterable
from functools import partial
from itertools import repeat

import torch
from torch import Tensor

from cloneward.data.images import Images, batch_size_for
from cloneward.decisions import balanced_accuracy, decide
from cloneward.defenses.hardened import Hardened
from cloneward.defenses.watermark import without_mark
from cloneward.devices import choose_device, one_thread
from cloneward.evaluation.doubts import POOL
from cloneward.evaluation.metrics.accuracy import EvalSet, Fields, by_class, calibration_of, share
from cloneward.evaluation.metrics.gradients import without_noise
from cloneward.evaluation.result import Rate, TargetResult
from cloneward.progress import ProgressCallback
from cloneward.randomness import generator
from cloneward.synthetic.unseen import UNSEEN_FAMILIES
from cloneward.targets.base import Answers, Target
from cloneward.targets.local import side_by_side
from cloneward.transforms.corruptions import CORRUPTIONS, UNSEEN_CORRUPTIONS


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
    rates = {}
    for name, batches in sources.items():
        flagged = _answer_batches(target, batches, "foreign").flagged
        assert flagged is not None
        rates[name] = Rate.of(int((~flagged).sum()), len(flagged))
    return rates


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
    sample, shifted, balanced = eval_set.images[: _shift_sample(eval_set.images, thorough)], {}, {}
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


def _mean_l1(answers: Tensor, others: Tensor) -> float:
    return float((answers - others).abs().sum(1).mean())


def shifted_images(images: Images, thorough: bool) -> int:
    """Count the shifted images that `measure_target` asks about."""
    return 0 if images.labels is None else len(CORRUPTIONS) * _shift_sample(images, thorough)


def _shift_sample(images: Images, thorough: bool) -> int:
    """Fewer of large images. With no defense to weigh, the report does not use the scores."""
    usual = 4000 if thorough else 1000
    fewest = 200 if not images.shape.is_photo else 100 if thorough else 32
    return min(len(images), usual, max(fewest, usual * 3 * 32 * 32 // images.shape.size))


def latency(target: Target, images: Images, device: torch.device) -> Fields:
    """Time the answer to one batch, and return that as fields of a `TargetResult`."""
    batch, target = images.floats(slice(min(64, batch_size_for(images.shape)))), target.on(device)
    with one_thread():
        warming_up = timeit.timeit(partial(target, batch), number=1)
        seconds = timeit.repeat(partial(target, batch), number=1, repeat=max(3, min(25, int(1 / warming_up))))
    return {"latency_ms": 1000 * statistics.median(seconds), "latency_batch": len(batch)}
