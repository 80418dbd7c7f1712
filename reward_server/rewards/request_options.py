"""The options of built-in rewards that each request chooses for itself."""

from typing import Annotated

from pydantic import Field

from capcritic.common.settings import Settings

# At a weight of 0.5, a captioner that is unsure drops true details along with false details. Above this value, adding
# filler can raise the reward.
TRAINING_COVERAGE_WEIGHT = 0.65


class RequestOptions(Settings):
    """The reward options that a request can set.

    Each field is also a key of a recipe's `rl` table, and a keyword of `Scorer`.
    """

    coverage_weight: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="The weight that `critic`, `soft_match` and `entailment` give to coverage. The rest goes to "
        "faithfulness. Left out: 0.5.",
    )
    bad_endings: list[Annotated[str, Field(max_length=100)]] | None = Field(
        default=None,
        max_length=1000,
        fail_fast=True,
        description="The last words that `ending_penalty` charges for. Left out: English articles, prepositions and "
        "conjunctions.",
    )
