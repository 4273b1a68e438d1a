"""Run the tables of MEGA and MeCo at the papers' scale, the most important first. This takes a GPU.

    python experiments/papers.py OUT [options of `cloneward run`]

The same command resumes. A table that fails, say for lack of its data, does not stop the others.
"""

import subprocess
import sys
from pathlib import Path

ORDER = [
    ("meco-figure-5", "headline"),
    ("meco-table-12", "paper"),
    ("meco-table-07", "paper"),
    ("mega-figure-4", "paper"),
    ("meco-table-09", "paper"),
    ("meco-figure-5", "paper"),
    ("meco-table-10", "paper"),
    ("meco-table-11", "paper"),
    ("meco-table-06", "paper"),
    ("meco-section-08", "paper"),
    ("meco-section-12", "paper"),
    ("mega-generator", "paper"),
    ("meco-table-13", "paper"),
    ("meco-table-14", "paper"),
    ("meco-table-15", "paper"),
    ("meco-table-08", "paper"),
]


def run_all(out: Path, options: list[str]) -> list[str]:
    """Run each table into a folder of its own, and return the names of those that failed."""
    failed = []
    for name, scale in ORDER:
        file, folder = Path(__file__).with_name(f"{name}.toml"), out / f"{name}-{scale}"
        command = [
            sys.executable,
            "-m",
            "cloneward",
            "run",
            file,
            "--scale",
            scale,
            "--out",
            folder,
            *options,
        ]
        if subprocess.run(command, check=False).returncode:
            failed.append(folder.name)
    return failed


if __name__ == "__main__":
    if not sys.argv[1:] or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    try:
        if failed := run_all(Path(sys.argv[1]), sys.argv[2:]):
            sys.exit(f"These did not finish: {', '.join(failed)}. The same command goes on with them.")
    except KeyboardInterrupt:
        sys.exit(130)
