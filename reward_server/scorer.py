"""`capcritic.Scorer`, which gives rewards to the captions in a user's own training loop.

scorer_call.py turns a call's arguments into a request, and backends/scorer_sources.py answers that request.
"""

from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Unpack

from capcritic.common.batching import run_in_daemon_thread
from capcritic.common.errors import RewardError, SettingError, suggest
from capcritic.common.explanations import Explanation
from capcritic.common.messages import AnswerItem, CaptionSpans, ScoreItem, ScoreRequest, build_message
from capcritic.common.readers import CaptionData
from capcritic.common.readers.joined_references import require_separate_references
from capcritic.common.readers.options import ReadKeywords, ReadOptions
from capcritic.reward_server.backends.remote import is_service_url
from capcritic.reward_server.backends.scorer_sources import LOCAL_OPTIONS, LocalSource, RemoteSource
from capcritic.reward_server.http.bodies import LimitedRequest
from capcritic.reward_server.rewards import registry
from capcritic.reward_server.rewards.default import (
    DEFAULT_FOR_LONG_REFERENCES,
    DEFAULT_FOR_SHORT_REFERENCES,
    DEFAULT_WITHOUT_REFERENCES,
    announce_default_reward,
    default_reward,
)
from capcritic.reward_server.rewards.needs import column_names_in_needs
from capcritic.reward_server.rewards.registry import REQUEST_OPTION_FIELDS, Weights, reward_name
from capcritic.reward_server.rewards.user_rewards import is_user_reward
from capcritic.reward_server.scorer_arguments import ScoreKeywords
from capcritic.reward_server.scorer_call import ScorerCall, parse_call
from capcritic.reward_server.sets.photo_encoding import PhotoUse

# These options are sent as fields of every request.
_REQUEST_OPTIONS = {"end_token", "extract", "filler_penalty", "reference_set", *REQUEST_OPTION_FIELDS}
_READ_OPTIONS = ReadKeywords.__optional_keys__
_ALL_OPTIONS = {"wait", *_REQUEST_OPTIONS, *_READ_OPTIONS, *LOCAL_OPTIONS}


@dataclass(frozen=True)
class ScoreDetails:
    """The result of `Scorer.details`. Every list has one entry for each caption, in the order of the captions."""

    rewards: list[float]
    """The weighted sum of the rewards, less any filler penalty."""
    components: dict[str, list[float]]
    """The unweighted values of each reward, by name. A reward's parts are included, such as `critic.coverage`."""
    baselines: list[float] | None
    """The baseline of each caption, or None if the call asked for no baseline."""
    advantages: list[float] | None
    """The rewards minus their baselines, or None without a baseline.

    The baseline `group` also divides by the standard deviation.
    """
    explanations: list[Explanation] | None = None
    """The explanations that `Scorer.explain` returns. Other methods leave this as None."""
    spans: list[CaptionSpans] | None = None
    """The credit for spans of each caption's text, or None if none of the rewards gives any."""
    span_advantages: list[list[tuple[int, int, float]]] | None = None
    """With `credit="clause"`, adjacent stretches that cover each caption, as `(start, end, advantage)`."""
    token_advantages: list[list[float]] | None = None
    """The weight of each token's log-probability in the objective, if `credit="word"`."""
    candidate_advantages: list[list[list[float]]] | None = None
    """The weight of each candidate's probability in the objective, if `credit="word"`. Training needs both terms."""


class Scorer:
    """Scores captions with a weighted sum of rewards.

        scorer = capcritic.Scorer("references.json", rewards={"cider": 1, "ending_penalty": 0.5})
        rewards = scorer.score(["a dog runs", "a dog on the"], image_ids=[1, 1])

    A scorer can be pickled, and several threads may share one.

    Args:
        references: The ground-truth captions, in any form that `capcritic.evaluate` takes. Give the URL of a reward
            service instead to score there. Give None if each call will bring what the rewards need.
        rewards: One reward, a list of rewards, or a dict of their weights. A reward is a name, such as `"cider"`, or
            your own function or `Reward`. The default is `cider`, or `critic` if the references are long.
        **options: How captions are scored (`end_token`, `extract`, `filler_penalty`, `bad_endings`,
            `coverage_weight`), how local references are read (such as `split`, `tokenizer` and `images`), and how a
            service is used (`reference_set`, `wait`). A reward's settings go under its name, as in
            `hinge={"margin": 0.5}`. docs/python.md describes them all.
    """

    def __init__(self, references: CaptionData | None = None, rewards: Weights | None = None, **options: Any) -> None:
        _reject_unknown_options(options)
        options = {name: value for name, value in options.items() if value is not None}

        read_options = {name: options[name] for name in _READ_OPTIONS & options.keys()}
        self.reading = ReadOptions.from_keywords(**read_options)

        request_fields = {name: options[name] for name in _REQUEST_OPTIONS & options.keys()}
        chosen_rewards = None
        if rewards is not None:
            chosen_rewards = registry.parse_reward_weights(rewards)
            request_fields["rewards"] = {reward_name(reward): weight for reward, weight in chosen_rewards.items()}
        # Building a request without items checks the options before any references or models are loaded.
        self._request_template = build_message(LimitedRequest, items=[], **request_fields)
        self._chosen_weights = None if rewards is None else self._request_template.rewards
        self._has_scored = False

        self._source: LocalSource | RemoteSource
        if is_service_url(references):
            self._source = RemoteSource(str(references), chosen_rewards, options)
        else:
            self._source = LocalSource(references, chosen_rewards, options, self.reading)

    @property
    def weights(self) -> dict[str, float]:
        """The weight of each reward, by name. If no rewards were chosen, this may ask a service for its default."""
        if self._chosen_weights:
            return self._chosen_weights
        return {self._source.default_reward or DEFAULT_FOR_LONG_REFERENCES: 1.0}

    @property
    def looks_at_photos(self) -> bool:
        """Whether any of the rewards needs the photo."""
        return "photo" in self._needs

    @property
    def photo_use(self) -> PhotoUse:
        """What happens to a photo that comes with a call."""
        return self._source.photo_use

    @property
    def needed_columns(self) -> list[str]:
        """The names of the columns of the data that the rewards ask for. The prompt is the column `prompt`."""
        return column_names_in_needs(self._needs)

    @property
    def needs_an_image(self) -> bool:
        """Whether any of the rewards needs the references or the photo of a caption's image."""
        return not {"references", "corpus", "photo"}.isdisjoint(self._needs)

    @cached_property
    def _needs(self) -> list[str]:
        needs: list[str] = []
        for name in self.weights:
            needs.extend(self._source.needs_of(name))
        return needs

    def score(self, captions: Iterable[str], **keywords: Unpack[ScoreKeywords]) -> list[float]:
        """Returns the reward of each caption, in the order of the captions.

        Every list among the arguments has one entry for each caption. Pass only those that your rewards need.

        Args:
            captions: The texts to score.
            image_ids: The id of each caption's image in the scorer's references.
            references: The references of each caption, to be used in place of the scorer's.
            images: Each caption's photo, as a path, a file's bytes or a PIL image.
            prompts: The prompt that each caption answers, for a reward that asks for it.
            columns: A dict of further lists by name, for a reward that asks for them, such as `caption_qa`.
            ended: False for each caption that was cut off at the length limit. If you pass this, the end of a caption
                is scored as one more word.
        """
        return self.details(captions, **keywords).rewards

    def details(self, captions: Iterable[str], **keywords: Unpack[ScoreKeywords]) -> ScoreDetails:
        """Returns the rewards, the value of each reward on its own, and the advantages if you ask for a baseline.

        This takes the same arguments as `score`, and the following ones for a baseline.

        Args:
            baseline: `"leave-one-out"` subtracts the mean reward of the image's other captions. `"group"` subtracts
                the mean of all the image's captions, and divides by their standard deviation.
            baseline_captions: The caption whose reward to subtract from each caption's, such as the image's greedy
                caption. Pass this in place of `baseline`.
            baseline_ended: False for each baseline caption that was cut off. If you pass `ended` without this, it is
                guessed from the lengths of the captions that were cut off.
            credit: `"clause"` adds `span_advantages`, in which each clause has an advantage of its own. `"word"` adds
                `token_advantages` and `candidate_advantages`. It needs `choices` and the baseline `"leave-one-out"`.
            choices: A dict for each caption, with its `tokens`, their `candidates`, and `is_candidate`.
        """
        call = self._parse_call(captions, keywords)
        return self._score_call(call)

    def submit(self, captions: Iterable[str], **keywords: Unpack[ScoreKeywords]) -> Future[ScoreDetails]:
        """Starts scoring in another thread, and returns a future for the `ScoreDetails`.

        This takes the same arguments as `details`. They are read before the method returns, so you may change or reuse
        the lists afterwards.
        """
        call = self._parse_call(captions, keywords)
        return run_in_daemon_thread(lambda: self._score_call(call))

    def explain(self, captions: Iterable[str], **keywords: Unpack[ScoreKeywords]) -> list[Explanation]:
        """Returns an explanation of each caption: its words and sentences that lack support, and what it left out.

        This takes the same arguments as `score`. One of the rewards must be able to explain, as `critic` is.
        """
        call = self._parse_call(captions, keywords)
        return self._score_call(call, explain=True).explanations or []

    def answer(self, items: list[ScoreItem], **fields: Any) -> list[AnswerItem]:
        """Scores captions that are already grouped into `ScoreItem`s, and returns an answer for each item.

        `fields` are further fields of the `ScoreRequest`. An option that the scorer was created with overrides those
        fields.
        """
        # Only the first call is checked, so that one unusual row cannot stop a run that is under way.
        if items and not self._has_scored:
            self._check_first_references(items)

        for name in self._request_template.model_fields_set:
            fields[name] = getattr(self._request_template, name)
        fields["items"] = items
        fields["rewards"] = self.weights

        answer = self._source.answer(build_message(ScoreRequest, **fields))
        if items:
            self._has_scored = True
        return answer.items

    def _check_first_references(self, items: list[ScoreItem]) -> None:
        """Checks the references that came with the first call, and announces the default reward if it is in use."""
        references = list({tuple(item.references) for item in items if item.references})
        if self.reading.reference_separator is None:
            require_separate_references(references, "The data set")

        if self._chosen_weights:
            return
        if not self._source.default_reward and default_reward(references) != DEFAULT_FOR_LONG_REFERENCES:
            raise SettingError(
                f"With no set of references, the default is {DEFAULT_FOR_LONG_REFERENCES}, and only where they are "
                f"long. Give all your references at the start, for {DEFAULT_FOR_SHORT_REFERENCES}. Or name rewards, "
                f'such as "{DEFAULT_FOR_LONG_REFERENCES}" or "{DEFAULT_WITHOUT_REFERENCES}".'
            )
        (name,) = self.weights
        announce_default_reward(name)

    def _parse_call(self, captions: Iterable[str], keywords: Mapping[str, Any]) -> ScorerCall:
        return parse_call(
            captions, keywords, self.reading, self.photo_use, get_needed_columns=lambda: self.needed_columns
        )

    def _score_call(self, call: ScorerCall, explain: bool = False) -> ScoreDetails:
        fields: dict[str, Any] = {"baseline": call.baseline, "end_token": call.end_token, "explain": explain}
        if call.credit:  # A service of an earlier release refuses the field.
            fields["credit"] = call.credit
        answers = self.answer(call.items, **fields)

        baselines = None
        advantages = None
        if call.baseline:
            baselines = call.in_caption_order(answer.baselines for answer in answers)
            advantages = call.in_caption_order(answer.advantages for answer in answers)

        explanations = None
        if explain:
            explanations = call.in_caption_order(answer.explanations for answer in answers)

        spans = None
        if answers and all(answer.spans for answer in answers):
            spans = call.in_caption_order(answer.spans for answer in answers)

        span_advantages = None
        if call.credit == "clause":
            span_advantages = call.in_caption_order(answer.span_advantages for answer in answers)

        token_advantages = None
        candidate_advantages = None
        if call.credit == "word":
            token_advantages = call.in_caption_order(answer.token_advantages for answer in answers)
            candidate_advantages = call.in_caption_order(answer.candidate_advantages for answer in answers)

        return ScoreDetails(
            rewards=call.in_caption_order(answer.rewards for answer in answers),
            components=self._merge_components(call, answers),
            baselines=baselines,
            advantages=advantages,
            explanations=explanations,
            spans=spans,
            span_advantages=span_advantages,
            token_advantages=token_advantages,
            candidate_advantages=candidate_advantages,
        )

    def _merge_components(self, call: ScorerCall, answers: list[AnswerItem]) -> dict[str, list[float]]:
        """Returns the values of each reward and of each part, in the order of the caller's captions."""
        names = answers[0].components.keys() if answers else self.weights.keys()
        if any(answer.components.keys() != names for answer in answers):
            raise RewardError(
                "A reward gave other parts for some captions than for others. It must always give the same."
            )

        components = {}
        for name in names:
            components[name] = call.in_caption_order(answer.components[name] for answer in answers)
        return components


def _reject_unknown_options(options: Mapping[str, Any]) -> None:
    """Raises `SettingError` for an unknown option. The settings of a user's reward may go under that reward's name."""
    unknown = sorted(name for name in options.keys() - _ALL_OPTIONS if not is_user_reward(name))
    if unknown:
        raise SettingError(f"There is no option '{unknown[0]}'. {suggest(unknown[0], _ALL_OPTIONS)}")
