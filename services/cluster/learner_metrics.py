"""Publishes a training run's progress as Ray metrics, which Prometheus collects."""

from ray.util.metrics import Gauge

from capcritic.learner.training.run_log import LogEntry

_METRIC_DESCRIPTIONS = {
    "step": "The number of updates done.",
    "step_seconds": "The duration of one update, in seconds.",
    "reward_wait": "The time in one update that a learner waits for rewards, in seconds.",
    "reward": "The mean reward of the sampled captions.",
    "loss": "The training loss.",
    "val_cider": "The CIDEr score on the validation split.",
}


class LearnerMetrics:
    """A training callback that copies each step's metrics to Ray gauges, tagged with the run's name."""

    def __init__(self, run: str) -> None:
        self._run = run
        self._gauges = {
            name: Gauge(f"capcritic_learner_{name}", description, tag_keys=("run",))
            for name, description in _METRIC_DESCRIPTIONS.items()
        }
        self._latest_values: dict[str, float] = {}

    def __call__(self, entry: LogEntry) -> None:
        self._latest_values.update(entry.metrics)
        self._latest_values["step"] = entry.step

        # Every gauge is set at every step. Otherwise a gauge that rarely changes would drop out of Prometheus in
        # between.
        for name, gauge in self._gauges.items():
            if name in self._latest_values:
                gauge.set(self._latest_values[name], {"run": self._run})
