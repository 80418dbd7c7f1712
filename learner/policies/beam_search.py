"""Beam search, for any captioner."""

import torch
from torch.nn.utils import parametrize

from capcritic.learner.policies.captioner import Captioner, State, row_count
from capcritic.learner.policies.captions import Captions
from capcritic.learner.policies.decoding import forbid_empty_caption
from capcritic.learner.policies.search_rules import NO_RULES, RulesLogitsProcessor, SearchRules
from capcritic.learner.policies.vocabulary import END


@torch.no_grad()
@parametrize.cached()  # Normalised weights are computed once, and not for each token.
def beam_search(model: Captioner, state: State, max_length: int, width: int, rules: SearchRules = NO_RULES) -> Captions:
    """Returns, for each row of `state`, the likeliest finished caption that the search finds, with no length penalty.

    If none of an image's beams ends within `max_length`, its caption is the likeliest beam, cut off.
    """
    device = model.device
    image_count = row_count(state)
    state = model.start_decoding(state, image_count * width, max_length)
    logits_processor = RulesLogitsProcessor(rules, model.vocabulary, max_length, device)
    best_captions = torch.full((image_count, max_length), END, device=device)
    best_scores = torch.full((image_count,), -torch.inf, device=device)

    # These cover only the images that are still being searched. Each has one beam at first, and then up to `width`.
    active_images = torch.arange(image_count, device=device)
    beams = best_captions[:, None].clone()  # [images, beams, max_length]
    scores = torch.zeros(image_count, 1, device=device)  # [images, beams]
    tokens = torch.full_like(active_images, END)

    for position in range(max_length):
        # Score every continuation of every beam.
        logits, state = model.step(state, tokens)
        active_count, beam_count = scores.shape
        vocabulary_size = logits.shape[1]
        log_probs = forbid_empty_caption(model.policy(logits), position)
        candidate_scores = scores[:, :, None] + log_probs.view(active_count, beam_count, vocabulary_size)
        logits_processor.apply(candidate_scores, beams[:, :, :position])

        # Keep the best continuations of each image.
        scores, choices = candidate_scores.flatten(1).topk(min(width, beam_count * vocabulary_size), dim=1)
        parent_beams = choices // vocabulary_size
        tokens = choices % vocabulary_size
        image_indices = torch.arange(active_count, device=device)
        beams = beams[image_indices[:, None], parent_beams]
        beams[:, :, position] = tokens

        # Record each image's best finished beam if it beats the earlier ones, and retire all finished beams.
        finished_scores, finished_beams = scores.masked_fill(tokens != END, -torch.inf).max(dim=1)
        finished_captions = beams[image_indices, finished_beams]
        improved = finished_scores > best_scores[active_images]
        best_captions[active_images] = torch.where(improved[:, None], finished_captions, best_captions[active_images])
        best_scores[active_images] = torch.where(improved, finished_scores, best_scores[active_images])
        scores = scores.masked_fill(tokens == END, -torch.inf)

        # A score can only fall, so an image is done once none of its beams is ahead of its best finished caption.
        still_active = (scores.amax(dim=1) > best_scores[active_images]).nonzero()[:, 0]
        if len(still_active) == 0:
            return Captions(best_captions)
        parent_rows = image_indices[:, None] * beam_count + parent_beams
        state = model.select(state, parent_rows[still_active].flatten())
        active_images = active_images[still_active]
        beams = beams[still_active]
        scores = scores[still_active]
        tokens = tokens[still_active].flatten()

    cut_off_captions = beams[torch.arange(len(active_images), device=device), scores.argmax(dim=1)]
    never_finished = best_scores[active_images, None].isinf()
    best_captions[active_images] = torch.where(never_finished, cut_off_captions, best_captions[active_images])
    return Captions(best_captions)
