"""`compare` on a photo model, for the defenses that train no copy of it.

python benchmarks/compare_photos.py MODEL DATA THIEF_POOL OWNER_POOL OUT
"""

import sys

import cloneward
from cloneward.evaluation.recommendation import defense_summaries
from cloneward.reporting.tables.table import Table, to_markdown
from cloneward.reporting.text import attack_name

DEFENSES = ["decoy", "modelguard-w", "modelguard-s", "randp", "label-only"]


def main(model, data, pool, defense_pool, out):
    options = {"defense": DEFENSES, "attack": ["collage", "remix"], "budget": 1000, "max_accuracy_drop": 1}
    result = cloneward.compare(model, data, out, pool=pool, defense_pool=defense_pool, **options)
    rows = []
    for summary in defense_summaries(result):
        target, outsider = summary.target, summary.best_without_real_images
        plain = next(run for run in result.runs if run.defense == target.defense)
        scores = [target.accuracy, plain.accuracy, outsider.score, summary.best_with_real_images.score]
        honest, naive, best, insider = (f"{100 * score:.1f}" for score in scores)
        attack = attack_name(outsider) + ", labels" * (outsider.first.answers == "label")
        rows.append([target.defense, honest, f"{target.l1:.2f}", naive, best, attack, insider])
    header = [
        "Defense",
        "Honest",
        "l1",
        "Plain collage",
        "Best with the pool",
        "Its attack",
        "With real images",
    ]
    print(to_markdown(Table("", header, rows)))


if __name__ == "__main__":
    main(*sys.argv[1:])
