"""The time and memory of `audit`, `harden` and `verify` from the command line, beside another checkout's.

    python benchmarks/speed.py OUT --pool PHOTOS --thief-pool PHOTOS --beside CHECKOUT [--model NAME]

Run it on a quiet machine. Both checkouts get the same attacks and backbones, and each has an empty cache of
its own at the start. Finished rows are kept in OUT.
"""

import argparse
import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import panel
import psutil

from cloneward.files import write_atomically
from cloneward.reporting.tables.table import Table, to_markdown

SAME_WORK = [
    *("--attack=scenes", "--attack=remix", "--budget=1500"),
    *("--backbone=hf:timm/resnet18.a1_in1k", "--backbone=hf:facebook/dinov2-small"),
]


def memory(process):
    """Of a process and its workers, with what they share counted once."""
    with suppress(psutil.Error):
        return sum(each.memory_full_info().pss for each in (process, *process.children(recursive=True)))
    return 0


def timed(checkout, out, arguments):
    code = os.pathsep.join(str(checkout / part) for part in ("src", "runtime"))
    environment = os.environ | {"PYTHONPATH": code, "CLONEWARD_DATA": str(out / "cache")}
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(
        [sys.executable, "-m", "cloneward", *arguments], env=environment, stdout=sys.stderr
    )
    while process.poll() is None:
        peak = max(peak, memory(process))
        time.sleep(1)
    if process.wait():
        raise SystemExit(f"{arguments[0]} failed in {checkout}.")
    return time.perf_counter() - started, peak


def commands(member, out, pool, thief_pool, collage):
    file, data = out / "hardened.safetensors", f"--data={member.data}"
    thieves = [data, f"--pool={thief_pool}", f"--attack={collage}", *SAME_WORK]
    return {
        "audit": ["audit", member.model, *thieves, f"--out={out / 'audit'}"],
        "harden": ["harden", member.model, data, f"--pool={pool}", "--watermark", f"--out={file}"],
        "verify": ["verify", file, member.model, data, f"--out={out / 'verify'}"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("out", "--pool", "--thief-pool", "--beside"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", choices=panel.MAKERS, default="grocery")
    args, cells = parser.parse_args(), {}
    member = panel.member(args.model)
    for side, checkout in {"other": args.beside, "this": Path(__file__).parent.parent}.items():
        out = args.out / side
        collage = "collage:steps=0" if side == "this" else "collage"  # version 0.2.0 took no such steps
        for name, command in commands(member, out, args.pool, args.thief_pool, collage).items():
            if not (kept := out / f"{name}.json").exists():
                write_atomically(kept, json.dumps(timed(checkout, out, command)))
            seconds, peak = json.loads(kept.read_text())
            cells.setdefault(name, []).extend([f"{seconds:.0f}", f"{peak / 1e9:.1f}"])
    header = ["Command", "Seconds before", "GB before", "Seconds", "GB"]
    print(to_markdown(Table("", header, [[name, *row] for name, row in cells.items()])))


if __name__ == "__main__":
    main()
