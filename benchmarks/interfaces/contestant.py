"""What a contestant gets when it starts, and what it must return."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from benchmarks.interfaces.inputs import Call, Inputs


@dataclass(frozen=True)
class Setup:
    """One process's task. A contestant imports its libraries only when it gets this, so that imports are timed."""

    inputs: Inputs
    metrics: list[str]
    settings: dict[str, Any]
    """The settings of the metrics, as keywords for capcritic's Python interface."""
    cleanup: ExitStack = field(default_factory=ExitStack)
    """The servers to stop after the last call."""

    def references_of(self, call: Call) -> list[list[str]]:
        """Returns the references of each of a call's captions."""
        return [self.inputs.references[image_id] for image_id in call.image_ids]


Score = Callable[[Call, list[Any]], object]
"""A function that scores a call. Its second argument has each caption's photo, decoded as a trainer's data set does."""

Contestant = Callable[[Setup], Score]
"""A function that does what a user does once, such as loading a model, and returns what they call again and again."""
