"""The part of a score request that credit by word needs: the tokens of a caption, and what each could have been.

The docstrings of the message and its fields are published in the service's OpenAPI document.
"""

from typing import Annotated, Self

from pydantic import Field, model_validator

from capcritic.common.message_base import Message

MAX_TOKEN_CHARACTERS = 100
MAX_CANDIDATES = 32
# Each prefix is scored from its start, so without this limit the work would grow with the square of a caption's length.
MAX_PREFIX_CHARACTERS = 400
# Rounding in half precision can take a sum of probabilities a little over 1.
_MAX_PROBABILITY_SUM = 1.05

TokenText = Annotated[str, Field(max_length=MAX_TOKEN_CHARACTERS)] | None
"""The text that a token adds to a caption, with any space before it. The end token is None."""
_Candidate = tuple[TokenText, Annotated[float, Field(ge=0, le=1)]]
_Candidates = Annotated[list[_Candidate], Field(max_length=MAX_CANDIDATES, fail_fast=True)]


class TokenChoices(Message):
    """How one caption was sampled. Each list has one entry for each of its tokens, including any end token."""

    tokens: list[TokenText] = Field(min_length=1, fail_fast=True)
    """The text that each token added to the caption, with any space before it. The end token is null."""
    candidates: list[_Candidates] = Field(fail_fast=True)
    """The likeliest tokens at each position, as `[text, probability]`, under the distribution that was sampled.

    Which tokens are listed must not depend on the token that was then drawn.
    """
    is_candidate: list[bool] = Field(fail_fast=True)
    """Whether the token that was drawn is one of its position's candidates. Two tokens may have the same text."""

    @model_validator(mode="after")
    def _check_positions(self) -> Self:
        if not len(self.tokens) == len(self.candidates) == len(self.is_candidate):
            raise ValueError("'tokens', 'candidates' and 'is_candidate' must each have one entry for each token")
        if None in self.tokens[:-1]:
            raise ValueError("only the last token can be the end token")

        for position, candidates in enumerate(self.candidates):
            probabilities = dict(candidates)
            if self.is_candidate[position] and self.tokens[position] not in probabilities:
                raise ValueError(f"token {position} is marked as a candidate, but no candidate has its text")
            if sum(probabilities.values()) > _MAX_PROBABILITY_SUM:
                raise ValueError(f"the probabilities of the candidates for token {position} add up to more than 1")
        return self

    def prefixes(self) -> list[str]:
        """Returns the text before each token that gets credit of its own. Those are a caption's first tokens."""
        prefixes = []
        text = ""
        for token in self.tokens:
            if len(text) > MAX_PREFIX_CHARACTERS:
                break
            prefixes.append(text)
            text += token or ""
        return prefixes

    def continuation_count(self) -> int:
        """Returns the most texts that a reward scores for this caption: each prefix with each of its next tokens."""
        credited = self.candidates[: len(self.prefixes())]
        return sum(len(candidates) + 1 for candidates in credited)
