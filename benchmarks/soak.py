"""Measures whether the reward service stays correct under load while its parts are killed, against local scoring.

Two replicas share one Redis, and one of them scores on Ray. A reward actor, the embedding actor, Redis and the other
replica are killed in turn. Every reward is compared with one computed in this process. The benchmark fails on a wrong
reward, on a request that hangs, or if the server's memory grows.

Usage: python -m benchmarks.soak [MINUTES], or `make soak`.
"""

import itertools
import json
import random
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from threading import Event, Lock
from typing import Any, NamedTuple

import numpy as np
import psutil

from benchmarks.corpus import Corpus, draw_unseen_batch, load_corpus, prepare_reference_set
from benchmarks.scoring import make_hinge_reward, make_model_server
from benchmarks.servers import Redis, ServerProcess, Service
from capcritic.common.errors import CapcriticError, DeadlineError, RequestError
from capcritic.common.messages import ScoreRequest
from capcritic.reward_server.http.client import RewardClient
from capcritic.reward_server.scoring.answers import score
from capcritic.reward_server.scoring.prepared_set import prepare_set

DEFAULT_MINUTES = 10
IMAGES = 1000
THREADS_PER_REPLICA = 4
SERVER_DEADLINE_SECONDS = 60
# A client waits longer than the server's own deadline, so a request that times out in the client has hung.
CLIENT_DEADLINE_SECONDS = 65
SECONDS_BETWEEN_KILLS = 40
RESTART_DELAY_SECONDS = 5
HINGE_REQUEST_FRACTION = 0.05
UPLOAD_REQUEST_FRACTION = 0.002
# `hinge` runs a model, so its requests are kept small.
CAPTIONS_PER_HINGE_REQUEST = 5
# A model's output varies slightly with its batch. The n-gram rewards must match exactly.
HINGE_TOLERANCE = 1e-5
MAX_MEMORY_GROWTH = 1.05
HINGE = make_hinge_reward({"sample": 200})


class LoadGenerator:
    """Sends requests to the service from several threads, checks the responses, and counts the outcomes."""

    def __init__(self, corpus: Corpus) -> None:
        self.references = {str(image): captions for image, captions in enumerate(corpus)}
        self.outcomes: Counter[str] = Counter()
        """The number of requests with each outcome. An outcome that starts with WRONG or HANG fails the benchmark."""
        self.longest_request_seconds = 0.0
        self.stop = Event()

        self._corpus = corpus
        self._lock = Lock()
        self._local_models = make_model_server(HINGE)
        ngram_set = prepare_reference_set(self.references, tokenizer="ptb", rewards=["cider", "chrf"])
        hinge_set = prepare_set(ngram_set.data, {"hinge": HINGE}, self._local_models)
        self._local_set = ngram_set.with_rewards(hinge_set.rewards)

    def send_until_stopped(self, url: str, seed: int) -> None:
        """Sends one request after another to a replica, without retries, until `stop` is set."""
        rng = random.Random(seed)
        with RewardClient(url, deadline=CLIENT_DEADLINE_SECONDS, retries=0) as client:
            while not self.stop.is_set():
                started = time.monotonic()
                try:
                    if rng.random() < UPLOAD_REQUEST_FRACTION:
                        outcome = self._check_upload(client, rng)
                    else:
                        outcome = self.check_scores(client, rng)
                except CapcriticError as error:
                    outcome = classify_error(error, waited_seconds=time.monotonic() - started)
                    time.sleep(0.5)

                with self._lock:
                    self.outcomes[outcome] += 1
                    self.longest_request_seconds = max(self.longest_request_seconds, time.monotonic() - started)

    def check_scores(
        self, client: RewardClient, rng: random.Random, hinge_probability: float = HINGE_REQUEST_FRACTION
    ) -> str:
        """Scores a batch of new captions on the server and in this process, and returns the outcome."""
        with_hinge = rng.random() < hinge_probability
        images, captions = draw_unseen_batch(self._corpus, set(), rng)

        rewards = {"cider": 1.0, "chrf": 1.0}
        tolerance = 0.0
        if with_hinge:
            rewards["hinge"] = 1.0
            tolerance = HINGE_TOLERANCE
            images = images[:CAPTIONS_PER_HINGE_REQUEST]
            captions = captions[:CAPTIONS_PER_HINGE_REQUEST]

        # Each caption gets a word that the server has never seen, so that a cache that grows without limit would show.
        items: list[Any] = [
            {"image_id": str(image), "captions": [f"{caption} x{rng.random()}"]}
            for image, caption in zip(images, captions, strict=True)
        ]
        response = client.score(items, rewards=rewards)
        local_request = ScoreRequest(items=items, reference_set=None, rewards=rewards)
        expected = score(local_request, self._local_set, self._local_models)

        served_rewards = np.array([item.rewards for item in response.items])
        expected_rewards = np.array([item.rewards for item in expected.items])
        if np.abs(served_rewards - expected_rewards).max() <= tolerance:
            return f"right: {' + '.join(rewards)}"
        return "WRONG reward"

    def _check_upload(self, client: RewardClient, rng: random.Random) -> str:
        """Creates a reference set, scores a caption against it and deletes it, and returns the outcome."""
        name = client.create_set({"a": f"one {rng.random()}", "b": "two"}).reference_set
        response = client.score([{"image_id": "b", "captions": ["two"]}], reference_set=name, rewards={"rouge_l": 1})
        client.delete_set(name)

        if response.items[0].rewards == [1]:
            return "right: a set created, used and deleted"
        return "WRONG set"


def classify_error(error: CapcriticError, waited_seconds: float) -> str:
    """Returns the outcome that a failed request is counted under."""
    if isinstance(error, DeadlineError) and waited_seconds > SERVER_DEADLINE_SECONDS:
        return "HANG"
    if isinstance(error, RequestError):
        # Every request is valid, so the server is wrong to reject one.
        return f"WRONG {error}"

    # The client's message gives the cause in brackets. Only its first words are kept, so that like errors add up.
    cause = re.search(r"\((\w+:? ?[A-Za-z ]{0,50})", str(error))
    return "error: " + (cause[1] if cause else "")


class Deployment(NamedTuple):
    """The servers under test."""

    redis: Redis
    ray_replica: Service
    """The replica that scores on Ray. Only its actors are killed, so its memory can be followed throughout."""
    other_replica: Service


def start_deployment(references: dict[str, list[str]], cleanup: ExitStack) -> Deployment:
    """Starts Redis and the two replicas in a temporary folder. They stop when `cleanup` closes."""
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    references_file = folder / "references.json"
    references_file.write_text(json.dumps(references))

    redis = cleanup.enter_context(Redis(folder / "redis"))
    flags = [
        f"--references={references_file}",
        f"--redis={redis.url}",
        "--rewards=cider,hinge",
        f"--deadline={SERVER_DEADLINE_SECONDS}",
        f"--set=hinge.sample={HINGE.settings.sample}",
        "--embedding-cache-mib=4",
    ]
    ray_replica = cleanup.enter_context(Service(folder / "ray", *flags, "--ray=local", "--reward-actors=2"))
    other_replica = cleanup.enter_context(Service(folder / "other", *flags))
    return Deployment(redis, ray_replica, other_replica)


def restart(program: ServerProcess) -> None:
    """Kills a server, and starts it again after a short outage."""
    program.kill()
    time.sleep(RESTART_DELAY_SECONDS)
    program.start()


def private_memory_mib(process: psutil.Process) -> float:
    """Returns the memory that a process shares with no other (its USS), in MiB."""
    return process.memory_full_info().uss / 2**20


def kill_parts_in_turn(deployment: Deployment, seconds: float) -> list[float]:
    """Kills one part of the deployment after another for `seconds`, and returns the Ray replica's memory readings."""
    ray_replica = deployment.ray_replica
    faults: dict[str, Callable[[], None]] = {
        "a reward actor": lambda: ray_replica.actors("RewardActor")[0].kill(),
        "the embedding actor": lambda: ray_replica.actors("ModelActor")[0].kill(),
        "Redis": lambda: restart(deployment.redis),
        "the other replica": lambda: restart(deployment.other_replica),
    }

    started = time.monotonic()
    memory_readings = []
    for target, kill in itertools.cycle(faults.items()):
        time.sleep(SECONDS_BETWEEN_KILLS)
        server_mib = private_memory_mib(psutil.Process(ray_replica.process.pid))
        memory_readings.append(server_mib)

        elapsed = time.monotonic() - started
        actor_sizes = ", ".join(f"{private_memory_mib(actor):.0f}" for actor in ray_replica.actors("RewardActor"))
        print(f"{elapsed:4.0f} s: server {server_mib:.0f} MiB, its reward actors {actor_sizes}", end="", flush=True)
        if elapsed > seconds:
            break

        print(f"; killing {target}", flush=True)
        kill()
    return memory_readings


def run_soak(load: LoadGenerator, seconds: float) -> list[float]:
    """Puts a new deployment under load while its parts are killed, and returns the Ray replica's memory readings."""
    with ExitStack() as cleanup:
        deployment = start_deployment(load.references, cleanup)
        urls = [deployment.ray_replica.url, deployment.other_replica.url]

        thread_urls = urls * THREADS_PER_REPLICA
        threads = cleanup.enter_context(ThreadPoolExecutor(len(thread_urls)))
        cleanup.callback(load.stop.set)
        senders = [threads.submit(load.send_until_stopped, url, seed) for seed, url in enumerate(thread_urls)]

        memory_readings = kill_parts_in_turn(deployment, seconds)
        load.stop.set()
        for sender in senders:
            sender.result()

        # Both replicas must have recovered by themselves, so an error in these last requests is not caught.
        for url in urls:
            outcome = load.check_scores(RewardClient(url), random.Random(0), hinge_probability=1)
            load.outcomes[outcome] += 1
    return memory_readings


def memory_growth(readings: Sequence[float]) -> float:
    """Returns the last memory reading divided by the one a quarter of the way in, when the server has warmed up."""
    return readings[-1] / readings[len(readings) // 4]


def main() -> int:
    minutes = float(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_MINUTES
    _, corpus = load_corpus(None, random.Random(0))
    load = LoadGenerator(corpus[:IMAGES])
    growth = memory_growth(run_soak(load, seconds=60 * minutes))

    print("\n")
    for outcome, count in load.outcomes.most_common():
        print(f"{count:8,} {outcome}")
    print(f"\nLongest request: {load.longest_request_seconds:.1f} s.")
    print(f"The server's final memory is {growth:.3f} times what it was a quarter of the way in.")

    has_failures = any(outcome.startswith(("WRONG", "HANG")) for outcome in load.outcomes)
    return 1 if has_failures or growth > MAX_MEMORY_GROWTH else 0


if __name__ == "__main__":
    sys.exit(main())
