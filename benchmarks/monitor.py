"""Which honest clients the monitor accuses, how soon it notices thieves, and what exposure is worth.

    python benchmarks/monitor.py OUT --pool PHOTOS --letters NOTMNIST [--only NAME ...] [--clients 200]

OUT is the folder of benchmarks/defaults.py, whose hardened files are used. What they answer is kept there.
The pool must be of other kinds than the one that they were hardened with.
"""

import argparse
import statistics
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import panel
import torch
import traffic
from traffic import FRAMES, WALKS, Sent

import cloneward
from cloneward.attacks.head import HeadTrainer
from cloneward.attacks.trainer import CloneTrainer
from cloneward.data.load import open_data, open_images
from cloneward.decisions import balanced_accuracy, decide
from cloneward.devices import CPU
from cloneward.models.backbones import DEFAULT_BACKBONES, BackboneSpec, Embedder
from cloneward.models.zoo import build_network
from cloneward.monitoring.hardened import monitor_of
from cloneward.randomness import generator
from cloneward.reporting.tables.table import Table, to_markdown
from cloneward_runtime.watch import Watch

LENGTH, ESTABLISHED, TRIALS, IN_TURN = 10_000, 100, 200, 32
SIZES, SCORED = (10, 30, 100, 300), 230


class Task:
    """One hardened model of the panel, with its recorded traffic."""

    def __init__(self, member, args):
        self.name, self.folder = member.name, args.out / member.name
        self.model = model = cloneward.load(self.folder / "hardened.safetensors")
        self.monitor, self.is_photo = monitor_of(model), model.shape.is_photo
        data = open_data(member.data, model.resizing)
        # The model of digits has seen its customers' images, and only the test set comes in runs.
        self.customers = open_images(member.customers, model.resizing) if self.is_photo else data.test
        pool = open_images(args.pool if self.is_photo else args.letters, model.resizing)
        recipes = traffic.recipes(model, self.customers, data.train, pool)
        self.sent = {kind: traffic.kept(self.folder / f"{kind}.npz", make) for kind, make in recipes.items()}

    def watched(self, sent, shared=None):
        self.monitor.observe(watch := Watch(self.monitor.gate), shared, *sent)
        return watch


def shuffled(sent, rng, run=1, chosen=slice(None)):
    """In runs of that length, of which the `chosen` images are sent."""
    return sent.take(rng.permutation(np.arange(len(sent.pixels)).reshape(-1, run))[:, chosen].ravel())


def rejecting(sent, also):
    return sent._replace(outputs=sent.outputs._replace(rejected=sent.outputs.rejected | also))


def honest_clients(task, rng):
    """For each kind of client, a function that gives one pass over its images."""
    sent, plain = task.sent, task.sent["plain"]
    count, classes = len(plain.pixels), plain.outputs.undefended.argmax(1)
    originals = plain.take(traffic.first(task.customers, len(sent["saved anew"].pixels)).numpy())
    twice = Sent.joined([originals, sent["saved anew"]])
    pairs = np.arange(len(twice.pixels)).reshape(2, -1).T

    def one_class(label):
        own = shuffled(plain.take(classes == label), rng)
        return rejecting(own, rng.random(len(own.pixels)) < 0.05)

    def bad_runs():
        return rejecting(
            shuffled(plain, rng), np.convolve(rng.random(count) < 0.0005, np.ones(10), "same") > 0
        )

    def dark_batch():
        return Sent.joined(
            [shuffled(plain, rng), rejecting(shuffled(sent["badly lit"], rng).take(slice(50)), True)]
        )

    video = sent["video"]

    def scenes():
        """The numbers of some scenes' frames, with a row for each scene."""
        return rng.permutation(np.arange(len(video.pixels)).reshape(-1, FRAMES))[:IN_TURN]

    kinds = {
        "sends the set in its own order": lambda: plain.take(np.roll(np.arange(count), rng.integers(count))),
        "sends ten frames of each scene": partial(shuffled, video, rng, FRAMES),
        "sends two frames of each scene": partial(shuffled, video, rng, FRAMES, slice(2)),
        f"sends ten frames of {IN_TURN} scenes in turn": lambda: video.take(scenes().T.ravel()),
        "sends them in pairs, in no order": lambda: shuffled(video.take(scenes().ravel()), rng, 2),
        "sends each image again, saved anew": lambda: twice.take(rng.permutation(pairs).ravel()),
        "sends one class, with 5% more rejected": partial(one_class, rng.choice(classes)),
        "has 0.5% more rejected, in runs of ten": bad_runs,
        "sends dark batches of 50, all rejected": dark_batch,
        "retries, during a rolling upgrade": lambda: plain.take(
            rng.permutation(count).repeat(rng.choice([1, 1, 2, 5], count))
        ),
    }
    tiles = {
        "cuts each photo into four tiles": partial(shuffled, sent["tiles"], rng, 9, [0, 2, 6, 8]),
        "cuts it into nine that overlap": partial(shuffled, sent["tiles"], rng, 9),
    }
    return kinds | tiles if task.is_photo else kinds


def lifetime(monitor, one_pass, upgrading):
    """Whether a client is accused, and once it is established, its rejected images and false answers."""
    monitors = [monitor, replace(monitor, gate="another file")] if upgrading else [monitor]
    watch, accused, verdicts = Watch(monitor.gate), False, []
    while watch.images < LENGTH:
        sent = one_pass().take(slice(LENGTH - watch.images))
        size = 25 if upgrading else LENGTH
        for turn, start in enumerate(range(0, len(sent.pixels), size)):
            serving, part = monitors[turn % len(monitors)], sent.take(slice(start, start + size))
            watch = Watch.from_bytes(watch.to_bytes(), serving.gate)
            verdicts.append([part.outputs.rejected, ~serving.observe(watch, None, *part)])
            accused |= watch.alarm is not None
        for each in filter(None, (watch, watch.other)):
            each.memory = b""  # so that the next pass stands for new images
    return accused, *np.concatenate(verdicts, 1)[:, ESTABLISHED:].mean(1)


def honest_table(tasks, clients, rng):
    found = {}
    for kind in honest_clients(max(tasks, key=lambda task: task.is_photo), rng):
        fitting = [task for task in tasks if kind in honest_clients(task, rng)]
        for number in range(clients):
            task = fitting[number % len(fitting)]
            outcome = lifetime(task.monitor, honest_clients(task, rng)[kind], "upgrade" in kind)
            found.setdefault(kind, {}).setdefault(task.name, []).append(outcome)
    rows = []
    for kind, by_model in found.items():
        accused, rejected, false = np.concatenate(list(by_model.values())).T
        worst = max(np.mean(each, 0)[2] for each in by_model.values())
        shares = (f"{1000 * share:.2f}" for share in (rejected.mean(), false.mean(), worst))
        rows.append([kind, f"{accused.sum():.0f} of {clients}", *shares])
    return [
        "An honest client who",
        "Accused",
        "Rejected in 1,000",
        "False in 1,000",
        "On the worst model",
    ], rows


def thieves(task, rng):
    """Each row's cell for this model."""
    sent, in_turn = task.sent, np.arange(traffic.QUERIES).reshape(-1, WALKS).T.ravel()

    def after(watch):
        return watch.alarm.after if watch.alarm else np.inf

    def spread(counts):
        return "{:.0f} ({:.0f})".format(*np.quantile(counts, [0.5, 0.95], method="higher"))

    def in_accounts(honest_between):
        shared, queries = Watch(task.monitor.gate), 0
        while not shared.alarm and queries < LENGTH:
            for kind in ["pool", *["plain"] * honest_between]:
                task.watched(sent[kind].take(rng.choice(len(sent[kind].pixels), 5, False)), shared)
            queries += 5
        return queries

    pools, drawn = (
        [task.watched(shuffled(sent[kind], rng).take(slice(100))) for _ in range(TRIALS)]
        for kind in ("pool", "no data")
    )
    probing = {f"runs {name}": sent[name] for name in ("jbda", "remix", "augment", "decoy-credit")}
    probing |= {
        "runs augment, and sends only what passes": sent["augment"].take(~sent["augment"].outputs.rejected),
        "walks to 20 boundaries at once": sent["walks"],
        "walks to them in turn": sent["walks"].take(in_turn),
    }
    return {
        "has no data": spread(list(map(after, drawn))),
        "has a pool": spread(list(map(after, pools))),
        **{
            name: f"{after(task.watched(each)):.0f}".replace("inf", "missed")
            for name, each in probing.items()
        },
        "spreads a pool over accounts of five": spread([in_accounts(0) for _ in range(20)]),
        "the same, among four times as many honest ones": spread([in_accounts(4) for _ in range(20)]),
        "True answers bought with a pool, mean": f"{statistics.mean(watch.bought for watch in pools):.2f}",
        "True answers bought by decoy-credit": str(task.watched(sent["decoy-credit"]).bought),
    }


def clone_scores(task, taught, scored):
    """How well clones of the first answers agree with the model, with each class counting alike."""
    answers, model = torch.from_numpy(task.sent["plain"].outputs.undefended), task.model
    images, unseen = task.customers[taught].floats(), task.customers[scored].floats()
    if task.is_photo:
        specs = tuple(
            BackboneSpec.choose(name, model.shape, side) for name, side in DEFAULT_BACKBONES.items()
        )
        head = HeadTrainer(embedder := Embedder(specs), model.classes, CPU, None)
        unseen = embedder(unseen)
    for size in SIZES:
        if task.is_photo:
            head.add(images[len(head) : size], answers[taught[len(head) : size]])
            head.train()
            logits = head.clone.classify(unseen)
        else:
            student = CloneTrainer(
                build_network("lenet5", model.shape, model.classes, rng := generator(size))
            )
            for step, rows in enumerate(torch.randint(size, (200, 32), generator=rng)):
                student.learn(images[rows], answers[taught[rows]], step / 200)
            logits = student.predict(unseen)
        yield balanced_accuracy(
            *(decide(rows, model.threshold) for rows in (logits.softmax(1), answers[scored]))
        )


def exposures(task, rng):
    order = traffic.first(task.customers, max(SIZES) + SCORED * (1 if task.is_photo else 10))
    taught, scored = order[: max(SIZES)], order[max(SIZES) :]
    if not (file := task.folder / "clones.npy").exists():
        np.save(file, list(clone_scores(task, taught, scored)))
    shown = (task.watched(task.sent["plain"].take(taught[:size].numpy())).exposure for size in SIZES)
    rows = zip(SIZES, shown, np.load(file), strict=True)
    return {f"{size} images": f"{100 * exposure:.0f} / {100 * clone:.0f}" for size, exposure, clone in rows}


def timings(task, rng):
    """Of one image at its full size, from a full record's bytes to its new bytes."""
    monitor, sent = task.monitor, shuffled(task.sent["plain"], rng)
    stored, seconds = task.watched(sent.take(slice(300))).to_bytes(), {False: [], True: []}
    scale = task.model.shape.height // sent.pixels.shape[2]
    for row in range(300, 500):
        for verdict in rng.permutation(2).astype(bool):
            pixels, outputs = rejecting(sent.take([row]), verdict)
            pixels, start = pixels.repeat(scale, 2).repeat(scale, 3), time.perf_counter()
            monitor.observe(watch := Watch.from_bytes(stored, monitor.gate), None, pixels, outputs)
            watch.to_bytes()
            seconds[verdict].append(time.perf_counter() - start)
    accepted, rejected = (f"{1e6 * statistics.median(each):.1f}" for each in seconds.values())
    return {"An accepted image": accepted, "A rejected image": rejected}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--pool", type=Path, required=True)
    parser.add_argument("--letters", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=panel.MAKERS, default=list(panel.MAKERS))
    parser.add_argument(
        "--clients", type=int, default=200, help="of each honest kind, shared among the models"
    )
    args, rng = parser.parse_args(), np.random.default_rng(0)
    tasks = [Task(panel.member(name), args) for name in args.only]
    print(to_markdown(Table("", *honest_table(tasks, args.clients, rng))), flush=True)
    for first, measure in (
        ("The thief", thieves),
        ("Exposure / clone", exposures),
        ("Microseconds", timings),
    ):
        cells = [measure(task, rng) for task in tasks]
        rows = [[name, *(each[name] for each in cells)] for name in cells[0]]
        print(to_markdown(Table("", [first, *args.only], rows)), flush=True)


if __name__ == "__main__":
    main()
