"""Beam search, with rules that keep a weak model from looping, stopping halfway and stringing words as nobody does."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils import parametrize

from capcritic.learner.policies.captioner import Captioner, State, row_count
from capcritic.learner.policies.decoding import Captions, forbid_empty_caption
from capcritic.learner.policies.vocabulary import END, Vocabulary, pack_trigram

# Not minus infinity, so that a model with nothing else to say still gives a caption.
_RULED_OUT = -1e4


@dataclass(frozen=True)
class SearchRules:
    """docs/recipes.md has each under `decoding`."""

    min_length: int = 1
    no_repeat: int = 0
    never_last: Sequence[str] = ()
    unseen_cost: float = 0


NO_RULES = SearchRules()


class Referee:
    def __init__(self, rules: SearchRules, vocabulary: Vocabulary, max_length: int, device: torch.device) -> None:
        self._rules, self._max_length = rules, max_length
        self._unfinished = torch.tensor(vocabulary.known_tokens(rules.never_last), dtype=torch.long, device=device)
        self._seen = torch.tensor(vocabulary.trigrams if rules.unseen_cost else [], dtype=torch.long, device=device)

    def adjust(self, scores: Tensor, written: Tensor) -> None:
        """In place. `scores` are [images, beams, next tokens], and `written` is [images, beams, tokens so far]."""
        if not (position := written.shape[2]):
            return
        if position < self._rules.min_length:
            scores[:, :, END] = -torch.inf
        if self._rules.no_repeat:
            _rule_out_repeats(scores, written, self._rules.no_repeat)
        if len(self._unfinished):
            self._keep_the_ending_whole(scores, written)
        if len(self._seen):
            first, second = functional.pad(written, (1, 0), value=END)[:, :, -2:].split(1, dim=2)
            tokens = torch.arange(scores.shape[2], device=scores.device)
            trigrams = pack_trigram(first, second, tokens)
            nearest = torch.searchsorted(self._seen, trigrams).clamp(max=len(self._seen) - 1)
            scores -= self._rules.unseen_cost * (self._seen[nearest] != trigrams)

    def _keep_the_ending_whole(self, scores: Tensor, written: Tensor) -> None:
        scores[:, :, END].masked_fill_(torch.isin(written[:, :, -1], self._unfinished), -torch.inf)
        # So that it is not cut off either, its last two places are for a word that may end it, and the end.
        if (places_left := self._max_length - written.shape[2]) == 2:
            scores[:, :, self._unfinished] += _RULED_OUT
        elif places_left == 1:
            scores += _RULED_OUT * (torch.arange(scores.shape[2], device=scores.device) != END)


def _rule_out_repeats(scores: Tensor, written: Tensor, size: int) -> None:
    """In place, each next token that would repeat the one before it, or a run of `size` tokens."""
    scores.scatter_add_(2, written[:, :, -1:], torch.full_like(scores[:, :, :1], _RULED_OUT))
    if written.shape[2] >= size:
        runs = written.unfold(2, size, 1)
        would_repeat = (runs[..., :-1] == runs[:, :, -1:, 1:]).all(dim=3)
        scores.scatter_add_(2, runs[..., -1], (_RULED_OUT * would_repeat).to(scores.dtype))


@torch.no_grad()
@parametrize.cached()
def beam_search(model: Captioner, state: State, max_length: int, width: int, rules: SearchRules = NO_RULES) -> Captions:
    """The likeliest caption found that ends, with no length penalty; failing that, the likeliest one cut off."""
    count, referee = row_count(state), Referee(rules, model.vocabulary, max_length, model.device)
    best = torch.full((count, max_length), END, device=model.device)
    best_scores = torch.full((count,), -torch.inf, device=model.device)

    # These hold the images still being searched, each with one beam at first and up to `width` after that.
    images = torch.arange(count, device=model.device)
    beams = best[:, None].clone()
    scores = torch.zeros(count, 1, device=model.device)
    tokens = torch.full_like(images, END)

    for position in range(max_length):
        logits, state = model.step(state, tokens)
        searched, held, words = len(images), scores.shape[1], logits.shape[1]
        log_probs = forbid_empty_caption(model.policy(logits), position)
        extended = scores[:, :, None] + log_probs.view(searched, held, words)
        referee.adjust(extended, beams[:, :, :position])
        scores, choices = extended.flatten(1).topk(min(width, held * words), dim=1)
        own = torch.arange(searched, device=model.device)
        parents, tokens = choices // words, choices % words
        beams = beams[own[:, None], parents]
        beams[:, :, position] = tokens

        ended_scores, ended = scores.masked_fill(tokens != END, -torch.inf).max(dim=1)
        improved = ended_scores > best_scores[images]
        best[images] = torch.where(improved[:, None], beams[own, ended], best[images])
        best_scores[images] = torch.where(improved, ended_scores, best_scores[images])
        scores = scores.masked_fill(tokens == END, -torch.inf)

        # A score only falls, so an image is done once none of its beams is ahead of its best ended caption.
        going = (scores.amax(dim=1) > best_scores[images]).nonzero()[:, 0]
        if len(going) == 0:
            return Captions(best)
        state = model.select(state, (own[:, None] * held + parents)[going].flatten())
        images, beams, scores, tokens = images[going], beams[going], scores[going], tokens[going].flatten()

    cut_off = beams[torch.arange(len(images), device=model.device), scores.argmax(dim=1)]
    best[images] = torch.where(best_scores[images, None].isinf(), cut_off, best[images])
    return Captions(best)
