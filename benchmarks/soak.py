"""Two replicas under load, with actors, Redis and a replica killed in turn. Every reward is checked against our own.

Usage: python -m benchmarks.soak [MINUTES]. It fails on a wrong reward, a hang, or memory that grows.
"""

import itertools
import json
import random
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from threading import Event, Lock
from typing import Any

import numpy as np
import psutil

from benchmarks.corpus import load_corpus, prepared_set, unseen_batch
from benchmarks.scoring import hinge_with, server_for
from benchmarks.servers import Program, Redis, Service
from capcritic.common.errors import CapcriticError, DeadlineError, RequestError
from capcritic.common.messages import ScoreRequest
from capcritic.reward_server.http.client import RewardClient
from capcritic.reward_server.scoring.answers import score

IMAGES, THREADS_PER_REPLICA = 1000, 4
SERVER_DEADLINE, HANG_SECONDS = 60, 65
SECONDS_BETWEEN_KILLS = 40
HINGE_SHARE, UPLOAD_SHARE = 0.05, 0.002
MOST_GROWTH = 1.05
HINGE = hinge_with({"sample": 200})


class Load:
    def __init__(self, corpus: list[list[str]]) -> None:
        self._corpus, self._embedder, self._lock = corpus, server_for(HINGE), Lock()
        self.references = {str(image): texts for image, texts in enumerate(corpus)}
        self._expected = prepared_set(self.references, "ptb", ["cider", "chrf"]).prepared(
            {"hinge": HINGE}, self._embedder
        )
        self.outcomes: Counter[str] = Counter()
        self.longest, self.stop = 0.0, Event()

    def run(self, url: str, seed: int) -> None:
        rng = random.Random(seed)
        with RewardClient(url, deadline=HANG_SECONDS, retries=0) as client:
            while not self.stop.is_set():
                started = time.monotonic()
                try:
                    outcome = self._upload(client, rng) if rng.random() < UPLOAD_SHARE else self.ask(client, rng)
                except CapcriticError as error:
                    cause = "error: " + re.findall(r"\((\w+:? ?[A-Za-z ]{0,50})|$", str(error))[0]
                    waited = isinstance(error, DeadlineError) and time.monotonic() - started > SERVER_DEADLINE
                    outcome = "HANG" if waited else f"WRONG {error}" if isinstance(error, RequestError) else cause
                    time.sleep(0.5)
                with self._lock:
                    self.outcomes[outcome] += 1
                    self.longest = max(self.longest, time.monotonic() - started)

    def ask(self, client: RewardClient, rng: random.Random, hinge_share: float = HINGE_SHARE) -> str:
        rewards = {"cider": 1.0, "chrf": 1.0} | ({"hinge": 1.0} if rng.random() < hinge_share else {})
        pairs = [*zip(*unseen_batch(self._corpus, set(), rng), strict=True)][: 5 if "hinge" in rewards else None]
        # Each caption has a word that the server has never seen.
        items: list[Any] = [{"image_id": str(at), "captions": [f"{text} x{rng.random()}"]} for at, text in pairs]
        answer = client.score(items, rewards=rewards)
        expected = score(ScoreRequest(items=items, reference_set=None, rewards=rewards), self._expected, self._embedder)
        theirs, ours = (np.array([item.rewards for item in each.items]) for each in (answer, expected))
        gap = np.abs(theirs - ours).max()
        return f"right: {' + '.join(rewards)}" if gap <= 1e-5 * ("hinge" in rewards) else "WRONG reward"

    def _upload(self, client: RewardClient, rng: random.Random) -> str:
        name = client.create_set({"a": f"one {rng.random()}", "b": "two"}).reference_set
        answer = client.score([{"image_id": "b", "captions": ["two"]}], reference_set=name, rewards={"rouge_l": 1})
        client.delete_set(name)
        return "right: a set created, used and deleted" if answer.items[0].rewards == [1] else "WRONG set"


def restart(program: Program) -> None:
    program.kill()
    time.sleep(5)
    program.start()


def mebibytes(program: Program) -> float:
    return psutil.Process(program.process.pid).memory_full_info().uss / 2**20


def main() -> int:
    seconds = 60 * float(sys.argv[1] if len(sys.argv) > 1 else 10)
    load = Load(load_corpus(None, random.Random(0))[1][:IMAGES])
    with ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        (file := folder / "references.json").write_text(json.dumps(load.references))
        redis = running.enter_context(Redis(folder / "redis"))
        flags = ["--references", file, "--redis", redis.url, "--rewards", "cider,hinge", "--deadline", SERVER_DEADLINE]
        flags += ["--set", f"hinge.sample={HINGE.settings.sample}", "--embedding-cache-mib", 4]
        on_ray = running.enter_context(Service(folder / "ray", *flags, "--ray", "local", "--reward-actors", 2))
        other = running.enter_context(Service(folder / "other", *flags))
        kills: dict[str, Callable[[], None]] = {
            "a reward actor": lambda: on_ray.actors("RewardActor")[0].kill(),
            "the embedding actor": lambda: on_ray.actors("ModelActor")[0].kill(),
            "Redis": lambda: restart(redis),
            "the other replica": lambda: restart(other),
        }
        threads = running.enter_context(ThreadPoolExecutor(2 * THREADS_PER_REPLICA))
        running.callback(load.stop.set)
        urls = [on_ray.url, other.url] * THREADS_PER_REPLICA
        loops = [threads.submit(load.run, url, seed) for seed, url in enumerate(urls)]
        started, memory = time.monotonic(), []
        for name, kill in itertools.cycle(kills.items()):
            time.sleep(SECONDS_BETWEEN_KILLS)
            memory.append(mebibytes(on_ray))
            elapsed, actors = time.monotonic() - started, on_ray.actors("RewardActor")
            sizes = ", ".join(f"{actor.memory_full_info().uss / 2**20:.0f}" for actor in actors)
            print(f"{elapsed:4.0f} s: server {memory[-1]:.0f} MiB, its reward actors {sizes}", end="", flush=True)
            if elapsed > seconds:
                break
            print(f"; killing {name}", flush=True)
            kill()
        load.stop.set()
        for loop in loops:
            loop.result()
        for url in set(urls):  # Both have recovered by themselves.
            load.outcomes[load.ask(RewardClient(url), random.Random(0), hinge_share=1)] += 1

    growth = memory[-1] / memory[len(memory) // 4]
    print("\n", *(f"{count:8,} {outcome}" for outcome, count in load.outcomes.most_common()), sep="\n")
    print(f"\nLongest request: {load.longest:.1f} s. The server's memory, against a quarter in: {growth:.3f} times.")
    return int(growth > MOST_GROWTH or any(outcome.startswith(("WRONG", "HANG")) for outcome in load.outcomes))


if __name__ == "__main__":
    sys.exit(main())
