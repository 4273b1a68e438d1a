"""Time and memory from a model's name to its first query, with few photos and with many.

PHOTOS is a folder of class folders, split or not. Its files are linked, as often as needed, into unsplit
class folders of each size. Each size is opened in a fresh process. Run it on a quiet machine:

    python benchmarks/loading.py model.onnx photos/
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("photos", type=Path)
    parser.add_argument("--counts", type=int, nargs="+", default=[3000, 30_000])
    parser.add_argument("--arch")
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def measure(options: argparse.Namespace) -> dict[str, float]:
    """Seconds for each phase, up to the first batch of evaluation images, and the peak memory."""
    marks = {"start": time.perf_counter()}
    from cloneward.evaluation.metrics.accuracy import evaluation_images
    from cloneward.loading.inputs import open_inputs
    from cloneward.options.model import ModelOptions

    marks["imports"] = time.perf_counter()
    inputs = open_inputs(options.model, options.photos, ModelOptions(arch=options.arch))
    marks["open"] = time.perf_counter()
    images = evaluation_images(inputs.data.test)
    marks["decode"] = time.perf_counter()
    inputs.target(next(images.batches()))
    marks["query"] = time.perf_counter()
    times = list(marks.values())
    seconds = {name: marks[name] - before for name, before in zip(list(marks)[1:], times, strict=False)}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {**seconds, "total": times[-1] - times[0], "MB": peak / 1e6}


def link(photos: list[Path], count: int, folder: Path) -> None:
    for row in range(count):
        photo = photos[row * len(photos) // count]
        place = folder / photo.parent.name / f"{row}{photo.suffix}"
        place.parent.mkdir(exist_ok=True)
        try:
            os.link(photo, place)
        except OSError:  # another file system
            shutil.copy(photo, place)


def main() -> None:
    options = parse()
    if options.measure:
        print(json.dumps(measure(options)))
        return
    from cloneward.data.readers.filesystem import IMAGE_SUFFIXES
    from cloneward.devices import CPU, describe_hardware

    photos = sorted(path for path in options.photos.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
    if not photos:
        sys.exit(f"There are no photos in {options.photos}.")
    print(describe_hardware(CPU), end="\n\n")
    print(
        "| Photos | Imports, s | Opening, s | Evaluation images, s | First query, s | In all, s | Peak, MB |"
    )
    print("|--:" * 7 + "|")
    for count in options.counts:
        with TemporaryDirectory() as folder:
            link(photos, count, Path(folder))
            command = [sys.executable, __file__, options.model, folder, "--measure"]
            command += ["--arch", options.arch] if options.arch else []
            figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        print(f"| {count:,} | " + " | ".join(f"{figure:,.1f}" for figure in figures.values()) + " |")


if __name__ == "__main__":
    main()
