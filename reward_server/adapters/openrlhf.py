"""OpenRLHF's contract. Its query is the prompt and the response decoded together, special tokens and all."""

import re
from collections.abc import Sequence
from typing import Any

from capcritic.common.errors import RequestError
from capcritic.reward_server.adapters.completions import Completion, Labels, Scored
from capcritic.reward_server.adapters.signal import SignalMonitor

_SPECIAL = r"<[^\s<>]{1,60}>|\[(?:CLS|SEP|PAD|UNK|BOS|EOS|/?INST)\]"
_special = re.compile(_SPECIAL)
_ends_on_special = re.compile(rf"(?:{_SPECIAL})\Z").search
# OpenRLHF cuts the start off a long prompt. What is left must be this long to be told from a chance match.
_LEAST_OVERLAP = 24
_MOST_TRIES = 50


def completions_of(
    queries: Sequence[str], prompts: Sequence[str], labels: Sequence[Any], kind: Labels
) -> list[Completion]:
    if not len(queries) == len(prompts) == len(labels):
        raise RequestError(f"There are {len(queries)} queries, {len(prompts)} prompts and {len(labels)} labels.")
    return [
        Completion.labelled(_response(query, prompt), label, kind, ended=bool(_ends_on_special(query.rstrip()[-64:])))
        for query, prompt, label in zip(queries, prompts, labels, strict=True)
    ]


def reply_of(results: Sequence[Scored], signal: SignalMonitor) -> dict[str, Any]:
    def one_or_all(values: list[float]) -> float | list[float]:
        return values[0] if len(values) == 1 else values

    rows = [result.logs | {"tied_groups": signal.tied_share} for result in results]
    rewards = one_or_all([result.score for result in results])
    logs = {key: one_or_all([row[key] for row in rows]) for key in (rows[0] if rows else ())}
    return {"rewards": rewards, "scores": rewards, "extra_logs": logs}


def _response(query: str, prompt: str) -> str:
    """Decoding moves spaces, and a vision model's processor repeats its image token, so both are looked past."""
    words = _special.sub(" ", query).split()
    left = _prompt_characters("".join(words), "".join(_special.sub(" ", prompt).split()))
    for number, word in enumerate(words):
        if left < len(word):
            return " ".join([word[left:], *words[number + 1 :]])
        left -= len(word)
    return ""


def _prompt_characters(query: str, prompt: str) -> int:
    if query.startswith(prompt):
        return len(prompt)
    start = 0
    for _ in range(_MOST_TRIES):
        start = prompt.find(query[:_LEAST_OVERLAP], start + 1)
        if start < 0 or len(query) < _LEAST_OVERLAP:
            break
        if query.startswith(prompt[start:]):
            return len(prompt) - start
    raise RequestError(f"The query {query[:60]!r} does not start with its prompt, so its response cannot be told.")
