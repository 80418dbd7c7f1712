"""Turns the arguments of a call to `Scorer` into the items of a request.

The caller passes flat lists, with one entry for each caption. A request has one item for each image, so the captions
are grouped here, and the answers are put back into the caller's order afterwards. A "row" is a caption's position in
the caller's lists.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from capcritic.common.errors import RequestError, SettingError, suggest
from capcritic.common.messages import Baseline, Credit, ScoreItem
from capcritic.common.photos import Photo
from capcritic.common.readers.options import ReadOptions
from capcritic.reward_server.baseline_endings import guess_baseline_endings
from capcritic.reward_server.labels import Label
from capcritic.reward_server.rewards.needs import PROMPT
from capcritic.reward_server.scorer_arguments import (
    ScoreKeywords,
    json_safe_text,
    prompt_as_text,
    read_list_argument,
    read_references_argument,
    to_python,
)
from capcritic.reward_server.sets.photo_encoding import PhotoUse, to_photo

_LIST_KEYWORDS = ("image_ids", "references", "images", "ended", "baseline_captions", "baseline_ended", "choices")

_GroupKey = tuple[Label, Any, Any]
"""What the captions of one item have in common: the label, the baseline caption, and whether that caption ended."""
_UNLABELLED_GROUP: _GroupKey = (Label(), None, None)


@dataclass(frozen=True)
class ScorerCall:
    """One call to `Scorer`, with its arguments checked and its captions grouped by image."""

    items: list[ScoreItem]
    rows: list[int]
    """The row of each caption, in the order in which the items hold the captions."""
    baseline: Baseline | None
    end_token: bool
    """Whether the caller said which captions ended, which turns the end token on."""
    credit: Credit | None

    def in_caption_order(self, values_by_item: Iterable[Sequence[Any] | None]) -> list[Any]:
        """Merges a list of values for each item into one list, in the order of the caller's captions."""
        values: list[Any] = []
        for item_values in values_by_item:
            values.extend(item_values or ())

        ordered: list[Any] = [None] * len(self.rows)
        for row, value in zip(self.rows, values, strict=True):
            ordered[row] = value
        return ordered


def parse_call(
    captions: Iterable[str],
    keywords: Mapping[str, Any],
    reading: ReadOptions,
    photo_use: PhotoUse,
    get_needed_columns: Callable[[], Sequence[str]],
) -> ScorerCall:
    """Checks a call's arguments, and groups its captions into items.

    `get_needed_columns` returns the names of the columns that the rewards ask for. It may have to ask a service, so it
    is only called if the call has prompts or columns.
    """
    _reject_unknown_keywords(keywords)
    texts = read_list_argument("captions", captions)
    lists = _read_list_keywords(keywords, texts)
    photos = _load_photos(lists["images"], photo_use) if "images" in lists else [None] * len(texts)
    data_columns = _read_data_columns(keywords, get_needed_columns, len(texts))

    baseline = keywords.get("baseline") or None
    if baseline is None and "baseline_captions" in lists:
        baseline = "greedy"

    rows_by_group = _group_rows(lists, photos, reading)
    if baseline and _UNLABELLED_GROUP in rows_by_group:
        raise RequestError("A baseline compares the captions of one image, so give image_ids to say which those are.")

    ended = lists.get("ended")
    choices = lists.get("choices")
    items = []
    rows_in_item_order: list[int] = []
    for (label, baseline_caption, baseline_ended), rows in rows_by_group.items():
        item = label.to_score_item(
            captions=[json_safe_text(texts[row]) for row in rows],
            ended=None if ended is None else [to_python(ended[row]) for row in rows],
            baseline_caption=json_safe_text(baseline_caption) if baseline_caption else baseline_caption,
            baseline_ended=True if baseline_ended is None else baseline_ended,
            columns=_select_rows(data_columns, rows) or None,
            choices=None if choices is None else [choices[row] for row in rows],
        )
        items.append(item)
        rows_in_item_order.extend(rows)
    return ScorerCall(items, rows_in_item_order, baseline, end_token=ended is not None, credit=keywords.get("credit"))


def _reject_unknown_keywords(keywords: Mapping[str, Any]) -> None:
    known = ScoreKeywords.__optional_keys__
    unknown = sorted(keywords.keys() - known)
    if unknown:
        raise SettingError(f"There is no argument '{unknown[0]}'. {suggest(unknown[0], known)}")


def _read_list_keywords(keywords: Mapping[str, Any], captions: list[Any]) -> dict[str, list[Any]]:
    """Returns the per-caption lists that the caller passed, by keyword. `baseline_ended` is guessed if necessary."""
    lists = {}
    # Transposed references have the wrong length too, and they get a more helpful error than other lists.
    if keywords.get("references") is not None:
        lists["references"] = read_references_argument(keywords["references"], len(captions))
    for name in _LIST_KEYWORDS:
        if name not in lists and keywords.get(name) is not None:
            lists[name] = read_list_argument(name, keywords[name], len(captions))

    needs_baseline_ended = "ended" in lists and "baseline_captions" in lists
    if "baseline_ended" in lists and not needs_baseline_ended:
        raise RequestError("baseline_ended goes with ended and baseline_captions. Give those too.")
    if needs_baseline_ended and "baseline_ended" not in lists:
        lists["baseline_ended"] = guess_baseline_endings(lists["baseline_captions"], captions, lists["ended"])
    return lists


def _load_photos(images: list[Any], use: PhotoUse) -> list[Photo | None]:
    """Returns each caption's photo. A path or an object that several captions share is read only once."""
    photos_by_key: dict[Hashable, Photo] = {}
    photos: list[Photo | None] = []
    for image in images:
        if image is None:
            photos.append(None)
            continue
        key = image if isinstance(image, Hashable) else id(image)  # PIL images cannot be hashed.
        if key not in photos_by_key:
            photos_by_key[key] = to_photo(image, use, keep_bytes=True)
        photos.append(photos_by_key[key])
    return photos


def _read_data_columns(
    keywords: Mapping[str, Any], get_needed_columns: Callable[[], Sequence[str]], caption_count: int
) -> dict[str, list[Any]]:
    """Returns the call's columns that the rewards ask for. The prompts become the column `prompt`."""
    prompts = keywords.get("prompts")
    columns = keywords.get("columns")
    if prompts is None and columns is None:
        return {}
    if columns is not None and not hasattr(columns, "keys"):
        raise RequestError(f"columns must be a dict with a list for each column, not {columns!r:.80}.")

    data_columns = {}
    for name in get_needed_columns():
        if name == PROMPT and prompts is not None:
            values = read_list_argument("prompts", prompts, caption_count)
            data_columns[name] = [prompt_as_text(prompt) for prompt in values]
        elif columns is not None and name in columns:
            values = read_list_argument(f"columns[{name!r}]", columns[name], caption_count)
            data_columns[name] = [to_python(value) for value in values]
    return data_columns


def _group_rows(
    lists: Mapping[str, list[Any]], photos: Sequence[Photo | None], reading: ReadOptions
) -> dict[_GroupKey, list[int]]:
    """Returns the rows that belong in each item, with the items in the order of their first rows."""
    missing = [None] * len(photos)
    image_ids = lists.get("image_ids", missing)
    references = lists.get("references", missing)
    baseline_captions = lists.get("baseline_captions", missing)
    baseline_ended = lists.get("baseline_ended", missing)

    rows_by_group: dict[_GroupKey, list[int]] = {}
    for row, photo in enumerate(photos):
        label = Label.from_row(image_ids[row], references[row], reading, photo) or Label()
        group = (label, baseline_captions[row], to_python(baseline_ended[row]))
        rows_by_group.setdefault(group, []).append(row)
    return rows_by_group


def _select_rows(columns: Mapping[str, list[Any]], rows: list[int]) -> dict[str, list[Any]]:
    selected = {}
    for name, values in columns.items():
        selected[name] = [values[row] for row in rows]
    return selected
