"""Constraints on beam search, which keep a weak model from looping, stopping mid-sentence or making up phrases."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from capcritic.learner.policies.vocabulary import END, Vocabulary, pack_trigram

# This is not minus infinity, so that a model with nothing else to say still gives a caption.
_SOFT_BAN = -1e4


@dataclass(frozen=True)
class SearchRules:
    """The settings under `decoding` that constrain a search."""

    min_length: int = 1
    """The fewest tokens that a caption has before its end token."""
    no_repeat: int = 0
    """If it is above 0, no n-gram of this size occurs twice, and no token directly follows itself."""
    never_last: Sequence[str] = ()
    """The words that may not end a caption."""
    unseen_cost: float = 0
    """The log-probability that a caption loses for each trigram that no training caption has."""


NO_RULES = SearchRules()


class RulesLogitsProcessor:
    """A logits processor that applies `SearchRules` to the scores of the next token."""

    def __init__(self, rules: SearchRules, vocabulary: Vocabulary, max_length: int, device: torch.device) -> None:
        self._rules = rules
        self._max_length = max_length
        self._bad_endings = torch.tensor(vocabulary.known_tokens(rules.never_last), dtype=torch.long, device=device)
        trigrams = vocabulary.trigrams if rules.unseen_cost else []
        self._known_trigrams = torch.tensor(trigrams, dtype=torch.long, device=device)

    def apply(self, scores: Tensor, history: Tensor) -> None:
        """Changes `scores` [images, beams, vocabulary] in place, given the tokens so far [images, beams, position]."""
        position = history.shape[2]
        if position == 0:
            return

        if position < self._rules.min_length:
            scores[:, :, END] = -torch.inf
        if self._rules.no_repeat:
            self._ban_repeats(scores, history)
        if len(self._bad_endings):
            self._ban_bad_endings(scores, history)
        if len(self._known_trigrams):
            self._penalize_unseen_trigrams(scores, history)

    def _ban_repeats(self, scores: Tensor, history: Tensor) -> None:
        """Bans the token that was just written, and each token that would complete an n-gram for the second time."""
        last_tokens = history[:, :, -1:]
        scores.scatter_add_(2, last_tokens, torch.full_like(scores[:, :, :1], _SOFT_BAN))

        size = self._rules.no_repeat
        if history.shape[2] >= size:
            ngrams = history.unfold(2, size, 1)
            context = ngrams[:, :, -1:, 1:]
            starts_with_context = (ngrams[..., :-1] == context).all(dim=3)
            scores.scatter_add_(2, ngrams[..., -1], (_SOFT_BAN * starts_with_context).to(scores.dtype))

    def _ban_bad_endings(self, scores: Tensor, history: Tensor) -> None:
        """Bans `END` after a `never_last` word, and keeps the length limit from cutting a caption off at one."""
        follows_bad_ending = torch.isin(history[:, :, -1], self._bad_endings)
        scores[:, :, END].masked_fill_(follows_bad_ending, -torch.inf)

        # The last two positions are reserved for a word that may end the caption, and for `END`.
        positions_left = self._max_length - history.shape[2]
        if positions_left == 2:
            scores[:, :, self._bad_endings] += _SOFT_BAN
        elif positions_left == 1:
            is_word = torch.arange(scores.shape[2], device=scores.device) != END
            scores += _SOFT_BAN * is_word

    def _penalize_unseen_trigrams(self, scores: Tensor, history: Tensor) -> None:
        with_start = functional.pad(history, (1, 0), value=END)
        first, second = with_start[:, :, -2:].split(1, dim=2)
        candidates = torch.arange(scores.shape[2], device=scores.device)
        trigrams = pack_trigram(first, second, candidates)

        known = self._known_trigrams
        nearest = torch.searchsorted(known, trigrams).clamp(max=len(known) - 1)
        is_unseen = known[nearest] != trigrams
        scores -= self._rules.unseen_cost * is_unseen
