"""Rewards from -1 to 0 for faults that n-gram metrics let through. Saying nothing gets -1, or it would dodge them."""

import numpy as np
from numpy.typing import NDArray

from capcritic.common.endings import BAD_ENDINGS
from capcritic.common.repetition import repeated_share
from capcritic.common.tokenizer import tokenize
from capcritic.reward_server.candidates import Candidates
from capcritic.reward_server.reference_set import ReferenceSet


class EndingPenalty:
    def score(self, candidates: Candidates, references: ReferenceSet) -> NDArray[np.float64]:
        listed = BAD_ENDINGS if candidates.bad_endings is None else candidates.bad_endings
        # An entry is tokenized as captions are, so it may be several tokens.
        endings = {tuple(tokens) for entry in listed if (tokens := tokenize(entry, candidates.tokenizer))}
        lengths = {*map(len, endings)}

        def is_bad(words: list[str]) -> bool:
            return not words or any(tuple(words[-length:]) in endings for length in lengths)

        return np.array([-1.0 if is_bad(text.split()) else 0.0 for text in candidates.tokenized])


class RepetitionPenalty:
    def score(self, candidates: Candidates, references: ReferenceSet) -> NDArray[np.float64]:
        return np.array([0.0 - repeated_share(text.split()) for text in candidates.tokenized])
