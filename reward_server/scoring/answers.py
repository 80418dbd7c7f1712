"""Answers a scoring request. Every back end ends in `score`, which is why they all agree."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from capcritic.common.errors import RequestError, suggest
from capcritic.common.explanations import Explanation
from capcritic.common.messages import AnswerItem, CaptionSpans, ScoreAnswer, ScoreItem, ScoreRequest
from capcritic.embedder.serving.models import Models
from capcritic.reward_server.rewards import calls
from capcritic.reward_server.rewards.batch import Batch
from capcritic.reward_server.rewards.language_check import require_supported_language
from capcritic.reward_server.rewards.needs import column_names_in_needs
from capcritic.reward_server.rewards.registry import canonical_name
from capcritic.reward_server.rewards.results import CheckedScores, weighted_sum
from capcritic.reward_server.rewards.traits import get_traits
from capcritic.reward_server.scoring import item_inputs
from capcritic.reward_server.scoring.baselines import baselines_and_advantages
from capcritic.reward_server.scoring.clause_credit import advantages_by_clause
from capcritic.reward_server.scoring.completion_batch import CompletionBatch
from capcritic.reward_server.scoring.filler import filler_cost
from capcritic.reward_server.scoring.prefix_values import continuation_values
from capcritic.reward_server.scoring.prepared_set import PreparedReward, PreparedSet
from capcritic.reward_server.scoring.word_credit import list_continuations, word_advantages
from capcritic.reward_server.sets.caption_set import CaptionSet

# Raise this whenever the same request would get another answer.
SCORER_VERSION = 3

Timer = Callable[[str, float], None]
"""A function that is told each reward's name, and the seconds that the reward took."""


def score(request: ScoreRequest, prepared: PreparedSet, models: Models, timer: Timer | None = None) -> ScoreAnswer:
    """Returns the rewards, and any advantages, of the request's captions."""
    rewards = _requested_rewards(request, prepared)
    if request.check_language:
        item_references = [item.references for item in request.items if item.references]
        require_supported_language([reward for reward, _ in rewards.values()], item_references)

    # Items whose references come from different places are scored in separate batches.
    sources = [item_inputs.reference_source(item, prepared.data) for item in request.items]
    items_by_source: dict[str, list[ScoreItem]] = {}
    for source, item in zip(sources, request.items, strict=True):
        items_by_source.setdefault(source, []).append(item)

    scoring = _Scoring(request, rewards, prepared.data, models, timer)
    answers_by_source = {source: iter(scoring.answer(items, source)) for source, items in items_by_source.items()}
    answers = [next(answers_by_source[source]) for source in sources]
    return ScoreAnswer(items=answers, reference_set=prepared.name or None, scorer_version=SCORER_VERSION)


def _requested_rewards(request: ScoreRequest, prepared: PreparedSet) -> dict[str, PreparedReward]:
    """Returns the request's rewards under the request's own spelling of their names."""
    rewards = {}
    for name in request.rewards:
        reward = prepared.rewards.get(canonical_name(name))
        if reward is None:
            raise RequestError(f"There is no reward {name!r:.80} here. {suggest(name, prepared.rewards)}")
        rewards[name] = reward
    return rewards


@dataclass(slots=True)
class _Scoring:
    """The scoring of one request."""

    request: ScoreRequest
    rewards: Mapping[str, PreparedReward]
    stored: CaptionSet
    models: Models
    timer: Timer | None

    def answer(self, items: list[ScoreItem], source: str) -> list[AnswerItem]:
        """Scores items whose references come from the same place as one batch, and returns an answer for each item."""
        texts, ended, sizes = _flatten(items)
        completions = CompletionBatch.from_completions(texts, self.request)
        if any(get_traits(reward).reads_sentences for reward, _ in self.rewards.values()):
            completions = completions.blank_overlong_captions()
        batch = self._batch(items, source, completions.captions, texts, ended, sizes)

        scores = self._run_rewards(batch)
        weighted = weighted_sum(scores, self.request.rewards, len(texts))
        filler = completions.filler_units(batch)
        filler_costs = None if filler is None else filler_cost(filler, weighted)
        totals = (weighted if filler_costs is None else weighted - filler_costs).tolist()
        components = _components(scores)
        spans = _spans(scores, batch.captions)
        explanations = self._explanations(batch) if self.request.explain else None

        answers = []
        start = 0
        for item, size in zip(items, sizes, strict=True):
            # An item's baseline caption follows its samples, and is left out of `rows`.
            rows = slice(start, start + len(item.captions))
            item_components = {name: values[rows] for name, values in components.items()}
            answer = AnswerItem(rewards=totals[rows], components=item_components)
            if completions.extracted and completions.extracted[rows] != item.captions:
                answer.extracted = list(completions.extracted[rows])
            if completions.too_long and any(completions.too_long[rows]):
                answer.too_long = list(completions.too_long[rows])
            if filler_costs is not None and filler_costs[rows].any():
                answer.filler = filler_costs[rows].tolist()
            if self.request.baseline:
                group = totals[start : start + size]
                answer.baselines, answer.advantages = baselines_and_advantages(self.request.baseline, group)
                if self.request.credit == "clause":
                    answer.span_advantages = [
                        advantages_by_clause(scores, self.request.rewards, batch, row, advantage)
                        for row, advantage in enumerate(answer.advantages, start)
                    ]
            if spans:
                answer.spans = spans[rows]
            if explanations:
                answer.explanations = explanations[rows]
            answers.append(answer)
            start += size

        if self.request.credit == "word":
            self._add_word_credit(items, answers, batch)
        return answers

    def _add_word_credit(self, items: list[ScoreItem], answers: list[AnswerItem], batch: Batch) -> None:
        """Adds the advantages of tokens and candidates to the answers. All the items' prefixes are scored together."""
        continuations_by_row = {}
        first_row = 0
        for item in items:
            continuations_by_row[first_row] = list_continuations(item.choices or ())
            first_row += len(item.captions)
        values_by_row = continuation_values(continuations_by_row, batch, self.rewards, self.request.rewards)

        for item, answer, values in zip(items, answers, values_by_row.values(), strict=True):
            credit = word_advantages(item.choices or (), answer.rewards, values)
            answer.token_advantages = credit.token_advantages
            answer.candidate_advantages = credit.candidate_advantages

    def _batch(
        self,
        items: list[ScoreItem],
        source: str,
        captions: list[str],
        completions: list[str],
        ended: NDArray[np.bool_],
        sizes: list[int],
    ) -> Batch:
        needs: set[str] = set()
        for reward, _ in self.rewards.values():
            needs.update(reward.needs)
        item_of_each_caption: list[ScoreItem] = []
        for item, size in zip(items, sizes, strict=True):
            item_of_each_caption += [item] * size

        data, numbers = item_inputs.find_references(items, source, self.stored, needs, self.request.extract)
        return Batch(
            captions=captions,
            completions=completions,
            image_ids=[item.image_id for item in item_of_each_caption],
            data=data,
            numbers=numbers.repeat(sizes),
            ended=ended,
            models=self.models,
            photos=item_inputs.find_photos(item_of_each_caption, self.stored, needs),
            end_token=self.request.end_token,
            request=self.request,
            columns={name: item_inputs.find_column(name, items, self.stored) for name in column_names_in_needs(needs)},
        )

    def _run_rewards(self, batch: Batch) -> dict[str, CheckedScores]:
        scores = {}
        for name, (reward, state) in self.rewards.items():
            started = time.perf_counter()
            scores[name] = calls.score(reward, batch, state)
            if self.timer:
                self.timer(name, time.perf_counter() - started)
        return scores

    def _explanations(self, batch: Batch) -> list[Explanation]:
        """Returns the explanations of the first reward that gives any."""
        for reward, state in self.rewards.values():
            explanations = calls.explain(reward, batch, state)
            if explanations:
                return explanations
        raise RequestError("None of these rewards explains itself. Name one that does, such as critic or fact_check.")


def _flatten(items: list[ScoreItem]) -> tuple[list[str], NDArray[np.bool_], list[int]]:
    """Returns all captions in one list, whether each caption ended, and how many captions belong to each item.

    An item's baseline caption comes after its samples, and is counted with them.
    """
    captions: list[str] = []
    ended: list[bool] = []
    sizes = []
    for item in items:
        start = len(captions)
        captions += item.captions
        ended += item.ended or [True] * len(item.captions)
        if item.baseline_caption is not None:
            captions.append(item.baseline_caption)
            ended.append(item.baseline_ended)
        sizes.append(len(captions) - start)
    return captions, np.array(ended, np.bool_), sizes


def _components(scores: Mapping[str, CheckedScores]) -> dict[str, list[float]]:
    """Returns each reward's unweighted values under its name, and its parts as `REWARD.PART`."""
    components = {}
    for name, reward_scores in scores.items():
        components[name] = reward_scores.values.tolist()
        for part, values in reward_scores.parts.items():
            components[f"{name}.{part}"] = values.tolist()
    return components


def _spans(scores: Mapping[str, CheckedScores], captions: list[str]) -> list[CaptionSpans] | None:
    """Returns each caption's spans by reward, or None if no reward gave any."""
    spans_by_reward = {name: result.spans for name, result in scores.items() if result.spans is not None}
    if not spans_by_reward:
        return None
    caption_spans = []
    for row, caption in enumerate(captions):
        by_reward = {name: spans[row] for name, spans in spans_by_reward.items()}
        caption_spans.append(CaptionSpans(caption=caption, by_reward=by_reward))
    return caption_spans
