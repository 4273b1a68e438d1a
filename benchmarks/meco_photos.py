"""MeCo on the panel's photo models: what `harden` takes and keeps, and the thieves beside decoy and RandP.

    python benchmarks/meco_photos.py OUT --pool PHOTOS --thief-pool PHOTOS [--only NAME ...]

The pools are two sets of unrelated photos. The work is kept in OUT, and resumes.
"""

import argparse
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import panel

import cloneward
from cloneward.data.load import open_data, open_images
from cloneward.decisions import decide
from cloneward.files import write_atomically
from cloneward.randomness import generator
from cloneward.reporting.tables.table import Table, to_markdown

LIMIT, EARLY = 2, 0.3
BUDGETS, RIVALS = {"grocery": 1000, "flowers": 500}, ["decoy", "randp:max_l1=1"]
THIEVES = {"mega": "MEGA", "collage:steps=0": "A pool", "remix": "100 real images", "field": "The field"}
AUDIT = {"attack": [*THIEVES], "answers": "probabilities", "treatment": "none", "defense_aware": False}


def points_lost(hardened, images):
    """With noise that `harden` never drew."""
    answers = (model.answer_all(images, generator("fresh")) for model in (hardened.original, hardened))
    before, after = (decide(each.probabilities, hardened.threshold) == images.labels for each in answers)
    return 100 * float(before.double().mean() - after.double().mean())


def harden(member, file):
    flags = {"data": member.data, "defense": "meco", "max-accuracy-drop": LIMIT, "out": file, **member.flags}
    arguments = ["harden", member.model, *(f"--{name}={value}" for name, value in flags.items())]
    process = subprocess.Popen([sys.executable, "-m", "cloneward", *arguments], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"harden failed on {member.name}.")
    hardened = cloneward.load(file)
    splits = open_data(member.data, hardened.resizing).test, open_images(member.customers, hardened.resizing)
    losses = [f"{points_lost(hardened, images.loaded()):.1f}" for images in splits]
    taken = [f"{usage.ru_utime + usage.ru_stime:.0f}", f"{usage.ru_maxrss / 1e6:.1f}"]
    return [member.name, *taken, f"{float(hardened.guard.strength):.3f}", *losses]


def thefts(member, file, pool, thief_pool):
    """The other defenses share the model's answers in one comparison, and all share the thieves' features."""
    out, rows, budget = file.parent, [], BUDGETS[member.name]
    options = {**AUDIT, "budget": budget, "pool": thief_pool, "cache": out.parent, "workers": 1}
    others = {"defense": RIVALS, "max_accuracy_drop": LIMIT, "defense_pool": pool}
    compared = cloneward.compare(
        member.model, member.data, out / "others", **others, **options, **member.flags
    )
    audited = cloneward.audit(file, member.data, out / "meco", **options)
    for result, target in [*((compared, each) for each in compared.targets), (audited, audited.targets[-1])]:
        runs, cells = {run.attack: run for run in result.runs if run.defense == target.defense}, []
        for run in (runs[attack.partition(":")[0]] for attack in THIEVES):
            early = min(run.curve, key=lambda point: abs(point.queries - EARLY * budget))
            cells.append(f"{100 * early.accuracy:.0f}, {100 * run.accuracy:.0f}")
        rows.append([member.name, target.defense, f"{100 * target.accuracy:.1f}", f"{target.l1:.2f}", *cells])
    return rows


def kept(path, measure):
    if not path.exists():
        write_atomically(path, json.dumps(measure()))
    return json.loads(path.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--pool", type=Path, required=True)
    parser.add_argument("--thief-pool", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=BUDGETS, default=BUDGETS)
    args, costs, clones = parser.parse_args(), [], []
    files = [(panel.member(name), args.out / name / "meco.safetensors") for name in args.only]
    for member, file in files:
        costs.append(kept(file.with_name("costs.json"), partial(harden, member, file)))
    for member, file in files:
        clones += kept(
            file.with_name("thefts.json"), partial(thefts, member, file, args.pool, args.thief_pool)
        )
    header = ["Model", "CPU seconds", "GB", "Strength", "Test split loses", "Customers lose"]
    print(to_markdown(Table("", header, costs)))
    print(to_markdown(Table("", ["Model", "Defense", "Accuracy", "l1", *THIEVES.values()], clones)))


if __name__ == "__main__":
    main()
