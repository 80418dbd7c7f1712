"""Beam search over a batch of images, for any captioner."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from capcritic.learner.captioner import Captioner, State, row_count
from capcritic.learner.decoding import Captions, never_empty
from capcritic.learner.vocabulary import END

# Not minus infinity, so that a model with nothing else to say still gives a caption.
_RULED_OUT = -1e4


@torch.no_grad()
@parametrize.cached()
def beam_search(
    model: Captioner,
    state: State,
    max_length: int,
    width: int,
    min_length: int = 1,
    no_repeat: int = 0,
    never_last: Sequence[int] = (),
) -> Captions:
    """The likeliest caption found that ends, with no length penalty; failing that, the likeliest one cut off.

    It has `min_length` tokens before its end. No run of `no_repeat` tokens comes twice in it, and it
    does not end on a token of `never_last`.
    """
    unfinished = torch.tensor(never_last, dtype=torch.long, device=model.device)
    count = row_count(state)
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
        log_probs = never_empty(model.policy(logits), position)
        extended = scores[:, :, None] + log_probs.view(searched, held, words)
        if 0 < position < min_length:
            extended[:, :, END] = -torch.inf
        if no_repeat and position:
            _rule_out_repeats(extended, beams[:, :, :position], no_repeat)
        if never_last and position:
            extended[:, :, END].masked_fill_(torch.isin(beams[:, :, position - 1], unfinished), -torch.inf)
        # So that it is not cut off either, its last two places are for a word that may end it, and the end.
        if never_last and position == max_length - 2:
            extended[:, :, unfinished] += _RULED_OUT
        if never_last and position == max_length - 1:
            extended += _RULED_OUT * (torch.arange(words, device=model.device) != END)
        extended = extended.flatten(1)
        scores, choices = extended.topk(min(width, extended.shape[1]), dim=1)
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


def _rule_out_repeats(scores: Tensor, written: Tensor, size: int) -> None:
    """In place, each next token that would repeat the one before it, or a run of `size` tokens."""
    scores.scatter_add_(2, written[:, :, -1:], torch.full_like(scores[:, :, :1], _RULED_OUT))
    if written.shape[2] >= size:
        runs = written.unfold(2, size, 1)
        would_repeat = (runs[..., :-1] == runs[:, :, -1:, 1:]).all(dim=3)
        scores.scatter_add_(2, runs[..., -1], (_RULED_OUT * would_repeat).to(scores.dtype))
