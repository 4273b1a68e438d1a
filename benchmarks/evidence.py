"""Tie-breaks from end to end: harden, a Shield, a thief who fine-tunes every layer on its labels, and verify.

python benchmarks/evidence.py OUT --pool PHOTOS [--only NAME]
"""

import argparse
import shutil
import time
from pathlib import Path

import panel
import torch
from ties import IMAGENET

import cloneward
from cloneward.data.images import Images
from cloneward.evaluation.wording import p_value_text
from cloneward.reporting.tables.table import Table, to_markdown
from cloneward_runtime import Shield
from cloneward_runtime.decode import decode_photo

ACCOUNTS, QUERIES = 10, 200


def steal(export, photos, state):
    """Return each photo's label, and the share of an answer's CPU time that keeping evidence adds."""
    shutil.rmtree(state, ignore_errors=True)
    keeping = Shield(export, state / "on", keep_evidence=True, threads=1)
    plain, labels = Shield(export, state / "off", threads=1), []
    seconds = {keeping: 0.0, plain: 0.0}
    with keeping, plain:
        for number, photo in enumerate(photos):
            for shield in (keeping, plain)[:: 1 if number % 2 else -1]:
                start = time.thread_time()
                reply = shield.predict(photo, f"thief {number * ACCOUNTS // len(photos)}")
                seconds[shield] += time.thread_time() - start
                if shield is keeping:
                    labels.append(shield.class_names.index(next(iter(reply))))
    return torch.tensor(labels), seconds[keeping] / seconds[plain] - 1


def measure(member, out, pool):
    file, export, clone = (out / name for name in ("hardened.safetensors", "hardened.onnx", "clone.onnx"))
    if not file.exists():
        cloneward.harden(member.model, member.data, file, pool=pool, **member.flags)
    hardened = cloneward.load(file)
    paths = sorted([*member.customers.rglob("*.webp"), *(member.data / "test").rglob("*.webp")])
    photos = [paths[row].read_bytes() for row in torch.randperm(len(paths), generator=torch.manual_seed(0))]
    cloneward.export(file, export, runtime=True)
    labels, added = steal(export, photos, out / "state")
    if not clone.exists():
        pixels = torch.cat([torch.tensor(decode_photo(photo, panel.PHOTO)) for photo in photos])
        panel.save_onnx(panel.fine_tune(panel.MOBILENET, Images(pixels, labels), hardened.classes), clone)
    stolen = cloneward.load(clone, **IMAGENET)

    def suspect(images):
        return stolen(torch.as_tensor(images)).argmax(1)

    state = out / "state" / "on"
    found = cloneward.verify(file, suspect, state=state, budget=QUERIES, pixel_range=(0, 1))
    return {
        "Model": member.name,
        "Stated cost": f"{hardened.ties.drop:.2f}",
        "Answers": f"{len(photos):,}",
        "Ties": str(sum(images for images, _ in cloneward.evidence(state).clients.values())),
        "Time added, %": f"{100 * added:.1f}",
        "Queries": str(found.queries),
        "p": p_value_text(found.p_value),
        f"Accounts named, of {ACCOUNTS}": str(len(found.accounts)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--pool", type=Path, required=True, help="the owner's unrelated photos")
    parser.add_argument("--only", default="grocery")
    args = parser.parse_args()
    (folder := args.out / args.only).mkdir(parents=True, exist_ok=True)
    row = measure(panel.member(args.only), folder, args.pool)
    print(to_markdown(Table("", list(row), [list(row.values())])))
