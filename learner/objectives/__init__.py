"""The losses, and the XE and RL objectives that compute their gradients for the training loop."""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:  # The device check imports this package where only torch is installed.
    from capcritic.learner.objectives.samples import TrainingSample


class Objective(Protocol):
    """The interface between a stage of training and the training loop."""

    name: str
    """The stage's name in logs, checkpoints and settings: `xe` or `rl`."""
    total_steps: int
    steps_per_epoch: int
    progress_metric: str
    """The name of the metric that the progress bar shows."""

    def backward(self, step: int) -> dict[str, float]:
        """Computes the gradient of update number `step`, counted from 0. Returns its metrics, including `loss`."""

    def latest_samples(self) -> "list[TrainingSample]":
        """Returns a few of the captions that the latest update sampled, if it sampled any."""
