"""What MEGA's generator adds on a photo model of the panel, with 2,000 queries and probabilities.

    python benchmarks/mega.py OUT --pool PHOTOS [--model NAME] [--repeats N]

The pool is of unrelated photos. The audit is kept in OUT, and resumes.
"""

import argparse
from pathlib import Path
from statistics import fmean

import panel

import cloneward
from cloneward.reporting.tables.table import Table, to_markdown

THIEVES = {
    "mega:train_generator=False": "No data, without the generator",
    "mega:exploration=0.0": "No data, steps towards a class only",
    "mega": "No data",
    "collage:steps=0": "The pool, without the generator",
    "collage": "The pool",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--pool", type=Path, required=True)
    parser.add_argument("--model", choices=panel.MAKERS, default="grocery")
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    member = panel.member(args.model)
    settings = {"budget": 2000, "answers": "probabilities", "pool": args.pool, "repeats": args.repeats}
    result = cloneward.audit(
        member.model, member.data, args.out, attack=[*THIEVES], **settings, **member.flags
    )
    rows = []
    for attack, thief in THIEVES.items():
        accuracy = fmean(run.accuracy for run in result.runs if run.variant == attack)
        rows.append([thief, f"`{attack}`", f"{100 * accuracy:.1f}", f"{accuracy / member.accuracy:.2f}"])
    print(to_markdown(Table("", ["The thief has", "Attack", "Clone, %", "Share of the model's"], rows)))


if __name__ == "__main__":
    main()
