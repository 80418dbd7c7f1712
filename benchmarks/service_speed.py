"""POST /v1/score against the same FastAPI route around pycocoevalcap, each server held to one core.

Usage: python -m benchmarks.service_speed [DATA]. Without DATA: Flickr8k from ../shared/data, or else generated text.
"""

import asyncio
import itertools
import json
import os
import random
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.corpus import IMAGES, SAMPLES, load_corpus, unseen_batch
from benchmarks.servers import Program, Service, free_port

CONNECTIONS = (1, 32, 256)
SECONDS = 4
BATCHES = 400
HEALTH = b"GET /healthz HTTP/1.1\r\nHost: bench\r\n\r\n"

Items = list[dict[str, object]]


def posted(items: Items, route: str = "score", **options: object) -> bytes:
    body = json.dumps({"items": items, **options}).encode()
    head = f"POST /v1/{route} HTTP/1.1\r\nHost: bench\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n".encode() + body


async def drive(port: int, requests: Iterator[bytes], connections: int) -> tuple[float, list[float]]:
    """Requests a second, and each one's time. Raw sockets, since an HTTP library would be slower than the server."""
    streams = [await asyncio.open_connection("127.0.0.1", port) for _ in range(connections)]
    started, seconds = time.perf_counter(), []

    async def keep_asking(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while (sent := time.perf_counter()) < started + SECONDS:
            writer.write(next(requests))
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
            if not head.startswith(b"HTTP/1.1 200"):
                raise RuntimeError(head + body)
            seconds.append(time.perf_counter() - sent)
        writer.close()

    await asyncio.gather(*itertools.starmap(keep_asking, streams))
    return len(seconds) / (time.perf_counter() - started), seconds


def percentiles(seconds: list[float]) -> str:
    return "".join(f"{1000 * each:10.1f}" for each in np.percentile(seconds, (50, 99)))


async def compare(ours: int, peer: int, batches: list[Items]) -> None:
    singles = [[{**item, "captions": item["captions"][:1]}] for batch in batches for item in batch]  # type: ignore[index]
    print(
        f"{'captions':>8}{'connections':>12}  {'server':14}{'captions/s':>11}{'p50 ms':>10}{'p99 ms':>10}{'ratio':>8}"
    )
    for size, bodies in {IMAGES * SAMPLES: batches, 1: singles}.items():
        requests = itertools.cycle([*map(posted, bodies)])
        for connections in CONNECTIONS:
            results = {"pycocoevalcap": await drive(peer, requests, connections)}
            if size == 1:
                results["empty route"] = await drive(peer, itertools.repeat(posted(bodies[0], "empty")), connections)
            results["capcritic"] = await drive(ours, requests, connections)
            for name, (rate, seconds) in results.items():
                ratio = rate / results["pycocoevalcap"][0]
                print(f"{size:8}{connections:12}  {name:14}{size * rate:11,.0f}{percentiles(seconds)}{ratio:8.1f}")


async def beside_embedding(port: int, batches: list[Items]) -> None:
    cider = itertools.cycle([*map(posted, batches)])
    slow = (posted([*itertools.chain(*batches[at : at + 4])], rewards={"hinge": 1}) for at in range(0, BATCHES, 4))
    print(f"\n{'one connection each':52}{'p50 ms':>10}{'p99 ms':>10}")
    for name, requests in {"/healthz": itertools.repeat(HEALTH), "CIDEr-D, 250 captions": cider}.items():
        print(f"{name + ', alone':52}{percentiles((await drive(port, requests, 1))[1])}")
        (_, seconds), (_, hinge) = await asyncio.gather(drive(port, requests, 1), drive(port, slow, 1))
        print(f"{name + f', beside a hinge request of {hinge[0]:.0f} s':52}{percentiles(seconds)}")


def main() -> None:
    rng = random.Random(0)
    name, corpus = load_corpus(Path(sys.argv[1]) if len(sys.argv) > 1 else None, rng)
    seen = {text for texts in corpus for text in texts}
    batches: list[Items] = []
    for images, texts in (unseen_batch(corpus, seen, rng) for _ in range(BATCHES)):
        starts = range(0, len(images), SAMPLES)
        batches.append([{"image_id": str(images[at]), "captions": texts[at : at + SAMPLES]} for at in starts])

    first, *other_cores = sorted(os.sched_getaffinity(0))
    with ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        (file := folder / "references.json").write_text(json.dumps(dict(enumerate(corpus))))
        os.sched_setaffinity(0, [first])  # The servers inherit it.
        ours = running.enter_context(Service(folder / "ours", "--references", file, "--rewards", "cider,hinge"))
        command = [
            sys.executable,
            str(Path(__file__).with_name("peer_service.py")),
            str(file),
            str(port := free_port()),
        ]
        running.enter_context(Program(command, folder / "peer", "Uvicorn running", {}))
        os.sched_setaffinity(0, other_cores or [first])
        print(f"{name}: {len(corpus):,} images. Each row sends requests for {SECONDS} seconds, and awaits them all.\n")
        asyncio.run(compare(ours.port, port, batches))
        asyncio.run(beside_embedding(ours.port, batches))


if __name__ == "__main__":
    main()
