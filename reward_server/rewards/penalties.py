"""Penalties for faults that n-gram metrics let through.

An empty caption gets the full penalty, or a policy could avoid the penalties by saying nothing.
"""

from capcritic.common.caption_stats import BAD_ENDINGS, repeated_bigram_fraction
from capcritic.common.tokenizer import tokenize
from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.rewards.batch import Batch


class EndingPenalty(Reward):
    """The ending penalty is -1 for a caption that ends in a word such as "a" or "with", and otherwise 0.

    A request can list its own words, as `bad_endings`.
    """

    def score(self, batch: Batch, state: None) -> list[float]:
        bad_endings = _tokenize_bad_endings(batch)
        ending_lengths = {len(ending) for ending in bad_endings}

        def ends_badly(words: list[str]) -> bool:
            if not words:
                return True
            return any(tuple(words[-length:]) in bad_endings for length in ending_lengths)

        return [-1.0 if ends_badly(text.split()) else 0.0 for text in batch.tokenized]


class RepetitionPenalty(Reward):
    """The repetition penalty is minus the fraction of a caption's bigrams that are repeats, from -1 to 0."""

    def score(self, batch: Batch, state: None) -> list[float]:
        # Subtracting from 0.0 gives 0.0 where negating would give -0.0.
        return [0.0 - repeated_bigram_fraction(text.split()) for text in batch.tokenized]


def _tokenize_bad_endings(batch: Batch) -> set[tuple[str, ...]]:
    """Returns the request's bad endings, or else the default endings, tokenized as captions are.

    An ending may have several tokens.
    """
    entries = getattr(batch.request, "bad_endings", None)
    if entries is None:
        entries = BAD_ENDINGS

    endings = set()
    for entry in entries:
        tokens = tokenize(entry, batch.data.tokenizer)
        if tokens:
            endings.add(tuple(tokens))
    return endings
