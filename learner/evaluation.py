"""Captioning a whole split, and scoring it."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch

from capcritic.common.messages import RequestItem, RewardBackend, RewardRequest
from capcritic.learner.beam_search import beam_search
from capcritic.learner.caption_stats import caption_stats
from capcritic.learner.captioner import Captioner, Features
from capcritic.learner.decoding import greedy
from capcritic.learner.devices import autocast
from capcritic.learner.features import ImageSet
from capcritic.learner.search_rules import NO_RULES, SearchRules
from capcritic.learner.settings import DecodingSettings
from capcritic.learner.team import ALONE, Team


@dataclass(frozen=True)
class Evaluation:
    captions: list[str]
    scores: dict[str, float]


@torch.no_grad()
def describe(model: Captioner, features: Features, decoding: DecodingSettings) -> list[str]:
    model.eval()
    with autocast(model.device):
        state = model.encode(features)
        rules = SearchRules(decoding.min_length, decoding.no_repeat, tuple(decoding.never_last), decoding.unseen_cost)
        if decoding.beam == 1 and rules == NO_RULES:
            captions = greedy(model, state, decoding.max_length)
        else:
            captions = beam_search(model, state, decoding.max_length, decoding.beam, rules)
    return captions.spell(model.vocabulary)[0]


@torch.no_grad()
def evaluate(
    model: Captioner,
    images: ImageSet,
    decoding: DecodingSettings,
    rewards: RewardBackend,
    reference_set: str,
    also: Iterable[str] = (),
    bad_endings: list[str] | None = None,
    team: Team = ALONE,
) -> Evaluation:
    """Plain CIDEr-D and the rewards `also`, without the end token. `reference_set` holds only this split's."""
    names = dict.fromkeys(["cider", *also], 1.0)
    own = np.arange(len(images.examples))[team.share(len(images.examples))]
    batch_size = max(1, model.beams_at_once // decoding.beam)

    def score_own() -> list[tuple[str, dict[str, list[float]]]]:
        captions, answers = [], []
        for rows in (own[start : start + batch_size] for start in range(0, len(own), batch_size)):
            with autocast(model.device):
                features = images.features(rows)
            texts = describe(model, features, decoding)
            items = [
                RequestItem(image_id=str(images.examples[row].image_id), captions=[text])
                for row, text in zip(rows, texts, strict=True)
            ]
            request = RewardRequest(
                items=items,
                reference_set=reference_set,
                rewards=names,
                bad_endings=bad_endings,
                extract=False,
                filler_penalty=False,
            )
            answers.append(rewards.submit(request))
            captions += texts
        return [*zip(captions, (item.components for answer in answers for item in answer.result().items), strict=True)]

    scored = [pair for share in team.each(score_own) for pair in share]
    captions = [caption for caption, _ in scored]
    means = {name: fmean(components[name][0] for _, components in scored) for name in names}
    return Evaluation(captions, means | caption_stats(captions, model.vocabulary.tokenizer))
