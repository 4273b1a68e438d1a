"""What the watermark adds to an answer's time. Run it on a quiet machine.

python benchmarks/watermark_time.py MODEL DATA [MODEL DATA ...]
"""

import sys
from pathlib import Path

from decoy_time import bare_copy, seconds_an_answer

import cloneward
from cloneward.data.images import batch_size_for
from cloneward.reporting.tables.table import Table, to_markdown


def main(*tasks):
    rows = []
    for model, data in zip(*[iter(tasks)] * 2, strict=True):
        marked = cloneward.harden(model, data, defense="watermark")
        for size in (1, batch_size_for(marked.shape)):
            bare, served = seconds_an_answer([bare_copy(model, marked), marked], size)
            rows.append([Path(model).stem, str(size), f"{1000 * bare:.3g}", f"{served / bare:.3f}"])
    print(to_markdown(Table("", ["Model", "Batch", "Bare, ms an image", "Marked, times as long"], rows)))


if __name__ == "__main__":
    main(*sys.argv[1:])
