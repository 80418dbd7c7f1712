"""Times the local judge against a plain transformers loop, and counts the remote judge's calls in flight.

Usage: python -m benchmarks.fact_check.speed

The photos are random pixels, since what they show does not change the cost.
"""

import asyncio
import io
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

import capcritic
from capcritic.common.awaiting import wait_for
from capcritic.embedder.pretrained import loading_model
from capcritic.embedder.questions.models import DEFAULT_JUDGE
from capcritic.reward_server.rewards.fact_check.claims import split_into_claims

CLAIMS_PER_PHOTO = 16
LOCAL_ROUNDS = 3
LATENCY_SECONDS = 1.0
CONCURRENCY_LIMITS = (16, 64)
CALLS_PER_SLOT = 12

_SUBJECTS = ["A brown dog", "A woman in a red coat", "Two small children", "An old man with a hat"]
_PREDICATES = ["can be seen on the grass", "stood beside a wooden fence", "ran along the beach", "sat under a tree"]
_CANDIDATES = [{"token": "Yes", "logprob": -0.1}, {"token": "No", "logprob": -2.4}]
_CHOICE = {"message": {"content": "Yes"}, "logprobs": {"content": [{"token": "Yes", "top_logprobs": _CANDIDATES}]}}


def random_photo(seed: int) -> bytes:
    pixels = np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).resize((640, 480)).save(file, "JPEG")
    return file.getvalue()


def new_caption(number: int) -> str:
    """Returns a caption of 16 claims, none of which any cache has seen."""
    sentences = [f"{subject} {predicate} at {number}." for subject in _SUBJECTS for predicate in _PREDICATES]
    caption = " ".join(sentences)
    assert len(split_into_claims(caption)) == CLAIMS_PER_PHOTO
    return caption


class PlainLoop:
    """Asks the same model one question at a time, without tiling, as a user of transformers would."""

    def __init__(self) -> None:
        with loading_model(DEFAULT_JUDGE, "a judge"):
            self._processor: Any = transformers.AutoProcessor.from_pretrained(DEFAULT_JUDGE, do_image_splitting=False)
            self._model: Any = transformers.AutoModelForImageTextToText.from_pretrained(DEFAULT_JUDGE, dtype="float32")

    @torch.inference_mode()
    def check(self, caption: str, photo: bytes) -> None:
        image = Image.open(io.BytesIO(photo))
        for claim in split_into_claims(caption):
            question = f'Does this image show "{claim.text}"? Answer yes or no.'
            turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
            prompt = self._processor.apply_chat_template([turn], add_generation_prompt=True)
            self._model(**self._processor(text=prompt, images=[image], return_tensors="pt"), logits_to_keep=1)


def time_local_judges() -> None:
    plain_loop = PlainLoop()
    scorers = {
        "fact_check": capcritic.Scorer(rewards="fact_check"),
        "its judge alone": capcritic.Scorer(rewards="fact_check", fact_check={"matcher": "none"}),
        "fact_check in int8": capcritic.Scorer(rewards="fact_check", fact_check={"precision": "int8"}),
    }
    for scorer in scorers.values():
        scorer.score(["A warm-up."], images=[random_photo(LOCAL_ROUNDS)])

    seconds: dict[str, list[float]] = {title: [] for title in ["plain loop", *scorers]}
    for number in range(LOCAL_ROUNDS):
        caption = new_caption(number)
        photo = random_photo(number)
        for title, rounds in seconds.items():
            started = time.perf_counter()
            if title in scorers:
                scorers[title].score([caption], images=[photo])
            else:
                plain_loop.check(caption, photo)
            rounds.append(time.perf_counter() - started)

    print(
        f"{CLAIMS_PER_PHOTO} claims a photo, {torch.get_num_threads()} thread(s)\n{'':20}{'s a photo':>10}{'ratio':>8}"
    )
    for title, rounds in seconds.items():
        print(f"{title:20}{median(rounds):10.2f}{median(seconds['plain loop']) / median(rounds):8.1f}", flush=True)


class SlowServer:
    """Answers "Yes" to everything after a delay, and adds up the time that calls have spent in it."""

    def __init__(self) -> None:
        self.latency = 0.0
        self.busy_seconds = 0.0

    @contextmanager
    def running(self) -> Iterator[str]:
        server = wait_for(asyncio.start_server(self._serve_connection, "127.0.0.1", 0, backlog=1024))
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        server.get_loop().call_soon_threadsafe(server.close)

    async def _serve_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        body = json.dumps({"choices": [_CHOICE]}).encode()
        with suppress(asyncio.IncompleteReadError):
            while True:
                headers = (await reader.readuntil(b"\r\n\r\n")).lower()
                length = headers.partition(b"content-length:")[2].partition(b"\r\n")[0]
                await reader.readexactly(int(length or 0))
                await asyncio.sleep(self.latency)
                self.busy_seconds += self.latency
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))


def count_calls_in_flight(limit: int) -> None:
    """Prints the mean share of the allowed calls that were in the server, over one whole request."""
    photo_count = limit * CALLS_PER_SLOT // CLAIMS_PER_PHOTO
    captions = [new_caption(number) for number in range(photo_count)]
    photos = [random_photo(number) for number in range(photo_count)]

    server = SlowServer()
    with server.running() as url:
        scorer = capcritic.Scorer(rewards="fact_check", fact_check={"url": url, "concurrency": limit})
        server.latency = LATENCY_SECONDS
        started = time.perf_counter()
        scorer.score(captions, images=photos)
        mean_in_flight = server.busy_seconds / (time.perf_counter() - started)
    print(f"A server with a latency of {LATENCY_SECONDS:g} s: {mean_in_flight / limit:.1%} of {limit} calls in flight")


def main() -> None:
    with TemporaryDirectory() as cache:
        os.environ["CAPCRITIC_CACHE"] = cache
        for limit in CONCURRENCY_LIMITS:
            count_calls_in_flight(limit)
    time_local_judges()


if __name__ == "__main__":
    main()
