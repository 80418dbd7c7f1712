"""A reward for ms-swift's GRPO trainer, which calls it much as TRL does."""

from collections.abc import Mapping
from typing import Any

from capcritic.common.readers import Captions
from capcritic.reward_server.adapters.trl import TrlReward


class SwiftReward(TrlReward):
    """`source` is a service's URL, or references as `capcritic.evaluate` takes them. See docs/trainers.md.

    ms-swift builds a named reward with its own settings as `args`, none of which matter here.
    """

    def __init__(self, source: Captions | None, *, args: object = None, **options: Any) -> None:
        super().__init__(source, **options)
        self._column_was_named = "image_column" in options or "references_column" in options
        self._has_a_source = source is not None

    def _id_column(self, columns: Mapping[str, Any]) -> str:
        """A data set in ms-swift's own format has no ids, so there the photos' file names serve."""
        usual = super()._id_column(columns)
        if usual in columns or self._column_was_named or not self._has_a_source or "images" not in columns:
            return usual
        return "images"
