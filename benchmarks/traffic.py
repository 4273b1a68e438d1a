"""What honest clients and thieves send to a hardened model. Each image is answered once, and then kept."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from cloneward.attacks import ATTACKS, Attacker
from cloneward.attacks.boundary import bisect, boundary_gradient
from cloneward.decisions import decide
from cloneward.randomness import generator
from cloneward.targets.oracle import MeteredOracle
from cloneward.transforms import corruptions
from cloneward_runtime.outputs import Outputs

FRAMES, WALKS, QUERIES = 10, 20, 400


class Sent(NamedTuple):
    """Images with their outputs. Of a photo, only the pixels that the monitor reads are kept."""

    pixels: np.ndarray
    outputs: Outputs

    def take(self, rows):
        return Sent(self.pixels[rows], self.outputs.rows(rows))

    @classmethod
    def joined(cls, parts):
        return cls(
            np.concatenate([each.pixels for each in parts]), Outputs.joined([each[1] for each in parts])
        )


class Recorder:
    """It stands before a model as a target does, and keeps what passes."""

    def __init__(self, model):
        self.model, self.parts = model, []

    def __getattr__(self, name):
        return getattr(self.model, name)

    def answer(self, images, rng=None):
        pixels = images.mul(255).round().byte()
        answers, step = self.model.answer(pixels / 255), max(images.shape[2] // 32, 1)
        self.parts.append(
            Sent(pixels[:, :, step // 2 :: step, step // 2 :: step].numpy().copy(), answers.outputs())
        )
        return answers


def sent(model, images, change=lambda batch, rng: batch):
    recorder, rng = Recorder(model), generator("change")
    for batch in images.batches():
        for few in batch.split(4 if model.shape.is_photo else 256):
            recorder.answer(change(few, rng))
    return Sent.joined(recorder.parts)


def tiles(images, rng):
    """Nine of each image, row by row, at half its side. The corners are four that do not overlap."""
    side = images.shape[2]
    size, starts = side // 2, (0, side // 4, side // 2)
    cut = [images[:, :, y : y + size, x : x + size] for y in starts for x in starts]
    return F.interpolate(torch.stack(cut, 1).flatten(0, 1), side, mode="bilinear")


def video(images, rng):
    """Frames from a shaking hand: each is moved by up to a sixteenth of its side, and has its own noise."""
    return corruptions.noise(corruptions.move(images.repeat_interleave(FRAMES, 0), rng), rng, 0.01)


def saved_anew(images, rng):
    return torch.cat(
        [corruptions.jpeg(one[None], rng, int(torch.randint(60, 96, (), generator=rng))) for one in images]
    )


def badly_lit(images, rng):
    return corruptions.noise(0.25 * images**1.5, rng, 0.02)


def attack(model, name, images=None, queries=QUERIES):
    """Its clone hardly trains, since only its queries matter."""
    recorder, rng, method = Recorder(model), generator(name), ATTACKS.create(f"{name}:effort=0.001")
    oracle, attacker = MeteredOracle(recorder, queries, "probabilities", rng), Attacker(rng, "lenet5", images)
    list(method.run(method.start(oracle, attacker), oracle, attacker))
    return Sent.joined(recorder.parts)


def walks(model, known):
    """From each image towards one of another class: ten halvings, and nine probes around the boundary."""
    recorder, rng = Recorder(model), generator("walks")
    oracle = MeteredOracle(recorder, QUERIES, "label", rng)
    classes = decide(model.original(known), model.threshold)
    others = torch.multinomial((classes[:WALKS, None] != classes) + 1e-9, 1, generator=rng)[:, 0]
    labels = oracle.query(known[:WALKS]).argmax(1)
    boundary = bisect(oracle, known[:WALKS], known[others], labels, 10)
    boundary_gradient(oracle, boundary, labels, 9, 0.01 * model.shape.size**0.5, rng)
    return Sent.joined(recorder.parts)


def recipes(model, customers, train, pool):
    """How to record each kind of traffic. Digits cost little, so there are more of them."""
    scale = 1 if model.shape.is_photo else 10
    known = train.sample(100, generator("known")).loaded()

    def some(count, change):
        return sent(model, customers[first(customers, count * scale)], change)

    return {
        "plain": partial(sent, model, customers),
        "tiles": partial(some, 80, tiles),
        "video": partial(some, 50, video),
        "saved anew": partial(some, 200, saved_anew),
        "badly lit": partial(some, 100, badly_lit),
        "pool": lambda: sent(model, pool[first(pool, 600)]),
        "no data": partial(attack, model, "scenes" if model.shape.is_photo else "procedural", None, 100),
        **{
            name: partial(attack, model, name, known) for name in ("jbda", "remix", "augment", "decoy-credit")
        },
        "walks": lambda: walks(model, known.floats()),
    }


def kept(file, record):
    """Record some traffic only if an earlier run did not."""
    if not file.exists():
        pixels, outputs = record()
        np.savez(file, pixels=pixels, **outputs._asdict())
    arrays = dict(np.load(file))
    return Sent(arrays["pixels"], Outputs._make(arrays[name] for name in Outputs._fields))


def first(images, count):
    """The rows from which every kind of traffic takes its first images."""
    return torch.randperm(len(images), generator=generator("traffic"))[:count]
