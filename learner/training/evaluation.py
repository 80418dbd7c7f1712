"""Captions a whole split, and scores the captions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch

from capcritic.common.caption_stats import caption_stats
from capcritic.common.dataset import Prediction
from capcritic.common.messages import RewardBackend, ScoreItem, ScoreRequest
from capcritic.embedder.devices import autocast
from capcritic.learner.data.features import ImageSet
from capcritic.learner.policies.beam_search import beam_search
from capcritic.learner.policies.captioner import Captioner, Features, State
from capcritic.learner.policies.captions import Captions, join_captions
from capcritic.learner.policies.decoding import greedy
from capcritic.learner.policies.large_captioner import Part, decode_in_parts, for_decoding
from capcritic.learner.policies.search_rules import NO_RULES, SearchRules
from capcritic.learner.settings import DecodingSettings
from capcritic.learner.training.learner_group import SINGLE_LEARNER, LearnerGroup


@dataclass(frozen=True)
class Evaluation:
    """A model's caption for each image of a split, and the mean of each reward and statistic over those captions."""

    captions: list[str]
    scores: dict[str, float]


def images_per_batch(model: Captioner, decoding: DecodingSettings) -> int:
    """Returns the number of images to give `predict` at once. A large model splits them further if it must."""
    return max(1, model.evaluation_beams // decoding.beam)


@torch.no_grad()
def predict(model: Captioner, features: Features, decoding: DecodingSettings) -> list[Prediction]:
    """Captions a batch of images by beam search, or by greedy decoding where that gives the same result."""
    rules = SearchRules(
        min_length=decoding.min_length,
        no_repeat=decoding.no_repeat,
        never_last=tuple(decoding.never_last),
        unseen_cost=decoding.unseen_cost,
    )

    def search(state: State, _: Part) -> Captions:
        if decoding.beam == 1 and rules == NO_RULES:
            return greedy(model, state, decoding.max_length)
        return beam_search(model, state, decoding.max_length, decoding.beam, rules)

    parts = decode_in_parts(
        model, features, search, copies=decoding.beam, max_length=decoding.max_length, keep_together=True
    )
    captions = join_captions(parts)

    texts, ended = captions.decode(model.vocabulary)
    cut_off = [not has_ended for has_ended in ended]
    if decoding.never_last:
        # That rule forces an end token into the last position, so a caption that reaches it was ended by the limit.
        cut_off = captions.mask[:, -1].tolist()
    return [Prediction(text, is_cut_off) for text, is_cut_off in zip(texts, cut_off, strict=True)]


@torch.no_grad()
def evaluate(
    model: Captioner,
    images: ImageSet,
    decoding: DecodingSettings,
    rewards: RewardBackend,
    reference_set: str,
    *,
    extra_rewards: Iterable[str] = (),
    reward_options: Mapping[str, Any] | None = None,
    learners: LearnerGroup = SINGLE_LEARNER,
) -> Evaluation:
    """Captions every image, and scores the captions by `extra_rewards`, and by CIDEr-D if the split has references.

    `reference_set` must be this split's own. As in any evaluation, the end token is not scored.
    """
    has_references = bool(images.examples[0].captions)
    weights = {"cider": 1.0} if has_references else {}
    weights |= dict.fromkeys(extra_rewards, 1.0)
    local_rows = np.arange(len(images.examples))[learners.shard(len(images.examples))]
    batch_size = images_per_batch(model, decoding)

    def evaluate_shard() -> tuple[list[Prediction], list[dict[str, list[float]]]]:
        """Returns the prediction and the rewards for each of this learner's images."""
        predictions = []
        answers = []
        for start in range(0, len(local_rows), batch_size):
            rows = local_rows[start : start + batch_size]
            with autocast(model.device):
                features = images.features(rows)
            batch_predictions = predict(model, features, decoding)
            predictions.extend(batch_predictions)

            items = [
                ScoreItem(image_id=str(images.examples[row].image_id), captions=[prediction.text])
                for row, prediction in zip(rows, batch_predictions, strict=True)
            ]
            request = ScoreRequest(
                items=items,
                reference_set=reference_set,
                rewards=weights,
                extract=False,
                filler_penalty=False,
                **(reward_options or {}),
            )
            answers.append(rewards.submit(request))  # It is scored while the next batch is decoded.

        components: list[dict[str, list[float]]] = []
        for answer in answers:
            components.extend(item.components for item in answer.result().items)
        return predictions, components

    with for_decoding(model):
        shards = learners.all_gather(evaluate_shard)

    all_predictions = []
    all_components = []
    for predictions, components in shards:
        all_predictions.extend(predictions)
        all_components.extend(components)

    texts = [prediction.text for prediction in all_predictions]
    scores = {}
    for name in weights:
        scores[name] = fmean(image_rewards[name][0] for image_rewards in all_components)
    scores |= caption_stats(texts, model.vocabulary.tokenizer)
    scores["cut_off"] = fmean(prediction.cut_off for prediction in all_predictions)
    return Evaluation(texts, scores)
