"""Reads the probabilities of a question's answers from a server's chat completion. Anything doubtful is an error."""

import math
import re
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from capcritic.embedder.serving.models import Vectors

# If the allowed answers together are less likely than this, the model is writing something else, such as its reasoning.
_MIN_ANSWER_PROBABILITY = 0.01
# Rounding can put the log-probability of a certain token a little above 0.
_MAX_LOG_PROBABILITY = 0.01
_DECORATION = " \t\n*_\"'(."
# The answer is the reply's first word, and stands by itself. So "A dog", "No idea" and "4.5" are not answers.
_FIRST_WORD = re.compile(r"[\s*_\"'(]*(?:(?:answer|rating|score):[\s*]*)?(\w+?)[*_\"']* *(?:$|[.,](?!\d)|/\d|[):;!\n])")


class UnusableReplyError(Exception):
    """A server replied, but not with one of the allowed answers."""


class _Candidate(BaseModel):
    token: str
    logprob: float | None
    """The token's log-probability. Some servers write minus infinity as null."""


class _Position(BaseModel):
    token: str
    top_logprobs: list[_Candidate] | None = None


class _LogProbabilities(BaseModel):
    content: list[_Position] | None = None


class _Message(BaseModel):
    content: str | None = None


class _Choice(BaseModel):
    message: _Message
    logprobs: _LogProbabilities | None = None
    finish_reason: str | None = None


class _TokenCounts(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Reply(BaseModel):
    """The fields of a chat completion that we read. The `openai` client does not validate what a server sends."""

    choices: list[_Choice] = Field(min_length=1)
    model: str | None = None
    usage: _TokenCounts | None = None

    @property
    def text(self) -> str:
        return self.choices[0].message.content or ""

    @property
    def is_cut_off(self) -> bool:
        return self.choices[0].finish_reason == "length"

    @property
    def candidates(self) -> list[_Candidate]:
        """The likeliest values of the reply's first token that is not white space. Empty if the server gives none."""
        logprobs = self.choices[0].logprobs
        positions = (logprobs and logprobs.content) or []
        for position in positions:
            if position.token.strip():
                return position.top_logprobs or []
        return (positions[-1].top_logprobs or []) if positions else []


def parse_reply(body: bytes) -> Reply:
    try:
        return Reply.model_validate_json(body)
    except ValidationError:
        raise UnusableReplyError(f"its reply is not a chat completion: {body.decode(errors='replace')}") from None


def read_log_probabilities(reply: Reply, answers: Sequence[str]) -> Vectors:
    """Returns the probability of each answer, renormalised over the answers. Spellings such as " yes" are added up."""
    if not reply.candidates:
        raise UnusableReplyError(f"its reply {reply.text!r} has no log-probabilities, though its first reply had")

    probability_by_answer = dict.fromkeys((answer.lower() for answer in answers), 0.0)
    for candidate in reply.candidates:
        if candidate.logprob is None:
            continue
        if not candidate.logprob <= _MAX_LOG_PROBABILITY:  # This is also true of NaN.
            raise UnusableReplyError(f"it gave a token the log-probability {candidate.logprob}")
        word = candidate.token.strip(_DECORATION).lower()
        if word in probability_by_answer:
            probability_by_answer[word] += math.exp(candidate.logprob)

    probabilities = np.array(list(probability_by_answer.values()))
    if probabilities.sum() < _MIN_ANSWER_PROBABILITY:
        raise _not_an_answer_error(reply, answers)
    return (probabilities / probabilities.sum()).astype(np.float32)


def read_answer_text(reply: Reply, answers: Sequence[str]) -> Vectors:
    """Returns a probability of 1 for the answer that the reply's text starts with, and 0 for the others."""
    first_word = _FIRST_WORD.match(reply.text.lower())
    is_chosen = [first_word is not None and first_word[1] == answer.lower() for answer in answers]
    if not any(is_chosen):
        raise _not_an_answer_error(reply, answers)
    return np.array(is_chosen, np.float32)


def _not_an_answer_error(reply: Reply, answers: Sequence[str]) -> UnusableReplyError:
    return UnusableReplyError(f"it must answer one of {', '.join(answers)} at once, and answered {reply.text!r}")
