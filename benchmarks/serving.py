"""The runtime's size and speed, and the speed of `cloneward serve` beside MLServer's, in one run.

    make bench-serve HARDENED=OUT

OUT is the folder of benchmarks/defaults.py, which holds NAME/hardened.safetensors for the panel. Each server
is started here, listens on loopback and has one core. The clients are bare sockets that send ready-made
bytes from another core. Any reply but 200 ends the run. It needs a quiet machine.
"""

import argparse
import asyncio
import base64
import io
import json
import os
import re
import statistics
import subprocess
import sys
import time
import timeit
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import psutil
import torch
from panel import PHOTO, member
from PIL import Image

import cloneward
from cloneward.data.load import open_images
from cloneward.errors import counted
from cloneward.reporting.tables.table import Table, to_markdown
from cloneward_runtime import Shield
from cloneward_runtime.exported import Graph

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))
from peers.jpeg import JpegModel  # noqa: E402
from peers.launch import HOST, MODEL_PATH, cloneward_server, mlserver  # noqa: E402

SECONDS, ROUNDS, STALLED, PHOTOS = 1, 3, 200, 300
IMAGENET = "--mean", "0.485,0.456,0.406", "--std", "0.229,0.224,0.225"
FIRST_ANSWER = """
import sys
from cloneward_runtime import Shield
shield = Shield(sys.argv[1], sys.argv[2])
for _ in range(int(sys.argv[4])):
    shield.predict(sys.argv[3], "ann")
print(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1])
"""
HEALTH = f"GET /v2/health/ready HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode()


class Crowd(NamedTuple):
    clients: int
    images: int = 1

    def __str__(self):
        return counted(self.clients, "client") + (f", batches of {self.images}" if self.images > 1 else "")


CROWDS = Crowd(1), Crowd(8), Crowd(32)


def post(path, body, header):
    lines = [f"POST {path} HTTP/1.1", f"Host: {HOST}", f"Content-Length: {len(body)}", header]
    return "\r\n".join([*lines, "", ""]).encode() + body


def as_json(tensor, client):
    body = json.dumps({"inputs": [{"name": "images", **tensor}]}).encode()
    return post(f"{MODEL_PATH}/infer", body, f"Content-Type: application/json\r\nClient: {client}")


def as_pixels(batches, client):
    tensors = ({"datatype": "FP32", "shape": each.shape, "data": each.ravel().tolist()} for each in batches)
    return cycle(as_json(tensor, client) for tensor in tensors)


def as_tensors(files, client):
    tensors = ({"datatype": "BYTES", "shape": [1], "data": [base64.b64encode(f).decode()]} for f in files)
    return cycle(as_json(tensor, client) for tensor in tensors)


def as_bodies(files, client):
    return cycle(post("/predictions/model", file, f"Client: {client}") for file in files)


def jpegs(name, count=PHOTOS):
    """Make JPEGs at the model's size, which leaves the least work beside ours."""
    files = []
    for pixels in open_images(member(name).customers, PHOTO).sample(count, torch.Generator()).pixels:
        Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(file := io.BytesIO(), "JPEG", quality=90)
        files.append(file.getvalue())
    return files


def footprint(exported, photo, folder):
    """Install the runtime alone, and answer in new processes."""
    python = folder / "venv" / "bin" / "python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    install = [sys.executable, "-m", "pip", "--python", python, "install", "-q", ROOT / "runtime"]
    subprocess.run(install, check=True, env=os.environ | {"PYTHONPATH": ""})
    size = sum(file.lstat().st_size for file in (folder / "venv" / "lib").rglob("*"))
    (folder / "photo.jpg").write_bytes(photo)
    command = [python, "-I", "-c", FIRST_ANSWER, exported, folder / "alone", folder / "photo.jpg"]
    start = statistics.median(timeit.repeat(lambda: subprocess.check_output([*command, "1"]), number=1))
    memory = 1024 * int(subprocess.check_output([*command, "300"]))
    row = [f"{size / 1e6:.0f}", f"{memory / 1e6:.0f}", f"{start:.2f}"]
    return ["Installed, MB", "Peak memory, MB", "Seconds to the first answer"], [row]


def lone_caller(name, exported, files, folder):
    """The two take turns on each photo. The caller has a quota and a state, and is monitored."""
    shield, bare = Shield(exported, folder / name, quota=10**6, threads=1), JpegModel(member(name).model)
    calls = bare, partial(shield.predict, client="ann")
    theirs, ours = np.median([[seconds(call, file) for call in calls] for file in files], 0)
    return [name, f"{1000 * theirs:.2f}", f"{1000 * ours:.2f}", f"{theirs / ours:.2f}"]


def seconds(call, *given):
    started = time.perf_counter()
    call(*given)
    return time.perf_counter() - started


def timing_of_decoys(name, exported, images, folder):
    """A thief mixes foreign images with real ones, at random. Both kinds are decoded already."""
    shield, rng = Shield(exported, folder / f"timing-{name}", threads=1), np.random.default_rng(0)
    arrays = [np.asarray(image) for image in images]
    arrays += [rng.permutation(each.ravel()).reshape(each.shape) for each in arrays]
    arrays = [arrays[at] for at in rng.permutation(len(arrays))]
    pixels = np.stack([np.atleast_3d(each).transpose(2, 0, 1) for each in arrays])
    graph = Graph.open(exported)
    rejected = np.concatenate([graph(image[None]).rejected for image in pixels])
    taken = np.array([seconds(shield.predict, Image.fromarray(each), "eve") for each in arrays])
    true, decoys = taken[~rejected], taken[rejected]
    medians = (f"{1000 * np.median(kind):.3f}" for kind in (true, decoys))
    return [name, *medians, f"{(decoys[:, None] > true).mean():.2f}"]


async def latencies(server, messages, seconds, pause=0):
    """Be one client, who sends the next message once the last is answered."""
    reader, writer = await asyncio.open_connection(HOST, server.port)
    taken, until = [], time.perf_counter() + seconds
    async with asyncio.timeout(seconds + 30):
        while (started := time.perf_counter()) < until:
            writer.write(next(messages))
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"(?i)\ncontent-length: (\d+)", head)[1]))
            assert head.startswith(b"HTTP/1.1 200"), body
            taken.append(time.perf_counter() - started)
            await asyncio.sleep(pause * (1 + len(taken) % 7 / 7))
    writer.close()
    return taken


def requests_a_second(server, clients, seconds):
    async def together():
        return await asyncio.gather(*(latencies(server, messages, seconds) for messages in clients))

    started = time.perf_counter()
    return sum(map(len, asyncio.run(together()))) / (time.perf_counter() - started)


def side_by_side(servers, crowds):
    """Each server has a maker of each crowd's messages. They take turns, and the median round counts."""
    first, second = psutil.Process().cpu_affinity()[:2]
    for server, _ in servers.values():
        pin(server.pid, [first])
    pin(None, [second])
    rates = {}
    for name, (server, makers) in servers.items():
        for crowd in crowds:
            clients = [makers[crowd.images](f"client {number}") for number in range(crowd.clients)]
            requests_a_second(server, clients, SECONDS / 2)  # to warm up
            rates[name, crowd] = clients, []
    for _ in range(ROUNDS):
        for (name, crowd), (clients, rounds) in rates.items():
            rounds.append(crowd.images * requests_a_second(servers[name][0], clients, SECONDS))
    for pid in (None, *(server.pid for server, _ in servers.values())):
        pin(pid, [first, second])
    medians = {key: statistics.median(rounds) for key, (_, rounds) in rates.items()}
    peer = next(iter(servers))
    rows = [
        [name, *(f"{medians[name, c]:,.0f} ({medians[name, c] / medians[peer, c]:.2f})" for c in crowds)]
        for name in servers
    ]
    return ["Images a second", *map(str, crowds)], rows


@contextmanager
def three_servers(name, hardened, folder, kind, *plain_flags):
    watched = "--client-header", "Client", "--state", folder / f"served-{name}", "--quota", "100000000"
    with (
        mlserver(member(name).model, folder, kind) as theirs,
        cloneward_server(member(name).model, folder, *plain_flags) as plain,
        cloneward_server(hardened, folder, *watched) as ours,
    ):
        yield {
            "MLServer, plain": theirs,
            "cloneward, plain": plain,
            "cloneward, hardened and monitored": ours,
        }


def photo_servers(hardened, files, folder):
    with three_servers("grocery", hardened, folder, "Jpeg", *IMAGENET) as servers:
        forms = as_tensors, as_bodies, as_bodies
        pairs = zip(servers.items(), forms, strict=True)
        yield side_by_side(
            {name: (server, {1: partial(form, files)}) for (name, server), form in pairs}, CROWDS
        )
        yield asyncio.run(fairness(servers["cloneward, hardened and monitored"], files))


def digit_servers(hardened, digits, folder):
    makers = {size: partial(as_pixels, digits.split(size)[:PHOTOS]) for size in (1, 64)}
    with three_servers("mnist", hardened, folder, "Onnx", "--pixel-range", "0", "1") as servers:
        return side_by_side(
            {name: (server, makers) for name, server in servers.items()}, (*CROWDS, Crowd(4, 64))
        )


def pin(pid, cores):
    for thread in psutil.Process(pid).threads():
        psutil.Process(thread.id).cpu_affinity(cores)


async def fairness(server, files):
    named = partial(as_bodies, files)

    async def medians():
        trials = ((named("honest"), 0.05), (named("honest"), 0), (cycle([HEALTH]), 0.05))
        return [statistics.median(await latencies(server, sent, 2.5, pause)) for sent, pause in trials]

    quiet = await medians()
    stalled = [await asyncio.open_connection(HOST, server.port) for _ in range(STALLED)]
    for number, (_, writer) in enumerate(stalled):
        writer.write(next(named("flood"))[: 20 if number % 2 else 500])
    flood = asyncio.gather(*(latencies(server, named("flood"), 9) for _ in range(CROWDS[-1].clients)))
    await asyncio.sleep(0.5)
    busy = await medians()
    assert not any(reader.at_eof() for reader, _ in stalled)
    await flood
    names = ("A client who pauses between images", "A client who does not", "The health route")
    rows = [
        [name, f"{1000 * before:.1f}", f"{1000 * after:.1f}", f"{after / before:.2f}"]
        for name, before, after in zip(names, quiet, busy, strict=True)
    ]
    return ["Median latency, ms", "Alone", "In the flood", "Times"], rows


def tables(defaults, folder):
    hardened = {name: defaults / name / "hardened.safetensors" for name in ("grocery", "trashnet", "mnist")}
    exported = {name: folder / f"{name}.onnx" for name in hardened}
    for name, file in hardened.items():
        cloneward.export(file, exported[name], runtime=True)
    files = {"grocery": jpegs("grocery"), "trashnet": jpegs("trashnet", PHOTOS // 3)}
    digits = open_images(member("mnist").customers)[:1024]
    yield footprint(exported["grocery"], files["grocery"][0], folder)
    rows = [lone_caller(name, exported[name], sent, folder) for name, sent in files.items()]
    yield ["Model", "The loop, ms", "Shield, ms", "Share of the loop's rate"], rows
    images = {
        "grocery": [Image.open(io.BytesIO(file)) for file in files["grocery"]],
        "mnist": [Image.fromarray(pixels[0].numpy()) for pixels in digits.pixels],
    }
    rows = [timing_of_decoys(name, exported[name], sent, folder) for name, sent in images.items()]
    yield ["Model", "Accepted, ms", "Rejected, ms", "Chance that the rejected is slower"], rows
    yield from photo_servers(hardened["grocery"], files["grocery"], folder)
    yield digit_servers(hardened["mnist"], digits.floats(), folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path, help="the folder of benchmarks/defaults.py")
    with TemporaryDirectory() as scratch:
        for header, rows in tables(parser.parse_args().out, Path(scratch)):
            print(to_markdown(Table("", header, rows)), flush=True)


if __name__ == "__main__":
    main()
