"""`cloneward serve` under steady load, and its speed beside MLServer's on the same ONNX model.

Run it with `make bench-serve [MODEL=file.onnx]`. It prints Markdown. Both servers are started here,
listen on loopback and compute on one thread. The clients are bare sockets that send ready-made bytes,
so that the servers are what is measured.
"""

import argparse
import asyncio
import json
import re
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch
from peers.launch import HOST, MODEL_PATH, Server, cloneward_server, mlserver

import cloneward
from cloneward.devices import CPU, describe_hardware
from cloneward.models.zoo import build_network
from cloneward.randomness import generator
from cloneward.shape import ImageShape
from cloneward.targets.network import NetworkTarget

CLIENTS = 32
LOADS = ((1, 1), (1, CLIENTS), (64, 1), (64, 4))
"""Images a request, and clients."""


@dataclass
class Count:
    answered: int = 0
    errors: int = 0


def request(shape: ImageShape, batch: int, binary: bool = False) -> bytes:
    pixels = torch.rand(batch, *shape, generator=generator("benchmark")).numpy()
    tensor = {"name": "images", "datatype": "FP32", "shape": pixels.shape}
    tensor |= (
        {"parameters": {"binary_data_size": pixels.nbytes}} if binary else {"data": pixels.ravel().tolist()}
    )
    head = json.dumps({"inputs": [tensor]}).encode()
    body = head + pixels.tobytes() * binary
    form = f"Inference-Header-Content-Length: {len(head)}" if binary else "Content-Type: application/json"
    lines = [f"POST {MODEL_PATH}/infer HTTP/1.1", f"Host: {HOST}", f"Content-Length: {len(body)}", form]
    return "\r\n".join([*lines, "", ""]).encode() + body


async def client(server: Server, message: bytes, until: float, count: Count) -> None:
    reader, writer = await asyncio.open_connection(HOST, server.port)
    try:
        while time.perf_counter() < until:
            writer.write(message)
            head = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(re.search(rb"(?i)\ncontent-length: (\d+)", head)[1]))
            if head.startswith(b"HTTP/1.1 200"):
                count.answered += 1
            else:
                count.errors += 1
    except (OSError, asyncio.IncompleteReadError):
        count.errors += 1
    finally:
        writer.close()


async def load(server: Server, messages: list[bytes], seconds: float, count: Count) -> float:
    """One client a message, each sending it again as soon as it is answered. Gives the time taken."""
    started = time.perf_counter()
    async with asyncio.timeout(seconds + 30):
        await asyncio.gather(*(client(server, message, started + seconds, count) for message in messages))
    return time.perf_counter() - started


async def images_a_second(server: Server, message: bytes, batch: int, clients: int, seconds: float) -> str:
    await load(server, [message] * clients, seconds / 10, Count())
    count = Count()
    taken = await load(server, [message] * clients, seconds, count)
    return f"{count.answered * batch / taken:,.0f}" + (f" ({count.errors} errors)" if count.errors else "")


async def compare(ours: Server, theirs: Server, shape: ImageShape, seconds: float) -> None:
    print("| Batch | Clients | MLServer, JSON | cloneward, JSON | cloneward, binary |\n|--:|--:|--:|--:|--:|")
    for batch, clients in LOADS:
        cells = [
            await images_a_second(server, request(shape, batch, binary), batch, clients, seconds)
            for server, binary in ((theirs, False), (ours, False), (ours, True))
        ]
        print(f"| {batch} | {clients} | {' | '.join(cells)} |")


async def soak(server: Server, shape: ImageShape, seconds: float) -> int:
    kinds = [request(shape, batch, binary) for batch in (1, 8) for binary in (False, True)]
    count, process = Count(), psutil.Process(server.pid)
    running = asyncio.create_task(load(server, kinds * (CLIENTS // len(kinds)), seconds, count))
    print("| Seconds | Requests answered | Errors | Resident MiB |\n|--:|--:|--:|--:|")
    for step in range(1, 7):
        await (running if step == 6 else asyncio.sleep(seconds / 6))
        memory = process.memory_info().rss / 2**20
        print(f"| {seconds * step / 6:.3g} | {count.answered:,} | {count.errors} | {memory:.1f} |")
    return count.errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", type=Path, help="takes float32 NCHW; default: an untrained LeNet-5"
    )
    parser.add_argument("--soak", type=float, default=60, help="seconds of steady load")
    parser.add_argument("--cell", type=float, default=2.5, help="seconds for each speed")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = arguments.model or folder / "lenet5.onnx"
        if arguments.model is None:
            shape = ImageShape(1, 28, 28)
            cloneward.export(
                NetworkTarget(build_network("lenet5", shape, 10, generator(0)), "lenet5", shape, 10), model
            )
        shape = cloneward.load(model).shape
        with cloneward_server(model, folder) as ours:
            print(f"Images a second for {model.name} ({shape}), on {describe_hardware(CPU)}:\n")
            with mlserver(model, folder) as theirs:
                asyncio.run(compare(ours, theirs, shape, arguments.cell))
            print(f"\n{CLIENTS} clients, with batches of 1 and 8 in JSON and binary:\n")
            errors = asyncio.run(soak(ours, shape, arguments.soak))
    raise SystemExit(errors > 0)


if __name__ == "__main__":
    main()
