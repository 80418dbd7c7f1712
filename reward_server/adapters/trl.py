"""The reward function for TRL's `GRPOTrainer`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from statistics import fmean
from typing import Any

from capcritic.common.completions.reasoning import trailing_reasoning_tag
from capcritic.common.errors import RequestError, format_name_list
from capcritic.common.photos import Photo
from capcritic.common.readers import CaptionData
from capcritic.reward_server.adapters.completion_scorer import CompletionScorer
from capcritic.reward_server.adapters.completions import Completion, CompletionResult
from capcritic.reward_server.adapters.trl_text import TrainerTokenizer, completion_as_text
from capcritic.reward_server.labels import Label
from capcritic.reward_server.rewards.needs import PROMPT
from capcritic.reward_server.sets.photo_encoding import PhotoUse, to_photo


class TrlReward:
    """A reward function for TRL's `GRPOTrainer`.

        reward = TrlReward("references.json", rewards={"cider": 1, "chrf": 0.5})
        trainer = GRPOTrainer(model, reward_funcs=reward, train_dataset=data_set)

    Args:
        source: The URL of a reward service, or references in any form that `capcritic.evaluate` takes. Give None if
            every row brings its own references or photo.
        image_column: The column of the data set that holds each row's image id.
        references_column: A column that holds each row's own references. The data set then needs no ids.
        eos_token_id: One or more token ids that end a completion, besides those that the trainer stops on.
        name: The name under which TRL logs this reward. The default is made from the names of the rewards.
        **options: `rewards`, and the options of `capcritic.Scorer`. docs/trainers.md lists them with their defaults.
    """

    def __init__(
        self,
        source: CaptionData | None,
        *,
        image_column: str = "image_id",
        references_column: str | None = None,
        eos_token_id: int | Iterable[int] | None = None,
        name: str | None = None,
        **options: Any,
    ) -> None:
        self._scorer = CompletionScorer(source, **options)
        self._image_column = image_column
        self._references_column = references_column
        self._name = name
        if isinstance(eos_token_id, int):
            self._extra_end_token_ids = {eos_token_id}
        else:
            self._extra_end_token_ids = set(eos_token_id or ())

    @property
    def __name__(self) -> str:
        """The name under which TRL logs this reward."""
        return self._name or "_".join(self._scorer.weights)

    def __call__(self, completions: Sequence[Any], **columns: Any) -> list[float | None]:
        """Returns the reward of each completion.

        A row with no id, no references and no photo gets None, which tells TRL that the row belongs to another task.

        Args:
            completions: The model's outputs, each as text or as a list of messages.
            **columns: The data set's columns, with one entry for each completion. TRL adds `prompts`,
                `completion_ids` and `log_metric`, which are all optional here.
        """
        labels = self._read_labels(len(completions), columns)
        completions_by_row = self._prepare_completions(completions, labels, columns)
        results = self._scorer.score_completions(list(completions_by_row.values()))

        log_metric = columns.get("log_metric")
        if results and log_metric:
            self._log_metrics(results, log_metric)

        rewards: list[float | None] = [None] * len(labels)
        for row, result in zip(completions_by_row, results, strict=True):
            rewards[row] = result.score
        return rewards

    def _prepare_completions(
        self, completions: Sequence[Any], labels: Sequence[Label | None], columns: Mapping[str, Any]
    ) -> dict[int, Completion]:
        """Returns the completions that have a label, ready to be scored, by their position in the batch."""
        # TRL passes neither its tokenizer nor the ids that it stops on, such as the id of Gemma's <end_of_turn>. But
        # `log_metric` is a bound method of the trainer, and the trainer has both.
        trainer = getattr(columns.get("log_metric"), "__self__", None)
        tokenizer = TrainerTokenizer(trainer, self._extra_end_token_ids)

        missing = [None] * len(completions)
        prompts = columns.get("prompts", missing)
        completion_ids = columns.get("completion_ids", missing)
        endings = _read_endings(len(completions), columns, tokenizer)
        data_columns = self._select_data_columns(columns)
        reading = self._scorer.reading

        completions_by_row = {}
        rows = zip(completions, labels, prompts, completion_ids, endings, strict=True)
        for row, (raw_completion, label, prompt, token_ids, ended) in enumerate(rows):
            if label is None:
                continue

            text = completion_as_text(raw_completion)
            prompt_text = tokenizer.render_prompt(prompt)
            if reading.extract and trailing_reasoning_tag(prompt_text):
                # TRL may have parsed the closing reasoning tag away, or dropped it as a special token.
                decoded = tokenizer.decode_with_special_tokens(token_ids)
                if decoded is not None:
                    text = decoded

            completion = Completion.from_text(text, label, reading, ended=ended, prompt=prompt_text)
            if data_columns:
                row_values = {name: values[row] for name, values in data_columns.items()}
                completion.add_columns(data_columns, row_values)
            completions_by_row[row] = completion
        return completions_by_row

    def _select_data_columns(self, columns: Mapping[str, Any]) -> dict[str, Sequence[Any]]:
        """Returns the trainer's columns that the rewards ask for."""
        available = dict(columns)
        # TRL passes the prompts as `prompts`, and ms-swift passes whole conversations as `messages`.
        prompts = columns.get("prompts", columns.get("messages"))
        if prompts is not None:
            available[PROMPT] = prompts
        return {name: available[name] for name in self._scorer.needed_columns if name in available}

    def _log_metrics(self, results: Sequence[CompletionResult], log_metric: Callable[[str, float], Any]) -> None:
        prefix = f"rewards/{self.__name__}"
        for metric in results[0].logs:
            log_metric(f"{prefix}/{metric}", fmean(result.logs[metric] for result in results))
        log_metric(f"{prefix}/tied_groups", self._scorer.monitor.tied_fraction)

    def _choose_id_column(self, columns: Mapping[str, Any]) -> str:
        """Returns the name of the column that identifies each row's image. `SwiftReward` overrides this."""
        return self._image_column

    def _read_labels(self, row_count: int, columns: Mapping[str, Any]) -> list[Label | None]:
        """Returns each row's label, or None for a row that has no id, no references and no photo."""
        id_column = self._choose_id_column(columns)
        photos = _load_photo_column(columns, self._scorer.photo_use) if self._scorer.looks_at_photos else None

        if id_column not in columns and not self._references_column and not self._scorer.needs_an_image:
            return self._labels_of_rows_with_columns(row_count, columns)
        if self._references_column:
            _require_column(self._references_column, columns)
        elif photos is None:
            _require_column(id_column, columns)

        missing = [None] * row_count
        id_cells = columns.get(id_column, missing)
        references_cells = columns[self._references_column] if self._references_column else missing

        labels = []
        for id_cell, references, photo in zip(id_cells, references_cells, photos or missing, strict=True):
            image_id = self._read_image_id(id_cell)
            labels.append(Label.from_row(image_id, references, self._scorer.reading, photo))
        return labels

    def _labels_of_rows_with_columns(self, row_count: int, columns: Mapping[str, Any]) -> list[Label | None]:
        """Returns an empty label for each row that has a value in any column that the rewards read, or else None."""
        if not self._scorer.needed_columns:
            return [Label()] * row_count
        for name in self._scorer.needed_columns:
            if name != PROMPT:
                _require_column(name, columns)
        data_columns = self._select_data_columns(columns).values()
        has_values = [any(cells[row] is not None for cells in data_columns) for row in range(row_count)]
        return [Label() if has_value else None for has_value in has_values]

    def _read_image_id(self, cell: Any) -> Any:
        """Returns the image id in a cell. The cell may hold the row's photo instead, as ms-swift's `images` does."""
        if not isinstance(cell, list | tuple | Mapping):
            return cell

        photo = _unwrap_single_photo(cell)
        if photo is None:
            return None
        path = photo.get("path") if isinstance(photo, Mapping) else photo
        if not isinstance(path, str):
            raise RequestError("A row's photo has no path to identify it by. Give the data set a column 'image_id'.")
        return self._scorer.image_id_for_photo(path)


def _require_column(name: str, columns: Mapping[str, Any]) -> None:
    if name not in columns:
        raise RequestError(
            f"The data set has no column '{name}', only {format_name_list(list(columns))}. Name the images' ids as "
            "image_column=, or their references as references_column=. "
            "Photos are read from the column 'image' or 'images'."
        )


def _unwrap_single_photo(cell: Any) -> Any:
    """Returns the photo in a cell, which may be a list of one photo. Returns None for an empty list."""
    if not isinstance(cell, list | tuple):
        return cell
    if len(cell) > 1:
        raise RequestError(f"A caption is matched with one photo, and a row of 'images' has {len(cell)}.")
    return cell[0] if cell else None


def _load_photo_column(columns: Mapping[str, Any], use: PhotoUse) -> list[Photo | None] | None:
    """Returns each row's photo from TRL's column `images` or `image`, or None if there is no such column."""
    cells = columns.get("images", columns.get("image"))
    if cells is None:
        return None

    photos: list[Photo | None] = []
    # The completions of one prompt are adjacent, so grouping equal neighbours reads each prompt's photo only once.
    for cell, equal_cells in groupby(cells):
        image = _unwrap_single_photo(cell)
        photo = None if image is None else to_photo(image, use)
        photos.extend(photo for _ in equal_cells)
    return photos


def _read_endings(row_count: int, columns: Mapping[str, Any], tokenizer: TrainerTokenizer) -> list[bool]:
    """Returns whether each completion ended, with False for a completion that was cut off at the length limit."""
    # TRL passes the tokens, whereas ms-swift says why each completion stopped.
    if tokenizer.end_token_ids and "completion_ids" in columns:
        return [tokenizer.has_ended(token_ids) for token_ids in columns["completion_ids"]]
    if "is_truncated" in columns:
        return [not is_truncated for is_truncated in columns["is_truncated"]]
    if "finish_reason" in columns:
        return [reason != "length" for reason in columns["finish_reason"]]
    return [True] * row_count
