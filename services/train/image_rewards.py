"""Keeps each held-out image's score by the rewards that a run trained on, for the report's gains and intervals."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from capcritic.common.files import read_record, write_json
from capcritic.common.messages import RewardBackend, ScoreItem, ScoreRequest

_FILE = "image_rewards.json"
_IMAGES_AT_ONCE = 64

ByModel = dict[str, list[float]]
"""The scores of a split's images, by the model that captioned them."""


class ImageRewards(BaseModel):
    """The content of a run's image_rewards.json."""

    format_version: int = 1
    splits: dict[str, dict[str, ByModel]] = {}
    """The scores by split, then by reward. Each model's scores are in the order of its predictions."""

    @classmethod
    def read(cls, run: Path) -> "ImageRewards":
        """Reads a run's scores. They are empty for a run that an earlier release finished."""
        if not (run / _FILE).exists():
            return cls()
        return read_record(cls, run / _FILE)

    def write(self, run: Path) -> None:
        write_json(run / _FILE, self.model_dump())


def score_predictions(
    predictions: Sequence[Mapping[str, Any]],
    rewards: RewardBackend,
    reference_set: str,
    names: Sequence[str],
    options: Mapping[str, Any],
) -> dict[str, list[float]]:
    """Scores the captions by each reward. As in validation, each caption is scored whole and without the end token."""
    scores: dict[str, list[float]] = {name: [] for name in names}
    for start in range(0, len(predictions), _IMAGES_AT_ONCE):
        rows = predictions[start : start + _IMAGES_AT_ONCE]
        request = ScoreRequest(
            items=[ScoreItem(image_id=str(row["image_id"]), captions=[row["caption"]]) for row in rows],
            reference_set=reference_set,
            rewards=dict.fromkeys(names, 1.0),
            extract=False,
            filler_penalty=False,
            **options,
        )
        for item in rewards.submit(request).result().items:
            for name in names:
                scores[name] += item.components[name]
    return scores
