"""The reward function for ms-swift's GRPO trainer, which calls it in much the same way as TRL does."""

from collections.abc import Mapping
from typing import Any

from capcritic.common.readers import CaptionData
from capcritic.reward_server.adapters.trl import TrlReward


class SwiftReward(TrlReward):
    """A reward function for ms-swift. Register it in a plugin file, and give its name to `--reward_funcs`:

        orms["caption"] = partial(SwiftReward, "references.json")

    If the data set has no `image_id` column, each image is identified by the file name in the `images` column.

    Args:
        source: The URL of a reward service, or references in any form that `capcritic.evaluate` takes. Give None if
            every row brings its own references or photo.
        args: The training arguments that ms-swift passes to every reward that it builds. They are ignored.
        **options: The options of `TrlReward`.
    """

    def __init__(self, source: CaptionData | None, *, args: object = None, **options: Any) -> None:
        super().__init__(source, **options)
        user_named_a_column = "image_column" in options or "references_column" in options
        self._may_use_file_names_as_ids = source is not None and not user_named_a_column

    def _choose_id_column(self, columns: Mapping[str, Any]) -> str:
        """Falls back on the column of photos, because a data set in ms-swift's own format has no ids."""
        id_column = super()._choose_id_column(columns)
        if id_column not in columns and "images" in columns and self._may_use_file_names_as_ids:
            return "images"
        return id_column
