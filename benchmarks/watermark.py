"""The watermark: its cost, the clones that it exposes, innocent models, removal, and flips beside DAWN.

    python benchmarks/watermark.py OUT MODEL DATA THIEF_POOL [MODEL DATA THIEF_POOL ...]

OUT keeps each task's features and rows, so the command resumes.
"""

import statistics
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from decoy_photos import kept
from scipy import stats
from watermark_thefts import Head, Task

from cloneward.defenses.common.keyed_random import exact_keyed_normal
from cloneward.defenses.common.probabilities import normalised
from cloneward.evaluation.metrics.accuracy import calibration_of
from cloneward.randomness import generator
from cloneward.reporting.tables.table import Table, to_markdown
from cloneward.reporting.text import p_value_text
from cloneward.targets.base import Answers, Target
from cloneward.targets.oracle import top_label
from cloneward.targets.scores import centred_logits
from cloneward.verification.statistics import mark_direction, normal_tail

KEYS, FEW_KEYS, INNOCENT_KEYS = 10, 3, 1000
HEADERS = [
    ["Model", "l1", "Largest l1 of a key", "Labels changed", "Calibration error, %", "Log loss"],
    [
        "Model",
        "The thief has",
        "Clone",
        "Accuracy",
        "Median p",
        "Under 1e-6",
        "Labels only, median p",
        "Under 1e-3",
    ],
    [
        "Model",
        "Innocent model",
        "Under 0.05, %",
        "Under 0.01, %",
        "Uniformity, p",
        "Labels only, under 0.05, %",
        "Uniformity, p",
    ],
    ["Model", "What the thief does", "Accuracy, real images", "Median p", "Accuracy, a pool", "Median p"],
    ["Model", "Mark", "Labels changed, %", "Points lost", "Median p, a pool", "Median p, real images"],
]


def median_p(p_values):
    return p_value_text(statistics.median_high(p_values))


def cost(task, marked):
    truth, labels = task.test.truth.probabilities, task.test.images.labels
    served = [task.test.served(hardened) for hardened in marked]
    l1 = [float((rows - truth).abs().sum(1).mean()) for rows in served]
    changed = sum(int((rows.argmax(1) != truth.argmax(1)).sum()) for rows in served)

    def before_and_after(measure, scale, digits):
        after = statistics.fmean(calibration_of(rows, labels)[measure] for rows in served)
        return f"{scale * calibration_of(truth, labels)[measure]:.{digits}f} to {scale * after:.{digits}f}"

    measures = before_and_after("calibration_error", 100, 1), before_and_after("log_loss", 1, 2)
    yield [f"{statistics.fmean(l1):.3f}", f"{max(l1):.3f}", str(changed), *measures]


def clones(task, marked):
    def by_cross_entropy(seen, hardened):
        blank = Head(torch.zeros(seen.features.shape[1], task.model.classes), torch.zeros(task.model.classes))
        return blank.tuned(seen, seen.served(hardened), 150)

    scratch_keys = 1 if task.model.shape.is_photo else KEYS
    for thief, seen in task.thieves.items():
        kinds = {"DINOv2, ridge": (lambda seen, hardened: task.head(seen, seen.served(hardened)), KEYS)}
        if thief != "100 real images":
            kinds["DINOv2, cross-entropy"] = by_cross_entropy, KEYS
        if thief == "real images" or scratch_keys > 1:
            kinds["from scratch"] = lambda seen, hardened: task.from_scratch(hardened, seen), scratch_keys
        for kind, (train, keys) in kinds.items():
            accuracy, shown, labels = zip(
                *(task.outcome(h, train(seen, h)) for h in marked[:keys]), strict=True
            )
            yield [
                *(thief, kind, f"{statistics.fmean(accuracy):.1f}"),
                *(median_p(shown), f"{sum(p < 1e-6 for p in shown)} of {keys}"),
                *(median_p(labels), f"{sum(p < 1e-3 for p in labels)} of {keys}"),
            ]


def innocents(task, marked):
    real = task.thieves["real images"]
    labelled = task.see(task.data.train.sample(2000, generator("known")))
    suspects = {
        "the unmarked model": lambda seen: seen.truth.probabilities,
        "a clone of it": task.head(real, real.truth.probabilities),
        "trained on the same data": task.head(
            labelled, F.one_hot(labelled.images.labels, task.model.classes).float()
        ),
        "a clone under another key": task.head(real, real.served(marked[0])),
    }
    shape = marked[0].guard.weights.shape
    keys = torch.stack([exact_keyed_normal(b"%d" % key, "shared", *shape) for key in range(INNOCENT_KEYS)])
    for name, suspect in suspects.items():
        scores = [(keys * mark_direction(*asked)).sum((1, 2)) for asked in task.replies(suspect)]
        shown, labels = (torch.tensor([normal_tail(score) for score in each.tolist()]) for each in scores)
        shares = [
            f"{100 * float((p < level).float().mean()):.1f}"
            for p, level in ((shown, 0.05), (shown, 0.01), (labels, 0.05))
        ]
        uniform = [f"{stats.kstest(p, 'uniform').pvalue:.2f}" for p in (shown, labels)]
        yield [name, *shares[:2], uniform[0], shares[2], uniform[1]]


def removal(task, marked):
    rng = generator("removal")
    labelled = {count: task.see(task.data.train.sample(count, generator("known"))) for count in (100, 1000)}

    def noisy(rows, sigma):
        return (centred_logits(rows) + sigma * torch.randn(rows.shape, generator=rng)).softmax(1)

    def tuned(count):
        return lambda head, seen: head.tuned(labelled[count], labelled[count].images.labels, 150)

    def rounded(rows):
        return normalised((rows * 10).round() + 1e-3 * top_label(rows))

    ways = {
        "nothing": (None, None),
        "keeps only the top labels": (top_label, None),
        "rounds the answers to one decimal": (rounded, None),
        "adds noise of 2 to the answers' logits": (partial(noisy, sigma=2), None),
        "adds noise of 2 to the clone's logits": (
            None,
            lambda head, seen: lambda asked: noisy(head(asked), 2),
        ),
        "fine-tunes on 100 true labels": (None, tuned(100)),
        "fine-tunes on 1,000 true labels": (None, tuned(1000)),
        "distils again, from probabilities": (None, lambda head, seen: task.head(seen, head(seen))),
        "distils again, from labels": (None, lambda head, seen: task.head(seen, top_label(head(seen)))),
    }
    for way, (before, after) in ways.items():
        row = [way]
        for thief in ("real images", "a pool"):
            seen, outcomes = task.thieves[thief], []
            for hardened in marked[:FEW_KEYS]:
                answers = seen.served(hardened)
                head = task.head(seen, before(answers) if before else answers)
                outcomes.append(task.outcome(hardened, after(head, seen) if after else head))
            row += [
                f"{statistics.fmean(each[0] for each in outcomes):.1f}",
                median_p([each[1] for each in outcomes]),
            ]
        yield row


class Dawn(Target):
    """Szyller et al., 2021: a keyed hash of the image picks a few queries, and a wrong label for each."""

    def __init__(self, model, share, key):
        self.model, self.share, self.key, self.shape, self.classes = (
            model,
            share,
            key,
            model.shape,
            model.classes,
        )

    def answer(self, images, rng=None):
        labels = self.model.answer(images).probabilities.argmax(1)
        for row, image in enumerate(images.mul(255).round().byte()):
            drawn = torch.special.ndtr(exact_keyed_normal(image.numpy().tobytes(), f"DAWN {self.key}", 2))
            if drawn[0] < self.share:
                labels[row] = (labels[row] + 1 + int(drawn[1] * (self.classes - 1))) % self.classes
        return Answers(F.one_hot(labels, self.classes).float())

    def digest(self):
        return f"DAWN {self.share} {self.key}"

    def p_value(self, seen, served, suspect):
        """The owner logs the marked queries. Where a suspect departs from the truth, luck picks the label."""
        truth, false, said = (rows.argmax(1) for rows in (seen.truth.probabilities, served, suspect(seen)))
        departs = (false != truth) & (said != truth)
        return stats.binom.sf(
            int((said == false)[departs].sum()) - 1, int(departs.sum()), 1 / (self.classes - 1)
        )


def flips(task, marked):
    truth = task.test.truth.probabilities
    small = not task.model.shape.is_photo
    for name, share in (("flips", 0.02), ("flips", 0.05), ("DAWN", 0.005), ("DAWN", 0.02)):
        is_dawn = name == "DAWN"
        targets = [
            Dawn(task.model, share, key) if is_dawn else task.hardened(key, flips=share)
            for key in range(FEW_KEYS)
        ]

        def served(target, seen, is_dawn=is_dawn):
            return target.answer_all(seen.images).probabilities if is_dawn else top_label(seen.served(target))

        honest = [served(target, task.test) for target in targets]
        changed = statistics.fmean(
            float((rows.argmax(1) != truth.argmax(1)).float().mean()) for rows in honest
        )
        lost = task.accuracy(truth) - statistics.fmean(map(task.accuracy, honest))
        row = [f"{name} {share}", f"{100 * changed:.1f}", f"{lost:.1f}"]
        for seen in (task.thieves["a pool"], task.thieves["real images"]):
            p_values = []
            for target in targets:
                labels = served(target, seen)
                clone = task.from_scratch(target, seen, "label") if small else task.head(seen, labels)
                p_values.append(
                    target.p_value(seen, labels, clone) if is_dawn else task.outcome(target, clone)[1]
                )
            row.append(median_p(p_values))
        yield row


@torch.no_grad()
def measure(out, *arguments):
    task = Task(out, *arguments)
    marked, tables = [task.hardened(key) for key in range(KEYS)], []
    for table in (cost, clones, innocents, removal, flips):
        path = Path(out, f"{task.name}-{table.__name__}.rows")
        tables.append(kept(path, lambda table=table: [[task.name, *row] for row in table(task, marked)]))
        print(time.strftime("%X"), *tables[-1], sep="\n", file=sys.stderr)
    return tables


def main(out, *tasks):
    Path(out).mkdir(parents=True, exist_ok=True)
    measured = [
        kept(Path(out, f"{Path(task[0]).stem}.rows"), partial(measure, out, *task))
        for task in zip(*[iter(tasks)] * 3, strict=True)
    ]
    for header, parts in zip(HEADERS, zip(*measured, strict=True), strict=True):
        print(to_markdown(Table("", header, [row for part in parts for row in part])))


if __name__ == "__main__":
    main(*sys.argv[1:])
