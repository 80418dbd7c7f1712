"""What the training loop needs from a stage."""

from typing import Protocol


class Objective(Protocol):
    name: str
    total_steps: int
    steps_per_epoch: int
    headline: str
    """The metric that the progress bar shows."""

    def backward(self, step: int) -> dict[str, float]:
        """Compute the gradient of update number `step`, counted from 0. Gives its metrics, `loss` among them."""
