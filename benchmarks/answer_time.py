"""Time and memory of each defense beside the bare model, and MeCo's training step beside a plain one.

These are the measurements of MeCo's Tables 13 to 15. Run it on a quiet machine:

    python benchmarks/answer_time.py --arch resnet34-8x --batches 20
"""

import argparse
import sys

import torch

from cloneward.defenses import DEFENSES
from cloneward.devices import choose_device
from cloneward.errors import ClonewardError
from cloneward.experiments.timing import Workload, time_answers, time_training

TRAINED = ("meco", "meco:flow_steps=2")


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--arch", default="resnet34-8x")
    parser.add_argument("--defense", action="append", help="may be repeated; default: all")
    parser.add_argument("--classes", type=count, nargs="+", default=[10, 100])
    parser.add_argument("--batch", type=count, default=128, help="images a batch")
    parser.add_argument("--batches", type=count, default=20, help="batches to take the median of")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--skip-training", action="store_true")
    return parser.parse_args()


def main() -> None:
    options = parse()
    device = choose_device(options.device)
    workloads = [
        Workload(options.arch, classes, options.batch, options.batches, device=device)
        for classes in options.classes
    ]
    place = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{device}, {torch.get_num_threads()} threads"
    )
    print(f"{options.arch}, median of {options.batches} batches of {options.batch}")
    print(f"{place}; torch {torch.__version__}\n")

    print(f"| Defense | Classes | ms a batch | Over bare | Over {options.classes[0]} classes | Memory, MB |")
    print("|---|--:|--:|--:|--:|--:|")
    first: dict[str, float] = {}
    for workload in workloads:
        for cost in time_answers(workload, options.defense or DEFENSES.names):
            growth = cost.seconds / first.setdefault(cost.defense, cost.seconds)
            print(
                f"| {cost.defense} | {workload.classes} | {1000 * cost.seconds:.1f} | {cost.ratio:.2f} "
                f"| {growth:.2f} | {cost.memory / 1e6:.0f} |",
                flush=True,
            )

    if not options.skip_training:
        print("\n| Training | ms a step | Over plain |\n|---|--:|--:|")
        for cost in time_training(workloads[0], [DEFENSES.create(choice) for choice in TRAINED]):
            print(f"| {cost.defense} | {1000 * cost.seconds:.1f} | {cost.ratio:.2f} |")


if __name__ == "__main__":
    try:
        main()
    except ClonewardError as error:
        sys.exit(str(error))
