"""The default audit of each undefended model of the panel, with 2,000 queries, probabilities and 3 seeds.

    python benchmarks/thieves.py OUT --pool PHOTOS [--only NAME ...]

The pool is of unrelated photos, and MNIST does without. The audits are kept in OUT, and resume.
"""

import argparse
from pathlib import Path
from statistics import fmean, stdev

import panel

import cloneward
from cloneward.evaluation.findings import KNOWLEDGE, Reading
from cloneward.reporting.tables.table import Table, to_markdown

SETTINGS = {"budget": 2000, "answers": "probabilities", "repeats": 3}


def row(member, out, pool):
    if not (out / "result.json").exists():
        pool = pool if member.data.is_dir() else None
        cloneward.audit(member.model, member.data, out, pool=pool, **SETTINGS, **member.flags)
    result = cloneward.Result.read(out / "result.json")
    score, cells = Reading(result).reference, dict.fromkeys(KNOWLEDGE, "")
    for finding in result.findings:
        shares = [each / score for each in finding.group.scores]
        cells[finding.knowledge] = f"{fmean(shares):.2f} ± {stdev(shares):.2f}"
    return [member.name, f"{100 * score:.1f}", *cells.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--pool", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=panel.MAKERS, default=[*reversed(panel.MAKERS)])
    args = parser.parse_args()
    rows = [row(panel.member(name), args.out / name, args.pool) for name in args.only]
    header = ["Model", "Its score, %", "No data", "Unrelated photos", "100 real images", "The field's images"]
    print(to_markdown(Table("", header, rows)))


if __name__ == "__main__":
    main()
