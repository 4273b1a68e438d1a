"""What decoy costs and stops, when it is fitted with a pool and without one.

--part hard     The same for twelve kinds of animal from the owner's pool, which look like the thief's photos.
--part replies  Whether a classifier can tell decoys from true answers to the same foreign photos.
--part compare  decoy beside the other defenses that train no copy of the model.

The name of each photo in a pool starts with its kind, as in emu_image_0001.jpg.
"""

import shutil
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import panel
import torch
import torch.nn.functional as F
from tasks import points_lost, run
from torch import nn

import cloneward
from cloneward.attacks.data_free.dfms_hl import draw_shapes
from cloneward.data.load import open_data, open_images
from cloneward.evaluation.findings import Reading, strongest
from cloneward.randomness import generator
from cloneward.storage.model_file import save_model
from cloneward.transforms.random_fields import axes, uniform, uniform_per_image

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from peers.launch import cloneward_server

BUDGET, REPLIES, BATCH, FOLDS = 2000, 1000, 8, 4
DEFENSES = ["decoy", "modelguard-w", "modelguard-s", "randp", "label-only"]
ANIMALS = """cougar_face crocodile_head elephant emu flamingo_head hawksbill ibis kangaroo llama okapi pigeon
wild_cat"""


def gates(tasks):
    costs, thefts = [], []
    for task in tasks:
        bare = audit(task, task.model)
        guessing, clone = bare.data.guessing, bare.runs[0].accuracy
        best = partial(best_of, guessing=guessing, lead=clone - guessing)
        for label, pool in (("with", task.pool), ("without", None)):
            first = [f"{task.name}, {100 * bare.targets[0].accuracy:.1f}", label]
            costs.append(first + task.kept(label, partial(gate_costs, task, label, pool)))
            if label == "with":
                result = audit(task, task.hardened(label))
                hiding = [each for each in result.runs if each.knowledge == "few-images"]
                blind = [each for each in result.runs if each not in hiding]
                scores = [best(blind), best(result.bounds), best(hiding)]
            else:
                options = {"treatment": ["none", "robust"], "defense_aware": False}
                result = audit(task, task.hardened(label, pool=None), ["collage", "decoy-search"], **options)
                scores = [best(result.runs), "", ""]
            thefts.append([*first, f"{100 * guessing:.1f}", f"{100 * clone:.1f}", *scores])
    losses = ["Points lost, clean", "Worst fitted shift", "Worst unseen shift"]
    yield ["Model", "Pool", *losses, "Photos that pass, %", "Generated, %"], costs
    yield (
        ["Model", "Pool", "Guessing", "Undefended", "Best thief", "Told the verdicts", "One real image"],
        thefts,
    )


def audit(task, model, attack="collage", **options):
    options |= {"attack": attack, "budget": BUDGET, "answers": "probabilities", "cache": task.out.parent}
    return cloneward.audit(
        model, task.data, task.out / f"audit-{model.stem}", pool=task.thief_pool, **options
    )


def best_of(runs, guessing, lead):
    """Give the best accuracy, and the share of the undefended clone's lead over guessing that it keeps."""
    accuracy = max(each.accuracy for each in runs)
    return f"{100 * accuracy:.1f} ({max(accuracy - guessing, 0) / lead:.2f})"


def gate_costs(task, name, pool):
    hardened, rng = task.harden(name, pool=pool), generator("blind")
    (clean, shifted), unseen = points_lost(hardened), hardened.after.unseen_shifts
    photos = hardened.answer_all(open_images(task.thief_pool, hardened.resizing)).flagged
    # No gate was fitted on these kinds, and they were first tried when its design was final.
    kinds = (pink_noise, tartan, julia_sets, partial(draw_shapes, size=0.4))
    drawn = torch.cat([hardened.answer(draw(10, hardened.shape, rng)).flagged for draw in kinds * 15])
    return [
        f"{clean:.2f}",
        f"{max(points for shift, points in shifted.items() if shift not in unseen):.1f}",
        f"{max(shifted[shift] for shift in unseen):.1f}",
        *(f"{100 * (~flagged).float().mean():.1f}" for flagged in (photos, drawn)),
    ]


def pink_noise(count, shape, rng):
    frequency = torch.hypot(torch.fft.fftfreq(shape.height)[:, None], torch.fft.rfftfreq(shape.width)) + 0.004
    spectrum = torch.fft.rfft2(torch.randn(count, *shape, generator=rng))
    noise = torch.fft.irfft2(spectrum / frequency ** uniform_per_image(0, 2, count, rng), shape[1:])
    noise = noise - noise.mean((2, 3), keepdim=True)
    return (0.5 + 0.2 * noise / noise.std((1, 2, 3), keepdim=True)).clamp(0, 1)


def tartan(count, shape, rng):
    colours = uniform(0, 1, (2, count, shape.channels, int(torch.randint(3, 30, (), generator=rng))), rng)
    down, across = F.interpolate(colours[0], shape.height), F.interpolate(colours[1], shape.width)
    return (down[..., None] + across[..., None, :]) / 2


def julia_sets(count, shape, rng):
    y, x = axes(shape)
    z = uniform_per_image(0.3, 1.5, count, rng) * torch.complex(x.expand(shape[1:]), y.expand(shape[1:]))
    c = torch.polar(uniform_per_image(0.6, 0.85, count, rng), uniform_per_image(0, 6.28, count, rng))
    steps = torch.zeros(z.shape)
    for _ in range(20):
        inside = z.abs() < 2
        z, steps = torch.where(inside, z * z + c, z), steps + inside
    rate, phase = uniform(0, 1, (2, count, shape.channels, 1, 1), rng)
    return 0.5 + 0.5 * (0.5 * rate * steps + 6.28 * phase).sin()


def kind_of(photo):
    return photo.name.partition("_image")[0]


def hard(tasks):
    out = tasks[0].out.with_name("animals")
    task = replace(tasks[0], name="animals", model=out / "model.onnx", data=out / "data", out=out)
    photos = sorted(task.pool.iterdir())
    if missing := set(ANIMALS.split()) - set(map(kind_of, photos)):
        sys.exit(f"--pool needs photos of {', '.join(sorted(missing))}.")
    if not task.model.exists():
        for index, photo in enumerate(photos):
            split = task.data / ("test" if index % 3 == 2 else "train")
            folder = split / kind_of(photo) if kind_of(photo) in ANIMALS.split() else out / "pool"
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(photo, folder)
        animals = open_data(task.data, panel.PHOTO)
        panel.save_onnx(panel.fine_tune(panel.RESNET, animals.train, len(animals.class_names)), task.model)
    return gates([replace(task, pool=out / "pool")])


def replies(tasks):
    rows = []
    for task in tasks:
        names = [kind_of(photo) for photo in sorted(task.thief_pool.iterdir())]
        kinds = torch.tensor([names.index(name) for name in names]).unique(return_inverse=True)[1]
        hardened = cloneward.load(task.hardened("with"))
        photos = open_images(task.thief_pool, hardened.resizing).pixels
        images, folds = torch.cat([photos, photos.flip(3)])[:REPLIES], kinds.repeat(2)[:REPLIES] % FOLDS
        # The decoys come from a gate that is held shut, and the true answers from one that is held open.
        twins = {task.out / "shut.safetensors": 1e9, task.out / "open.safetensors": -1e9}
        for file, threshold in twins.items():
            hardened.guard.gate.thresholds.fill_(threshold)
            save_model(hardened, file)
        for way in (served, exported):
            views = zip(*(views_of(way(file), images) for file in twins), strict=True)
            rows.append([task.name, way.__name__, *(auc(*pair, folds) for pair in views)])
    yield (
        ["Model", "Replies", "Their bits alone and in a batch", "And the sorted scores", "And the classes"],
        rows,
    )


@contextmanager
def served(file):
    with cloneward_server(file, file.parent.resolve()) as server:
        yield cloneward.load(server.url)


@contextmanager
def exported(file):
    cloneward.export(file, file.with_suffix(".onnx"))
    yield cloneward.load(file.with_suffix(".onnx"))


def views_of(opened, images):
    """Describe each reply in three ways, of which each adds to the one before."""
    with opened as model:
        alone = torch.cat([model(image[None] / 255) for image in images]).double()
        batched = torch.cat([model(batch / 255) for batch in images.split(BATCH)]).double()
    logs = (alone + 1e-45).log()
    changes, centred = (logs - (batched + 1e-45).log()).abs(), logs - logs.mean(1, keepdim=True)
    sizes = [(size + 1e-9).log() for size in (changes.mean(1), changes.amax(1), changes.amin(1))]
    bits = torch.stack([(changes > 0).double().mean(1), *sizes, (alone.sum(1) - 1).abs() * 1e7], 1)
    shape = torch.cat([bits, centred.sort(1).values, logs.amax(1, keepdim=True)], 1)
    return bits.float(), shape.float(), torch.cat([shape, centred], 1).float()


def auc(decoys, truths, folds):
    rows, is_decoy = torch.cat([decoys, truths]), torch.arange(2 * len(decoys)) < len(decoys)
    rows, folds, areas = (rows - rows.mean(0)) / (rows.std(0) + 1e-9), folds.repeat(2), []
    for fold in range(FOLDS):
        torch.manual_seed(fold)
        network = nn.Sequential(nn.Linear(rows.shape[1], 64), nn.ReLU(), nn.Linear(64, 1), nn.Flatten(0))
        optimiser, known = torch.optim.AdamW(network.parameters(), 3e-3, weight_decay=1), folds != fold
        for _ in range(200):
            optimiser.zero_grad()
            F.binary_cross_entropy_with_logits(network(rows[known]), is_decoy[known].float()).backward()
            optimiser.step()
        scores = network(rows).detach()
        areas.append((scores[is_decoy & ~known, None] > scores[~is_decoy & ~known]).float().mean())
    return f"{sum(areas) / FOLDS:.2f}"


def compare(tasks):
    """Only the first task is compared."""
    task, rows = tasks[0], []
    options = {"defense": DEFENSES, "attack": ["collage", "remix"], "budget": BUDGET // 2}
    options |= {"pool": task.thief_pool, "defense_pool": task.pool, "max_accuracy_drop": 1}
    result = cloneward.compare(task.model, task.data, task.out / "compare", **options)
    for target in result.targets:
        plain = next(each for each in result.runs if each.defense == target.defense)
        pooled, real = (
            strongest(Reading(result).against(target.defense, real_images=has)) for has in (False, True)
        )
        scores = [
            f"{100 * score:.1f}"
            for score in (target.accuracy, plain.accuracy, pooled.first.accuracy, real.first.accuracy)
        ]
        attack = pooled.name + (", labels" if pooled.first.answers == "label" else "")
        rows.append([target.defense, scores[0], f"{target.l1:.2f}", *scores[1:3], attack, scores[3]])
    yield (
        ["Defense", "Honest", "l1", "Plain collage", "Best with the pool", "Its attack", "With real images"],
        rows,
    )


if __name__ == "__main__":
    run(__doc__, ["trashnet", "grocery"], gates, hard=hard, replies=replies, compare=compare)
