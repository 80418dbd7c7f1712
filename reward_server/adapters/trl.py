"""A reward function for TRL's `GRPOTrainer`."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from statistics import fmean
from typing import Any

from capcritic.common.completions.reasoning import opened_by
from capcritic.common.errors import RequestError, listed
from capcritic.common.photos import Photo
from capcritic.common.readers import Captions
from capcritic.common.readers.cells import text_of_message
from capcritic.reward_server.adapters.completions import Completion, WatchedScorer
from capcritic.reward_server.rewards.needs import PROMPT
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
        labels = self._labels(len(completions), columns)
        # TRL hands no reward function its tokenizer or the ids that it stops on, such as Gemma's <end_of_turn>. But it
        # does hand over a method of the trainer, which has them.
        trainer = getattr(columns.get("log_metric"), "__self__", None)
        end_ids = self._end_ids.union(getattr(trainer, "eos_token_ids", ()))
        absent = [None] * len(completions)
        rows = zip(
            completions,
            labels,
            columns.get("prompts", absent),
            columns.get("completion_ids", absent),
            _endings(len(completions), columns, end_ids),
            strict=True,
        )
        data_columns = self._data_columns(columns)
        batch = []
        for row, (completion, label, prompt, token_ids, ended) in enumerate(rows):
            if label is None:
                continue
            text = _text_of(completion)
            prompt_text = _as_the_model_read_it(prompt, trainer)
            if self._scorer.reading.extract and opened_by(prompt_text):
                text = _with_its_reasoning(completion, token_ids, end_ids, trainer)
            scorable = Completion.of(text, label, self._scorer.reading, ended, prompt_text)
            scorable.add_columns(data_columns, {name: values[row] for name, values in data_columns.items()})
            batch.append(scorable)
        results = self._scorer.score_completions(batch)

        if results and (log := columns.get("log_metric")):
            for key in results[0].logs:
                log(f"rewards/{self.__name__}/{key}", fmean(result.logs[key] for result in results))
            log(f"rewards/{self.__name__}/tied_groups", self._scorer.signal.tied_share)
        scores = (result.score for result in results)
        return [next(scores) if label else None for label in labels]

    def _data_columns(self, columns: Mapping[str, Any]) -> dict[str, Sequence[Any]]:
        """Returns the trainer's columns that the rewards ask for."""
        available = dict(columns)
        # TRL passes the prompts as `prompts`, and ms-swift passes whole conversations as `messages`.
        prompts = columns.get("prompts", columns.get("messages"))
        if prompts is not None:
            available[PROMPT] = prompts
        return {name: available[name] for name in self._scorer.needed_columns if name in available}

    def _id_column(self, columns: Mapping[str, Any]) -> str:
        return self._image_column

    def _labels(self, count: int, columns: Mapping[str, Any]) -> list[Label | None]:
        id_column = self._id_column(columns)
        needed = self._references_column or id_column
        photos = _photos_in(columns) if self._scorer.looks_at_photos else None
        if needed not in columns and (self._references_column or photos is None):
            raise RequestError(
                f"The data set has no column '{needed}', only {listed(list(columns))}. Name the images' ids as "
                "image_column=, or their references as references_column=."
            )
        absent = [None] * count
        image_ids = map(self._id_in, columns.get(id_column, absent))
        references = columns[self._references_column] if self._references_column else absent
        rows = zip(image_ids, references, photos or absent, strict=True)
        return [Label.of(image_id, texts, self._scorer.reading, photo) for image_id, texts, photo in rows]

    def _id_in(self, cell: Any) -> Any:
        """A cell may hold a row's photos in place of an id, as ms-swift's `images` does."""
        if not isinstance(cell, list | tuple | Mapping):
            return cell
        photo = _one_photo(cell)
        if photo is None:
            return None
        path = photo.get("path") if isinstance(photo, Mapping) else photo
        if not isinstance(path, str):
            raise RequestError("A row's photo has no path to know it by. Give the data set a column 'image_id'.")
        return self._scorer.id_of_file(path)


def _one_photo(cell: Any) -> Any:
    if not isinstance(cell, list | tuple):
        return cell
    if len(cell) > 1:
        raise RequestError(f"A caption is matched with one photo, and a row of 'images' has {len(cell)}.")
    return cell[0] if cell else None


def _photos_in(columns: Mapping[str, Any]) -> list[Photo | None] | None:
    """From TRL's column `image`, or `images`, where a row has a list."""
    if (column := columns.get("images", columns.get("image"))) is None:
        return None
    photos: list[Photo | None] = []
    for given, copies in groupby(column):  # A prompt's completions are side by side, and its photo is read once.
        photo = _one_photo(given)
        photos += [None if photo is None else photo_of(photo)] * len([*copies])
    return photos


def _endings(count: int, columns: Mapping[str, Any], end_ids: set[int]) -> list[bool]:
    """Whether each completion ended, or was cut off. ms-swift says so itself, and TRL gives the tokens."""
    if end_ids and "completion_ids" in columns:
        return [_did_end(token_ids, end_ids) for token_ids in columns["completion_ids"]]
    if "is_truncated" in columns:
        return [not is_truncated for is_truncated in columns["is_truncated"]]
    if "finish_reason" in columns:
        return [reason != "length" for reason in columns["finish_reason"]]
    return [True] * count


def _did_end(token_ids: Sequence[int], end_ids: set[int]) -> bool:
    return len(token_ids) > 0 and int(token_ids[-1]) in end_ids


def _as_the_model_read_it(prompt: Any, trainer: Any) -> str:
    """A list of messages goes through the trainer's chat template, since that may be what opens the reasoning."""
    if not isinstance(prompt, list):
        return prompt if isinstance(prompt, str) else ""
    processor = getattr(trainer, "processing_class", None)
    if processor is None:
        is_prefilled = bool(prompt) and isinstance(prompt[-1], Mapping) and prompt[-1].get("role") == "assistant"
        return text_of_message(prompt[-1]) if is_prefilled else ""
    if hasattr(processor, "tokenizer"):  # A vision model's template takes its content only in parts.
        prompt = [*map(_in_parts, prompt)]
    template = getattr(trainer, "chat_template", None)
    options = getattr(trainer, "chat_template_kwargs", None) or {}
    return processor.apply_chat_template(
        prompt, chat_template=template, add_generation_prompt=True, tokenize=False, **options
    )


def _in_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(message.get("content"), str):
        return {**message, "content": [{"type": "text", "text": message["content"]}]}
    return message


def _with_its_reasoning(completion: Any, token_ids: Sequence[int] | None, end_ids: set[int], trainer: Any) -> str:
    """The completion with the tag that closes its reasoning, which TRL may have parsed away or dropped as special."""
    processor = getattr(trainer, "processing_class", None)
    if processor is None or token_ids is None:
        return _text_of(completion)
    without_the_end = token_ids[:-1] if _did_end(token_ids, end_ids) else token_ids
    return processor.decode(without_the_end, skip_special_tokens=False)


def _text_of(completion: Any) -> str:
    """Of a conversation, what the assistant said last."""
    if isinstance(completion, str):
        return completion
    if not isinstance(completion, Sequence) or not all(isinstance(message, Mapping) for message in completion):
        raise RequestError(f"A completion must be text or a list of messages, not {completion!r:.80}.")
    said = [message for message in completion if message.get("role", "assistant") == "assistant"]
    return text_of_message(said[-1]) if said else ""
