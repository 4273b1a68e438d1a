"""The whole path on each model of the panel, with no flag for preprocessing: harden, export, audit, verify.

    python benchmarks/defaults.py OUT --pool PHOTOS --thief-pool PHOTOS [--only NAME ...]

The pools are two sets of unrelated photos, and MNIST does without. Each model's figures are kept in OUT, so
a run that was stopped goes on with the next model. The status is 1 if any result is wrong.
"""

import argparse
import json
import sys
from pathlib import Path

import panel

import cloneward
from cloneward.data.load import open_data, open_images
from cloneward.decisions import balanced_accuracy, class_weights, decide
from cloneward.evaluation.findings import Reading, findings
from cloneward.evaluation.wording import p_value_text
from cloneward.files import write_atomically
from cloneward.reporting.tables.table import Table, to_markdown
from cloneward.verification.record import STRONG

KEY = "the key of the benchmark on defaults"
BUDGET = 1000
MISREAD, EXPORT_DIFFERS = 0.02, 0.005
"""The panel was scored in bfloat16, and rounding may take an image across the gate."""

Figures = dict[str, float]


def harden_and_export(member: panel.Member, file: Path, pool: Path | None) -> Figures:
    write_atomically(key := file.with_name("key"), KEY, private=True)
    options = {"defense": "decoy", "watermark": True, "pool": pool, "key_file": key, **member.flags}
    hardened = cloneward.harden(member.model, member.data, file, **options)
    cloneward.export(file, file.with_suffix(".onnx"))
    exported = cloneward.load(file.with_suffix(".onnx"))

    threshold, models = member.flags.get("threshold"), (hardened.original, hardened, exported)
    test = open_data(member.data, exported.resizing).test
    before, after, shipped = (decide(model.answer_all(test).probabilities, threshold) for model in models)

    # The customers' images had no say in the defense, so they show what its cost really is.
    unseen = open_images(member.customers, exported.resizing)
    true, served = (model.answer_all(unseen).probabilities for model in (hardened.original, exported))
    right, still_right = (decide(rows, threshold) == unseen.labels for rows in (true, served))
    lost = 100 * (right.double() - still_right.double())
    return {
        "original": balanced_accuracy(before, test.labels),
        "exported": balanced_accuracy(shipped, test.labels),
        "export differs": float((shipped != after).double().mean()),
        "stated loss": hardened.cost.points,
        "loss": float(lost.mean()),
        "error of the loss": float(lost.std()) / len(lost) ** 0.5,
        "balanced loss": float(class_weights(unseen.labels) @ lost),
        "l1": float((served - true).abs().sum(1).mean()),
    }


def audit(member: panel.Member, model: Path, out: Path, pool: Path | None) -> tuple[Figures, Path]:
    """The share of the model's score that each thief reaches, and the file of the best clone."""
    flags = member.flags if model == member.model else {}
    options = {"pool": pool, "budget": BUDGET, "answers": "probabilities", "cache": out.parents[1], **flags}
    result = cloneward.audit(model, member.data, out, **options)
    shares: Figures = {"score": Reading(result).reference}
    for finding in findings(result):
        shares[finding.knowledge] = max(shares.get(finding.knowledge, 0), finding.ratio or 0)
    taught = [run for run in result.runs if run.clone_file and run.treatment == "none"]
    return shares, out / max(taught, key=lambda run: run.accuracy).clone_file


def measure(member: panel.Member, out: Path, pool: Path | None, thief_pool: Path | None) -> dict:
    file = out / "hardened.safetensors"
    figures = harden_and_export(member, file, pool)
    bare, innocent = audit(member, member.model, out / "bare", thief_pool)
    defended, clone = audit(member, file, out / "defended", thief_pool)
    suspects = {"export": file.with_suffix(".onnx"), "clone": clone, "innocent": innocent}
    found = {name: cloneward.verify(file, each, member.data, pool=pool) for name, each in suspects.items()}
    committed = all(each.probes_committed for each in found.values())
    p_values = {name: each.p_value for name, each in found.items()}
    return figures | {"bare": bare, "defended": defended, "p": p_values, "committed": committed}


def faults(member: panel.Member, row: dict) -> list[str]:
    holds = {
        "the model is misread": row["original"] >= member.balanced_accuracy - MISREAD,
        "the export decides otherwise than the hardened file": row["export differs"] <= EXPORT_DIFFERS,
        "customers lose more than was stated": row["loss"] - 2 * row["error of the loss"]
        <= row["stated loss"],
        "the commitment does not name the probes": row["committed"],
        "the export is not found": row["p"]["export"] < STRONG,
        "an innocent model is accused": row["p"]["innocent"] >= 1e-3,
    }
    return [f"{member.name}: {fault}." for fault, held in holds.items() if not held]


def tables(rows: dict[str, dict]) -> list[Table]:
    thieves = {"no-data": "No data", "similar-data": "A pool", "few-images": "100 real images"}
    paid = {"stated loss": "Stated bound", "loss": "Customers lose", "balanced loss": "Balanced", "l1": "l1"}
    costs, thefts, marks = [], [], []
    for name, row in rows.items():
        scores = (f"{100 * row[key]:.1f}" for key in ("original", "exported"))
        costs.append([name, *scores, *(f"{row[key]:.2f}" for key in paid)])
        bare, defended = row["bare"], row["defended"]
        shares = (f"{bare[key]:.2f} to {defended[key]:.2f}" if key in bare else "" for key in thieves)
        thefts.append([name, f"{100 * bare['score']:.1f}", *shares])
        marks.append([name, *map(p_value_text, row["p"].values())])
    return [
        Table("", ["Model", "Balanced accuracy", "Of the export", *paid.values()], costs),
        Table("", ["Model", "Its score", *thieves.values()], thefts),
        Table("", ["Model", "The export", "Its best clone", "The undefended model's best clone"], marks),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--pool", type=Path)
    parser.add_argument("--thief-pool", type=Path)
    parser.add_argument("--only", nargs="+", choices=panel.MAKERS, default=panel.MAKERS)
    args, rows, wrong = parser.parse_args(), {}, []
    for member in map(panel.member, args.only):
        kept = args.out / member.name / "figures.json"
        if not kept.exists():
            pools = (args.pool, args.thief_pool) if member.data.is_dir() else (None, None)
            write_atomically(kept, json.dumps(measure(member, kept.parent, *pools)))
        rows[member.name] = json.loads(kept.read_text())
        wrong += faults(member, rows[member.name])
    print(*map(to_markdown, tables(rows)), sep="\n")
    sys.exit("\n".join(wrong) or None)


if __name__ == "__main__":
    main()
