"""Beam search over a batch of images, for any captioner."""

import torch
from torch.nn.utils import parametrize

from capcritic.learner.captioner import Captioner, State, row_count
from capcritic.learner.decoding import Captions, never_empty
from capcritic.learner.search_rules import NO_RULES, Referee, SearchRules
from capcritic.learner.vocabulary import END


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
        log_probs = never_empty(model.policy(logits), position)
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
