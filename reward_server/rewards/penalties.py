"""Rewards from -1 to 0 for faults that n-gram metrics let through. Saying nothing gets -1, or it would dodge them."""

from capcritic.common.caption_stats import BAD_ENDINGS, repeated_share
from capcritic.common.tokenizer import tokenize
from capcritic.reward_server.rewards.base import Batch, Reward


class EndingPenalty(Reward):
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
