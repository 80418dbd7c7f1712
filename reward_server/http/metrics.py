"""What /metrics reports."""

import os
from functools import cache
from operator import ne

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from capcritic.common.messages import ScoreAnswer, ScoreRequest
from capcritic.reward_server.adapters.completions import least_signal

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
"""The variable that has prometheus_client keep its numbers in files, where every worker can add them up."""
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.in_progress = Gauge(
            "capcritic_requests_in_progress",
            "Requests not yet answered.",
            registry=registry,
            multiprocess_mode="livesum",
        )
        self._requests = Counter("capcritic_requests", "Requests answered.", ("route", "status"), registry=registry)
        self._seconds = Histogram(
            "capcritic_request_seconds", "Time to answer.", ("route",), buckets=_BUCKETS, registry=registry
        )
        self._captions = Counter("capcritic_captions", "Captions scored.", registry=registry)
        self._zeros = Counter("capcritic_zero_rewards", "Captions whose reward was 0, or nearly.", registry=registry)
        self._changed = Counter(
            "capcritic_completions",
            "Captions that were extracted, were unfinished or had filler.",
            ("kind",),
            registry=registry,
        )
        self._of_route = cache(
            lambda route, status: (self._requests.labels(route, status), self._seconds.labels(route))
        )

    def report(self) -> bytes:
        if SHARED_FOLDER not in os.environ:
            return generate_latest(self._registry)
        MultiProcessCollector(of_all_workers := CollectorRegistry())
        return generate_latest(of_all_workers)

    def count_request(self, route: str, status: int, seconds: float) -> None:
        requests, times = self._of_route(route, status)
        requests.inc()
        times.observe(seconds)

    def count_rewards(self, request: ScoreRequest, answer: ScoreAnswer) -> None:
        rewards = [reward for item in answer.items for reward in item.rewards]
        self._captions.inc(len(rewards))
        least = least_signal(request.rewards)
        if zeros := len([reward for reward in rewards if -least <= reward <= least]):
            self._zeros.inc(zeros)
        for asked, item in zip(request.items, answer.items, strict=True):
            if item.extracted:
                self._changed.labels("extracted").inc(sum(map(ne, asked.captions, item.extracted)))
                self._changed.labels("unfinished").inc(item.extracted.count(None))
            if item.filler:
                self._changed.labels("filler").inc(sum(map(bool, item.filler)))
