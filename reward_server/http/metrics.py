"""What /metrics reports."""

from operator import ne

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from capcritic.common.messages import ScoreAnswer, ScoreRequest
from capcritic.reward_server.adapters.completions import least_signal

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.in_progress = Gauge("capcritic_requests_in_progress", "Requests not yet answered.", registry=registry)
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

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def count_rewards(self, request: ScoreRequest, answer: ScoreAnswer) -> None:
        rewards = [reward for item in answer.items for reward in item.rewards]
        self._captions.inc(len(rewards))
        least = least_signal(request.rewards)
        self._zeros.inc(sum(abs(reward) <= least for reward in rewards))
        for asked, item in zip(request.items, answer.items, strict=True):
            if item.extracted:
                self._changed.labels("extracted").inc(sum(map(ne, asked.captions, item.extracted)))
                self._changed.labels("unfinished").inc(item.extracted.count(None))
            if item.filler:
                self._changed.labels("filler").inc(sum(map(bool, item.filler)))
