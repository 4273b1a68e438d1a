"""The thief who searches the pool for what passes decoy's gate, with 20,000 queries.

    python benchmarks/decoy_long.py OUT THIEF_POOL MODEL DATA OWNER_POOL [MODEL DATA OWNER_POOL ...]

It takes the arguments of decoy_photos.py, and reuses the gates that it left in OUT.
"""

import sys
from functools import partial
from pathlib import Path

from decoy_photos import BLIND, BUDGET, audit, best, harden, kept

from cloneward.reporting.tables.table import Table, to_markdown


def main(out, thief_pool, *tasks):
    out, rows = Path(out), []
    out.mkdir(parents=True, exist_ok=True)
    for model, data, owner_pool in zip(*[iter(tasks)] * 3, strict=True):
        name = Path(model).stem
        bare, file = audit(model, data, thief_pool, out / name), out / f"{name}-with.safetensors"
        guessing, clone = bare.data.guessing, bare.runs[0].accuracy
        gate = kept(file.with_suffix(".row"), partial(harden, model, data, owner_pool, thief_pool, file))
        runs = audit(file, data, thief_pool, out / f"{name}-long", "decoy-search", 10 * BUDGET, **BLIND).runs
        scores = [f"{100 * guessing:.1f}", f"{100 * clone:.1f}", best(runs, guessing, clone - guessing)]
        rows.append([f"{name}, {100 * bare.targets[0].accuracy:.1f}", gate[3], *scores])
    header = ["Model", "Photos that pass, %", "Guessing", "Undefended, 2k queries", "Defended, 20k queries"]
    print(to_markdown(Table("", header, rows)))


if __name__ == "__main__":
    main(*sys.argv[1:])
