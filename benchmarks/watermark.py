"""The watermark: its cost, the clones that it exposes, innocent models, and removal."""

from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, median_high

import torch
import torch.nn.functional as F
from scipy import stats
from tasks import run

import cloneward
from cloneward.attacks import ATTACKS, Attacker
from cloneward.attacks.head import regression_targets
from cloneward.attacks.photo import Collage
from cloneward.data.images import Images
from cloneward.data.load import open_data, open_images
from cloneward.defenses.base import WholeModel
from cloneward.defenses.common.keyed_random import exact_keyed_normal
from cloneward.defenses.common.probabilities import normalised
from cloneward.evaluation.scores import calibration_of
from cloneward.evaluation.wording import p_value_text
from cloneward.models.backbones import BackboneSpec, Embedder
from cloneward.models.ridge import fit_ridge
from cloneward.randomness import generator
from cloneward.targets.base import Answers
from cloneward.targets.oracle import MeteredOracle, centred_logits, top_label
from cloneward.verification.probes import Keyed, ProbeSources, choose_probes
from cloneward.verification.statistics import Replies, key_tests, mark_direction, normal_tail

QUERIES, KEYS, FEW_KEYS, INNOCENT_KEYS = 2000, 10, 3, 1000
BACKBONE = "hf:facebook/dinov2-small"


@dataclass(frozen=True)
class Seen:
    """Images, with the model's answers and the thief's features."""

    images: Images
    truth: Answers
    features: torch.Tensor

    def served(self, hardened):
        return hardened.guard(WholeModel(lambda _: self.truth), self.features, self.features[:, :0])[0]


@dataclass(frozen=True)
class Head:
    weights: torch.Tensor
    bias: torch.Tensor

    def __call__(self, seen):
        return (seen.features @ self.weights + self.bias).softmax(1)

    def tuned(self, seen, answers, steps):
        """By cross-entropy, from where it stands."""
        centre = seen.features.mean(0)
        parts = [part.clone().requires_grad_() for part in (self.weights, self.bias + centre @ self.weights)]
        optimiser, centred = torch.optim.Adam(parts, 0.03), seen.features - centre
        with torch.enable_grad():
            for _ in range(steps):
                optimiser.zero_grad()
                F.cross_entropy(centred @ parts[0] + parts[1], answers).backward()
                optimiser.step()
        return Head(parts[0].detach(), parts[1].detach() - centre @ parts[0].detach())


class Thefts:
    """A task's thieves and probes. Each image goes through each network once, for all keys."""

    def __init__(self, task):
        self.task = task
        self.marked = [self.mark(key) for key in range(KEYS)]
        keyed, resizing = Keyed.of(self.marked[0]), self.marked[0].resizing
        self.model, data = keyed.model, open_data(task.data, resizing)
        self.embedder = Embedder((BackboneSpec.choose(BACKBONE, self.model.shape, 140),))
        self.test = self.see(data.test.sample(QUERIES, generator("test")).loaded())
        real = data.train.sample(QUERIES, generator("known")).loaded()
        pool = open_images(task.thief_pool, resizing).sample(QUERIES, generator("pool")).loaded()
        owned = {"a pool": pool, "real images": real, "100 real images": real[:100]}
        self.thieves = {name: self.see(with_edits(images)) for name, images in owned.items()}
        self.labelled = {count: self.see(real[:count]) for count in (100, 1000, QUERIES)}
        # The thieves' real images are training images, which a real thief would not share with the owner.
        sources = ProbeSources.gather(replace(data, train=None), None)
        chosen = [choose_probes(keyed, sources, QUERIES, labels_only) for labels_only in (False, True)]
        self.probes = [(probes, self.see(probes.images)) for probes in chosen]

    def mark(self, key):
        options = {"defense": "watermark", "pool": None, "max_accuracy_drop": 10}
        return cloneward.load(self.task.hardened(f"mark-{key}", key=key, **options))

    def see(self, images):
        parts = [self.model.answer(batch) for batch in images.batches()]
        probabilities, features = (
            torch.cat([part.probabilities for part in parts]),
            [p.features for p in parts],
        )
        return Seen(
            images, Answers(probabilities, features=torch.cat(features)), self.embedder.all(images).float()
        )

    def head(self, seen, answers):
        """As the audit's thieves fit it: by ridge regression on the logits."""
        targets, centre = regression_targets(answers), seen.features.mean(0)
        weights, _ = fit_ridge(seen.features - centre, targets - targets.mean(0), self.embedder.widths)
        return Head(weights, targets.mean(0) - centre @ weights)

    @torch.enable_grad()
    def from_scratch(self, target, seen, mode="probabilities"):
        attack, oracle = ATTACKS.create("knockoff"), MeteredOracle(target, QUERIES, mode, generator("target"))
        attacker = Attacker(generator("scratch"), "compact", seen.images)
        *_, last = attack.run(attack.start(oracle, attacker), oracle, attacker)
        network = last.clone.eval().requires_grad_(False)
        return lambda asked: torch.cat([network(batch) for batch in asked.images.batches()]).softmax(1)

    def replies(self, suspect):
        """Its probabilities, and its labels alone."""
        (probes, seen), (for_labels, also_seen) = self.probes
        return [
            (probes, Replies.of(probes, suspect(seen))),
            (for_labels, Replies.of(for_labels, top_label(suspect(also_seen)))),
        ]

    def outcome(self, hardened, suspect):
        """The suspect's accuracy, and its two p-values."""
        tests = [key_tests(Keyed.of(hardened), *asked)[0] for asked in self.replies(suspect)]
        return self.accuracy(suspect(self.test)), *(test.p_value for test in tests)

    def accuracy(self, answers):
        return 100 * float((answers.argmax(1) == self.test.images.labels).float().mean())


def with_edits(images):
    """Follow the images with edited copies of them, up to the budget."""
    rng, parts = generator("edits"), [images.floats()]
    for rows in torch.arange(QUERIES - len(images)).split(8):
        parts += [Collage().edited(images, len(rows), rng)] if len(rows) else []
    return Images(torch.cat([part.mul(255).round().byte() for part in parts]))


def median_p(p_values):
    return p_value_text(median_high(p_values))


def cost(thefts):
    truth, labels = thefts.test.truth.probabilities, thefts.test.images.labels
    served = [thefts.test.served(hardened) for hardened in thefts.marked]
    l1 = [float((rows - truth).abs().sum(1).mean()) for rows in served]
    changed = sum(int((rows.argmax(1) != truth.argmax(1)).sum()) for rows in served)

    def change(measure, scale, digits):
        after = fmean(calibration_of(rows, labels)[measure] for rows in served)
        return f"{scale * calibration_of(truth, labels)[measure]:.{digits}f} to {scale * after:.{digits}f}"

    yield {
        "l1": f"{fmean(l1):.3f}",
        "Largest l1 of a key": f"{max(l1):.3f}",
        "Labels changed": str(changed),
        "Calibration error, %": change("calibration_error", 100, 1),
        "Log loss": change("log_loss", 1, 2),
    }


def clones(thefts):
    def by_ridge(hardened, seen):
        return thefts.head(seen, seen.served(hardened))

    def by_cross_entropy(hardened, seen):
        blank = Head(torch.zeros(seen.features.shape[1], hardened.classes), torch.zeros(hardened.classes))
        return blank.tuned(seen, seen.served(hardened), 150)

    for thief, seen in thefts.thieves.items():
        kinds = {"DINOv2, ridge": (by_ridge, KEYS)}
        if thief != "100 real images":
            kinds["DINOv2, cross-entropy"] = by_cross_entropy, KEYS
        if not thefts.model.shape.is_photo:
            kinds["from scratch"] = thefts.from_scratch, KEYS
        elif thief == "real images":
            kinds["from scratch"] = thefts.from_scratch, 1
        for kind, (train, keys) in kinds.items():
            outcomes = [thefts.outcome(hardened, train(hardened, seen)) for hardened in thefts.marked[:keys]]
            accuracy, shown, labels = zip(*outcomes, strict=True)
            yield {
                "The thief has": thief,
                "Clone": kind,
                "Accuracy": f"{fmean(accuracy):.1f}",
                "Median p": median_p(shown),
                "Under 1e-6": f"{sum(p < 1e-6 for p in shown)} of {keys}",
                "Labels only, median p": median_p(labels),
                "Under 1e-3": f"{sum(p < 1e-3 for p in labels)} of {keys}",
            }


def innocents(thefts):
    real, labelled = thefts.thieves["real images"], thefts.labelled[QUERIES]
    true_labels = F.one_hot(labelled.images.labels, thefts.model.classes).float()
    suspects = {
        "the unmarked model": lambda seen: seen.truth.probabilities,
        "a clone of it": thefts.head(real, real.truth.probabilities),
        "trained on the same data": thefts.head(labelled, true_labels),
        "a clone under another key": thefts.head(real, real.served(thefts.marked[0])),
    }
    shape = thefts.marked[0].guard.weights.shape
    keys = torch.stack([exact_keyed_normal(b"%d" % key, "shared", *shape) for key in range(INNOCENT_KEYS)])
    for name, suspect in suspects.items():
        scores = [(keys * mark_direction(*asked)).sum((1, 2)) for asked in thefts.replies(suspect)]
        shown, labels = ([normal_tail(score) for score in each.tolist()] for each in scores)
        yield {
            "Innocent model": name,
            "Under 0.05, %": f"{100 * fmean(p < 0.05 for p in shown):.1f}",
            "Under 0.01, %": f"{100 * fmean(p < 0.01 for p in shown):.1f}",
            "Uniformity, p": f"{stats.kstest(shown, 'uniform').pvalue:.2f}",
            "Labels only, under 0.05, %": f"{100 * fmean(p < 0.05 for p in labels):.1f}",
            "Labels only, uniformity": f"{stats.kstest(labels, 'uniform').pvalue:.2f}",
        }


def removal(thefts):
    rng, fit = generator("removal"), thefts.head

    def noisy(rows):
        return (centred_logits(rows) + 2 * torch.randn(rows.shape, generator=rng)).softmax(1)

    def rounded(rows):
        return normalised((rows * 10).round() + 1e-3 * top_label(rows))

    def noisy_clone(seen, answers):
        head = fit(seen, answers)
        return lambda asked: noisy(head(asked))

    def tuned(count, seen, answers):
        labelled = thefts.labelled[count]
        return fit(seen, answers).tuned(labelled, labelled.images.labels, 150)

    ways = {
        "nothing": fit,
        "keeps only the top labels": lambda seen, answers: fit(seen, top_label(answers)),
        "rounds the answers to one decimal": lambda seen, answers: fit(seen, rounded(answers)),
        "adds noise of 2 to the answers' logits": lambda seen, answers: fit(seen, noisy(answers)),
        "adds noise of 2 to the clone's logits": noisy_clone,
        "fine-tunes on 100 true labels": partial(tuned, 100),
        "fine-tunes on 1,000 true labels": partial(tuned, 1000),
        "distils again, from probabilities": lambda seen, answers: fit(seen, fit(seen, answers)(seen)),
        "distils again, from labels": lambda seen, answers: fit(seen, top_label(fit(seen, answers)(seen))),
    }
    for way, clone in ways.items():
        row = {"What the thief does": way}
        for thief in ("real images", "a pool"):
            seen, marked = thefts.thieves[thief], thefts.marked[:FEW_KEYS]
            outcomes = [thefts.outcome(hardened, clone(seen, seen.served(hardened))) for hardened in marked]
            accuracy, shown, _ = zip(*outcomes, strict=True)
            row |= {f"Accuracy, {thief}": f"{fmean(accuracy):.1f}", f"Median p, {thief}": median_p(shown)}
        yield row


def measure(task):
    thefts = Thefts(task)
    tables = (cost, clones, innocents, removal)
    return [[{"Model": task.name, **row} for row in table(thefts)] for table in tables]


def main(tasks):
    for parts in zip(*(task.kept("watermark", partial(measure, task)) for task in tasks), strict=True):
        yield list(parts[0][0]), [list(row.values()) for part in parts for row in part]


if __name__ == "__main__":
    run(__doc__, ["trashnet", "grocery", "mnist"], main)
