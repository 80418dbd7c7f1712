"""Rewards from -1 to 0 for faults that n-gram metrics let through. Saying nothing gets -1, or it would dodge them."""

from typing import Annotated

from pydantic import Field

from capcritic.common.caption_stats import BAD_ENDINGS, repeated_share
from capcritic.common.settings import Settings
from capcritic.common.tokenizer import tokenize
from capcritic.reward_server.rewards.base import Batch, Reward


class EndingPenalty(Reward):
    class Options(Settings):
        bad_endings: list[Annotated[str, Field(max_length=100)]] | None = Field(
            default=None,
            max_length=1000,
            fail_fast=True,
            description="What `ending_penalty` looks for. Left out: English articles, prepositions and conjunctions.",
        )

    def score(self, batch: Batch, state: None) -> list[float]:
        asked = getattr(batch.request, "bad_endings", None)
        # An entry is tokenized as captions are, so it may be several tokens.
        entries = (tokenize(entry, batch.data.tokenizer) for entry in (BAD_ENDINGS if asked is None else asked))
        endings = {tuple(tokens) for tokens in entries if tokens}
        lengths = {*map(len, endings)}

        def is_bad(words: list[str]) -> bool:
            return not words or any(tuple(words[-length:]) in endings for length in lengths)

        return [-1.0 if is_bad(text.split()) else 0.0 for text in batch.tokenized]


class RepetitionPenalty(Reward):
    def score(self, batch: Batch, state: None) -> list[float]:
        return [0.0 - repeated_share(text.split()) for text in batch.tokenized]
