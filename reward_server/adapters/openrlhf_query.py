"""Finds the model's response in an OpenRLHF query.

A query is the prompt and the response decoded together, with their special tokens. It need not start with the exact
text of the prompt: decoding moves spaces, a vision model's processor repeats the image token, and OpenRLHF cuts the
start off a long prompt. So the two are compared by their ordinary characters, which are those that are neither
whitespace nor part of a special token.
"""

import re
from collections.abc import Iterable
from itertools import takewhile

from capcritic.common.completions.wrappers import is_reasoning_or_answer_tag
from capcritic.common.errors import RequestError

_SPECIAL_TOKEN = re.compile(r"<[^\s<>]{1,60}>|\[(?:CLS|SEP|PAD|UNK|BOS|EOS|/?INST)\]")
_FINAL_SPECIAL_TOKEN = re.compile(rf"(?:{_SPECIAL_TOKEN.pattern})\Z")
# A piece is a special token, a run of ordinary characters, or a bracket that starts no special token.
_PIECE = re.compile(rf"(?P<special>{_SPECIAL_TOKEN.pattern})|[^\s<\[]+|\S")
# This is longer than any match of `_SPECIAL_TOKEN`.
_END_SEARCH_CHARACTERS = 64
# What is left of a truncated prompt must have this many ordinary characters, or it could match the query by chance.
_MIN_OVERLAP_CHARACTERS = 24
_MAX_OVERLAP_ATTEMPTS = 50


def extract_response(query: str, prompt: str) -> tuple[str, bool]:
    """Returns the response without its end token, and whether the response ended.

    It ended if its last token is a special token.
    """
    text_end = _find_end_of_prompt_text(query, prompt)
    response_start = _skip_final_prompt_tokens(query, text_end, prompt)
    response = query[response_start:].rstrip()

    search_start = max(len(response) - _END_SEARCH_CHARACTERS, 0)
    final_token = _FINAL_SPECIAL_TOKEN.search(response, search_start)
    if final_token is None:
        return response, False
    # A tag such as </answer> is the policy's own text, so it is kept, as it is for every other trainer.
    if is_reasoning_or_answer_tag(final_token[0]):
        return response, True
    return response[: final_token.start()], True


def _find_end_of_prompt_text(query: str, prompt: str) -> int:
    """Returns the position in the query just after the prompt's last ordinary character."""
    remaining = _count_prompt_characters(_ordinary_characters(query), _ordinary_characters(prompt))
    if remaining == 0:
        return 0

    position = 0
    for piece in _PIECE.finditer(query):
        if piece["special"]:
            continue
        length = len(piece[0])
        if remaining <= length:
            return piece.start() + remaining
        remaining -= length
        position = piece.end()
    return position


def _ordinary_characters(text: str) -> str:
    words = _SPECIAL_TOKEN.sub(" ", text).split()
    return "".join(words)


def _count_prompt_characters(query: str, prompt: str) -> int:
    """Returns how many characters at the start of the query belong to the prompt.

    Both arguments hold only ordinary characters.
    """
    if query.startswith(prompt):
        return len(prompt)

    # The start of the prompt may have been cut off. Look for a place in the prompt from which the rest matches.
    if len(query) >= _MIN_OVERLAP_CHARACTERS:
        query_opening = query[:_MIN_OVERLAP_CHARACTERS]
        cut_position = 0
        for _ in range(_MAX_OVERLAP_ATTEMPTS):
            cut_position = prompt.find(query_opening, cut_position + 1)
            if cut_position < 0:
                break
            if query.startswith(prompt[cut_position:]):
                return len(prompt) - cut_position
    raise RequestError(f"The query {query[:60]!r} does not start with its prompt, so its response cannot be found.")


def _skip_final_prompt_tokens(query: str, text_end: int, prompt: str) -> int:
    """Returns the position in the query after the prompt's final special tokens, if any.

    Those tokens start at `text_end`.
    """
    prompt_pieces = list(_PIECE.finditer(prompt))
    reversed_prompt_tokens = _leading_special_tokens(reversed(prompt_pieces))
    if not reversed_prompt_tokens:
        return text_end

    # These are the prompt's final tokens, followed by any special tokens that the response starts with.
    query_tokens = _leading_special_tokens(_PIECE.finditer(query, text_end))
    prompt_token_count = _count_prompt_tokens(
        query_tokens=[token[0] for token in query_tokens],
        prompt_tokens=[token[0] for token in reversed(reversed_prompt_tokens)],
    )
    if prompt_token_count == 0:
        return text_end
    return query_tokens[prompt_token_count - 1].end()


def _leading_special_tokens(pieces: Iterable[re.Match[str]]) -> list[re.Match[str]]:
    return list(takewhile(lambda piece: piece["special"], pieces))


def _count_prompt_tokens(query_tokens: list[str], prompt_tokens: list[str]) -> int:
    """Returns how many of a run of special tokens in the query stand for the special tokens that end the prompt."""
    last_prompt_token = prompt_tokens[-1]
    positions = [position for position, token in enumerate(query_tokens) if token == last_prompt_token]

    if not positions:
        # The processor has replaced that token with others, so all tokens before a reasoning or answer tag are taken.
        replacements = takewhile(lambda token: not is_reasoning_or_answer_tag(token), query_tokens)
        return len(list(replacements))

    # The prompt may have its last token several times, so skip as many occurrences as the prompt has.
    occurrences = min(prompt_tokens.count(last_prompt_token), len(positions))
    count = positions[occurrences - 1] + 1
    # The processor may have repeated that token too.
    while count < len(query_tokens) and query_tokens[count] == last_prompt_token:
        count += 1
    return count
