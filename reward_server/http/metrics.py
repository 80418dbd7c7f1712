"""The Prometheus metrics that /metrics reports."""

import operator
import os
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from capcritic.common.messages import ScoreAnswer, ScoreRequest
from capcritic.reward_server.adapters.completions import zero_reward_tolerance

MULTIPROCESS_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
"""The environment variable that makes prometheus_client keep its values in files, so that any worker can sum them."""
_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    """The metrics of one server process."""

    def __init__(self) -> None:
        registry = CollectorRegistry()
        self._registry = registry
        ProcessCollector(registry=registry)

        self.in_progress = Gauge(
            "capcritic_requests_in_progress",
            "Requests not yet answered.",
            registry=registry,
            multiprocess_mode="livesum",
        )
        self._requests = Counter("capcritic_requests", "Requests answered.", ("route", "status"), registry=registry)
        self._latency = Histogram(
            "capcritic_request_seconds", "Time to answer.", ("route",), buckets=_LATENCY_BUCKETS, registry=registry
        )
        self._captions = Counter("capcritic_captions", "Captions scored.", registry=registry)
        self._zero_rewards = Counter(
            "capcritic_zero_rewards", "Captions whose reward was 0, or nearly.", registry=registry
        )
        self._completions = Counter(
            "capcritic_completions",
            "Captions that were extracted, were unfinished or had filler.",
            ("kind",),
            registry=registry,
        )
        # `labels()` is too slow to call for every request.
        self._cached_request_series = cache(self._request_series)

    def render(self) -> bytes:
        """Returns the metrics in Prometheus's text format, summed over all the workers if there are several."""
        if MULTIPROCESS_FOLDER_VARIABLE not in os.environ:
            return generate_latest(self._registry)
        all_workers = CollectorRegistry()
        MultiProcessCollector(all_workers)
        return generate_latest(all_workers)

    def record_request(self, route: str, status: int, seconds: float) -> None:
        """Counts a finished request, and records its latency."""
        counter, histogram = self._cached_request_series(route, status)
        counter.inc()
        histogram.observe(seconds)

    def record_rewards(self, request: ScoreRequest, answer: ScoreAnswer) -> None:
        """Counts the captions that were scored, and those that got no reward or had text removed or had filler."""
        rewards = []
        for item in answer.items:
            rewards += item.rewards
        self._captions.inc(len(rewards))

        tolerance = zero_reward_tolerance(request.rewards)
        zero_rewards = [reward for reward in rewards if -tolerance <= reward <= tolerance]
        if zero_rewards:
            self._zero_rewards.inc(len(zero_rewards))

        for request_item, item in zip(request.items, answer.items, strict=True):
            if item.extracted:
                changed_count = sum(map(operator.ne, request_item.captions, item.extracted))
                self._completions.labels("extracted").inc(changed_count)
                self._completions.labels("unfinished").inc(item.extracted.count(None))
            if item.filler:
                filler_count = len(item.filler) - item.filler.count(0)
                self._completions.labels("filler").inc(filler_count)

    def _request_series(self, route: str, status: int) -> tuple[Counter, Histogram]:
        return self._requests.labels(route, status), self._latency.labels(route)
