"""OpenRLHF's contract. Its query is the prompt and the response decoded together, special tokens and all."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from capcritic.common.completions.wrappers import is_structure
from capcritic.common.errors import RequestError
from capcritic.common.readers import Captions
from capcritic.common.readers.options import Reading
from capcritic.reward_server.adapters.completions import Completion, Labels, Scored, SignalMonitor, WatchedScorer
from capcritic.reward_server.rewards.needs import PROMPT

_SPECIAL = r"<[^\s<>]{1,60}>|\[(?:CLS|SEP|PAD|UNK|BOS|EOS|/?INST)\]"
_special = re.compile(_SPECIAL)
_pieces = re.compile(rf"(?P<special>{_SPECIAL})|[^\s<\[]+|\S").finditer
_ends_on_special = re.compile(rf"(?:{_SPECIAL})\Z").search
# OpenRLHF cuts the start off a long prompt. What is left must be this long to be told from a chance match.
_LEAST_OVERLAP = 24
_MOST_TRIES = 50


def completions_of(
    queries: Sequence[str],
    prompts: Sequence[str],
    labels: Sequence[Any],
    kind: Labels,
    reading: Reading,
    columns: Sequence[str] = (),
) -> list[Completion]:
    """Returns each query's response, ready to score. `columns` are looked for in the labels that are dicts."""
    if not len(queries) == len(prompts) == len(labels):
        raise RequestError(f"There are {len(queries)} queries, {len(prompts)} prompts and {len(labels)} labels.")
    completions = []
    for query, prompt, label in zip(queries, prompts, labels, strict=True):
        response = _response(query, prompt).rstrip()
        end = _ends_on_special(response, max(len(response) - 64, 0))
        # Only the end token is dropped. Any other tag is the policy's own, as it is for every other trainer.
        text = response[: end.start()] if end and not is_structure(end[0]) else response
        completion = Completion.labelled(text, label, kind, reading, bool(end), prompt)
        if columns:
            label_fields = label if isinstance(label, Mapping) else {}
            completion.add_columns(columns, {**label_fields, PROMPT: prompt})
        completions.append(completion)
    return completions


def reply_of(results: Sequence[Scored], signal: SignalMonitor) -> dict[str, Any]:
    def one_or_all(values: list[float]) -> float | list[float]:
        return values[0] if len(values) == 1 else values

    rows = [result.logs | {"tied_groups": signal.tied_share} for result in results]
    rewards = one_or_all([result.score for result in results])
    logs = {key: one_or_all([row[key] for row in rows]) for key in (rows[0] if rows else ())}
    return {"rewards": rewards, "scores": rewards, "extra_logs": logs}


def _response(query: str, prompt: str) -> str:
    """Decoding moves spaces, and a vision model's processor repeats its image token, so both are looked past."""
    left = _prompt_characters("".join(_special.sub(" ", query).split()), "".join(_special.sub(" ", prompt).split()))
    position = 0
    for piece in _pieces(query) if left else ():
        if not piece["special"]:
            position, left = piece.start() + min(left, len(piece[0])), left - len(piece[0])
            if left <= 0:
                break
    return query[_past_closing_tokens(query, position, prompt) :]


def _past_closing_tokens(query: str, position: int, prompt: str) -> int:
    """Where the response starts, if the prompt's words end at `position` and special tokens follow them."""
    closing = [*takewhile(lambda piece: piece["special"], reversed([*_pieces(prompt)]))]
    if not closing:
        return position
    run = [*takewhile(lambda piece: piece["special"], _pieces(query, position))]
    last = closing[0][0]
    places = [at for at, piece in enumerate(run) if piece[0] == last]
    if places:
        at = places[min(sum(piece[0] == last for piece in closing), len(places)) - 1]
        run = [*run[:at], *takewhile(lambda piece: piece[0] == last, run[at:])]
    else:  # The processor has put other tokens in its place.
        run = [*takewhile(lambda piece: not is_structure(piece[0]), run)]
    return run[-1].end() if run else position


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


class OpenRlhfReward:
    """`source` is a service's URL, or references as `capcritic.evaluate` takes them. See docs/trainers.md."""

    def __init__(self, source: Captions | None, *, labels: Labels = "ids", **options: Any) -> None:
        self._scorer = WatchedScorer(source, labels, **options)

    def __call__(self, queries: Sequence[str], prompts: Sequence[str], labels: Sequence[Any]) -> dict[str, Any]:
        scorer = self._scorer
        completions = completions_of(queries, prompts, labels, scorer.labels, scorer.reading, scorer.needed_columns)
        return reply_of(self._scorer.score_completions(completions), self._scorer.signal)
