"""A run's progress, as Ray metrics."""

from ray.util.metrics import Gauge

_SHOWN = {
    "step": "Updates done.",
    "step_seconds": "The time of an update.",
    "reward_wait": "The seconds of an update that a learner waits for rewards.",
    "reward": "The samples' mean reward.",
    "loss": "The training loss.",
    "val_cider": "CIDEr on the validation split.",
}


class LearnerMetrics:
    def __init__(self, run: str) -> None:
        self._run = run
        self._gauges = {name: Gauge(f"capcritic_learner_{name}", text, ("run",)) for name, text in _SHOWN.items()}
        self._latest: dict[str, float] = {}

    def __call__(self, stage: str, step: int, metrics: dict[str, float]) -> None:
        # All are set each time, or one that changes rarely would drop out of Prometheus in between.
        self._latest |= metrics | {"step": step}
        for name in self._gauges.keys() & self._latest.keys():
            self._gauges[name].set(self._latest[name], {"run": self._run})
