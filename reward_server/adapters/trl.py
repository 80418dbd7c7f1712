"""A reward function for TRL's `GRPOTrainer`."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from statistics import fmean
from typing import Any

from capcritic.common.errors import RequestError, listed
from capcritic.common.photos import Photo
from capcritic.common.readers import Captions
from capcritic.common.readers.cells import text_of_message
from capcritic.reward_server.adapters.completions import Completion, WatchedScorer
from capcritic.reward_server.scorer import Label
from capcritic.reward_server.sets.reading import photo_of


class TrlReward:
    """`source` is a service's URL, or references as `capcritic.evaluate` takes them. See docs/trainers.md."""

    def __init__(
        self,
        source: Captions | None,
        *,
        image_column: str = "image_id",
        references_column: str | None = None,
        eos_token_id: int | Iterable[int] | None = None,
        name: str | None = None,
        **options: Any,
    ) -> None:
        self._scorer = WatchedScorer(source, **options)
        self._image_column, self._references_column = image_column, references_column
        self._end_ids = {eos_token_id} if isinstance(eos_token_id, int) else set(eos_token_id or ())
        self._name = name

    @property
    def __name__(self) -> str:
        """TRL logs under it."""
        return self._name or "_".join(self._scorer.weights)

    def __call__(self, completions: Sequence[Any], **columns: Any) -> list[float | None]:
        """None for a row with no id, references or photo, which TRL takes to be of another task."""
        needed, absent = self._references_column or self._image_column, [None] * len(completions)
        photos = _photos_in(columns) if self._scorer.looks_at_photos else None
        if needed not in columns and (self._references_column or photos is None):
            raise RequestError(
                f"The data set has no column '{needed}', only {listed(list(columns))}. Name the images' ids as "
                "image_column=, or their references as references_column=."
            )
        image_ids = columns.get(self._image_column, absent)
        references = columns[self._references_column] if self._references_column else absent
        # TRL also stops on the model's and the chat template's ids, such as Gemma's <end_of_turn>. It hands them to no
        # reward function, but it does hand over a method of the trainer, which has them.
        trainer = getattr(columns.get("log_metric"), "__self__", None)
        end_ids = self._end_ids.union(getattr(trainer, "eos_token_ids", ()))
        ended = (_did_end(token_ids, end_ids) for token_ids in columns.get("completion_ids", absent))
        prompts = (prompt if isinstance(prompt, str) else "" for prompt in columns.get("prompts", absent))
        reading = self._scorer.reading
        known = zip(image_ids, references, photos or absent, strict=True)
        labels = [Label.of(image_id, own, reading, photo) for image_id, own, photo in known]
        rows = zip(completions, labels, ended, prompts, strict=True)
        results = self._scorer.score_completions(
            [Completion.of(_text_of(text), label, reading, end, prompt) for text, label, end, prompt in rows if label]
        )

        if results and (log := columns.get("log_metric")):
            for key in results[0].logs:
                log(f"rewards/{self.__name__}/{key}", fmean(result.logs[key] for result in results))
            log(f"rewards/{self.__name__}/tied_groups", self._scorer.signal.tied_share)
        scores = (result.score for result in results)
        return [next(scores) if label else None for label in labels]


def _photos_in(columns: Mapping[str, Any]) -> list[Photo | None] | None:
    """From TRL's column `image`, or `images`, where a row has a list."""
    if (column := columns.get("images", columns.get("image"))) is None:
        return None
    photos: list[Photo | None] = []
    for given, copies in groupby(column):  # A prompt's completions are side by side, and its photo is read once.
        own = given if isinstance(given, list | tuple) else [] if given is None else [given]
        if len(own) > 1:
            raise RequestError(f"A caption is matched with one photo, and a row of 'images' has {len(own)}.")
        photos += [photo_of(own[0]) if own else None] * len([*copies])
    return photos


def _did_end(token_ids: Sequence[int] | None, end_ids: set[int]) -> bool:
    if not end_ids or token_ids is None:
        return True
    return len(token_ids) > 0 and int(token_ids[-1]) in end_ids


def _text_of(completion: Any) -> str:
    """Of a conversation, what the assistant said last."""
    if isinstance(completion, str):
        return completion
    if not isinstance(completion, Sequence) or not all(isinstance(message, Mapping) for message in completion):
        raise RequestError(f"A completion must be text or a list of messages, not {completion!r:.80}.")
    said = [message for message in completion if message.get("role", "assistant") == "assistant"]
    return text_of_message(said[-1]) if said else ""
