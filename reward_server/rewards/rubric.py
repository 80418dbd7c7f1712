"""The `rubric` reward, which puts the user's own question about a caption to a judge."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import Field, field_validator

from capcritic.common.errors import SettingError
from capcritic.embedder.questions.models import JudgeSettings
from capcritic.embedder.questions.question import Question
from capcritic.embedder.serving.models import Model
from capcritic.reward_server.rewards.base import FloatArray, Reward, combine_fingerprints
from capcritic.reward_server.rewards.batch import Batch
from capcritic.reward_server.rewards.needs import COLUMN_PREFIX
from capcritic.reward_server.rewards.quoting import as_plain_line, caption_for_a_judge
from capcritic.reward_server.rewards.traits import Traits

# Only a name in braces is a field, so other braces need no escaping. Unlike `str.format`, this reaches no attribute.
_FIELD = re.compile(r"\{\{? *([^\W\d][\w.]*) *\}\}?")
_NEED_OF_FIELD = {"photo": "photo", "image": "photo", "references": "references"}


class Rubric(Reward):
    """`rubric` is the rating that a judge is expected to give a caption, when it is asked the user's question."""

    class Settings(JudgeSettings):
        question: str | None = None
        """A template with `{caption}`, and any of `{photo}`, `{references}`, `{prompt}` and `{COLUMN}`."""
        ratings: dict[str, float] = Field(default={str(n): float(n) for n in range(1, 6)}, min_length=2, max_length=20)
        """The allowed answers, each with its value. A list of digits stands for those digits' own values."""

        @field_validator("question")
        @classmethod
        def _require_the_caption(cls, question: str | None) -> str | None:
            if question is not None and "caption" not in _FIELD.findall(question):
                raise ValueError("the question must have {caption} where the caption goes")
            return question

        @field_validator("ratings", mode="before")
        @classmethod
        def _accept_digits(cls, ratings: Any) -> Any:
            if isinstance(ratings, list | tuple | range):
                return {str(rating): rating for rating in ratings}
            if isinstance(ratings, dict):
                return {str(answer): value for answer, value in ratings.items()}
            return ratings

        @field_validator("ratings")
        @classmethod
        def _require_short_answers(cls, ratings: dict[str, float]) -> dict[str, float]:
            are_short = all(re.fullmatch(r"[0-9]|[^\W\d_]+", answer) for answer in ratings)
            if not are_short or len({answer.lower() for answer in ratings}) < len(ratings):
                raise ValueError("each answer is a different digit from 0 to 9, or one word, as in {Yes = 1, No = 0}")
            return ratings

    traits = Traits(reads_tokens=False, needs_kl_penalty=True)

    @cached_property
    def needs(self) -> tuple[str, ...]:
        fields = [field for field in _FIELD.findall(self.settings.question or "") if field != "caption"]
        return tuple(dict.fromkeys(_NEED_OF_FIELD.get(field, COLUMN_PREFIX + field) for field in fields))

    @property
    def models(self) -> list[Model]:
        return [self.settings.judge("rubric", sees_photos="photo" in self.needs)]

    def require_installed(self) -> None:
        if self.settings.question is None:
            raise SettingError(
                "rubric needs your question as rubric.question, such as: {photo} How well does {caption} describe this?"
            )

    def fingerprint(self, of_models: Sequence[str]) -> str:
        return combine_fingerprints([*of_models, repr((self.settings.question, self.settings.ratings))])

    def score(self, batch: Batch, state: None) -> FloatArray:
        questions = {}
        for row, completion in enumerate(batch.captions):
            caption = caption_for_a_judge(completion)
            if caption:
                questions[row] = self._question(caption, batch, row)

        values = np.array(list(self.settings.ratings.values()))
        # A judge may find no fault in an empty caption, so that gets the lowest rating without being asked.
        scores = np.full(len(batch.captions), values.min())
        answers = batch.models.encode(self.models[0], list(questions.values()))
        for row, probabilities in zip(questions, answers, strict=True):
            scores[row] = probabilities @ values
        return scores

    def _question(self, caption: str, batch: Batch, row: int) -> Question:
        def fill_in(match: re.Match[str]) -> str:
            field = match[1]
            if field == "caption":
                is_quoted_already = match.string[match.start() - 1 : match.start()] == '"'
                return caption if is_quoted_already else f'"{caption}"'
            if field == "references":
                return " ".join(f'"{as_plain_line(reference)}"' for reference in batch.references[row])
            if _NEED_OF_FIELD.get(field) == "photo":
                return ""  # The photo always comes before the text.
            return _cell_as_text(batch.columns[field][row])

        answers = tuple(self.settings.ratings)
        text = _FIELD.sub(fill_in, self.settings.question).strip()
        instruction = f"Answer with only one of these: {', '.join(answers)}."
        return Question(f"{text}\n{instruction}", answers, photo=batch.photos[row] if "photo" in self.needs else None)


def _cell_as_text(cell: Any) -> str:
    if cell is None:
        return ""
    return as_plain_line(cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False))
