"""Sends sampled captions to the rewards."""

from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np
from numpy.typing import NDArray

from capcritic.common.dataset import Example
from capcritic.common.messages import Baseline, RewardBackend, ScoreAnswer, ScoreItem, ScoreRequest
from capcritic.common.token_choices import TokenChoices
from capcritic.learner.policies.captions import DecodedCaptions
from capcritic.learner.settings import RlSettings


class RolloutScorer:
    """Builds the score requests of the RL stage, and submits them to a reward back end."""

    def __init__(
        self,
        backend: RewardBackend,
        examples: Sequence[Example],
        settings: RlSettings,
        *,
        reference_set: str,
        baseline: Baseline | None,
    ) -> None:
        """If `baseline` is None, the answers have rewards but no advantages."""
        self._backend = backend
        self._examples = examples
        self._settings = settings
        self._reference_set = reference_set
        self._baseline = baseline

    def submit(
        self,
        rows: NDArray[np.int64],
        captions: DecodedCaptions,
        baselines: DecodedCaptions | None = None,
        choices: list[TokenChoices] | None = None,
    ) -> Future[ScoreAnswer]:
        """Starts scoring the captions of the images at `rows`, and returns a future of the answer.

        Every image has the same number of `captions`, which are adjacent. `baselines` has one caption for each image.
        `choices` has an entry for each caption, if credit is by word.
        """
        per_image = len(captions.texts) // len(rows)
        items = []
        for index, row in enumerate(rows):
            group = slice(index * per_image, (index + 1) * per_image)
            image_id = str(self._examples[row].image_id)
            item = ScoreItem(image_id=image_id, captions=captions.texts[group], ended=captions.ended[group])
            if baselines is not None:
                item.baseline_caption = baselines.texts[index]
                item.baseline_ended = baselines.ended[index]
            if choices is not None:
                item.choices = choices[group]
            items.append(item)

        options = self._settings.reward_options
        # A service of an earlier release refuses the field, so it is sent only when it matters.
        if self._baseline and self._settings.credit in ("word", "clause"):
            options["credit"] = self._settings.credit

        request = ScoreRequest(
            items=items,
            reference_set=self._reference_set,
            rewards=self._settings.rewards,
            baseline=self._baseline,
            end_token=self._settings.end_token,
            # The captioner learned from references whose markers were already cut, so there is nothing to extract.
            # The text that is scored is therefore the text that `Rollout.offsets` points into.
            extract=False,
            **options,
        )
        return self._backend.submit(request)
