"""The `caption_qa` reward, which tests what a reader can tell about a photo from its caption alone, as in CapRL."""

import random
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field

from capcritic.common.errors import DataError, RequestError
from capcritic.embedder.questions.models import JudgeSettings
from capcritic.embedder.questions.question import Question
from capcritic.embedder.serving.models import Model
from capcritic.reward_server.rewards.base import Reward, Scores, combine_fingerprints
from capcritic.reward_server.rewards.batch import Batch
from capcritic.reward_server.rewards.multiple_choice import MultipleChoice, parse_questions
from capcritic.reward_server.rewards.needs import COLUMN_PREFIX
from capcritic.reward_server.rewards.quoting import as_plain_line, caption_for_a_judge
from capcritic.reward_server.rewards.traits import Traits
from capcritic.reward_server.sets.caption_set import CaptionSet

_CONTEXT = 'Here is the caption of a photo that you cannot see: "{caption}"'
_QUESTION = "\nQuestion: {question}\nChoices:\n{options}\nAnswer with the letter."
_NOT_SAID = "The caption does not say"


class _Asked(NamedTuple):
    """A question as it is put to the judge."""

    text: str
    letters: tuple[str, ...]
    """The letter of each option. The last one stands for "the caption does not say"."""
    right_option: int


class CaptionQa(Reward):
    """`caption_qa` is the share of the photo's questions that a judge is expected to get right, from 0 to 1.

    The judge is shown the caption, and never the photo.
    """

    class Settings(JudgeSettings):
        column: str = Field(default="questions", min_length=1)
        """The column of the data that has each photo's multiple-choice questions."""
        max_questions: int = Field(default=8, ge=1, le=1000)
        """How many of a photo's questions are asked. Every caption of the photo gets the same ones."""

    traits = Traits(reads_tokens=False)

    @property
    def needs(self) -> tuple[str, ...]:
        return (COLUMN_PREFIX + self.settings.column,)

    @property
    def models(self) -> list[Model]:
        return [self.settings.judge("caption_qa", sees_photos=False)]

    def fingerprint(self, of_models: Sequence[str]) -> str:
        return combine_fingerprints([*of_models, repr((_CONTEXT, _QUESTION, _NOT_SAID, self.settings.max_questions))])

    def check(self, data: CaptionSet, corpus: CaptionSet) -> None:
        for image_id, cell in zip(data.ids, data.columns[self.settings.column], strict=True):
            self._choose_questions(cell, image_id)

    def score(self, batch: Batch, state: None) -> Scores:
        asked_by_row = {}
        questions = []
        for row, cell in enumerate(batch.columns[self.settings.column]):
            chosen = self._choose_questions(cell, batch.image_ids[row])
            caption = caption_for_a_judge(batch.captions[row])
            if caption:
                asked_by_row[row] = chosen
                context = _CONTEXT.format(caption=caption)
                questions += [Question(asked.text, asked.letters, context=context) for asked in chosen]

        # An empty caption answers nothing, however well the judge could guess.
        accuracy = np.zeros(len(batch.captions))
        unanswered = np.ones(len(batch.captions))
        answers = iter(batch.models.encode(self.models[0], questions))
        for row, chosen in asked_by_row.items():
            answered = [(asked, next(answers)) for asked in chosen]
            accuracy[row] = np.mean([probabilities[asked.right_option] for asked, probabilities in answered])
            unanswered[row] = np.mean([probabilities[-1] for _, probabilities in answered])
        return Scores(accuracy, parts={"unanswered": unanswered})

    def _choose_questions(self, cell: Any, image_id: str) -> list[_Asked]:
        try:
            questions = parse_questions(cell)
        except DataError as error:
            image = f" of image {image_id!r:.80}" if image_id else ""
            raise RequestError(f"caption_qa cannot read the column {self.settings.column!r}{image}: {error}") from None

        # The draw depends only on the questions, so a photo's captions are compared fairly, and a retry agrees.
        rng = random.Random(ascii(questions))
        chosen = rng.sample(questions, min(len(questions), self.settings.max_questions))
        return [_shuffle_options(question, rng) for question in chosen]


def _shuffle_options(question: MultipleChoice, rng: random.Random) -> _Asked:
    """Puts the options in a random order, so that neither the data's favourite letter nor the judge's matters."""
    order = rng.sample(range(len(question.options)), len(question.options))
    options = [*(question.options[position] for position in order), _NOT_SAID]
    letters = tuple(ascii_uppercase[: len(options)])

    lines = [f"{letter}. {as_plain_line(option)}" for letter, option in zip(letters, options, strict=True)]
    text = _QUESTION.format(question=as_plain_line(question.question), options="\n".join(lines))
    return _Asked(text, letters, right_option=order.index(question.right_option))
