"""The scale on which reports and comparison tables show scores: times 100, as papers do.

Only what a person reads is scaled. Stored files, JSON, CSV and Python values keep pycocoevalcap's scale.
"""

from typing import TypeVar

import numpy as np

SCALE = 100
SCALE_NOTE = f"Scores times {SCALE}"
"""The words with which each page and table names its scale."""

Scores = TypeVar("Scores", float, np.ndarray)


def scale_score(score: Scores) -> Scores:
    """Returns a score, or an array of scores, on the scale that is shown."""
    return SCALE * score


def format_score(score: float, decimals: int = 1) -> str:
    """Returns a score as it is shown: 1.312 becomes "131.2"."""
    return f"{scale_score(score):.{decimals}f}"


def format_difference(difference: float, decimals: int = 1) -> str:
    """Returns the difference between two scores as it is shown, always with its sign: 0.025 becomes "+2.5"."""
    return f"{scale_score(difference):+.{decimals}f}"
