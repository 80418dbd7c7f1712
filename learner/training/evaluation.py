"""Captioning a whole split, and scoring it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch

from capcritic.common.caption_stats import caption_stats
from capcritic.common.messages import RewardBackend, ScoreItem, ScoreRequest
from capcritic.embedder.devices import autocast
from capcritic.learner.data.features import ImageSet
from capcritic.learner.policies.beam_search import NO_RULES, SearchRules, beam_search
from capcritic.learner.policies.captioner import Captioner, Features
from capcritic.learner.policies.decoding import greedy
from capcritic.learner.settings import DecodingSettings
from capcritic.learner.training.team import SINGLE_LEARNER, Team


@dataclass(frozen=True)
class Evaluation:
    captions: list[str]
    scores: dict[str, float]


def describe(model: Captioner, features: Features, decoding: DecodingSettings) -> list[str]:
    return _search(model, features, decoding)[0]


@torch.no_grad()
def _search(model: Captioner, features: Features, decoding: DecodingSettings) -> tuple[list[str], list[bool]]:
    """Returns each image's caption, and whether the length limit cut it off."""
    model.eval()
    with autocast(model.device):
        state = model.encode(features)
        rules = SearchRules(decoding.min_length, decoding.no_repeat, tuple(decoding.never_last), decoding.unseen_cost)
        if decoding.beam == 1 and rules == NO_RULES:
            captions = greedy(model, state, decoding.max_length)
        else:
            captions = beam_search(model, state, decoding.max_length, decoding.beam, rules)
    texts, ended = captions.decode(model.vocabulary)
    if decoding.never_last:  # That rule forces an end in the last place, which is the limit's doing too.
        return texts, captions.mask[:, -1].tolist()
    return texts, [not has_ended for has_ended in ended]


@torch.no_grad()
def evaluate(
    model: Captioner,
    images: ImageSet,
    decoding: DecodingSettings,
    rewards: RewardBackend,
    reference_set: str,
    also: Iterable[str] = (),
    options: Mapping[str, Any] | None = None,
    learners: Team = SINGLE_LEARNER,
) -> Evaluation:
    """The rewards `also`, and CIDEr-D if there are references, without the end token. The set is this split's own."""
    names = dict.fromkeys([*(["cider"] if images.examples[0].captions else []), *also], 1.0)
    own = np.arange(len(images.examples))[learners.shard(len(images.examples))]
    batch_size = max(1, model.beams_at_once // decoding.beam)

    def score_own() -> list[tuple[str, bool, dict[str, list[float]]]]:
        captions: list[str] = []
        cut_off: list[bool] = []
        answers = []
        for rows in (own[start : start + batch_size] for start in range(0, len(own), batch_size)):
            with autocast(model.device):
                features = images.features(rows)
            texts, were_cut_off = _search(model, features, decoding)
            items = [
                ScoreItem(image_id=str(images.examples[row].image_id), captions=[text])
                for row, text in zip(rows, texts, strict=True)
            ]
            request = ScoreRequest(
                items=items,
                reference_set=reference_set,
                rewards=names,
                extract=False,
                filler_penalty=False,
                **(options or {}),
            )
            answers.append(rewards.submit(request))
            captions += texts
            cut_off += were_cut_off
        components = [item.components for answer in answers for item in answer.result().items]
        return [*zip(captions, cut_off, components, strict=True)]

    scored = [row for share in learners.each(score_own) for row in share]
    captions, cut_off, components = map(list, zip(*scored, strict=True))
    means = {name: fmean(by_reward[name][0] for by_reward in components) for name in names}
    style = caption_stats(captions, model.vocabulary.tokenizer) | {"cut_off": fmean(cut_off)}
    return Evaluation(captions, means | style)
