"""Tie-breaks on the panel's photo models: their cost, the clones that they expose, innocents, and removal.

    python benchmarks/ties.py OUT [--only NAME ...]

OUT keeps each model's answers and the thief's features, so that every image goes through each network once.
"""

import argparse
import tempfile
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median_high

import numpy as np
import panel
import torch
import torch.nn.functional as F
from scipy import stats

import cloneward
from cloneward.attacks.head import regression_targets
from cloneward.data.load import open_data, open_images
from cloneward.decisions import balanced_accuracy, class_weights, decide
from cloneward.defenses.base import Owner, WholeModel
from cloneward.defenses.hardened import Hardened
from cloneward.defenses.watermark import Watermark
from cloneward.evaluation.wording import p_value_text
from cloneward.hardening.ties import solve_ties
from cloneward.models.backbones import BackboneSpec, Embedder
from cloneward.models.ridge import fit_ridge
from cloneward.randomness import generator
from cloneward.reporting.tables.table import Table, to_markdown
from cloneward.verification.probes import Keyed, ProbeSources, choose_probes
from cloneward.verification.record import is_strong
from cloneward.verification.statistics import Replies, key_tests
from cloneward.verification.ties import QUERIES, answers_needed, examine_ties
from cloneward_runtime.outputs import Outputs
from cloneward_runtime.state import State
from cloneward_runtime.ties import Evidence, image_of, read_evidence, tilted, winner

KEYS, INNOCENT_KEYS = 10, 200
LIMIT, GATE_DROP = 0.5, 0.2
"""The default limit, and the points that a gate is taken to have lost on the validation images."""
LAST_LAYER = 768
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "resize": 224, "crop": 224}
WITH_FLIPS = ("grocery", "trashnet")


@dataclass(frozen=True)
class Seen:
    """Some images' true labels, the model's answers and the thief's features."""

    labels: torch.Tensor
    answers: torch.Tensor
    features: torch.Tensor

    def __getitem__(self, rows):
        return Seen(self.labels[rows], self.answers[rows], self.features[rows])

    def __len__(self):
        return len(self.labels)


class Field:
    """A model of the panel. Its customers' and its test images can be stolen, since it never saw them."""

    def __init__(self, member, out):
        self.member, self.threshold = member, member.flags.get("threshold")
        data, customers = open_data(member.data, panel.PHOTO), open_images(member.customers, panel.PHOTO)
        self.images, self.out = (customers, data.test), out
        parts = [self.see("customers", customers), self.see("test", data.test)]
        self.unseen = Seen(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))
        self.test, self.order = slice(len(customers), None), shuffled(len(self.unseen))
        train = self.see("train", data.train)
        self.fresh, self.scored = (train[half] for half in shuffled(len(train)).chunk(2))
        self.classes, self.decided = train.answers.shape[1], decide(self.unseen.answers, self.threshold)
        self.ties = self.solve(self.unseen.answers, self.threshold, "first")
        self._pixels = {}

    def model(self):
        return cloneward.load(self.member.model, **IMAGENET, **self.member.flags)

    def see(self, part, images):
        if not (file := self.out / f"{self.member.name}-{part}.npz").exists():
            logits, dino = self.model().answer_all(images).probabilities.log(), embedder()
            np.savez(file, logits=logits, dino=dino.all(images), widths=dino.widths)
        stored = np.load(file)
        logits, self.widths = torch.from_numpy(stored["logits"]), stored["widths"].tolist()
        logits = F.pad(logits, (int(logits.shape[1] == 1), 0))
        return Seen(images.labels, logits.softmax(1), torch.from_numpy(stored["dino"]).float())

    def solve(self, answers, threshold, release):
        outputs = Outputs.of(answers[self.test].numpy())
        return replace(solve_ties(outputs, self.images[1], threshold, b"", LIMIT, GATE_DROP), release=release)

    def ranked(self, seen):
        return torch.from_numpy(tilted(seen.answers.numpy(), self.threshold)).log().topk(2)

    def pixels(self, row):
        if row not in self._pixels:
            part = int(row >= self.test.start)
            at = row - part * self.test.start
            self._pixels[row] = self.images[part][at : at + 1].floats().mul(255).round().byte().numpy()
        return self._pixels[row]

    def serve(self, *traffic):
        """Send each (tie-breaks, answers, {client: rows}) through a state. Return it, and each tie's row."""
        names, rows_of = [str(each) for each in range(self.classes)], {}
        with tempfile.TemporaryDirectory() as folder, closing(State(folder)) as state:
            for ties, answers, clients in traffic:
                evidence = Evidence(state, ties, names)
                for client, rows in clients.items():
                    for row in rows[ties.tied(answers[rows].numpy())].tolist():
                        outputs, rows_of[self.pixels(row).tobytes()] = Outputs.of(answers[[row]].numpy()), row
                        with state.transaction():
                            evidence.break_ties(client, self.pixels(row), outputs, np.ones(1, bool))
            kept = read_evidence(state, self.ties.key)
            ties = [tie for source in kept.sources for tie in source]
            return kept, {tie: rows_of[image_of(state, tie).tobytes()] for tie in ties}

    def labels(self, rows_of):
        """The label that each image is served under each key, as images x keys."""
        labels = self.decided[:, None].repeat(1, KEYS)
        for tie, row in rows_of.items():
            labels[row] = torch.tensor(
                [int(winner(key, tie.identity, (tie.first, tie.second))) for key in keys(KEYS)]
            )
        return labels

    def ridge(self, seen, labels):
        """The audit's thief, on every layer. It fits a head for each column of labels."""
        targets = torch.cat(
            [regression_targets(F.one_hot(each, self.classes).float()) for each in labels.T], 1
        )
        centre, bias = seen.features.mean(0), targets.mean(0)
        weights, _ = fit_ridge(seen.features - centre, targets - bias, self.widths)
        return lambda asked: ((asked.features - centre) @ weights + bias).unflatten(1, (-1, self.classes))

    def logistic(self, seen, labels, decay=1.0, start=None):
        """Logistic regression on the last layer, with scikit-learn's default penalty times `decay`."""
        spread, centre = torch.std_mean(self.fresh.features[:, -LAST_LAYER:], 0)
        weights = (
            torch.zeros(LAST_LAYER + 1, labels.shape[1] * self.classes) if start is None else start.clone()
        )

        def inputs(asked):
            return F.pad((asked.features[:, -LAST_LAYER:] - centre) / spread, (0, 1), value=3.0)

        def loss():
            errors = ((rows @ weights).unflatten(1, (-1, self.classes))).log_softmax(2)
            weights.grad = rows.T @ (errors.exp() - targets).flatten(1) + decay * weights
            return decay * weights.square().sum() / 2 - (errors * targets).sum()

        rows, targets = inputs(seen), F.one_hot(labels, self.classes)
        if start is None:
            torch.optim.LBFGS([weights], max_iter=50, history_size=5, line_search_fn="strong_wolfe").step(
                loss
            )
        else:  # fine-tuning, which stops long before the start is forgotten
            optimiser = torch.optim.Adam([weights], 1e-3)
            for _ in range(30):
                optimiser.step(loss)

        def head(asked):
            return (inputs(asked) @ weights).unflatten(1, (-1, self.classes))

        head.weights = weights
        return head

    def tests(self, kept, rows_of, said):
        """Verify under each key, of a suspect that shows only labels: `said` is images x keys."""
        return [
            examine_ties(kept, key, lambda tie, labels=labels: {str(labels[rows_of[tie]]): 1})
            for key, labels in zip(keys(said.shape[1]), said.T.tolist(), strict=True)
        ]

    def score(self, head):
        said = head(self.scored).argmax(2).T
        return f"{100 * fmean(balanced_accuracy(each, self.scored.labels) for each in said):.1f}"


def embedder():
    return Embedder((BackboneSpec.choose("hf:facebook/dinov2-small", panel.PHOTO.shape, 140),))


def shuffled(count):
    return torch.randperm(count, generator=generator("ties"))


def keys(count):
    return [b"key %d" % number for number in range(count)]


def accounts(name, rows, count):
    return {f"{name} {number}": part for number, part in enumerate(rows.tensor_split(count))}


def outcome(p_values):
    return f"{p_value_text(median_high(p_values))} ({sum(map(is_strong, p_values))})"


def cost(field):
    """The loss is the mean over all keys: half of what serving each tie's other class would lose."""
    customers, decided = field.unseen[: field.test.start], field.decided[: field.test.start]
    rows, other = field.ties.tied(customers.answers.numpy()), decided.clone()
    other[rows] = field.ranked(customers[rows]).indices[:, 1]
    lost = 50 * ((decided == customers.labels).double() - (other == customers.labels).double())
    balanced = lost * class_weights(customers.labels) * len(lost)
    yield {
        "Ties, %": f"{100 * field.ties.share:.1f}",
        "Stated cost": f"{field.ties.drop:.2f}",
        "Stated answers": f"{answers_needed(field.ties):,}",
        "Customers' ties, %": f"{100 * len(rows) / len(customers):.1f}",
        "Their loss": f"{lost.mean():.2f} ± {lost.std() / len(lost) ** 0.5:.2f}",
        "Balanced": f"{balanced.mean():.2f} ± {balanced.std() / len(lost) ** 0.5:.2f}",
    }


def clones(field):
    answers, order = field.unseen.answers, field.order
    # The retrained model is another network altogether, and honest customers go on using it.
    retrained = field.logistic(field.fresh, field.fresh.labels[:, None], 10)(field.unseen)[:, 0].softmax(1)
    later = field.solve(retrained, None, "second"), retrained
    most = len(order) * 3 // 4
    thefts = [(count, 1, []) for count in (500, 1000) if count < most] + [
        (len(order), 1, []),
        (len(order), 10, []),
    ]
    thefts.append((most, 10, [(*later, accounts("honest", order[most:], 5))]))
    for count, spread, others in thefts:
        rows = order[:count]
        kept, rows_of = field.serve((field.ties, answers, accounts("thief", rows, spread)), *others)
        row = {"Answers": f"{count:,}", "Accounts": f"{spread}{', 5 honest, retrained' * bool(others)}"}
        row["Ties"] = str(sum(tie.client.startswith("thief") for tie in rows_of))
        for name, fit in (("Logistic", field.logistic), ("Ridge", field.ridge)):
            head = fit(field.unseen[rows], field.labels(rows_of)[rows])
            tests = field.tests(kept, rows_of, head(field.unseen).argmax(2))
            row[name] = outcome([test.p_value for test in tests])
        named = [name.split()[0] for test in tests for name in test.accounts]
        row |= {
            "Thieves named": f"{named.count('thief') / KEYS:.1f}",
            "Honest named": str(named.count("honest")),
        }
        yield row | {"Release named": str(sum(test.releases == ["first"] for test in tests))}


def innocents(field):
    kept, rows_of = field.serve((field.ties, field.unseen.answers, accounts("honest", field.order, 4)))
    suspects = {
        "the undefended model": field.decided,
        "a clone of it": field.logistic(field.unseen, field.decided[:, None])(field.unseen).argmax(2)[:, 0],
        "the true labels": field.unseen.labels,
    }
    tests = [
        test
        for said in suspects.values()
        for test in field.tests(kept, rows_of, said[:, None].expand(-1, INNOCENT_KEYS))
    ]
    yield {
        "Tests": str(len(tests)),
        **{
            f"Under {level}, %": f"{100 * fmean(test.p_value < level for test in tests):.1f}"
            for level in (0.05, 0.01)
        },
        "Accounts named, %": f"{100 * fmean(len(test.accounts) / 4 for test in tests):.2f}",
    }


def dawn(field):
    """Szyller et al., 2021: a few queries get a wrong label. Return the labels, and the test of a suspect."""
    rng, truth, classes = generator("DAWN"), field.decided[:, None], field.classes
    offsets = torch.randint(1, classes, (len(truth), KEYS), generator=rng)
    # The share is that which costs what the tie-breaks do.
    right, wrong = (
        (said == field.unseen.labels[:, None]).float().mean() for said in (truth, (truth + offsets) % classes)
    )
    share = field.ties.drop / 100 / float(right - wrong)
    marked = torch.rand(offsets.shape, generator=rng) < share
    labels = (truth + offsets * marked) % classes

    def p_values(head):
        said = head(field.unseen).argmax(2)
        # Of all the images, the key picks some, and then one of their wrong labels.
        departs = (said != truth).sum(0)
        hits = (marked & (said == labels)).sum(0)
        by_label = stats.binom.sf(hits - 1, (marked & (said != truth)).sum(0), 1 / (classes - 1))
        by_image = stats.binom.sf(hits - 1, departs, share / (classes - 1))
        return (by_label if classes > 2 else by_image).tolist()

    return labels, p_values


def flips(field):
    """The watermark's flips, which change as many labels. Return the labels, and the test of a suspect."""
    model, data = field.model(), open_data(field.member.data, panel.PHOTO)
    mark = Watermark(flips=field.ties.share / 2)
    marked = Hardened.fit(
        model,
        mark,
        Owner(
            data.train.sample(500, generator(0)),
            generator("flips"),
            b"",
            validation=data.test,
            validation_is_unseen=True,
        ),
    )
    keyed = Keyed.of(marked)
    truths = [marked.original.answer(batch) for images in field.images for batch in images.batches()]
    probes = choose_probes(keyed, ProbeSources.gather(replace(data, train=None), None), QUERIES, True)
    asked = Seen(None, None, embedder().all(probes.images).float())

    def labels(key):
        marked.guard.draw(key)
        replies = [
            marked.guard(WholeModel(lambda _, truth=truth: truth), truth.features, None)[0]
            for truth in truths
        ]
        return decide(torch.cat(replies), field.threshold)

    def p_values(head):
        for key, said in zip(keys(KEYS), head(asked).argmax(2).T, strict=True):
            marked.guard.draw(key)
            yield key_tests(keyed, probes, Replies.of(probes, F.one_hot(said, field.classes).float()))[
                0
            ].p_value

    return torch.stack([labels(key) for key in keys(KEYS)], 1), lambda head: list(p_values(head))


def removal(field):
    kept, rows_of = field.serve((field.ties, field.unseen.answers, {"thief": field.order}))
    stolen, fresh, fit = field.unseen, field.fresh, field.logistic
    gaps = -field.ranked(stolen).values.diff()[:, 0]
    sure = gaps > gaps.quantile(0.15)

    def tuned(labels, first):
        return fit(fresh[:500], fresh.labels[:500, None].expand(-1, KEYS), start=first.weights)

    ways = {
        "nothing": lambda labels, first: first,
        "decays weights 50 times as much": lambda labels, first: fit(stolen, labels, 50),
        "discards the least sure 15%": lambda labels, first: fit(stolen[sure], labels[sure]),
        "fine-tunes on 500 true labels": tuned,
        "distils again on fresh images": lambda labels, first: fit(fresh, first(fresh).argmax(2)),
    }

    def p_values(head):
        return [test.p_value for test in field.tests(kept, rows_of, head(stolen).argmax(2))]

    marks = {"Tie-breaks": (field.labels(rows_of), p_values), "DAWN": dawn(field)}
    if field.member.name in WITH_FLIPS:
        marks["flips"] = flips(field)
    firsts = {mark: fit(stolen, labels) for mark, (labels, _) in marks.items()}
    for way, remove in ways.items():
        row = {"What the thief does": way}
        for mark, (labels, test) in marks.items():
            head = remove(labels, firsts[mark])
            row.setdefault("Clone, %", field.score(head))
            row[mark] = outcome(test(head))
        yield row | {"flips": row.get("flips", "not run")}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", default=["grocery", "flowers", "trashnet", "rare"])
    args, tables = parser.parse_args(), {table: [] for table in (cost, clones, innocents, removal)}
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.only:
        field = Field(panel.member(name), args.out)
        for table, rows in tables.items():
            rows += [{"Model": name, **row} for row in table(field)]
    for rows in tables.values():
        print(to_markdown(Table("", list(rows[0]), [list(row.values()) for row in rows])))


if __name__ == "__main__":
    with torch.no_grad():
        main()
