"""Times POST /v1/score against a FastAPI route that wraps pycocoevalcap. Each server is pinned to one core.

Usage: python -m benchmarks.service_speed [DATA]

Without DATA, the corpus is Flickr8k from ../shared/data, or generated text if that is absent.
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
from typing import Any, NamedTuple

import numpy as np

from benchmarks.corpus import IMAGES_PER_BATCH, SAMPLES_PER_IMAGE, Corpus, draw_unseen_batch, load_corpus
from benchmarks.servers import ServerProcess, Service, free_port

CONNECTION_COUNTS = (1, 32, 256)
SECONDS_PER_ROW = 4
BATCH_COUNT = 400
BATCHES_PER_HINGE_REQUEST = 4
HEALTH_REQUEST = b"GET /healthz HTTP/1.1\r\nHost: bench\r\n\r\n"

Items = list[dict[str, Any]]
"""The items of one scoring request."""


class LoadResult(NamedTuple):
    """The measurements of one load test."""

    requests_per_second: float
    latencies: list[float]
    """The time that each request took, in seconds."""


def encode_request(items: Items, route: str = "score", **options: object) -> bytes:
    """Returns the bytes of an HTTP request that posts these items to /v1/ROUTE."""
    body = json.dumps({"items": items, **options}).encode()
    head = f"POST /v1/{route} HTTP/1.1\r\nHost: bench\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n".encode() + body


async def run_load_test(port: int, requests: Iterator[bytes], connections: int) -> LoadResult:
    """Sends requests back to back on each connection for `SECONDS_PER_ROW` seconds, and waits for every response.

    It uses raw sockets, because an HTTP library would be slower than the server that it measures.
    """
    streams = [await asyncio.open_connection("127.0.0.1", port) for _ in range(connections)]
    latencies = []
    started_at = time.perf_counter()

    async def send_requests(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while True:
            sent_at = time.perf_counter()
            if sent_at >= started_at + SECONDS_PER_ROW:
                break
            writer.write(next(requests))
            head = await reader.readuntil(b"\r\n\r\n")
            content_length = int(re.findall(rb"content-length: (\d+)", head)[0])
            body = await reader.readexactly(content_length)
            if not head.startswith(b"HTTP/1.1 200"):
                raise RuntimeError(head + body)
            latencies.append(time.perf_counter() - sent_at)
        writer.close()

    senders = [send_requests(reader, writer) for reader, writer in streams]
    await asyncio.gather(*senders)
    elapsed_seconds = time.perf_counter() - started_at
    return LoadResult(len(latencies) / elapsed_seconds, latencies)


def format_latencies(result: LoadResult) -> str:
    """Returns the median and the 99th percentile of the latencies, in milliseconds, as two columns of a table."""
    p50, p99 = np.percentile(result.latencies, (50, 99))
    return f"{1000 * p50:10.1f}{1000 * p99:10.1f}"


def single_caption_requests(batches: list[Items]) -> list[Items]:
    """Returns the items of one request for each image in the batches, with only that image's first caption."""
    requests = []
    for batch in batches:
        for item in batch:
            requests.append([{**item, "captions": item["captions"][:1]}])
    return requests


async def compare_with_peer(capcritic_port: int, peer_port: int, batches: list[Items]) -> None:
    """Prints the throughput and latency of both servers, for whole batches and for single captions."""
    print(
        f"{'captions':>8}{'connections':>12}  {'server':14}{'captions/s':>11}{'p50 ms':>10}{'p99 ms':>10}{'ratio':>8}"
    )
    workloads = {IMAGES_PER_BATCH * SAMPLES_PER_IMAGE: batches, 1: single_caption_requests(batches)}
    for caption_count, request_items in workloads.items():
        requests = itertools.cycle([encode_request(items) for items in request_items])
        for connections in CONNECTION_COUNTS:
            peer_result = await run_load_test(peer_port, requests, connections)
            results = {"pycocoevalcap": peer_result}
            if caption_count == 1:
                # The peer's route that does nothing shows the cost of FastAPI alone.
                empty_requests = itertools.repeat(encode_request(request_items[0], route="empty"))
                results["empty route"] = await run_load_test(peer_port, empty_requests, connections)
            results["capcritic"] = await run_load_test(capcritic_port, requests, connections)

            for server_name, result in results.items():
                captions_per_second = caption_count * result.requests_per_second
                speedup = result.requests_per_second / peer_result.requests_per_second
                print(
                    f"{caption_count:8}{connections:12}  {server_name:14}"
                    f"{captions_per_second:11,.0f}{format_latencies(result)}{speedup:8.1f}"
                )


def generate_hinge_requests(batches: list[Items]) -> Iterator[bytes]:
    """Yields large requests for the hinge reward. None is repeated, so the server has to embed every caption."""
    for start in range(0, len(batches), BATCHES_PER_HINGE_REQUEST):
        items = []
        for batch in batches[start : start + BATCHES_PER_HINGE_REQUEST]:
            items.extend(batch)
        yield encode_request(items, rewards={"hinge": 1})


async def measure_latency_during_embedding(port: int, batches: list[Items]) -> None:
    """Prints the latency of quick requests, both alone and while the server embeds captions for the hinge reward."""
    quick_workloads: dict[str, Iterator[bytes]] = {
        "/healthz": itertools.repeat(HEALTH_REQUEST),
        "CIDEr-D, 250 captions": itertools.cycle([encode_request(batch) for batch in batches]),
    }
    hinge_requests = generate_hinge_requests(batches)

    print(f"\n{'one connection each':52}{'p50 ms':>10}{'p99 ms':>10}")
    for name, requests in quick_workloads.items():
        result_alone = await run_load_test(port, requests, connections=1)
        label = f"{name}, alone"
        print(f"{label:52}{format_latencies(result_alone)}")

        result_under_load, hinge_result = await asyncio.gather(
            run_load_test(port, requests, connections=1), run_load_test(port, hinge_requests, connections=1)
        )
        label = f"{name}, beside a hinge request of {hinge_result.latencies[0]:.0f} s"
        print(f"{label:52}{format_latencies(result_under_load)}")


def generate_batches(corpus: Corpus, rng: random.Random) -> list[Items]:
    """Returns `BATCH_COUNT` batches of captions. No caption is a reference or is repeated, so no cache can help."""
    seen_captions = set(itertools.chain.from_iterable(corpus))
    batches = []
    for _ in range(BATCH_COUNT):
        images, captions = draw_unseen_batch(corpus, seen_captions, rng)
        items = []
        for start in range(0, len(images), SAMPLES_PER_IMAGE):
            items.append({"image_id": str(images[start]), "captions": captions[start : start + SAMPLES_PER_IMAGE]})
        batches.append(items)
    return batches


def main() -> None:
    """Starts both servers, and prints the two tables."""
    rng = random.Random(0)
    data_path = Path(sys.argv[1]) if len(sys.argv) > 1 else None
    corpus_name, corpus = load_corpus(data_path, rng)
    batches = generate_batches(corpus, rng)

    server_core, *other_cores = sorted(os.sched_getaffinity(0))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        references_file = folder / "references.json"
        references_file.write_text(json.dumps(dict(enumerate(corpus))))

        # The servers inherit this process's CPU affinity. Once they have started, it moves to the other cores.
        os.sched_setaffinity(0, [server_core])
        service = Service(folder / "capcritic", "--references", references_file, "--rewards", "cider,hinge")
        stack.enter_context(service)
        peer_port = free_port()
        peer_script = Path(__file__).with_name("peer_service.py")
        peer_command = [sys.executable, str(peer_script), str(references_file), str(peer_port)]
        stack.enter_context(ServerProcess(peer_command, folder / "peer", "Uvicorn running", {}))
        os.sched_setaffinity(0, other_cores or [server_core])

        print(
            f"{corpus_name}: {len(corpus):,} images. "
            f"Each row sends requests for {SECONDS_PER_ROW} seconds, and awaits them all.\n"
        )
        asyncio.run(compare_with_peer(service.port, peer_port, batches))
        asyncio.run(measure_latency_during_embedding(service.port, batches))


if __name__ == "__main__":
    main()
